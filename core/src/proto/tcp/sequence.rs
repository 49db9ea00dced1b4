//! Sequence numbers, widened on arrival so that nothing else has to think about their wrapping.

use std::ops::Range;

/// A place in a stream. Its low 32 bits are the sequence number.
pub(super) type Position = i64;

pub(super) type SeqRange = Range<Position>;

/// The position with this sequence number that is closest to `near`.
#[inline(always)]
pub(super) fn widen(number: u32, near: Position) -> Position {
    near + Position::from(number.wrapping_sub(near as u32) as i32)
}

/// The bytes from one position up to another, or zero if that lies behind.
#[inline(always)]
pub(super) fn distance(from: Position, to: Position) -> usize {
    (to - from).max(0) as usize
}
