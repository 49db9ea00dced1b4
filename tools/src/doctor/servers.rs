//! Which of the running servers have the library, and which have lost it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use procfs::net::{self, TcpState, UdpState};
use procfs::process::{FDTarget, Process, all_processes};

use super::check::Verdict::{No, Off, Partly, Yes};
use super::check::{Role, Section, Topic};
use crate::page::counted;
use crate::run::LIBRARY;

const SERVERS: Topic = Topic("servers", Role::Detail);
const LOST: Topic = Topic("lost", Role::Detail);
const MOST_NAMED: usize = 16;
/// Pids that are used again while we look could make a circle.
const MOST_ANCESTORS: usize = 64;
/// Where an operator's units and drop-ins are.
const UNIT_DIRECTORIES: [&str; 2] = ["/etc/systemd/system", "/run/systemd/system"];

const KEEP_THE_LIBRARY: &str = "A server that clears its environment before an exec has to be given \
    LD_PRELOAD in its own way: `env LD_PRELOAD;` in nginx's configuration, or a line in the \
    `environment` file of a PostgreSQL cluster. Then restart it. `accel doctor PROGRAM` says \
    whether it can load the library at all.";

/// The first of a program's processes that wait for clients in this network namespace.
struct Server {
    process: Process,
    executable: PathBuf,
    has_library: bool,
}

pub struct Servers {
    found: Vec<Server>,
    /// Listening sockets whose process we may not look into.
    hidden: usize,
}

impl Servers {
    pub fn find() -> Self {
        let (tcp, udp) = ([net::tcp(), net::tcp6()], [net::udp(), net::udp6()]);
        let tcp = tcp
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| it.state == TcpState::Listen);
        let udp = udp
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| it.state == UdpState::Close);
        // A tunnel's UDP socket has no process.
        let mut hidden: HashSet<_> = tcp.map(|it| it.inode).collect();
        let sockets: HashSet<_> = udp.map(|it| it.inode).chain(hidden.clone()).collect();
        let servers = all_processes()
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|process| {
                let held = process
                    .fd()
                    .ok()?
                    .flatten()
                    .filter_map(|fd| match fd.target {
                        FDTarget::Socket(inode) => sockets.get(&inode),
                        _ => None,
                    });
                (held.map(|inode| hidden.remove(inode)).count() > 0).then(|| Server::of(process))?
            });
        let all: BTreeMap<_, _> = servers.map(|server| (server.process.pid, server)).collect();
        let is_worker = |server: &&Server| {
            let parent = parent_of(&server.process).and_then(|parent| all.get(&parent.pid));
            parent.is_some_and(|it| {
                (&it.executable, it.has_library) == (&server.executable, server.has_library)
            })
        };
        let workers: HashSet<_> = all
            .values()
            .filter(is_worker)
            .map(|it| it.process.pid)
            .collect();
        let found = all
            .into_values()
            .filter(|it| !workers.contains(&it.process.pid))
            .collect();
        Self {
            found,
            hidden: hidden.len(),
        }
    }

    /// For a server that is not in PATH.
    pub fn executable_named(&self, name: &OsStr) -> Option<&Path> {
        let mut executables = self.found.iter().map(|server| &*server.executable);
        executables.find(|path| path.file_name() == Some(name))
    }

    /// Of one program, or of all. Gives `None` if there is nothing to say.
    pub fn examine(&self, program: Option<&Path>) -> Option<Section> {
        let program = program.map(|path| path.canonicalize().unwrap_or(path.into()));
        let is_meant = |server: &&Server| {
            program
                .as_ref()
                .is_none_or(|path| *path == server.executable)
        };
        let (mut checks, mut with, mut without) = (Vec::new(), Vec::new(), Vec::new());
        for server in self.found.iter().filter(is_meant) {
            if server.has_library {
                with.push(server.name());
            } else if let Some(sign) = server.sign_of_loss() {
                let finding = format!("{} runs without the library, though {sign}", server.name());
                checks.push(LOST.is(No, finding).fix(KEEP_THE_LIBRARY));
            } else {
                without.push(server.name());
            }
        }
        if !without.is_empty() {
            let finding = format!("running without the library: {}", list(without));
            let fix = format!(
                "Start one under `accel run`. If it was, it has lost the library. {KEEP_THE_LIBRARY}"
            );
            checks.push(
                SERVERS
                    .is(if program.is_some() { No } else { Off }, finding)
                    .fix(fix),
            );
        }
        if !with.is_empty() {
            checks.push(SERVERS.is(Yes, format!("running with the library: {}", list(with))));
        }
        if self.hidden > 0 {
            let sockets = counted(self.hidden as u64, "listening socket");
            let finding = format!("the processes behind {sockets} cannot be looked into");
            checks.push(
                SERVERS
                    .is(Partly, finding)
                    .fix("Ask as root, outside any sandbox."),
            );
        }
        (!checks.is_empty()).then(|| Section {
            kind: "servers",
            name: None,
            title: "Servers in this network namespace".into(),
            checks,
        })
    }
}

fn list(mut names: Vec<String>) -> String {
    if names.len() > MOST_NAMED {
        let rest = names.split_off(MOST_NAMED);
        names.push(format!("and {} more", rest.len()));
    }
    names.join(", ")
}

impl Server {
    fn of(process: Process) -> Option<Self> {
        let link = process.exe().ok()?;
        // An upgrade has replaced the file.
        let path = link.as_os_str().as_bytes();
        let executable = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Some(Self {
            has_library: maps_library(&process)?,
            process,
            executable,
        })
    }

    fn name(&self) -> String {
        let name = self.executable.file_name().unwrap_or_default();
        format!("{} (pid {})", name.display(), self.process.pid)
    }

    /// What shows that it was meant to have the library.
    fn sign_of_loss(&self) -> Option<String> {
        let has_library = |process: &Process| maps_library(process) == Some(true);
        let mut ancestors = successors(parent_of(&self.process), parent_of).take(MOST_ANCESTORS);
        let preload = || {
            self.process
                .environ()
                .ok()?
                .remove(OsStr::new("LD_PRELOAD"))
        };
        if let Some(ancestor) = ancestors.find(has_library) {
            Some(format!(
                "it descends from pid {}, which has it",
                ancestor.pid
            ))
        } else if preload().is_some_and(|list| list.to_string_lossy().contains(LIBRARY)) {
            Some("its LD_PRELOAD names it".into())
        } else {
            Some(format!(
                "{} asks for it",
                self.unit_file_with_library()?.display()
            ))
        }
    }

    fn unit_file_with_library(&self) -> Option<PathBuf> {
        let groups = self.process.cgroups().ok()?.0;
        let mut names = groups.iter().flat_map(|group| group.pathname.rsplit('/'));
        let unit = names.find(|name| name.ends_with(".service"))?;
        let template = unit
            .split_once('@')
            .map(|(name, _)| format!("{name}@.service"));
        let units = [unit].into_iter().chain(template.as_deref());
        let paths = units
            .flat_map(|unit| UNIT_DIRECTORIES.map(|directory| Path::new(directory).join(unit)));
        let mut files = paths.flat_map(|path| {
            let drop_ins = fs::read_dir(path.with_extension("service.d"))
                .into_iter()
                .flatten()
                .flatten();
            let drop_ins = drop_ins.map(|entry| entry.path());
            drop_ins
                .filter(|path| path.extension().is_some_and(|it| it == "conf"))
                .chain([path])
        });
        let asks = |line: &str| {
            !line.trim_start().starts_with(['#', ';'])
                && (line.contains("accel run") || line.contains(LIBRARY))
        };
        files.find(|path| {
            path.is_file() && fs::read_to_string(path).is_ok_and(|text| text.lines().any(asks))
        })
    }
}

fn parent_of(process: &Process) -> Option<Process> {
    Process::new(process.stat().ok()?.ppid).ok()
}

/// procfs would give up at a path that is not UTF-8.
fn maps_library(process: &Process) -> Option<bool> {
    let maps = fs::read(format!("/proc/{}/maps", process.pid)).ok()?;
    Some(String::from_utf8_lossy(&maps).contains(LIBRARY))
}
