//! Whether we have seen how the program waits for a non-blocking socket.
//!
//! One that waits by inline system calls would never hear of bytes on a ring.

use std::time::Duration;

use crate::sys::clock::Moment;

/// This many calls in a row that find the socket unready, this close together, are a loop. An
/// event loop makes a few by the way, and a heartbeat makes many far apart.
const MISSES_OF_A_LOOP: u8 = 8;
const LONGEST_LOOP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    #[default]
    Nothing,
    /// Only a wait for room, such as that for a connect.
    Output,
    Input,
}

#[derive(Default)]
pub struct Evidence {
    seen: Seen,
    misses: u8,
    first_miss: Moment,
}

impl Evidence {
    #[inline]
    pub fn note_wait(&mut self, seen: Seen) {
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
    pub fn note_progress(&mut self) {
        self.misses = 0;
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
                evidence.note_progress();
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
}
