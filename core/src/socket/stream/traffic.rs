//! Whether a flow to another host is worth borrowing: busy enough, and not bulk.
//!
//! A ring pays for each segment, and the kernel, with segmentation offload, for each burst.

use std::mem;

use crate::config;
use crate::fd::{Direction, EachWay};
use crate::proto::tcp::Totals;
use crate::sys::tcp_info::TcpInfo;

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

/// It starts afresh whenever the flow changes hands, as its carrier's counts do.
#[derive(Default)]
pub struct Traffic {
    /// Of the calls in this sample that moved any.
    bytes: EachWay<u64>,
    calls: EachWay<u64>,
    wire: Wire,
    sampled_calls: u64,
}

impl Traffic {
    #[inline]
    pub fn note_call(&mut self, direction: Direction, bytes: usize) {
        self.bytes[direction] += bytes as u64;
        self.calls[direction] += u64::from(bytes > 0);
    }

    #[inline]
    pub fn has_sample(&self) -> bool {
        total(self.calls) >= SAMPLE_CALLS || total(self.bytes) >= SAMPLE_BYTES
    }

    /// Starts the next sample, and says whether this one rules out a borrow as bulk.
    pub fn end_sample(&mut self, wire: Wire, mss: u16, most: SegmentsPerCall) -> bool {
        let (bytes, calls) = (mem::take(&mut self.bytes), mem::take(&mut self.calls));
        let (before, mss) = (mem::replace(&mut self.wire, wire), u64::from(mss));
        self.sampled_calls += total(calls);
        let is_bulk = |way: Direction| {
            let carried = wire.0[way].0.saturating_sub(before.0[way].0);
            let segments = wire.0[way].1.wrapping_sub(before.0[way].1);
            // Small calls can feed a saturated stream too.
            let are_full =
                segments >= FEWEST_SEGMENTS && 100 * carried >= 98 * mss * u64::from(segments);
            are_full || bytes[way] > most as u64 * mss * calls[way]
        };
        !config::current().borrow_bulk && (is_bulk(Direction::Receive) || is_bulk(Direction::Send))
    }

    pub fn has_paid_off(&self) -> bool {
        self.sampled_calls >= WORTHWHILE_CALLS
    }
}

#[inline]
fn total(EachWay([received, sent]): EachWay<u64>) -> u64 {
    received + sent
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
        traffic.has_sample() && traffic.end_sample(wire, MSS, most)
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
