//! The received stream: unread bytes, and beyond them those that came out of order.

use arrayvec::ArrayVec;

use super::byte_ring::ByteRing;
use super::ranges::Ranges;
use super::sequence::{Position, SeqRange, distance};

/// Bytes that come early go straight to their place in the ring.
#[derive(Debug)]
pub(super) struct Reassembly {
    pub ring: ByteRing,
    next: Position,
    islands: Ranges,
    /// A position in each of the islands that grew last, the latest first.
    recent: ArrayVec<Position, 4>,
}

impl Reassembly {
    pub fn new(unread: Vec<u8>, next: Position, ceiling: usize) -> Self {
        Self {
            ring: ByteRing::new(unread, ceiling),
            next,
            islands: Ranges::default(),
            recent: ArrayVec::new(),
        }
    }

    /// The first byte that has not arrived.
    #[inline(always)]
    pub fn next(&self) -> Position {
        self.next
    }

    #[inline(always)]
    pub fn has_holes(&self) -> bool {
        !self.islands.is_empty()
    }

    #[inline(always)]
    pub fn unread(&self) -> [&[u8]; 2] {
        self.ring.slices(0, self.ring.len())
    }

    #[inline(always)]
    pub fn unread_len(&self) -> usize {
        self.ring.len()
    }

    #[inline(always)]
    pub fn consume(&mut self, len: usize) {
        self.ring.discard(len.min(self.ring.len()));
        if !self.has_holes() {
            self.ring.rewind_if_empty();
        }
    }

    /// Takes the next bytes of a stream without holes.
    #[inline(always)]
    pub fn append(&mut self, bytes: &[u8]) {
        if self.store(0, bytes) {
            self.advance(self.next + bytes.len() as Position);
        }
    }

    /// Takes bytes that start at or after [`Self::next`].
    pub fn insert(&mut self, start: Position, bytes: &[u8]) {
        if bytes.is_empty() || !self.store(distance(self.next, start), bytes) {
            return;
        }
        let end = start + bytes.len() as Position;
        if start == self.next {
            let next = self.islands.absorb(end);
            self.advance(next);
            self.recent.retain(|position| *position > next);
            return;
        }
        self.islands.insert(start..end);
        if let Some(island) = self.islands.containing(start) {
            self.recent.retain(|position| !island.contains(position));
            self.recent.truncate(self.recent.capacity() - 1);
            self.recent.insert(0, start);
        }
    }

    /// The first stretch of a span that has arrived before, if the span starts with one.
    pub fn known_start_of(&self, span: &SeqRange) -> Option<SeqRange> {
        let known_end = match span.start < self.next {
            true => self.next,
            false => self.islands.containing(span.start)?.end,
        };
        Some(span.start..span.end.min(known_end))
    }

    /// In the order that RFC 2018 asks for.
    pub fn recent_islands(&self) -> impl Iterator<Item = SeqRange> {
        (self.recent.iter()).filter_map(|&position| self.islands.containing(position))
    }

    /// Without the memory for it, a segment is as good as lost.
    #[inline(always)]
    fn store(&mut self, gap: usize, bytes: &[u8]) -> bool {
        if !self.ring.reserve(gap + bytes.len()) {
            return false;
        }
        let [first, second] = self.ring.room(gap, bytes.len());
        first.copy_from_slice(&bytes[..first.len()]);
        if !second.is_empty() {
            second.copy_from_slice(&bytes[first.len()..]);
        }
        true
    }

    #[inline(always)]
    fn advance(&mut self, next: Position) {
        self.ring.extend(distance(self.next, next));
        self.next = next;
    }
}
