//! The dummy send, which warms the path. Linux ignores its flag, so it must never get there.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::ffi::{c_int, c_uint};

use libc::{mmsghdr, msghdr};
use sockaccel_core::call::extras;
use sockaccel_core::fd::table;
use sockaccel_core::sys::buffers::Buffers;
use sockaccel_core::sys::fault_guard::{can_read, can_write};
use sockaccel_core::sys::message::read_address;
use sockaccel_core::sys::{Errno, Result};

use crate::abi::{note, to_c};

#[inline(always)]
pub fn is_dummy(flags: c_int) -> bool {
    flags & 0x400 != 0
}

/// As in libvma, it is refused on what is not a TCP or UDP socket.
#[cold]
pub unsafe fn send(fd: c_int, message: *const msghdr) -> Result<usize> {
    table::is_known(fd).then_some(()).ok_or(Errno::INVAL)?;
    // SAFETY: the program passes a message with its buffers.
    unsafe {
        let message = can_read(message, 1)
            .then(|| &*message)
            .ok_or(Errno::FAULT)?;
        let buffers = Buffers::new(message.msg_iov, message.msg_iovlen).ok_or(Errno::INVAL)?;
        let to = (!message.msg_name.is_null())
            .then(|| read_address(message.msg_name.cast(), message.msg_namelen));
        let len = buffers.remaining();
        note(|guard| extras::rehearse_send(guard, fd, buffers, to.flatten()));
        Ok(len)
    }
}

#[cold]
pub unsafe fn send_batch(fd: c_int, batch: *mut mmsghdr, count: c_uint) -> c_int {
    let send_one = |index| {
        let entry = batch.wrapping_add(index);
        // SAFETY: the program passes `count` messages, whose lengths are this call's to write.
        unsafe {
            (!table::is_known(fd) || can_write(entry, 1))
                .then_some(())
                .ok_or(Errno::FAULT)?;
            send(fd, entry.cast()).map(|len| (*entry).msg_len = len as c_uint)
        }
    };
    to_c(
        (0..count as usize)
            .try_for_each(send_one)
            .map(|()| count as usize),
    )
}
