//! Flow tags.

use std::num::NonZeroU32;

/// The most steering rules that one ring holds.
pub const MAX_RULES: usize = crate::shm::mailbox::TAGS;

/// Names a steering rule in 24 bits, never all zeros or all ones, with which NICs say "no tag". It
/// is only a hint: the rule may have gone, and another have its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowTag(NonZeroU32);

impl FlowTag {
    /// `None` past [`MAX_RULES`].
    pub(super) fn of(index: usize) -> Option<Self> {
        Self::from_bits((MAX_RULES + index) as u32).filter(|_| index < MAX_RULES)
    }

    /// Reads a tag that a device returned.
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        NonZeroU32::new(bits)
            .filter(|_| (1..0xff).contains(&(bits >> 16)))
            .map(Self)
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
