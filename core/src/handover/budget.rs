//! How long one partner may keep this process's threads asleep, over all of its flows.

use std::time::Duration;

use crate::sys::clock::Moment;

/// A sleep is forgotten after this many times its length.
const RECOVERY: u32 = 8;
const LARGEST_DEBT: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WaitBudget {
    paid_off: Moment,
}

impl WaitBudget {
    /// The sleep that has not been forgotten yet.
    pub fn debt(self, now: Moment) -> Duration {
        (self.paid_off - now) / RECOVERY
    }

    /// Books a pause and returns its length, unless the debt has reached `limit`.
    pub fn spend(&mut self, limit: Duration, now: Moment) -> Option<Duration> {
        let debt = self.debt(now);
        let pause = (debt / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        (debt < limit).then(|| {
            self.charge(pause, now);
            pause
        })
    }

    pub fn charge(&mut self, pause: Duration, now: Moment) {
        self.paid_off = now + RECOVERY * LARGEST_DEBT.min(self.debt(now) + pause);
    }
}
