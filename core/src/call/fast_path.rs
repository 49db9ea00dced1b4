//! Plain sends and receives on a steady flow, in as few instructions as can be.
//!
//! Each gives `None`, having moved nothing, for a call that needs [`super::slow_path`].

use std::cell::Cell;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use crate::fd::Direction;
use crate::socket::{AtOnce, SOCKET_AT, Socket, datagram, stream};
use crate::sys::buffers::{Payload, Room};
use crate::sys::hook_guard::HookGuard;
use crate::sys::span::SpanMut;
use crate::sys::{Errno, Result, panic, poll};
use crate::wait::locked_spin;
use crate::{capture, service};

const SERVED_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_WAITALL;

/// Runs `work` on the locked socket. Gives `None` if it has panicked.
#[inline(always)]
fn with_socket(
    fd: RawFd,
    flags: c_int,
    work: impl FnOnce(&HookGuard, &mut Socket) -> AtOnce,
) -> Option<AtOnce> {
    if flags & !SERVED_FLAGS != 0 || capture::is_capturing() {
        return Some(AtOnce::Unusual);
    }
    let Some(guard) = &HookGuard::enter() else {
        return Some(AtOnce::Unusual);
    };
    poll::pthread_testcancel();
    panic::contain(move || {
        (SOCKET_AT.lock(fd)).map_or(AtOnce::Unusual, |mut socket| work(guard, &mut socket))
    })
}

#[inline(always)]
pub fn send_stream(fd: RawFd, payload: impl Payload, flags: c_int) -> Option<Result<usize>> {
    let outcome = &Cell::new(AtOnce::Unusual);
    with_socket(fd, flags, move |guard, socket| {
        if let Socket::Stream(stream) = socket {
            stream.base.note_call(guard, Direction::Send);
            stream::send_at_once(stream, payload, outcome);
        }
        AtOnce::Unusual
    });
    conclude(outcome.get())
}

#[inline(always)]
pub fn send_datagram(
    fd: RawFd,
    payload: impl Payload,
    flags: c_int,
    address: Option<SocketAddr>,
) -> Option<Result<usize>> {
    let (payload, address) = (&payload, &address);
    let outcome = with_socket(fd, flags, move |guard, socket| {
        let Socket::Datagram(socket) = socket else {
            return AtOnce::Unusual;
        };
        socket.base.note_call(guard, Direction::Send);
        (datagram::send_at_once(socket, payload, address)).map_or(AtOnce::Unusual, AtOnce::Moved)
    });
    // The datagram may have left before the panic, and must not arrive twice.
    outcome.map_or(Some(Err(Errno::NOBUFS)), conclude)
}

/// `IS_MESSAGE` is for a `recvmsg`, which is served only if it has no control message to give.
#[inline(always)]
pub fn receive_stream<const IS_MESSAGE: bool>(
    fd: RawFd,
    mut buffer: impl Room,
    flags: c_int,
) -> Option<Result<usize>> {
    // Moving it into the closure would load as one what was stored in halves, which stalls.
    let buffer = &mut buffer;
    receive(
        fd,
        flags,
        #[inline(always)]
        move |socket| match socket {
            Socket::Stream(stream) if !IS_MESSAGE || !stream::has_report(stream) => {
                stream::receive_at_once(stream, buffer, flags)
            }
            _ => AtOnce::Unusual,
        },
    )
}

/// `report` gets the sender's address.
#[inline(always)]
pub fn receive_datagram(
    fd: RawFd,
    mut buffer: SpanMut<'_>,
    flags: c_int,
    report: Option<impl Fn(SocketAddr) + Copy>,
) -> Option<Result<usize>> {
    receive(
        fd,
        flags,
        #[inline(always)]
        move |socket| match socket {
            Socket::Datagram(socket) => {
                datagram::receive_at_once(socket, &mut buffer, flags, report)
            }
            _ => AtOnce::Unusual,
        },
    )
}

#[inline(always)]
fn receive(
    fd: RawFd,
    flags: c_int,
    mut attempt: impl FnMut(&mut Socket) -> AtOnce,
) -> Option<Result<usize>> {
    conclude(with_socket(fd, flags, move |guard, socket| {
        let base = socket.base();
        if base.wishes.callback.is_some() {
            return AtOnce::Unusual;
        }
        base.note_call(guard, Direction::Receive);
        let mut has_spun = false;
        loop {
            let outcome = attempt(socket);
            if !matches!(outcome, AtOnce::Empty) {
                return outcome;
            }
            let base = socket.base();
            let Some(limit) = base.wait_limit(Direction::Receive, flags) else {
                base.count_failure(Direction::Receive, Errno::AGAIN);
                return AtOnce::Empty;
            };
            if std::mem::replace(&mut has_spun, true) || !locked_spin::until_arrival(guard, socket)
            {
                // A handler runs before the slow path begins, which would wait as if none had.
                if guard.is_interrupted() && (!guard.may_restart() || limit.is_some()) {
                    return AtOnce::Interrupted;
                }
                socket.base().hints.has_spun = true;
                return AtOnce::Unusual;
            }
        }
    })?)
}

#[inline(always)]
fn conclude(outcome: AtOnce) -> Option<Result<usize>> {
    match outcome {
        AtOnce::Moved(len) => Some(Ok(len)),
        AtOnce::Empty => {
            service::relieve_if_starved();
            Some(Err(Errno::AGAIN))
        }
        AtOnce::Interrupted => Some(Err(Errno::INTR)),
        AtOnce::Unusual => None,
    }
}
