//! The calls that move one buffer, tried first when their socket is on a ring. Each gives `None`,
//! having done nothing, if the call needs its handler.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr;

use libc::{msghdr, sockaddr, socklen_t};
use sockaccel_core::call::fast_path;
use sockaccel_core::fd::table;
use sockaccel_core::sys::buffers::{MAX_TRANSFER, is_plausible};
use sockaccel_core::sys::fault_guard::can_read;
use sockaccel_core::sys::message::{read_address, write_address};
use sockaccel_core::sys::span::{Span, SpanMut};

use crate::abi::{can_take_address, to_c};

#[inline(always)]
fn usual(start: *mut c_void, len: usize) -> Option<*mut [u8]> {
    (is_plausible(start) && (1..=MAX_TRANSFER).contains(&len))
        .then(|| ptr::slice_from_raw_parts_mut(start.cast(), len))
}

#[inline(always)]
pub unsafe fn receive(fd: c_int, start: *mut c_void, len: usize, flags: c_int) -> Option<isize> {
    // SAFETY: the buffer is the program's.
    let buffer = unsafe { SpanMut::new(usual(start, len)?) };
    match table::is_udp(fd) {
        true => fast_path::receive_datagram(fd, buffer, flags, None::<fn(SocketAddr)>),
        false => fast_path::receive_stream(fd, buffer, flags),
    }
    .map(to_c)
}

#[inline(always)]
pub unsafe fn receive_from(
    fd: c_int,
    start: *mut c_void,
    len: usize,
    flags: c_int,
    (source, source_len): (*mut sockaddr, *mut socklen_t),
) -> Option<isize> {
    // SAFETY: the arguments are the program's.
    unsafe {
        if source.is_null() {
            return receive(fd, start, len, flags);
        }
        let buffer =
            SpanMut::new(usual(start, len).filter(|_| can_take_address(source, source_len))?);
        let received = if table::is_udp(fd) {
            let report = move |address| write_address(address, source, &mut *source_len);
            fast_path::receive_datagram(fd, buffer, flags, Some(report))?
        } else {
            // TCP reports no source.
            fast_path::receive_stream(fd, buffer, flags)?.inspect(|_| *source_len = 0)
        };
        Some(to_c(received))
    }
}

#[inline(always)]
pub unsafe fn send(fd: c_int, start: *mut c_void, len: usize, flags: c_int) -> Option<isize> {
    // SAFETY: the arguments are the program's.
    unsafe { send_to(fd, start, len, flags, (ptr::null(), 0)) }
}

#[inline(always)]
pub unsafe fn send_to(
    fd: c_int,
    start: *mut c_void,
    len: usize,
    flags: c_int,
    (address, address_len): (*const sockaddr, socklen_t),
) -> Option<isize> {
    // SAFETY: the arguments are the program's.
    unsafe {
        let payload = Span::new(usual(start, len)?);
        if !table::is_udp(fd) {
            let is_plain = address_len as usize <= size_of::<libc::sockaddr_storage>();
            return match is_plain {
                true => fast_path::send_stream(fd, payload, flags).map(to_c),
                false => None,
            };
        }
        let address = match address.is_null() {
            true => None,
            false => Some(read_address(address, address_len)?),
        };
        fast_path::send_datagram(fd, payload, flags, address).map(to_c)
    }
}

#[inline(always)]
pub unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> Option<isize> {
    let is_plain = |message: &&msghdr| message.msg_iovlen == 1 && message.msg_controllen == 0;
    // SAFETY: the program passes a message with its buffers.
    unsafe {
        let message = can_read(message, 1).then(|| &*message).filter(is_plain)?;
        let buffer = can_read(message.msg_iov, 1).then(|| &*message.msg_iov)?;
        let address = (message.msg_name.cast_const().cast(), message.msg_namelen);
        send_to(fd, buffer.iov_base, buffer.iov_len, flags, address)
    }
}
