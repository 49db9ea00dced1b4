//! One flow between two processes, with a byte queue each way.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::any::AnyRing;
use super::flows::Flows;
use super::kept::Kept;
use super::partner::Responsiveness;
use super::{FlowOwner, SinkId};
use crate::handover::PartnerView;
use crate::proto::{FlowKey, Protocol};
use crate::shm::atomic::fence;
use crate::shm::datagram;
use crate::shm::queue::{Cursors, Reader, Writer};
use crate::shm::queues::{Half, Queues};
use crate::shm::{QueueError, ReaderPhase, WaiterSlot, WriterPhase};
use crate::stats::Path;
use crate::sys::buffers::{BuffersMut, Payload, Room};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::span::{Span, SpanMut};
use crate::sys::{self, prefetch, side_stack};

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
    let allowed = wanted.clamp(MIN_CAPACITY, largest_capacity(protocol));
    1 << allowed.ilog2()
}

/// How changes to the queues reach the partner, and its own reach us. The defaults suit a partner
/// that shares the memory.
pub trait Transport: Send + Sync + 'static {
    const PATH: Path;
    /// Whether a partner that has frozen its bytes may leave them in the queue after all.
    const MAY_THAW: bool = false;
    /// Whether a writer opens its queue while earlier bytes are on their way through the kernel.
    const MAY_FOLLOW_GAP: bool = false;
    /// Whether a send costs so much that a long one has to let the socket's readers in.
    const SENDS_TAKE_TURNS: bool = false;

    fn ring(&self) -> AnyRing;
    fn flows(&self) -> &Flows;
    fn responsiveness(&self) -> &Responsiveness;
    fn is_partner_gone(&self) -> bool;
    /// Wakes this process's waiters in `slots`.
    fn wake_own(&self, index: usize, slots: u64);

    fn on_sent(&self, queue: &Cursors, len: usize);
    /// The partner's waiters in `slots` were waiting for the room.
    fn on_received(&self, len: usize, slots: u64);
    /// Its socket has begun to use it.
    fn on_drive(&self) {}
    fn on_switch(&self) {}
    /// Its socket is about to be closed.
    fn on_closing(&self) {}
    fn on_close(&self, queue: &Cursors);
    fn on_detach(&self) {}

    /// Applies one batch of the partner's changes to the queues, if that takes no waiting.
    fn poll_once(&self) {}
    /// Applies all of them, if they are `needed`.
    fn gather(&self, _needed: impl FnOnce() -> bool) {}
    /// Also those of a give-back, which may take system calls.
    fn listen(&self) {}
    /// Adds what the queues do not show.
    fn describe(&self, _: &mut PartnerView) {}
    /// Runs `read` on the kernel socket. It has to stop at the switch.
    fn before_switch<T>(&self, read: impl FnOnce() -> T) -> T {
        read()
    }

    /// Asks how far the partner has read.
    fn freeze(&self, _will_reset: impl FnOnce() -> bool) {}
    /// Afterwards our queue holds just the bytes that the kernel socket has to carry.
    fn settle_sending(&self) -> Result<(), QueueError> {
        Ok(())
    }
}

/// Its owner serialises sending, receiving and closing. Any thread may ask about its state.
pub struct Channel<T: Transport> {
    pub transport: T,
    pub(super) sending: Half,
    pub(super) receiving: Half,
    pub(super) writer: Writer,
    pub(super) reader: Reader,
    /// They are read before the queue's.
    kept: Kept,
    /// The partner's bytes up to here came before any that it writes to its kernel socket.
    ordered: AtomicU64,
    has_noted_recall: AtomicBool,
    /// The kernel socket is known to have received all that comes before the queue's bytes.
    is_contiguous: AtomicBool,
    key: FlowKey,
    sink: SinkId,
}

impl<T: Transport> Channel<T> {
    /// We write the queue of `side`.
    pub(super) fn new(
        transport: T,
        (queues, side): (&Queues, usize),
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        Ok(Self {
            sink: transport.flows().attach(key, owner)?,
            transport,
            key,
            writer: Writer::new(queues.capacity()),
            reader: Reader::new(queues.capacity()),
            kept: Kept::default(),
            ordered: AtomicU64::new(0),
            has_noted_recall: AtomicBool::new(false),
            is_contiguous: AtomicBool::new(false),
            sending: queues.half(side),
            receiving: queues.half(!side),
        })
    }

    #[inline]
    pub(super) fn outgoing(&self) -> &Cursors {
        self.sending.cursors()
    }

    #[inline]
    pub fn incoming(&self) -> &Cursors {
        self.receiving.cursors()
    }

    pub(super) fn index(&self) -> usize {
        self.sink.tag().index()
    }

    #[inline]
    pub fn key(&self) -> &FlowKey {
        &self.key
    }

    pub fn capacity(&self) -> usize {
        self.writer.capacity()
    }

    #[inline]
    pub fn partner_reading(&self) -> ReaderPhase {
        self.outgoing().reader_phase()
    }

    #[inline]
    pub fn partner_writing(&self) -> WriterPhase {
        self.incoming().writer_phase()
    }

    /// How many bytes come through the kernel first, once the partner has switched.
    pub fn switch_at(&self) -> Option<u64> {
        self.incoming().kernel_bytes()
    }

    pub fn view(&self, is_leaving: bool) -> PartnerView {
        if is_leaving {
            self.transport.listen();
        }
        let responsiveness = self.transport.responsiveness();
        let mut view = PartnerView {
            is_gone: self.transport.is_partner_gone(),
            reading: self.partner_reading(),
            writing: self.partner_writing(),
            is_silent: responsiveness.is_silent(),
            is_overdrawn: is_leaving && responsiveness.is_overdrawn(),
            ..PartnerView::default()
        };
        self.transport.describe(&mut view);
        // Bytes that come in between have to count as unread, and never as recalled.
        let unconsumed = self.arrivals().saturating_sub(self.reader.consumed());
        let queued = self.reader.unread(self.incoming());
        view.unread = (self.kept.len() + queued) as u64;
        view.has_unseen_bytes = self.incoming().has_unseen_bytes();
        view.is_order_known = self.is_order_known();
        view.is_kept = self.kept.len() > 0;
        view.recalled = if queued == 0 { unconsumed } else { 0 };
        // It is set before the first of those bytes.
        view.switch_at = self.switch_at();
        view.delivered = self.writer.refresh_head(self.outgoing()).ok();
        view.is_writable = self.is_writable();
        view
    }

    /// Lets the partner switch its sending to the ring.
    pub fn invite(&self) {
        self.incoming().set_reader_phase(ReaderPhase::Inviting);
        self.transport.on_switch();
    }

    /// For a guardian, which compares the kernel's count with ours.
    pub fn note_syn(&self, has_sent_syn: bool) {
        self.outgoing().note_syn(has_sent_syn);
    }

    /// Switches our sending: after `kernel_bytes` of the stream, the partner reads the ring.
    pub fn open_after(&self, kernel_bytes: u64) {
        self.outgoing().open_after(kernel_bytes);
        self.transport.on_switch();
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

    #[inline]
    pub fn unread(&self) -> usize {
        self.kept.len() + self.reader.unread(self.incoming())
    }

    /// With the bytes that are being taken back, if those are sure to come through the kernel.
    #[inline]
    pub fn unreceived(&self) -> usize {
        match self.unread() {
            0 if !T::MAY_THAW && self.incoming().is_being_taken_back() => self.recalled(),
            unread => unread,
        }
    }

    #[cold]
    fn recalled(&self) -> usize {
        let frozen = self.arrivals().saturating_sub(self.reader.consumed());
        match self.has_noted_recall.load(Relaxed) {
            true => 0,
            false => self.capacity().min(frozen as usize),
        }
    }

    /// Whether bytes that come before the queue's have yet to reach the kernel socket. Ask it only
    /// once the queue has some. It takes a system call until they have.
    #[inline]
    pub fn follows_gap(&self, kernel: KernelSocket) -> bool {
        T::MAY_FOLLOW_GAP && !self.is_contiguous.load(Relaxed) && self.look_for_gap(kernel)
    }

    #[cold]
    #[inline(never)]
    fn look_for_gap(&self, kernel: KernelSocket) -> bool {
        side_stack::run_inside(|| {
            let (Some(switch_at), Ok(info)) = (self.switch_at(), kernel.tcp_info()) else {
                return false;
            };
            let has_gap = info.bytes_received < switch_at && !info.received_fin();
            self.is_contiguous.store(!has_gap, Relaxed);
            has_gap
        })
    }

    /// From now on the kernel socket answers for what is frozen, since it may be read there.
    pub fn note_recall(&self) {
        self.has_noted_recall.store(true, Relaxed);
    }

    /// What the partner has yet to read.
    pub fn undelivered(&self) -> usize {
        let written = self.writer.written();
        let _ = self.writer.refresh_head(self.outgoing());
        written.saturating_sub(self.writer.delivered()) as usize
    }

    /// Changes whenever bytes arrive.
    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.reader.arrivals(self.incoming())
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
    pub(super) fn prepare_later_sends(&self) {
        let offset = self.writer.offset_ahead(PREFETCH_DISTANCE);
        prefetch::to_write(self.sending.bytes(offset..offset).cast());
    }

    /// Sends one piece of `wanted` bytes, which `fill` puts in place, returning how many it did.
    /// Gives `None` if there is no room.
    #[inline]
    pub fn send(
        &self,
        wanted: usize,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) -> Result<Option<usize>, QueueError> {
        let range = self.writer.reserve(self.outgoing(), wanted)?;
        if range.is_empty() {
            self.transport.gather(|| true);
            return Ok(None);
        }
        let len = range.len().min(fill(self.sending.span(range)));
        self.publish(len);
        Ok(Some(len))
    }

    /// Sends `payload` if it goes in as one piece, and otherwise nothing.
    #[inline(always)]
    pub fn send_whole(&self, payload: impl Payload) -> bool {
        let len = payload.size();
        let reserved = self.writer.reserve(self.outgoing(), len);
        let Some(range) = (reserved.ok()).filter(|range| range.len() == len.max(1)) else {
            return false;
        };
        (payload.copy_into(self.sending.span(range)))
            .then(|| self.publish(len))
            .is_some()
    }

    #[inline(always)]
    fn publish(&self, len: usize) {
        if self.outgoing().wants_stamps() {
            let has_answered = self.reader.consumed() > self.ordered.load(Relaxed);
            self.writer.stamp(self.outgoing(), len, has_answered);
        }
        self.writer.publish(self.outgoing(), len);
        self.transport.on_sent(self.outgoing(), len);
        self.prepare_later_sends();
        self.note_order(self.reader.consumed());
    }

    /// The kernel socket was empty after `arrivals`, or we have answered that many bytes.
    #[inline(always)]
    pub fn note_order(&self, arrivals: u64) {
        self.ordered
            .store(arrivals.max(self.ordered.load(Relaxed)), Relaxed);
    }

    pub fn is_order_known(&self) -> bool {
        self.arrivals() <= self.ordered.load(Relaxed)
    }

    /// Whether a forked child has begun to take our bytes back.
    pub fn was_seized(&self) -> bool {
        self.outgoing().is_frozen()
    }

    pub fn note_unseen_bytes(&self) {
        self.outgoing().note_unseen_bytes();
    }

    pub fn note_written_back(&self) {
        self.outgoing().note_written_back();
    }

    pub fn written(&self) -> u64 {
        self.writer.written()
    }

    /// The bytes that the ring has carried each way, or still may.
    pub fn totals(&self) -> [u64; 2] {
        let received = self.reader.consumed() + self.reader.unread(self.incoming()) as u64;
        [received, self.writer.written() - self.undelivered() as u64]
    }

    /// Takes all that has arrived and fits in `buffer`, if that is one piece, and otherwise
    /// nothing. With `wants_all`, the piece has to fill the buffer.
    #[inline(always)]
    pub fn receive_whole(&self, buffer: &mut impl Room, wants_all: bool) -> Option<usize> {
        self.prefetch();
        let room = buffer.size();
        let range = self.reader.peek(self.incoming(), 0, room).ok()?;
        let len = range.len();
        if len < room && (wants_all && len > 0 || len < self.reader.seen_unread()) {
            return None;
        }
        if len > 0 {
            self.prepare_later_receives();
            (buffer.put(self.receiving.span(range).into_span())).then_some(())?;
            self.commit(len).ok()?;
        }
        Some(len)
    }

    #[inline]
    fn prepare_later_receives(&self) {
        if let Some(offset) = self.reader.offset_ahead(PREFETCH_DISTANCE) {
            prefetch::to_read(self.receiving.bytes(offset..offset).cast());
        }
    }

    #[inline(always)]
    fn commit(&self, len: usize) -> Result<(), QueueError> {
        let slots = self.reader.commit(self.incoming(), len)?;
        self.transport.on_received(len, slots);
        Ok(())
    }

    /// Copies one piece into `buffers` and consumes it; or with `peek_at`, copies one from that
    /// far into the queue and leaves it there. Gives `None` if the buffers are bad.
    #[inline]
    pub fn receive(
        &self,
        buffers: &mut BuffersMut<'_>,
        peek_at: Option<usize>,
    ) -> Result<Option<usize>, QueueError> {
        let Some(skip) = peek_at.unwrap_or(0).checked_sub(self.kept.len()) else {
            return Ok(self.kept.receive(self.incoming(), buffers, peek_at));
        };
        self.prefetch();
        (self.transport).gather(|| self.reader.unread(self.incoming()) <= skip);
        let mut copy = || {
            let range = (self.reader).peek(self.incoming(), skip, buffers.remaining())?;
            let (len, mut filled) = (range.len(), *buffers);
            if len > 0 {
                self.prepare_later_receives();
                if !filled.fill_from(self.receiving.span(range).into_span()) {
                    return Ok(None);
                }
                peek_at.map_or_else(|| self.commit(len), |_| Ok(()))?;
                *buffers = filled;
            }
            Ok(Some(len))
        };
        match copy() {
            Err(QueueError::TakenBack) if T::MAY_THAW || self.kept.len() > 0 => Ok(Some(0)),
            outcome => outcome,
        }
    }

    /// Moves the unread bytes out of the partner's reach, as far as it has not frozen them.
    pub fn keep_unread(&self) {
        self.incoming().set_kept(self.unread() > 0);
        self.kept.change(self.incoming(), |kept| {
            while kept.len() < self.capacity()
                && let Ok(range) = self.reader.peek(self.incoming(), 0, self.capacity())
                && !range.is_empty()
            {
                let mut piece = Vec::new();
                self.receiving.span(range).into_span().append_to(&mut piece);
                kept.extend(self.commit(piece.len()).map_or(&[][..], |()| &piece));
            }
        });
    }

    /// Lends the incoming queue, and the kept bytes that come before it.
    pub fn with_unread<R>(&self, call: impl FnOnce(&Half, &mut Vec<u8>) -> R) -> R {
        let mut bytes = self.kept.to_vec();
        let outcome = call(&self.receiving, &mut bytes);
        self.kept
            .change(self.incoming(), |kept| *kept = bytes.into());
        outcome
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
        let slots = self.incoming().take_sleepers() | self.outgoing().take_awaiting_room();
        if slots != 0 {
            self.transport.wake_own(self.index(), slots);
        }
    }

    /// Stops the partner's reading for good, and says where the bytes lie that it has not read.
    /// [`Self::close`] has to follow.
    pub fn take_back(&self) -> Result<[std::ops::Range<usize>; 2], QueueError> {
        self.transport.settle_sending()?;
        self.writer.freeze(self.outgoing())
    }

    pub fn sent_bytes(&self, range: std::ops::Range<usize>) -> Span<'_> {
        self.sending.span(range).into_span()
    }

    /// Ends our sending and asks the partner to end its own. What has arrived can still be read.
    pub fn close(&self, reading: ReaderPhase) {
        match self.writer.has_frozen() {
            true => self.outgoing().finish_take_back(self.writer.written()),
            false => self.outgoing().set_writer_phase(WriterPhase::Closed),
        }
        self.incoming().set_reader_phase(reading);
        self.transport.on_close(self.outgoing());
    }

    /// Removes the flow's sink from the ring.
    pub fn detach(&self) {
        self.transport.flows().detach(self.sink);
        self.transport.on_detach();
    }
}

impl<T: Transport> Drop for Channel<T> {
    fn drop(&mut self) {
        if self.outgoing().writer_phase() != WriterPhase::Closed {
            self.close(ReaderPhase::Stopped);
        }
        self.detach();
    }
}
