//! Moving bytes that a ring has not delivered into the kernel socket.

use std::ffi::c_int;
use std::sync::OnceLock;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::{AddressFamily, SocketType};

use crate::socket::buffers;
use crate::socket::options::{BUFFER_LOCKS, RECEIVE_BUFFER, SEND_BUFFER};
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::span::Span;
use crate::sys::{Errno, Result, poll};

const UNSENT_LIMIT: OptionName = (IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
const LINGER: OptionName = (SOL_SOCKET, libc::SO_LINGER);

static LARGEST_BUFFERS: PerProcess<[OnceLock<usize>; 2]> = PerProcess::new();

/// Twice wmem_max or rmem_max, found by asking for too much, since /proc may be absent.
pub fn largest_buffer(buffer: OptionName) -> Result<usize> {
    let largest = &LARGEST_BUFFERS.get()[usize::from(buffer == SEND_BUFFER)];
    if let Some(&known) = largest.get() {
        return Ok(known);
    }
    let probe = PrivateFd::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    let granted: c_int = probe.with_socket(|probe| {
        probe.set_option(buffer, c_int::MAX)?;
        probe.option(buffer)
    })?;
    Ok(*largest.get_or_init(|| granted as usize))
}

/// The largest queue that the program's settings allow, and that can always be taken back. A small
/// receive buffer makes the sender's segments small, and so their overhead large.
pub fn safe_capacity(socket: KernelSocket) -> Result<usize> {
    let receive_buffer: c_int = socket.option(RECEIVE_BUFFER)?;
    let returnable = (largest_buffer(SEND_BUFFER)? / 2).min(8 * receive_buffer as usize);
    Ok(returnable.min(buffers::smallest_chosen(socket).unwrap_or(usize::MAX)))
}

/// Whether a full queue would fit behind what the kernel socket still has to send.
pub fn would_fit(socket: KernelSocket, capacity: usize) -> bool {
    let largest = largest_buffer(SEND_BUFFER).unwrap_or(0);
    socket.memory().is_ok_and(|memory| {
        memory.queued as usize + capacity + capacity / 2 <= largest.max(memory.send_buffer as usize)
    })
}

/// Makes closing the socket reset the connection.
pub fn reset_on_close(socket: KernelSocket) {
    let _ = socket.set_option(LINGER, [1, 0]);
}

pub fn close_gently(socket: KernelSocket) {
    let _ = socket.set_option(LINGER, [0, 0]);
}

pub fn resets_on_close(socket: KernelSocket) -> bool {
    socket.option::<[c_int; 2]>(LINGER) == Ok([1, 0])
}

/// While we have bytes that the kernel lacks, our death must not look like a clean end.
#[derive(Clone, Copy)]
pub struct DeathResets([c_int; 2]);

impl DeathResets {
    pub fn new(socket: KernelSocket) -> Self {
        let usual = Self::unarmed(socket);
        reset_on_close(socket);
        usual
    }

    /// For undoing another process's.
    pub fn unarmed(socket: KernelSocket) -> Self {
        Self(socket.option(LINGER).unwrap_or_default())
    }

    pub fn end(self, socket: KernelSocket) {
        let _ = socket.set_option(LINGER, self.0);
    }
}

/// Returns how many bytes the kernel has taken, which is all unless it is short of memory. Fails
/// with EPIPE if the connection has ended.
pub fn write(socket: KernelSocket, bytes: Span<'_>) -> Result<usize> {
    if bytes.is_empty() {
        return Ok(0);
    }
    // A send would use up the pending error, which is the program's to see.
    if socket.events(0) & poll::BROKEN != 0 {
        return Err(Errno::PIPE);
    }
    let (mut rest, mut raised) = (bytes, None);
    while !rest.is_empty() {
        match socket.send(rest.as_ptr()) {
            Ok(sent) => rest = rest.split(sent).1,
            Err(Errno::AGAIN) if raised.is_none() => raised = Some(RaisedLimits::new(socket)),
            Err(Errno::AGAIN) => break,
            Err(Errno::CONNRESET) => return Err(Errno::PIPE),
            Err(error) => return Err(error),
        }
    }
    socket.push();
    Ok(bytes.len() - rest.len())
}

/// Lifts the limits on what a socket queues, until dropped.
struct RaisedLimits {
    socket: KernelSocket,
    usual: [(OptionName, Result<c_int>); 3],
}

impl RaisedLimits {
    fn new(socket: KernelSocket) -> Self {
        let mut usual =
            [UNSENT_LIMIT, SEND_BUFFER, BUFFER_LOCKS].map(|name| (name, socket.option(name)));
        let _ = socket.set_option(UNSENT_LIMIT, c_int::MAX);
        let (_, buffer) = &mut usual[1];
        // Automatic tuning can pass what may be asked for, and asking would then shrink it.
        if buffer.is_ok_and(|size| (size as usize) < largest_buffer(SEND_BUFFER).unwrap_or(0)) {
            let _ = socket.set_option(SEND_BUFFER, c_int::MAX);
            // The kernel doubles what it is given.
            *buffer = buffer.map(|size| size / 2);
        } else {
            *buffer = Err(Errno::ALREADY);
        }
        Self { socket, usual }
    }
}

impl Drop for RaisedLimits {
    fn drop(&mut self) {
        for (name, value) in self.usual {
            let _ = value.and_then(|value| self.socket.set_option(name, value));
        }
    }
}
