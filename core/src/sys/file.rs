//! Reading one of the program's files.

use std::os::fd::RawFd;

use rustix::fs::SeekFrom;

use super::kernel_socket::KernelSocket;
use super::raw::{input, syscall};
use super::span::SpanMut;
use super::{Errno, Result};

pub fn read_at(file: RawFd, target: &mut SpanMut<'_>, offset: i64) -> Result<usize> {
    let target = target.as_span().as_ptr();
    let start = target.expose_provenance();
    let arguments = [file as usize, start, target.len(), offset as usize];
    // SAFETY: `target` is writable.
    unsafe { syscall(libc::SYS_pread64, arguments) }
}

/// The same, but fails with EINPROGRESS unless the bytes are known to be in memory.
pub fn read_cached(file: RawFd, target: &mut SpanMut<'_>, offset: i64) -> Result<usize> {
    let entry = super::buffers::entry(target.as_span().as_ptr());
    let flags = libc::RWF_NOWAIT as usize;
    let arguments = [file as usize, input(&entry), 1, offset as usize, 0, flags];
    // SAFETY: `target` is writable.
    match unsafe { syscall(libc::SYS_preadv2, arguments) } {
        // Some kernels give 0 for bytes that are not cached.
        Ok(0) | Err(_) => Err(Errno::INPROGRESS),
        read => read,
    }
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
