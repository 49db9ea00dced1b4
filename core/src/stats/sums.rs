//! All that a process or a program has counted, open and closed together.

use std::ops::Range;

use super::format::{decode_route, header, kind, record};
use super::summary::Summary;

const FIRST: usize = header::SUMS.start;

/// Laid out as [`header::SUMS`].
#[derive(Clone, PartialEq)]
pub struct Sums(Vec<u64>);

impl Default for Sums {
    fn default() -> Self {
        Self(vec![0; header::SUMS.len()])
    }
}

impl Sums {
    /// `place` is [`header::SUMS`], to which the records have to be added, or [`header::PRINTED`].
    pub fn at(head: &[u64], place: Range<usize>) -> Self {
        Self(head[place].to_vec())
    }

    /// The sockets of a process that has ended count as closed.
    pub fn add_record(&mut self, words: &[u64], has_ended: bool) {
        let counters = &words[record::COUNTERS..];
        match words[record::KIND] {
            kind::RING => self.add_to(header::CLOSED_RING_COUNTERS, counters),
            kind::SOCKET => {
                let counters = words.get(record::SOCKET_COUNTERS).unwrap_or(counters);
                self.add_to(header::CLOSED_SOCKET_COUNTERS, counters);
                let (reason, bytes) = Summary(words).unbooked();
                self.add_to(header::KERNEL_BYTES_BY_REASON.skip(reason), &[bytes]);
                let (_, reason) = decode_route(Summary(words).outcome());
                self.add_to(
                    header::CLOSED_BY_REASON.skip(reason.into()),
                    &[has_ended.into()],
                );
            }
            _ => {}
        }
    }

    fn add_to(&mut self, positions: impl Iterator<Item = usize>, values: &[u64]) {
        for (position, &value) in positions.zip(values) {
            self.0[position - FIRST] = self.0[position - FIRST].saturating_add(value);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.add_to(header::SUMS, &other.0);
    }

    pub fn raise_to(&mut self, other: &Self) {
        (self.0.iter_mut().zip(&other.0)).for_each(|(sum, &other)| *sum = other.max(*sum));
    }

    /// By their positions in the header.
    pub fn get(&self, part: Range<usize>) -> &[u64] {
        &self.0[part.start - FIRST..part.end - FIRST]
    }
}
