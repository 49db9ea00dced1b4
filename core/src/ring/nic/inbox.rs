//! One socket's queue of datagrams from one NIC ring, and the sinks that fill it.
//!
//! Datagrams are copied into it, so a socket that is not read keeps no buffer from the device.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Mutex};

use super::arbiter::{Arbiter, Conditions, Sighting};
use super::arrival::{ArrivalClock, Stamp};
use crate::proto::{Endpoint, FlowKey};
use crate::ring::FlowOwner;
use crate::shm::Doorbell;
use crate::shm::datagram::Envelope;
use crate::shm::private_queue::PrivateQueue;
use crate::stats::RingCounter;
use crate::sys::span::{Span, SpanMut};
use crate::sys::{fault_guard, lock};

/// The doorbells of the threads that sleep on a ring.
#[derive(Default)]
pub(super) struct Sleepers(pub Mutex<Vec<usize>>);

impl Sleepers {
    pub fn wake(&self) {
        lock(&self.0).drain(..).for_each(Doorbell::ring_own);
    }
}

/// A receive that is polling the ring.
pub type Taker<'a> = Option<&'a DirectReceive<'a>>;

/// Copies a datagram that would be first in its inbox straight from the frame to the program.
pub struct DirectReceive<'a> {
    inbox: &'a Inbox,
    buffer: SpanMut<'a>,
    taken: Cell<Option<Taken>>,
}

/// A datagram that is in the program's buffer, as far as it fits.
#[derive(Clone, Copy)]
pub struct Taken {
    pub len: usize,
    pub source: Endpoint,
}

impl Taken {
    /// Gives `None` if the buffer is bad.
    #[inline(always)]
    pub fn copy(envelope: &Envelope, payload: Span<'_>, buffer: &SpanMut<'_>) -> Option<Self> {
        let (len, source) = (payload.len(), envelope.source);
        (buffer.again().fill_from(payload)).map(|_| Self { len, source })
    }
}

impl<'a> DirectReceive<'a> {
    const LONGEST: usize = 2048;

    /// Gives `None` for a bad buffer. It touches the pages now, since a fault with the ring locked
    /// would hold up every flow, and perhaps the pager's.
    #[inline(always)]
    pub fn new(inbox: &'a Inbox, buffer: SpanMut<'a>) -> Option<Self> {
        let bytes = buffer.as_span().as_ptr();
        fault_guard::can_read(bytes.cast::<u8>(), bytes.len().min(Self::LONGEST)).then(|| Self {
            inbox,
            buffer,
            taken: Cell::new(None),
        })
    }

    #[inline(always)]
    pub fn taken(&self) -> Option<Taken> {
        self.taken.get()
    }

    /// Says whether it has taken it.
    #[inline(always)]
    fn offer(&self, inbox: &Inbox, envelope: &Envelope, payload: &[u8]) -> bool {
        let is_wanted = std::ptr::eq(inbox, self.inbox)
            && self.taken().is_none()
            && payload.len() <= Self::LONGEST
            && inbox.is_empty();
        if is_wanted {
            (self.taken).set(Taken::copy(envelope, payload.into(), &self.buffer));
        }
        is_wanted && self.taken().is_some()
    }
}

/// The ring's lock serialises filling it, and the socket's lock emptying it.
pub struct Inbox {
    pub(super) queue: PrivateQueue,
    pub(super) owner: Arc<dyn FlowOwner>,
    pub(super) sleepers: Arc<Sleepers>,
    pub(super) clock: Mutex<ArrivalClock>,
    /// The datagrams that a [`Taker`] has had.
    pub(super) bypassed: AtomicU64,
}

impl Deref for Inbox {
    type Target = PrivateQueue;

    #[inline]
    fn deref(&self) -> &PrivateQueue {
        &self.queue
    }
}

impl Inbox {
    /// Rises with each datagram, by at least what it adds to the unread bytes.
    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.queue.arrivals() + self.bypassed.load(Relaxed)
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

/// An inbox's wish for one flow.
pub struct Subscription {
    pub key: FlowKey,
    pub inbox: Arc<Inbox>,
    /// Set by each datagram.
    pub heard: Option<Arc<AtomicBool>>,
    /// With one, it has no steering rule.
    pub diversion: Option<Diversion>,
}

/// A socket whose filter sends its datagrams to the ring.
pub struct Diversion {
    /// Its cookie.
    pub socket: u64,
    /// Of those datagrams, each of which the kernel has taken for a drop.
    pub count: Arc<AtomicU32>,
    /// For a group of which the device is to give copies.
    pub arbiter: Option<RefCell<Arbiter>>,
}

impl Subscription {
    pub(super) fn arbiter(&self) -> Option<&RefCell<Arbiter>> {
        self.diversion.as_ref()?.arbiter.as_ref()
    }

    /// The envelope's times are those of the frame's [`Stamp`].
    #[inline(always)]
    pub(super) fn deliver(&self, envelope: &Envelope, payload: &[u8], taker: Taker<'_>) {
        self.heard
            .as_ref()
            .inspect(|heard| heard.store(true, Relaxed));
        let inbox = &*self.inbox;
        match taker {
            Some(receive) if receive.offer(inbox, envelope, payload) => {
                (inbox.bypassed).store(inbox.bypassed.load(Relaxed) + 1, Relaxed);
            }
            _ => self.enqueue(*envelope, payload),
        }
    }

    #[inline(always)]
    fn enqueue(&self, mut envelope: Envelope, payload: &[u8]) {
        if self.inbox.cursors.wants_time() {
            let (kernel, hardware) = (envelope.time, envelope.hardware_time);
            envelope.time = lock(&self.inbox.clock).time_of(Stamp { kernel, hardware });
        } else {
            envelope.time = 0;
        }
        self.inbox.push(envelope, payload);
    }

    /// A datagram from the socket's filter. It has a sighting if it may have a copy.
    pub(super) fn deliver_diverted(
        &self,
        mut envelope: Envelope,
        payload: &[u8],
        sighting: Option<(Sighting, &Conditions)>,
        taker: Taker<'_>,
    ) -> Result<(), RingCounter> {
        (self.diversion.as_ref()).inspect(|it| _ = it.count.fetch_add(1, Relaxed));
        if let Some((arbiter, (mut original, conditions))) = self.arbiter().zip(sighting) {
            if !(arbiter.borrow_mut()).admits_original(
                envelope.source.address(),
                &mut original,
                conditions,
            ) {
                return Err(RingCounter::OriginalsOvertaken);
            }
            envelope.hardware_time = original.hardware_time;
        }
        self.deliver(&envelope, payload, taker);
        Ok(())
    }

    pub(super) fn deliver_copy(
        &self,
        envelope: Envelope,
        payload: &[u8],
        copy: Sighting,
        conditions: &Conditions,
        taker: Taker<'_>,
    ) {
        let sender = envelope.source.address();
        if (self.arbiter()).is_some_and(|it| it.borrow_mut().admits_copy(sender, copy, conditions))
        {
            self.deliver(&envelope, payload, taker);
        }
    }
}
