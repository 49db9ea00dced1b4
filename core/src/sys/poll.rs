//! The kernel's poll and epoll.

use std::ffi::{c_int, c_long};
use std::os::fd::RawFd;
use std::time::Duration;

pub use libc::{epoll_event as EpollEvent, pollfd as PollFd};

use super::hook_guard::HookGuard;
use super::raw::{input, output, syscall};
use super::{Errno, Result};

/// The array of the program's epoll_wait, which the kernel's call may write too.
pub struct UserEvents(*mut [EpollEvent]);

impl UserEvents {
    /// # Safety
    /// `events` must be writable for as long as the result is used.
    #[inline]
    pub unsafe fn new(events: *mut [EpollEvent]) -> Self {
        Self(events)
    }

    #[inline]
    pub fn get(&mut self) -> &mut [EpollEvent] {
        // SAFETY: the caller of `new` vouched for it.
        unsafe { &mut *self.0 }
    }
}

/// Readiness bits, which poll and epoll number alike.
pub type Events = u32;

pub const READABLE: Events = (libc::EPOLLIN | libc::EPOLLRDNORM) as Events;
pub const WRITABLE: Events = (libc::EPOLLOUT | libc::EPOLLWRNORM) as Events;
pub const URGENT: Events = libc::EPOLLPRI as Events;
pub const PEER_SHUT_DOWN: Events = libc::EPOLLRDHUP as Events;
/// Reported whether or not they are asked for.
pub const BROKEN: Events = (libc::EPOLLERR | libc::EPOLLHUP) as Events;
pub const ANY: Events = READABLE | WRITABLE | URGENT | PEER_SHUT_DOWN;

unsafe extern "C-unwind" {
    fn pthread_setcanceltype(kind: c_int, previous: *mut c_int) -> c_int;
    /// Ends the thread, by unwinding, if it has been cancelled.
    pub safe fn pthread_testcancel();
}

#[inline]
pub fn entry(fd: RawFd, events: Events) -> PollFd {
    PollFd {
        fd,
        events: events as i16,
        revents: 0,
    }
}

/// Polls without waiting, and returns how many entries have events.
#[inline]
pub fn check(entries: &mut [PollFd]) -> Result<usize> {
    // SAFETY: the kernel writes within `entries`.
    match unsafe { syscall(libc::SYS_poll, [output(entries), entries.len(), 0]) } {
        Err(Errno::INTR) => Ok(0),
        result => result,
    }
}

pub fn is_readable(fd: RawFd) -> bool {
    check(&mut [entry(fd, READABLE)]) == Ok(1)
}

/// Unlike [`sleep`], it is no cancellation point.
pub fn await_readable(fd: RawFd, milliseconds: usize) {
    let mut entry = entry(fd, READABLE);
    // SAFETY: the kernel writes within the one entry.
    let _ = unsafe { syscall(libc::SYS_poll, [output(&mut entry), 1, milliseconds]) };
}

/// Polls for at most `limit`. A signal that is held back ends it, with 0 or EINTR, and
/// pthread_cancel unwinds from it.
#[inline]
pub fn sleep(guard: &HookGuard, entries: &mut [PollFd], limit: Duration) -> Result<usize> {
    let limit = input(guard.sleep_limit(limit));
    // SAFETY: the kernel writes within `entries` and the limit.
    unsafe { cancellably(libc::SYS_ppoll, [output(entries), entries.len(), limit, 0]) }
}

/// Makes a system call that pthread_cancel unwinds from.
///
/// # Safety
/// The arguments must be valid for the call.
// Cancellation strikes at any instruction here, so this frame must have nothing to drop.
#[inline(never)]
pub(super) unsafe fn cancellably(number: c_long, arguments: [usize; 4]) -> Result<usize> {
    const ASYNCHRONOUS: c_int = 1;
    let mut previous = 0;
    // SAFETY: the caller vouches for the call, and nothing else runs while cancellation is
    // asynchronous.
    unsafe {
        pthread_setcanceltype(ASYNCHRONOUS, &mut previous);
        let result = syscall(number, arguments);
        pthread_setcanceltype(previous, &mut previous);
        result
    }
}

pub fn epoll_control(set: RawFd, operation: c_int, fd: RawFd, event: EpollEvent) -> Result<()> {
    let arguments = [set as usize, operation as usize, fd as usize, input(&event)];
    // SAFETY: the kernel only reads `event`.
    unsafe { syscall(libc::SYS_epoll_ctl, arguments) }.map(drop)
}

/// Takes a set's events without waiting.
#[inline]
pub fn epoll_take(set: RawFd, events: &mut [EpollEvent]) -> Result<usize> {
    let arguments = [set as usize, output(events), events.len(), 0];
    // SAFETY: the kernel writes within `events`.
    unsafe { syscall(libc::SYS_epoll_wait, arguments) }
}
