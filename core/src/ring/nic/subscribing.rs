//! Attaching UDP sockets' subscriptions to a NIC ring and detaching them, with their rules and filters.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use super::arbiter::LONGEST_LAG;
use super::port::FrameSink;
use super::ring::{Device, Inner, NicRing};
use super::sink::NicSink;
use super::slow_rules::{RETRY_GAP, SlowRules};
use super::{Arbiter, Obstacle, Subscription};
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::ring::SinkId;
use crate::ring::bpf::diverter::{Diverter, LateOriginals};
use crate::ring::bpf::layout::RING_BUFFER_BYTES;
use crate::ring::bpf::{self, ring_buffer::RingBuffer};
use crate::service;
use crate::stats::Reason;
use crate::sys::clock::{self, Moment};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno, lock};

/// How long after a change of the rules a frame that came just before it can still turn up.
pub const IN_FLIGHT: Duration = Duration::from_micros(200);

/// Subscriptions that were attached together.
#[derive(Default)]
pub struct Steering(Vec<(FlowKey, SinkId)>);

impl Steering {
    /// Keys that the device refuses stay with the kernel. Each of the others is recorded at once, in
    /// case of a panic.
    pub fn attach(
        &mut self,
        ring: &Arc<NicRing>,
        subscriptions: Vec<Subscription>,
    ) -> Result<(), Refusal> {
        let mut inner = lock(&ring.inner);
        let device = inner.as_mut().ok_or(Reason::DeviceFailed)?;
        let (mut refusal, mut steered) = (Reason::RuleRefused.into(), Vec::new());
        let before = self.0.len();
        for subscription in subscriptions {
            let key = subscription.key;
            let outcome = match subscription.diversion.as_ref().map(|it| it.socket) {
                None => (device.attach(key, NicSink::Datagrams(subscription)))
                    .inspect(|&sink| steered.push((key, sink))),
                Some(socket) => divert(ring, device, socket, subscription),
            };
            match outcome {
                Ok(sink) => self.0.push((key, sink)),
                Err(latest) => refusal = latest,
            }
        }
        drop(inner);
        if let Some(rules) = &ring.slow_rules {
            for (key, sink) in steered {
                if let Err(latest) = rules.install(&**ring, (key, sink.tag()), || true) {
                    ring.detach(&key, sink);
                    self.0.retain(|&(_, other)| other != sink);
                    refusal = latest;
                }
                // This is the service thread, which other flows' timers depend on.
                ring.serve_due();
            }
        }
        (self.0.len() > before).then_some(()).ok_or(refusal)
    }

    fn sink_of(&self, key: &FlowKey) -> Option<SinkId> {
        (self.0.iter()).find_map(|(known, sink)| (known == key).then_some(*sink))
    }

    pub fn stop_copies(&self, ring: &NicRing, key: &FlowKey) {
        let inner = lock(&ring.inner);
        (self.sink_of(key).and_then(|sink| arbiter_of(&inner, sink)))
            .inspect(|it| it.borrow_mut().stop());
    }

    /// Says whether it has the key at all.
    pub fn resume_copies(&self, ring: &Arc<NicRing>, key: &FlowKey) -> bool {
        let resume = |&sink: &SinkId| {
            let was_stopped =
                arbiter_of(&lock(&ring.inner), sink).is_some_and(|it| it.borrow_mut().resume());
            was_stopped.then(|| ask_for_copies(ring, *key, sink));
        };
        self.sink_of(key).inspect(resume).is_some()
    }

    /// Every sink of the ring, whoever it is for.
    pub(super) fn of_all(ring: &NicRing) -> Self {
        let inner = lock(&ring.inner);
        let sinks = inner.iter().flat_map(|device| device.table.sinks());
        Self(sinks.map(|(key, id, _)| (key, id)).collect())
    }

    /// When this returns, each frame is in an inbox or has gone to the kernel. It tells of originals
    /// that have not come in time.
    pub fn release(&self, ring: &NicRing) -> Option<LateOriginals> {
        let keys = || self.0.iter().map(|&(key, _)| key);
        if keys().any(|key| key.is_multicast()) {
            self.await_originals(ring);
        }
        let (mut inner, mut steered) = (lock(&ring.inner), Vec::new());
        if let Some(device) = &mut *inner {
            for &(key, sink) in &self.0 {
                let socket = device.table.get(sink).and_then(FrameSink::diverted_from);
                match socket.zip(ring.diverter.get()) {
                    Some((socket, diverter)) => diverter.remove(socket, &key),
                    None if ring.slow_rules.is_none() => device.port.lift_rule(&key),
                    None => steered.extend((!key.is_multicast()).then_some(key)),
                }
            }
        }
        if let Some(rules) = &ring.slow_rules {
            drop(inner);
            steered.into_iter().for_each(|key| rules.remove(ring, key));
            sys::spin_until(IN_FLIGHT, || false);
            inner = lock(&ring.inner);
        } else {
            let lifted = Moment::now();
            while lifted.elapsed() < IN_FLIGHT {
                ring.dispatch(&mut inner, None);
            }
        }
        ring.drain(&mut inner);
        let (now, sinks) = (clock::monotonic(), self.0.iter());
        let has_debts = (sinks.filter_map(|&(_, sink)| arbiter_of(&inner, sink)))
            .any(|arbiter| arbiter.borrow().has_debts(now));
        ring.drain_and_detach(&mut inner, self.0.iter().map(|&(_, sink)| sink));
        // Copies harm nobody, so nobody waits for their rules to go.
        if let Some((device, rules)) = inner.as_ref().zip(ring.slow_rules.as_ref()) {
            let is_unwanted = |key: &FlowKey| key.is_multicast() && !device.table.has(key);
            keys()
                .filter(is_unwanted)
                .for_each(|key| rules.abandon(key));
        }
        ring.diverter.get().filter(|_| has_debts)?.late_originals()
    }

    /// So that the socket seldom has to keep a filter, with which no other process can borrow it.
    fn await_originals(&self, ring: &NicRing) {
        sys::spin_until(Duration::from_micros(LONGEST_LAG), || {
            let (mut inner, mut is_owed) = (lock(&ring.inner), false);
            let now = clock::monotonic();
            ring.drain(&mut inner);
            for arbiter in self
                .0
                .iter()
                .filter_map(|&(_, sink)| arbiter_of(&inner, sink))
            {
                arbiter.borrow_mut().stop();
                is_owed |= arbiter.borrow().is_owed(now);
            }
            drop(inner);
            if is_owed {
                // This may be the thread that TCP's timers depend on, on the core that the kernel needs.
                ring.serve_due();
                rustix::thread::sched_yield();
            }
            !is_owed
        });
    }
}

fn arbiter_of(inner: &Inner, sink: SinkId) -> Option<&RefCell<Arbiter>> {
    inner.as_ref()?.table.get(sink)?.arbiter()
}

fn divert(
    ring: &Arc<NicRing>,
    device: &mut Device,
    socket: u64,
    subscription: Subscription,
) -> Result<SinkId, Refusal> {
    let (key, wants_copies) = (subscription.key, subscription.arbiter().is_some());
    let sink = NicSink::Datagrams(subscription);
    let (owner, diverter) = (sink.socket_number(), ring.diverter.get());
    let sink = (device.table).attach(key, sink, owner, |_| Ok::<_, Refusal>(()))?;
    if diverter.is_none_or(|diverter| diverter.install(socket, &key).is_err()) {
        device.table.detach(sink);
        return Err(Reason::RuleRefused.into());
    }
    if wants_copies {
        ask_for_copies(ring, key, sink);
    }
    Ok(sink)
}

/// Until the service thread has done so, or if the device refuses, the sink has the originals alone.
fn ask_for_copies(ring: &Arc<NicRing>, key: FlowKey, sink: SinkId) {
    let weak = Arc::downgrade(ring);
    let install = move |rules: &SlowRules| {
        (weak.upgrade()).inspect(|ring| install_copying_rule(ring, rules, key, sink));
    };
    (ring.slow_rules.as_ref()).inspect(|rules| rules.install_later(ring, Arc::new(install)));
}

fn install_copying_rule(ring: &Arc<NicRing>, rules: &SlowRules, key: FlowKey, sink: SinkId) {
    let is_wanted = || arbiter_of(&lock(&ring.inner), sink).is_some();
    match rules.install(&**ring, (key, sink.tag()), is_wanted) {
        Ok(()) => {
            let mut inner = lock(&ring.inner);
            ring.drain(&mut inner);
            arbiter_of(&inner, sink).inspect(|it| it.borrow_mut().start(ring.overflows()));
        }
        // A fork is under way.
        Err(refusal) if refusal == Obstacle::Starting.refusal() && is_wanted() => {
            let ring = Arc::clone(ring);
            let ask_again = move || {
                ask_for_copies(&ring, key, sink);
                None
            };
            service::schedule(ask_again, RETRY_GAP);
        }
        Err(refusal) => log::info!("no copies of {}: {}", key.local(), refusal.reason.text()),
    }
}

/// As [`Nic::evict`](super::device::Nic::evict).
pub fn evict(ring: &NicRing, keys: &[FlowKey]) {
    ring.with_nic(|nic| nic.evict(keys));
}

/// Only the service thread calls it, since making one waits.
pub fn diverter_of(ring: &NicRing) -> Result<&Diverter, Reason> {
    if let Some(diverter) = ring.diverter.get() {
        return Ok(diverter);
    }
    let make = |buffer| Diverter::new(ring.interface, ring.framing.mac, &buffer);
    let made = ring_buffer_of(ring).and_then(make).map_err(|error| {
        log::info!("no socket filter: {error}");
        match error {
            Errno::PERM => Reason::NoPrivilege,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM => Reason::OutOfResources,
            _ => Reason::SharedPort,
        }
    })?;
    if ring.has_copies() {
        let debts = (made.debts()).inspect_err(|error| log::info!("no copies of groups: {error}"));
        if let Some(device) = &mut *lock(&ring.inner) {
            device.port.conditions.debts = debts.ok();
        }
    }
    Ok(ring.diverter.get_or_init(|| made))
}

fn ring_buffer_of(ring: &NicRing) -> sys::Result<PrivateFd> {
    let own = ring.with_nic(|nic| nic.ring_buffer().map(PrivateFd::try_clone));
    own.ok_or(Errno::NODEV)?.unwrap_or_else(|| {
        let map = bpf::create_ring_buffer(RING_BUFFER_BYTES)?;
        let buffer = RingBuffer::new(map.try_clone()?)?;
        (ring.with_nic(|nic| nic.adopt_ring_buffer(buffer))).ok_or(Errno::NODEV)??;
        // They watch the device alone.
        ring.wake_sleepers();
        Ok(map)
    })
}
