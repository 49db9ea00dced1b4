//! What keeps a whole process from borrowing.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::stats::Reason;
use crate::sys::per_process::PerProcess;
use crate::sys::{allocator, panic};

pub static USES_IO_URING: AtomicBool = AtomicBool::new(false);
pub static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Calls under way that may take away what a give-back from a NIC ring needs.
pub static CREDENTIAL_CHANGES: PerProcess<AtomicUsize> = PerProcess::new();

pub(super) fn check() -> Result<(), Reason> {
    match (USES_IO_URING.load(SeqCst), IS_EXITING.load(SeqCst)) {
        _ if panic::has_happened() => Err(Reason::InternalError),
        _ if allocator::is_short() => Err(Reason::OutOfResources),
        (true, _) => Err(Reason::IoUring),
        (_, true) => Err(Reason::ProcessChange),
        _ => Ok(()),
    }
}
