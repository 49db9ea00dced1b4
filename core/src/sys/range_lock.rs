//! Byte-range locks, which work on sockets as on files.

use std::ffi::c_int;
use std::ops::Range;

use super::Result;
use super::kernel_socket::KernelSocket;
use super::raw::{output, syscall};

fn request(
    socket: KernelSocket,
    command: c_int,
    kind: c_int,
    range: Range<i64>,
) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start,
        l_len: range.end - range.start,
        l_pid: 0,
    };
    let arguments = [socket.0 as usize, command as usize, output(&mut lock)];
    // SAFETY: the lock commands read and write one flock.
    unsafe { syscall(libc::SYS_fcntl, arguments) }?;
    Ok(lock)
}

/// Locks until this process ends or closes any descriptor of the socket.
pub fn lock_for_process(socket: KernelSocket, range: Range<i64>) -> Result<()> {
    request(socket, libc::F_SETLK, libc::F_RDLCK, range).map(drop)
}

/// Locks on behalf of the socket itself, whoever holds it.
pub fn lock_for_socket(socket: KernelSocket, range: Range<i64>) -> Result<()> {
    request(socket, libc::F_OFD_SETLK, libc::F_RDLCK, range).map(drop)
}

/// The same, but it fails with EAGAIN if anyone else has a lock there.
pub fn lock_exclusively(file: KernelSocket, range: Range<i64>) -> Result<()> {
    request(file, libc::F_OFD_SETLK, libc::F_WRLCK, range).map(drop)
}

pub fn unlock_for_socket(socket: KernelSocket, range: Range<i64>) {
    let _ = request(socket, libc::F_OFD_SETLK, libc::F_UNLCK, range);
}

pub fn unlock_for_process(socket: KernelSocket, range: Range<i64>) {
    let _ = request(socket, libc::F_SETLK, libc::F_UNLCK, range);
}

/// The extent of a lock within `range` that is not one of [`lock_for_process`] by this process.
pub fn find_other(socket: KernelSocket, range: Range<i64>) -> Result<Option<Range<i64>>> {
    let found = request(socket, libc::F_GETLK, libc::F_WRLCK, range)?;
    let extent = found.l_start..found.l_start.saturating_add(found.l_len);
    Ok((c_int::from(found.l_type) != libc::F_UNLCK).then_some(extent))
}
