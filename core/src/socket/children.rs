//! The programs that this process has started, which may hold its inheritable sockets.

use std::sync::Mutex;

use rustix::process::{Pid, getpid};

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
    /// The threads whose vfork has an unnamed child, which shares their memory and can name itself.
    vforking: Vec<usize>,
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

/// The child that is starting is that of this thread's vfork.
pub fn vforking(guard: &HookGuard) {
    lock(CHILDREN.get()).vforking.push(guard.thread());
}

/// Called in the child of a vfork, before it execs or exits.
pub fn name_vfork_child(guard: &HookGuard) {
    let mut children = lock(CHILDREN.get());
    if let Some(index) = children
        .vforking
        .iter()
        .position(|&it| it == guard.thread())
    {
        children.vforking.swap_remove(index);
        drop(children);
        settled(guard, Some(getpid().as_raw_pid()));
    }
}

pub(super) fn any_running() -> bool {
    let mut children = lock(CHILDREN.get());
    while children.named.pop_if(|pid| !is_alive(*pid)).is_some() {}
    children.unnamed > 0 || !children.named.is_empty()
}
