//! The program's buffers in one send or receive.

use std::ffi::{c_int, c_void};
use std::{mem, ptr, slice};

use libc::iovec;

use super::kernel_socket::KernelSocket;
use super::raw::{output, syscall};
use super::span::{Span, SpanMut};
use super::{Result, copy, fault_guard};

/// The most that Linux moves in one call.
pub const MAX_TRANSFER: usize = 0x7fff_f000;

/// Whether a program could have memory there.
#[inline]
pub fn is_plausible(start: *const c_void) -> bool {
    (1..1 << 56).contains(&start.addr())
}

#[inline]
pub fn entry(bytes: *const [u8]) -> iovec {
    iovec {
        iov_base: bytes.cast_mut().cast(),
        iov_len: bytes.len(),
    }
}

/// A position in a list of buffers.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    rest: &'a [iovec],
    /// Into the first of `rest`.
    offset: usize,
    remaining: usize,
}

impl<'a> Buffers<'a> {
    /// Gives `None` for a list that Linux would refuse or cut short.
    ///
    /// # Safety
    /// The list, unless null, and its buffers must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(list: *const iovec, count: usize) -> Option<Self> {
        let rest = match count {
            0 => &[],
            _ if count > libc::UIO_MAXIOV as usize || !fault_guard::can_read(list, count) => {
                return None;
            }
            // SAFETY: the caller vouches for the list.
            _ => unsafe { slice::from_raw_parts(list, count) },
        };
        let mut remaining = 0;
        for buffer in rest {
            let plausible =
                is_plausible(buffer.iov_base) || buffer.iov_base.is_null() && buffer.iov_len == 0;
            if !plausible || buffer.iov_len > MAX_TRANSFER - remaining {
                return None;
            }
            remaining += buffer.iov_len;
        }
        Some(Self {
            rest,
            offset: 0,
            remaining,
        })
    }

    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub(super) unsafe fn single(buffer: &'a iovec) -> Self {
        Self {
            rest: slice::from_ref(buffer),
            offset: 0,
            remaining: buffer.iov_len,
        }
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    pub fn skip(&mut self, len: usize) {
        self.try_advance(len, |_, _, _| true);
    }

    /// Fills `target`, and says whether the buffers could be read. If not, it stays where it was.
    #[inline(always)]
    pub fn copy_to(&mut self, target: &mut SpanMut<'_>) -> bool {
        let target = target.as_span().as_ptr().cast_mut();
        // SAFETY: both ranges are within what the makers of the span and of `self` vouched for.
        self.try_advance(target.len(), |buffer, at, len| unsafe {
            copy::payload(buffer, target.cast::<u8>().add(at), len)
        })
    }

    /// Moves on by `len` bytes, passing each piece's address, place in `len` and length. If `visit`
    /// refuses one, it stays where it was.
    #[inline(always)]
    fn try_advance(
        &mut self,
        len: usize,
        mut visit: impl FnMut(*mut u8, usize, usize) -> bool,
    ) -> bool {
        let len = len.min(self.remaining);
        let (mut rest, mut offset, mut done) = (self.rest, self.offset, 0);
        while done < len {
            let buffer = rest[0];
            let (start, room) = (buffer.iov_base.cast::<u8>(), buffer.iov_len - offset);
            let piece = room.min(len - done);
            if !visit(start.wrapping_add(offset), done, piece) {
                return false;
            }
            done += piece;
            (rest, offset) = match piece == room {
                true => (&rest[1..], 0),
                false => (rest, offset + piece),
            };
        }
        (self.rest, self.offset, self.remaining) = (rest, offset, self.remaining - len);
        true
    }

    /// For a send that could not be undone once it had begun to copy.
    #[inline(always)]
    pub fn are_readable(&self) -> bool {
        for buffer in self.rest {
            if !fault_guard::can_read(buffer.iov_base.cast::<u8>(), buffer.iov_len) {
                return false;
            }
        }
        true
    }

    /// Sends to the kernel without blocking.
    pub fn send_to(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize> {
        self.exchange(libc::SYS_sendmsg, socket, flags)
    }

    fn exchange(&mut self, call: i64, socket: KernelSocket, flags: c_int) -> Result<usize> {
        let begun;
        let list = match self.rest.first() {
            Some(first) if self.offset > 0 => {
                begun = [iovec {
                    iov_base: first.iov_base.wrapping_byte_add(self.offset),
                    iov_len: first.iov_len - self.offset,
                }];
                &begun
            }
            _ => self.rest,
        };
        // SAFETY: zeros are a valid msghdr.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (list.as_ptr().cast_mut(), list.len());
        let flags = (flags | libc::MSG_DONTWAIT) as usize;
        // SAFETY: the kernel checks the buffers itself.
        let moved = unsafe { syscall(call, [socket.0 as usize, output(&mut message), flags]) }?;
        self.skip(moved);
        Ok(moved)
    }
}

/// The same for buffers that may be filled.
#[derive(Clone, Copy)]
pub struct BuffersMut<'a>(Buffers<'a>);

impl<'a> BuffersMut<'a> {
    /// # Safety
    /// They must be writable for `'a`.
    #[inline(always)]
    pub unsafe fn new(buffers: Buffers<'a>) -> Self {
        Self(buffers)
    }

    #[inline(always)]
    pub fn as_buffers(self) -> Buffers<'a> {
        self.0
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.0.remaining
    }

    /// Copies as much as fits, and says whether the buffers could be written. If not, it stays
    /// where it was.
    #[inline(always)]
    pub fn fill_from(&mut self, source: Span<'_>) -> bool {
        let source = source.as_ptr();
        // SAFETY: both ranges are within what the makers of the span and of `self` vouched for.
        self.0.try_advance(source.len(), |buffer, at, len| unsafe {
            copy::payload(source.cast::<u8>().add(at), buffer, len)
        })
    }

    /// Receives from the kernel without blocking.
    pub fn receive_from(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize> {
        self.0.exchange(libc::SYS_recvmsg, socket, flags)
    }

    /// The same, taking at most `limit` bytes, which is not 0.
    pub fn receive_at_most(
        &mut self,
        limit: usize,
        socket: KernelSocket,
        flags: c_int,
    ) -> Result<usize> {
        if limit >= self.remaining() {
            return self.receive_from(socket, flags);
        }
        let mut list = Vec::new();
        { self.0 }.try_advance(limit, |start, _, len| {
            list.push(entry(ptr::slice_from_raw_parts(start, len)));
            true
        });
        let mut first_part = Buffers {
            rest: &list,
            offset: 0,
            remaining: limit,
        };
        let moved = first_part.exchange(libc::SYS_recvmsg, socket, flags)?;
        self.0.skip(moved);
        Ok(moved)
    }
}

/// All that a send on the fast path has to move. One buffer is a [`Span`], which needs no loop.
pub trait Payload: Copy {
    fn size(&self) -> usize;

    fn buffers(&self) -> Buffers<'_>;

    /// Says whether the program's memory could be read. `target` has its size.
    fn copy_into(&self, target: SpanMut<'_>) -> bool;
}

impl Payload for Span<'_> {
    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn buffers(&self) -> Buffers<'_> {
        Span::buffers(self)
    }

    #[inline(always)]
    fn copy_into(&self, mut target: SpanMut<'_>) -> bool {
        target.fill_from(*self).is_some()
    }
}

impl Payload for Buffers<'_> {
    #[inline(always)]
    fn size(&self) -> usize {
        self.remaining
    }

    #[inline(always)]
    fn buffers(&self) -> Buffers<'_> {
        *self
    }

    #[inline(always)]
    fn copy_into(&self, mut target: SpanMut<'_>) -> bool {
        { *self }.copy_to(&mut target)
    }
}

/// The same for a receive.
pub trait Room {
    fn size(&self) -> usize;

    fn buffers(&mut self) -> BuffersMut<'_>;

    /// Copies to its start, and says whether the program's memory could be written.
    fn put(&mut self, source: Span<'_>) -> bool;
}

impl Room for SpanMut<'_> {
    #[inline(always)]
    fn size(&self) -> usize {
        self.as_span().len()
    }

    #[inline(always)]
    fn buffers(&mut self) -> BuffersMut<'_> {
        SpanMut::buffers(self)
    }

    #[inline(always)]
    fn put(&mut self, source: Span<'_>) -> bool {
        self.fill_from(source).is_some()
    }
}

impl Room for BuffersMut<'_> {
    #[inline(always)]
    fn size(&self) -> usize {
        self.remaining()
    }

    #[inline(always)]
    fn buffers(&mut self) -> BuffersMut<'_> {
        *self
    }

    #[inline(always)]
    fn put(&mut self, source: Span<'_>) -> bool {
        { *self }.fill_from(source)
    }
}
