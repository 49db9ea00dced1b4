//! Words of shared memory that the kernel marks when a thread dies: robust futexes.
//!
//! Unlike a closing descriptor, the mark is there before anyone can learn of the death another way.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::raw::{input, syscall};

const OWNER_DIED: u32 = 1 << 30;

/// An entry of the kernel's robust list. We never follow `next`, so the partner may see it.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Lifeline {
    next: AtomicUsize,
    holder: AtomicU32,
}

impl Lifeline {
    #[inline]
    pub fn is_cut(&self) -> bool {
        self.holder.load(Acquire) & OWNER_DIED != 0
    }
}

/// The kernel's `robust_list_head`. It replaces libc's, so only a thread of ours may have one.
#[repr(C)]
pub struct Holder {
    first: AtomicUsize,
    word_offset: usize,
    pending: usize,
    thread: u32,
}

impl Holder {
    pub fn new() -> Box<Self> {
        let holder = Box::new(Self {
            first: AtomicUsize::new(0),
            word_offset: std::mem::offset_of!(Lifeline, holder),
            pending: 0,
            thread: rustix::thread::gettid().as_raw_pid() as u32,
        });
        holder.hold([].into_iter());
        register(input(&*holder));
        holder
    }

    /// Holds exactly these. The kernel stops at one that has been unmapped.
    pub fn hold<'a>(&self, lifelines: impl Iterator<Item = &'a Lifeline>) {
        let mut next = input(self);
        for lifeline in lifelines {
            // The partner reads this cache line on every call.
            if (lifeline.next.load(Relaxed), lifeline.holder.load(Relaxed)) != (next, self.thread) {
                lifeline.next.store(next, Release);
                lifeline.holder.store(self.thread, Release);
            }
            next = input(lifeline);
        }
        self.first.store(next, Release);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        register(0);
    }
}

fn register(head: usize) {
    let head_bytes = std::mem::offset_of!(Holder, thread);
    // SAFETY: the kernel reads the list only when the thread ends, and checks each address.
    let _ = unsafe { syscall(libc::SYS_set_robust_list, [head, head_bytes]) };
}
