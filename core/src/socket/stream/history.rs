//! What has passed on rings, which the kernel socket has not seen and has to be told or answered for.

use std::time::Duration;

use crate::fd::{Direction, EachWay};
use crate::proto::tcp::Engine;
use crate::socket::buffers;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::tcp_info::{Progress, Segments, Sending};

/// A reader that takes less between two samples would not have had its buffer grown.
const LEAST_BURST: u64 = 128 << 10;

/// The bytes that have arrived, and those of ours that the peer has.
pub(super) type Totals = EachWay<u64>;

#[derive(Clone, Copy, Default)]
pub(super) struct History {
    /// Of earlier borrows, and of the kernel socket before it was rebuilt.
    pub earlier: Totals,
    pub segments: Segments,
    sampled: Totals,
    /// When a sample last differed from the one before.
    changed: EachWay<Option<Moment>>,
    largest_burst: u64,
}

impl History {
    /// Notes a path's counts, and returns how much has arrived since the last time.
    pub fn sample(&mut self, counts: Totals, now: Moment) -> u64 {
        let before = std::mem::replace(&mut self.sampled, counts);
        for direction in [Direction::Receive, Direction::Send] {
            if counts[direction] != before[direction] {
                self.changed[direction] = Some(now);
            }
        }
        counts[Direction::Receive].saturating_sub(before[Direction::Receive])
    }

    pub fn add(&mut self, totals: Totals) {
        for direction in [Direction::Receive, Direction::Send] {
            self.earlier[direction] = self.earlier[direction].wrapping_add(totals[direction]);
        }
    }

    /// Called when a path has ended, with what it has carried.
    pub fn close(&mut self, totals: Totals) {
        self.add(totals);
        self.sampled = Totals::default();
    }

    /// Linux lets a receive buffer hold what its program reads in a round trip, and programs count
    /// on that once they stop reading.
    pub fn tune(&mut self, kernel: KernelSocket, burst: u64) {
        if burst >= LEAST_BURST.max(2 * self.largest_burst) {
            self.largest_burst = burst;
            buffers::grow_receive_buffer(kernel, 2 * burst as usize);
        }
    }

    pub fn idle(&self, direction: Direction, now: Moment) -> Duration {
        self.changed[direction].map_or(Duration::MAX, |changed| now - changed)
    }

    /// What TCP_INFO lacks, given what the present path has carried.
    pub fn progress(mut self, present: Totals, engine: Option<&Engine>, now: Moment) -> Progress {
        engine.inspect(|engine| self.segments.add(engine.totals().into()));
        self.add(present);
        Progress {
            bytes: self.earlier.0,
            idle: [Direction::Receive, Direction::Send].map(|way| self.idle(way, now)),
            segments: self.segments,
            engine: engine.map(Sending::of),
        }
    }
}
