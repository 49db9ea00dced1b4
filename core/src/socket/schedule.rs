//! When to try to borrow.

use super::courtship::LONGEST_GAP;
use crate::config;
use crate::stats::Reason;

/// The most data calls between two attempts.
const LONGEST_PAUSE: u32 = 1024;

/// Counts data calls down to the next attempt, which comes later after each failure.
pub(super) struct Schedule {
    countdown: u32,
    pause: u32,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            countdown: config::current().borrow_after,
            pause: 4,
        }
    }
}

impl Schedule {
    /// Counts a call. Once due, it stays so until it is put off.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.countdown == 0;
        self.countdown = self.countdown.saturating_sub(1);
        is_due
    }

    pub fn back_off(&mut self) {
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        self.countdown = self.pause;
    }

    pub fn wait(&mut self, calls: u32) {
        self.countdown = calls;
    }

    pub fn retry_soon(&mut self) {
        self.countdown = LONGEST_GAP;
    }

    /// Puts the next attempt off, by less if `reason` soon passes.
    pub fn put_off(&mut self, reason: Reason) {
        match reason {
            Reason::Pairing | Reason::RingStarting => self.retry_soon(),
            _ => self.back_off(),
        }
    }
}
