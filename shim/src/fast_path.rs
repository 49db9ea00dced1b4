//! Plain sends and receives, tried first when their socket is on a ring. Each gives `None`,
//! having done nothing, if the call needs its handler.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr;

use libc::{iovec, msghdr, sockaddr, socklen_t};
use sockaccel_core::call::fast_path;
use sockaccel_core::fd::table;
use sockaccel_core::socket::stream::Report;
use sockaccel_core::sys::buffers::{Buffers, BuffersMut, MAX_TRANSFER, Payload, is_plausible};
use sockaccel_core::sys::fault_guard::{can_read, can_write};
use sockaccel_core::sys::message::{read_address, write_address};
use sockaccel_core::sys::span::{Span, SpanMut};

use crate::abi::{
    can_take_address, describe_received, is_destination_accepted, is_name_accepted, to_c,
};

/// Turns the tests before it into branches, which take half the instructions.
#[cold]
fn unusual<T>() -> Option<T> {
    None
}

#[inline(always)]
fn usual(start: *mut c_void, len: usize) -> Option<*mut [u8]> {
    if !is_plausible(start) || !(1..=MAX_TRANSFER).contains(&len) {
        return unusual();
    }
    Some(ptr::slice_from_raw_parts_mut(start.cast(), len))
}

#[inline(always)]
unsafe fn usual_list<'a>(list: *const iovec, count: usize) -> Option<Buffers<'a>> {
    // SAFETY: the program passes `count` buffers.
    unsafe { Buffers::new(list, count) }.filter(|buffers| buffers.remaining() > 0)
}

#[inline(always)]
pub unsafe fn receive(fd: c_int, start: *mut c_void, len: usize, flags: c_int) -> Option<isize> {
    // SAFETY: the buffer is the program's.
    let buffer = unsafe { SpanMut::new(usual(start, len)?) };
    match table::is_udp(fd) {
        true => fast_path::receive_datagram(fd, buffer, flags, None::<fn(SocketAddr)>),
        false => fast_path::receive_stream::<false>(fd, buffer, flags),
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
            fast_path::receive_stream::<false>(fd, buffer, flags)?.inspect(|_| *source_len = 0)
        };
        Some(to_c(received))
    }
}

#[inline(always)]
pub unsafe fn receive_list(fd: c_int, list: *const iovec, count: c_int) -> Option<isize> {
    if table::is_udp(fd) {
        return None;
    }
    // SAFETY: the program has passed them to a receive.
    let buffers = unsafe { BuffersMut::new(usual_list(list, count as usize)?) };
    fast_path::receive_stream::<false>(fd, buffers, 0).map(to_c)
}

#[inline(always)]
pub unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> Option<isize> {
    // SAFETY: the program passes a message with its buffers, which is this call's to write.
    unsafe {
        if table::is_udp(fd)
            || !can_write(message, 1)
            || !is_name_accepted((*message).msg_name, (*message).msg_namelen, false)
        {
            return None;
        }
        let buffers = BuffersMut::new(usual_list((*message).msg_iov, (*message).msg_iovlen)?);
        let received = fast_path::receive_stream::<true>(fd, buffers, flags)?;
        Some(to_c(received.inspect(|_| {
            describe_received(&mut *message, flags, Report::default())
        })))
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
    address: (*const sockaddr, socklen_t),
) -> Option<isize> {
    // SAFETY: the arguments are the program's.
    unsafe { send_payload(fd, Span::new(usual(start, len)?), flags, address) }
}

#[inline(always)]
pub unsafe fn send_list(fd: c_int, list: *const iovec, count: c_int) -> Option<isize> {
    // SAFETY: the arguments are the program's.
    unsafe { send_payload(fd, usual_list(list, count as usize)?, 0, (ptr::null(), 0)) }
}

#[inline(always)]
unsafe fn send_payload(
    fd: c_int,
    payload: impl Payload,
    flags: c_int,
    (address, address_len): (*const sockaddr, socklen_t),
) -> Option<isize> {
    // SAFETY: the address is the program's.
    unsafe {
        if !table::is_udp(fd) {
            return match is_destination_accepted(address, address_len) {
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
    let is_plain = |message: &&msghdr| message.msg_controllen == 0;
    // SAFETY: the program passes a message with its buffers.
    unsafe {
        let message = can_read(message, 1).then(|| &*message).filter(is_plain)?;
        let buffers = usual_list(message.msg_iov, message.msg_iovlen)?;
        let address = (message.msg_name.cast_const().cast(), message.msg_namelen);
        send_payload(fd, buffers, flags, address)
    }
}
