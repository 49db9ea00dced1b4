//! Every form of send and receive on a UDP socket or an error queue, each as a batch of messages.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::ptr;

use libc::{mmsghdr, msghdr, timespec};
use sockaccel_core::call::slow_path;
use sockaccel_core::fd::Direction;
use sockaccel_core::socket::ReadingErrors;
use sockaccel_core::socket::datagram::{ReceivingDatagrams, SendingDatagrams};
use sockaccel_core::sys::clock::Moment;
use sockaccel_core::sys::fault_guard::can_write;
use sockaccel_core::sys::message::Batch;

use crate::abi::{from_c, to_c};
use crate::waits;

/// `on_kernel` makes the program's own call, and returns its result and how many bytes it moved.
/// That result is returned as `Err`; otherwise we have dealt with this many messages.
#[inline]
unsafe fn run(
    direction: Direction,
    fd: c_int,
    batch: *mut [mmsghdr],
    flags: c_int,
    deadline: Option<Moment>,
    on_kernel: impl FnOnce() -> (isize, usize),
) -> Result<usize, isize> {
    let returned = Cell::new(None);
    let call = || {
        let (result, bytes) = on_kernel();
        returned.set(Some(result));
        from_c(result).map(|_| bytes)
    };
    // SAFETY: the batch is the program's, or made of its arguments.
    let batch = unsafe { Batch::new(batch) };
    let outcome = match direction {
        Direction::Receive if flags & libc::MSG_ERRQUEUE != 0 => {
            slow_path::run(fd, ReadingErrors::new(batch, flags), call)
        }
        Direction::Receive => {
            slow_path::run(fd, ReceivingDatagrams::new(batch, flags, deadline), call)
        }
        Direction::Send => slow_path::run(fd, SendingDatagrams::new(batch, flags), call),
    };
    match (returned.get(), outcome) {
        (None, Ok(count)) => Ok(count),
        (Some(result), Ok(_)) => Err(result),
        (_, failure) => Err(to_c(failure)),
    }
}

/// One message. `report` gets it as it was filled in, unless the kernel has done that.
#[inline]
pub unsafe fn single(
    direction: Direction,
    fd: c_int,
    msg_hdr: msghdr,
    flags: c_int,
    real: impl Fn() -> isize,
    report: impl FnOnce(&msghdr),
) -> isize {
    let mut batch = [mmsghdr {
        msg_hdr,
        msg_len: 0,
    }];
    let on_kernel = || {
        let len = real();
        (len, len as usize)
    };
    let flags = flags & !libc::MSG_WAITFORONE;
    // SAFETY: the message is made of the program's arguments.
    if let Err(returned) = unsafe { run(direction, fd, &raw mut batch, flags, None, on_kernel) } {
        return returned;
    }
    report(&batch[0].msg_hdr);
    batch[0].msg_len as isize
}

pub unsafe fn batch(
    direction: Direction,
    fd: c_int,
    (first, count): (*mut mmsghdr, c_uint),
    flags: c_int,
    timeout: *mut timespec,
    real: impl Fn() -> c_int,
) -> c_int {
    // Linux stops at the first header that it cannot use.
    // SAFETY: the call may write them.
    let is_usable = |from: c_uint, count: c_uint| unsafe {
        can_write(first.wrapping_add(from as usize), count as usize)
    };
    let count = match count {
        count if is_usable(0, count) => count,
        count => (0..count).take_while(|&index| is_usable(index, 1)).count() as c_uint,
    };
    // SAFETY: the program passes a time limit or null.
    let Some(mut limit) =
        (unsafe { waits::in_timespec(timeout, ptr::null()) }).filter(|_| count > 0)
    else {
        return real();
    };
    limit.start();
    let deadline = limit.remaining().map(|left| Moment::now() + left);
    let on_kernel = || {
        let messages = real() as isize;
        // SAFETY: the kernel has filled in this many.
        let len_of = |index| unsafe { (*first.offset(index)).msg_len } as usize;
        (messages, (0..messages).map(len_of).sum())
    };
    let batch = ptr::slice_from_raw_parts_mut(first, count as usize);
    // SAFETY: the program passes `count` messages, and the limit to be written.
    unsafe {
        let outcome = run(direction, fd, batch, flags, deadline, on_kernel);
        outcome
            .inspect(|_| waits::write_remaining(&limit, timeout))
            .map_or_else(|returned| returned as c_int, |count| count as c_int)
    }
}
