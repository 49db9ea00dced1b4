//! Whether spinning pays on this thread.
//!
//! It does not when the process is idle, or when the partner cannot get a core. Both show as
//! spins that end with nothing, and then only an occasional short wait is used to try again. Spins
//! that end well but take long are judged by [`Payoff`].

use std::cell::Cell;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::payoff::{Payoff, Window};
use crate::config::Spin;
use crate::stats::{self, ProcessCounter};
use crate::sys::clock::Moment;

const FULL_CREDIT: u8 = 16;
const COST_OF_A_MISS: u8 = 4;
const LONGEST_BACKOFF: u16 = 2048;
/// After a wait that was shorter, the next is likely to end within a futex wait.
const SHORT_WAIT: Duration = Duration::from_millis(4);
/// The process's counters are one cache line for all threads, so a run of hits is added in batches.
const HITS_COUNTED_AT_ONCE: u32 = 256;

/// A thread whose first spins all miss has this many new ones start without, for as many waits.
const WARNED: u16 = 64;

/// Many threads that live for a few waits each would otherwise all learn the same.
static WARNINGS: AtomicU16 = AtomicU16::new(0);

#[derive(Clone, Copy)]
struct Record {
    credit: u8,
    /// Short waits to sleep through before the next try, and how many that was last time.
    waits_to_skip: u16,
    backoff: u16,
}

impl Record {
    const START: Self = Self {
        credit: FULL_CREDIT / 2,
        waits_to_skip: 0,
        backoff: 1,
    };

    const WARNED: Self = Self {
        waits_to_skip: WARNED,
        backoff: WARNED,
        ..Self::START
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
                self.backoff = 1;
            }
        } else {
            self.credit = self.credit.saturating_sub(COST_OF_A_MISS);
            if self.credit == 0 {
                self.waits_to_skip = self.backoff;
                self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
            }
        }
        self
    }
}

pub struct SpinBudget {
    record: Cell<Record>,
    /// Its spins have neither paid nor failed yet.
    is_new: Cell<bool>,
    window: Cell<Window>,
    payoff: Cell<Payoff>,
    /// The payoff's word on this window.
    does_spinning_pay: Cell<bool>,
    last_sleep_was_short: Cell<bool>,
    /// Since this thread last slept.
    hits: Cell<u32>,
    /// Those that are not counted yet: in all, and of poll.
    uncounted: [Cell<u64>; 2],
}

impl SpinBudget {
    #[cold]
    pub fn new() -> Self {
        let is_warned =
            (WARNINGS.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))).is_ok();
        Self {
            record: Cell::new(if is_warned {
                Record::WARNED
            } else {
                Record::START
            }),
            is_new: Cell::new(!is_warned),
            window: Cell::new(Window::EMPTY),
            payoff: Cell::new(Payoff::START),
            does_spinning_pay: Cell::new(true),
            last_sleep_was_short: Cell::new(false),
            hits: Cell::new(0),
            uncounted: [const { Cell::new(0) }; 2],
        }
    }

    #[inline]
    fn spins(&self) -> bool {
        self.record.get().spins() && self.does_spinning_pay.get()
    }

    /// How long the next wait may spin.
    #[inline]
    pub fn spin_limit(&self, spin: Spin) -> Duration {
        match spin {
            Spin::Adaptive(longest) if self.spins() => longest,
            Spin::Adaptive(_) | Spin::Never => Duration::ZERO,
            Spin::Fixed(limit) => limit,
            Spin::Forever => Duration::MAX,
        }
    }

    #[inline]
    pub fn expects_short_sleep(&self) -> bool {
        self.last_sleep_was_short.get()
    }

    #[inline]
    pub fn is_busy_but_asleep(&self) -> bool {
        !self.spins() && self.expects_short_sleep()
    }

    pub fn try_spinning(&self) {
        self.record.update(|record| Record {
            backoff: record.backoff,
            ..Record::START
        });
        self.payoff.set(Payoff::START);
        self.window.set(Window::EMPTY);
        self.does_spinning_pay.set(true);
    }

    /// Learns from a wait that has ended asleep.
    #[inline]
    pub fn record_sleep(&self, spin: Spin, waited: Duration) {
        self.record(spin, waited, Duration::ZERO);
        self.last_sleep_was_short.set(waited < SHORT_WAIT);
        if !self.record.get().spins() && self.is_new.take() {
            WARNINGS.store(WARNED, Relaxed);
        }
    }

    #[inline]
    pub fn note_send(&self) {
        self.window.update(|window| Window {
            sends: window.sends.saturating_add(1),
            ..window
        });
    }

    #[inline]
    fn record(&self, spin: Spin, waited: Duration, spun: Duration) {
        let Spin::Adaptive(longest) = spin else {
            return;
        };
        if self.does_spinning_pay.get() {
            self.record.update(|record| record.after(waited, longest));
        }
        self.window.update(|window| Window {
            waits: window.waits + 1,
            spun: window.spun + spun,
            ..window
        });
        if self.window.get().is_over() {
            self.end_window();
        }
    }

    #[inline(never)]
    fn end_window(&self) {
        let mut payoff = self.payoff.get();
        (self.does_spinning_pay).set(payoff.judge(self.window.take(), Moment::now()));
        self.payoff.set(payoff);
        self.is_new.set(false);
    }

    /// Learns from a wait that has ended while spinning, and counts it. For `burnt` of its time it
    /// has kept the core.
    #[inline]
    pub fn record_hit(&self, spin: Spin, [waited, burnt]: [Duration; 2], is_poll: bool) {
        self.record(spin, waited, burnt);
        self.uncounted[0].update(|all| all + 1);
        self.uncounted[1].update(|of_poll| of_poll + u64::from(is_poll));
        let run = self.hits.get().wrapping_add(1);
        self.hits.set(run);
        if run < HITS_COUNTED_AT_ONCE || run.is_multiple_of(HITS_COUNTED_AT_ONCE) {
            self.count_hits();
        }
    }

    /// Called before a sleep.
    #[inline]
    pub fn end_run_of_hits(&self) {
        if self.hits.take() > 0 {
            self.count_hits();
        }
    }

    #[inline(never)]
    fn count_hits(&self) {
        let counters = [ProcessCounter::SpinHits, ProcessCounter::PollSpinHits];
        for (counter, hits) in counters.into_iter().zip(&self.uncounted) {
            if hits.get() > 0 {
                stats::count(counter, hits.take());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Duration::from_micros(100);

    /// How many of `waits` spin, if they take `spinning` or `sleeping` microseconds.
    fn spins(budget: &mut Record, waits: usize, spinning: u64, sleeping: u64) -> usize {
        let spun = |_: &usize| {
            let spins = budget.spins();
            let waited = Duration::from_micros(if spins { spinning } else { sleeping });
            *budget = budget.after(waited, LONGEST);
            spins
        };
        (0..waits).filter(spun).count()
    }

    #[test]
    fn an_idle_thread_stops_spinning_and_starts_again_when_busy() {
        let mut budget = Record::START;
        assert_eq!(spins(&mut budget, 1000, 10_000, 10_000), 2);
        assert_eq!(spins(&mut budget, 1000, 1, 80), 999);
    }

    #[test]
    fn a_thread_that_shares_its_core_with_the_partner_seldom_spins() {
        let mut budget = Record::START;
        assert!(spins(&mut budget, 100_000, 105, 5) < 100);
    }

    #[test]
    fn an_occasional_long_wait_does_not_stop_the_spinning() {
        let mut budget = Record::START;
        for _ in 0..100 {
            assert_eq!(
                spins(&mut budget, 10, 1, 80) + spins(&mut budget, 1, 5000, 5000),
                11
            );
        }
    }
}
