//! Flow tags.

use std::num::NonZeroU32;

const INDEX_BITS: u32 = MAX_RULES.ilog2();

/// The most steering rules that one ring holds.
pub const MAX_RULES: usize = crate::shm::mailbox::TAGS;

/// Generations run from 1 to this, because NICs use all zeros or all ones to say "no tag".
pub(super) const LAST_GENERATION: u32 = 254;

/// Names a steering rule in 24 bits: an index, and a generation that tells it from the rules that
/// had the index before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowTag(NonZeroU32);

impl FlowTag {
    /// The first tag of an index, or `None` past [`MAX_RULES`].
    pub(super) fn first(index: usize) -> Option<Self> {
        let index = u16::try_from(index).ok()?;
        Self::from_bits(1 << INDEX_BITS | u32::from(index))
    }

    /// The tag of the next rule to have this index.
    pub(super) fn successor(self) -> Self {
        let generation = (self.bits() >> INDEX_BITS) % LAST_GENERATION + 1;
        Self::from_bits(generation << INDEX_BITS | self.index() as u32).unwrap_or(self)
    }

    /// Reads a tag that a device returned. Bits that no tag has give `None`.
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        let valid = (1..=LAST_GENERATION).contains(&(bits >> INDEX_BITS));
        NonZeroU32::new(bits).filter(|_| valid).map(Self)
    }

    #[inline]
    pub fn bits(self) -> u32 {
        self.0.get()
    }

    /// Below [`MAX_RULES`], and below the most rules that the ring has held at once.
    #[inline]
    pub fn index(self) -> usize {
        self.bits() as usize % MAX_RULES
    }
}
