//! The three sets of the program's select.

use std::ops::Range;
use std::ptr::NonNull;

use super::fault_guard::can_read;

const WORD_BITS: usize = u64::BITS as usize;

/// The lowest of `numbers` in a set that may end before them. They start a word.
pub fn first_within(set: *const u64, numbers: Range<usize>) -> Option<usize> {
    const PIECE: usize = 16;
    NonNull::new(set.cast_mut())?;
    let words = numbers.start / WORD_BITS..numbers.end.div_ceil(WORD_BITS);
    for start in words.clone().step_by(PIECE) {
        let piece = start..words.end.min(start + PIECE);
        can_read(set.wrapping_add(start), piece.len()).then_some(())?;
        // SAFETY: it has just proved readable.
        let mut bits = piece.map(|at| (at, unsafe { set.wrapping_add(at).read_unaligned() }));
        if let Some((at, word)) = bits.find(|&(_, word)| word != 0) {
            return Some(at * WORD_BITS + word.trailing_zeros() as usize);
        }
    }
    None
}

pub struct FdSets {
    count: usize,
    sets: [*mut u64; 3],
}

impl FdSets {
    /// # Safety
    /// Each set must be null or have `count` bits, rounded up to whole words.
    pub unsafe fn new(count: usize, sets: [*mut u64; 3]) -> Self {
        Self { count, sets }
    }

    fn word(&self, set: usize, index: usize) -> Option<NonNull<u64>> {
        assert!(index < self.count.div_ceil(WORD_BITS));
        // SAFETY: the caller of `new` vouched for that many words.
        NonNull::new(self.sets[set]).map(|set| unsafe { set.add(index) })
    }

    fn bits(&self, set: usize, index: usize) -> u64 {
        // SAFETY: as above.
        (self.word(set, index)).map_or(0, |word| unsafe { word.read() })
    }

    /// Those in any set.
    pub fn descriptors(&self, below: usize) -> impl Iterator<Item = usize> {
        let below = below.min(self.count);
        let named = move |index: usize| {
            let any = self.bits(0, index) | self.bits(1, index) | self.bits(2, index);
            let without_lowest = |word: &u64| Some(word & word.wrapping_sub(1));
            let rest =
                std::iter::successors(Some(any), without_lowest).take_while(|&word| word != 0);
            rest.map(move |word| index * WORD_BITS + word.trailing_zeros() as usize)
        };
        (0..below.div_ceil(WORD_BITS))
            .flat_map(named)
            .take_while(move |&fd| fd < below)
    }

    pub fn sets_with(&self, fd: usize) -> impl Iterator<Item = usize> {
        (0..3).filter(move |&set| self.bits(set, fd / WORD_BITS) >> (fd % WORD_BITS) & 1 != 0)
    }

    /// Leaves in the sets only the given pairs of set and descriptor.
    pub fn keep_only(&mut self, ready: &[(usize, usize)]) {
        for set in self.sets.into_iter().filter(|set| !set.is_null()) {
            // SAFETY: the caller of `new` vouched for this many words.
            unsafe { set.write_bytes(0, self.count.div_ceil(WORD_BITS)) };
        }
        for &(set, fd) in ready {
            if let Some(word) = self.word(set, fd / WORD_BITS) {
                // SAFETY: as above.
                unsafe { word.write(word.read() | 1 << (fd % WORD_BITS)) };
            }
        }
    }
}
