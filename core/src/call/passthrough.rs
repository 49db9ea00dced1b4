//! Sends and receives on a TCP flow that stays on the kernel for now, which only need counting.

use std::ffi::c_int;
use std::os::fd::RawFd;

use super::duties::DUTIES;
use crate::fd::Direction;
use crate::service;
use crate::socket::{InKernel, SOCKET_AT, Socket};
use crate::sys::hook_guard::{HookGuard, errno, set_errno};
use crate::sys::{Errno, panic};

/// With these, what the call returns is how far the stream has moved.
const PLAIN_FLAGS: c_int =
    libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_WAITALL | libc::MSG_MORE;

/// Lets the program's own call be made. `None` means that it needs [`super::slow_path`].
#[inline(always)]
pub fn enter(fd: RawFd, direction: Direction, flags: c_int) -> Option<InKernel> {
    if flags & !PLAIN_FLAGS != 0 {
        return None;
    }
    // It has to be dropped if a handler unwinds as the thread leaves, which a result would not be.
    let mut in_kernel = None;
    if let Some(guard) = &HookGuard::enter() {
        service::start_if_wanted(guard, &DUTIES);
        panic::contain(|| {
            if let Some(mut socket) = SOCKET_AT.lock(fd)
                && let Socket::Stream(stream) = &mut *socket
                && stream.base.holding().has_joined()
                && !stream.base.may_have_error()
                && stream.base.wishes.callback.is_none()
                && stream.skip_call()
            {
                in_kernel = Some(InKernel::new(&mut socket, Some(direction)));
            }
        });
    }
    in_kernel
}

/// Counts what the call has `returned`, and keeps its errno even if a handler runs meanwhile.
#[inline(always)]
pub fn leave(in_kernel: InKernel, returned: isize) {
    let outcome = usize::try_from(returned).map_err(|_| errno());
    panic::contain(move || in_kernel.finish(outcome.map_err(Errno::from_raw_os_error)));
    if let Err(error) = outcome {
        set_errno(error);
    }
}
