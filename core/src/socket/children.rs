//! The programs that this process has started, which may hold its inheritable sockets.

use std::sync::Mutex;

use rustix::process::Pid;

use crate::sys::fork_family::is_alive;
use crate::sys::hook_guard::HookGuard;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

static CHILDREN: PerProcess<Mutex<Children>> = PerProcess::new();

#[derive(Default)]
struct Children {
    /// Those of system and popen, whose pids we are not told, and those being spawned.
    unnamed: usize,
    named: Vec<Pid>,
}

pub fn starting() {
    lock(CHILDREN.get()).unnamed += 1;
}

/// Called when a child that was starting has ended, or else has got the pid `running_as`.
pub fn settled(_: &HookGuard, running_as: Option<i32>) {
    let mut children = lock(CHILDREN.get());
    children.unnamed = children.unnamed.saturating_sub(1);
    // Pruning only when the list is full keeps a spawn O(1) on average.
    if children.named.len() == children.named.capacity() {
        children.named.retain(|&pid| is_alive(pid));
    }
    children.named.extend(running_as.and_then(Pid::from_raw));
}

pub(super) fn any_running() -> bool {
    let mut children = lock(CHILDREN.get());
    while children.named.pop_if(|pid| !is_alive(*pid)).is_some() {}
    children.unnamed > 0 || !children.named.is_empty()
}
