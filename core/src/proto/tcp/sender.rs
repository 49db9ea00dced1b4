//! The sending side: the peer's window, and when a short segment is worth sending.

use std::mem;

use super::recovery::{Feedback, Recovery};
use super::segment::{LARGEST_SCALE, LARGEST_WINDOW};
use super::send_buffer::SendBuffer;
use super::sequence::{Position, SeqRange, distance, widen};
use super::time::MILLISECOND;
use super::timers::{Timer, Timers};
use super::timestamps::TimestampClock;
use super::{Micros, Options, Segment, Snapshot, Terms};

const LONGEST_CORK: Micros = 200 * MILLISECOND;
/// What an IPv4 packet holds beside the longest TCP header.
const LARGEST_MSS: usize = 65_455;

#[derive(Debug)]
pub(super) struct Sender {
    pub buffer: SendBuffer,
    pub recovery: Recovery,
    pub mss: usize,
    /// Whether [`Self::poll`] is worth calling.
    pub may_send: bool,
    /// The end of all that has ever been sent.
    next: Position,
    scale: u8,
    /// From the buffer's start.
    pub window: usize,
    pub largest_window: usize,
    /// The peer's sequence number that came with the window.
    pub window_sequence: Position,
    options: Options,
    /// The last write said that more would follow.
    expects_more: bool,
    /// What lies before this goes out even in a short segment.
    pushed_until: Position,
    last_short_end: Position,
    window_probes: u8,
    is_window_probe_due: bool,
}

impl Sender {
    /// Takes the snapshot's outgoing bytes.
    pub fn new(
        terms: &Terms,
        snapshot: &mut Snapshot,
        options: Options,
        timers: &mut Timers,
        now: Micros,
    ) -> Self {
        let start = Position::from(snapshot.send_unacknowledged);
        let outgoing = mem::take(&mut snapshot.outgoing);
        let next = start + snapshot.sent.min(outgoing.len()).min(LARGEST_WINDOW) as Position;
        let mss = usize::from(terms.mss).clamp(1, LARGEST_MSS);
        let window = (snapshot.window.snd_wnd as usize).min(LARGEST_WINDOW);
        let receive_next = Position::from(snapshot.receive_next);
        Self {
            may_send: !outgoing.is_empty(),
            buffer: SendBuffer::new(start, outgoing, terms.send_buffer),
            recovery: Recovery::new(terms, start..next, mss, timers, now),
            mss,
            next,
            scale: terms.send_scale.min(LARGEST_SCALE),
            window,
            largest_window: (snapshot.window.max_window as usize).clamp(window, LARGEST_WINDOW),
            window_sequence: widen(snapshot.window.snd_wl1, receive_next).min(receive_next),
            options,
            expects_more: false,
            pushed_until: start,
            last_short_end: start,
            window_probes: 0,
            is_window_probe_due: false,
        }
    }

    /// What is sent and not acknowledged.
    #[inline(always)]
    pub fn sent(&self) -> SeqRange {
        self.buffer.start()..self.next
    }

    #[inline(always)]
    pub fn unsent_len(&self) -> usize {
        distance(self.next, self.buffer.end())
    }

    /// The sequence number of a segment without data, which has to be inside a shrunken window.
    #[inline]
    pub fn bare_sequence(&self) -> Position {
        let is_only_rounding = distance(self.window_end(), self.next) >> self.scale == 0;
        if is_only_rounding {
            self.next
        } else {
            self.window_end()
        }
    }

    #[inline(always)]
    fn window_end(&self) -> Position {
        self.buffer.start() + self.window as Position
    }

    #[inline(always)]
    pub fn commit(&mut self, len: usize, more: bool) {
        self.buffer.commit(len);
        self.expects_more = more;
        self.mark_ready();
    }

    pub fn set_options(&mut self, options: Options) {
        if options.no_delay || (self.options.cork && !options.cork) {
            self.pushed_until = self.buffer.end();
        }
        self.options = options;
        self.mark_ready();
    }

    #[inline(always)]
    fn mark_ready(&mut self) {
        self.may_send = self.unsent_len() > 0 || self.recovery.has_repairs();
    }

    /// Takes the window and the acknowledgements of a segment whose `ack` is within `sent()`.
    #[inline(always)]
    pub fn on_ack(
        &mut self,
        segment: &Segment<'_>,
        [sequence, ack]: [Position; 2],
        clock: &TimestampClock,
        timers: &mut Timers,
        now: Micros,
    ) {
        let header = &segment.header;
        let acknowledged = self.buffer.start()..ack;
        let window = usize::from(header.window) << self.scale;
        let is_duplicate =
            acknowledged.is_empty() && segment.payload.is_empty() && window == self.window;
        if !acknowledged.is_empty()
            || sequence > self.window_sequence
            || (sequence == self.window_sequence && (window > self.window || window == 0))
        {
            (self.window, self.window_sequence) = (window, sequence);
            self.largest_window = self.largest_window.max(window);
        }
        self.buffer.release(ack);
        let arrived_at = now.saturating_sub(segment.waited);
        let feedback = Feedback {
            acknowledged,
            sent_end: self.next,
            sacks: &header.sacks,
            is_duplicate,
            arrived_at,
        };
        let echoed_rtt = || clock.round_trip(header, arrived_at);
        self.recovery
            .on_feedback(&feedback, echoed_rtt, timers, now);
        self.mark_ready();
    }

    /// What to send next, which then counts as sent. An empty span is a probe of a closed window.
    #[inline(always)]
    pub fn poll(&mut self, timers: &mut Timers, now: Micros) -> Option<SeqRange> {
        if !self.may_send {
            return None;
        }
        let span = match self.recovery.has_repairs() {
            true => self.poll_repair(timers, now),
            false => self.poll_new_data(timers, now),
        };
        match span {
            Some(_) => self.mark_ready(),
            None => self.may_send = false,
        }
        span
    }

    #[cold]
    fn poll_repair(&mut self, timers: &mut Timers, now: Micros) -> Option<SeqRange> {
        if !self.recovery.is_tail_probe_due() {
            return self.recovery.retransmit(self.sent(), timers, now);
        }
        let new = self.next..self.next + self.sendable_len() as Position;
        self.next = new.end;
        let probe = self.recovery.probe_tail(new, timers, now);
        probe.or_else(|| self.poll_new_data(timers, now))
    }

    #[inline(always)]
    fn poll_new_data(&mut self, timers: &mut Timers, now: Micros) -> Option<SeqRange> {
        let (unsent, len) = (self.unsent_len(), self.sendable_len());
        if unsent == 0 || !self.recovery.has_room() {
            return None;
        }
        let span = self.next..self.next + len as Position;
        if len < self.mss {
            let may_go = match len == unsent {
                true => self.may_send_tail(timers, now),
                false => self.may_fill_small_window(len, timers, now),
            };
            if !may_go {
                return None;
            }
            if len == 0 {
                // An old sequence number makes the peer answer with its window.
                return Some(self.next - 1..self.next - 1);
            }
            self.last_short_end = span.end;
        }
        self.next = span.end;
        (self.window_probes, self.is_window_probe_due) = (0, false);
        timers.stop(Timer::Persist);
        timers.stop(Timer::Cork);
        self.recovery.on_new_data(span.clone(), timers, now);
        Some(span)
    }

    #[inline(always)]
    fn sendable_len(&self) -> usize {
        distance(self.next, self.window_end().min(self.buffer.end())).min(self.mss)
    }

    #[inline(always)]
    fn may_send_tail(&self, timers: &mut Timers, now: Micros) -> bool {
        if self.next < self.pushed_until {
            return true;
        }
        // A cork on a buffer that it has filled would wait for bytes that cannot be written.
        let may_grow = self.buffer.is_writable() || !self.sent().is_empty();
        if (self.options.cork || self.expects_more) && may_grow {
            timers.start_unless_running(Timer::Cork, now, LONGEST_CORK);
            return false;
        }
        // Nagle's rule as Minshall refined it: one short segment in flight at a time.
        self.options.no_delay || self.last_short_end <= self.buffer.start()
    }

    /// Avoids the silly window syndrome (RFC 9293, 3.8.6.2.1).
    #[cold]
    fn may_fill_small_window(&mut self, len: usize, timers: &mut Timers, now: Micros) -> bool {
        if len > 0 && len >= self.largest_window / 2 {
            return true;
        }
        if !self.sent().is_empty() {
            return false;
        }
        let delay = self.recovery.rtt.doubled_timeout(self.window_probes);
        timers.start_unless_running(Timer::Persist, now, delay);
        mem::take(&mut self.is_window_probe_due)
    }

    #[inline(always)]
    pub fn is_window_probe_due(&self) -> bool {
        self.is_window_probe_due
    }

    pub fn on_timeout(&mut self, timers: &mut Timers, now: Micros) {
        self.recovery.on_timeout(self.next, timers, now);
        if timers.take_expired(Timer::Cork, now) {
            self.pushed_until = self.buffer.end();
        }
        if timers.take_expired(Timer::Persist, now) {
            self.window_probes = self.window_probes.saturating_add(1);
            self.is_window_probe_due = true;
        }
        self.mark_ready();
    }
}
