//! When the service thread next tries to borrow an **eager** flow, which may never make a call.

use std::time::Duration;

use crate::sys::clock::Moment;

/// A back-off is counted in calls, and each stands for this long.
const CALL_TIME: Duration = Duration::from_micros(100);
const SHORTEST_GAP: Duration = Duration::from_micros(200);
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// A gap is at least this part of the wait so far, so that a flow which no ring takes costs little.
const PATIENCE: u32 = 8;
/// A program that has left its input unread is soon trusted again, since it may make few calls.
const LENIENCE: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// When the flow began to wait.
    since: Moment,
    next: Moment,
    /// The program's calls that have to come first.
    calls_owed: u32,
}

impl Schedule {
    pub fn new(now: Moment) -> Self {
        Self {
            since: now,
            next: now,
            calls_owed: 0,
        }
    }

    pub fn due(&self) -> Option<Moment> {
        (self.calls_owed == 0).then_some(self.next)
    }

    pub fn put_off(&mut self, calls: u32, now: Moment) {
        let gap = (CALL_TIME * calls).max((now - self.since) / PATIENCE);
        self.next = now + gap.clamp(SHORTEST_GAP, LONGEST_GAP);
    }

    pub fn hasten(&mut self, to: Moment) {
        self.next = self.next.min(to);
    }

    pub(super) fn note_on_ring(&mut self, now: Moment) {
        self.since = now;
    }

    /// After input has been left unread. Waiting does not show that the program is back.
    pub fn calls_owed_after(pause: u32) -> u32 {
        pause.div_ceil(LENIENCE)
    }

    pub(super) fn hold(&mut self, pause: u32) {
        self.calls_owed = Self::calls_owed_after(pause);
    }

    pub(super) fn count_call(&mut self, now: Moment) {
        if self.calls_owed == 1 {
            *self = Self::new(now);
        }
        self.calls_owed = self.calls_owed.saturating_sub(1);
    }
}
