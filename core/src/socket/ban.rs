//! What keeps a whole process from borrowing.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::Duration;

use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::sys::{allocator, lock, panic};

/// The first [`IoUringUse`], or 0.
static IO_URING_USE: AtomicU8 = AtomicU8::new(0);
pub static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Calls under way that may take away what a give-back from a NIC ring needs.
pub static CREDENTIAL_CHANGES: PerProcess<AtomicUsize> = PerProcess::new();

/// A library behind ours has its own read or write.
pub static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
pub static IS_SANDBOXED: AtomicBool = AtomicBool::new(false);

static INTERLUDES: PerProcess<AtomicUsize> = PerProcess::new();
static HELD_BACK_UNTIL: PerProcess<Mutex<Moment>> = PerProcess::new();

/// How an io_uring may have come to reach sockets.
#[derive(Clone, Copy)]
pub enum IoUringUse {
    Request = 1,
    Registration,
    Unfollowed,
}

impl IoUringUse {
    pub fn name(self) -> &'static str {
        match self {
            Self::Request => "a request that is not for a file",
            Self::Registration => "io_uring_register",
            Self::Unfollowed => "a ring that cannot be followed",
        }
    }

    /// Says whether it is the first.
    pub fn note(self) -> bool {
        (IO_URING_USE.compare_exchange(0, self as u8, SeqCst, SeqCst)).is_ok()
    }
}

pub fn io_uring_use() -> Option<IoUringUse> {
    let all = [
        IoUringUse::Request,
        IoUringUse::Registration,
        IoUringUse::Unfollowed,
    ];
    let noted = IO_URING_USE.load(SeqCst);
    all.into_iter().find(|&it| it as u8 == noted)
}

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
        _ if io_uring_use().is_some() => Reason::IoUring,
        _ if IS_EXITING.load(SeqCst) || INTERLUDES.get().load(SeqCst) > 0 => Reason::ProcessChange,
        _ => return Ok(()),
    })
}
