//! One flow on the local ring: its shared memory, with a byte queue each way.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::partner::LocalRing;
use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowOwner;
use crate::ring::SinkId;
use crate::ring::datagram::{self, Envelope, Queue, Queued};
use crate::ring::mailbox::Lane;
use crate::ring::queue::{Cursors, QueueError, Reader, ReaderPhase, Writer, WriterPhase};
use crate::ring::shared::{AtomicU64, fence};
use crate::sys::buffers::Buffers;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno};

pub(super) const MIN_CAPACITY: usize = 4 << 10;
const HEADER_BYTES: usize = PAGE;

pub(super) fn largest_capacity(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => 256 << 10,
        Protocol::Udp => datagram::LARGEST_CAPACITY,
    }
}

/// The bytes of one direction.
fn queue_bytes(protocol: Protocol, capacity: usize) -> usize {
    capacity
        + if protocol == Protocol::Udp {
            datagram::SLACK
        } else {
            0
        }
}

/// Indexed by the side of the ring that writes.
#[repr(C)]
struct Header {
    queues: [Cursors; 2],
    /// One more than the index of that side's flow tag, once it has joined.
    tags: [AtomicU64; 2],
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

/// Its owner serialises sending, receiving and closing. Any thread may ask about its state.
pub struct Channel {
    ring: Arc<LocalRing>,
    side: usize,
    memory: Mapping,
    key: FlowKey,
    capacity: usize,
    queue_bytes: usize,
    sink: SinkId,
    writer: Writer,
    reader: Reader,
}

impl Channel {
    pub(super) fn memory_bytes(protocol: Protocol, capacity: usize) -> usize {
        HEADER_BYTES + 2 * queue_bytes(protocol, capacity)
    }

    pub(super) fn join(
        ring: Arc<LocalRing>,
        memory: &PrivateFd,
        capacity: usize,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        if !capacity.is_power_of_two()
            || !(MIN_CAPACITY..=largest_capacity(key.protocol())).contains(&capacity)
        {
            return Err(Errno::PROTO);
        }
        let channel = Self {
            memory: Mapping::sealed(memory, Self::memory_bytes(key.protocol(), capacity))?,
            sink: ring.attach(key, owner)?,
            side: ring.side,
            ring,
            key,
            capacity,
            queue_bytes: queue_bytes(key.protocol(), capacity),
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
        let offset = HEADER_BYTES + (writer & 1) * self.queue_bytes + span.start;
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

    #[inline]
    pub fn key(&self) -> &FlowKey {
        &self.key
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

    pub fn has_sent(&self) -> bool {
        self.writer.written() > 0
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
        sys::fault::pass();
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

/// For a UDP flow.
impl Channel {
    #[inline]
    fn datagrams(&self, writer: usize) -> Queue<'_> {
        assert!(self.queue_bytes > self.capacity);
        // SAFETY: the queue has its slack, as just checked.
        unsafe {
            Queue::new(
                &self.header().queues[writer & 1],
                self.bytes(writer, 0..0).cast(),
            )
        }
    }

    /// Lets the partner send on the ring, up to an SO_RCVBUF of `limit`.
    pub fn invite_datagrams(&self, limit: usize, wants_time: bool) {
        self.incoming().set_terms(limit, wants_time);
        self.invite();
    }

    /// As on Linux, the sender does not learn of a drop.
    #[inline]
    pub fn send_datagram(
        &self,
        mut envelope: Envelope,
        fill: impl FnOnce(*mut [u8]),
    ) -> Result<(), QueueError> {
        if self.outgoing().wants_time() {
            envelope.time = sys::clock::since_epoch();
        }
        if self
            .datagrams(self.side)
            .push(&self.writer, envelope, fill)?
        {
            fence(SeqCst);
            self.wake_partner(self.outgoing().take_awaiting_bytes());
        }
        Ok(())
    }

    /// Its addresses are those of the flow, whatever the partner wrote.
    #[inline]
    pub fn front_datagram(&self) -> Result<Option<Queued>, QueueError> {
        let mut front = self.datagrams(!self.side).front(&self.reader)?;
        if let Some(front) = &mut front {
            [front.envelope.destination, front.envelope.source] = self.key.endpoints();
            front.envelope.hardware_time = 0;
        }
        Ok(front)
    }

    #[inline]
    pub fn pop_datagram(&self, front: &Queued) -> Result<(), QueueError> {
        self.datagrams(!self.side).pop(&self.reader, front)
    }

    /// How many of the partner's datagrams did not fit, by its own account.
    #[inline]
    pub fn drops(&self) -> u64 {
        self.incoming().drops()
    }

    /// Passes on each datagram that the partner has not read. [`Self::close`] has to follow.
    pub fn take_back_datagrams(&self, each: impl FnMut(Queued)) {
        let _ = self.datagrams(self.side).take_back(&self.writer, each);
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
