//! The BPF programs that filter the packets of one process's cgroup, as systemd's `IPAddressDeny` does.

use std::os::fd::AsRawFd;

use super::programs;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, proc};

/// BPF_CGROUP_INET_INGRESS and BPF_CGROUP_INET_EGRESS.
const HOOKS: [u32; 2] = [0, 1];
/// BPF_F_QUERY_EFFECTIVE: those of its ancestors too.
const EFFECTIVE: u32 = 1;
/// Beside the first version's hierarchies, and alone.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

/// It follows a process that is moved, and otherwise opens nothing more.
pub struct Cgroup {
    memberships: Option<PrivateFd>,
    path: String,
    folder: Option<PrivateFd>,
}

impl Cgroup {
    /// `process` is its name in /proc.
    pub fn of(process: impl std::fmt::Display) -> Self {
        Self {
            memberships: proc::open(&format!("/proc/{process}/cgroup")).ok(),
            path: String::new(),
            folder: None,
        }
    }

    /// Also false if the kernel will not tell.
    pub fn has_filters(&mut self) -> bool {
        let text = (self.memberships.as_ref().and_then(proc::read_whole)).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        if let Some(path) = text.lines().find_map(|line| line.strip_prefix("0::"))
            && path != self.path
        {
            let mut opened = MOUNTS
                .iter()
                .map(|mount| proc::open(&format!("{mount}{path}")));
            match opened.find(|it| !matches!(it, Err(Errno::NOENT))) {
                // The next look tries again.
                Some(Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {}
                found => (self.folder, self.path) = (found.and_then(Result::ok), path.into()),
            }
        }
        let ask = |folder: &PrivateFd, hook| {
            folder.with(|fd| Ok(programs::on(fd.as_raw_fd() as u32, hook, EFFECTIVE).is_some()))
        };
        (self.folder.iter()).any(|folder| HOOKS.iter().any(|&hook| ask(folder, hook) == Ok(true)))
    }
}
