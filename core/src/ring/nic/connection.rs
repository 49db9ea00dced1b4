//! One TCP connection on a NIC ring: its engine, and what waiting threads see of it.
//!
//! Its lock comes after the ring's. A socket's calls take it alone, and to send only try the
//! ring's before they let go of it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::NicRing;
use super::Obstacle;
use super::arrival::{ArrivalLog, Arrived, Stamp};
use super::departure::{DepartureLog, Milestones, SendStamp};
use super::ring::Inner;
use super::slow_rules::SlowRules;
use super::transmitter::Transmitter;
use crate::guardian;
use crate::handover::{Refusal, Retry};
use crate::proto::FlowKey;
use crate::proto::tcp::{
    Engine, Flags, Header, Micros, Patience, Segment, SegmentTemplate, Snapshot, StopCause,
    Transmit, Verdict, parse_segment,
};
use crate::ring::{FlowOwner, SinkId};
use crate::shm::ledger::{Ledger, Phase};
use crate::stats::{Reason, RingCounter};
use crate::sys::clock::Cycle;
use crate::sys::{allocator, clock, fault, lock, lock_checked, privilege};

/// The peer sends again whatever is dropped past this.
const MOST_HELD: usize = 1024;
/// How many batches of other flows' frames a receive looks past for its own.
const MOST_POLLS: usize = 128;
pub const LARGEST_BURST: usize = 64 << 10;

pub struct Connection {
    ring: Arc<NicRing>,
    key: FlowKey,
    /// TCP_NOTSENT_LOWAT.
    unsent_limit: usize,
    pub(super) owner: Arc<dyn FlowOwner>,
    state: Mutex<State>,
    unread: AtomicUsize,
    arrivals: AtomicU64,
    /// The cycle at which it last turned readable. It stays 0 until somebody asks.
    unread_since: AtomicU64,
    is_writable: AtomicBool,
    awaits_bytes: AtomicBool,
    awaits_room: AtomicBool,
    ending: OnceLock<Refusal>,
    /// What has come of [`Self::steer_ahead`].
    early_rule: OnceLock<Result<(), Refusal>>,
    may_linger: AtomicBool,
    /// Set, with the ring locked, by a reader that will serve it after the poll. The first run of
    /// segments clears it.
    is_served_by_reader: AtomicBool,
}

struct State {
    /// Absent while the connection is on its way from or to the kernel.
    engine: Option<Engine>,
    /// It follows the engine, and outlasts it.
    ledger: Option<Ledger>,
    /// A rule of the host may forbid the flow, which the kernel cannot have back yet.
    is_muted: bool,
    template: SegmentTemplate,
    /// Frames that wait for the engine to start, or for the kernel.
    held: Vec<Vec<u8>>,
    sink: Option<SinkId>,
    /// While the kernel socket could not reset the connection: the sequence numbers that would.
    resets: Option<[u32; 3]>,
    /// When it is on the ring's timers, which is never later than the engine needs.
    alarm: Option<Micros>,
    /// If the program has asked for timestamps.
    arrivals: Option<Box<ArrivalLog>>,
    departures: Option<Box<DepartureLog>>,
}

impl Connection {
    pub fn new(
        ring: Arc<NicRing>,
        key: FlowKey,
        template: SegmentTemplate,
        unsent_limit: usize,
        owner: Arc<dyn FlowOwner>,
    ) -> Arc<Self> {
        Arc::new(Self {
            ring,
            key,
            unsent_limit,
            owner,
            state: Mutex::new(State {
                engine: None,
                ledger: None,
                is_muted: false,
                template,
                held: Vec::new(),
                sink: None,
                resets: None,
                alarm: None,
                arrivals: None,
                departures: None,
            }),
            unread: AtomicUsize::new(0),
            arrivals: AtomicU64::new(0),
            unread_since: AtomicU64::new(0),
            is_writable: AtomicBool::new(false),
            awaits_bytes: AtomicBool::new(false),
            awaits_room: AtomicBool::new(false),
            ending: OnceLock::new(),
            early_rule: OnceLock::new(),
            may_linger: AtomicBool::new(false),
            is_served_by_reader: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn ring(&self) -> &Arc<NicRing> {
        &self.ring
    }

    /// Installs the steering rule. Segments are held until [`Self::start`] or [`Self::release`].
    pub fn steer(self: &Arc<Self>) -> Result<(), Refusal> {
        let sink = self.attach()?;
        match &self.ring.slow_rules {
            Some(rules) if self.early_rule() != Some(Ok(())) => {
                rules.install(&*self.ring, (self.key, sink.tag()), || true)
            }
            // The ring may have been shut down since.
            Some(_) => self.ring.failure().map_or(Ok(()), Err),
            None => Ok(()),
        }
    }

    fn attach(self: &Arc<Self>) -> Result<SinkId, Refusal> {
        if let Some(sink) = lock(&self.state).sink {
            return Ok(sink);
        }
        let sink = self.ring.attach(self.key, Arc::clone(self))?;
        lock(&self.state).sink = Some(sink);
        Ok(sink)
    }

    /// Has the service thread install a rule that is slow, and says whether that is under way. The
    /// owner is told when it is over, since segments are held from then on.
    pub fn steer_ahead(self: &Arc<Self>) -> Result<bool, Refusal> {
        match (&self.ring.slow_rules, self.early_rule()) {
            (_, Some(outcome)) => outcome.map(|()| false),
            _ if lock(&self.state).sink.is_some() => {
                // A segment shows that the rule is in force, sooner than the firmware does.
                self.ring.poll();
                let is_in_force = !lock(&self.state).held.is_empty();
                match is_in_force {
                    true => (self.early_rule.get_or_init(|| Ok(()))).map(|()| false),
                    false => Ok(true),
                }
            }
            // The answer that the rule held back would keep the program from reading its stamps,
            // and no socket is parked with any unread.
            _ if lock(&self.state).departures.is_some() => Ok(false),
            // On trust the service thread may have to ask the guardian, which does not have the socket yet.
            (Some(rules), None) if privilege::may_send_frames() && guardian::lender().is_none() => {
                // A segment through an earlier borrow's rule would pass for proof of ours, and the
                // socket would be parked with no rule at all.
                if rules.is_overdue(&self.key) {
                    return Err(Obstacle::Starting.refusal());
                }
                self.ring.poll_all();
                self.attach()?;
                let connection = Arc::downgrade(self);
                let install = move |rules: &SlowRules| {
                    connection.upgrade().inspect(|it| it.install_rule(rules));
                };
                rules.install_later(&self.ring, Arc::new(install));
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    pub fn early_rule(&self) -> Option<Result<(), Refusal>> {
        self.early_rule.get().copied()
    }

    /// The service thread's part of [`Self::steer_ahead`].
    fn install_rule(self: &Arc<Self>, rules: &SlowRules) {
        let sink = || lock(&self.state).sink;
        if let Some(tag) = sink().map(SinkId::tag) {
            let outcome = rules.install(&*self.ring, (self.key, tag), || sink().is_some());
            if let Err(Err(refusal)) = self.early_rule.set(outcome) {
                self.end(refusal);
            }
            self.owner.on_event();
        }
    }

    /// Its next segments may then reach the kernel through loopback, and a rule that is yet to be removed.
    pub fn let_rule_linger(&self) {
        self.may_linger.store(true, Relaxed);
    }

    pub fn start(self: &Arc<Self>, mut engine: Engine, ledger: Option<Ledger>) {
        engine.grow_with(allocator::try_reserve);
        let (mut state, now) = (lock(&self.state), clock::monotonic());
        (state.engine, state.ledger) = (Some(engine), ledger);
        for frame in std::mem::take(&mut state.held) {
            if let Ok(parsed) = parse_segment(&frame, &self.ring.framing, true) {
                let _ = state.take(&parsed.segment, &frame, now);
            }
        }
        drop(state);
        self.ring.transmit(self, now);
    }

    /// Ends the engine. Segments are held again.
    pub fn stop(self: &Arc<Self>) -> Option<Snapshot> {
        self.adjust(Engine::acknowledge_now);
        let mut state = lock(&self.state);
        if let Some(alarm) = state.alarm.take() {
            self.ring.timers.cancel(alarm, self);
        }
        let engine = state.engine.take()?;
        if !self.is_suspect() {
            record(&state.ledger, &engine);
        }
        self.unread.store(0, Release);
        let last = engine.into_snapshot(clock::monotonic());
        state.resets = Some(resets_for(&last));
        Some(last)
    }

    /// Called when the kernel socket is about to forget the connection, or with `None` has it again.
    pub fn answer_for(&self, last: Option<&Snapshot>) {
        lock(&self.state).resets = last.map(resets_for);
    }

    pub fn set_phase(&self, phase: Phase) {
        lock(&self.state)
            .ledger
            .as_ref()
            .inspect(|ledger| ledger.set_phase(phase));
    }

    /// Drops every segment from now on, in both directions.
    pub fn mute(&self) {
        lock(&self.state).is_muted = true;
    }

    pub fn is_muted(&self) -> bool {
        lock(&self.state).is_muted
    }

    /// Removes the steering rule, and returns the frames that the kernel has yet to see.
    pub fn release(&self) -> Vec<Vec<u8>> {
        let sink = lock(&self.state).sink.take();
        let may_be_late =
            self.may_linger.load(Relaxed) && !self.is_muted() && self.early_rule() == Some(Ok(()));
        match (sink, self.ring.slow_rules.as_ref().filter(|_| may_be_late)) {
            (Some(sink), Some(rules)) => {
                rules.remove_later(&self.ring, self.key);
                self.ring.detach_sink(sink);
            }
            (Some(sink), None) => self.ring.detach(&self.key, sink),
            (None, _) => {}
        }
        std::mem::take(&mut lock(&self.state).held)
    }

    /// Ends a connection that the kernel has not taken back. A peer with nothing to send would
    /// otherwise wait for ever.
    pub fn reset(self: &Arc<Self>) {
        self.stop();
        let resets = lock(&self.state).resets.take();
        let Some((resets, mut transmitter)) =
            resets.and_then(|it| Some(it).zip(self.ring.transmitter()))
        else {
            return;
        };
        for sequence in resets {
            let reset = Transmit {
                header: Header {
                    sequence,
                    flags: Flags::RST,
                    ..Header::default()
                },
                payload: [&[], &[]],
            };
            transmitter.queue_segment(&mut lock(&self.state).template, &reset);
        }
    }

    /// Unlike most changes, this can bring the next timeout forward.
    pub fn set_patience(self: &Arc<Self>, patience: Patience) {
        let now = clock::monotonic();
        self.adjust(|engine| engine.set_patience(patience, now));
        self.ring.transmit(self, now);
    }

    /// Goes through a send's steps, and sends nothing.
    pub fn rehearse(self: &Arc<Self>, payload: &[u8]) {
        self.adjust(|engine| _ = engine.send_space(payload.len()));
        let segment = Transmit {
            header: Header::default(),
            payload: [payload, &[]],
        };
        if let Some(mut transmitter) = self.ring.transmitter() {
            // The real one counts the packets' identifications.
            let mut template = lock(&self.state).template.clone();
            transmitter.rehearse(template.frame_len(&segment), |frame, offloaded| {
                _ = template.write(&segment, frame, offloaded)
            });
        }
    }

    /// From now on, [`Self::time_of_read`] is wanted.
    pub fn log_arrivals(&self) {
        self.ring.stamp_frames();
        lock(&self.state).arrivals = Some(Box::new(ArrivalLog::new()));
    }

    /// When the last of the bytes that have been read arrived, with `peeked` more.
    pub fn time_of_read(&self, peeked: usize) -> Option<Arrived> {
        let state = &mut *lock(&self.state);
        let (engine, log) = state.engine.as_ref().zip(state.arrivals.as_mut())?;
        let read = engine
            .totals()
            .bytes_received
            .saturating_sub(engine.unread_len() as u64);
        let unlogged = (engine.unread_len() as u64).saturating_sub(engine.totals().bytes_received);
        Some(log.time_of(read, (read + peeked as u64).saturating_sub(unlogged)))
    }

    pub fn log_departures(&self, wanted: Milestones) {
        self.ring.stamp_frames();
        lock(&self.state).departures = Some(Box::new(DepartureLog::new(wanted)));
    }

    /// The owner is told when there are any.
    pub fn fetch_send_stamps(&self) -> Vec<SendStamp> {
        (lock(&self.state).departures.as_mut()).map_or_else(Vec::new, |log| log.fetch())
    }

    pub(super) fn report_to_owner(&self) {
        (lock(&self.state).departures.iter_mut()).for_each(|log| log.note_told());
        self.owner.on_event();
    }

    pub fn set_template(&self, template: SegmentTemplate) {
        lock(&self.state).template = template;
    }

    /// Runs `change` on the engine, if there is one, and sends what that makes due.
    #[inline]
    pub fn adjust<T>(self: &Arc<Self>, change: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        self.adjust_at(clock::monotonic, |engine, _| change(engine))
    }

    /// Polls the ring, and runs `read` on the engine if that has unread bytes. The segments that
    /// the poll brings are answered afterwards, so bytes that are read at once never enter the ledger.
    #[inline(always)]
    pub fn read<T>(self: &Arc<Self>, mut read: impl FnMut(&mut Engine) -> T) -> Option<T> {
        for _ in 0..MOST_POLLS {
            let (has_any, arrival) = self.ring.poll_for(self);
            if (arrival.is_some() || self.unread() > 0)
                && let Some(outcome) = self.read_arrived(arrival, &mut read)
            {
                return Some(outcome);
            }
            if !has_any {
                break;
            }
        }
        None
    }

    /// `arrival` is the time of the segments that are left to be served, if there are any.
    #[inline(never)]
    fn read_arrived<T>(
        self: &Arc<Self>,
        arrival: Option<Micros>,
        read: &mut impl FnMut(&mut Engine) -> T,
    ) -> Option<T> {
        let mut state = lock_checked(&self.state).ok()?;
        let engine = state.engine.as_mut()?;
        let outcome = (engine.unread_len() > 0).then(|| read(engine));
        fault::pass();
        self.follow_change(state, clock::monotonic, arrival);
        outcome
    }

    /// Runs `dispatch`, and also says whether that has left segments for the caller to serve. The ring is
    /// locked.
    #[inline(always)]
    pub(super) fn serve_after<T>(&self, dispatch: impl FnOnce() -> T) -> (T, bool) {
        self.is_served_by_reader.store(true, Relaxed);
        let outcome = dispatch();
        let has_segments = !self.is_served_by_reader.load(Relaxed);
        self.is_served_by_reader.store(false, Relaxed);
        (outcome, has_segments)
    }

    /// Follows a run of segments. The ring is locked.
    #[inline]
    pub(super) fn ask_to_be_served(self: &Arc<Self>) {
        match self.is_served_by_reader.load(Relaxed) {
            true => self.is_served_by_reader.store(false, Relaxed),
            false => self.ring.timers.ready.push(self),
        }
    }

    /// As [`Self::adjust`], for a send. `write` returns its length, of which `number` makes the id of its stamps.
    #[inline(always)]
    pub fn write(
        self: &Arc<Self>,
        now: Micros,
        write: impl FnOnce(&mut Engine) -> usize,
        number: impl FnOnce(usize) -> u32,
    ) -> Option<usize> {
        self.adjust_at(
            || now,
            #[inline(always)]
            |engine, departures| {
                let len = write(engine);
                let id = (len > 0).then(|| number(len));
                if let Some((log, id)) = departures.zip(id) {
                    let start = engine.standing().send_unacknowledged;
                    let end = start.wrapping_add(engine.outgoing_len() as u32);
                    log.note_write(end, id);
                }
                len
            },
        )
    }

    #[inline(always)]
    fn adjust_at<T>(
        self: &Arc<Self>,
        now: impl FnOnce() -> Micros,
        change: impl FnOnce(&mut Engine, Option<&mut DepartureLog>) -> T,
    ) -> Option<T> {
        let mut guard = lock_checked(&self.state).ok()?;
        let state = &mut *guard;
        let engine = state.engine.as_mut()?;
        let outcome = change(engine, state.departures.as_deref_mut());
        fault::pass();
        self.follow_change(guard, now, None);
        Some(outcome)
    }

    /// Records a change by the socket, and sends what it has made due.
    #[inline(always)]
    fn follow_change(
        self: &Arc<Self>,
        state: MutexGuard<'_, State>,
        now: impl FnOnce() -> Micros,
        unserved_arrival: Option<Micros>,
    ) {
        let Some(engine) = &state.engine else {
            return;
        };
        if engine.wants_to_transmit() {
            return self.transmit(state, now());
        }
        record(&state.ledger, engine);
        match unserved_arrival {
            Some(time) => self.pass_news_on(state, time, false),
            None => self.publish(engine),
        }
    }

    #[inline(never)]
    fn transmit(self: &Arc<Self>, state: MutexGuard<'_, State>, now: Micros) {
        if let Ok(mut inner) = self.ring.inner.try_lock() {
            return self.serve_locked(state, &mut Transmitter::new(&mut inner), now, false);
        }
        state.engine.as_ref().inspect(|engine| self.publish(engine));
        drop(state);
        self.ring.transmit(self, now);
    }

    /// How many more bytes TCP_NOTSENT_LOWAT lets in. As on Linux, the last burst may pass it.
    #[inline]
    pub fn unsent_room(&self, engine: &Engine) -> usize {
        match self.unsent_limit.saturating_sub(engine.unsent_len()) {
            0 => 0,
            room => room.max(LARGEST_BURST),
        }
    }

    /// Whether a panic has left the engine halfway changed. No more bytes pass through it then.
    pub fn is_suspect(&self) -> bool {
        self.state.is_poisoned()
    }

    pub fn inspect<T>(&self, question: impl FnOnce(&Engine) -> T) -> Option<T> {
        lock(&self.state).engine.as_ref().map(question)
    }

    /// Why the kernel has to have the connection back.
    #[inline]
    pub fn ending(&self) -> Option<Refusal> {
        self.ending.get().copied()
    }

    #[cold]
    pub(super) fn end(self: &Arc<Self>, refusal: Refusal) {
        if self.ending.set(refusal).is_ok() {
            self.tell_owner();
        }
    }

    /// It is told as soon as a thread holds no lock.
    fn tell_owner(self: &Arc<Self>) {
        self.ring.timers.endings.push(self);
        self.ring.wake_sleepers();
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.unread.load(Acquire)
    }

    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Acquire)
    }

    pub fn ask_for_stamps(&self) {
        self.unread_since.fetch_max(1, Relaxed);
    }

    pub fn unread_since(&self) -> Option<Cycle> {
        (self.unread() > 0).then(|| Cycle(self.unread_since.load(Relaxed)))
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.is_writable.load(Acquire)
    }

    pub fn await_bytes(&self) {
        self.awaits_bytes.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn await_room(&self) {
        self.awaits_room.store(true, Relaxed);
        fence(SeqCst);
    }

    #[inline(always)]
    fn publish(&self, engine: &Engine) {
        if self.unread_since.load(Relaxed) != 0 && self.unread() == 0 && engine.unread_len() > 0 {
            self.unread_since.store(Cycle::now().0, Relaxed);
        }
        self.unread.store(engine.unread_len(), Release);
        let is_writable = engine.is_writable() && 2 * engine.unsent_len() < self.unsent_limit;
        self.is_writable.store(is_writable, Release);
        // An edge that is seen has to find its bytes. Those that came with the engine count as one.
        self.arrivals
            .store(engine.totals().bytes_received + 1, Release);
    }

    #[inline]
    pub(super) fn deliver(
        &self,
        segment: &Segment<'_>,
        frame: &[u8],
        (now, stamp): (Micros, Stamp),
    ) -> Result<(), RingCounter> {
        let state = &mut *lock(&self.state);
        let taken = state.take(segment, frame, now);
        if let Some((log, engine)) = state.arrivals.as_mut().zip(state.engine.as_ref()) {
            log.note(engine.totals().bytes_received, stamp);
        }
        if let Some((log, engine)) = state.departures.as_mut().zip(state.engine.as_ref()) {
            log.note_acknowledgement(engine.standing().send_unacknowledged, stamp);
        }
        taken
    }

    /// Sends what is due, and passes the engine's news on. The ring is locked.
    #[inline(never)]
    pub(super) fn serve(
        self: &Arc<Self>,
        transmitter: &mut Transmitter<&mut Inner>,
        now: Micros,
        has_alarm_rung: bool,
    ) {
        if let Ok(state) = lock_checked(&self.state) {
            self.serve_locked(state, transmitter, now, has_alarm_rung);
        }
    }

    #[inline(always)]
    fn serve_locked(
        self: &Arc<Self>,
        mut guard: MutexGuard<'_, State>,
        transmitter: &mut Transmitter<&mut Inner>,
        now: Micros,
        has_alarm_rung: bool,
    ) {
        let state = &mut *guard;
        let Some(engine) = &mut state.engine else {
            return;
        };
        if has_alarm_rung {
            engine.on_timeout(now);
        }
        record(&state.ledger, engine);
        while let Some(segment) = engine.poll_transmit(now) {
            let len = segment.payload[0].len() + segment.payload[1].len();
            let end = segment.header.sequence.wrapping_add(len as u32);
            state
                .ledger
                .as_ref()
                .inspect(|ledger| ledger.note_sending(end));
            if !state.is_muted && !transmitter.queue_segment(&mut state.template, &segment) {
                break;
            }
            if let Some(log) = state.departures.as_mut().filter(|_| len > 0) {
                log.note_segment(end, || frame_of(&state.template, &segment));
            }
        }
        self.pass_news_on(guard, now, has_alarm_rung);
    }

    /// Sets the alarm, and tells the owner and the waiting threads what has changed.
    #[inline(always)]
    fn pass_news_on(
        self: &Arc<Self>,
        mut guard: MutexGuard<'_, State>,
        now: Micros,
        has_alarm_rung: bool,
    ) {
        let state = &mut *guard;
        let Some(engine) = &state.engine else {
            return;
        };
        // Most changes put the timeout off, and then an early alarm is cheaper than moving it.
        let due = match engine.wants_to_transmit() {
            true => now,
            false => engine.next_timeout().unwrap_or(Micros::MAX),
        };
        if has_alarm_rung || state.alarm.is_none_or(|alarm| due < alarm) {
            (self.ring.timers).move_alarm(state.alarm.replace(due), due, self);
        }
        self.publish(engine);
        let stop_cause = engine.stop_cause();
        let has_stamps = state.departures.as_mut().is_some_and(|log| log.take_news());
        drop(guard);
        if has_stamps {
            self.tell_owner();
        }
        stop_cause.inspect(|&stop_cause| self.end(refusal_for(stop_cause)));
        fence(SeqCst);
        let take = |wish: &AtomicBool| wish.load(Relaxed) && wish.swap(false, Relaxed);
        let has_bytes = self.unread() > 0 && take(&self.awaits_bytes);
        if has_bytes | (self.is_writable() && take(&self.awaits_room)) {
            self.owner.on_activity();
            self.ring.wake_sleepers();
        }
    }
}

impl State {
    #[inline(always)]
    fn take(
        &mut self,
        segment: &Segment<'_>,
        frame: &[u8],
        now: Micros,
    ) -> Result<(), RingCounter> {
        if self.is_muted {
            return Err(RingCounter::DroppedUnacceptable);
        }
        // What follows a frame for the kernel must not overtake it.
        let engine = self.engine.as_mut().filter(|_| self.held.is_empty());
        match engine.map(|engine| engine.on_segment(segment, now)) {
            Some(Verdict::Taken) => Ok(()),
            Some(Verdict::Dropped) => Err(RingCounter::DroppedUnacceptable),
            _ if self.held.len() >= MOST_HELD => Err(RingCounter::DroppedSinkFull),
            Some(Verdict::ForKernel) | None => {
                self.held.push(frame.to_vec());
                Ok(())
            }
        }
    }
}

#[inline(always)]
fn record(ledger: &Option<Ledger>, engine: &Engine) {
    if let Some(ledger) = ledger {
        ledger.follow(&engine.standing());
    }
}

#[cold]
fn frame_of(template: &SegmentTemplate, segment: &Transmit<'_>) -> Box<[u8]> {
    let mut frame = vec![0; template.frame_len(segment)];
    template.clone().write(segment, &mut frame, false);
    frame.into()
}

/// Only an exact number counts. One beyond it draws an ACK, which our kernel then resets.
fn resets_for(last: &Snapshot) -> [u32; 3] {
    [last.sent, 0, last.outgoing.len()]
        .map(|sent| last.send_unacknowledged.wrapping_add(sent as u32))
}

fn refusal_for(stop_cause: StopCause) -> Refusal {
    match stop_cause {
        StopCause::Closing | StopCause::Reset => Reason::Closing.into(),
        StopCause::Urgent | StopCause::Ecn | StopCause::UnknownOption => {
            Refusal::new(Reason::TcpFeature, Retry::NextRing)
        }
        StopCause::Timeouts | StopCause::Unreachable => Reason::PathTrouble.into(),
        StopCause::Idle => Reason::Idle.into(),
    }
}
