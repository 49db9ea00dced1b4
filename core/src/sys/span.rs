//! Bytes that someone else may change at any moment: a partner's, a device's or the program's.
//! They are only ever copied, and never seen through a reference.

use std::marker::PhantomData;
use std::ptr;

use libc::iovec;

use super::buffers::{Buffers, BuffersMut};
use super::copy;

/// Readable for `'a`.
#[derive(Clone, Copy)]
pub struct Span<'a>(iovec, PhantomData<&'a [u8]>);

/// Writable for `'a`.
pub struct SpanMut<'a>(Span<'a>);

impl<'a> Span<'a> {
    /// # Safety
    /// `bytes` must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(bytes: *const [u8]) -> Self {
        Self(super::buffers::entry(bytes), PhantomData)
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.iov_len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.0.iov_base.cast(), self.len())
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split(self, len: usize) -> (Self, Self) {
        let (mut first, mut rest) = (self, self);
        first.0.iov_len = len.min(self.len());
        rest.0.iov_base = self.0.iov_base.wrapping_byte_add(first.len());
        rest.0.iov_len -= first.len();
        (first, rest)
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len(), 0);
        SpanMut::from(&mut bytes[start..]).fill_from(self);
    }

    /// As the buffers of a send.
    #[inline(always)]
    pub fn buffers(&self) -> Buffers<'_> {
        // SAFETY: the bytes are readable for as long as `self` lives.
        unsafe { Buffers::single(&self.0) }
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// `bytes` must be writable for `'a`, and overlap no span that is copied to it.
    #[inline(always)]
    pub unsafe fn new(bytes: *mut [u8]) -> Self {
        // SAFETY: what is writable is readable.
        Self(unsafe { Span::new(bytes) })
    }

    #[inline(always)]
    pub fn as_span(&self) -> Span<'_> {
        self.0
    }

    #[inline(always)]
    pub fn into_span(self) -> Span<'a> {
        self.0
    }

    /// The same bytes. They are only ever copied to, so two spans of them do no harm.
    #[inline(always)]
    pub fn again(&self) -> SpanMut<'_> {
        SpanMut(self.0)
    }

    /// As the buffers of a receive.
    #[inline(always)]
    pub fn buffers(&mut self) -> BuffersMut<'_> {
        // SAFETY: the caller of `new` vouched for that.
        unsafe { BuffersMut::new(self.0.buffers()) }
    }

    /// Copies as much as fits, and returns how much that was, unless the program's memory is bad.
    #[inline(always)]
    pub fn fill_from(&mut self, source: Span<'_>) -> Option<usize> {
        let len = source.len().min(self.0.len());
        // SAFETY: both have that many bytes, as the callers of `new` vouched.
        unsafe { copy::payload(source.0.iov_base.cast(), self.0.0.iov_base.cast(), len) }
            .then_some(len)
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: it is a slice.
        unsafe { Self::new(bytes) }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: it is a slice, which nothing else can reach.
        unsafe { Self::new(bytes) }
    }
}
