//! A network namespace with only loopback, and a directory, for one test.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::thread::move_into_link_name_space;
use tempfile::TempDir;

use crate::{Process, SYSTEM_PATH, Stats, TcpCounters};

/// Reno never paces, so loopback delivers a segment before its send returns.
const SET_UP: &str = "ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control \
                      && echo ready && exec sleep infinity";

pub struct Host {
    /// Keeps the namespaces alive.
    holder: Process,
    /// The kinds of namespace that `holder` has of its own, in the order to enter them.
    namespaces: &'static [&'static str],
    directory: TempDir,
}

impl Host {
    pub fn create() -> Self {
        let mut unshare = Command::new("unshare");
        let namespaces: &[_] = if rustix::process::geteuid().is_root() {
            &["net"]
        } else {
            unshare.args(["--map-current-user", "--keep-caps"]);
            &["user", "net"]
        };
        unshare.args(["--net", "sh", "-c", SET_UP]);
        let holder = Process::start(unshare.env("PATH", SYSTEM_PATH));
        holder.await_state("make a network namespace", || {
            (holder.output().stdout == "ready\n").then_some(())
        });

        let host = Self {
            holder,
            namespaces,
            directory: TempDir::new().unwrap(),
        };
        // Servers drop their privileges, and then read files and publish counters.
        fs::set_permissions(&host.directory, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(host.path("stats")).unwrap();
        fs::set_permissions(host.path("stats"), Permissions::from_mode(0o1777)).unwrap();
        host
    }

    /// A file in the directory where this host's programs start.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A process by which `ip` can name the namespace.
    pub fn holder(&self) -> u32 {
        self.holder.id()
    }

    /// A command on this host, without the library and without the caller's settings.
    pub fn plain(&self, program: impl AsRef<OsStr>) -> Command {
        let namespaces: Vec<_> = (self.namespaces.iter())
            .map(|kind| File::open(self.proc_file(&format!("ns/{kind}"))).unwrap())
            .collect();
        let enter = move || {
            (namespaces.iter())
                .try_for_each(|file| Ok(move_into_link_name_space(file.as_fd(), None)?))
        };
        let mut command = Command::new(program);
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
        command
            .current_dir(&self.directory)
            .env_clear()
            .env("PATH", SYSTEM_PATH)
            .env("ACCEL_GUARDIAN_DIR", self.path("guardian"))
            .env("ACCEL_STATS_DIR", self.path("stats"));
        command
    }

    /// The same under `accel run`.
    pub fn accelerated(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.plain(crate::accel());
        command.arg("run").arg(program);
        command
    }

    /// Starts a server, and waits until something on this host listens.
    pub fn serve(&self, command: &mut Command) -> Process {
        const LISTEN: &str = "0A";
        let is_listening = |table| {
            let sockets = fs::read_to_string(self.proc_file(table)).unwrap();
            (sockets.lines()).any(|line| line.split_whitespace().nth(3) == Some(LISTEN))
        };
        let server = Process::start(command);
        server.await_state("listen", || {
            (is_listening("net/tcp") || is_listening("net/tcp6")).then_some(())
        });
        server
    }

    pub fn stats(&self) -> Stats {
        let output = Process::run(self.plain(crate::accel()).args(["stats", "--json"]));
        serde_json::from_str(&output.stdout).unwrap()
    }

    pub fn tcp_counters(&self) -> TcpCounters {
        TcpCounters::parse(&fs::read_to_string(self.proc_file("net/snmp")).unwrap())
    }

    fn proc_file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.holder.id())
    }
}
