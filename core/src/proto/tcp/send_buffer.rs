//! The bytes that the program has written and the peer has not acknowledged.

use super::byte_ring::ByteRing;
use super::segment::LARGEST_WINDOW;
use super::sequence::{Position, SeqRange, distance};

#[derive(Debug)]
pub(super) struct SendBuffer {
    pub ring: ByteRing,
    start: Position,
    limit: usize,
}

impl SendBuffer {
    pub fn new(start: Position, bytes: Vec<u8>, limit: usize) -> Self {
        let limit = limit.clamp(1, LARGEST_WINDOW);
        let ring = ByteRing::new(bytes, limit);
        Self { ring, start, limit }
    }

    /// The first byte that is not acknowledged.
    #[inline(always)]
    pub fn start(&self) -> Position {
        self.start
    }

    #[inline(always)]
    pub fn end(&self) -> Position {
        self.start + self.len() as Position
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.ring.len()
    }

    #[inline(always)]
    pub fn is_writable(&self) -> bool {
        self.free() >= (self.len() / 2).max(1)
    }

    #[inline(always)]
    pub fn space(&mut self, wanted: usize) -> [&mut [u8]; 2] {
        self.ring.rewind_if_empty();
        let wanted = wanted.min(self.free());
        let len = match self.ring.reserve(wanted) {
            true => wanted,
            false => self.ring.spare(),
        };
        self.ring.room(0, len)
    }

    #[inline(always)]
    pub fn commit(&mut self, len: usize) {
        self.ring
            .extend(len.min(self.free()).min(self.ring.spare()));
    }

    #[inline(always)]
    pub fn bytes(&self, span: &SeqRange) -> [&[u8]; 2] {
        let offset = distance(self.start, span.start);
        self.ring.slices(offset, distance(span.start, span.end))
    }

    #[inline(always)]
    pub fn release(&mut self, up_to: Position) {
        self.ring.discard(distance(self.start, up_to));
        self.start = up_to;
    }

    #[inline(always)]
    fn free(&self) -> usize {
        self.limit.saturating_sub(self.len())
    }
}
