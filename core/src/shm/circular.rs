//! A mapping as a circle of bytes, which are copied in and out and never lent.

use std::ptr;

use crate::sys::buffers::Buffers;
use crate::sys::mapping::Mapping;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Bytes(&'a [u8]),
    Buffers(Buffers<'a>),
}

impl Source<'_> {
    pub fn skip(&mut self, len: usize) {
        match self {
            Self::Bytes(bytes) => *bytes = bytes.get(len..).unwrap_or_default(),
            Self::Buffers(buffers) => buffers.skip(len),
        }
    }
}

pub struct Circular(pub Mapping);

impl Circular {
    pub fn capacity(&self) -> usize {
        self.0.size()
    }

    /// Where `len` bytes from `cursor` on lie. They are no more than the capacity.
    fn pieces(&self, cursor: u64, len: usize) -> [*mut [u8]; 2] {
        assert!(len <= self.capacity());
        let (start, at) = (self.0.start().as_ptr(), cursor as usize % self.capacity());
        let first = len.min(self.capacity() - at);
        [
            ptr::slice_from_raw_parts_mut(start.wrapping_add(at), first),
            ptr::slice_from_raw_parts_mut(start, len - first),
        ]
    }

    pub fn write(&self, cursor: u64, len: usize, mut source: Source<'_>) {
        for piece in self.pieces(cursor, len) {
            // SAFETY: the piece is in the mapping, and each copy stays within both sides.
            unsafe {
                match source {
                    Source::Bytes(bytes) => ptr::copy_nonoverlapping(
                        bytes.as_ptr(),
                        piece.cast(),
                        piece.len().min(bytes.len()),
                    ),
                    Source::Buffers(mut buffers) => {
                        buffers.copy_to(&mut crate::sys::span::SpanMut::new(piece));
                    }
                }
            }
            source.skip(piece.len());
        }
    }

    pub fn read(&self, cursor: u64, mut bytes: &mut [u8]) {
        for piece in self.pieces(cursor, bytes.len()) {
            // SAFETY: the piece is in the mapping, and no longer than what is left of `bytes`.
            unsafe { ptr::copy_nonoverlapping(piece.cast(), bytes.as_mut_ptr(), piece.len()) };
            bytes = &mut bytes[piece.len()..];
        }
    }
}
