//! Attaching UDP sockets' subscriptions to a NIC ring and detaching them, with their rules and filters.

use std::sync::Arc;
use std::time::Duration;

use super::arbiter::LONGEST_LAG;
use super::port::FrameSink;
use super::ring::{Device, NicRing};
use super::sink::NicSink;
use super::slow_rules::SlowRules;
use super::{Obstacle, Subscription};
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::ring::SinkId;
use crate::ring::bpf::diverter::Diverter;
use crate::ring::bpf::layout::RING_BUFFER_BYTES;
use crate::ring::bpf::{self, ring_buffer::RingBuffer};
use crate::stats::Reason;
use crate::sys::clock::{self, Moment};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno, lock};

/// How long after a change of the rules a frame that came just before it can still turn up.
pub const IN_FLIGHT: Duration = Duration::from_micros(200);

/// Subscriptions that were attached together.
#[derive(Default)]
pub struct Steering(Vec<(FlowKey, SinkId)>);

impl NicRing {
    /// Only the service thread calls it, since making one waits.
    pub fn diverter(&self) -> Result<&Diverter, Reason> {
        if let Some(diverter) = self.diverter.get() {
            return Ok(diverter);
        }
        let make = |buffer| Diverter::new(self.interface, self.framing.mac, &buffer);
        let made = self.ring_buffer().and_then(make).map_err(|error| {
            log::info!("no socket filter: {error}");
            match error {
                Errno::PERM => Reason::NoPrivilege,
                Errno::MFILE | Errno::NFILE | Errno::NOMEM => Reason::OutOfResources,
                _ => Reason::SharedPort,
            }
        })?;
        Ok(self.diverter.get_or_init(|| made))
    }

    fn ring_buffer(&self) -> sys::Result<PrivateFd> {
        let own = self.with_nic(|nic| nic.ring_buffer().map(PrivateFd::try_clone));
        own.ok_or(Errno::NODEV)?.unwrap_or_else(|| {
            let map = bpf::create_ring_buffer(RING_BUFFER_BYTES)?;
            let buffer = RingBuffer::new(map.try_clone()?)?;
            (self.with_nic(|nic| nic.adopt_ring_buffer(buffer))).ok_or(Errno::NODEV)??;
            // They watch the device alone.
            self.wake_sleepers();
            Ok(map)
        })
    }

    /// Whether a group's datagrams can also come straight from the device.
    pub fn has_copies(&self) -> bool {
        self.slow_rules.is_some()
    }

    /// Keys that the device refuses stay with the kernel. Each of the others is recorded at once, in
    /// case of a panic.
    pub fn steer(
        self: &Arc<Self>,
        subscriptions: Vec<Subscription>,
        Steering(attached): &mut Steering,
    ) -> Result<(), Refusal> {
        let mut inner = lock(&self.inner);
        let ring = inner.as_mut().ok_or(Reason::DeviceFailed)?;
        let (mut refusal, mut steered) = (Reason::RuleRefused.into(), Vec::new());
        for subscription in subscriptions {
            let key = subscription.key;
            let outcome = match subscription.diversion.as_ref().map(|it| it.socket) {
                None => (ring.attach(key, NicSink::Datagrams(subscription)))
                    .inspect(|&sink| steered.push((key, sink))),
                Some(socket) => self.divert(ring, socket, subscription),
            };
            match outcome {
                Ok(sink) => attached.push((key, sink)),
                Err(latest) => refusal = latest,
            }
        }
        drop(inner);
        if let Some(rules) = &self.slow_rules {
            for (key, sink) in steered {
                if let Err(latest) = rules.install(&**self, (key, sink.tag()), || true) {
                    self.detach(&key, sink);
                    attached.retain(|&(_, other)| other != sink);
                    refusal = latest;
                }
                // This is the service thread, which other flows' timers depend on.
                self.serve_due();
            }
        }
        (!attached.is_empty()).then_some(()).ok_or(refusal)
    }

    fn divert(
        self: &Arc<Self>,
        ring: &mut Device,
        socket: u64,
        subscription: Subscription,
    ) -> Result<SinkId, Refusal> {
        let wants_copies = subscription.arbiter().is_some();
        let (key, sink) = (subscription.key, NicSink::Datagrams(subscription));
        let (owner, diverter) = (sink.socket_number(), self.diverter.get());
        let sink = (ring.table).attach(key, sink, owner, |_| Ok::<_, Refusal>(()))?;
        if diverter.is_none_or(|diverter| diverter.install(socket, &key).is_err()) {
            ring.table.detach(sink);
            return Err(Reason::RuleRefused.into());
        }
        if let Some(rules) = self.slow_rules.as_ref().filter(|_| wants_copies) {
            let ring = Arc::downgrade(self);
            let ask = move |rules: &SlowRules| {
                ring.upgrade()
                    .inspect(|ring| ring.ask_for_copies(rules, key, sink));
            };
            rules.install_later(self, Arc::new(ask));
        }
        Ok(sink)
    }

    /// Until this has run, or if the device refuses, the sink has the originals alone.
    fn ask_for_copies(&self, rules: &SlowRules, key: FlowKey, sink: SinkId) {
        let is_wanted =
            || (lock(&self.inner).as_ref()).is_some_and(|it| it.table.get(sink).is_some());
        if let Err(refusal) = rules.install(self, (key, sink.tag()), is_wanted) {
            return log::info!("no copies of {}: {}", key.local(), refusal.reason.text());
        }
        let mut inner = lock(&self.inner);
        self.drain(&mut inner);
        let arbiter = inner.as_ref().and_then(|it| it.table.get(sink)?.arbiter());
        arbiter.inspect(|arbiter| arbiter.borrow_mut().start(self.overflows()));
    }

    /// When this returns, each frame is in an inbox or has gone to the kernel.
    pub fn release(&self, Steering(sinks): &Steering) {
        self.remove(sinks, IN_FLIGHT);
    }

    /// Removes the rules that were left to the service thread.
    pub(super) fn remove_overdue_rules(&self) {
        if let Some(rules) = self.slow_rules.as_ref().filter(|it| it.has_overdue()) {
            rules.remove_overdue(self, usize::MAX);
        }
    }

    /// Removes every rule, whoever it was for. The service thread then closes the device.
    pub(super) fn shut_down(&self, obstacle: Obstacle) {
        self.fail(obstacle);
        let sinks = lock(&self.inner)
            .as_ref()
            .map(|ring| Vec::from_iter(ring.table.sinks().map(|(key, id, _)| (key, id))));
        self.remove(&sinks.unwrap_or_default(), IN_FLIGHT);
        self.remove_overdue_rules();
    }

    fn remove(&self, sinks: &[(FlowKey, SinkId)], grace: Duration) {
        if sinks.iter().any(|(key, _)| key.is_multicast()) {
            self.await_originals(sinks);
        }
        let (mut inner, mut steered) = (lock(&self.inner), Vec::new());
        if let Some(ring) = &mut *inner {
            for &(key, sink) in sinks {
                let socket = ring.table.get(sink).and_then(FrameSink::diverted_from);
                match socket.zip(self.diverter.get()) {
                    Some((socket, diverter)) => diverter.remove(socket, &key),
                    None if self.slow_rules.is_none() => ring.port.lift_rule(&key),
                    None => steered.extend((!key.is_multicast()).then_some(key)),
                }
            }
        }
        if let Some(rules) = &self.slow_rules {
            drop(inner);
            steered.into_iter().for_each(|key| rules.remove(self, key));
            sys::spin_until(grace, || false);
            inner = lock(&self.inner);
        } else {
            let lifted = Moment::now();
            while lifted.elapsed() < grace {
                self.dispatch(&mut inner);
            }
        }
        self.drain_and_detach(&mut inner, sinks.iter().map(|&(_, sink)| sink));
        // Copies harm nobody, so nobody waits for their rules to go.
        if let Some((ring, rules)) = inner.as_ref().zip(self.slow_rules.as_ref()) {
            let is_unwanted = |key: &FlowKey| key.is_multicast() && !ring.table.has(key);
            let keys = sinks.iter().map(|&(key, _)| key);
            keys.filter(is_unwanted).for_each(|key| rules.abandon(key));
        }
    }

    /// Without the filter, the original of a copy that has been delivered would come again.
    fn await_originals(&self, sinks: &[(FlowKey, SinkId)]) {
        sys::spin_until(Duration::from_micros(LONGEST_LAG), || {
            let (mut inner, mut is_owed) = (lock(&self.inner), false);
            let now = clock::monotonic();
            self.drain(&mut inner);
            for &(_, sink) in sinks {
                if let Some(arbiter) = inner.as_ref().and_then(|it| it.table.get(sink)?.arbiter()) {
                    arbiter.borrow_mut().stop();
                    is_owed |= arbiter.borrow().is_owed(now);
                }
            }
            drop(inner);
            // The kernel may need this core for them.
            is_owed.then(rustix::thread::sched_yield).is_none()
        });
    }
}
