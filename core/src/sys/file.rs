//! Reading one of the program's files.

use std::os::fd::RawFd;

use rustix::fs::SeekFrom;

use super::Result;
use super::kernel_socket::KernelSocket;
use super::raw::syscall;

/// # Safety
/// `target` must be writable.
pub unsafe fn read_at(file: RawFd, target: *mut [u8], offset: i64) -> Result<usize> {
    let arguments = [
        file as usize,
        target.expose_provenance(),
        target.len(),
        offset as usize,
    ];
    // SAFETY: the caller vouches for `target`.
    unsafe { syscall(libc::SYS_pread64, arguments) }
}

pub fn position(file: RawFd) -> Result<i64> {
    KernelSocket(file)
        .with(|fd| rustix::fs::tell(fd))
        .map(u64::cast_signed)
}

pub fn seek(file: RawFd, offset: i64) -> Result<()> {
    let place = SeekFrom::Start(offset.cast_unsigned());
    KernelSocket(file).with(|fd| rustix::fs::seek(fd, place).map(drop))
}
