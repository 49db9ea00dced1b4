//! Bytes that a reader has moved out of its queue, where their writer can no longer take them back.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::shm::queue::Cursors;
use crate::sys::buffers::BuffersMut;
use crate::sys::lock;

#[derive(Default)]
pub(super) struct Kept {
    len: AtomicUsize,
    bytes: Mutex<VecDeque<u8>>,
}

impl Kept {
    #[inline]
    pub fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    pub fn to_vec(&self) -> Vec<u8> {
        lock(&self.bytes).clone().into()
    }

    /// `queue` tells a forked child that it would miss them.
    pub fn change<T>(&self, queue: &Cursors, change: impl FnOnce(&mut VecDeque<u8>) -> T) -> T {
        let mut bytes = lock(&self.bytes);
        let outcome = change(&mut bytes);
        queue.set_kept(!bytes.is_empty());
        self.len.store(bytes.len(), Release);
        outcome
    }

    /// As [`super::Channel::receive`].
    #[cold]
    pub fn receive(
        &self,
        queue: &Cursors,
        buffers: &mut BuffersMut<'_>,
        peek_at: Option<usize>,
    ) -> Option<usize> {
        self.change(queue, |bytes| {
            let wanted = &bytes.make_contiguous()[peek_at.unwrap_or(0)..];
            let len = wanted.len().min(buffers.remaining());
            buffers.fill_from(wanted.into()).then_some(())?;
            bytes.drain(..peek_at.map_or(len, |_| 0));
            Some(len)
        })
    }
}
