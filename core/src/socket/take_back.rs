//! Moving the unread bytes of a queue into the kernel socket.

use std::ffi::c_int;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::{AddressFamily, SocketType};

use super::give_back::TAKE_BACK_TIME;
use crate::ring::Channel;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{Errno, Result, await_condition, poll};

pub const RECEIVE_BUFFER: OptionName = (SOL_SOCKET, libc::SO_RCVBUF);
pub const SEND_BUFFER: OptionName = (SOL_SOCKET, libc::SO_SNDBUF);
pub const BUFFER_LOCKS: OptionName = (SOL_SOCKET, 72);
const UNSENT_LIMIT: OptionName = (IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
const LINGER: OptionName = (SOL_SOCKET, libc::SO_LINGER);
/// Only a kernel that is short of memory refuses bytes after the limits are raised.
const PATIENCE: Duration = Duration::from_secs(1);

static LARGEST_BUFFERS: PerProcess<[std::sync::OnceLock<usize>; 2]> = PerProcess::new();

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

/// The largest queue that can always be taken back. A small receive buffer makes the sender's
/// segments small, and so their overhead large.
pub fn safe_capacity(socket: KernelSocket) -> Result<usize> {
    let receive_buffer: c_int = socket.option(RECEIVE_BUFFER)?;
    Ok((largest_buffer(SEND_BUFFER)? / 2).min(8 * receive_buffer as usize))
}

/// Whether a full queue would fit behind what the kernel socket still has to send.
pub fn would_fit(socket: KernelSocket, capacity: usize) -> bool {
    let Ok([_, _, _, limit, _, queued]) = socket.option::<[u32; 6]>((SOL_SOCKET, libc::SO_MEMINFO))
    else {
        return false;
    };
    let limit = largest_buffer(SEND_BUFFER).unwrap_or(0).max(limit as usize);
    queued as usize + capacity + capacity / 2 <= limit
}

/// Makes closing the socket reset the connection.
pub fn reset_on_close(socket: KernelSocket) {
    let _ = socket.set_option(LINGER, [1, 0]);
}

pub fn resets_on_close(socket: KernelSocket) -> bool {
    socket.option::<[c_int; 2]>(LINGER) == Ok([1, 0])
}

/// While `step` has bytes that the kernel lacks, our death must not look like a clean end.
pub fn with_death_as_reset<T>(socket: KernelSocket, step: impl FnOnce() -> T) -> T {
    let linger = socket.option::<[c_int; 2]>(LINGER).unwrap_or_default();
    reset_on_close(socket);
    let outcome = step();
    let _ = socket.set_option(LINGER, linger);
    outcome
}

/// Returns how many bytes went to the kernel. If they could not all go, the connection is reset.
pub fn run(channel: &Channel, socket: KernelSocket) -> Result<u64> {
    let written = with_death_as_reset(socket, || match channel.take_back() {
        Ok(pieces) => write(socket, pieces, channel.ring().is_partner_gone()),
        Err(_) => Err(Errno::PROTO),
    });
    if written.is_ok_and(|len| len > 0) && channel.remote().is_none() {
        await_departure(socket);
    }
    written.inspect_err(|&error| {
        if error != Errno::PIPE {
            socket.reset();
        }
    })
}

/// The last segments before a borrow may still await their ACK, since the replies took the ring.
/// Bytes that the reader has seen must not seem to vanish behind them.
fn await_departure(socket: KernelSocket) {
    let is_held_up = |info: TcpInfo| info.is_congestion_window_full();
    await_condition(TAKE_BACK_TIME, || {
        socket.unsent() == Ok(0) || !socket.tcp_info().is_ok_and(is_held_up)
    });
}

/// Fails with EPIPE if the connection has ended.
pub fn write(socket: KernelSocket, pieces: [*const [u8]; 2], reader_died: bool) -> Result<u64> {
    let total = pieces[0].len() + pieces[1].len();
    if total == 0 {
        return Ok(0);
    }
    // A send would use up the pending error, which is the program's to see.
    let events = socket.events(poll::PEER_SHUT_DOWN);
    if events & poll::BROKEN != 0 {
        return Err(Errno::PIPE);
    }
    // Linux resets the connection of a process that dies with unread bytes. Doing so here would
    // lose those of ours that wait on the kernel socket.
    if reader_died && events != 0 && socket.unread() == Ok(0) {
        return Err(Errno::CONNRESET);
    }
    let mut raised = None;
    for mut rest in pieces {
        let mut failure = None;
        let finished = await_condition(PATIENCE, || {
            while !rest.is_empty() && failure.is_none() {
                match socket.send(rest) {
                    Ok(sent) => {
                        let start = rest.cast::<u8>().wrapping_add(sent);
                        rest = std::ptr::slice_from_raw_parts(start, rest.len() - sent);
                    }
                    Err(Errno::AGAIN) if raised.is_none() => {
                        raised = Some(RaisedLimits::new(socket))
                    }
                    Err(Errno::AGAIN) => return false,
                    Err(Errno::CONNRESET) => failure = Some(Errno::PIPE),
                    Err(error) => failure = Some(error),
                }
            }
            true
        });
        failure.map_or(finished.then_some(()).ok_or(Errno::NOBUFS), Err)?;
    }
    socket.push();
    Ok(total as u64)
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
