//! What every send and receive asks of the whole process.

use std::sync::atomic::AtomicBool;

pub(crate) static FLAGS: Flags = Flags {
    wants_service: AtomicBool::new(false),
    is_capturing: AtomicBool::new(false),
};

/// Aligned so that both lie in one cache line.
#[repr(align(2))]
pub(crate) struct Flags {
    pub wants_service: AtomicBool,
    pub is_capturing: AtomicBool,
}
