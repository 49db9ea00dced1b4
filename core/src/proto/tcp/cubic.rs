//! CUBIC congestion control (RFC 9438). Like Linux it counts segments, whatever their size.
//!
//! It uses no floating point, whose rounding mode and exception flags belong to the program.

use super::Micros;
use super::time::MILLISECOND;

/// Windows are kept in fractions of a segment.
const SEGMENT: u64 = 1 << 20;
pub(super) const MOST_SEGMENTS: usize = 1 << 16;
const LARGEST: u64 = MOST_SEGMENTS as u64 * SEGMENT;
const RESTART_WINDOW: u64 = 10 * SEGMENT;
const SMALLEST_THRESHOLD: u64 = 2 * SEGMENT;
/// The inverse of C, which is 0.4 segments a second cubed, in milliseconds cubed a fraction.
const INVERSE_C: u64 = 2_500_000_000 / SEGMENT;
/// 3 (1 - β) / (1 + β), where β is 0.7.
const RENO_FRIENDLY_GAIN: u64 = SEGMENT * 9 / 17;
/// In milliseconds. The curve is beyond the largest window by then.
const LONGEST_CURVE: u64 = 1 << 17;

/// Linux's values for HyStart's test of delay.
const SMALLEST_WATCHED_WINDOW: u64 = 16 * SEGMENT;
const SLOW_SAMPLES: u8 = 8;
const QUEUE_DELAY: [Micros; 2] = [4 * MILLISECOND, 16 * MILLISECOND];

#[derive(Debug)]
pub(super) struct Cubic {
    window: u64,
    threshold: u64,
    /// W_max, where the curve is flat.
    plateau: u64,
    before_reduction: u64,
    epoch: Option<Epoch>,
    /// In a row, during slow start.
    slow_samples: u8,
}

/// One stretch of congestion avoidance.
#[derive(Debug)]
struct Epoch {
    /// K, in milliseconds.
    time_to_plateau: u64,
    elapsed: Micros,
    grown_at: Micros,
    reno_window: u64,
}

impl Cubic {
    pub fn new(window: u32, threshold: u32) -> Self {
        Self {
            window: (u64::from(window) * SEGMENT).clamp(SEGMENT, LARGEST),
            threshold: (u64::from(threshold) * SEGMENT).clamp(SMALLEST_THRESHOLD, LARGEST),
            plateau: 0,
            before_reduction: 0,
            epoch: None,
            slow_samples: 0,
        }
    }

    #[inline(always)]
    pub fn window(&self) -> usize {
        (self.window / SEGMENT) as usize
    }

    /// In segments, with Linux's value for none.
    pub fn threshold(&self) -> u32 {
        match self.threshold {
            LARGEST.. => i32::MAX as u32,
            threshold => (threshold / SEGMENT) as u32,
        }
    }

    /// Whether this many segments in flight test the window, so that their ACKs may widen it.
    #[inline(always)]
    pub fn is_used_by(&self, in_flight: usize) -> bool {
        let is_starting = self.window < self.threshold;
        in_flight >= self.window() || (is_starting && in_flight * 2 > self.window())
    }

    /// Ends slow start when a queue builds up. Overflowing it would crowd other flows out for long.
    pub fn watch_delay(&mut self, sample: Micros, least: Micros) {
        let tolerated = least + (least / 8).clamp(QUEUE_DELAY[0], QUEUE_DELAY[1]);
        let is_watched = (SMALLEST_WATCHED_WINDOW..self.threshold).contains(&self.window);
        self.slow_samples = match is_watched && sample > tolerated {
            true => self.slow_samples + 1,
            false => 0,
        };
        if self.slow_samples >= SLOW_SAMPLES {
            (self.threshold, self.slow_samples) = (self.window, 0);
        }
    }

    pub fn grow(&mut self, segments: usize, rtt: Micros, now: Micros) {
        let credit = segments.min(MOST_SEGMENTS) as u64 * SEGMENT;
        let slow_start = credit.min(self.threshold.saturating_sub(self.window));
        self.window += slow_start;
        if credit - slow_start >= SEGMENT {
            self.avoid_congestion((credit - slow_start) / SEGMENT, rtt, now);
        }
    }

    fn avoid_congestion(&mut self, segments: u64, rtt: Micros, now: Micros) {
        let window = self.window;
        let epoch = self.epoch.get_or_insert_with(|| {
            self.plateau = self.plateau.max(window);
            Epoch {
                time_to_plateau: cube_root((self.plateau - window) * INVERSE_C),
                elapsed: 0,
                grown_at: now,
                reno_window: window,
            }
        });
        // A full window brings ACKs every round trip. A longer pause was the program's.
        epoch.elapsed += now.saturating_sub(epoch.grown_at).min(2 * rtt);
        epoch.grown_at = now;

        let share = |amount: u64| amount * segments.min(window / SEGMENT) / (window / SEGMENT);
        epoch.reno_window += share(match epoch.reno_window < self.before_reduction {
            true => RENO_FRIENDLY_GAIN,
            false => SEGMENT,
        });
        let time = ((epoch.elapsed + rtt) / MILLISECOND).min(LONGEST_CURVE);
        let offset = time.abs_diff(epoch.time_to_plateau).pow(3) / INVERSE_C;
        let target = match time < epoch.time_to_plateau {
            true => self.plateau.saturating_sub(offset),
            false => self.plateau + offset,
        };
        let cubic_window = window + share(target.saturating_sub(window).min(window / 2));
        self.window = cubic_window.max(epoch.reno_window).min(LARGEST);
    }

    pub fn reduce(&mut self) {
        // A flow that falls short of its last plateau leaves more room for newcomers.
        self.plateau = match self.window < self.plateau {
            true => self.window * 17 / 20,
            false => self.window,
        };
        self.before_reduction = self.window;
        self.threshold = (self.window * 7 / 10).max(SMALLEST_THRESHOLD);
        self.window = self.threshold;
        self.epoch = None;
    }

    /// Starts again from one segment.
    pub fn collapse(&mut self) {
        (self.window, self.plateau, self.epoch) = (SEGMENT, 0, None);
    }

    /// Halves the window for each retransmission timeout of silence (RFC 2861).
    #[cold]
    pub fn restart_after_idle(&mut self, timeouts: u64) {
        self.threshold = self.threshold.max(self.window * 3 / 4);
        self.window = (self.window >> timeouts.min(63)).max(self.window.min(RESTART_WINDOW));
        self.epoch = None;
    }
}

/// Rounded down.
fn cube_root(number: u64) -> u64 {
    (0..21).rev().fold(0, |root: u64, bit| {
        let larger = root | 1 << bit;
        if larger.pow(3) <= number {
            larger
        } else {
            root
        }
    })
}
