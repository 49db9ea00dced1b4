//! Messages that show a lost, doubled or reordered byte, at a cost that does not grow with size.

use anyhow::{Result, ensure};

/// Words stamped into a message, evenly spread. They fill a 64-byte one.
const STAMPS: usize = 8;
/// Odd, so that no two stamps are equal and none is zero.
const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;

/// A buffer and its place in the sequence of messages.
pub struct Payload {
    bytes: Vec<u8>,
    last_stamp: u64,
}

impl Payload {
    pub fn new(len: usize) -> Self {
        // Not zero: untouched pages would all be the same page, and too cheap to read.
        Self {
            bytes: vec![0xa5; len],
            last_stamp: 0,
        }
    }

    /// The next message to send.
    #[inline]
    pub fn stamp_next(&mut self) -> &[u8] {
        for (place, stamp) in self.next_stamps() {
            place.copy_from_slice(&stamp);
        }
        &self.bytes
    }

    /// Where to receive the next message.
    pub fn buffer(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// Checks that the buffer holds the next message.
    #[inline]
    pub fn verify_next(&mut self) -> Result<()> {
        let intact = self.next_stamps().all(|(place, stamp)| *place == stamp);
        ensure!(intact, "a message arrived damaged or out of order");
        Ok(())
    }

    #[inline]
    fn next_stamps(&mut self) -> impl Iterator<Item = (&mut [u8], [u8; 8])> {
        let stride = self.bytes.len() / STAMPS;
        self.bytes.chunks_exact_mut(stride).map(|part| {
            self.last_stamp = self.last_stamp.wrapping_add(SCRAMBLE);
            (&mut part[..8], self.last_stamp.to_ne_bytes())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(messages: &[&[u8]]) -> bool {
        let mut receiver = Payload::new(messages[0].len());
        messages.iter().all(|message| {
            receiver.buffer().copy_from_slice(message);
            receiver.verify_next().is_ok()
        })
    }

    #[test]
    fn only_the_exact_sequence_is_accepted() {
        for len in [64, 4096] {
            let mut sender = Payload::new(len);
            let first = sender.stamp_next().to_vec();
            let second = sender.stamp_next().to_vec();
            let mut one_byte_lost = first.clone();
            one_byte_lost[len / 2..].rotate_left(1);

            assert!(accepts(&[&first, &second]));
            assert!(!accepts(&[&second]));
            assert!(!accepts(&[&first, &first]));
            assert!(!accepts(&[&one_byte_lost]));
        }
    }
}
