//! Reading one of the program's files.

use std::os::fd::RawFd;

use rustix::fs::SeekFrom;

use super::Result;
use super::kernel_socket::KernelSocket;
use super::raw::syscall;
use super::span::SpanMut;

pub fn read_at(file: RawFd, target: &mut SpanMut<'_>, offset: i64) -> Result<usize> {
    let target = target.as_span().as_ptr();
    let start = target.expose_provenance();
    let arguments = [file as usize, start, target.len(), offset as usize];
    // SAFETY: `target` is writable.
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
