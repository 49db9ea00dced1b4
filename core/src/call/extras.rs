//! What a program asks of us and not of Linux, through libvma's interface or `sockaccel.h`.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use smallvec::SmallVec;

use super::lifecycle;
use crate::config;
use crate::ring::nic;
use crate::socket::stream::Origin;
use crate::socket::{self, SOCKET_AT, Socket, datagram};
use crate::stats::{Path, Reason};
use crate::sys::buffers::Buffers;
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::span::SpanMut;
use crate::sys::{self, Errno, Result};

/// A flow is borrowed within a few of these.
const LOOK_EVERY: Duration = Duration::from_micros(200);

/// Where a socket's next call would go.
pub struct Standing {
    pub path: std::result::Result<Path, Reason>,
    pub cause: Option<&'static str>,
}

/// A dummy send: it goes through a send's steps on a NIC ring, and nothing leaves.
pub fn rehearse_send(_: &HookGuard, fd: RawFd, mut buffers: Buffers<'_>, to: Option<SocketAddr>) {
    let mut payload = [0; nic::LONGEST_REHEARSAL];
    let payload = &mut payload[..buffers.remaining().min(nic::LONGEST_REHEARSAL)];
    buffers.copy_to(&mut SpanMut::from(&mut *payload));
    match SOCKET_AT.lock(fd).as_deref_mut() {
        Some(Socket::Stream(stream)) => _ = stream.connection().map(|it| it.rehearse(payload)),
        Some(Socket::Datagram(socket)) => _ = datagram::rehearse(socket, payload, to),
        _ => {}
    }
}

/// One for each NIC ring that it receives from.
pub fn ring_descriptors(_: &HookGuard, fd: RawFd) -> Result<SmallVec<[RawFd; 4]>> {
    let mut found: SmallVec<_> = match &*SOCKET_AT.lock(fd).ok_or(Errno::INVAL)? {
        Socket::Stream(stream) => (stream.connection().into_iter())
            .filter_map(|connection| connection.ring().descriptor())
            .collect(),
        Socket::Datagram(socket) => datagram::eager::rings(socket)
            .filter_map(|it| it.descriptor())
            .collect(),
        Socket::Listener(_) => SmallVec::new(),
    };
    found.sort_unstable();
    found.dedup();
    Ok(found)
}

pub fn standing(_: &HookGuard, fd: RawFd) -> Option<Standing> {
    let mut socket = SOCKET_AT.lock(fd)?;
    let is_on_ring = socket.is_on_ring();
    let status = &socket.base().status;
    let path = match status.shown() {
        Ok(_) if !is_on_ring => Err(Reason::PartlyBorrowed),
        shown => shown,
    };
    let cause = status.cause();
    Some(Standing { path, cause })
}

/// Makes the socket eager, and waits until it is on a ring. EPERM means that it never will be.
pub fn await_ring(guard: &HookGuard, fd: RawFd, limit: Duration) -> Result<()> {
    let started = Moment::now();
    let mut socket = socket::in_use(fd).ok_or(Errno::NOTSOCK)?;
    match &*socket {
        Socket::Listener(_) => return Err(Errno::PERM),
        Socket::Stream(stream) if stream.origin == Origin::Fresh => return Err(Errno::NOTCONN),
        _ => {}
    }
    socket.base().wishes.is_eager = true;
    socket.hurry();
    let handle = socket.handle();
    drop(socket);
    loop {
        lifecycle::start_service(guard);
        let mut socket = handle.lock().ok_or(Errno::BADF)?;
        match () {
            _ if socket.is_on_ring() => return Ok(()),
            _ if socket.base().is_kernel_only() => return Err(Errno::PERM),
            _ if guard.is_interrupted() => return Err(Errno::INTR),
            _ if started.elapsed() >= limit => return Err(Errno::TIMEDOUT),
            _ => drop(socket),
        }
        sys::pause(LOOK_EVERY.max(started.elapsed() / 64).min(LOOK_EVERY * 25));
    }
}

/// Takes a `use` line, which governs the sockets that have yet to meet the rules.
pub fn add_rule(_: &HookGuard, line: &str) -> Result<()> {
    let refuse = |why| log::warn!("the program's rule {line:?} is refused: {why}");
    config::add_rule(line).map_err(refuse).or(Err(Errno::INVAL))
}
