//! Notices a fork that none of our handlers saw, such as a raw clone. Its child has our books but
//! not our mappings, and so passes every call through.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::Advice;

#[repr(align(4096))]
struct Page(AtomicBool);

/// The kernel zeroes it in every child.
static WIPED_ON_FORK: Page = Page(AtomicBool::new(false));
static IS_ARMED: AtomicBool = AtomicBool::new(false);

/// Called before there are any books.
pub fn arm() {
    accept_fork();
    let page = std::ptr::from_ref(&WIPED_ON_FORK).cast_mut().cast();
    // SAFETY: the page holds only this flag, for which zero is valid.
    let armed = unsafe { rustix::mm::madvise(page, size_of::<Page>(), Advice::LinuxWipeOnFork) };
    IS_ARMED.store(armed.is_ok(), Relaxed);
}

/// Has every later call pass through, as in such a child.
pub fn stand_down() {
    IS_ARMED.store(true, Relaxed);
    WIPED_ON_FORK.0.store(false, Relaxed);
}

/// Called in a child whose books have been put right.
pub fn accept_fork() {
    WIPED_ON_FORK.0.store(true, Relaxed);
}

#[inline]
pub fn must_pass_through() -> bool {
    !WIPED_ON_FORK.0.load(Relaxed) && IS_ARMED.load(Relaxed)
}
