//! Whether long spins get more done.
//!
//! In a closed loop they do, since the partner's next message waits for our answer. Paced messages
//! come when they come, and spinning through their gaps only burns the core. A thread tells the two
//! apart by sleeping for a few waits, and comparing how fast it sends.

use std::time::Duration;

use crate::sys::clock::Moment;

/// How many waits are judged together.
const WINDOW: u32 = 32;
/// About what a sleep and its wake-up cost the two ends. Spins that are shorter on average always pay.
const COST_OF_A_SLEEP: Duration = Duration::from_micros(10);
/// Spinning has to raise the rate of sends by this factor.
const LEAST_GAIN: f64 = 1.2;
/// For how many windows a verdict holds. A short window can mislead, so only a repeated one holds long.
const TERMS: [u32; 4] = [4, 16, 64, 256];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// With the number of windows of long spins that need no trial.
    Spinning {
        windows: u32,
    },
    Trial {
        rate_when_spinning: f64,
    },
    /// With the time that the first of its windows took.
    Asleep {
        windows: u32,
        pace: Option<Duration>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Payoff {
    phase: Phase,
    began: Option<Moment>,
    /// Whether the last verdict was to spin, and how often it has been repeated.
    verdict: Option<(bool, usize)>,
}

/// What a thread has done since its window began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub waits: u32,
    pub sends: u32,
    /// In the waits that a spin ended.
    pub spun: Duration,
}

impl Window {
    pub const EMPTY: Self = Self {
        waits: 0,
        sends: 0,
        spun: Duration::ZERO,
    };

    #[inline]
    fn is_dear(&self) -> bool {
        self.spun > WINDOW * COST_OF_A_SLEEP
    }

    /// A thread that sends nothing is in no loop, and needs no whole window to show it.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.waits >= WINDOW || self.sends == 0 && self.is_dear()
    }
}

impl Payoff {
    pub const START: Self = Self {
        phase: Phase::Spinning { windows: 1 },
        began: None,
        verdict: None,
    };

    /// Ends a window, and says whether the next one may spin.
    pub fn judge(&mut self, window: Window, now: Moment) -> bool {
        let length = now - self.began.replace(now).unwrap_or_default();
        let rate = f64::from(window.sends) / length.as_secs_f64();
        self.phase = match self.phase {
            Phase::Spinning { .. } if !window.is_dear() => {
                self.verdict.take_if(|(spins, _)| !*spins);
                self.phase
            }
            Phase::Spinning { .. } if window.sends == 0 => self.decide(false),
            Phase::Spinning { windows: 0 } => Phase::Trial {
                rate_when_spinning: rate,
            },
            Phase::Spinning { windows } => Phase::Spinning {
                windows: windows - 1,
            },
            Phase::Trial { rate_when_spinning } => {
                self.decide(rate_when_spinning > LEAST_GAIN * rate)
            }
            Phase::Asleep { windows, pace } => match pace.unwrap_or(length) {
                pace if windows > 1 && 2 * length > pace => Phase::Asleep {
                    windows: windows - 1,
                    pace: Some(pace),
                },
                _ => Phase::Spinning { windows: 0 },
            },
        };
        matches!(self.phase, Phase::Spinning { .. })
    }

    fn decide(&mut self, spins: bool) -> Phase {
        let repeats = match self.verdict {
            Some((last, repeats)) if last == spins => (repeats + 1).min(TERMS.len() - 1),
            _ => 0,
        };
        self.verdict = Some((spins, repeats));
        let windows = TERMS[repeats];
        match spins {
            true => Phase::Spinning { windows },
            false => Phase::Asleep {
                windows,
                pace: None,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITS: u32 = 100_000;

    struct Thread {
        payoff: Payoff,
        spins: bool,
        now: Moment,
    }

    impl Thread {
        fn new() -> Self {
            Self {
                payoff: Payoff::START,
                spins: true,
                now: Moment::default(),
            }
        }

        /// The share of `waits` that spin, if they take `spinning` or `sleeping` microseconds.
        fn share(&mut self, waits: u32, sends: u32, spinning: u64, sleeping: u64) -> f64 {
            let (mut window, mut spins) = (Window::EMPTY, 0);
            for _ in 0..waits {
                let waited = Duration::from_micros(if self.spins { spinning } else { sleeping });
                self.now = self.now + waited;
                spins += u32::from(self.spins);
                window.waits += 1;
                window.sends += sends;
                window.spun += waited * u32::from(self.spins);
                if window.is_over() {
                    self.spins = self.payoff.judge(std::mem::take(&mut window), self.now);
                }
            }
            f64::from(spins) / f64::from(waits)
        }
    }

    #[test]
    fn short_spins_are_never_put_on_trial() {
        assert_eq!(Thread::new().share(WAITS, 0, 5, 5), 1.0);
    }

    #[test]
    fn a_closed_loop_spins_through_long_waits() {
        assert!(Thread::new().share(WAITS, 1, 60, 90) > 0.99);
    }

    #[test]
    fn paced_messages_are_slept_for_whether_or_not_they_are_answered() {
        assert!(Thread::new().share(WAITS, 1, 60, 60) < 0.01);
        assert!(Thread::new().share(WAITS, 0, 60, 90) < 0.002);
    }

    #[test]
    fn a_faster_pace_brings_the_spinning_back() {
        let mut thread = Thread::new();
        thread.share(WAITS, 1, 95, 95);
        assert!(thread.share(1000, 1, 1, 40) > 0.9);
    }
}
