//! The time of day at which a frame arrived, which may be long before it is polled.

use std::collections::VecDeque;

use crate::proto::tcp::Micros;
use crate::sys::clock::{self, Moment};

/// An older stamp means that its clock has been set, or that we are in a time namespace.
const OLDEST: u64 = 1_000_000_000;
/// A NIC's clock loses no more than one part in this many.
const DRIFT: u64 = 5000;
/// Further segments are merged with the last, as Linux merges them.
const MOST_LOGGED: usize = 1024;

/// What a frame comes with, in nanoseconds. Each is 0 if it is not known.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    /// By the kernel's steady clock.
    pub kernel: u64,
    /// By the NIC's, which need not agree with any of the host's.
    pub hardware: u64,
}

impl Stamp {
    /// How long ago the kernel took the frame, or 0. A process that has not run finds old ones.
    #[inline]
    pub fn age_at(self, now: Micros) -> Micros {
        const LONGEST_PAUSE: Micros = 10_000_000;
        let age = now.saturating_sub(self.kernel / 1000);
        age * Micros::from(self.kernel != 0 && age < LONGEST_PAUSE)
    }
}

/// In nanoseconds since the epoch, and by the NIC's clock.
#[derive(Clone, Copy)]
pub struct Arrived {
    pub time: u64,
    pub hardware_time: u64,
}

/// Follows a NIC's clock by the frame that has waited least for its poll.
#[derive(Clone, Copy, Default)]
pub struct ArrivalClock {
    /// That frame's stamp and the time of its poll.
    quickest: Option<(u64, u64)>,
}

impl ArrivalClock {
    pub fn time_of(&mut self, stamp: Stamp) -> u64 {
        clock::since_epoch() - self.age(stamp, Moment::now().nanoseconds())
    }

    fn age(&mut self, stamp: Stamp, now: u64) -> u64 {
        let is_plausible = |age: &u64| *age < OLDEST;
        if stamp.kernel != 0 || stamp.hardware == 0 {
            return now
                .checked_sub(stamp.kernel)
                .filter(is_plausible)
                .unwrap_or(0);
        }
        let age = self.quickest.and_then(|(stamped, polled)| {
            let since = stamp.hardware.checked_sub(stamped)?;
            now.checked_sub(polled.checked_add(since + since / DRIFT)?)
                .filter(is_plausible)
        });
        age.unwrap_or_else(|| {
            self.quickest = Some((stamp.hardware, now));
            0
        })
    }
}

/// When a connection's unread bytes arrived.
pub(super) struct ArrivalLog {
    clock: ArrivalClock,
    /// Where each segment ends in the stream. The first stands for what came before the borrow.
    segments: VecDeque<(u64, Arrived)>,
}

impl ArrivalLog {
    pub fn new() -> Self {
        let (time, hardware_time) = (clock::since_epoch(), 0);
        Self {
            clock: ArrivalClock::default(),
            segments: [(
                0,
                Arrived {
                    time,
                    hardware_time,
                },
            )]
            .into(),
        }
    }

    pub fn note(&mut self, end: u64, stamp: Stamp) {
        if self.segments.back().is_some_and(|&(last, _)| last < end) {
            let (time, hardware_time) = (self.clock.time_of(stamp), stamp.hardware);
            self.segments.truncate(MOST_LOGGED - 1);
            self.segments.push_back((
                end,
                Arrived {
                    time,
                    hardware_time,
                },
            ));
        }
    }

    /// Of the byte before `end`. Those before `read` will not be asked for again.
    pub fn time_of(&mut self, read: u64, end: u64) -> Arrived {
        let place = |log: &Self, at| {
            log.segments
                .partition_point(|&(last, _)| last < at)
                .min(log.segments.len() - 1)
        };
        self.segments.drain(..place(self, read));
        self.segments[place(self, end)].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    #[test]
    fn a_nics_clock_is_followed_whatever_it_shows() {
        for offset in [1, 1 << 60] {
            let mut clock = ArrivalClock::default();
            let mut age = |arrival: u64, wait: u64| {
                let (kernel, hardware) = (0, offset + arrival * MILLISECOND);
                let now = (5000 + arrival + wait) * MILLISECOND;
                (clock.age(Stamp { kernel, hardware }, now) + MILLISECOND / 2) / MILLISECOND
            };
            assert_eq!(
                [age(10, 3), age(20, 0), age(30, 4), age(40, 2)],
                [0, 0, 4, 2]
            );
            // It is set back.
            assert_eq!([age(0, 50), age(5, 52)], [0, 2]);
        }
    }

    #[test]
    fn a_kernel_stamp_counts_only_if_it_can_be_right() {
        let age = |kernel| {
            ArrivalClock::default().age(
                Stamp {
                    kernel,
                    hardware: 0,
                },
                5 * OLDEST,
            )
        };
        assert_eq!(
            [5 * OLDEST - 7, 0, OLDEST, 6 * OLDEST].map(age),
            [7, 0, 0, 0]
        );
    }
}
