//! Descriptors that a message passes with SCM_RIGHTS.
//!
//! # Safety
//! An unsafe function here needs a message whose control data can be read.

use std::ffi::c_int;

use libc::msghdr;
use sockaccel_core::call::passing;
use sockaccel_core::fd::table;
use sockaccel_core::sys::hook_guard::HookGuard;
use sockaccel_core::sys::{message, side_stack};

use crate::abi::note;

unsafe fn attached(message: &msghdr) -> impl Iterator<Item = c_int> {
    // SAFETY: the program passes this much control data.
    (unsafe { message::controls(message) }.flatten())
        .filter(|(name, _)| *name == (libc::SOL_SOCKET, libc::SCM_RIGHTS))
        .flat_map(|(_, data)| data.as_chunks().0)
        .map(|&fd| c_int::from_ne_bytes(fd))
}

unsafe fn ours(message: &msghdr) -> impl Iterator<Item = c_int> {
    // SAFETY: as above.
    unsafe { attached(message) }.filter(|&fd| table::is_known(fd))
}

/// Called before `message` is sent through `channel`.
pub unsafe fn sending(channel: c_int, message: &msghdr) {
    let goes_to_peer = message.msg_name.is_null() || message.msg_namelen == 0;
    // SAFETY: as above.
    for fd in unsafe { ours(message) } {
        if let Some(guard) = &HookGuard::enter_anywhere() {
            side_stack::run(guard, || {
                passing::sending(guard, goes_to_peer.then_some(channel), fd)
            });
        }
    }
}

pub unsafe fn send(channel: c_int, message: &msghdr, real: impl Fn() -> isize) -> isize {
    // SAFETY: as above.
    unsafe {
        sending(channel, message);
        let sent = real();
        if sent < 0 {
            not_sent(channel, message);
        }
        sent
    }
}

/// Undoes [`sending`].
pub unsafe fn not_sent(channel: c_int, message: &msghdr) {
    // SAFETY: as above.
    for fd in unsafe { ours(message) } {
        note(|guard| passing::not_sent(guard, channel, fd));
    }
}

/// Called after `message` has been received from `channel`.
pub unsafe fn received(channel: c_int, message: &msghdr, flags: c_int) {
    // A peek leaves the sender's copy to whoever receives next.
    let channel = (flags & libc::MSG_PEEK == 0).then_some(channel);
    // SAFETY: as above.
    for fd in unsafe { attached(message) } {
        note(|guard| passing::received(guard, channel, fd));
    }
}
