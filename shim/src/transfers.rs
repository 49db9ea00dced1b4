//! Every form of send and receive.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::ptr;

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use sockaccel_core::call::slow_path;
use sockaccel_core::fd::{Direction, table};
use sockaccel_core::socket::stream::{FileSource, Receiving, Sending};
use sockaccel_core::sys::Result;
use sockaccel_core::sys::buffers::{Buffers, BuffersMut, MAX_TRANSFER};
use sockaccel_core::sys::fault_guard::{can_read, can_write};

use crate::abi::{
    self, can_take_address, describe_received, from_c, is_destination_accepted, is_name_accepted,
    to_c,
};
use crate::vma::{callbacks, dummy, real};
use crate::{cancellation, datagrams, rights, waits};

/// Whatever is odd about a call is left to the kernel, by passing no buffers.
#[inline]
fn run(
    direction: Direction,
    fd: c_int,
    buffers: Option<Buffers<'_>>,
    flags: c_int,
    real: impl FnOnce() -> isize,
) -> isize {
    let call = || from_c(real());
    to_c(match (buffers, direction) {
        (Some(buffers), Direction::Receive) => {
            // SAFETY: the program has passed them to a receive.
            let buffers = unsafe { BuffersMut::new(buffers) };
            slow_path::run(fd, Receiving::new(buffers, flags), call)
        }
        (Some(buffers), Direction::Send) => slow_path::run(fd, Sending::new(buffers, flags), call),
        (None, _) => slow_path::run_on_kernel(fd, direction, flags, "an unusual argument", call),
    })
}

fn run_on_kernel(
    (direction, fd): (Direction, c_int),
    flags: c_int,
    cause: &'static str,
    real: impl FnOnce() -> isize,
) -> isize {
    to_c(slow_path::run_on_kernel(
        fd,
        direction,
        flags,
        cause,
        || from_c(real()),
    ))
}

/// read, write and their vector forms, with the flags of preadv2.
#[inline]
pub unsafe fn as_file(
    direction: Direction,
    fd: c_int,
    list: *const iovec,
    count: c_int,
    flags: c_int,
    real: impl Fn() -> isize,
) -> isize {
    if !table::is_known(fd) {
        return real();
    }
    // SAFETY: the program passes `count` buffers.
    let buffers = unsafe { Buffers::new(list, count as usize) };
    let is_udp = table::is_udp(fd);
    let flags = match flags {
        0 => Some(0),
        libc::RWF_NOWAIT => Some(libc::MSG_DONTWAIT),
        _ => None,
    };
    match (buffers, flags) {
        // Unlike recv, these return at once when there is nothing to move.
        (Some(buffers), _) if buffers.remaining() == 0 => real(),
        (Some(_), Some(flags))
            if direction == Direction::Receive
                && let Some(callback) = callbacks::of(fd) =>
        {
            let mut message = abi::message(list, count as usize, ptr::null(), 0);
            // SAFETY: as above.
            to_c(unsafe { callbacks::receive(fd, (&callback, take_unsifted), &mut message, flags) })
        }
        (Some(_), Some(flags)) if is_udp => {
            let message = abi::message(list, count as usize, ptr::null(), 0);
            // SAFETY: as above.
            unsafe { datagrams::single(direction, fd, message, flags, real, |_| ()) }
        }
        (_, Some(flags)) => run(direction, fd, buffers, flags, real),
        _ => run(direction, fd, None, 0, real),
    }
}

/// write, which unlike writev reaches the socket with no bytes too, and sends an empty datagram.
#[inline]
pub unsafe fn write_one(fd: c_int, buffer: iovec, real: impl Fn() -> isize) -> isize {
    // SAFETY: the arguments are the program's.
    unsafe {
        if table::is_udp(fd) || buffer.iov_len == 0 {
            send(fd, buffer, 0, (ptr::null(), 0), real)
        } else {
            as_file(Direction::Send, fd, &buffer, 1, 0, real)
        }
    }
}

/// Whether a receive with these `flags` reads whole messages.
#[inline]
fn has_messages(fd: c_int, flags: c_int) -> bool {
    table::is_udp(fd) || flags & libc::MSG_ERRQUEUE != 0
}

/// Runs `describe` after a receive that the kernel did not make, to fill in what it would have.
#[inline]
fn receive_described(
    fd: c_int,
    receiving: Option<Receiving<'_>>,
    flags: c_int,
    real: impl Fn() -> isize,
    describe: impl FnOnce(),
) -> isize {
    let Some(receiving) = receiving else {
        return run(Direction::Receive, fd, None, flags, real);
    };
    let by_kernel = Cell::new(false);
    let received = slow_path::run(fd, receiving, || {
        by_kernel.set(true);
        from_c(real())
    });
    if received.is_ok() && !by_kernel.get() {
        describe();
    }
    to_c(received)
}

#[inline]
pub unsafe fn receive(
    fd: c_int,
    buffer: iovec,
    flags: c_int,
    source: Option<(*mut sockaddr, *mut socklen_t)>,
    real: impl Fn() -> isize,
) -> isize {
    if !table::is_known(fd) {
        return real();
    }
    let source_len = source
        .filter(|(address, _)| !address.is_null())
        .map(|(_, len)| len);
    // SAFETY: the program passes this buffer, and room for the address.
    let buffers = unsafe {
        let is_whole = |(address, len): (*mut sockaddr, _)| {
            address.is_null() || can_take_address(address, len)
        };
        Buffers::new(&buffer, 1).filter(|_| source.is_none_or(is_whole))
    };
    let callback = callbacks::of(fd);
    if (has_messages(fd, flags) || callback.is_some()) && buffers.is_some() {
        let address = source.map_or(ptr::null(), |(address, _)| address);
        // SAFETY: the program passes the length, to be read and written.
        return unsafe {
            let mut message = abi::message(&buffer, 1, address, source_len.map_or(0, |len| *len));
            let report = |filled: &msghdr| _ = source_len.map(|len| *len = filled.msg_namelen);
            match &callback {
                Some(callback) => to_c(
                    callbacks::receive(fd, (callback, take_unsifted), &mut message, flags)
                        .inspect(|_| report(&message)),
                ),
                None => datagrams::single(Direction::Receive, fd, message, flags, real, report),
            }
        };
    }
    // SAFETY: the program has passed them to a receive.
    let receiving = buffers.map(|it| Receiving::new(unsafe { BuffersMut::new(it) }, flags));
    receive_described(fd, receiving, flags, real, || {
        if let Some(len) = source_len {
            // SAFETY: the program passes the length to be written. TCP reports no source.
            unsafe { *len = 0 };
        }
    })
}

#[inline]
pub unsafe fn receive_message(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
    real: impl Fn() -> isize,
) -> isize {
    // SAFETY: the program passes a message with its buffers, which is this call's to write.
    unsafe {
        let is_usable = |_: &_| {
            can_write(message, 1)
                && Buffers::new((*message).msg_iov, (*message).msg_iovlen).is_some()
        };
        match callbacks::of(fd).filter(is_usable) {
            Some(callback) => to_c(callbacks::receive(
                fd,
                (&callback, take_unsifted),
                &mut *message,
                flags,
            )),
            None => receive_unsifted(fd, message, flags, real),
        }
    }
}

unsafe fn take_unsifted(fd: c_int, message: &mut msghdr, flags: c_int) -> Result<usize> {
    let message = &raw mut *message;
    // SAFETY: the caller passes a message with its buffers.
    from_c(unsafe { receive_unsifted(fd, message, flags, || real::recvmsg(fd, message, flags)) })
}

unsafe fn receive_unsifted(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
    real: impl Fn() -> isize,
) -> isize {
    // SAFETY: the message is this call's to write.
    if !table::is_known(fd) || !unsafe { can_write(message, 1) } {
        let received = real();
        if received >= 0 {
            // SAFETY: the kernel has just filled the message in.
            unsafe { rights::received(fd, &*message, flags) };
        }
        return received;
    }
    // SAFETY: the program passes a message with its buffers.
    let buffers = unsafe {
        Buffers::new((*message).msg_iov, (*message).msg_iovlen)
            .filter(|_| is_name_accepted((*message).msg_name, (*message).msg_namelen, false))
    };
    if has_messages(fd, flags) && buffers.is_some() {
        // SAFETY: as above.
        return unsafe {
            datagrams::single(Direction::Receive, fd, *message, flags, real, |filled| {
                *message = *filled
            })
        };
    }
    let report = &Cell::default();
    // SAFETY: as above.
    let receiving = buffers.map(|it| Receiving::new(unsafe { BuffersMut::new(it) }, flags));
    let receiving = receiving.map(|it| it.reporting(report));
    // SAFETY: as above.
    let describe = || unsafe { describe_received(&mut *message, flags, report.get()) };
    receive_described(fd, receiving, flags, real, describe)
}

/// A connected stream ignores the address of a send, unless it is too long or cannot be read.
#[inline]
pub unsafe fn send(
    fd: c_int,
    buffer: iovec,
    flags: c_int,
    (address, address_len): (*const sockaddr, socklen_t),
    real: impl Fn() -> isize,
) -> isize {
    if dummy::is_dummy(flags) {
        // SAFETY: the arguments are the program's.
        return to_c(unsafe { dummy::send(fd, &abi::message(&buffer, 1, address, address_len)) });
    }
    if !table::is_known(fd) {
        return real();
    }
    if table::is_udp(fd) && (address.is_null() || address_len > 0) {
        let message = abi::message(&buffer, 1, address, address_len);
        // SAFETY: the arguments are the program's.
        return unsafe { datagrams::single(Direction::Send, fd, message, flags, real, |_| ()) };
    }
    let is_plain = !table::is_udp(fd) && is_destination_accepted(address, address_len);
    // SAFETY: the program passes this buffer.
    let buffers = unsafe { Buffers::new(&buffer, 1) }.filter(|_| is_plain);
    run(Direction::Send, fd, buffers, flags, real)
}

/// A message that is to be sent, if it could concern us, and it and its control data can be read.
unsafe fn to_look_at<'a>(message: *const msghdr) -> Option<&'a msghdr> {
    // SAFETY: the program leaves it alone during the call.
    let message =
        (table::highest_known() >= 0 && can_read(message, 1)).then(|| unsafe { &*message })?;
    let control = message.msg_control.cast::<u8>();
    (control.is_null() || can_read(control, message.msg_controllen)).then_some(message)
}

pub unsafe fn send_message(
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
    real: impl Fn() -> isize,
) -> isize {
    if dummy::is_dummy(flags) {
        // SAFETY: the arguments are the program's.
        return to_c(unsafe { dummy::send(fd, message) });
    }
    // SAFETY: the program passes a message with its buffers.
    let Some(message) = (unsafe { to_look_at(message) }) else {
        return real();
    };
    if !table::is_known(fd) {
        // SAFETY: as above.
        return unsafe { rights::send(fd, message, real) };
    }
    if table::is_udp(fd) {
        // SAFETY: as above.
        return unsafe { datagrams::single(Direction::Send, fd, *message, flags, real, |_| ()) };
    }
    if message.msg_controllen != 0 {
        return run_on_kernel((Direction::Send, fd), flags, "a control message", real);
    }
    // SAFETY: as above.
    let buffers = unsafe { Buffers::new(message.msg_iov, message.msg_iovlen) }
        .filter(|_| is_name_accepted(message.msg_name, message.msg_namelen, true));
    run(Direction::Send, fd, buffers, flags, real)
}

/// Goes through a batch on a stream. `each` returns a message's length, and whether to go on.
unsafe fn one_by_one(
    batch: *mut mmsghdr,
    count: c_uint,
    mut each: impl FnMut(*mut msghdr) -> Result<(usize, bool)>,
) -> c_int {
    let saved_errno = sockaccel_core::sys::hook_guard::errno();
    let mut done = 0;
    while done < count as usize {
        // SAFETY: the program passes `count` messages.
        let entry = unsafe { &mut *batch.add(done) };
        let (len, goes_on) = match each(&mut entry.msg_hdr) {
            Err(error) if done == 0 => return to_c(Err(error)),
            Err(_) => break,
            Ok(outcome) => outcome,
        };
        entry.msg_len = len as c_uint;
        done += 1;
        if !goes_on {
            break;
        }
    }
    sockaccel_core::sys::hook_guard::set_errno(saved_errno);
    done as c_int
}

pub unsafe fn receive_batch(
    fd: c_int,
    batch: *mut mmsghdr,
    count: c_uint,
    mut flags: c_int,
    timeout: *mut timespec,
    real: impl Fn() -> c_int,
) -> c_int {
    if !table::is_known(fd) || batch.is_null() {
        let received = real();
        for index in 0..received.max(0) as usize {
            // SAFETY: the kernel has just filled that message in.
            unsafe { rights::received(fd, &(*batch.add(index)).msg_hdr, flags) };
        }
        return received;
    }
    if table::is_udp(fd) && callbacks::of(fd).is_none() {
        // SAFETY: the arguments are the program's.
        return unsafe {
            datagrams::batch(Direction::Receive, fd, (batch, count), flags, timeout, real)
        };
    }
    // SAFETY: the program passes a time limit or null.
    let Some(mut limit) = (unsafe { waits::in_timespec(timeout, ptr::null()) }) else {
        return real();
    };
    limit.start();
    let each = |message: *mut msghdr| {
        // SAFETY: the message is the program's, and this is our own hook.
        let len =
            from_c(unsafe { crate::table::recvmsg(fd, message, flags & !libc::MSG_WAITFORONE) });
        let is_first = std::ptr::eq(message, batch.cast());
        let len = len.inspect_err(|&error| {
            if !is_first {
                slow_path::keep_error(fd, error)
            }
        })?;
        if flags & libc::MSG_WAITFORONE != 0 {
            flags |= libc::MSG_DONTWAIT;
        }
        // As on Linux, the limit is looked at only between messages.
        // SAFETY: the limit was made from it.
        unsafe { waits::write_remaining(&limit, timeout) };
        Ok((len, limit.remaining().is_none_or(|left| !left.is_zero())))
    };
    // SAFETY: the arguments are the program's.
    unsafe { one_by_one(batch, count, each) }
}

pub unsafe fn send_batch(
    fd: c_int,
    batch: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    real: impl Fn() -> c_int,
) -> c_int {
    let count = count.min(libc::UIO_MAXIOV as c_uint);
    let each = |message: *mut msghdr| {
        // SAFETY: the message is the program's, and this is our own hook.
        let len = from_c(unsafe { crate::table::sendmsg(fd, message, flags) })?;
        // SAFETY: as above.
        let buffers = unsafe { Buffers::new((*message).msg_iov, (*message).msg_iovlen) };
        let is_whole = buffers.is_some_and(|buffers| buffers.remaining() == len);
        Ok((len, is_whole))
    };
    // SAFETY: the program passes `count` messages.
    unsafe {
        if batch.is_null() {
            real()
        } else if dummy::is_dummy(flags) {
            dummy::send_batch(fd, batch, count)
        } else if !table::is_known(fd) {
            let from = |first: c_int| {
                (first.max(0) as usize..count as usize)
                    .map_while(|index| to_look_at(batch.wrapping_add(index).cast()))
            };
            from(0).for_each(|message| rights::sending(fd, message));
            let sent = real();
            from(sent).for_each(|message| rights::not_sent(fd, message));
            sent
        } else if table::is_udp(fd) {
            let no_limit = ptr::null_mut();
            datagrams::batch(Direction::Send, fd, (batch, count), flags, no_limit, real)
        } else {
            one_by_one(batch, count, each)
        }
    }
}

pub unsafe fn send_file(
    to: c_int,
    from: c_int,
    offset: *mut off_t,
    len: usize,
    real: impl Fn() -> isize,
) -> isize {
    let real = || cancellation::as_the_program_chose(&real);
    if !table::is_known(to)
        || table::is_udp(to)
        || table::is_known(from)
        || (len as isize) < 0
        // SAFETY: it is the call's to write.
        || !(offset.is_null() || unsafe { can_write(offset, 1) && offset.read_unaligned() >= 0 })
    {
        return splice(from, to, "sendfile", real);
    }
    if len == 0 {
        return real();
    }
    // SAFETY: the program passes an offset or null. A cell lets the kernel's call write it too.
    let offset = unsafe { offset.cast::<Cell<off_t>>().as_ref() };
    let source = FileSource::new(from, offset, len.min(MAX_TRANSFER));
    to_c(slow_path::run(to, Sending::new(source, 0), || {
        from_c(real())
    }))
}

pub fn splice(from: c_int, to: c_int, name: &'static str, real: impl Fn() -> isize) -> isize {
    match (table::is_known(from), table::is_known(to)) {
        (true, _) => run_on_kernel((Direction::Receive, from), 0, name, real),
        (_, true) => run_on_kernel((Direction::Send, to), 0, name, real),
        _ => real(),
    }
}
