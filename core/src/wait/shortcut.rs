//! Plain sends and receives of one buffer on a steady flow, in as few instructions as can be.
//!
//! Each gives `None`, having moved nothing, for a call that needs [`super::transfer::run`].

use std::cell::Cell;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::linger;
use crate::capture;
use crate::socket::{Direction, Shortcut, Socket, table};
use crate::sys::buffers::Buffers;
use crate::sys::hook_guard::HookGuard;
use crate::sys::{Errno, Result, panic, poll};

const SERVED_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_WAITALL;

/// Runs `work` on the locked socket. Gives `None` if it has panicked.
#[inline(always)]
fn with_socket(
    fd: RawFd,
    flags: c_int,
    work: impl FnOnce(&HookGuard, &mut Socket) -> Shortcut,
) -> Option<Shortcut> {
    let is_served = flags & !SERVED_FLAGS == 0 && !capture::is_capturing();
    if !is_served {
        return Some(Shortcut::Closed);
    }
    let Some(guard) = &HookGuard::enter() else {
        return Some(Shortcut::Closed);
    };
    poll::pthread_testcancel();
    panic::contain(move || {
        table::socket(fd).map_or(Shortcut::Closed, |mut socket| work(guard, &mut socket))
    })
}

/// # Safety
/// `payload` must be readable.
#[inline(always)]
pub unsafe fn send_stream(fd: RawFd, payload: *const [u8], flags: c_int) -> Option<Result<usize>> {
    // Bytes that have moved must not move again after a panic.
    let outcome = &Cell::new(Shortcut::Closed);
    with_socket(fd, flags, move |guard, socket| {
        socket.rhythm.note_call(guard, Direction::Send);
        // SAFETY: the caller vouches for it.
        outcome.set(unsafe { socket.send_stream_at_once(payload) });
        if let Shortcut::Moved(len) = outcome.get() {
            socket.review_send(Ok(Some(len)));
        }
        outcome.get()
    });
    conclude(outcome.get())
}

#[inline(always)]
pub fn send_datagram(
    fd: RawFd,
    payload: Buffers<'_>,
    flags: c_int,
    address: Option<SocketAddr>,
) -> Option<Result<usize>> {
    let outcome = with_socket(fd, flags, move |guard, socket| {
        socket.rhythm.note_call(guard, Direction::Send);
        (socket.send_datagram_at_once(payload, address)).map_or(Shortcut::Closed, Shortcut::Moved)
    });
    // The datagram may have left before the panic, and must not arrive twice.
    outcome.map_or(Some(Err(Errno::NOBUFS)), conclude)
}

/// # Safety
/// `buffer` must be writable.
#[inline(always)]
pub unsafe fn receive_stream(fd: RawFd, buffer: *mut [u8], flags: c_int) -> Option<Result<usize>> {
    // SAFETY: the caller vouches for it.
    receive(
        fd,
        flags,
        #[inline(always)]
        move |socket| unsafe {
            socket.receive_stream_at_once(buffer, flags & libc::MSG_WAITALL != 0)
        },
    )
}

/// `report` gets the datagram's source.
///
/// # Safety
/// `buffer` must be writable.
#[inline(always)]
pub unsafe fn receive_datagram(
    fd: RawFd,
    buffer: *mut [u8],
    flags: c_int,
    report: Option<impl Fn(SocketAddr) + Copy>,
) -> Option<Result<usize>> {
    // SAFETY: the caller vouches for it.
    receive(
        fd,
        flags,
        #[inline(always)]
        move |socket| unsafe { socket.receive_datagram_at_once(buffer, report) },
    )
}

#[inline(always)]
fn receive(
    fd: RawFd,
    flags: c_int,
    attempt: impl Fn(&mut Socket) -> Shortcut,
) -> Option<Result<usize>> {
    conclude(with_socket(fd, flags, move |guard, socket| {
        socket.rhythm.note_call(guard, Direction::Receive);
        let mut has_lingered = false;
        loop {
            match attempt(socket) {
                Shortcut::Empty if socket.patience(Direction::Receive, flags).is_none() => {
                    return give_up(socket);
                }
                Shortcut::Empty if !has_lingered && linger::until_arrival(guard, socket) => {}
                Shortcut::Empty => return leave_to_wait(guard, socket, flags),
                outcome => return outcome,
            }
            has_lingered = true;
        }
    })?)
}

/// A signal's handler runs before the transfer begins, which would then wait as if none had come.
#[inline]
fn leave_to_wait(guard: &HookGuard, socket: &mut Socket, flags: c_int) -> Shortcut {
    let has_limit = || socket.patience(Direction::Receive, flags) != Some(None);
    if guard.is_interrupted() && (!guard.may_restart() || has_limit()) {
        return Shortcut::Interrupted;
    }
    socket.rhythm.has_lingered = true;
    Shortcut::Closed
}

#[inline]
fn give_up(socket: &mut Socket) -> Shortcut {
    if !socket.trusts_empty_ring() {
        return Shortcut::Closed;
    }
    socket.count_failure(Direction::Receive, Errno::AGAIN);
    Shortcut::Empty
}

#[inline(always)]
fn conclude(outcome: Shortcut) -> Option<Result<usize>> {
    match outcome {
        Shortcut::Moved(len) => Some(Ok(len)),
        Shortcut::Empty => Some(Err(Errno::AGAIN)),
        Shortcut::Interrupted => Some(Err(Errno::INTR)),
        Shortcut::Closed => None,
    }
}
