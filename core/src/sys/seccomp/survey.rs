//! Which of our calls a filter forbids, for `accel doctor`. Each is tried in a child of its own.

use std::ffi::c_int;

use libc::{SIGCHLD, SYS_clone, SYS_clone3, SYS_exit_group, SYS_rseq, SYS_statx, SYS_wait4};
use rustix::process::DumpableBehavior;

use super::{Call, calls, is_filtered};
use crate::sys::Result;
use crate::sys::raw::{output, syscall};

pub struct Forbidden {
    pub call: Call,
    /// Otherwise the call fails.
    pub kills: bool,
}

impl Forbidden {
    /// Whether the library gives up every ring of that allowance, without trying it.
    pub fn is_final(&self) -> bool {
        self.kills || !self.call.may_fail
    }
}

/// Fails if no child can be had.
pub fn forbidden() -> Result<Vec<Forbidden>> {
    let mut found = Vec::new();
    if !is_filtered() {
        return Ok(found);
    }
    // An ignored SIGCHLD would leave no status to wait for.
    // SAFETY: the default action runs no code.
    unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
    // A kill should leave no core file.
    let may_stop_dumps = run_in_child(stop_dumps)?.is_some();
    for call in calls() {
        // Container engines refuse these, and libc then takes an older way. Nor does IPv4 need IPv6.
        let is_optional =
            [SYS_clone3, SYS_rseq, SYS_statx].contains(&call.number) || call.name == "AF_INET6";
        let refused = run_in_child(|| {
            may_stop_dumps.then(stop_dumps);
            call.is_refused() && !is_optional
        })?;
        if refused != Some(false) {
            found.push(Forbidden {
                call,
                kills: refused.is_none(),
            });
        }
    }
    Ok(found)
}

fn stop_dumps() -> bool {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).is_ok()
}

/// Gives `None` if the child was killed.
fn run_in_child(trial: impl FnOnce() -> bool) -> Result<Option<bool>> {
    // SAFETY: the child has a copy of our memory, and makes nothing but system calls.
    let child = unsafe { syscall(SYS_clone, [SIGCHLD as usize]) }?;
    if child == 0 {
        let status = trial().into();
        // SAFETY: it ends only the child.
        let _ = unsafe { syscall(SYS_exit_group, [status]) };
    }
    let mut status: c_int = 0;
    // SAFETY: it writes one int.
    unsafe { syscall(SYS_wait4, [child, output(&mut status), 0]) }?;
    Ok(libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) != 0))
}
