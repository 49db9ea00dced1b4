//! Our end of one of the four queues that an AF_XDP socket shares with the kernel.

use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::net::xdp::XdpRingOffset;

use crate::sys::Result;
use crate::sys::mapping::Mapping;

/// Positions count entries since the start, and wrap.
pub struct Cursor<T> {
    memory: Mapping,
    producer: usize,
    consumer: usize,
    entries: usize,
    mask: u32,
    position: u32,
    entry: PhantomData<T>,
}

impl<T: Copy> Cursor<T> {
    /// # Safety
    /// `file` must hold a queue of `len` entries of `T` at `start`, laid out as `layout` says.
    pub unsafe fn map(
        file: BorrowedFd<'_>,
        start: u64,
        layout: XdpRingOffset,
        len: u32,
    ) -> Result<Self> {
        let entries = layout.desc as usize;
        Ok(Self {
            memory: Mapping::new(file, start, entries + len as usize * size_of::<T>())?,
            producer: layout.producer as usize,
            consumer: layout.consumer as usize,
            entries,
            mask: len - 1,
            position: 0,
            entry: PhantomData,
        })
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the offsets are the layout's, and both sides use those words atomically.
        unsafe { self.memory.start().add(offset).cast().as_ref() }
    }

    fn advance(&mut self) -> *mut T {
        let offset = self.entries + (self.position & self.mask) as usize * size_of::<T>();
        self.position = self.position.wrapping_add(1);
        self.memory.start().as_ptr().wrapping_add(offset).cast()
    }
}

/// A queue that we write. It has an entry for every buffer, and so is never full.
pub struct Producer<T>(Cursor<T>);

impl<T: Copy> Producer<T> {
    /// It goes on from what was last published.
    pub fn new(cursor: Cursor<T>) -> Self {
        let position = cursor.word(cursor.producer).load(Acquire);
        Self(Cursor { position, ..cursor })
    }

    pub fn position(&self) -> u32 {
        self.0.position
    }

    pub fn push(&mut self, entry: T) {
        // SAFETY: the entry is within the mapping, and the kernel has read what it held before.
        unsafe { self.0.advance().write(entry) };
    }

    /// Shows the kernel what was pushed.
    pub fn publish(&self) {
        self.0.word(self.0.producer).store(self.0.position, Release);
    }
}

/// A queue that the kernel writes.
pub struct Consumer<T>(Cursor<T>);

impl<T: Copy> Consumer<T> {
    pub fn new(cursor: Cursor<T>, position: u32) -> Self {
        Self(Cursor { position, ..cursor })
    }

    /// The kernel's position.
    #[inline]
    pub fn written(&self) -> u32 {
        self.0.word(self.0.producer).load(Acquire)
    }

    /// Hands `each` up to `limit` entries. They stay in the queue until [`Self::release`].
    #[inline]
    pub fn take(&mut self, limit: usize, mut each: impl FnMut(T)) {
        for _ in 0..limit.min(self.written().wrapping_sub(self.0.position) as usize) {
            // SAFETY: the entry is within the mapping, and is ours until the release.
            each(unsafe { self.0.advance().read() });
        }
    }

    #[inline]
    pub fn release(&self, position: u32) {
        self.0.word(self.0.consumer).store(position, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mapping::{PAGE, create_sealed};

    #[test]
    fn entries_keep_their_order_when_positions_wrap() {
        let layout = XdpRingOffset {
            producer: 0,
            consumer: 64,
            flags: Some(128),
            desc: 192,
        };
        let file = create_sealed("queue", PAGE).unwrap();
        let near_the_end = || {
            // SAFETY: the page holds that layout.
            let cursor = file.with(|fd| unsafe { Cursor::<u64>::map(fd, 0, layout, 4) });
            Cursor {
                position: u32::MAX - 10,
                ..cursor.unwrap()
            }
        };
        let (mut producer, mut consumer) = (Producer(near_the_end()), Consumer(near_the_end()));
        let mut taken = Vec::new();
        for first in (0..30).step_by(3) {
            (first..first + 3).for_each(|entry| producer.push(entry));
            producer.publish();
            consumer.take(2, |entry| taken.push(entry));
            assert_eq!(taken.len() as u64, first + 2);
            consumer.take(2, |entry| taken.push(entry));
        }
        assert!(taken.into_iter().eq(0..30));
    }
}
