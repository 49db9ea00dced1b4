//! The receiving side: our window, and what our ACKs say.

use std::mem;

use super::ack_policy::{AckPolicy, Load};
use super::reassembly::Reassembly;
use super::segment::{LARGEST_SCALE, LARGEST_WINDOW};
use super::sequence::{Position, SeqRange, distance, widen};
use super::timers::Timers;
use super::{Flags, Micros, SackBlock, Sacks, Segment, Snapshot, Terms};

#[derive(Debug)]
pub(super) struct Receiver {
    pub stream: Reassembly,
    pub acks: AckPolicy,
    /// What our last segment acknowledged.
    pub acknowledged: Position,
    /// The furthest that we have ever let the peer send.
    pub window_end: Position,
    limit: usize,
    /// Rounding the window up to its scale may fill the buffer beyond its limit, but only to here.
    ceiling: usize,
    scale: u8,
    largest_window: usize,
    /// Less free space than this is not offered, against the silly window syndrome.
    smallest_window: usize,
    full_len: usize,
    merged_len: usize,
    has_sack: bool,
    /// Bytes that arrived twice, for the next ACK to report (RFC 2883).
    arrived_twice: Option<SeqRange>,
    /// ACKs that have to go without data: it would leave no room for SACK blocks, and a peer
    /// without SACK would not count them as duplicates.
    bare_acks: u8,
}

impl Receiver {
    /// Takes the snapshot's unread bytes.
    pub fn new(terms: &Terms, snapshot: &mut Snapshot) -> Self {
        let scale = terms.receive_scale.min(LARGEST_SCALE);
        let limit = terms.receive_buffer.clamp(2 << scale, LARGEST_WINDOW);
        let widest = usize::from(u16::MAX) << scale;
        let largest_window = limit.min(widest) >> scale << scale;
        let next = Position::from(snapshot.receive_next);
        let acknowledged =
            widen(snapshot.window.rcv_wup, next).clamp(next - widest as Position, next);
        let offered =
            distance(next, acknowledged + Position::from(snapshot.window.rcv_wnd)).min(widest);
        let ceiling = limit.max(snapshot.unread.len() + offered).saturating_mul(2);
        let mut receiver = Self {
            stream: Reassembly::new(mem::take(&mut snapshot.unread), next, ceiling),
            acks: AckPolicy::new(acknowledged < next),
            acknowledged,
            window_end: next + offered as Position,
            limit,
            ceiling,
            scale,
            largest_window,
            smallest_window: usize::from(terms.receive_mss).min(largest_window / 2),
            full_len: terms.receive_mss.into(),
            merged_len: 2 * usize::from(terms.receive_mss.max(terms.mss)),
            has_sack: terms.sack,
            arrived_twice: None,
            bare_acks: 0,
        };
        // The peer may be waiting for a window that no later read would announce.
        if offered <= receiver.smallest_window {
            receiver.announce_room();
        }
        receiver
    }

    #[inline(always)]
    pub fn is_next_and_fits(&self, span: &SeqRange) -> bool {
        span.start == self.stream.next() && span.end <= self.window_end && !self.stream.has_holes()
    }

    /// Takes a segment with data for which [`Self::is_next_and_fits`] holds.
    #[inline(always)]
    pub fn take_next(&mut self, segment: &Segment<'_>, timers: &mut Timers, now: Micros) {
        self.stream.append(segment.payload);
        let load = match segment.payload.len() {
            len if len >= self.merged_len => Load::Merged,
            len if len < self.full_len || segment.header.flags.has_any(Flags::PSH) => Load::Tail,
            _ => Load::Full,
        };
        self.acks.on_data_in_order(load, timers, now);
    }

    /// Takes what is new and inside the window of any other segment with data.
    pub fn take_irregular(&mut self, span: &SeqRange, payload: &[u8]) {
        self.report_irregular(span);
        let next = self.stream.next();
        let (start, end) = (span.start.max(next), span.end.min(self.window_end));
        if start < end {
            let wanted = distance(span.start, start)..distance(span.start, end);
            self.stream.insert(start, &payload[wanted]);
        }
        if self.stream.next() > next {
            self.bare_acks = self.stream.has_holes().into();
        }
    }

    /// Has data that is early, late or beyond the window acknowledged at once.
    pub fn report_irregular(&mut self, span: &SeqRange) {
        self.acks.stop_delaying();
        self.acks.demand();
        if self.has_sack {
            self.arrived_twice = self.stream.known_start_of(span);
            self.bare_acks = 1;
        } else if span.start > self.stream.next() {
            // An ACK that was being delayed is no duplicate, so it does not count.
            let is_behind = self.acknowledged < self.stream.next();
            self.bare_acks = self.bare_acks.max(is_behind.into()).saturating_add(1);
        }
    }

    #[inline(always)]
    pub fn owes_bare_ack(&self) -> bool {
        self.bare_acks > 0
    }

    #[inline(always)]
    pub fn consume(&mut self, len: usize) {
        self.stream.consume(len);
        self.announce_room();
    }

    /// As in Linux, a window is worth a segment of its own when it at least doubles.
    #[inline(always)]
    fn announce_room(&mut self) {
        let doubled = self.offered() * 2;
        if doubled <= self.largest_window && self.affordable() >= doubled.max(1) {
            self.acks.demand();
        }
    }

    #[inline(always)]
    fn offered(&self) -> usize {
        distance(self.stream.next(), self.window_end)
    }

    #[inline(always)]
    fn affordable(&self) -> usize {
        let free = self.limit.saturating_sub(self.stream.unread_len());
        let window = free.min(self.largest_window) >> self.scale << self.scale;
        if window >= self.smallest_window {
            window
        } else {
            0
        }
    }

    /// The window field of a segment that is about to go.
    #[inline(always)]
    pub fn advertise(&mut self) -> u16 {
        let (offered, unit) = (self.offered(), 1 << self.scale);
        let mut kept = (offered + unit - 1) >> self.scale;
        if self.stream.unread_len() + (kept << self.scale) > self.ceiling {
            // Tiny segments could push the edge on for ever. What was offered is still accepted.
            kept = offered >> self.scale;
        }
        // An ACK that opens the window does not count as a duplicate.
        let is_duplicate =
            !self.has_sack && self.bare_acks > 0 && self.acknowledged == self.stream.next();
        let units = match is_duplicate {
            true => kept,
            false => kept.max(self.affordable() >> self.scale),
        };
        let end = self.stream.next() + (units << self.scale) as Position;
        self.window_end = self.window_end.max(end);
        units as u16
    }

    #[inline(always)]
    pub fn has_sacks(&self) -> bool {
        self.has_sack && (self.stream.has_holes() || self.arrived_twice.is_some())
    }

    #[cold]
    pub fn sacks(&mut self, most: usize) -> Sacks {
        let arrived_twice = self.arrived_twice.take().into_iter();
        let spans = arrived_twice.chain(self.stream.recent_islands());
        let block = |span: SeqRange| SackBlock {
            start: span.start as u32,
            end: span.end as u32,
        };
        spans.take(most).map(block).collect()
    }

    #[inline(always)]
    pub fn on_ack_sent(&mut self, timers: &mut Timers) {
        self.acknowledged = self.stream.next();
        self.acks.on_ack_sent(timers);
        if self.bare_acks > 0 {
            self.bare_acks -= 1;
            if self.bare_acks > 0 {
                self.acks.demand();
            }
        }
    }
}
