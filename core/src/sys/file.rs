//! Reading one of the program's files.

use std::os::fd::RawFd;

use super::Result;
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
    // SAFETY: lseek takes no pointer.
    unsafe { syscall(libc::SYS_lseek, [file as usize, 0, libc::SEEK_CUR as usize]) }
        .map(|at| at as i64)
}

pub fn seek(file: RawFd, offset: i64) -> Result<()> {
    // SAFETY: as above.
    unsafe {
        syscall(
            libc::SYS_lseek,
            [file as usize, offset as usize, libc::SEEK_SET as usize],
        )
    }
    .map(drop)
}
