//! The sizes of a kernel socket's buffers.

use std::ffi::c_int;

use linux_raw_sys::net::{SOCK_RCVBUF_LOCK, SOCK_SNDBUF_LOCK};

use super::options::{BUFFER_LOCKS, RECEIVE_BUFFER, SEND_BUFFER};
use crate::sys::kernel_socket::{KernelSocket, OptionName, PEEK_OFFSET};

const LOW_WATER: OptionName = (libc::SOL_SOCKET, libc::SO_RCVLOWAT);

/// The smaller of the buffers that the program has set, if it has set any.
pub fn smallest_chosen(socket: KernelSocket) -> Option<usize> {
    let locks: u32 = socket.option(BUFFER_LOCKS).ok()?;
    let buffers = [
        (SEND_BUFFER, SOCK_SNDBUF_LOCK),
        (RECEIVE_BUFFER, SOCK_RCVBUF_LOCK),
    ];
    let chosen = buffers.into_iter().filter(|(_, lock)| locks & lock != 0);
    let size = |(name, _)| socket.option::<c_int>(name).ok();
    chosen.filter_map(size).min().map(|size| size as usize)
}

/// Makes room for `bytes` as automatic tuning would: within tcp_rmem, and unless the program has
/// set a size. Linux does that for a low-water mark, and keeps the room when the mark is lowered.
pub fn grow_receive_buffer(socket: KernelSocket, bytes: usize) {
    if let Ok(usual) = socket.option::<c_int>(LOW_WATER) {
        let _ = socket.set_option(LOW_WATER, bytes.min(c_int::MAX as usize) as c_int);
        let _ = socket.set_option(LOW_WATER, usual);
    }
    // A window that had closed is announced again only by a receive, which must not move the offset.
    let has_offset = socket
        .option(PEEK_OFFSET)
        .is_ok_and(|offset: c_int| offset >= 0);
    if !has_offset && socket.unread().is_ok_and(|unread| unread > 0) {
        let _ = socket.peek(&mut [0]);
    }
}

/// Makes room for `bytes` beyond what the socket holds. Linux opens a window only by whole segments.
pub fn reopen_window(socket: KernelSocket, bytes: usize) {
    const LOOPBACK_SEGMENT: usize = 64 << 10;
    if let Ok(memory) = socket.memory() {
        grow_receive_buffer(
            socket,
            memory.received as usize + bytes + 2 * LOOPBACK_SEGMENT,
        );
    }
}
