//! A channel whose partner shares its memory, and what only such a channel does: datagrams, and
//! futex waits.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::partner::LocalRing;
use crate::handover::PartnerView;
use crate::proto::FlowKey;
use crate::ring::channel::{Channel, Transport};
use crate::ring::flows::Flows;
use crate::ring::{AnyRing, FlowOwner, Responsiveness};
use crate::shm::atomic::fence;
use crate::shm::datagram::{Envelope, Queued};
use crate::shm::futex_wait::FutexWait;
use crate::shm::queue::Cursors;
use crate::shm::queues::Queues;
use crate::shm::{QueueError, ReaderPhase};
use crate::stats::Path;
use crate::sys::span::SpanMut;
use crate::sys::{self, mapping::PAGE};

pub type LocalChannel = Channel<SharedMemory>;

pub struct SharedMemory {
    pub(super) ring: Arc<LocalRing>,
    pub(super) queues: Queues,
    /// The give-back precedes a close.
    is_closing: AtomicBool,
}

impl SharedMemory {
    pub fn crosses_namespaces(&self) -> bool {
        self.ring.neutral.is_some()
    }

    /// The flow's place in the partner's ring, once that has joined.
    fn partner_index(&self) -> Option<usize> {
        (self.queues.tag(!self.ring.side).load(Acquire) as usize).checked_sub(1)
    }

    #[inline]
    fn wake_partner(&self, slots: u64) {
        sys::fault::pass();
        if slots != 0
            && let Some(index) = self.partner_index()
        {
            self.ring.wake_partner(index, slots);
        }
    }

    #[inline(always)]
    fn end_futex_waits(&self, queue: &Cursors) {
        if queue.futex().disarm() {
            self.wake_futex(queue);
        }
    }

    #[inline(never)]
    fn wake_futex(&self, queue: &Cursors) {
        self.ring.wake_futex(queue.futex());
    }
}

impl Drop for SharedMemory {
    /// The arena may outlast the flow, and must not keep the pages of its bursts.
    fn drop(&mut self) {
        for side in [self.ring.side, !self.ring.side] {
            let queue = self.queues.cursors(side);
            // A peek may still be copying bytes that have been taken back, and would not notice.
            let is_spent =
                queue.head() == queue.tail() || queue.reader_phase() == ReaderPhase::Discarding;
            if queue.tail() > PAGE as u64
                && (side == self.ring.side && is_spent || self.queues.slot().is_ours_alone())
            {
                self.queues.shrink(side);
            }
        }
    }
}

impl Transport for SharedMemory {
    const PATH: Path = Path::Local;

    fn ring(&self) -> AnyRing {
        AnyRing::Local(Arc::clone(&self.ring))
    }

    fn flows(&self) -> &Flows {
        &self.ring.flows
    }

    fn responsiveness(&self) -> &Responsiveness {
        &self.ring.responsiveness
    }

    #[inline]
    fn is_partner_gone(&self) -> bool {
        self.ring.is_partner_gone()
    }

    fn wake_own(&self, index: usize, slots: u64) {
        self.ring.wake_own(index, slots);
    }

    #[inline(always)]
    fn on_sent(&self, queue: &Cursors, _: usize) {
        self.end_futex_waits(queue);
        self.wake_partner(queue.take_awaiting_bytes());
    }

    #[inline(always)]
    fn on_received(&self, _: usize, slots: u64) {
        self.wake_partner(slots);
    }

    fn on_close(&self, queue: &Cursors) {
        self.end_futex_waits(queue);
        if let Some(index) = self.partner_index() {
            // With nothing in flight, the kernel's FIN is all that the partner's waits need.
            let incoming = self.queues.cursors(!self.ring.side);
            let is_plain = self.is_closing.load(Relaxed)
                && [queue, incoming].iter().all(|it| it.head() == it.tail());
            let is_heard = !self.queues.has_left(!self.ring.side);
            self.ring.post_event(index, is_heard && !is_plain);
        }
    }

    fn describe(&self, view: &mut PartnerView) {
        view.is_bridged = self.crosses_namespaces();
    }

    fn on_drive(&self) {
        self.queues.keep_on_fork();
    }

    fn on_closing(&self) {
        self.is_closing.store(true, Relaxed);
    }

    fn on_detach(&self) {
        self.queues.leave(self.ring.side);
    }
}

impl LocalChannel {
    pub(super) fn join(
        ring: Arc<LocalRing>,
        queues: Queues,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Self> {
        let side = ring.side;
        let transport = SharedMemory {
            ring,
            queues: queues.clone(),
            is_closing: AtomicBool::new(false),
        };
        queues.set_socket_number(side, owner.number().unwrap_or(0));
        let channel = Self::new(transport, (&queues, side), key, owner)?;
        queues.tag(side).store(channel.index() as u64 + 1, Release);
        fence(SeqCst);
        Ok(channel)
    }

    pub(super) fn has_partner_joined(&self) -> bool {
        self.transport.partner_index().is_some()
    }

    /// Asks to be woken by the next bytes or change. The caller looks for them first. Gives `None`
    /// during a give-back.
    #[inline]
    pub fn prepare_futex_wait(&self) -> Option<FutexWait<'_>> {
        let wait = self.incoming().futex().arm();
        (self.partner_reading() == ReaderPhase::Inviting).then_some(wait)
    }

    /// Frees the pages that a burst has left in our queue.
    pub fn shrink(&self) {
        if self.writer.shrink(self.outgoing()) {
            self.transport.queues.shrink(self.transport.ring.side);
        }
    }

    pub fn has_sent(&self) -> bool {
        self.writer.written() > 0
    }

    /// Lets the partner send datagrams on the ring, up to an SO_RCVBUF of `limit`.
    pub fn invite_datagrams(&self, limit: usize, wants_time: bool) {
        self.incoming().set_terms(limit, wants_time);
        self.invite();
    }

    /// As on Linux, the sender does not learn of a drop.
    #[inline(always)]
    pub fn send_datagram(
        &self,
        mut envelope: Envelope,
        fill: impl FnOnce(SpanMut<'_>),
    ) -> Result<(), QueueError> {
        envelope.abbreviate();
        if self.outgoing().wants_time() {
            envelope.time = sys::clock::since_epoch();
        }
        if (self.sending.datagrams()).push(&self.writer, envelope, fill)? {
            fence(SeqCst);
            (self.transport).wake_partner(self.outgoing().take_awaiting_bytes());
            self.prepare_later_sends();
        }
        Ok(())
    }

    /// Its addresses are those of the flow, whatever the partner wrote.
    #[inline]
    pub fn front_datagram(&self) -> Result<Option<Queued<'_>>, QueueError> {
        let mut front = self.receiving.datagrams().front(&self.reader)?;
        if let Some(front) = &mut front {
            [front.envelope.destination, front.envelope.source] = self.key().endpoints();
            front.envelope.hardware_time = 0;
        }
        Ok(front)
    }

    #[inline]
    pub fn pop_datagram(&self, front: &Queued<'_>) -> Result<(), QueueError> {
        self.receiving.datagrams().pop(&self.reader, front)
    }

    /// How many of the partner's datagrams did not fit, by its own account.
    #[inline]
    pub fn drops(&self) -> u64 {
        self.incoming().drops()
    }

    /// Passes on each datagram that the partner has not read. [`Self::close`] has to follow.
    pub fn take_back_datagrams(&self, each: impl FnMut(Queued<'_>)) {
        let ranges = self.take_back().unwrap_or_default();
        self.sending.frozen_datagrams(ranges).for_each(each);
    }
}
