//! The writer's part in a take-back, played by another process when the writer is stopped or dead.
//!
//! Whoever freezes the head first takes the bytes back. A writer that was stopped in a send may add
//! more, and takes those back itself once the proxy has finished.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::{Cursors, FROZEN, QueueError, WriterPhase, spans};

/// Bytes that a proxy has to deliver. [`Cursors::finish_take_back`] has to follow.
pub struct Seized {
    pub ranges: [Range<usize>; 2],
    pub end: u64,
}

impl Cursors {
    /// Fails with [`QueueError::TakenBack`] if someone else was first.
    pub fn seize(&self, capacity: usize) -> Result<Seized, QueueError> {
        self.set_writer_phase(WriterPhase::TakingBack);
        let head = self.read.head.fetch_or(FROZEN, AcqRel);
        if head & FROZEN != 0 {
            return Err(QueueError::TakenBack);
        }
        // The base moves only while the queue is empty, and before the tail does.
        let end = self.tail();
        let unread = end.checked_sub(head).filter(|&it| it <= capacity as u64);
        let unread = unread.ok_or(QueueError::Corrupt)? as usize;
        let ranges = spans(head, self.written.base.load(Acquire), unread, capacity);
        Ok(Seized { ranges, end })
    }

    /// Everything before `end` has gone through the kernel, or else nothing was frozen.
    pub fn finish_take_back(&self, end: u64) {
        if self.is_frozen() {
            self.written.returned.store(end.wrapping_add(1), Release);
        }
        self.set_writer_phase(WriterPhase::Closed);
    }

    #[inline]
    pub fn is_being_taken_back(&self) -> bool {
        self.is_frozen() && self.written.returned.load(Acquire) == 0
    }

    pub fn note_written_back(&self) {
        self.written.is_written_back.store(1, Release);
    }

    pub fn is_written_back(&self) -> bool {
        self.written.is_written_back.load(Acquire) != 0
    }

    /// Whether it has bytes that nobody has read or begun to take back.
    pub fn has_unread(&self) -> bool {
        self.tail() > self.read.head.load(Acquire)
    }

    pub fn set_kept(&self, is_kept: bool) {
        self.requests.is_kept.store(is_kept.into(), Release);
    }

    pub fn is_kept(&self) -> bool {
        self.requests.is_kept.load(Acquire) != 0
    }

    /// Whether the reader has got past the bytes that came through the kernel before the queue's.
    pub fn has_been_read(&self) -> bool {
        self.head() > 0 && !self.is_kept()
    }

    #[inline]
    pub fn is_frozen(&self) -> bool {
        self.read.head.load(Acquire) & FROZEN != 0
    }
}
