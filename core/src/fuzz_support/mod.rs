//! What a hostile partner can do to the local ring, made from arbitrary bytes. The fuzz targets and
//! seeded tests share it, and each function panics on a fault.

mod mailbox;
mod queues;

pub use mailbox::drive_mailbox;
pub use queues::{drive_byte_queue, drive_datagram_queue};

use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    fn byte(&mut self) -> usize {
        self.0.split_off_first().map_or(0, |&byte| byte.into())
    }

    fn pair(&mut self) -> usize {
        self.byte() << 8 | self.byte()
    }

    /// Overwrites one word of `shared`, mostly with a value that is nearly right.
    ///
    /// # Safety
    /// `T` must hold only `AtomicU64`s, and padding that was zeroed and is aligned like them.
    unsafe fn scribble<T>(&mut self, shared: *const T, word: usize) {
        // SAFETY: the caller vouches for it.
        let words =
            unsafe { slice::from_raw_parts(shared.cast::<AtomicU64>(), size_of::<T>() / 8) };
        let word = &words[word % words.len()];
        let (old, number) = (word.load(Relaxed), self.pair() as u64);
        let values = [
            number,
            !number,
            old.wrapping_add(number),
            old.wrapping_sub(number),
            old ^ 1 << (number % 64),
            number.wrapping_mul(0x9e37_79b9_7f4a_7c15),
        ];
        word.store(values[self.byte() % values.len()], Relaxed);
    }
}

#[cfg(test)]
mod tests {
    fn with_seeds(drive: fn(&[u8])) {
        for seed in 0..300 {
            let mut input = [0; 400];
            fastrand::Rng::with_seed(seed).fill(&mut input);
            let run = std::panic::catch_unwind(|| drive(&input));
            assert!(run.is_ok(), "with the seed {seed}");
        }
    }

    #[test]
    fn a_byte_queue_stays_within_its_memory() {
        with_seeds(super::drive_byte_queue);
    }

    #[test]
    fn a_datagram_queue_stays_within_its_memory() {
        with_seeds(super::drive_datagram_queue);
    }

    #[test]
    fn a_mailbox_names_each_tag_and_doorbell_once() {
        with_seeds(super::drive_mailbox);
    }
}
