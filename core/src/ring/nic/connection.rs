//! One TCP connection on a NIC ring: its engine, between the ring's frames and the socket's calls.
//!
//! Its lock comes after the ring's. A socket's calls take it alone, and to send only try the
//! ring's before they let go of it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::NicRing;
use super::arrival::{Arrived, Stamp};
use super::departure::{Milestones, SendStamp};
use super::published::Published;
use super::ring::Inner;
use super::stamp_logs::StampLogs;
use super::transmitter::Transmitter;
use crate::handover::{Refusal, Retry};
use crate::proto::FlowKey;
use crate::proto::tcp::{
    Closer, Engine, Flags, Header, Micros, Patience, PeerEnd, Segment, SegmentTemplate, Snapshot,
    StopCause, Transmit, Verdict, parse_segment,
};
use crate::ring::{FlowOwner, SinkId};
use crate::shm::ledger::{Ledger, Phase};
use crate::stats::{Reason, RingCounter};
use crate::sys::{allocator, clock, fault, lock, lock_checked};

/// The peer sends again whatever is dropped past this.
const MOST_HELD: usize = 1024;
/// How many batches of other flows' frames a receive looks past for its own.
const MOST_POLLS: usize = 128;
pub const LARGEST_BURST: usize = 64 << 10;

pub struct Connection {
    ring: Arc<NicRing>,
    pub(super) key: FlowKey,
    /// TCP_NOTSENT_LOWAT.
    unsent_limit: usize,
    pub(super) owner: Arc<dyn FlowOwner>,
    state: Mutex<State>,
    pub published: Published,
    ending: OnceLock<Refusal>,
    /// What has come of [`super::ConnectionRule::install_ahead`].
    pub(super) early_rule: OnceLock<Result<(), Refusal>>,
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
    stamps: StampLogs,
    /// While the kernel cannot take the connection back.
    closer: Option<Closer>,
}

/// How far a connection has got that ends without the kernel.
#[derive(Clone, Copy)]
pub struct Closing {
    pub peer: PeerEnd,
    pub unacknowledged: usize,
    /// The peer has acknowledged our FIN.
    pub is_delivered: bool,
}

/// Endings that the kernel cannot see to.
impl Connection {
    /// Called before [`Self::start`].
    pub fn take_endings_on(&self) {
        lock(&self.state).closer = Some(Closer::default());
    }

    /// Undoes that, and says whether it could.
    pub fn leave_endings_to_kernel(&self) -> bool {
        (lock(&self.state).closer.take_if(|it| !it.has_begun())).is_some()
    }

    /// Has a FIN follow what is written.
    pub fn finish(self: &Arc<Self>) {
        let (mut guard, now) = (lock(&self.state), clock::monotonic());
        let state = &mut *guard;
        if let Some((closer, engine)) = state.closer.as_mut().zip(state.engine.as_mut()) {
            closer.finish(engine, now);
        }
        drop(guard);
        self.ring.transmit(self, now);
    }

    pub fn closing(&self) -> Option<Closing> {
        let state = lock(&self.state);
        let (closer, engine) = state.closer.as_ref().zip(state.engine.as_ref())?;
        Some(Closing {
            peer: closer.peer(),
            unacknowledged: engine.outgoing_len(),
            is_delivered: closer.is_delivered(engine),
        })
    }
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
                stamps: StampLogs::default(),
                closer: None,
            }),
            published: Published::default(),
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

    /// Segments are held from then on, until [`Self::start`] or [`Self::release`].
    pub(super) fn attach(self: &Arc<Self>) -> Result<SinkId, Refusal> {
        if let Some(sink) = self.sink() {
            return Ok(sink);
        }
        let sink = self.ring.attach(self.key, Arc::clone(self))?;
        lock(&self.state).sink = Some(sink);
        Ok(sink)
    }

    pub(super) fn sink(&self) -> Option<SinkId> {
        lock(&self.state).sink
    }

    pub(super) fn holds_segments(&self) -> bool {
        !lock(&self.state).held.is_empty()
    }

    pub(super) fn stamps_sends(&self) -> bool {
        lock(&self.state).stamps.has_departures()
    }

    pub fn early_rule(&self) -> Option<Result<(), Refusal>> {
        self.early_rule.get().copied()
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
        self.published.forget_unread();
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
        self.set_muted(true);
    }

    pub fn set_muted(&self, is_muted: bool) {
        lock(&self.state).is_muted = is_muted;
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
        lock(&self.state).stamps.log_arrivals();
    }

    /// When the last of the bytes that have been read arrived, with `peeked` more.
    pub fn time_of_read(&self, peeked: usize) -> Option<Arrived> {
        let state = &mut *lock(&self.state);
        state.stamps.time_of_read(state.engine.as_ref()?, peeked)
    }

    pub fn log_departures(&self, wanted: Milestones) {
        self.ring.stamp_frames();
        lock(&self.state).stamps.log_departures(wanted);
    }

    /// The owner is told when there are any.
    pub fn fetch_send_stamps(&self) -> Vec<SendStamp> {
        lock(&self.state).stamps.fetch()
    }

    pub(super) fn report_to_owner(&self) {
        lock(&self.state).stamps.note_told();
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
            |engine, stamps| {
                let len = write(engine);
                if len > 0 {
                    stamps.note_write(engine, number(len));
                }
                len
            },
        )
    }

    #[inline(always)]
    fn adjust_at<T>(
        self: &Arc<Self>,
        now: impl FnOnce() -> Micros,
        change: impl FnOnce(&mut Engine, &mut StampLogs) -> T,
    ) -> Option<T> {
        let mut guard = lock_checked(&self.state).ok()?;
        let state = &mut *guard;
        let engine = state.engine.as_mut()?;
        let outcome = change(engine, &mut state.stamps);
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
        self.published.unread()
    }

    #[inline(always)]
    fn publish(&self, engine: &Engine) {
        self.published.follow(engine, self.unsent_limit);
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
        if let Some(engine) = &state.engine {
            state.stamps.note_arrival(engine, stamp);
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
        while let Some(mut segment) = engine.poll_transmit(now) {
            (state.closer.as_ref()).inspect(|closer| closer.amend(&mut segment));
            let end = (segment.header.sequence).wrapping_add(segment.payload_len() as u32);
            state
                .ledger
                .as_ref()
                .inspect(|ledger| ledger.note_sending(end));
            if !state.is_muted && !transmitter.queue_segment(&mut state.template, &segment) {
                break;
            }
            state.stamps.note_segment(&state.template, &segment, end);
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
        let has_stamps = state.stamps.take_news();
        let has_ended = state.closer.as_mut().is_some_and(Closer::take_news);
        drop(guard);
        if has_stamps || has_ended {
            self.tell_owner();
        }
        stop_cause.inspect(|&stop_cause| self.end(refusal_for(stop_cause)));
        if self.published.take_fulfilled_wishes() {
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
        if let (Some(closer), Some(engine)) = (&mut self.closer, &mut self.engine) {
            let is_taken = closer.on_segment(engine, segment, now);
            return is_taken
                .then_some(())
                .ok_or(RingCounter::DroppedUnacceptable);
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
