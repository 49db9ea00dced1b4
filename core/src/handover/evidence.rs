//! Whether we have seen how the program waits for a non-blocking socket.
//!
//! One that waits by inline system calls would never hear of bytes on a ring.

use std::time::Duration;

use crate::sys::clock::Moment;

/// This many calls in a row that find the socket unready, this close together, are a loop. An
/// event loop makes a few by the way, and a heartbeat makes many far apart.
const MISSES_OF_A_LOOP: u8 = 8;
const LONGEST_LOOP: Duration = Duration::from_millis(20);
/// This many sends with no receive between them are a feed.
const SENDS_OF_A_FEED: u8 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    #[default]
    Nothing,
    /// Only a wait for a connect, which another library may have made, or a loop of sends.
    Output,
    Input,
}

#[derive(Default)]
pub struct Evidence {
    seen: Seen,
    misses: u8,
    first_miss: Moment,
    sends_in_a_row: u8,
}

impl Evidence {
    #[inline]
    pub fn note_wait(&mut self, seen: Seen) {
        let follows_a_send = seen == Seen::Output && self.sends_in_a_row > 0;
        let seen = if follows_a_send { Seen::Input } else { seen };
        self.seen = self.seen.max(seen);
    }

    /// Counts a call that failed with EAGAIN.
    #[inline]
    pub fn note_miss(&mut self, kind: Seen, now: impl FnOnce() -> Moment) {
        if self.seen >= kind {
            return;
        }
        let now = now();
        if self.misses == 0 || now > self.first_miss + LONGEST_LOOP {
            (self.misses, self.first_miss) = (0, now);
        }
        self.misses += 1;
        if self.misses == MISSES_OF_A_LOOP {
            (self.seen, self.misses) = (kind, 0);
        }
    }

    #[inline]
    pub fn note_progress(&mut self, is_send: bool) {
        self.misses = 0;
        self.sends_in_a_row = self.sends_in_a_row.saturating_add(1) * u8::from(is_send);
    }

    /// A feed may never have to wait, so its sending alone is borrowed without evidence.
    pub fn is_feed(&self) -> bool {
        self.sends_in_a_row >= SENDS_OF_A_FEED
    }

    /// What it had seen has proved misleading.
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    pub fn seen(&self) -> Seen {
        self.seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen_after(misses: u32, gap: Duration, progress_every: u32) -> Seen {
        let mut evidence = Evidence::default();
        for miss in 1..=misses {
            evidence.note_miss(Seen::Input, || Moment::default() + miss * gap);
            if miss % progress_every == 0 {
                evidence.note_progress(false);
            }
        }
        evidence.seen()
    }

    #[test]
    fn only_a_tight_run_of_misses_is_a_loop() {
        let (short, long) = (Duration::from_millis(1), Duration::from_millis(10));
        assert_eq!(seen_after(8, short, 100), Seen::Input);
        assert_eq!(seen_after(1000, short, 7), Seen::Nothing);
        assert_eq!(seen_after(1000, long, 2000), Seen::Nothing);
    }

    #[test]
    fn a_wait_for_room_shows_more_than_one_for_a_connect() {
        let mut evidence = Evidence::default();
        evidence.note_wait(Seen::Output);
        assert_eq!(evidence.seen(), Seen::Output);
        evidence.note_progress(true);
        evidence.note_wait(Seen::Output);
        assert_eq!(evidence.seen(), Seen::Input);
    }
}
