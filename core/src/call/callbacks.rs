//! libvma's receive callbacks.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::epoll::SET_AT;
use crate::fd::table;
use crate::socket::SOCKET_AT;
use crate::socket::wishes::Callback;
use crate::sys::hook_guard::HookGuard;
use crate::sys::{Errno, Result, thread};

static ANY_EVER: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn any_ever() -> bool {
    ANY_EVER.load(Relaxed)
}

/// A `function` of 0 takes the callback away.
pub fn register(_: &HookGuard, fd: RawFd, function: usize, context: usize) -> Result<()> {
    let mut socket = SOCKET_AT.lock(fd).ok_or(Errno::INVAL)?;
    socket.base().wishes.callback = (function != 0).then(|| Callback::new(function, context));
    ANY_EVER.store(true, Relaxed);
    Ok(())
}

/// The calls that a callback makes itself do not run it again.
pub fn of(_: &HookGuard, fd: RawFd) -> Option<Arc<Callback>> {
    let callback = SOCKET_AT.lock(fd)?.base().wishes.callback.clone();
    callback.filter(|it| it.holder.load(Relaxed) != thread::handle())
}

/// The socket that the epoll set `set` reports with `data`, and whether only for each edge.
pub fn reported_as(_: &HookGuard, set: RawFd, data: u64) -> Option<(RawFd, bool)> {
    let set = SET_AT.lock(set)?.handle();
    let mut likeliest_first = [data as RawFd]
        .into_iter()
        .chain(table::known_within(0..=RawFd::MAX));
    likeliest_first.find_map(|fd| {
        let events = SOCKET_AT
            .lock(fd)?
            .base()
            .registrations
            .reporting_as(set, data)?;
        Some((fd, events & libc::EPOLLET as u32 != 0))
    })
}
