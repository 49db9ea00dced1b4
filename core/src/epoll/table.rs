//! The process's sets, and the descriptors that name them.

use std::os::fd::RawFd;

use super::set::EpollSet;
use crate::fd::table::{self, Mark};
use crate::fd::{Descriptors, Index, Locked, Pool};
use crate::shm::WaiterSlot;

pub static SETS: Pool<EpollSet> = Pool::new();
pub static SET_AT: Index<EpollSet> = Index::new();

/// Called after epoll_create has returned `fd`.
pub fn track(fd: RawFd) {
    if table::can_hold(fd) {
        let new = |number: usize| EpollSet::new(Descriptors::new(fd), WaiterSlot::of(!number));
        enter(&SETS.insert(|handle| new(handle.number())), fd);
    }
}

pub fn add_descriptor(mut set: Locked<EpollSet>, fd: RawFd) {
    set.descriptors.add(fd);
    enter(&set, fd);
}

fn enter(set: &Locked<EpollSet>, fd: RawFd) {
    SET_AT.set(fd, Some(set));
    table::mark(fd, Mark::EpollSet);
}

/// Called before `fd` is closed, or else once it is known to have been.
pub fn forget(fd: RawFd, is_still_open: bool) {
    let Some(mut set) = SET_AT.lock(fd) else {
        return;
    };
    table::mark(fd, Mark::Unknown);
    SET_AT.set(fd, None);
    set.eviction.in_kernel.forget_abandoned();
    let is_awaited = set.descriptors.waiters > 0 || !set.eviction.in_kernel.is_empty();
    if set.descriptors.len() == 1 && is_awaited && is_still_open {
        set.descriptors.keep_open();
    }
    set.descriptors.remove(fd);
    // They may be polling that number.
    set.wake_sleepers();
    release(set);
}

/// Forgets a set that was kept only for waiting threads, if none is left.
#[inline]
pub(super) fn release(set: Locked<EpollSet>) {
    if set.descriptors.is_spent() && set.eviction.in_kernel.is_empty() {
        SETS.remove(set);
    }
}
