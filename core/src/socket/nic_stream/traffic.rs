//! Whether a flow to another host is worth borrowing: busy enough, and not bulk.
//!
//! A ring pays for each segment, and the kernel, with segmentation offload, for each burst.

use std::mem;

use crate::config;
use crate::proto::tcp::Totals;
use crate::socket::state::{Direction, EachWay};
use crate::sys::tcp_info::TcpInfo;

/// A borrow and its give-back cost about as much as this many times ACCEL_BORROW_AFTER's default
/// number of calls save.
const PATIENCE: u32 = 8;
const LONGEST_PAUSE: u32 = 1 << 16;
/// A borrow that has served this many calls has paid for itself many times over.
const WORTHWHILE_CALLS: u64 = 4096;
/// A sample has this many calls or this many bytes.
const SAMPLE_CALLS: u64 = 64;
const SAMPLE_BYTES: u64 = 1 << 20;
const FEWEST_SEGMENTS: u32 = 32;

/// Bytes and segments on the wire so far.
#[derive(Clone, Copy, Default)]
pub struct Wire(EachWay<(u64, u32)>);

impl From<&TcpInfo> for Wire {
    fn from(info: &TcpInfo) -> Self {
        let received = (info.bytes_received, info.segments_received);
        Self(EachWay([received, (info.bytes_acked, info.segments_sent)]))
    }
}

impl From<Totals> for Wire {
    fn from(totals: Totals) -> Self {
        Self(EachWay([
            (totals.bytes_received, totals.segments_received as u32),
            (totals.bytes_acknowledged, totals.segments_sent as u32),
        ]))
    }
}

/// The gap between these two keeps a flow from going back and forth.
#[derive(Clone, Copy)]
pub enum SegmentsPerCall {
    ToBorrow = 2,
    ToKeep = 3,
}

#[derive(Default)]
pub struct Traffic {
    /// Of the calls in this sample that moved any.
    bytes: EachWay<u64>,
    calls: EachWay<u64>,
    wire: Wire,
    calls_on_ring: u64,
    /// The calls that the last setback put the next borrow off by.
    pause: u32,
}

impl Traffic {
    /// How many calls to wait before the first borrow.
    pub fn usual_pause() -> u32 {
        config::current().borrow_after.saturating_mul(PATIENCE)
    }

    #[inline]
    pub fn note_call(&mut self, direction: Direction, bytes: usize) {
        self.bytes[direction] += bytes as u64;
        self.calls[direction] += u64::from(bytes > 0);
    }

    #[inline]
    pub fn has_sample(&self) -> bool {
        self.calls.total() >= SAMPLE_CALLS || self.bytes.total() >= SAMPLE_BYTES
    }

    /// Judges the sample, and starts the next.
    pub fn is_bulk(&mut self, wire: Wire, mss: u16, most: SegmentsPerCall) -> bool {
        let (bytes, calls) = (mem::take(&mut self.bytes), mem::take(&mut self.calls));
        let (before, mss) = (mem::replace(&mut self.wire, wire), u64::from(mss));
        self.calls_on_ring += calls.total();
        [Direction::Receive, Direction::Send]
            .into_iter()
            .any(|way| {
                let carried = wire.0[way].0.saturating_sub(before.0[way].0);
                let segments = wire.0[way].1.wrapping_sub(before.0[way].1);
                // Small calls can feed a saturated stream too.
                let are_full =
                    segments >= FEWEST_SEGMENTS && 100 * carried >= 98 * mss * u64::from(segments);
                are_full || bytes[way] > most as u64 * mss * calls[way]
            })
    }

    /// Called when the flow changes hands, since its new carrier counts from nothing.
    pub fn start_afresh(&mut self) {
        *self = Self {
            pause: self.pause,
            ..Self::default()
        };
    }

    /// How many calls to wait after a give-back, which is more each time that it came soon.
    pub fn pause_after_borrow(&mut self) -> u32 {
        if self.calls_on_ring >= WORTHWHILE_CALLS {
            self.pause = 0;
        }
        match Self::usual_pause() {
            0 => 0,
            _ => self.pause_after_setback(),
        }
    }

    pub fn pause_after_setback(&mut self) -> u32 {
        let doubled = (2 * self.pause).clamp(SAMPLE_CALLS as u32, LONGEST_PAUSE);
        self.pause = doubled.max(Self::usual_pause().min(LONGEST_PAUSE));
        self.pause.max(Self::usual_pause())
    }
}

impl EachWay<u64> {
    #[inline]
    fn total(&self) -> u64 {
        self.0[0] + self.0[1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MSS: u16 = 1448;

    /// A sample of sends of one size, which left in segments of another.
    fn is_bulk(call: usize, segment: u64, most: SegmentsPerCall) -> bool {
        let mut traffic = Traffic::default();
        (0..1000).for_each(|_| traffic.note_call(Direction::Send, call));
        let bytes = 1000 * call as u64;
        let wire = Wire(EachWay([(0, 0), (bytes, (bytes / segment) as u32)]));
        traffic.has_sample() && traffic.is_bulk(wire, MSS, most)
    }

    #[test]
    fn large_calls_and_saturated_streams_are_bulk() {
        use SegmentsPerCall::{ToBorrow, ToKeep};
        assert!(!is_bulk(64, 64, ToBorrow));
        assert!(!is_bulk(1400, 1400, ToBorrow));
        assert!(is_bulk(64, MSS.into(), ToKeep));
        assert!(is_bulk(128 << 10, 1440, ToKeep));
        assert!(is_bulk(3600, 1200, ToBorrow) && !is_bulk(3600, 1200, ToKeep));
    }
}
