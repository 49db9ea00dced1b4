//! The descriptors that a program starts with, found by no other system call than the loader's.

use std::os::fd::RawFd;

use rustix::fs::{AtFlags, CWD, FileType};

use super::kernel_socket::KernelSocket;
use super::{Errno, private_fd};

/// The search goes this far once it has found a socket, and where Linux does not count a process's
/// descriptors, as before 6.2.
pub const ALWAYS_FOUND: RawFd = 64;
/// Each number costs a system call.
const LIMIT: RawFd = 1 << 16;

pub fn each_socket(mut found: impl FnMut(RawFd)) {
    let listing = rustix::fs::statat(CWD, c"/proc/self/fd", AtFlags::empty());
    let count = listing.map_or(0, |it| it.st_size);
    let mut missing = count - private_fd::count() as i64;
    let mut least = if count > 0 { 0 } else { ALWAYS_FOUND };
    for fd in 0..LIMIT {
        if missing <= 0 && fd >= least {
            return;
        }
        let status = KernelSocket(fd).status();
        if matches!(status, Err(Errno::BADF)) || private_fd::is_private(fd) {
            continue;
        }
        missing -= 1;
        if status.is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Socket) {
            least = ALWAYS_FOUND;
            found(fd);
        }
    }
}
