//! When the oldest unread writes to a queue were made, so that epoll can list flows in that order.
//!
//! Nothing else depends on them, so a partner that writes nonsense here only changes its own turn.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::sys::clock::Cycle;

/// A stamp is the low bits of its write's last position, and above them those of the time.
const POSITION_BITS: u32 = 28;
const POSITION: u64 = (1 << POSITION_BITS) - 1;
/// In units of 32 cycles, an age of some minutes is told from a time to come.
const TIME_SHIFT: u32 = 5;
/// So few that they share the cache line of the tail.
const PLACES: usize = 4;

/// 0 is none.
#[derive(Default)]
#[repr(C)]
pub struct Stamps([AtomicU64; PLACES]);

fn is_of(stamp: u64, unread: &Range<u64>) -> bool {
    stamp != 0
        && stamp.wrapping_sub(unread.start) & POSITION < unread.end.wrapping_sub(unread.start)
}

fn time_bits(moment: Cycle) -> u64 {
    moment.0 >> TIME_SHIFT << POSITION_BITS
}

impl Stamps {
    #[inline]
    fn set(&self, place: usize, end: u64, now: Cycle) {
        self.0[place].store(time_bits(now) | end.wrapping_sub(1) & POSITION, Relaxed);
    }

    /// Stamps the bytes up to `end` that are about to follow the `unread`, if there is room.
    #[inline]
    pub fn put(&self, unread: Range<u64>, end: u64, now: Cycle) {
        let vacant = (self.0.iter()).position(|stamp| !is_of(stamp.load(Relaxed), &unread));
        vacant.inspect(|&place| self.set(place, end, now));
    }

    /// The time of the first `unread` write that has a stamp. It may be later than `recently`.
    #[inline]
    pub fn oldest(&self, unread: Range<u64>, recently: Cycle) -> Option<Cycle> {
        let stamps = self.0.iter().map(|slot| slot.load(Relaxed));
        let lead = |stamp: u64| stamp.wrapping_sub(time_bits(recently)) as i64 >> POSITION_BITS;
        let lead = stamps
            .filter(|&stamp| is_of(stamp, &unread))
            .map(lead)
            .min()?;
        let units = (recently.0 >> TIME_SHIFT).saturating_add_signed(lead);
        Some(Cycle(units << TIME_SHIFT))
    }
}

/// A writer's own record, for a reader on another core. Loading a stamp would wait for its cache line.
#[derive(Default)]
pub struct Stamper {
    /// Where each stamped write ends. The places take turns.
    ends: [AtomicU64; PLACES],
    next: AtomicUsize,
}

impl Stamper {
    /// Whether the oldest stamp has served, once the reader has taken `delivered` bytes.
    #[inline]
    pub fn has_room(&self, delivered: u64) -> bool {
        self.ends[self.next.load(Relaxed) % PLACES].load(Relaxed) <= delivered
    }

    /// Stamps the bytes up to `end`, in the place of the oldest stamp.
    #[inline]
    pub fn put(&self, stamps: &Stamps, end: u64, now: Cycle) {
        let place = self.next.load(Relaxed) % PLACES;
        self.next.store(place + 1, Relaxed);
        self.ends[place].store(end, Relaxed);
        stamps.set(place, end, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_unread_write_gives_the_time_across_the_wraps_of_both_fields() {
        for (start, epoch) in [
            (0, 1 << 20),
            (POSITION - 15, (1 << 41) - 320),
            (7 << 40, 9 << 44),
        ] {
            let at = |step: u64| Cycle(epoch + 160 * step);
            let (stamper, [written, mirrored]) =
                (Stamper::default(), [(); 2].map(|()| Stamps::default()));
            for write in 0..6 {
                let end = start + 10 * (write + 1);
                mirrored.put(start..end - 10, end, at(write));
                assert_eq!(stamper.has_room(start), write < 4);
                stamper
                    .has_room(start)
                    .then(|| stamper.put(&written, end, at(write)));
            }
            for (stamps, recently) in [(&written, at(0)), (&mirrored, at(1 << 30))] {
                let oldest = |read: u64| stamps.oldest(start + read..start + 60, recently);
                assert_eq!(
                    [0, 9, 10, 39, 40].map(oldest),
                    [Some(at(0)), Some(at(0)), Some(at(1)), Some(at(3)), None]
                );
            }
            assert!(stamper.has_room(start + 10));
            stamper.put(&written, start + 61, at(8));
            assert_eq!(written.oldest(start..start + 61, at(9)), Some(at(1)));
            assert_eq!(written.oldest(start + 60..start + 61, at(9)), Some(at(8)));
        }
    }
}
