//! `accel run` and run_with_accel.sh, with an empty library in place of the real one, which cargo
//! does not build for this package's tests.

#[path = "run/guardian/mod.rs"]
mod guardian;
#[path = "run/launcher.rs"]
mod launcher;
#[path = "run/library.rs"]
mod library;
#[path = "../../tests/src/skipping.rs"]
mod skipping;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

const LIBRARY: &str = "libsockaccel.so";

/// A directory that every user can enter, with accel and a library in `bin`.
struct Install {
    root: TempDir,
    bin: PathBuf,
}

impl Install {
    fn new() -> Self {
        Self::with_bin("bin")
    }

    fn with_bin(name: &str) -> Self {
        let root = tempfile::tempdir_in("/tmp").unwrap();
        let bin = root.path().join(name);
        let install = Self { root, bin };
        // Another process writes them: a file that a thread here had open could not be executed.
        let script = r#"umask 22 && chmod 755 . && mkdir "$1" && cp "$2" "$1" &&
                        cc -shared -x c /dev/null -o "$1/$3""#;
        let accel = env!("CARGO_BIN_EXE_accel");
        stdout(install.shell(script).args([name, accel, LIBRARY]));
        install
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Runs in the root, with an environment that holds no settings but a guardian directory.
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).env_clear();
        command.env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.root.path());
        command.env("ACCEL_GUARDIAN_DIR", self.path("guardian"));
        command
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script, "sh"]);
        command
    }

    fn run(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(self.bin.join("accel"));
        command.arg("run").args(arguments);
        command
    }
}

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let status = output.status.code().unwrap();
    (status, text(output.stdout), text(output.stderr))
}

/// The output, less its last newline, of a command that succeeds without complaint.
#[track_caller]
fn stdout(command: &mut Command) -> String {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!((status, &*stderr), (0, ""));
    stdout.trim_end_matches('\n').to_owned()
}

/// The one line with which a command fails.
#[track_caller]
fn refusal(command: &mut Command, expected_status: i32) -> String {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!((status, &*stdout), (expected_status, ""), "{stderr}");
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    stderr.trim_end().to_owned()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Checks that a program started by `through` cannot tell it from a direct start.
fn assert_transparent(install: &Install, through: impl Fn(&[&str]) -> Command) {
    let mut exits = through(&["sh", "-c", "echo $$; exit 42"]);
    let child = exits.stdout(Stdio::piped()).spawn().unwrap();
    let pid = format!("{}\n", child.id());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout, pid.as_bytes());
    assert_eq!(output.status.code(), Some(42));

    let killed = through(&["sh", "-c", "kill -KILL $$"]).status().unwrap();
    assert_eq!(killed.signal(), Some(libc::SIGKILL));

    let mut prints = through(&["printf", "%s|", "--log", "--", "", "a b", "-h", "*"]);
    let printed = prints.arg(OsStr::from_bytes(b"\xff")).output().unwrap();
    assert_eq!(printed.stdout, b"--log|--||a b|-h|*|\xff|");

    let signals = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"];
    let descriptors = ["ls", "/proc/self/fd"];
    for probe in [&signals[..], &descriptors] {
        let [usual, unusual] = [false, true].map(|unusual| {
            let mut direct = install.command(probe[0]);
            direct.args(&probe[1..]);
            let [direct, indirect] = [direct, through(probe)]
                .map(|mut command| stdout(start_in_state(&mut command, unusual)));
            assert_eq!(indirect, direct);
            direct
        });
        assert_ne!(usual, unusual);
    }
}

/// The unusual state has ignored signals, a blocked one and no standard input.
fn start_in_state(command: &mut Command, unusual: bool) -> &mut Command {
    // SAFETY: the calls are async-signal-safe, and zeroes are an empty signal set.
    unsafe {
        command.pre_exec(move || {
            if unusual {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                libc::signal(libc::SIGHUP, libc::SIG_IGN);
                let mut blocked = std::mem::zeroed();
                libc::sigaddset(&mut blocked, libc::SIGUSR1);
                libc::sigprocmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut());
                libc::close(libc::STDIN_FILENO);
            }
            Ok(())
        })
    }
}

#[test]
fn the_program_starts_as_if_directly() {
    let install = Install::new();
    assert_transparent(&install, |program| install.run(program));
}

#[test]
fn two_dashes_end_the_options() {
    let install = Install::new();
    assert_eq!(stdout(&mut install.run(&["--", "echo", "--"])), "--");
    assert!(refusal(&mut install.run(&["--", "--log"]), 127).contains("\"--log\""));
    assert_eq!(outcome(&mut install.run(&["--loud", "true"])).0, 2);
    assert_eq!(outcome(&mut install.run(&[])).0, 2);
}

#[test]
fn a_program_that_cannot_run_gives_126_or_127() {
    let install = Install::new();
    fs::write(install.path("data"), "").unwrap();
    for (program, status) in [("absent\n", 127), ("", 127), ("./data", 126), ("/", 126)] {
        let message = refusal(&mut install.run(&[program]), status);
        assert!(message.starts_with(&format!("accel: cannot run {program:?}: ")));
    }
}

#[test]
fn a_bad_setting_or_rule_stops_the_start() {
    let install = Install::new();
    let rules = "application-id other *\nuse os tcp_server *:90-80";
    fs::write(install.path("rules"), rules).unwrap();
    for (variable, value, cause) in [
        ("ACCEL_ENABLE", "no", "ACCEL_ENABLE: expected 0 or 1"),
        ("ACCEL_RULES", "version 2", "rule 1: version 2 needs"),
        ("ACCEL_CONFIG_FILE", "absent", "absent\": No such file"),
        ("ACCEL_CONFIG_FILE", "rules", "rules\", line 2: the port"),
    ] {
        let message = refusal(install.run(&["echo"]).env(variable, value), 2);
        assert!(message.contains(cause), "{message}");
    }
    let message = refusal(&mut install.run(&["--profile", "fast", "echo"]), 2);
    assert!(message.starts_with("accel: ACCEL_PROFILE: "), "{message}");
}

#[test]
fn options_win_over_the_environment() {
    let install = Install::new();
    let mut run = install.run(&["--spin-us", "-1", "--profile=", "printenv"]);
    run.args(["ACCEL_SPIN_US", "ACCEL_PROFILE", "ACCEL_LOCAL"]);
    run.env("ACCEL_SPIN_US", "bad").env("ACCEL_PROFILE", "eco");
    assert_eq!(stdout(run.env("ACCEL_LOCAL", "0")), "-1\n\n0");
}

#[test]
fn paths_are_passed_on_absolute() {
    let install = Install::new();
    let mut run = install.run(&["--log-file", "log.%d", "printenv"]);
    run.args(["ACCEL_LOG_FILE", "ACCEL_STATS_DIR", "ACCEL_CONFIG_FILE"]);
    run.envs([("ACCEL_STATS_DIR", "stats"), ("ACCEL_CONFIG_FILE", "")]);
    let paths: Vec<_> = stdout(&mut run).lines().map(PathBuf::from).collect();
    assert_eq!(paths, [install.path("log.%d"), install.path("stats")]);
}

#[test]
fn a_misspelt_variable_gets_a_warning() {
    let install = Install::new();
    let (status, _, stderr) = outcome(install.run(&["true"]).env("ACCEL_ENABLED", "0"));
    assert_eq!(status, 0);
    assert!(stderr.contains("\"ACCEL_ENABLED\" is not a setting"));
}
