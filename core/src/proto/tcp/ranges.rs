//! A bounded set of positions.

use super::sequence::{Position, SeqRange};

const MOST_SPANS: usize = 2048;

/// Sorted spans that neither overlap nor touch.
#[derive(Debug, Default)]
pub(super) struct Ranges(Vec<SeqRange>);

impl Ranges {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn containing(&self, position: Position) -> Option<SeqRange> {
        let index = self.0.partition_point(|span| span.end <= position);
        self.0
            .get(index)
            .filter(|span| span.start <= position)
            .cloned()
    }

    /// Does nothing if that would make too many spans.
    pub fn insert(&mut self, new: SeqRange) {
        let first = self.0.partition_point(|span| span.end < new.start);
        let after = self.0.partition_point(|span| span.start <= new.end);
        if first < after {
            self.0[first] = new.start.min(self.0[first].start)..new.end.max(self.0[after - 1].end);
            self.0.drain(first + 1..after);
        } else if self.0.len() < MOST_SPANS {
            self.0.insert(first, new);
        }
    }

    /// Removes the spans that start at or before a position, and returns how far they carry it.
    pub fn absorb(&mut self, position: Position) -> Position {
        let count = self.0.partition_point(|span| span.start <= position);
        let last = self.0.drain(..count).next_back();
        last.map_or(position, |span| span.end.max(position))
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
