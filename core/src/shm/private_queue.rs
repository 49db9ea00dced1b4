//! A queue of datagrams whose writer and reader are both in this process.

use super::WaiterSlot;
use super::datagram::{self, Envelope, Queue, Queued, SLACK};
use super::queue::{Cursors, Reader, Writer};
use crate::sys::Result;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::span::SpanMut;

pub struct PrivateQueue {
    pub(crate) cursors: Cursors,
    writer: Writer,
    reader: Reader,
    memory: Mapping,
}

impl PrivateQueue {
    /// It holds `limit` bytes, counted as for SO_RCVBUF.
    pub(crate) fn new(limit: usize, wants_time: bool) -> Result<Self> {
        let capacity = datagram::capacity_for(limit);
        let cursors = Cursors::default();
        cursors.set_terms(limit, wants_time);
        Ok(Self {
            cursors,
            writer: Writer::new(capacity),
            reader: Reader::new(capacity),
            memory: Mapping::private(capacity + SLACK)?,
        })
    }

    /// Says whether it can hold that much.
    pub fn set_limit(&self, limit: usize) -> bool {
        let fits = datagram::capacity_for(limit) + SLACK <= self.memory.size();
        fits.then(|| self.cursors.set_terms(limit, self.cursors.wants_time()))
            .is_some()
    }

    #[inline]
    fn queue(&self) -> Queue<'_> {
        // SAFETY: the memory was made for this writer and reader.
        unsafe { Queue::new(&self.cursors, self.memory.start().as_ptr()) }
    }

    /// One that does not fit is counted in [`Self::drops`].
    #[inline(always)]
    pub(crate) fn push(&self, envelope: Envelope, payload: &[u8]) {
        let fill = |mut target: SpanMut<'_>| _ = target.fill_from(payload.into());
        let _ = self.queue().push(&self.writer, envelope, fill);
    }

    #[inline]
    pub fn front(&self) -> Option<Queued<'_>> {
        self.queue().front(&self.reader).ok()?
    }

    #[inline]
    pub fn pop(&self, front: &Queued<'_>) {
        self.queue().pop_unopposed(&self.reader, front);
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.reader.unread(&self.cursors)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrivals() <= self.reader.consumed()
    }

    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.reader.arrivals(&self.cursors)
    }

    /// How many datagrams did not fit.
    #[inline]
    pub fn drops(&self) -> u64 {
        self.cursors.drops()
    }

    /// Frees all but the first page, if it is empty. The caller keeps writer and reader out.
    pub(crate) fn shrink(&self) {
        if self.writer.shrink(&self.cursors) {
            self.memory.punch(PAGE..self.memory.size());
        }
    }

    pub fn await_datagram(&self, slot: WaiterSlot) {
        self.cursors.await_bytes(slot);
    }
}
