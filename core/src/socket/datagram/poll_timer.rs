//! When a receive on a borrowed socket looks at the kernel socket, which costs a system call.

use std::time::Duration;

use crate::sys::clock::Moment;

/// Sending a datagram through the kernel takes longer than this. A program that has been away for
/// as long may know that one was sent, and has to find it.
const ABSENCE: Duration = Duration::from_nanos(1500);
/// One that keeps calling counts on no single call, and finds it after this long at most.
const LONGEST_GAP: Duration = Duration::from_micros(10);

/// Busy sources let the kernel socket have a turn after this many datagrams, but no more often than
/// the gap, so that the fastest flows keep the system call out of their 99th percentile.
const DATAGRAMS_PER_TURN: u32 = 64;
const SHORTEST_TURN_GAP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct KernelPollTimer {
    due: Moment,
    last_call: Moment,
    last_look: Moment,
    /// Those that have come from sources since the last look, or since it proved too recent.
    datagrams: u32,
}

impl KernelPollTimer {
    #[inline]
    pub fn note_call(&mut self, now: Moment) {
        if now >= self.last_call + ABSENCE {
            self.due = now;
        }
        self.last_call = now;
    }

    /// Counts a receive that has found the rings empty, and says whether a look is due.
    #[inline]
    pub fn note_empty(&mut self, now: Moment) -> bool {
        self.note_call(now);
        now >= self.due
    }

    /// Time spent inside one of our calls is no absence.
    #[inline]
    pub fn note_return(&mut self, now: Moment) {
        self.last_call = now;
    }

    /// Counts a datagram from a source.
    #[inline]
    pub fn note_datagram(&mut self, now: impl FnOnce() -> Moment) {
        self.datagrams += 1;
        if self.datagrams == DATAGRAMS_PER_TURN && now() < self.last_look + SHORTEST_TURN_GAP {
            self.datagrams = 0;
        }
    }

    /// Asked by a receive that has found a datagram on a ring.
    #[inline]
    pub fn is_kernels_turn(&self) -> bool {
        self.datagrams >= DATAGRAMS_PER_TURN
    }

    pub fn note_look(&mut self, now: Moment) {
        (self.last_look, self.datagrams) = (now, 0);
        (self.due, self.last_call) = (now + LONGEST_GAP, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of the calls at these nanoseconds look, after a look at 0.
    fn looks(calls: impl Iterator<Item = u64>) -> Vec<u64> {
        let start = Moment::now();
        let mut timer = KernelPollTimer::default();
        timer.note_look(start);
        let looks = |&call: &u64| {
            let now = start + Duration::from_nanos(call);
            timer
                .note_empty(now)
                .then(|| timer.note_look(now))
                .is_some()
        };
        calls.filter(looks).collect()
    }

    #[test]
    fn a_spin_looks_seldom_and_a_call_after_an_absence_at_once() {
        assert_eq!(looks((0..25_000).step_by(100)), [10_000, 20_000]);
        assert_eq!(looks([100, 1600, 1700, 4000].into_iter()), [1600, 4000]);
    }

    #[test]
    fn the_kernel_gets_its_turn_by_count_and_on_a_fast_flow_by_time() {
        let datagrams_until_turn = |gap_ns: u64| {
            let start = Moment::now();
            let mut timer = KernelPollTimer::default();
            timer.note_look(start);
            (1..10_000).find(|count| {
                timer.note_datagram(|| start + Duration::from_nanos(count * gap_ns));
                timer.is_kernels_turn()
            })
        };
        assert_eq!(datagrams_until_turn(10_000), Some(64));
        assert_eq!(datagrams_until_turn(400), Some(512));
    }
}
