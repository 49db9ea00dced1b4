//! The ring on one interface. Whichever thread wants a frame polls it for all.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::inbox::{Sleepers, Taker};
use super::listeners::GroupMembers;
use super::port::Port;
use super::sink::NicSink;
use super::slow_rules::{RuleOwner, SlowRules};
use super::timer_queue::TimerQueue;
use super::transmitter::{self, Transmitter};
use super::{Connection, Inbox, Obstacle};
use crate::handover::Refusal;
use crate::proto::tcp::Micros;
use crate::proto::{FlowKey, Framing, HeaderTemplate, group_mac};
use crate::ring::bpf::diverter::Diverter;
use crate::ring::nic::device::{NextHops, Nic};
use crate::ring::{FlowOwner, SinkId, SteeringTable};
use crate::shm::Doorbell;
use crate::shm::private_queue::PrivateQueue;
use crate::stats::{Path, Reason, RingCounter, RingStats};
use crate::sys::flags::FLAGS;
use crate::sys::private_fd::Passed;
use crate::sys::raw_ip::Injector;
use crate::sys::{self, clock, lock, network, side_stack};

/// More batches than any device has buffers for.
const MOST_BATCHES: usize = 1024;
/// About a millisecond of a spin.
const POLLS_PER_REHEARSAL: u32 = 4096;

/// `None` once the device is closed.
pub type Inner = Option<Device>;

pub struct Device {
    pub(super) table: SteeringTable<NicSink>,
    pub(super) port: Port,
    empty_polls: u32,
}

impl Device {
    /// Says whether a silence has lasted another [`POLLS_PER_REHEARSAL`].
    #[inline]
    fn count_poll(&mut self, has_any: bool) -> bool {
        self.empty_polls = self.empty_polls.wrapping_add(1) * u32::from(!has_any);
        !has_any && self.empty_polls.is_multiple_of(POLLS_PER_REHEARSAL)
    }

    /// It leaves a slow rule to the caller.
    pub(super) fn attach(&mut self, key: FlowKey, sink: NicSink) -> Result<SinkId, Refusal> {
        let owner = sink.socket_number();
        let install = |tag| match self.port.has_slow_rules {
            true => Ok(()),
            false => self.port.install_rule(key, tag),
        };
        self.table.attach(key, sink, owner, install)
    }
}

#[inline]
fn time_of_batch(inner: &Inner) -> Micros {
    inner.as_ref().map_or(0, |ring| ring.port.time)
}

pub struct NicRing {
    pub interface: u32,
    /// As [`network::namespace`] gives it.
    pub namespace: Option<u64>,
    pub path: Path,
    pub framing: Framing,
    next_hops: Option<Arc<dyn NextHops>>,
    pub(super) inner: Mutex<Inner>,
    pub(super) slow_rules: Option<SlowRules>,
    pub(super) timers: TimerQueue,
    sleepers: Arc<Sleepers>,
    is_armed: AtomicBool,
    has_sent: AtomicBool,
    /// The program has polled since the service thread last asked.
    was_polled: AtomicBool,
    is_ticking: AtomicBool,
    failure: OnceLock<Obstacle>,
    pub(super) disturbs_link: bool,
    overflows: Arc<AtomicU64>,
    pub(super) diverter: OnceLock<Diverter>,
    pub listeners: GroupMembers,
    pub(super) link_mtu: AtomicU32,
}

impl NicRing {
    pub fn new(
        interface: u32,
        path: Path,
        framing: Framing,
        nic: Box<dyn Nic>,
        stats: RingStats,
    ) -> Self {
        let (next_hops, traits) = (nic.next_hops(), nic.traits());
        let framing = Framing {
            accepts_unfinished_checksum: traits.accepts_unfinished_checksum,
            ..framing
        };
        let slow_rules = nic.slow_rules().map(SlowRules::new);
        let port = Port::new(
            nic,
            framing,
            Injector::open(interface),
            slow_rules.is_some(),
        );
        let table = SteeringTable::new(stats);
        Self {
            interface,
            path,
            framing,
            next_hops,
            inner: Mutex::new(Some(Device {
                table,
                port,
                empty_polls: 0,
            })),
            slow_rules,
            timers: TimerQueue::default(),
            sleepers: Arc::default(),
            is_armed: AtomicBool::new(false),
            has_sent: AtomicBool::new(false),
            was_polled: AtomicBool::new(false),
            is_ticking: AtomicBool::new(false),
            namespace: network::namespace(),
            failure: OnceLock::new(),
            disturbs_link: traits.disturbs_link,
            overflows: traits.overflows,
            diverter: OnceLock::new(),
            listeners: GroupMembers::on(interface),
            link_mtu: AtomicU32::new(0),
        }
    }

    /// Changes once it is dispatched that steered datagrams may have gone to the kernel.
    #[inline]
    pub fn overflows(&self) -> u64 {
        self.overflows.load(Acquire)
    }

    /// Its interface's, as of the network's revision. Asking the kernel could wait for the RTNL lock.
    pub fn link_mtu(&self) -> u32 {
        self.link_mtu.load(Acquire)
    }

    /// Where frames for a neighbour or a group are sent.
    pub fn address_of(
        &self,
        next_hop: IpAddr,
        staleness: network::Staleness,
    ) -> Result<[u8; 6], Refusal> {
        match &self.next_hops {
            Some(next_hops) => next_hops.address_of(next_hop, staleness),
            None if next_hop.is_multicast() => Ok(group_mac(next_hop)),
            None => (network::neighbour(self.interface, next_hop, staleness)
                .ok()
                .flatten())
            .ok_or(Reason::NoNextHop.into()),
        }
    }

    /// An inbox that holds `limit` bytes, counted as for SO_RCVBUF.
    pub fn new_inbox(
        &self,
        limit: usize,
        wants_time: bool,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<Inbox> {
        if wants_time {
            self.stamp_frames();
        }
        Ok(Inbox {
            queue: PrivateQueue::new(limit, wants_time)?,
            owner,
            sleepers: Arc::clone(&self.sleepers),
            clock: Mutex::default(),
            bypassed: AtomicU64::new(0),
        })
    }

    /// From now on, for as long as the ring lives.
    pub(super) fn stamp_frames(&self) {
        self.with_nic(|nic| nic.stamp_frames());
    }

    /// Moves what `old` holds, and all that it would get, to a larger inbox. Its socket is locked.
    pub fn replace_inbox(&self, old: &Arc<Inbox>, new: &Arc<Inbox>) {
        let (mut inner, mut payload) = (lock(&self.inner), Vec::new());
        while let Some(front) = old.front() {
            payload.clear();
            front.payload.append_to(&mut payload);
            new.push(front.envelope.without_drops(), &payload);
            old.pop(&front);
        }
        for sink in inner.iter_mut().flat_map(|device| device.table.sinks_mut()) {
            if let NicSink::Datagrams(subscription) = sink
                && Arc::ptr_eq(&subscription.inbox, old)
            {
                subscription.inbox = Arc::clone(new);
            }
        }
    }

    /// One that turns readable at an arrival while a thread sleeps. It names the ring to a program.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.with_nic(|nic| nic.arrivals())
    }

    /// Why flows have to leave the ring.
    #[inline]
    pub fn failure(&self) -> Option<Refusal> {
        self.obstacle().map(Obstacle::refusal)
    }

    #[inline]
    pub(super) fn obstacle(&self) -> Option<Obstacle> {
        self.failure.get().copied()
    }

    pub(super) fn fail(&self, obstacle: Obstacle) {
        let _ = self.failure.set(obstacle);
    }

    /// Frees the pages that a burst has left in an inbox. Its socket is locked.
    pub fn shrink(&self, inbox: &Inbox) {
        let _writer = lock(&self.inner);
        inbox.shrink();
    }

    pub(super) fn attach(&self, key: FlowKey, sink: Arc<Connection>) -> Result<SinkId, Refusal> {
        let mut inner = lock(&self.inner);
        let ring = inner.as_mut().ok_or(Reason::DeviceFailed)?;
        ring.attach(key, NicSink::Segments(sink))
    }

    /// Segments that are still on their way go to the kernel when they turn up.
    pub(super) fn detach(&self, key: &FlowKey, sink: SinkId) {
        match &self.slow_rules {
            Some(rules) => rules.remove(self, *key),
            None => _ = self.with_port(|port| port.lift_rule(key)),
        }
        self.detach_sink(sink);
    }

    /// The same, but its rule stays for now.
    pub(super) fn detach_sink(&self, sink: SinkId) {
        self.drain_and_detach(&mut lock(&self.inner), [sink]);
    }

    pub(super) fn drain_and_detach(
        &self,
        inner: &mut Inner,
        sinks: impl IntoIterator<Item = SinkId>,
    ) {
        self.drain(inner);
        if let Some(ring) = inner {
            for sink in sinks {
                ring.table.detach(sink);
            }
        }
    }

    /// Removes the rules that were left to the service thread.
    pub(super) fn remove_overdue_rules(&self) {
        if let Some(rules) = self.slow_rules.as_ref().filter(|it| it.has_overdue()) {
            rules.remove_overdue(self, usize::MAX);
        }
    }

    /// Whether a group's datagrams can also come straight from the device.
    pub fn has_copies(&self) -> bool {
        self.slow_rules.is_some()
    }

    /// Dispatches one batch, unless another of the program's threads is at it. Returns whether
    /// there was any.
    #[inline(never)]
    pub fn poll(&self) -> bool {
        self.poll_into(None)
    }

    /// The same for a receive on a UDP socket.
    #[inline(always)]
    pub fn poll_into(&self, taker: Taker<'_>) -> bool {
        self.poll_by(
            #[inline(always)]
            |inner| self.dispatch(inner, taker),
        )
    }

    /// The same. If it also gives a time, the caller has to serve `reader`, whose segments came then.
    #[inline(always)]
    pub(super) fn poll_for(&self, reader: &Connection) -> (bool, Option<Micros>) {
        let mut arrival = None;
        let has_any = self.poll_by(
            #[inline(always)]
            |inner| {
                let (has_any, has_segments) = reader.serve_after(
                    #[inline(always)]
                    || self.dispatch(inner, None),
                );
                arrival = has_segments.then(|| time_of_batch(inner));
                has_any
            },
        );
        (has_any, arrival)
    }

    #[inline(always)]
    fn poll_by(&self, dispatch: impl FnOnce(&mut Inner) -> bool) -> bool {
        self.was_polled.store(true, Relaxed);
        // A program with one thread counts on finding what has arrived.
        let after_service = || (self.is_ticking.load(Acquire)).then(|| lock(&self.inner));
        let Some(mut inner) = self.inner.try_lock().ok().or_else(after_service) else {
            return false;
        };
        let has_any = dispatch(&mut inner);
        if FLAGS.spins_for_ever.load(Relaxed)
            && inner.as_mut().is_some_and(|it| it.count_poll(has_any))
        {
            drop(inner);
            self.keep_warm();
        }
        has_any
    }

    /// The first send after a silence would otherwise find its code in no cache.
    #[cold]
    #[inline(never)]
    fn keep_warm(&self) {
        side_stack::run_inside(|| self.timers.first().map(|it| it.rehearse(&[0; 64])));
    }

    /// Dispatches everything that has arrived.
    pub fn poll_all(&self) {
        self.drain(&mut lock(&self.inner));
    }

    #[inline(always)]
    pub(super) fn dispatch(&self, inner: &mut Inner, taker: Taker<'_>) -> bool {
        let has_any = inner
            .as_mut()
            .is_some_and(|ring| ring.port.poll(&ring.table, taker));
        if has_any && self.timers.ready.has_any() {
            self.answer(inner);
        }
        has_any
    }

    #[inline(never)]
    fn answer(&self, inner: &mut Inner) {
        let now = time_of_batch(inner);
        let mut transmitter = Transmitter::new(inner);
        while let Some(connection) = self.timers.ready.pop() {
            connection.serve(&mut transmitter, now, false);
        }
    }

    pub(super) fn drain(&self, inner: &mut Inner) {
        let _ = (0..MOST_BATCHES).all(|_| self.dispatch(inner, None));
    }

    pub(super) fn transmit(&self, connection: &Arc<Connection>, now: Micros) {
        connection.serve(&mut Transmitter::new(&mut lock(&self.inner)), now, false);
    }

    pub fn has_diverter(&self) -> bool {
        self.diverter.get().is_some()
    }

    /// Whether a connection waits for [`Self::report_endings`].
    #[inline]
    pub fn has_endings(&self) -> bool {
        self.timers.endings.has_any()
    }

    /// Tells the owners of connections that are ending or have new timestamps, and says whether
    /// there were any. Call it with no lock held.
    #[inline]
    pub fn report_endings(&self) -> bool {
        let has_endings = self.has_endings();
        while let Some(connection) = self.timers.endings.pop() {
            connection.report_to_owner();
        }
        has_endings
    }

    /// Has each connection's owner look at it, even if the program is asleep.
    pub(super) fn tell_connections(&self) {
        (self.timers.due_by(Micros::MAX).iter()).for_each(|connection| connection.owner.on_event());
    }

    /// The service thread's round: frames that the program has left, and the timers.
    pub(super) fn tick(self: &Arc<Self>) {
        self.serve_due();
        if let Some(rules) = self.slow_rules.as_ref().filter(|it| it.has_overdue()) {
            rules.start_task(self);
        }
        if let Some(refusal) = self.failure() {
            (self.timers.due_by(Micros::MAX).iter())
                .for_each(|connection| connection.end(refusal.reason.into()));
        }
        self.report_endings();
    }

    /// Takes no socket's lock.
    pub(super) fn serve_due(&self) {
        self.is_ticking.store(true, Release);
        let mut inner = lock(&self.inner);
        self.drain(&mut inner);
        let (mut transmitter, now) = (Transmitter::new(&mut *inner), clock::monotonic());
        for connection in self.timers.due_by(now) {
            connection.serve(&mut transmitter, now, true);
        }
        drop(transmitter);
        (inner.iter_mut()).for_each(|ring| ring.port.nic.review_sends());
        drop(inner);
        self.is_ticking.store(false, Release);
    }

    /// Since [`Self::watch_if_neglected`].
    pub(super) fn was_polled(&self) -> bool {
        self.was_polled.load(Relaxed)
    }

    /// If the program has stopped polling for its connections, returns a descriptor for the
    /// service thread to wait on. [`Self::end_watch`] has to follow.
    pub(super) fn watch_if_neglected(&self) -> Option<RawFd> {
        let is_neglected = !self.was_polled.swap(false, Relaxed)
            && lock(&self.sleepers.0).is_empty()
            && self.timers.has_connections();
        is_neglected.then(|| self.arm(&mut lock(&self.inner)))?
    }

    pub(in crate::ring) fn add_sleeper(&self, doorbell: &Doorbell) -> Option<RawFd> {
        lock(&self.sleepers.0).push(doorbell.number());
        self.arm(&mut lock(&self.inner))
    }

    fn arm(&self, inner: &mut Inner) -> Option<RawFd> {
        let nic = &mut inner.as_mut()?.port.nic;
        self.is_armed.store(true, Release);
        nic.arm();
        let arrivals = nic.arrivals();
        self.drain(inner);
        Some(arrivals)
    }

    pub(in crate::ring) fn remove_sleeper(&self, doorbell: &Doorbell) {
        lock(&self.sleepers.0).retain(|&sleeper| sleeper != doorbell.number());
        self.end_watch();
    }

    pub(super) fn end_watch(&self) {
        let mut inner = lock(&self.inner);
        if let Some(ring) = (inner.as_mut()).filter(|_| self.is_armed.swap(false, Acquire)) {
            ring.port.nic.acknowledge();
            ring.table.stats.add_alone(RingCounter::InterruptWaits, 1);
            // The event that we have used up may have been the one that others sleep for.
            if !lock(&self.sleepers.0).is_empty() {
                self.arm(&mut inner);
            }
        }
    }

    pub fn wake_sleepers(&self) {
        self.sleepers.wake();
    }

    /// Gives `None` once the device is closed.
    #[inline(always)]
    pub fn transmitter(&self) -> Option<Transmitter<MutexGuard<'_, Inner>>> {
        let inner = lock(&self.inner);
        self.has_sent.store(true, Release);
        inner.is_some().then(|| Transmitter::new(inner))
    }

    /// Sends one of `len` bytes, which `fill` puts in place. Returns false if there is no room.
    #[inline(always)]
    pub fn send_datagram(
        &self,
        template: &mut HeaderTemplate,
        len: usize,
        fill: impl FnMut(&mut [u8]),
    ) -> bool {
        let mut inner = lock(&self.inner);
        self.has_sent.store(true, Release);
        match &mut *inner {
            Some(ring) => transmitter::send_datagram(ring, template, len, fill),
            None => false,
        }
    }

    /// Gives the kernel an IP packet as if it had arrived, and says whether it took it.
    pub fn inject(&self, packet: &[u8]) -> bool {
        self.with_port(|port| port.injector.inject(packet).is_ok()) == Some(true)
    }

    /// The same for frames that hold TCP segments.
    pub fn inject_segments(&self, frames: &[Vec<u8>]) {
        for frame in frames {
            self.with_port(|port| port.pass_segment(frame));
        }
    }

    fn with_port<T>(&self, call: impl FnOnce(&mut Port) -> T) -> Option<T> {
        (lock(&self.inner).as_mut()).map(|ring| call(&mut ring.port))
    }

    pub(super) fn with_nic<T>(&self, call: impl FnOnce(&mut dyn Nic) -> T) -> Option<T> {
        self.with_port(|port| call(&mut *port.nic))
    }

    pub fn largest_frame(&self) -> usize {
        self.with_nic(|nic| nic.largest_frame()).unwrap_or(0)
    }

    pub(super) fn take_has_sent(&self) -> bool {
        self.has_sent.swap(false, Acquire)
    }

    pub(super) fn has_rules(&self) -> bool {
        let has_sinks = (lock(&self.inner).as_ref()).is_some_and(|ring| !ring.table.is_empty());
        has_sinks || self.slow_rules.as_ref().is_some_and(SlowRules::has_overdue)
    }

    pub fn anchor(&self) -> Option<Passed> {
        self.with_nic(|nic| nic.anchor())
    }

    /// Closes the device, unless a sink is attached.
    pub(super) fn close_if_unused(&self) -> bool {
        let take = || lock(&self.inner).take_if(|ring| ring.table.is_empty());
        drop(
            self.slow_rules
                .as_ref()
                .map_or_else(take, |rules| rules.close(take)),
        );
        let is_closed = lock(&self.inner).is_none();
        self.sleepers.wake();
        is_closed
    }
}

impl RuleOwner for NicRing {
    fn slow_rules(&self) -> Option<&SlowRules> {
        self.slow_rules.as_ref()
    }

    fn failure(&self) -> Option<Refusal> {
        self.failure()
    }

    fn fail(&self, obstacle: Obstacle) {
        self.fail(obstacle);
    }

    fn count_refused_rule(&self) {
        (lock(&self.inner).as_ref()).inspect(|it| it.table.stats.add(RingCounter::RulesRefused, 1));
    }

    fn poll_all(&self) {
        self.poll_all();
    }
}
