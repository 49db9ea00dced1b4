//! The round-trip time and the retransmission timeout (RFC 6298, with Linux's floor).

use super::Micros;
use super::time::MILLISECOND;

pub(super) const SHORTEST_TIMEOUT: Micros = 200 * MILLISECOND;
const UNMEASURED_TIMEOUT: Micros = 1000 * MILLISECOND;
const LONGEST_TIMEOUT: Micros = 120_000 * MILLISECOND;
const MOST_DOUBLINGS: u8 = 10;

/// The averages are kept multiplied, so that round trips of a few microseconds still move them.
#[derive(Debug)]
pub(super) struct Rtt {
    /// Zero until there is a measurement.
    smoothed_times_8: Micros,
    variance_times_4: Micros,
    least: Micros,
    backoff: u8,
}

impl Rtt {
    pub fn new(smoothed: Micros, variance: Micros) -> Self {
        let smoothed = smoothed.min(LONGEST_TIMEOUT);
        Self {
            smoothed_times_8: smoothed * 8,
            variance_times_4: variance.min(LONGEST_TIMEOUT) * 4,
            least: smoothed,
            backoff: 0,
        }
    }

    #[inline(always)]
    pub fn add_sample(&mut self, sample: Micros) {
        let sample = sample.clamp(1, LONGEST_TIMEOUT);
        if self.smoothed_times_8 == 0 {
            *self = Self::new(sample, sample / 2);
            return;
        }
        let error = sample.abs_diff(self.smoothed());
        self.variance_times_4 = self.variance_times_4 - self.variance_times_4 / 4 + error;
        self.smoothed_times_8 = self.smoothed_times_8 - self.smoothed() + sample;
        self.least = self.least.min(sample);
        self.backoff = 0;
    }

    #[inline(always)]
    pub fn smoothed(&self) -> Micros {
        self.smoothed_times_8 / 8
    }

    pub fn variance(&self) -> Micros {
        self.variance_times_4 / 4
    }

    #[inline(always)]
    pub fn least(&self) -> Micros {
        self.least
    }

    #[inline(always)]
    pub fn timeout(&self) -> Micros {
        self.doubled_timeout(self.backoff)
    }

    #[inline(always)]
    pub fn doubled_timeout(&self, doublings: u8) -> Micros {
        let timeout = match self.smoothed() {
            0 => UNMEASURED_TIMEOUT,
            smoothed => smoothed + self.variance_times_4.max(SHORTEST_TIMEOUT),
        };
        (timeout << doublings.min(MOST_DOUBLINGS)).min(LONGEST_TIMEOUT)
    }

    /// Doubles the timeout until the next sample.
    pub fn back_off(&mut self) {
        self.backoff = self.backoff.saturating_add(1);
    }

    #[inline(always)]
    pub fn is_backed_off(&self) -> bool {
        self.backoff > 0
    }
}
