//! What keeps a whole process from borrowing.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::sys::{allocator, lock, panic};

pub static USES_IO_URING: AtomicBool = AtomicBool::new(false);
pub static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Calls under way that may take away what a give-back from a NIC ring needs.
pub static CREDENTIAL_CHANGES: PerProcess<AtomicUsize> = PerProcess::new();

/// A library behind ours has its own read or write.
pub static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
pub static IS_SANDBOXED: AtomicBool = AtomicBool::new(false);

static INTERLUDES: PerProcess<AtomicUsize> = PerProcess::new();
static HELD_BACK_UNTIL: PerProcess<Mutex<Moment>> = PerProcess::new();

/// Nothing is borrowed while it lasts.
pub struct Interlude(());

impl Interlude {
    pub fn begin() -> Self {
        INTERLUDES.get().fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Interlude {
    fn drop(&mut self) {
        INTERLUDES.get().fetch_sub(1, SeqCst);
    }
}

/// The program needs what a borrow would take.
pub fn hold_back(time: Duration) {
    *lock(HELD_BACK_UNTIL.get()) = Moment::now() + time;
}

pub(super) fn check() -> Result<(), Reason> {
    Err(match () {
        _ if panic::has_happened() => Reason::InternalError,
        _ if IS_SANDBOXED.load(SeqCst) => Reason::Sandboxed,
        _ if allocator::is_short() => Reason::OutOfResources,
        _ if Moment::now() < *lock(HELD_BACK_UNTIL.get()) => Reason::OutOfResources,
        _ if USES_IO_URING.load(SeqCst) => Reason::IoUring,
        _ if IS_EXITING.load(SeqCst) || INTERLUDES.get().load(SeqCst) > 0 => Reason::ProcessChange,
        _ => return Ok(()),
    })
}
