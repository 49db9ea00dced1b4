//! What every send and receive asks of the whole process.

use std::sync::atomic::AtomicBool;

pub(crate) static FLAGS: Flags = Flags {
    wants_service: AtomicBool::new(false),
    is_capturing: AtomicBool::new(false),
    spins_for_ever: AtomicBool::new(false),
};

/// Aligned so that all lie in one cache line.
#[repr(align(4))]
pub(crate) struct Flags {
    pub wants_service: AtomicBool,
    pub is_capturing: AtomicBool,
    /// Waits do, so each thread has a core of its own.
    pub spins_for_ever: AtomicBool,
}
