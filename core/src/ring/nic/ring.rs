//! The ring on one interface. Whichever thread wants a datagram polls it for all.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use super::port::Port;
use super::{Inbox, Nic, Subscription};
use crate::proto::{FlowKey, Framing, HeaderTemplate};
use crate::ring::{BATCH, Doorbell, FlowOwner, Ring, SinkId};
use crate::stats::{Path, Reason, RingCounter, RingStats};
use crate::sys::raw_ip::Injector;
use crate::sys::{self, lock, network};

/// How long after a rule's removal a frame that had matched it can still turn up.
const IN_FLIGHT: Duration = Duration::from_micros(200);
/// More batches than any device has buffers for.
const MOST_BATCHES: usize = 1024;

/// `None` once the device is closed.
type Inner = Option<Ring<Port, Subscription>>;

/// The doorbells of the threads that sleep on a ring.
#[derive(Default)]
pub(super) struct Sleepers(Mutex<Vec<usize>>);

impl Sleepers {
    pub fn wake(&self) {
        lock(&self.0).drain(..).for_each(Doorbell::ring_own);
    }
}

pub struct NicRing {
    pub interface: u32,
    /// As [`network::namespace`] gives it.
    pub namespace: Option<u64>,
    pub path: Path,
    pub framing: Framing,
    inner: Mutex<Inner>,
    sleepers: Arc<Sleepers>,
    is_armed: AtomicBool,
    has_sent: AtomicBool,
    failure: OnceLock<Reason>,
    stats: RingStats,
}

/// Subscriptions that were attached together.
pub struct Steering(Vec<(FlowKey, SinkId)>);

impl NicRing {
    pub fn new(
        interface: u32,
        path: Path,
        framing: Framing,
        nic: Box<dyn Nic>,
        stats: RingStats,
    ) -> Self {
        Self {
            interface,
            path,
            framing,
            inner: Mutex::new(Some(Ring::new(
                Port::new(nic, framing, Injector::open(interface)),
                stats.clone(),
            ))),
            sleepers: Arc::default(),
            is_armed: AtomicBool::new(false),
            has_sent: AtomicBool::new(false),
            namespace: network::namespace(),
            failure: OnceLock::new(),
            stats,
        }
    }

    /// An inbox that holds `limit` bytes, counted as for SO_RCVBUF.
    pub fn new_inbox(
        &self,
        limit: usize,
        wants_time: bool,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Inbox> {
        Inbox::new(limit, wants_time, owner, Arc::clone(&self.sleepers))
    }

    /// Why flows have to leave the ring.
    #[inline]
    pub fn failure(&self) -> Option<Reason> {
        self.failure.get().copied()
    }

    pub(super) fn fail(&self, reason: Reason) {
        let _ = self.failure.set(reason);
    }

    /// Attaches them with no poll in between, so that each sink of a key gets every frame. Keys
    /// that the device refuses stay with the kernel.
    pub fn steer(&self, subscriptions: Vec<Subscription>) -> Result<Steering, Reason> {
        let mut inner = lock(&self.inner);
        let ring = inner.as_mut().ok_or(Reason::DeviceFailed)?;
        let (mut attached, mut refused) = (Vec::new(), Vec::new());
        for subscription in subscriptions {
            let key = subscription.key;
            if !refused.contains(&key) {
                match ring.attach(key, subscription) {
                    Ok(sink) => attached.push((key, sink)),
                    Err(_) => refused.push(key),
                }
            }
        }
        if attached.is_empty() {
            Err(ring.device().refusal)
        } else {
            Ok(Steering(attached))
        }
    }

    /// When this returns, each frame is in an inbox or has gone to the kernel.
    pub fn release(&self, Steering(sinks): Steering) {
        let Some(ring) = &mut *lock(&self.inner) else {
            return;
        };
        sinks
            .iter()
            .for_each(|(key, _)| ring.device_mut().lift_rule(key));
        let lifted = Instant::now();
        while lifted.elapsed() < IN_FLIGHT {
            ring.poll();
        }
        drain(ring);
        sinks
            .into_iter()
            .for_each(|(_, sink)| _ = ring.detach(sink));
    }

    /// Dispatches one batch, unless another thread is at it. Returns whether there was any.
    #[inline]
    pub fn poll(&self) -> bool {
        (self.inner.try_lock())
            .is_ok_and(|mut inner| inner.as_mut().is_some_and(|ring| ring.poll() > 0))
    }

    /// Dispatches everything that has arrived.
    pub fn poll_all(&self) {
        lock(&self.inner).iter_mut().for_each(drain);
    }

    pub(in crate::ring) fn add_sleeper(&self, doorbell: &Doorbell) -> Option<RawFd> {
        lock(&self.sleepers.0).push(doorbell.number());
        let mut inner = lock(&self.inner);
        let ring = inner.as_mut()?;
        self.arm(ring);
        Some(ring.device().nic.arrivals())
    }

    fn arm(&self, ring: &mut Ring<Port, Subscription>) {
        self.is_armed.store(true, Release);
        ring.device_mut().nic.arm();
        drain(ring);
    }

    pub(in crate::ring) fn remove_sleeper(&self, doorbell: &Doorbell) {
        lock(&self.sleepers.0).retain(|&sleeper| sleeper != doorbell.number());
        if let Some(ring) = lock(&self.inner)
            .as_mut()
            .filter(|_| self.is_armed.swap(false, Acquire))
        {
            ring.device_mut().nic.acknowledge();
            // The event that we have used up may have been the one that others sleep for.
            if !lock(&self.sleepers.0).is_empty() {
                self.arm(ring);
            }
        }
    }

    /// Gives `None` once the device is closed.
    #[inline]
    pub fn transmitter(&self) -> Option<Transmitter<'_>> {
        let inner = lock(&self.inner);
        self.has_sent.store(true, Release);
        inner.is_some().then_some(Transmitter {
            inner,
            stats: &self.stats,
            queued: 0,
        })
    }

    /// Gives the kernel an IP packet as if it had arrived, and says whether it took it.
    pub fn inject(&self, packet: &[u8]) -> bool {
        lock(&self.inner)
            .as_ref()
            .is_some_and(|ring| ring.device().injector.inject(packet).is_ok())
    }

    pub(super) fn with_nic<T>(&self, call: impl FnOnce(&mut dyn Nic) -> T) -> Option<T> {
        lock(&self.inner)
            .as_mut()
            .map(|ring| call(&mut *ring.device_mut().nic))
    }

    pub fn largest_frame(&self) -> usize {
        self.with_nic(|nic| nic.largest_frame()).unwrap_or(0)
    }

    pub(super) fn take_has_sent(&self) -> bool {
        self.has_sent.swap(false, Acquire)
    }

    pub(super) fn has_sinks(&self) -> bool {
        lock(&self.inner)
            .as_ref()
            .is_some_and(|ring| !ring.is_empty())
    }

    pub(super) fn close(&self) {
        let closed = lock(&self.inner).take();
        drop(closed);
        self.sleepers.wake();
    }
}

fn drain(ring: &mut Ring<Port, Subscription>) {
    for _ in 0..MOST_BATCHES {
        if ring.poll() == 0 {
            break;
        }
    }
}

/// Queues datagrams, and rings one doorbell for them when it is dropped.
pub struct Transmitter<'a> {
    inner: MutexGuard<'a, Inner>,
    stats: &'a RingStats,
    queued: usize,
}

impl Transmitter<'_> {
    /// How long a full send queue is waited for. The kernel would let the datagram overtake it.
    const PATIENCE: Duration = Duration::from_millis(1);

    /// Queues `len` bytes, which `fill` puts in place. Returns false if there is no room.
    #[inline]
    pub fn queue(
        &mut self,
        template: &mut HeaderTemplate,
        len: usize,
        mut fill: impl FnMut(&mut [u8]),
    ) -> bool {
        let Some(ring) = self.inner.as_mut() else {
            return false;
        };
        let nic = &mut ring.device_mut().nic;
        let (headers, offloaded) = (template.len(), nic.offloads_checksums());
        let mut write = |frame: &mut [u8]| {
            fill(&mut frame[headers..]);
            template.finish(frame, offloaded);
        };
        let mut full_since = None;
        while !nic.queue(headers + len, &mut write) {
            nic.flush();
            if full_since.get_or_insert_with(Instant::now).elapsed() > Self::PATIENCE {
                return false;
            }
        }
        self.queued += 1;
        if self.queued.is_multiple_of(2 * BATCH) {
            nic.flush();
        }
        true
    }
}

impl Drop for Transmitter<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ring) = self.inner.as_mut().filter(|_| self.queued > 0) {
            ring.device_mut().nic.flush();
            self.stats
                .add_alone(RingCounter::FramesSent, self.queued as u64);
            self.stats.add_alone(RingCounter::DoorbellsRung, 1);
        }
    }
}
