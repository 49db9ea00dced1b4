//! UDP_SEGMENT: one send of several datagrams, which are of one size but for the last.

use crate::shm::datagram::{Envelope, Queued};

/// Of an IPv4 datagram, and of all the segments of a send.
pub const LARGEST_PAYLOAD: usize = 65_507;
/// What every kernel takes. Whether it takes more is left to it.
const MOST_SEGMENTS: usize = 64;

/// Whether Linux sends `len` bytes in segments of `size`, on a path that takes `largest` in one piece.
#[inline]
pub fn are_valid(len: usize, size: usize, largest: usize) -> bool {
    size <= largest && len <= LARGEST_PAYLOAD.min(size * MOST_SEGMENTS)
}

/// The segments of one send, joined again for a take-back. Sent singly they would take more of the
/// receiver's buffer than they do on Linux, and some could be dropped.
pub struct Run {
    pub first: Envelope,
    pub bytes: Vec<u8>,
    awaits_more: bool,
}

impl Run {
    pub fn new(Queued { envelope, payload }: &Queued<'_>) -> Self {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        Self {
            first: *envelope,
            bytes,
            awaits_more: envelope.has_next_segment(),
        }
    }

    /// Adds the next datagram, unless that would move a boundary. The true next may have been dropped.
    pub fn extend(&mut self, Queued { envelope, payload }: &Queued<'_>) -> bool {
        let (size, marks) = (self.first.payload_len(), |it: &Envelope| {
            (it.ttl(), it.tos())
        });
        let belongs = self.awaits_more
            && (1..=size).contains(&payload.len())
            && marks(envelope) == marks(&self.first)
            && are_valid(self.bytes.len() + payload.len(), size, size);
        if belongs {
            payload.append_to(&mut self.bytes);
            self.awaits_more = envelope.has_next_segment() && payload.len() == size;
        }
        belongs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many datagrams, each a length, a TOS and whether it has a next, join the first.
    fn joined(datagrams: &[(usize, u8, bool)]) -> usize {
        let mut queued = datagrams.iter().map(|&(len, tos, has_next)| Queued {
            envelope: Envelope::new(len, 64, tos).with_next_segment(has_next),
            payload: [0; 2000][..len].into(),
        });
        let mut run = Run::new(&queued.next().unwrap());
        queued.take_while(|next| run.extend(next)).count()
    }

    #[test]
    fn a_run_never_moves_a_boundary() {
        let (full, last) = ((9, 0, true), (9, 0, false));
        assert_eq!(joined(&[full, full, (3, 0, false), full]), 2);
        assert_eq!(joined(&[full, last, last]), 1);
        assert_eq!(joined(&[last, last]), 0);
        assert_eq!(joined(&[full, (3, 0, true), (3, 0, false)]), 1);
        for stranger in [(10, 0, false), (0, 0, false), (9, 2, false)] {
            assert_eq!(joined(&[full, stranger]), 0);
        }
        assert_eq!(joined(&[full; 100]), 63);
        assert_eq!(joined(&[(2000, 0, true); 100]), 31);
    }
}
