//! The partner's part in a queue, played by this process for a partner on another host. Its
//! caller has checked every position.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use super::{Cursors, FROZEN, is_roomy};
use crate::shm::atomic::fence;
use crate::sys::clock::Cycle;

impl Cursors {
    #[inline]
    pub fn tail(&self) -> u64 {
        self.written.tail.load(Acquire)
    }

    #[inline]
    pub fn head(&self) -> u64 {
        self.read.head.load(Acquire) & !FROZEN
    }

    /// Returns the waiter slots that were waiting for the bytes.
    #[inline]
    pub fn mirror_tail(&self, tail: u64) -> u64 {
        if self.wants_stamps() {
            (self.written.stamps).put(self.head()..self.tail(), tail, Cycle::now());
        }
        self.written.tail.store(tail, Release);
        fence(SeqCst);
        self.take_awaiting_bytes()
    }

    /// Returns the waiter slots that were waiting for the room.
    #[inline]
    pub fn mirror_head(&self, head: u64, capacity: usize) -> u64 {
        self.read.head.store(head, Release);
        fence(SeqCst);
        match is_roomy(self.tail() - head, capacity) {
            true => self.take_awaiting_room(),
            false => 0,
        }
    }

    /// Stops the reader, and returns how far it has got.
    pub fn freeze(&self) -> u64 {
        self.read.head.fetch_or(FROZEN, AcqRel) & !FROZEN
    }

    /// Lets it go on, and returns the waiter slots that were waiting for bytes.
    pub fn thaw(&self) -> u64 {
        self.read.head.fetch_and(!FROZEN, AcqRel);
        fence(SeqCst);
        self.take_awaiting_bytes()
    }
}
