//! Whether spinning pays on this thread.
//!
//! It does not when the process is idle, or when the partner cannot get a core. Both show as
//! spins that end with nothing, and then only an occasional short wait is used to try again.

use std::cell::Cell;
use std::time::Duration;

use crate::config::Spin;
use crate::stats::{self, ProcessCounter};

const FULL_CREDIT: u8 = 16;
const COST_OF_A_MISS: u8 = 4;
const LONGEST_ABSTINENCE: u16 = 2048;
/// The process's counters are one cache line for all threads, so a run of hits is added in batches.
const HITS_COUNTED_AT_ONCE: u32 = 256;

#[derive(Clone, Copy)]
struct Pace {
    credit: u8,
    /// Short waits to sleep through before the next try, and how many that was last time.
    waits_to_skip: u16,
    abstinence: u16,
}

thread_local! {
    static PACE: Cell<Pace> = const { Cell::new(Pace::START) };
    /// Since this thread last slept: how many, and those not yet counted, in all and of poll.
    static HITS: Cell<(u32, [u64; 2])> = const { Cell::new((0, [0; 2])) };
}

impl Pace {
    const START: Self = Self {
        credit: FULL_CREDIT / 2,
        waits_to_skip: 0,
        abstinence: 1,
    };

    fn spins(self) -> bool {
        self.waits_to_skip == 0
    }

    fn after(mut self, waited: Duration, longest_spin: Duration) -> Self {
        if !self.spins() {
            // Sleeping adds the time to wake up and to get a core, at both ends.
            self.waits_to_skip -= u16::from(waited < 20 * longest_spin);
        } else if waited <= longest_spin {
            self.credit = (self.credit + 1).min(FULL_CREDIT);
            if self.credit == FULL_CREDIT {
                self.abstinence = 1;
            }
        } else {
            self.credit = self.credit.saturating_sub(COST_OF_A_MISS);
            if self.credit == 0 {
                self.waits_to_skip = self.abstinence;
                self.abstinence = (self.abstinence * 2).min(LONGEST_ABSTINENCE);
            }
        }
        self
    }
}

/// How long the next wait may spin.
#[inline]
pub fn spin_limit(spin: Spin) -> Duration {
    match spin {
        Spin::Adaptive(longest) if PACE.get().spins() => longest,
        Spin::Adaptive(_) | Spin::Never => Duration::ZERO,
        Spin::Fixed(limit) => limit,
        Spin::Forever => Duration::MAX,
    }
}

/// Whether a wait may begin with a spin that never offers its core.
#[inline]
pub fn may_linger(spin: Spin) -> bool {
    !spin_limit(spin).is_zero() && !super::courtesy::is_crowded()
}

/// Learns from a wait that has ended while spinning, and counts it.
#[inline]
pub fn record_hit(spin: Spin, waited: Duration, is_poll: bool) {
    record(spin, waited);
    let (run, [all, of_poll]) = HITS.get();
    let (run, uncounted) = (run.wrapping_add(1), [all + 1, of_poll + u64::from(is_poll)]);
    let is_due = run < HITS_COUNTED_AT_ONCE || run.is_multiple_of(HITS_COUNTED_AT_ONCE);
    HITS.set((run, if is_due { count(uncounted) } else { uncounted }));
}

/// Called before a sleep.
pub fn end_run_of_hits() {
    HITS.set((0, count(HITS.get().1)));
}

/// Returns what is left to count.
fn count(hits: [u64; 2]) -> [u64; 2] {
    let counters = [ProcessCounter::SpinHits, ProcessCounter::PollSpinHits];
    for (counter, hits) in counters.into_iter().zip(hits).filter(|(_, hits)| *hits > 0) {
        stats::count(counter, hits);
    }
    [0; 2]
}

/// Learns from a wait that has ended.
#[inline]
pub fn record(spin: Spin, waited: Duration) {
    if let Spin::Adaptive(longest) = spin {
        PACE.set(PACE.get().after(waited, longest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Duration::from_micros(100);

    /// How many of `waits` spin, if they take `spinning` or `sleeping` microseconds.
    fn spins(pace: &mut Pace, waits: usize, spinning: u64, sleeping: u64) -> usize {
        let spun = |_: &usize| {
            let spins = pace.spins();
            let waited = Duration::from_micros(if spins { spinning } else { sleeping });
            *pace = pace.after(waited, LONGEST);
            spins
        };
        (0..waits).filter(spun).count()
    }

    #[test]
    fn an_idle_thread_stops_spinning_and_starts_again_when_busy() {
        let mut pace = Pace::START;
        assert_eq!(spins(&mut pace, 1000, 10_000, 10_000), 2);
        assert_eq!(spins(&mut pace, 1000, 1, 80), 999);
    }

    #[test]
    fn a_thread_that_shares_its_core_with_the_partner_seldom_spins() {
        let mut pace = Pace::START;
        assert!(spins(&mut pace, 100_000, 105, 5) < 100);
    }

    #[test]
    fn an_occasional_long_wait_does_not_stop_the_spinning() {
        let mut pace = Pace::START;
        for _ in 0..100 {
            assert_eq!(
                spins(&mut pace, 10, 1, 80) + spins(&mut pace, 1, 5000, 5000),
                11
            );
        }
    }
}
