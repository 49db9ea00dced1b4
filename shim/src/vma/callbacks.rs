//! Receives on a socket with a callback. It sees each packet while that is only peeked at, so one
//! that it lets through is still there for a wait to report, on any path.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::ffi::c_int;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::{ptr, slice};

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, iovec, msghdr, sockaddr_in6, socklen_t, timespec};
use sockaccel_core::call::callbacks;
use sockaccel_core::fd::table;
use sockaccel_core::socket::wishes::Callback;
use sockaccel_core::sys::{Errno, Result, packets, thread};

use super::{LONGEST_PACKET, inside, recvmsg};
use crate::abi::{from_c, message, note, one};

const DELIVER: c_int = 1;
const HOLD: c_int = 2;
/// A wait stays responsive under a flood that the callback drops.
const MOST_PER_TURN: usize = 64;
/// More than a socket holds. Only a flood gets past it, and that brings new edges.
const MOST_PER_EDGE: usize = 1 << 16;

type Function = unsafe extern "C-unwind" fn(c_int, usize, *mut iovec, *mut Info, usize) -> c_int;

/// `struct vma_info_t`.
#[repr(C, packed)]
struct Info {
    size: usize,
    packet: *mut u8,
    source: *mut sockaddr_in6,
    destination: *mut sockaddr_in6,
    len: usize,
    queued: [u32; 2],
    times: [timespec; 2],
}

/// Our allocator must not be entered where a signal handler could enter it again.
pub struct Found(ManuallyDrop<Arc<Callback>>);

impl Drop for Found {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        note(|_| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

#[inline]
pub fn of(fd: c_int) -> Option<Found> {
    let find = || note(|guard| callbacks::of(guard, fd).map(|it| Found(ManuallyDrop::new(it))))?;
    callbacks::any_ever().then(find).flatten()
}

/// The right to run a socket's callback, and to take what it has let through.
struct Turn<'a> {
    fd: c_int,
    callback: &'a Callback,
    approved: MutexGuard<'a, Option<usize>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.callback.holder.store(0, Relaxed);
    }
}

/// A receive that no callback sees.
pub type Unsifted = unsafe fn(c_int, &mut msghdr, c_int) -> Result<usize>;

/// The same, during a turn.
unsafe fn take(fd: c_int, message: &mut msghdr, flags: c_int) -> Result<usize> {
    // SAFETY: the caller passes a message with its buffers.
    from_c(unsafe { recvmsg(fd, message, flags) })
}

impl<'a> Turn<'a> {
    fn take(fd: c_int, Found(callback): &'a Found) -> Self {
        let approved = callback
            .approved
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        callback.holder.store(thread::handle(), Relaxed);
        Self {
            fd,
            callback,
            approved,
        }
    }

    /// Runs the callback until it lets a packet through, and returns how much of that is left.
    fn sift(&mut self, most: usize) -> Result<usize> {
        for _ in 0..most {
            if let Some(len) = *self.approved {
                return Ok(len);
            }
            let room = inside(|guard| packets::allocate(guard, self.fd, LONGEST_PACKET))?;
            let mut packet = Some(room);
            let outcome = self.judge(&mut packet);
            packet.map(|packet| inside(|guard| packets::free(guard, self.fd, packet)));
            if outcome? == 0 && !table::is_udp(self.fd) {
                return Ok(0);
            }
        }
        self.approved.ok_or(Errno::AGAIN)
    }

    /// Shows the callback one packet, and returns its length. It takes `packet` if it holds it.
    fn judge(&mut self, packet: &mut Option<*mut u8>) -> Result<usize> {
        let (fd, room) = (self.fd, packet.ok_or(Errno::NOMEM)?);
        // SAFETY: zeros are valid addresses and times, the room is ours, and the program has
        // passed a function of this type.
        unsafe {
            let [mut source, mut destination] = [mem::zeroed::<sockaddr_in6>(); 2];
            let [mut source_len, mut destination_len] = [size_of::<sockaddr_in6>() as socklen_t; 2];
            let buffer = one(room.cast(), LONGEST_PACKET);
            let mut peek = message(&buffer, 1, (&raw mut source).cast(), source_len);
            let len = take(fd, &mut peek, MSG_PEEK | MSG_DONTWAIT)?;
            if !table::is_udp(fd) {
                if len == 0 {
                    return Ok(0);
                }
                libc::getpeername(fd, (&raw mut source).cast(), &mut source_len);
            }
            libc::getsockname(fd, (&raw mut destination).cast(), &mut destination_len);
            let start = inside(|guard| Ok(packets::trim(guard, room, len)))?;
            *packet = Some(start);
            let mut info = Info {
                size: size_of::<Info>(),
                packet: start,
                source: &raw mut source,
                destination: &raw mut destination,
                len,
                queued: [0; 2],
                times: mem::zeroed(),
            };
            let function = mem::transmute::<usize, Function>(self.callback.function);
            match function(
                fd,
                1,
                &mut one(start.cast(), len),
                &mut info,
                self.callback.context,
            ) {
                DELIVER => *self.approved = Some(len),
                verdict => {
                    packet.take_if(|_| verdict == HOLD);
                    self.discard(len)?;
                }
            }
            Ok(len)
        }
    }

    fn discard(&self, mut len: usize) -> Result<()> {
        let room = inside(|guard| packets::allocate(guard, self.fd, len.max(1)))?;
        let outcome = loop {
            // SAFETY: the room is ours.
            match unsafe {
                take(
                    self.fd,
                    &mut message(&one(room.cast(), len), 1, ptr::null(), 0),
                    MSG_DONTWAIT,
                )
            } {
                Ok(taken @ 1..) if taken < len && !table::is_udp(self.fd) => len -= taken,
                outcome => break outcome.map(drop),
            }
        };
        inside(|guard| packets::free(guard, self.fd, room)).and(outcome)
    }

    /// On a stream, `message` has one buffer.
    unsafe fn receive(&mut self, message: &mut msghdr, flags: c_int) -> Result<usize> {
        let (approved, is_udp) = (self.sift(MOST_PER_TURN)?, table::is_udp(self.fd));
        // SAFETY: the caller passes a message with its buffers.
        let len = unsafe {
            if !is_udp {
                (*message.msg_iov).iov_len = approved.min((*message.msg_iov).iov_len);
            }
            take(self.fd, message, flags & !MSG_WAITALL | MSG_DONTWAIT)
        };
        if flags & MSG_PEEK == 0 || len.is_err() {
            let left = len.ok().and_then(|len| approved.checked_sub(len));
            *self.approved = left.filter(|&left| left > 0 && !is_udp);
        }
        len
    }
}

/// Whether the socket is still readable once its callback has had its turn. No edge would come for
/// what an edge's turn leaves.
pub fn stays_readable(fd: c_int, is_edge: bool) -> bool {
    let most = if is_edge {
        MOST_PER_EDGE
    } else {
        MOST_PER_TURN
    };
    // An error that a peek meets is the socket's to report.
    of(fd).is_none_or(|callback| match Turn::take(fd, &callback).sift(most) {
        Err(Errno::AGAIN) => false,
        // It listens, or has yet to connect.
        Err(Errno::NOTCONN) => true,
        Err(error) => {
            sockaccel_core::call::slow_path::keep_error(fd, error);
            true
        }
        Ok(_) => true,
    })
}

unsafe fn receive_once(
    fd: c_int,
    (callback, unsifted): (&Found, Unsifted),
    wanted: &mut msghdr,
    flags: c_int,
) -> Result<usize> {
    loop {
        // SAFETY: the caller passes a message with its buffers.
        let outcome = unsafe { Turn::take(fd, callback).receive(wanted, flags) };
        if outcome != Err(Errno::AGAIN) {
            return outcome;
        }
        let mut byte = 0_u8;
        let buffer = one((&raw mut byte).cast(), 1);
        // SAFETY: the byte is ours.
        unsafe {
            unsifted(
                fd,
                &mut message(&buffer, 1, ptr::null(), 0),
                flags & MSG_DONTWAIT | MSG_PEEK,
            )
        }?;
    }
}

/// `wanted` has to have proved usable, with its list of buffers.
#[cold]
pub unsafe fn receive(
    fd: c_int,
    (callback, unsifted): (&Found, Unsifted),
    wanted: &mut msghdr,
    flags: c_int,
) -> Result<usize> {
    // SAFETY: the caller passes a message with its buffers.
    unsafe {
        if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 || wanted.msg_iovlen == 0 {
            return unsifted(fd, wanted, flags);
        }
        if table::is_udp(fd) {
            return receive_once(fd, (callback, unsifted), wanted, flags);
        }
        let (asked, mut total) = (*wanted, 0);
        for buffer in slice::from_raw_parts(asked.msg_iov, asked.msg_iovlen) {
            let mut filled = 0;
            while filled < buffer.iov_len {
                let mut rest = one(
                    buffer.iov_base.wrapping_byte_add(filled),
                    buffer.iov_len - filled,
                );
                let mut part = msghdr {
                    msg_iov: &raw mut rest,
                    msg_iovlen: 1,
                    ..asked
                };
                let may_wait = total == 0 || flags & MSG_WAITALL != 0;
                let len = match receive_once(
                    fd,
                    (callback, unsifted),
                    &mut part,
                    if may_wait {
                        flags
                    } else {
                        flags | MSG_DONTWAIT
                    },
                ) {
                    Err(error) if total == 0 => return Err(error),
                    Err(Errno::AGAIN | Errno::INTR) => return Ok(total),
                    Err(error) => {
                        sockaccel_core::call::slow_path::keep_error(fd, error);
                        return Ok(total);
                    }
                    Ok(len) => len,
                };
                *wanted = msghdr {
                    msg_iov: asked.msg_iov,
                    msg_iovlen: asked.msg_iovlen,
                    ..part
                };
                (filled, total) = (filled + len, total + len);
                if len == 0 || flags & MSG_PEEK != 0 {
                    return Ok(total);
                }
            }
        }
        Ok(total)
    }
}
