//! The queues that a UDP socket receives from, beside its kernel socket.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::claim::Claim;
use crate::ring::nic::{Inbox, NicRing};
use crate::ring::{AnyRing, Channel};
use crate::shm::datagram::{self, Queued};
use crate::shm::{QueueError, ReaderPhase, WaiterSlot, WriterPhase};
use crate::socket::carrier::{Carrier, Rings};
use crate::stats::{Path, Reason};
use crate::sys::kernel_socket::KernelSocket;

/// More than any kernel socket is expected to hold when a feed takes over.
const MOST_OLDER_DATAGRAMS: u32 = 1 << 16;
/// A sender learns that a feed has closed by the end of its sendmmsg.
const LARGEST_BATCH: usize = libc::UIO_MAXIOV as usize;

pub enum Supply {
    /// One local socket's datagrams. The channel also carries ours to it.
    Local(Box<Channel>),
    Nic(Arc<NicRing>, Arc<Inbox>),
}

/// Its flags change only under the socket's lock.
pub struct Feed {
    pub supply: Supply,
    pub claim: Arc<Claim>,
    /// What IP_PKTINFO reports: the interface, and its address for answering a group.
    pub interface: u32,
    pub reply_address: Ipv4Addr,
    /// Datagrams may come: the partner is invited, or the steering rules are installed.
    pub is_open: AtomicBool,
    /// No more will, and it goes once it is empty.
    pub is_closed: AtomicBool,
    /// How many more datagrams on the kernel socket may be older than the feed's first.
    pub older_on_kernel: AtomicU32,
    /// How many certainly are. Once a NIC feed has closed, newer ones lie behind them.
    pub backlog: AtomicU32,
    /// How many datagrams a local sender may still deliver once the feed has closed. A closed feed
    /// is read before all others, so one that never emptied would starve them.
    allowance: AtomicU32,
    drops_counted: AtomicU64,
}

impl Feed {
    pub fn new(
        supply: Supply,
        claim: Arc<Claim>,
        interface: u32,
        reply_address: Ipv4Addr,
    ) -> Arc<Self> {
        Arc::new(Self {
            // A local sender takes its datagrams back before it uses the kernel again.
            backlog: AtomicU32::new(if let Supply::Local(_) = supply {
                MOST_OLDER_DATAGRAMS
            } else {
                0
            }),
            supply,
            claim,
            interface,
            reply_address,
            is_open: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            older_on_kernel: AtomicU32::new(MOST_OLDER_DATAGRAMS),
            allowance: AtomicU32::new(0),
            drops_counted: AtomicU64::new(0),
        })
    }

    /// Called once a NIC feed's rules are installed, by whoever first locks the socket to open or
    /// close it. After the close, the kernel socket has newer datagrams too.
    pub fn note_steered(&self, kernel: KernelSocket) {
        /// Counting the datagrams on a kernel socket takes quadratic time.
        const LONGEST_BACKLOG: u32 = 8192;
        if !self.is_closed() && !self.is_open.swap(true, Relaxed) {
            (self.backlog).store(kernel.count_datagrams(LONGEST_BACKLOG), Relaxed);
        }
    }

    /// Lets a local sender use the feed, up to an SO_RCVBUF of `limit`.
    pub fn invite(&self, limit: usize, wants_time: bool) {
        if let Some(channel) = self.channel() {
            let allowance = datagram::most_queued(limit) + LARGEST_BATCH;
            self.allowance.store(allowance as u32, Relaxed);
            channel.invite_datagrams(limit, wants_time);
        }
    }

    #[inline]
    pub fn channel(&self) -> Option<&Channel> {
        match &self.supply {
            Supply::Local(channel) => Some(channel),
            Supply::Nic(..) => None,
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// The ring that it shows the socket to be on.
    pub fn path(&self) -> Option<Path> {
        match &self.supply {
            _ if self.is_closed() => None,
            Supply::Local(_) => Some(Path::Local),
            Supply::Nic(ring, _) => self.is_open.load(Relaxed).then_some(ring.path),
        }
    }

    /// Why it has to be closed.
    #[inline]
    pub fn ending(&self) -> Option<Reason> {
        self.claim.ending().or_else(|| match self.channel()? {
            channel if channel.partner_reading() >= ReaderPhase::Stopped => {
                Some(Reason::PeerGaveBack)
            }
            channel if channel.ring().is_partner_gone() => Some(Reason::PeerDied),
            _ => None,
        })
    }

    #[inline]
    pub fn is_steady(&self) -> bool {
        self.is_open.load(Relaxed) && !self.is_closed() && self.ending().is_none()
    }

    /// Whether the partner is moving the feed's datagrams to the kernel socket.
    pub fn is_being_taken_back(&self) -> bool {
        self.channel().is_some_and(|channel| {
            channel.partner_writing() == WriterPhase::TakingBack
                && !channel.ring().is_partner_gone()
        })
    }

    #[inline]
    pub fn unread(&self) -> usize {
        match &self.supply {
            Supply::Local(channel) => channel.unread(),
            Supply::Nic(_, inbox) => inbox.unread(),
        }
    }

    #[inline]
    pub fn prefetch(&self) {
        if let Some(channel) = self.channel() {
            channel.prefetch();
        }
    }

    /// Polls its NIC, and says whether anything has come for any socket.
    #[inline]
    pub fn poll(&self) -> bool {
        matches!(&self.supply, Supply::Nic(ring, _) if ring.poll())
    }

    #[inline(always)]
    pub fn front(&self) -> Result<Option<Queued>, QueueError> {
        match &self.supply {
            Supply::Local(_) if self.allowance.load(Relaxed) == 0 => Err(QueueError::Corrupt),
            Supply::Local(channel) => channel.front_datagram(),
            Supply::Nic(_, inbox) => Ok(inbox.front()),
        }
    }

    #[inline]
    pub fn pop(&self, front: &Queued) -> Result<(), QueueError> {
        match &self.supply {
            Supply::Local(channel) => {
                if self.is_closed() {
                    self.allowance.fetch_sub(1, Relaxed);
                }
                return channel.pop_datagram(front);
            }
            Supply::Nic(_, inbox) => inbox.pop(front),
        }
        Ok(())
    }

    /// How many datagrams have not fitted since the last call.
    #[inline]
    pub fn take_drops(&self) -> u64 {
        let drops = match &self.supply {
            Supply::Local(channel) => channel.drops(),
            Supply::Nic(_, inbox) => inbox.drops(),
        };
        let new = drops.wrapping_sub(self.drops_counted.load(Relaxed));
        self.drops_counted.store(drops, Relaxed);
        new
    }
}

/// Oldest first.
pub struct Feeds(pub Vec<Arc<Feed>>);

impl Carrier for Feeds {
    fn rings(&self) -> Rings {
        let mut rings = Rings::new();
        for feed in &self.0 {
            let ring = match &feed.supply {
                Supply::Local(channel) => channel.ring().any(),
                Supply::Nic(ring, _) => AnyRing::Nic(Arc::clone(ring)),
            };
            if !rings.contains(&ring) {
                rings.push(ring);
            }
        }
        rings
    }

    #[inline]
    fn gather(&self) {
        for feed in &self.0 {
            match &feed.supply {
                Supply::Local(channel) => channel.prefetch(),
                Supply::Nic(ring, _) => _ = ring.poll(),
            }
        }
    }

    #[inline]
    fn prefetch(&self) {
        self.0.iter().for_each(|feed| feed.prefetch());
    }

    #[inline]
    fn unread(&self) -> usize {
        self.0.iter().map(|feed| feed.unread()).sum()
    }

    #[inline]
    fn arrivals(&self) -> u64 {
        let arrivals = self.0.iter().map(|feed| match &feed.supply {
            Supply::Local(channel) => channel.arrivals(),
            Supply::Nic(_, inbox) => inbox.arrivals(),
        });
        arrivals.fold(0, u64::wrapping_add)
    }

    fn await_bytes(&self, lane: WaiterSlot) {
        for feed in &self.0 {
            match &feed.supply {
                Supply::Local(channel) => channel.await_bytes(lane),
                Supply::Nic(_, inbox) => inbox.await_datagram(lane),
            }
        }
    }

    fn wake_own(&self) {
        for feed in &self.0 {
            match &feed.supply {
                Supply::Local(channel) => channel.wake_own(),
                Supply::Nic(_, inbox) => inbox.wake(),
            }
        }
    }
}
