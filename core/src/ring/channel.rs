//! One flow between two processes, with a byte queue each way.
//!
//! On the local ring the partner shares the queues. On the rdma ring they are private, and the
//! ring keeps them in step with the partner's.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::local::LocalRing;
use super::partner::PartnerRing;
use super::rdma::Remote;
use super::{FlowOwner, SinkId};
use crate::proto::{FlowKey, Protocol};
use crate::shm::atomic::fence;
use crate::shm::datagram::{self, Envelope, Queue, Queued};
use crate::shm::futex_wait::FutexWait;
use crate::shm::mailbox::WaiterSlot;
use crate::shm::queue::{Cursors, QueueError, Reader, ReaderPhase, Writer, WriterPhase};
use crate::shm::queues::{Half, Queues};
use crate::sys::buffers::Buffers;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno, copy, prefetch};

pub(super) const MIN_CAPACITY: usize = 4 << 10;
/// How far ahead a stream's ends prefetch. It is beyond what a waiting reader does.
const PREFETCH_DISTANCE: usize = 512;

pub(super) fn largest_capacity(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => 256 << 10,
        Protocol::Udp => datagram::LARGEST_CAPACITY,
    }
}

/// The size of queue that is nearest to `wanted`.
pub(super) fn fitting_capacity(protocol: Protocol, wanted: usize) -> usize {
    1 << wanted
        .clamp(MIN_CAPACITY, largest_capacity(protocol))
        .ilog2()
}

/// Its owner serialises sending, receiving and closing. Any thread may ask about its state.
pub struct Channel {
    ring: PartnerRing,
    remote: Option<Remote>,
    side: usize,
    queues: Queues,
    sending: Half,
    receiving: Half,
    key: FlowKey,
    sink: SinkId,
    writer: Writer,
    reader: Reader,
}

impl Channel {
    pub(super) fn join(
        ring: Arc<LocalRing>,
        memory: &PrivateFd,
        capacity: usize,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        if capacity != fitting_capacity(key.protocol(), capacity) {
            return Err(Errno::PROTO);
        }
        let queues = Queues::shared(memory, key.protocol(), capacity)?;
        let channel = Self::new(ring.side, PartnerRing::Local(ring), queues, key, owner)?;
        (channel.queues.tag(channel.side)).store(channel.index() as u64 + 1, Release);
        fence(SeqCst);
        Ok(channel)
    }

    pub(super) fn with_remote(
        remote: Remote,
        queues: Queues,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        let ring = PartnerRing::Rdma(Arc::clone(&remote.ring));
        let mut channel = Self::new(0, ring, queues, key, owner)?;
        channel.writer.never_start_over();
        channel.remote = Some(remote);
        Ok(channel)
    }

    fn new(
        side: usize,
        ring: PartnerRing,
        queues: Queues,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        Ok(Self {
            sink: ring.flows().attach(key, owner)?,
            ring,
            remote: None,
            side,
            key,
            writer: Writer::new(queues.capacity()),
            reader: Reader::new(queues.capacity()),
            sending: queues.half(side),
            receiving: queues.half(!side),
            queues,
        })
    }

    #[inline]
    fn outgoing(&self) -> &Cursors {
        self.sending.cursors()
    }

    #[inline]
    fn incoming(&self) -> &Cursors {
        self.receiving.cursors()
    }

    pub(super) fn index(&self) -> usize {
        self.sink.tag().index()
    }

    /// The ring and the flow's place in it, once a partner on this host has joined.
    fn local_partner(&self) -> Option<(&LocalRing, usize)> {
        let index = (self.queues.tag(!self.side).load(Acquire) as usize).checked_sub(1)?;
        match &self.ring {
            PartnerRing::Local(ring) => Some((ring, index)),
            PartnerRing::Rdma(_) => None,
        }
    }

    pub(super) fn has_partner_joined(&self) -> bool {
        self.local_partner().is_some()
    }

    #[inline]
    pub fn ring(&self) -> &PartnerRing {
        &self.ring
    }

    /// Present if the partner is on another host.
    #[inline]
    pub fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref()
    }

    /// Whether a partner on another host may yet add to the queue, or leave bytes in it.
    pub fn awaits_last_word(&self) -> bool {
        self.remote.is_some() && self.partner_writing() != WriterPhase::Closed
    }

    /// Whether nothing is unread, for good once the channel has been closed.
    pub fn is_drained(&self) -> bool {
        if let Some(remote) = self.remote().filter(|_| self.awaits_last_word()) {
            remote.listen();
        }
        !self.awaits_last_word() && self.unread() == 0
    }

    /// Whether bytes have arrived that were neither read nor taken back.
    pub fn has_unread(&self) -> bool {
        self.remote.iter().for_each(Remote::gather);
        self.awaits_last_word() && self.arrivals() > self.consumed() || self.unread() > 0
    }

    #[inline]
    pub fn key(&self) -> &FlowKey {
        &self.key
    }

    pub fn capacity(&self) -> usize {
        self.queues.capacity()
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
        self.remote.iter().for_each(Remote::publish);
    }

    /// Switches our sending: after `kernel_bytes` of the stream, the partner reads the ring.
    pub fn open_after(&self, kernel_bytes: u64) {
        self.outgoing().open_after(kernel_bytes);
        self.remote.iter().for_each(Remote::publish);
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
    #[inline(always)]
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

    /// What the partner has yet to read.
    pub fn undelivered(&self) -> usize {
        let written = self.writer.written();
        written.saturating_sub(self.delivered().unwrap_or(written)) as usize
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
        let offset = self.reader.next_offset();
        prefetch::to_read(self.receiving.bytes(offset..offset).cast());
    }

    /// Takes from the reader's core the memory that later sends will fill, so that their fences
    /// need not wait for it.
    #[inline]
    fn prepare_later_sends(&self) {
        let offset = self.writer.offset_ahead(PREFETCH_DISTANCE);
        prefetch::to_write(self.sending.bytes(offset..offset).cast());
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
            self.remote.iter().for_each(Remote::gather);
            return Ok(None);
        }
        let len = span.len().min(fill(self.sending.bytes(span)));
        self.publish(len);
        Ok(Some(len))
    }

    /// Sends `payload` if it goes in as one piece, and otherwise nothing.
    ///
    /// # Safety
    /// It must be readable.
    #[inline(always)]
    pub unsafe fn send_whole(&self, payload: *const [u8]) -> bool {
        let reserved = self.writer.reserve(self.outgoing(), payload.len());
        let Some(span) = (reserved.ok()).filter(|span| span.len() == payload.len().max(1)) else {
            return false;
        };
        let target = self.sending.bytes(span);
        // SAFETY: the caller vouches for the source, and `bytes` stays within the mapping.
        unsafe { copy::payload(payload.cast::<u8>(), target.cast(), payload.len()) };
        self.publish(payload.len());
        true
    }

    #[inline(always)]
    fn publish(&self, len: usize) {
        self.writer.publish(self.outgoing(), len);
        match &self.remote {
            None => {
                self.wake_partner_futex();
                self.wake_partner(self.outgoing().take_awaiting_bytes());
            }
            Some(remote) => remote.sent(len),
        }
        self.prepare_later_sends();
    }

    /// Takes all that has arrived and fits in `buffer`, if that is one piece from this host, and
    /// otherwise nothing. With `wants_all`, the piece has to fill the buffer.
    ///
    /// # Safety
    /// `buffer` must be writable.
    #[inline(always)]
    pub unsafe fn receive_whole(&self, buffer: *mut [u8], wants_all: bool) -> Option<usize> {
        self.prefetch();
        let span = self.reader.peek(self.incoming(), 0, buffer.len()).ok()?;
        let len = span.len();
        let is_short =
            len < buffer.len() && (wants_all && len > 0 || len < self.reader.seen_unread());
        if self.remote.is_some() || is_short {
            return None;
        }
        if len > 0 {
            self.prepare_later_receives();
            let source = self.receiving.bytes(span);
            // SAFETY: the caller vouches for the target, and `bytes` stays within the mapping.
            unsafe { copy::payload(source.cast::<u8>(), buffer.cast(), len) };
            self.wake_partner(self.reader.commit(self.incoming(), len).ok()?);
        }
        Some(len)
    }

    #[inline]
    fn prepare_later_receives(&self) {
        if let Some(offset) = self.reader.offset_ahead(PREFETCH_DISTANCE) {
            prefetch::to_read(self.receiving.bytes(offset..offset).cast());
        }
    }

    /// Copies one piece into `buffers` and consumes it; or with `peek_at`, copies one from that
    /// far into the queue and leaves it there.
    #[inline]
    pub fn receive(
        &self,
        buffers: &mut Buffers<'_>,
        peek_at: Option<usize>,
    ) -> Result<usize, QueueError> {
        match &self.remote {
            None => {
                self.prefetch();
                self.receive_piece(buffers, peek_at)
            }
            Some(remote) => self.receive_from(remote, buffers, peek_at),
        }
    }

    #[inline(never)]
    fn receive_from(
        &self,
        remote: &Remote,
        buffers: &mut Buffers<'_>,
        peek_at: Option<usize>,
    ) -> Result<usize, QueueError> {
        if self.unread() <= peek_at.unwrap_or(0) {
            remote.gather();
        }
        match self.receive_piece(buffers, peek_at) {
            // The partner may yet leave the bytes here after all.
            Err(QueueError::TakenBack) => Ok(0),
            Ok(len @ 1..) if peek_at.is_none() => {
                remote.received(len);
                Ok(len)
            }
            outcome => outcome,
        }
    }

    #[inline(always)]
    fn receive_piece(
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
            self.prepare_later_receives();
            let mut filled = *buffers;
            // SAFETY: `bytes` stays within the mapping.
            unsafe { filled.fill_from(self.receiving.bytes(span)) };
            if peek_at.is_none() {
                self.wake_partner(self.reader.commit(self.incoming(), len)?);
            }
            *buffers = filled;
        }
        Ok(len)
    }

    #[inline]
    fn wake_partner(&self, slots: u64) {
        sys::fault::pass();
        if slots != 0
            && let Some((ring, index)) = self.local_partner()
        {
            ring.wake_partner(index, slots);
        }
    }

    #[inline(always)]
    fn wake_partner_futex(&self) {
        if self.outgoing().futex().disarm() {
            self.wake_futex_waiters();
        }
    }

    #[inline(never)]
    fn wake_futex_waiters(&self) {
        if let PartnerRing::Local(ring) = &self.ring {
            ring.wake_futex(self.outgoing().futex());
        }
    }

    /// Asks to be woken from a futex wait by the next bytes or change. The caller looks for them first.
    /// Gives `None` if the partner cannot be relied on for that.
    #[inline]
    pub fn prepare_futex_wait(&self) -> Option<FutexWait<'_>> {
        let is_served = self.remote.is_none() && self.incoming().writer_wakes_futex();
        let wait = is_served.then(|| self.incoming().futex().arm())?;
        (self.partner_reading() == ReaderPhase::Inviting).then_some(wait)
    }

    pub fn await_bytes(&self, slot: WaiterSlot) {
        self.incoming().await_bytes(slot);
    }

    pub fn await_room(&self, slot: WaiterSlot) {
        self.outgoing().await_room(slot);
    }

    /// Wakes this process's waiters, after a change that was not the partner's doing.
    pub fn wake_own(&self) {
        fence(SeqCst);
        if self.incoming().futex().disarm() {
            self.incoming().futex().wake();
        }
        let slots = self.incoming().take_awaiting_bytes() | self.outgoing().take_awaiting_room();
        if slots != 0 {
            self.ring.wake_own(self.index(), slots);
        }
    }

    /// Takes back the bytes that the partner has not read. [`Self::close`] has to follow.
    pub fn take_back(&self) -> Result<[*const [u8]; 2], QueueError> {
        self.remote.iter().try_for_each(Remote::settle_sending)?;
        let spans = self.writer.freeze(self.outgoing())?;
        Ok(spans.map(|span| self.sending.bytes(span).cast_const()))
    }

    /// Ends our sending and asks the partner to end its own. What has arrived can still be read.
    pub fn close(&self, reading: ReaderPhase) {
        self.outgoing().set_writer_phase(WriterPhase::Closed);
        self.incoming().set_reader_phase(reading);
        self.wake_partner_futex();
        if let Some((ring, index)) = self.local_partner() {
            ring.post_event(index);
        }
        self.remote.iter().for_each(Remote::close);
    }

    /// Removes the flow's sink from the ring.
    pub fn detach(&self) {
        self.ring.flows().detach(self.sink);
        self.remote.iter().for_each(Remote::release);
    }
}

/// For a UDP flow.
impl Channel {
    #[inline]
    fn datagrams<'a>(&self, half: &'a Half) -> Queue<'a> {
        assert!(self.queues.has_slack());
        // SAFETY: the queue has its slack, as just checked.
        unsafe { Queue::new(half.cursors(), half.bytes(0..0).cast()) }
    }

    /// Lets the partner send on the ring, up to an SO_RCVBUF of `limit`.
    pub fn invite_datagrams(&self, limit: usize, wants_time: bool) {
        self.incoming().set_terms(limit, wants_time);
        self.invite();
    }

    /// As on Linux, the sender does not learn of a drop.
    #[inline(always)]
    pub fn send_datagram(
        &self,
        mut envelope: Envelope,
        fill: impl FnOnce(*mut [u8]),
    ) -> Result<(), QueueError> {
        if self.outgoing().takes_brief_envelopes() {
            envelope.abbreviate();
        }
        if self.outgoing().wants_time() {
            envelope.time = sys::clock::since_epoch();
        }
        if self
            .datagrams(&self.sending)
            .push(&self.writer, envelope, fill)?
        {
            fence(SeqCst);
            self.wake_partner(self.outgoing().take_awaiting_bytes());
            self.prepare_later_sends();
        }
        Ok(())
    }

    /// Its addresses are those of the flow, whatever the partner wrote.
    #[inline]
    pub fn front_datagram(&self) -> Result<Option<Queued>, QueueError> {
        let mut front = self.datagrams(&self.receiving).front(&self.reader)?;
        if let Some(front) = &mut front {
            [front.envelope.destination, front.envelope.source] = self.key.endpoints();
            front.envelope.hardware_time = 0;
        }
        Ok(front)
    }

    #[inline]
    pub fn pop_datagram(&self, front: &Queued) -> Result<(), QueueError> {
        self.datagrams(&self.receiving).pop(&self.reader, front)
    }

    /// How many of the partner's datagrams did not fit, by its own account.
    #[inline]
    pub fn drops(&self) -> u64 {
        self.incoming().drops()
    }

    /// Passes on each datagram that the partner has not read. [`Self::close`] has to follow.
    pub fn take_back_datagrams(&self, each: impl FnMut(Queued)) {
        let _ = self.datagrams(&self.sending).take_back(&self.writer, each);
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
