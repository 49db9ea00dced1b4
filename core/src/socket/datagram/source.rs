//! The queues that a UDP socket receives from, beside its kernel socket.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::PortClaim;
use crate::handover::{Refusal, SourcePhase, SourceView};
use crate::ring::local::LocalChannel;
use crate::ring::nic::{Inbox, NicRing};
use crate::ring::{AnyRing, Transport};
use crate::shm::datagram::{self, Envelope, Queued};
use crate::shm::queue::Cursors;
use crate::shm::{QueueError, ReaderPhase, WaiterSlot, WriterPhase};
use crate::socket::readiness::{Readiness, Rings};
use crate::socket::status::Status;
use crate::stats::{Path, Reason, SocketCounter};
use crate::sys::clock::Cycle;
use crate::sys::kernel_socket::KernelSocket;

/// More than any kernel socket is expected to hold when a source takes over.
const MOST_OLDER_DATAGRAMS: u32 = 1 << 16;
/// Counting the datagrams on a kernel socket takes quadratic time.
const LONGEST_BACKLOG: u32 = 8192;
/// A sender learns that a source has closed by the end of its sendmmsg.
const LARGEST_BATCH: usize = libc::UIO_MAXIOV as usize;

#[derive(Clone)]
pub enum Queue {
    /// One local socket's datagrams. The channel also carries ours to it.
    Local(Arc<LocalChannel>),
    Nic(Arc<NicRing>, Arc<Inbox>),
}

impl Queue {
    #[inline]
    pub fn unread(&self) -> usize {
        match self {
            Self::Local(channel) => channel.unread(),
            Self::Nic(_, inbox) => inbox.unread(),
        }
    }

    #[inline]
    pub fn arrivals(&self) -> u64 {
        match self {
            Self::Local(channel) => channel.arrivals(),
            Self::Nic(_, inbox) => inbox.arrivals(),
        }
    }

    fn cursors(&self) -> &Cursors {
        match self {
            Self::Local(channel) => channel.incoming(),
            Self::Nic(_, inbox) => &inbox.cursors,
        }
    }

    #[inline]
    pub fn prefetch(&self) {
        if let Self::Local(channel) = self {
            channel.prefetch();
        }
    }

    /// Polls its NIC, and says whether anything has come for any socket.
    #[inline]
    pub fn poll(&self) -> bool {
        matches!(self, Self::Nic(ring, _) if ring.poll())
    }

    pub fn poll_all(&self) {
        if let Self::Nic(ring, _) = self {
            ring.poll_all();
        }
    }
}

/// A number of datagrams on the kernel socket.
pub struct KernelBacklog(AtomicU32);

impl KernelBacklog {
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn set(&self, count: u32) {
        self.0.store(count, Relaxed);
    }

    pub fn update(&self, change: impl FnOnce(u32) -> u32) {
        self.set(change(self.get()));
    }

    /// Called once a NIC source's rules are installed. After their removal, the kernel socket has
    /// newer datagrams too.
    pub fn count(&self, kernel: KernelSocket) {
        self.set(kernel.count_datagrams(LONGEST_BACKLOG));
    }
}

pub struct RxSource {
    pub queue: Queue,
    pub phase: SourcePhase,
    pub claim: Arc<PortClaim>,
    /// What IP_PKTINFO reports: the interface, and its address for answering a group.
    pub interface: u32,
    pub reply_address: Ipv4Addr,
    /// How many more datagrams on the kernel socket may be older than the source's first.
    pub older_on_kernel: Cell<u32>,
    /// How many certainly are. Once a NIC source has closed, newer ones lie behind them.
    pub backlog: Arc<KernelBacklog>,
    /// How many datagrams a local sender may still deliver once the source has closed. A closed one
    /// is read before all others, so one that never emptied would starve them.
    allowance: Cell<u32>,
    drops_counted: Cell<u64>,
    drops_reported: Cell<u64>,
    written_before: Cell<u64>,
}

impl RxSource {
    pub fn new(
        queue: Queue,
        claim: Arc<PortClaim>,
        interface: u32,
        reply_address: Ipv4Addr,
    ) -> Self {
        // A local sender takes its datagrams back before it uses the kernel again.
        let is_local = matches!(queue, Queue::Local(_));
        Self {
            backlog: Arc::new(KernelBacklog(
                (MOST_OLDER_DATAGRAMS * u32::from(is_local)).into(),
            )),
            queue,
            phase: SourcePhase::Pending,
            claim,
            interface,
            reply_address,
            older_on_kernel: Cell::new(MOST_OLDER_DATAGRAMS),
            allowance: Cell::new(0),
            drops_counted: Cell::new(0),
            drops_reported: Cell::new(0),
            written_before: Cell::new(0),
        }
    }

    /// Lets a local sender use the queue, up to an SO_RCVBUF of `limit`.
    pub fn invite(&self, limit: usize, wants_time: bool) {
        if let Some(channel) = self.channel() {
            (self.allowance).set((datagram::most_queued(limit) + LARGEST_BATCH) as u32);
            self.older_on_kernel.set(MOST_OLDER_DATAGRAMS);
            self.backlog.set(MOST_OLDER_DATAGRAMS);
            channel.invite_datagrams(limit, wants_time);
        }
    }

    /// Called when it has been given another flow, which may have older datagrams on the kernel socket.
    pub fn recount_backlog(&self, kernel: KernelSocket) {
        self.backlog.count(kernel);
        self.older_on_kernel
            .update(|known| known.max(MOST_OLDER_DATAGRAMS * self.backlog.get().min(1)));
    }

    /// Asked only while it is open.
    pub fn is_invited(&self) -> bool {
        self.allowance.get() > 0
    }

    #[inline]
    pub fn channel(&self) -> Option<&LocalChannel> {
        match &self.queue {
            Queue::Local(channel) => Some(channel),
            Queue::Nic(..) => None,
        }
    }

    #[inline]
    pub fn open_channel(&self) -> Option<&LocalChannel> {
        self.channel().filter(|_| !self.phase.is_closed())
    }

    /// The ring that it shows the socket to be on.
    pub fn path(&self) -> Option<Path> {
        match &self.queue {
            Queue::Local(_) => (!self.phase.is_closed()).then_some(Path::Local),
            Queue::Nic(ring, _) => (self.phase == SourcePhase::Open).then_some(ring.path),
        }
    }

    /// Why it has to be closed.
    #[inline]
    pub fn ending(&self) -> Option<Refusal> {
        self.claim.ending().or_else(|| match self.channel()? {
            channel
                if channel.partner_reading() >= ReaderPhase::Stopped
                    || channel.incoming().is_frozen() =>
            {
                Some(Reason::PeerGaveBack.into())
            }
            channel if channel.transport.is_partner_gone() => Some(Reason::PeerDied.into()),
            _ => None,
        })
    }

    #[inline]
    pub fn is_steady(&self) -> bool {
        matches!(self.phase, SourcePhase::Open) && self.ending().is_none()
    }

    pub fn view(&self, is_shared: bool) -> SourceView {
        let live = (self.channel()).filter(|channel| !channel.transport.is_partner_gone());
        let is_unresponsive = |channel: &LocalChannel| {
            let partner = channel.transport.responsiveness();
            partner.is_silent() || partner.is_overdrawn()
        };
        // The sender changes its phase before it freezes the queue.
        let has_unread = self.queue.unread() > 0;
        SourceView {
            has_unread,
            is_orphan: live.is_none(),
            is_being_taken_back: live
                .is_some_and(|it| it.partner_writing() == WriterPhase::TakingBack),
            is_unresponsive: live.is_some_and(is_unresponsive),
            is_shared,
        }
    }

    #[inline]
    pub fn has_datagram(&self) -> bool {
        self.queue.unread() > 0 && !matches!(self.phase, SourcePhase::Recalled { .. })
    }

    #[inline(always)]
    pub fn front(&self) -> Result<Option<Queued<'_>>, QueueError> {
        match &self.queue {
            Queue::Local(_) if self.allowance.get() == 0 => Err(QueueError::Corrupt),
            Queue::Local(channel) => channel.front_datagram(),
            Queue::Nic(_, inbox) => Ok(inbox.front()),
        }
    }

    #[inline(always)]
    pub fn pop(&self, front: &Queued<'_>) -> Result<(), QueueError> {
        match &self.queue {
            Queue::Local(channel) => {
                if self.phase.is_closed() {
                    self.allowance.update(|left| left - 1);
                }
                return channel.pop_datagram(front);
            }
            Queue::Nic(_, inbox) => inbox.pop(front),
        }
        Ok(())
    }

    pub fn shrink_if_idle(&self) {
        let is_idle = |written| self.written_before.replace(written) == written;
        match &self.queue {
            _ if self.phase.is_closed() => {}
            Queue::Local(channel) if is_idle(channel.written()) => channel.shrink(),
            Queue::Nic(ring, inbox) if is_idle(inbox.arrivals()) => ring.shrink(inbox),
            _ => {}
        }
    }

    #[inline]
    fn drops(&self) -> u64 {
        match &self.queue {
            Queue::Local(channel) => channel.drops(),
            Queue::Nic(_, inbox) => inbox.drops(),
        }
    }

    /// Counts the datagrams that have not fitted since the last call.
    #[inline]
    pub fn count_drops(&self, status: &Status) {
        let drops = self.drops();
        let new = drops.wrapping_sub(self.drops_counted.replace(drops));
        status.count(SocketCounter::DroppedQueueFull, new);
    }

    /// Those that SO_RXQ_OVFL has yet to report, up to the arrival of this datagram.
    pub fn take_drops_before(&self, envelope: &Envelope) -> u64 {
        let new = envelope.drops_since(self.drops_reported.get());
        self.drops_reported.update(|known| known.wrapping_add(new));
        new
    }

    pub fn take_unreported_drops(&self) -> u64 {
        self.drops()
            .wrapping_sub(self.drops_reported.replace(self.drops()))
    }

    /// Takes another inbox, whose counts start afresh.
    pub fn move_to(&mut self, queue: Queue) {
        (self.queue, self.drops_counted, self.drops_reported) = (queue, Cell::new(0), Cell::new(0));
    }
}

impl Readiness for Vec<Queue> {
    fn rings(&self) -> Rings {
        let mut rings = Rings::new();
        for queue in self {
            let ring = match queue {
                Queue::Local(channel) => channel.transport.ring(),
                Queue::Nic(ring, _) => AnyRing::Nic(Arc::clone(ring)),
            };
            if !rings.contains(&ring) {
                rings.push(ring);
            }
        }
        rings
    }

    fn gather(&self) {
        for queue in self {
            queue.prefetch();
            queue.poll();
        }
    }

    fn prefetch(&self) {
        self.iter().for_each(Queue::prefetch);
    }

    fn unread(&self) -> usize {
        self.iter().map(Queue::unread).sum()
    }

    fn unreceived(&self) -> usize {
        let of = |queue: &Queue| match queue {
            Queue::Local(channel) => channel.unreceived(),
            Queue::Nic(_, inbox) => inbox.unread(),
        };
        self.iter().map(of).sum()
    }

    fn is_recalled(&self) -> bool {
        self.iter().any(|queue| queue.cursors().is_frozen())
    }

    fn arrivals(&self) -> u64 {
        self.iter().map(Queue::arrivals).fold(0, u64::wrapping_add)
    }

    fn ask_for_stamps(&self) {
        self.iter()
            .for_each(|queue| queue.cursors().ask_for_stamps());
    }

    fn unread_since(&self, recently: Cycle) -> Option<Cycle> {
        self.iter()
            .filter_map(|queue| queue.cursors().unread_since(recently))
            .min()
    }

    fn await_bytes(&self, slot: WaiterSlot) {
        for queue in self {
            match queue {
                Queue::Local(channel) => channel.await_bytes(slot),
                Queue::Nic(_, inbox) => inbox.await_datagram(slot),
            }
        }
    }

    fn await_stir(&self) -> bool {
        (self.iter()).all(|queue| matches!(queue, Queue::Local(channel) if channel.await_stir()))
    }

    fn wake_own(&self) {
        for queue in self {
            match queue {
                Queue::Local(channel) => channel.wake_own(),
                Queue::Nic(_, inbox) => inbox.wake(),
            }
        }
    }
}
