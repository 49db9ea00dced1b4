//! How much may be in flight, and what has to be sent again.

use super::cubic::{Cubic, MOST_SEGMENTS};
use super::rtt::{Rtt, SHORTEST_TIMEOUT};
use super::scoreboard::{Arrivals, History, Scoreboard};
use super::sequence::{Position, SeqRange, widen};
use super::time::MILLISECOND;
use super::timers::{Timer, Timers};
use super::{Gauges, Micros, SackBlock, Terms};

const DUPLICATE_THRESHOLD: usize = 3;
const TAIL_PROBE_SLACK: Micros = 2 * MILLISECOND;

/// What a segment says about the data that we have sent.
pub(super) struct Feedback<'a> {
    /// What it is the first to acknowledge, which may be nothing.
    pub acknowledged: SeqRange,
    pub sent_end: Position,
    pub sacks: &'a [SackBlock],
    /// It has no data, acknowledges nothing new and leaves the window as it was.
    pub is_duplicate: bool,
    pub arrived_at: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    FastRecovery,
    AfterTimeout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TailProbe {
    /// No round trip has been measured since the last one, so its delay may be too short.
    Spent,
    Ready,
    Due,
}

#[derive(Debug)]
pub(super) struct Recovery {
    pub rtt: Rtt,
    pub cubic: Cubic,
    pub retransmissions: u64,
    /// In a row, with nothing acknowledged in between.
    pub timeouts: u8,
    first_timeout: Micros,
    scoreboard: Scoreboard,
    has_sack: bool,
    phase: Phase,
    /// The phase ends when this is acknowledged.
    phase_end: Position,
    /// Without SACK, each duplicate ACK stands for some segment that has left the network.
    duplicates: usize,
    /// Needless retransmissions after a timeout cause duplicates up to here (RFC 6582).
    distrusted_until: Position,
    /// The next retransmission does not wait for the congestion window.
    is_repair_urgent: bool,
    tail_probe: TailProbe,
    /// The end of a segment that was repeated as a probe, until we know whether it was lost.
    probed_end: Option<Position>,
    /// What was sent before this tested the congestion window.
    window_used_until: Position,
    last_sent_at: Micros,
}

impl Recovery {
    pub fn new(
        terms: &Terms,
        sent: SeqRange,
        mss: usize,
        timers: &mut Timers,
        now: Micros,
    ) -> Self {
        let mut scoreboard = Scoreboard::default();
        for start in sent.clone().step_by(mss) {
            let end = sent.end.min(start + mss as Position);
            scoreboard.push(start..end, History::Inherited, now);
        }
        let recovery = Self {
            rtt: Rtt::new(terms.rtt, terms.rtt_variance),
            cubic: Cubic::new(terms.congestion_window, terms.slow_start_threshold),
            retransmissions: 0,
            timeouts: 0,
            first_timeout: 0,
            scoreboard,
            has_sack: terms.sack,
            phase: Phase::Open,
            phase_end: sent.start,
            duplicates: 0,
            distrusted_until: sent.start - 1,
            is_repair_urgent: false,
            tail_probe: TailProbe::Ready,
            probed_end: None,
            window_used_until: sent.start,
            last_sent_at: now,
        };
        recovery.restart_timers(timers, now);
        recovery
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.in_flight() < self.cubic.window() && self.scoreboard.len() < MOST_SEGMENTS
    }

    #[inline(always)]
    pub fn has_repairs(&self) -> bool {
        self.scoreboard.has_lost() || self.is_tail_probe_due()
    }

    #[inline(always)]
    pub fn is_tail_probe_due(&self) -> bool {
        self.tail_probe == TailProbe::Due
    }

    #[inline(always)]
    fn in_flight(&self) -> usize {
        self.scoreboard.in_flight().saturating_sub(self.duplicates)
    }

    #[inline(always)]
    pub fn on_new_data(&mut self, span: SeqRange, timers: &mut Timers, now: Micros) {
        let (silence, timeout) = (now.saturating_sub(self.last_sent_at), self.rtt.timeout());
        if silence > timeout && self.scoreboard.len() == 0 {
            self.cubic.restart_after_idle(silence / timeout);
        }
        self.scoreboard.push(span.clone(), History::SentOnce, now);
        self.note_sending(span.end, now);
        timers.start_unless_running(Timer::Retransmission, now, timeout);
        self.schedule_tail_probe(timers, now);
    }

    /// The first lost segment, if it may go now. It then counts as sent.
    pub fn retransmit(
        &mut self,
        sent: SeqRange,
        timers: &mut Timers,
        now: Micros,
    ) -> Option<SeqRange> {
        if !self.is_repair_urgent && self.in_flight() >= self.cubic.window() {
            return None;
        }
        let span = self.scoreboard.repeat_first_lost(now)?;
        self.is_repair_urgent = false;
        self.retransmissions += 1;
        self.note_sending(sent.end, now);
        if span.start == sent.start {
            self.restart_timers(timers, now);
        }
        Some(span)
    }

    /// Sends the probe that is due: new data if there is some, or else the last segment again.
    pub fn probe_tail(
        &mut self,
        new: SeqRange,
        timers: &mut Timers,
        now: Micros,
    ) -> Option<SeqRange> {
        self.tail_probe = TailProbe::Spent;
        if !new.is_empty() {
            self.on_new_data(new.clone(), timers, now);
            return Some(new);
        }
        let span = self.scoreboard.repeat_last(now)?;
        self.probed_end = Some(span.end);
        self.retransmissions += 1;
        Some(span)
    }

    #[inline(always)]
    fn note_sending(&mut self, sent_end: Position, now: Micros) {
        self.last_sent_at = now;
        if self.cubic.is_used_by(self.in_flight()) {
            self.window_used_until = sent_end;
        }
    }

    /// `echoed_rtt` is the round trip according to the timestamps.
    #[inline(always)]
    pub fn on_feedback(
        &mut self,
        feedback: &Feedback<'_>,
        echoed_rtt: impl FnOnce() -> Option<Micros>,
        timers: &mut Timers,
        now: Micros,
    ) {
        let SeqRange { start, end } = feedback.acknowledged;
        let mut arrivals = self
            .scoreboard
            .acknowledge(end, self.rtt.least(), feedback.arrived_at);
        let has_dsack = !feedback.sacks.is_empty() && self.take_sacks(feedback, &mut arrivals);
        // Timestamps are coarse, so they only serve to end a backoff.
        let needs_echo = start < end && self.rtt.is_backed_off();
        if let Some(sample) = arrivals.rtt().or_else(|| needs_echo.then(echoed_rtt)?) {
            self.rtt.add_sample(sample);
            self.tail_probe = TailProbe::Ready;
        }
        let was_repairing = self.phase == Phase::FastRecovery;
        if self.phase != Phase::Open
            || !self.scoreboard.is_orderly()
            || self.probed_end.is_some()
            || self.duplicates > 0
            || feedback.is_duplicate
        {
            self.judge_tail_probe(feedback, has_dsack);
            self.look_for_losses(feedback, arrivals.count, timers, now);
        }
        if start < self.window_used_until && !was_repairing && self.phase != Phase::FastRecovery {
            if let Some(sample) = arrivals.rtt() {
                self.cubic.watch_delay(sample, self.rtt.least());
            }
            self.cubic.grow(arrivals.count, self.rtt.smoothed(), now);
        }
        if start < end {
            self.timeouts = 0;
            self.restart_timers(timers, now);
        }
    }

    /// Returns whether the first block reports a segment that arrived twice (RFC 2883).
    fn take_sacks(&mut self, feedback: &Feedback<'_>, arrivals: &mut Arrivals) -> bool {
        if !self.has_sack {
            return false;
        }
        let acknowledged = feedback.acknowledged.end;
        let widened =
            |block: &SackBlock| widen(block.start, acknowledged)..widen(block.end, acknowledged);
        let mut blocks = feedback.sacks.iter().map(widened);
        for block in blocks.clone() {
            if acknowledged < block.start && block.end <= feedback.sent_end {
                self.scoreboard.sack(block, arrivals);
            }
        }
        let has_dsack = match (blocks.next(), blocks.next()) {
            (Some(first), _) if first.start < acknowledged => true,
            (Some(first), Some(second)) => second.start <= first.start && first.end <= second.end,
            _ => false,
        };
        if has_dsack && self.probed_end.is_none() {
            self.scoreboard.rack.on_needless_retransmission();
        }
        has_dsack
    }

    /// A repeated tail that did not arrive twice has repaired a loss (RFC 8985, 7.4).
    fn judge_tail_probe(&mut self, feedback: &Feedback<'_>, has_dsack: bool) {
        let acknowledged = feedback.acknowledged.end;
        let Some(end) = self.probed_end.filter(|&end| end <= acknowledged) else {
            return;
        };
        if has_dsack || (feedback.is_duplicate && feedback.sacks.is_empty()) {
            self.probed_end = None;
        } else if end < acknowledged {
            self.probed_end = None;
            self.cubic.reduce();
        }
    }

    fn look_for_losses(
        &mut self,
        feedback: &Feedback<'_>,
        arrived: usize,
        timers: &mut Timers,
        now: Micros,
    ) {
        if feedback.acknowledged.end >= self.phase_end {
            self.phase = Phase::Open;
        }
        if self.scoreboard.has_peer_reneged() {
            self.scoreboard.lose_all(true);
        }
        match self.has_sack {
            true => self.detect_by_time(timers, now),
            false => self.detect_by_duplicates(feedback, arrived),
        }
        self.begin_recovery_if_lost(feedback.sent_end, timers);
    }

    fn detect_by_time(&mut self, timers: &mut Timers, now: Micros) {
        let is_evident =
            self.phase != Phase::Open || self.scoreboard.sacked() >= DUPLICATE_THRESHOLD;
        let allowance = self.scoreboard.rack.allowance(&self.rtt, is_evident);
        match self.scoreboard.detect_losses(allowance, now) {
            Some(wait) => timers.start(Timer::Reordering, now, wait),
            None => timers.stop(Timer::Reordering),
        }
    }

    /// NewReno (RFC 6582).
    fn detect_by_duplicates(&mut self, feedback: &Feedback<'_>, arrived: usize) {
        self.scoreboard.forget_repeats();
        let has_advanced = !feedback.acknowledged.is_empty();
        if has_advanced && self.phase == Phase::FastRecovery {
            self.duplicates = self.duplicates.saturating_sub(arrived.saturating_sub(1));
            self.scoreboard.lose_first();
            self.is_repair_urgent = true;
        } else if has_advanced {
            self.duplicates = 0;
        } else if feedback.is_duplicate && feedback.acknowledged.end > self.distrusted_until {
            self.duplicates = (self.duplicates + 1).min(self.scoreboard.len());
            if self.phase == Phase::Open && self.duplicates >= DUPLICATE_THRESHOLD {
                self.scoreboard.lose_first();
            }
        }
    }

    fn begin_recovery_if_lost(&mut self, sent_end: Position, timers: &mut Timers) {
        if self.phase == Phase::Open && self.scoreboard.has_lost() {
            self.cubic.reduce();
            self.enter(Phase::FastRecovery, sent_end, timers);
        }
    }

    fn enter(&mut self, phase: Phase, sent_end: Position, timers: &mut Timers) {
        (self.phase, self.phase_end) = (phase, sent_end);
        (self.tail_probe, self.probed_end) = (TailProbe::Spent, None);
        self.is_repair_urgent = true;
        timers.stop(Timer::TailProbe);
    }

    pub fn gauges(&self) -> Gauges {
        Gauges {
            rtt: self.rtt.smoothed(),
            rtt_variance: self.rtt.variance(),
            retransmission_timeout: self.rtt.timeout(),
            timeouts: self.timeouts,
            stalled_since: (self.timeouts > 0).then_some(self.first_timeout),
            unacknowledged: self.scoreboard.len() as u32,
            sacked: self.scoreboard.sacked() as u32,
            slow_start_threshold: self.cubic.threshold(),
        }
    }

    pub fn on_timeout(&mut self, sent_end: Position, timers: &mut Timers, now: Micros) {
        if timers.take_expired(Timer::Reordering, now) {
            self.detect_by_time(timers, now);
            self.begin_recovery_if_lost(sent_end, timers);
        }
        if timers.take_expired(Timer::TailProbe, now) {
            self.tail_probe = TailProbe::Due;
            self.restart_timers(timers, now);
        }
        if timers.take_expired(Timer::Retransmission, now) {
            if self.phase == Phase::Open {
                self.cubic.reduce();
            }
            self.cubic.collapse();
            self.scoreboard.lose_all(false);
            (self.duplicates, self.distrusted_until) = (0, sent_end);
            self.enter(Phase::AfterTimeout, sent_end, timers);
            if self.timeouts == 0 {
                self.first_timeout = now;
            }
            self.timeouts = self.timeouts.saturating_add(1);
            self.rtt.back_off();
            self.restart_timers(timers, now);
        }
    }

    #[inline(always)]
    fn restart_timers(&self, timers: &mut Timers, now: Micros) {
        timers.stop(Timer::TailProbe);
        if self.scoreboard.len() == 0 {
            timers.stop(Timer::Retransmission);
        } else {
            timers.start(Timer::Retransmission, now, self.rtt.timeout());
            self.schedule_tail_probe(timers, now);
        }
    }

    #[inline(always)]
    fn schedule_tail_probe(&self, timers: &mut Timers, now: Micros) {
        let is_ready = self.tail_probe == TailProbe::Ready && self.probed_end.is_none();
        if self.has_sack && is_ready && self.phase == Phase::Open {
            // The peer may delay the ACK of a lone segment.
            let slack = match self.scoreboard.len() {
                1 => SHORTEST_TIMEOUT,
                _ => TAIL_PROBE_SLACK,
            };
            let latest = timers.remaining(Timer::Retransmission, now);
            let delay = (2 * self.rtt.smoothed() + slack).min(latest);
            timers.start(Timer::TailProbe, now, delay);
        }
    }
}
