//! The back-off between attempts to borrow, counted in data calls.

use std::ops::RangeInclusive;

use super::release::Retry;

/// The calls until an attempt that is to come soon, and the most between two looks at a pairing.
const SOON: u32 = 32;
const USUAL_PAUSES: RangeInclusive<u32> = 8..=1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Backoff {
    countdown: u32,
    pause: u32,
    /// Calls to wait once the countdown has run out, whatever it is set to meanwhile.
    held: u32,
}

impl Backoff {
    pub const fn after(calls: u32) -> Self {
        Self {
            countdown: calls,
            pause: 0,
            held: 0,
        }
    }

    /// Counts a call, and says whether an attempt is due. It stays due until it is put off.
    #[inline]
    pub fn count_call(&mut self) -> bool {
        if self.countdown == 0 {
            self.countdown = std::mem::take(&mut self.held);
        }
        let is_due = self.countdown == 0;
        self.countdown = self.countdown.saturating_sub(1);
        is_due
    }

    pub fn calls_left(&self) -> u32 {
        self.countdown
    }

    pub fn hold(&mut self, calls: u32) {
        self.held = calls;
    }

    pub fn wait(&mut self, calls: u32) {
        self.countdown = calls;
    }

    /// Paces a pairing that has been looked at this often: most end within a few looks.
    pub fn pace(&mut self, looks: u32) {
        self.wait(SOON.min(looks / 8));
    }

    pub fn put_off(&mut self, retry: Retry) {
        match retry {
            Retry::Soon => self.wait(SOON),
            _ => self.double(USUAL_PAUSES),
        }
    }

    pub(super) fn double(&mut self, range: RangeInclusive<u32>) {
        self.pause = (self.pause.saturating_mul(2)).clamp(*range.start(), *range.end());
        self.wait(self.pause);
    }

    pub(super) fn forget_failures(&mut self) {
        self.pause = 0;
    }
}
