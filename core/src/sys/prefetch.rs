//! Hints to the processor's caches. Each covers two lines, since even a small message may straddle.

use std::arch::asm;

#[inline(always)]
pub fn to_read(start: *const u8) {
    // SAFETY: a prefetch cannot fault, and changes nothing.
    unsafe {
        asm!("prefetcht0 [{0}]", "prefetcht0 [{0} + 64]", in(reg) start, options(nostack, preserves_flags, readonly))
    };
}

#[inline(always)]
pub fn to_write(start: *const u8) {
    // SAFETY: as above. An x86-64 processor that lacks the instruction ignores it.
    unsafe {
        asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) start, options(nostack, preserves_flags, readonly))
    };
}
