//! One established connection: joins the two sides, and decides when the kernel should take over.

use std::mem;

use super::byte_ring::Grow;
use super::receiver::Receiver;
use super::screening::{Arrival, Finding};
use super::segment::LARGEST_SCALE;
use super::sender::Sender;
use super::sequence::{Position, distance, widen};
use super::time::MILLISECOND;
use super::timers::{Timer, Timers};
use super::timestamps::TimestampClock;
use super::{
    Flags, Gauges, Header, Micros, Options, Patience, Sacks, Segment, Snapshot, Standing,
    StopCause, Terms, Totals, Transmit, Verdict, WhenIdle, Window, options,
};

/// Linux's `tcp_invalid_ratelimit`.
const CHALLENGE_INTERVAL: Micros = 500 * MILLISECOND;

/// After any call that changes it, send what [`Self::poll_transmit`] yields. Only then is
/// [`Self::next_timeout`] up to date.
#[derive(Debug)]
pub struct Engine {
    sender: Sender,
    receiver: Receiver,
    clock: TimestampClock,
    timers: Timers,
    stop_cause: Option<StopCause>,
    next_challenge_at: Micros,
    send_origin: Position,
    receive_origin: Position,
    segments_sent: u64,
    segments_received: u64,
    data_segments_sent: u64,
    data_segments_received: u64,
    patience: Patience,
    unanswered_probes: u32,
    is_probe_due: bool,
}

impl Engine {
    /// Values out of range are brought into it.
    pub fn new(terms: Terms, mut snapshot: Snapshot, options: Options, now: Micros) -> Self {
        let mut timers = Timers::new();
        let patience = Patience::default();
        timers.start(Timer::Idle, now, patience.silence);
        Self {
            patience,
            unanswered_probes: 0,
            is_probe_due: false,
            sender: Sender::new(&terms, &mut snapshot, options, &mut timers, now),
            receiver: Receiver::new(&terms, &mut snapshot),
            clock: TimestampClock::new(snapshot.timestamp, now),
            timers,
            stop_cause: None,
            next_challenge_at: now,
            send_origin: snapshot.send_unacknowledged.into(),
            receive_origin: snapshot.receive_next.into(),
            segments_sent: 0,
            segments_received: 0,
            data_segments_sent: 0,
            data_segments_received: 0,
        }
    }

    /// Has the byte buffers grow by another way than the global allocator's own.
    pub fn grow_with(&mut self, grow: Grow) {
        self.sender.buffer.ring.grow_with = grow;
        self.receiver.stream.ring.grow_with = grow;
    }

    pub fn set_patience(&mut self, patience: Patience, now: Micros) {
        self.patience = patience;
        self.timers.start(Timer::Idle, now, patience.silence);
    }

    /// The most that [`Standing`] will ever have of outgoing and of unread bytes.
    pub fn capacities(terms: &Terms, snapshot: &Snapshot) -> [usize; 2] {
        let offered = snapshot.unread.len() + snapshot.window.rcv_wnd as usize;
        let receive_buffer = terms
            .receive_buffer
            .max(2 << terms.receive_scale.min(LARGEST_SCALE));
        [
            terms.send_buffer.max(snapshot.outgoing.len()),
            2 * receive_buffer.max(offered),
        ]
    }

    #[inline(always)]
    pub fn standing(&self) -> Standing<'_> {
        let (sender, receiver, sent) = (&self.sender, &self.receiver, self.sender.sent());
        Standing {
            send_unacknowledged: sent.start as u32,
            outgoing: sender.buffer.ring.all(),
            send_next: sent.end as u32,
            receive_next: receiver.stream.next() as u32,
            unread: receiver.stream.ring.all(),
            window: Window {
                snd_wl1: sender.window_sequence as u32,
                snd_wnd: sender.window as u32,
                max_window: sender.largest_window as u32,
                rcv_wnd: distance(receiver.acknowledged, receiver.window_end) as u32,
                rcv_wup: receiver.acknowledged as u32,
            },
        }
    }

    pub fn snapshot(&self, now: Micros) -> Snapshot {
        Snapshot {
            outgoing: self.sender.buffer.ring.to_vec(),
            unread: self.unread().concat(),
            ..self.snapshot_without_bytes(now)
        }
    }

    /// Needs no memory, so that a flow can be given back when there is none.
    pub fn into_snapshot(self, now: Micros) -> Snapshot {
        let numbers = self.snapshot_without_bytes(now);
        Snapshot {
            outgoing: self.sender.buffer.ring.into_vec(),
            unread: self.receiver.stream.ring.into_vec(),
            ..numbers
        }
    }

    fn snapshot_without_bytes(&self, now: Micros) -> Snapshot {
        let standing = self.standing();
        Snapshot {
            send_unacknowledged: standing.send_unacknowledged,
            outgoing: Vec::new(),
            sent: standing
                .send_next
                .wrapping_sub(standing.send_unacknowledged) as usize,
            receive_next: standing.receive_next,
            unread: Vec::new(),
            window: standing.window,
            timestamp: self.clock.read(now),
        }
    }

    #[inline]
    pub fn on_segment(&mut self, segment: &Segment<'_>, now: Micros) -> Verdict {
        self.segments_received += 1;
        self.data_segments_received += u64::from(!segment.payload.is_empty());
        let start = widen(segment.header.sequence, self.receiver.stream.next());
        let arrival = Arrival {
            segment,
            span: start..start + segment.payload.len() as Position,
            ack: widen(segment.header.acknowledgement, self.sender.buffer.start()),
        };
        if !arrival.is_predicted(&self.sender, &self.receiver, &self.clock) {
            return self.on_unpredicted(&arrival, now);
        }
        self.take_header(&arrival, now);
        if !segment.payload.is_empty() {
            self.receiver.take_next(segment, &mut self.timers, now);
        }
        Verdict::Taken
    }

    #[cold]
    fn on_unpredicted(&mut self, arrival: &Arrival<'_>, now: Micros) -> Verdict {
        self.clock.forget_outdated_echo(now);
        let has_fin_arrived = self.stop_cause == Some(StopCause::Closing);
        match arrival.screen(&self.sender, &self.receiver, &self.clock, has_fin_arrived) {
            Finding::Acceptable => return self.take_acceptable(arrival, now),
            Finding::Rare(reason) => return self.leave_to_kernel(reason),
            Finding::Misplaced => self.receiver.report_irregular(&arrival.span),
            Finding::Challenged if now >= self.next_challenge_at => {
                self.next_challenge_at = now.saturating_add(CHALLENGE_INTERVAL);
                self.receiver.acks.demand();
            }
            Finding::Challenged | Finding::Ignored => {}
        }
        Verdict::Dropped
    }

    fn take_acceptable(&mut self, arrival: &Arrival<'_>, now: Micros) -> Verdict {
        let Arrival { segment, span, .. } = arrival;
        let has_fin = segment.header.flags.has_any(Flags::FIN);
        self.take_header(arrival, now);
        if span.is_empty() {
            if has_fin && span.end != self.receiver.stream.next() {
                self.receiver.acks.demand();
            }
        } else if self.receiver.is_next_and_fits(span) {
            self.receiver.take_next(segment, &mut self.timers, now);
        } else {
            self.receiver.take_irregular(span, segment.payload);
        }
        // A FIN beyond a hole is forgotten. The ACK of the repair tells the peer to repeat it.
        match has_fin && span.end == self.receiver.stream.next() {
            true => self.leave_to_kernel(StopCause::Closing),
            false => Verdict::Taken,
        }
    }

    #[inline(always)]
    fn take_header(&mut self, arrival: &Arrival<'_>, now: Micros) {
        let (segment, span, ack) = (arrival.segment, &arrival.span, arrival.ack);
        // The echo is from the oldest segment that the next ACK answers.
        let echoes_until = match self.clock.has_echo() {
            true => self.receiver.acknowledged,
            false => self.receiver.stream.next(),
        };
        if span.start <= echoes_until {
            self.clock.learn(&segment.header, now);
        }
        let unacknowledged = self.sender.buffer.start();
        if ack > unacknowledged || !span.is_empty() || self.unanswered_probes > 0 {
            self.unanswered_probes = 0;
            self.timers.start(Timer::Idle, now, self.patience.silence);
        }
        if ack >= unacknowledged {
            let (clock, timers) = (&self.clock, &mut self.timers);
            (self.sender).on_ack(segment, [span.start, ack], clock, timers, now);
        }
    }

    fn leave_to_kernel(&mut self, reason: StopCause) -> Verdict {
        self.stop_cause = Some(reason);
        Verdict::ForKernel
    }

    /// May be true when [`Self::poll_transmit`] has nothing, but only until that is called.
    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        self.sender.may_send || self.receiver.acks.is_due()
    }

    /// The next segment, which counts as sent.
    #[inline(always)]
    pub fn poll_transmit(&mut self, now: Micros) -> Option<Transmit<'_>> {
        let (sender, receiver) = (&mut self.sender, &mut self.receiver);
        // The peer ignores what a window probe acknowledges.
        let is_ack_first =
            receiver.owes_bare_ack() || (sender.is_window_probe_due() && receiver.acks.is_due());
        let polled = match is_ack_first {
            true => None,
            false => sender.poll(&mut self.timers, now),
        };
        let span = match polled {
            Some(span) => span,
            // An old sequence number draws an ACK.
            None if mem::take(&mut self.is_probe_due) => {
                sender.sent().start - 1..sender.sent().start - 1
            }
            None if receiver.acks.is_due() => sender.bare_sequence()..sender.bare_sequence(),
            None => return None,
        };
        let len = distance(span.start, span.end);
        let timestamps = self.clock.stamp(now);
        let header = Header {
            sequence: span.start as u32,
            acknowledgement: receiver.stream.next() as u32,
            flags: match len > 0 && span.end == sender.buffer.end() {
                true => Flags::ACK | Flags::PSH,
                false => Flags::ACK,
            },
            window: receiver.advertise(),
            timestamps,
            sacks: match receiver.has_sacks() {
                true => receiver.sacks(options::room_for_sacks(
                    timestamps.is_some(),
                    sender.mss - len,
                )),
                false => Sacks::new(),
            },
        };
        receiver.on_ack_sent(&mut self.timers);
        if len > 0 {
            receiver.acks.on_data_sent(now);
            self.data_segments_sent += 1;
        }
        self.segments_sent += 1;
        let payload = sender.buffer.bytes(&span);
        Some(Transmit { header, payload })
    }

    #[inline(always)]
    pub fn next_timeout(&self) -> Option<Micros> {
        self.timers.earliest()
    }

    /// Does nothing if it is called early.
    pub fn on_timeout(&mut self, now: Micros) {
        if self.timers.take_expired(Timer::DelayedAck, now) {
            self.receiver.acks.stop_delaying();
        }
        self.sender.on_timeout(&mut self.timers, now);
        if self.sender.is_window_probe_due() {
            self.receiver.acks.hasten();
        }
        if self.sender.recovery.timeouts >= self.patience.timeouts {
            self.stop_cause.get_or_insert(StopCause::Timeouts);
        }
        // With data in flight, either an ACK starts this timer again or the timeouts add up.
        if self.timers.take_expired(Timer::Idle, now) && self.sender.sent().is_empty() {
            self.on_silence(now);
        }
        let is_silent = !self.timers.is_running(Timer::Idle) && self.outgoing_len() == 0;
        if self.timers.take_expired(Timer::Keepalive, now) && is_silent {
            self.probe(now);
        }
    }

    /// A window that stays closed is left to the kernel, which knows when to give up.
    fn on_silence(&mut self, now: Micros) {
        match self.patience.when_idle {
            WhenIdle::Stay if self.outgoing_len() == 0 => {}
            WhenIdle::Probe { idle, .. } if self.outgoing_len() == 0 => {
                (self.timers).start(
                    Timer::Keepalive,
                    now,
                    idle.saturating_sub(self.patience.silence),
                );
            }
            _ => _ = self.stop_cause.get_or_insert(StopCause::Idle),
        }
    }

    fn probe(&mut self, now: Micros) {
        let WhenIdle::Probe {
            interval, count, ..
        } = self.patience.when_idle
        else {
            return;
        };
        if self.unanswered_probes >= count {
            self.stop_cause.get_or_insert(StopCause::Unreachable);
            return;
        }
        (self.unanswered_probes, self.is_probe_due) = (self.unanswered_probes + 1, true);
        self.receiver.acks.demand();
        self.timers.start(Timer::Keepalive, now, interval);
    }

    /// Once set it stays set, and the engine goes on working. A segment's reason replaces another.
    #[inline]
    pub fn stop_cause(&self) -> Option<StopCause> {
        self.stop_cause
    }

    /// As `TCP_QUICKACK`: a delayed ACK becomes due, and none is delayed until the next reply.
    pub fn acknowledge_now(&mut self) {
        self.receiver.acks.stop_delaying();
    }

    pub(super) fn demand_ack(&mut self) {
        self.receiver.acks.demand();
    }

    /// Pushes what is held back if `no_delay` is on or the cork comes off.
    pub fn set_options(&mut self, options: Options) {
        self.sender.set_options(options);
    }

    /// Up to `wanted` bytes of room, to be filled and then committed.
    #[inline]
    pub fn send_space(&mut self, wanted: usize) -> [&mut [u8]; 2] {
        self.sender.buffer.space(wanted)
    }

    /// Queues the first `len` bytes of the last [`Self::send_space`]. `more` is `MSG_MORE`.
    #[inline]
    pub fn commit(&mut self, len: usize, more: bool, now: Micros) {
        self.sender.commit(len, more);
        if len > 0 {
            self.timers.start(Timer::Idle, now, self.patience.silence);
        }
    }

    /// As in Linux, the free space has to be at least half of what is queued.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.sender.buffer.is_writable()
    }

    /// The bytes that are written and not acknowledged, as `SIOCOUTQ` counts them.
    #[inline]
    pub fn outgoing_len(&self) -> usize {
        self.sender.buffer.len()
    }

    #[inline]
    pub fn unsent_len(&self) -> usize {
        self.sender.unsent_len()
    }

    #[inline]
    pub fn unread(&self) -> [&[u8]; 2] {
        self.receiver.stream.unread()
    }

    #[inline]
    pub fn unread_len(&self) -> usize {
        self.receiver.stream.unread_len()
    }

    /// Drops bytes that have been read, which may make a window update due.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.receiver.consume(len);
    }

    pub fn gauges(&self) -> Gauges {
        self.sender.recovery.gauges()
    }

    #[inline(always)]
    pub fn totals(&self) -> Totals {
        let recovery = &self.sender.recovery;
        Totals {
            bytes_acknowledged: self.sender.buffer.start().abs_diff(self.send_origin),
            bytes_received: self.receiver.stream.next().abs_diff(self.receive_origin),
            segments_sent: self.segments_sent,
            segments_received: self.segments_received,
            data_segments_sent: self.data_segments_sent,
            data_segments_received: self.data_segments_received,
            retransmissions: recovery.retransmissions,
            congestion_window: recovery.cubic.window() as u32,
        }
    }
}
