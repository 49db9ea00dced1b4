//! One flow on the local ring: its shared memory, with a byte queue each way.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::mailbox::Lane;
use super::partner::{FlowOwner, LocalRing};
use super::queue::{Cursors, QueueError, Reader, ReaderPhase, Writer, WriterPhase};
use super::shared::{AtomicU64, fence};
use crate::proto::FlowKey;
use crate::ring::{MAX_RULES, SinkId};
use crate::sys::buffers::Buffers;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno};

pub(super) const MIN_CAPACITY: usize = 4 << 10;
pub(super) const MAX_CAPACITY: usize = 256 << 10;
const HEADER_BYTES: usize = PAGE;

/// Indexed by the side of the ring that writes.
#[repr(C)]
struct Header {
    queues: [Cursors; 2],
    /// One more than the index of that side's flow tag, once it has joined.
    tags: [AtomicU64; 2],
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

/// Names a flow to its own process's service thread, in 48 bits.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(pub u64);

impl Ticket {
    fn new(ring: &LocalRing, index: usize) -> Self {
        let ring_number = (ring.id << 1 | ring.side as u64) as u32;
        Self(u64::from(ring_number) * MAX_RULES as u64 + index as u64)
    }

    pub(super) fn index_on(self, ring: &LocalRing) -> Option<usize> {
        let index = self.0 as usize % MAX_RULES;
        (Self::new(ring, index).0 == self.0).then_some(index)
    }
}

/// Its owner serialises sending, receiving and closing. Any thread may ask about its state.
pub struct Channel {
    ring: Arc<LocalRing>,
    side: usize,
    memory: Mapping,
    capacity: usize,
    sink: SinkId,
    writer: Writer,
    reader: Reader,
}

impl Channel {
    pub(super) fn memory_bytes(capacity: usize) -> usize {
        HEADER_BYTES + 2 * capacity
    }

    pub(super) fn join(
        ring: Arc<LocalRing>,
        memory: &PrivateFd,
        capacity: usize,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        if !capacity.is_power_of_two() || !(MIN_CAPACITY..=MAX_CAPACITY).contains(&capacity) {
            return Err(Errno::PROTO);
        }
        let channel = Self {
            memory: Mapping::sealed(memory, Self::memory_bytes(capacity))?,
            sink: ring.attach(key, owner)?,
            side: ring.side,
            ring,
            capacity,
            writer: Writer::new(capacity),
            reader: Reader::new(capacity),
        };
        channel.header().tags[channel.side].store(channel.index() as u64 + 1, Release);
        fence(SeqCst);
        Ok(channel)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, which is all atomics, and lives as long as we.
        unsafe { self.memory.start().cast().as_ref() }
    }

    #[inline]
    fn outgoing(&self) -> &Cursors {
        &self.header().queues[self.side & 1]
    }

    #[inline]
    fn incoming(&self) -> &Cursors {
        &self.header().queues[!self.side & 1]
    }

    /// Never a reference: the partner could change the bytes under it.
    #[inline]
    fn bytes(&self, writer: usize, span: Range<usize>) -> *mut [u8] {
        assert!(span.end <= self.capacity);
        let offset = HEADER_BYTES + (writer & 1) * self.capacity + span.start;
        ptr::slice_from_raw_parts_mut(
            self.memory.start().as_ptr().wrapping_add(offset),
            span.len(),
        )
    }

    fn index(&self) -> usize {
        self.sink.tag().index()
    }

    fn partner_index(&self) -> Option<usize> {
        (self.header().tags[1 - self.side].load(Acquire) as usize).checked_sub(1)
    }

    pub(super) fn has_partner_joined(&self) -> bool {
        self.partner_index().is_some()
    }

    #[inline]
    pub fn ring(&self) -> &Arc<LocalRing> {
        &self.ring
    }

    pub fn ticket(&self) -> Ticket {
        Ticket::new(&self.ring, self.index())
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub fn partner_reading(&self) -> ReaderPhase {
        self.outgoing().reader_phase()
    }

    #[inline]
    pub fn partner_writing(&self) -> WriterPhase {
        self.incoming().writer_phase()
    }

    /// Lets the partner switch its sending to the ring.
    pub fn invite(&self) {
        self.incoming().set_reader_phase(ReaderPhase::Inviting);
    }

    /// Switches our sending: after `kernel_bytes` of the stream, the partner reads the ring.
    pub fn open_after(&self, kernel_bytes: u64) {
        self.outgoing().open_after(kernel_bytes);
    }

    /// The partner's `kernel_bytes`, once it has switched.
    pub fn kernel_bytes(&self) -> Option<u64> {
        self.incoming().kernel_bytes()
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writer.is_writable(self.outgoing())
    }

    /// [`Self::is_writable`] for the sender, who may also remember what it finds.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.writer.has_room(self.outgoing())
    }

    /// How many of our bytes the partner has read.
    pub fn delivered(&self) -> Result<u64, QueueError> {
        self.writer.refresh_head(self.outgoing())
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.reader.unread(self.incoming())
    }

    /// Changes whenever bytes arrive.
    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.reader.arrivals(self.incoming())
    }

    pub fn consumed(&self) -> u64 {
        self.reader.consumed()
    }

    /// Lets the next message's bytes travel between the cores while its cursor does.
    #[inline]
    pub fn prefetch(&self) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let offset = self.reader.next_offset(self.incoming());
        let next = self.bytes(!self.side, offset..offset).cast::<i8>();
        // SAFETY: a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(next) };
    }

    /// Sends one piece of `wanted` bytes, which `fill` puts in place, returning how many it did.
    /// Gives `None` if there is no room.
    #[inline]
    pub fn send(
        &self,
        wanted: usize,
        fill: impl FnOnce(*mut [u8]) -> usize,
    ) -> Result<Option<usize>, QueueError> {
        let span = self.writer.reserve(self.outgoing(), wanted)?;
        if span.is_empty() {
            return Ok(None);
        }
        let len = span.len().min(fill(self.bytes(self.side, span)));
        self.writer.publish(self.outgoing(), len);
        self.wake_partner(self.outgoing().take_awaiting_bytes());
        Ok(Some(len))
    }

    /// Copies one piece into `buffers` and consumes it; or with `peek_at`, copies one from that
    /// far into the queue and leaves it there.
    #[inline]
    pub fn receive(
        &self,
        buffers: &mut Buffers<'_>,
        peek_at: Option<usize>,
    ) -> Result<usize, QueueError> {
        let skip = peek_at.unwrap_or(0);
        let span = self
            .reader
            .peek(self.incoming(), skip, buffers.remaining())?;
        let len = span.len();
        if len > 0 {
            let mut filled = *buffers;
            // SAFETY: `bytes` stays within the mapping.
            unsafe { filled.fill_from(self.bytes(!self.side, span)) };
            if peek_at.is_none() {
                self.wake_partner(self.reader.commit(self.incoming(), len)?);
            }
            *buffers = filled;
        }
        Ok(len)
    }

    #[inline]
    fn wake_partner(&self, lanes: u64) {
        if lanes != 0
            && let Some(index) = self.partner_index()
        {
            self.ring.wake_partner(index, lanes);
        }
    }

    pub fn await_bytes(&self, lane: Lane) {
        self.incoming().await_bytes(lane);
    }

    pub fn await_room(&self, lane: Lane) {
        self.outgoing().await_room(lane);
    }

    /// Wakes this process's waiters, after a change that was not the partner's doing.
    pub fn wake_own(&self) {
        fence(SeqCst);
        let lanes = self.incoming().take_awaiting_bytes() | self.outgoing().take_awaiting_room();
        if lanes != 0 {
            self.ring.wake_own(self.index(), lanes);
        }
    }

    /// Takes back the bytes that the partner has not read. [`Self::close`] has to follow.
    pub fn take_back(&self) -> Result<[*const [u8]; 2], QueueError> {
        let spans = self.writer.freeze(self.outgoing())?;
        Ok(spans.map(|span| self.bytes(self.side, span).cast_const()))
    }

    /// Ends our sending and asks the partner to end its own. What has arrived can still be read.
    pub fn close(&self, reading: ReaderPhase) {
        self.outgoing().set_writer_phase(WriterPhase::Closed);
        self.incoming().set_reader_phase(reading);
        if let Some(index) = self.partner_index() {
            self.ring.ask_for_attention(index);
        }
    }

    /// Removes the flow's sink from the ring.
    pub fn detach(&self) {
        self.ring.detach(self.sink);
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.outgoing().writer_phase() != WriterPhase::Closed {
            self.close(ReaderPhase::Stopped);
        }
        self.detach();
    }
}
