//! One socket's queue of datagrams from one NIC ring, and the sinks that fill it.
//!
//! Datagrams are copied into it, so a socket that is not read keeps no buffer from the device.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, Mutex};

use crate::proto::FlowKey;
use crate::ring::FlowOwner;
use crate::shm::Doorbell;
use crate::shm::datagram::Envelope;
use crate::shm::private_queue::PrivateQueue;
use crate::sys::{clock, lock};

/// The doorbells of the threads that sleep on a ring.
#[derive(Default)]
pub(super) struct Sleepers(pub Mutex<Vec<usize>>);

impl Sleepers {
    pub fn wake(&self) {
        lock(&self.0).drain(..).for_each(Doorbell::ring_own);
    }
}

/// The ring's lock serialises filling it, and the socket's lock emptying it.
pub struct Inbox {
    pub(super) queue: PrivateQueue,
    pub(super) owner: Arc<dyn FlowOwner>,
    pub(super) sleepers: Arc<Sleepers>,
}

impl Deref for Inbox {
    type Target = PrivateQueue;

    #[inline]
    fn deref(&self) -> &PrivateQueue {
        &self.queue
    }
}

impl Inbox {
    /// Wakes whoever has asked to hear of the next change.
    #[inline]
    pub fn wake(&self) {
        fence(SeqCst);
        if self.cursors.take_awaiting_bytes() != 0 {
            self.owner.on_activity();
            self.sleepers.wake();
        }
    }
}

/// Which sources of a group a socket wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceFilter {
    Only(Vec<IpAddr>),
    AllBut(Vec<IpAddr>),
}

impl SourceFilter {
    pub const ALL: Self = Self::AllBut(Vec::new());

    #[inline]
    pub fn admits(&self, source: impl FnOnce() -> IpAddr) -> bool {
        match self {
            Self::Only(sources) => sources.contains(&source()),
            Self::AllBut(sources) => sources.is_empty() || !sources.contains(&source()),
        }
    }
}

/// An inbox's wish for one flow.
pub struct Subscription {
    pub key: FlowKey,
    pub sources: SourceFilter,
    pub inbox: Arc<Inbox>,
    /// Set by each datagram.
    pub heard: Option<Arc<AtomicBool>>,
    /// With one, it has no steering rule.
    pub diversion: Option<Diversion>,
}

/// A socket whose filter sends its datagrams to the ring.
#[derive(Clone)]
pub struct Diversion {
    /// Its cookie.
    pub socket: u64,
    /// Of those datagrams, each of which the kernel has taken for a drop.
    pub count: Arc<AtomicU32>,
}

impl Subscription {
    #[inline(always)]
    pub(super) fn deliver(&self, mut envelope: Envelope, payload: &[u8]) {
        if !self.sources.admits(|| envelope.source.ip()) {
            return;
        }
        self.heard
            .as_ref()
            .inspect(|heard| heard.store(true, Relaxed));
        if let Some(Diversion { count, .. }) = &self.diversion {
            count.fetch_add(1, Relaxed);
        }
        if self.inbox.cursors.wants_time() {
            envelope.time = clock::since_epoch();
        }
        self.inbox.push(envelope, payload);
    }
}
