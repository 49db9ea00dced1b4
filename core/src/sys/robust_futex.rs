//! Words of shared memory that the kernel marks when a thread dies: robust futexes.
//!
//! Unlike a closing descriptor, the mark is there before anyone can learn of the death another way.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::mapping::PAGE;
use super::raw::{input, syscall};

const OWNER_DIED: u64 = 1 << 30;

/// One for each of two processes. The first page holds addresses, and has to be private.
#[repr(C)]
pub struct RobustFutexes {
    /// The entries of the kernel's robust list, each one page before its word.
    links: [AtomicUsize; PAGE / size_of::<usize>()],
    /// Only the low half of each is used.
    holders: [AtomicU64; 16],
}

impl RobustFutexes {
    #[inline]
    pub fn has_owner_died(&self, side: usize) -> bool {
        self.holders[side & 1].load(Acquire) & OWNER_DIED != 0
    }
}

/// The kernel's `robust_list_head`. It replaces libc's, so only a thread of ours may have one.
#[repr(C)]
pub struct Holder {
    first: AtomicUsize,
    word_offset: usize,
    pending: usize,
    thread: u64,
}

impl Holder {
    pub fn new() -> Box<Self> {
        let holder = Box::new(Self {
            first: AtomicUsize::new(0),
            word_offset: std::mem::offset_of!(RobustFutexes, holders),
            pending: 0,
            thread: rustix::thread::gettid().as_raw_pid() as u64,
        });
        holder.hold([].into_iter());
        register(input(&*holder));
        holder
    }

    /// Holds exactly these. The kernel stops at one that has been unmapped.
    pub fn hold<'a>(&self, futexes: impl Iterator<Item = (&'a RobustFutexes, usize)>) {
        let mut next = input(self);
        for (RobustFutexes { links, holders }, side) in futexes {
            // The partner reads the word on every call, so it is written only once.
            if links[side].swap(next, Release) == 0 {
                holders[side].store(self.thread, Release);
            }
            next = input(&links[side]);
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
