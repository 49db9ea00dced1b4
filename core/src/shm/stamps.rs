//! When the oldest unread writes to a queue were made, so that epoll can list flows in that order.
//!
//! Nothing else depends on them, so a partner that writes nonsense here only changes its own turn.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::clock::Cycle;

/// A stamp is the low bits of its write's last position, and above them those of the time.
const POSITION_BITS: u32 = 28;
const POSITION: u64 = (1 << POSITION_BITS) - 1;
/// In units of 32 cycles, an age of some minutes is told from a time to come.
const TIME_SHIFT: u32 = 5;

/// So few that they share the cache line of the tail. 0 is none.
#[derive(Default)]
#[repr(C)]
pub struct Stamps([AtomicU64; 4]);

fn is_of(stamp: u64, unread: &Range<u64>) -> bool {
    stamp != 0
        && stamp.wrapping_sub(unread.start) & POSITION < unread.end.wrapping_sub(unread.start)
}

fn time_bits(moment: Cycle) -> u64 {
    moment.0 >> TIME_SHIFT << POSITION_BITS
}

impl Stamps {
    /// Stamps the `len` bytes that are about to follow the `unread`, and says whether there was
    /// room. If it `must`, it takes the place of the oldest.
    #[inline]
    pub fn put(&self, unread: Range<u64>, len: u64, now: Cycle, must: bool) -> bool {
        let mut new = time_bits(now) | unread.end.wrapping_add(len).wrapping_sub(1) & POSITION;
        for slot in (self.0.iter()).filter(|slot| !is_of(slot.load(Relaxed), &unread)) {
            slot.store(std::mem::take(&mut new), Relaxed);
        }
        let place = |slot: &&AtomicU64| slot.load(Relaxed).wrapping_sub(unread.start) & POSITION;
        if new != 0
            && must
            && let Some(oldest) = self.0.iter().min_by_key(place)
        {
            oldest.store(std::mem::take(&mut new), Relaxed);
        }
        new == 0
    }

    #[inline]
    pub fn copy_from(&self, other: &Self) {
        for (slot, stamp) in self.0.iter().zip(&other.0) {
            slot.store(stamp.load(Relaxed), Relaxed);
        }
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
            let (stamps, at) = (Stamps::default(), |step: u64| Cycle(epoch + 160 * step));
            for write in 0..6 {
                assert_eq!(
                    stamps.put(start..start + 10 * write, 10, at(write), false),
                    write < 4
                );
            }
            for recently in [at(0), at(1 << 30)] {
                let oldest = |read: u64| stamps.oldest(start + read..start + 60, recently);
                assert_eq!(
                    [0, 9, 10, 39, 40].map(oldest),
                    [Some(at(0)), Some(at(0)), Some(at(1)), Some(at(3)), None]
                );
            }
            assert!(stamps.put(start..start + 60, 1, at(8), true));
            assert_eq!(stamps.oldest(start..start + 61, at(9)), Some(at(1)));
            assert!(stamps.put(start + 61..start + 61, 1, at(9), false));
            assert_eq!(stamps.oldest(start + 61..start + 62, at(9)), Some(at(9)));
        }
    }
}
