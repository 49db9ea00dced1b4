//! One socket's queue of datagrams from one NIC ring, and the sinks that fill it.
//!
//! Datagrams are copied into it, so a socket that is not read keeps no buffer from the device.

use std::net::IpAddr;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::port::DatagramArrival;
use super::ring::Sleepers;
use crate::proto::FlowKey;
use crate::ring::FlowOwner;
use crate::shm::WaiterSlot;
use crate::shm::datagram::{self, Queue, Queued, SLACK};
use crate::shm::queue::{Cursors, Reader, Writer};
use crate::sys::mapping::Mapping;
use crate::sys::{Result, clock};

/// The ring's lock serialises filling it, and the socket's lock emptying it.
pub struct Inbox {
    cursors: Cursors,
    writer: Writer,
    reader: Reader,
    memory: Mapping,
    pub(super) owner: Arc<dyn FlowOwner>,
    sleepers: Arc<Sleepers>,
}

impl Inbox {
    pub(super) fn new(
        limit: usize,
        wants_time: bool,
        owner: Arc<dyn FlowOwner>,
        sleepers: Arc<Sleepers>,
    ) -> Result<Self> {
        let capacity = datagram::capacity_for(limit);
        let cursors = Cursors::default();
        cursors.set_terms(limit, wants_time);
        Ok(Self {
            cursors,
            writer: Writer::new(capacity),
            reader: Reader::new(capacity),
            memory: Mapping::private(capacity + SLACK)?,
            owner,
            sleepers,
        })
    }

    #[inline]
    fn queue(&self) -> Queue<'_> {
        // SAFETY: the memory was made for this writer and reader.
        unsafe { Queue::new(&self.cursors, self.memory.start().as_ptr()) }
    }

    #[inline]
    pub fn front(&self) -> Option<Queued> {
        self.queue().front(&self.reader).ok()?
    }

    #[inline]
    pub fn pop(&self, front: &Queued) {
        self.queue().pop_unopposed(&self.reader, front);
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.reader.unread(&self.cursors)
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

    pub fn await_datagram(&self, slot: WaiterSlot) {
        self.cursors.await_bytes(slot);
    }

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
    fn admits(&self, source: impl FnOnce() -> IpAddr) -> bool {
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
}

impl Subscription {
    #[inline(always)]
    pub(super) fn deliver(&self, arrival: &DatagramArrival) {
        let (inbox, mut envelope) = (&*self.inbox, arrival.envelope);
        if !self.sources.admits(|| envelope.source.ip()) {
            return;
        }
        if inbox.cursors.wants_time() {
            envelope.time = clock::since_epoch();
        }
        // SAFETY: the queue lends as many bytes as the envelope says that the payload has.
        let fill = |target: *mut [u8]| unsafe {
            ptr::copy_nonoverlapping(arrival.payload, target.cast(), target.len())
        };
        // A full inbox is counted as the socket's drop, not as the ring's.
        let _ = inbox.queue().push(&inbox.writer, envelope, fill);
    }
}
