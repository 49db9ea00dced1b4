//! Words of shared memory that the kernel marks when a thread dies: robust futexes.
//!
//! Unlike a closing descriptor, the mark is there before anyone can learn of the death another way.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use linux_raw_sys::general::{robust_list, robust_list_head};

use super::mapping::PAGE;
use super::raw::{input, syscall};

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
        self.holders[side & 1].load(Acquire) & u64::from(libc::FUTEX_OWNER_DIED) != 0
    }
}

/// The thread's robust list. It replaces libc's, so only a thread of ours may have one.
pub struct Holder {
    head: robust_list_head,
    thread: u64,
}

// SAFETY: only the kernel follows its pointers.
unsafe impl Send for Holder {}

impl Holder {
    pub fn new() -> Box<Self> {
        let mut holder = Box::new(Self {
            head: robust_list_head {
                list: robust_list {
                    next: ptr::null_mut(),
                },
                futex_offset: std::mem::offset_of!(RobustFutexes, holders) as _,
                list_op_pending: ptr::null_mut(),
            },
            thread: rustix::thread::gettid().as_raw_pid() as u64,
        });
        holder.hold([].into_iter());
        register(input(&holder.head));
        holder
    }

    /// Holds exactly these. The kernel stops at one that has been unmapped.
    pub fn hold<'a>(&mut self, futexes: impl Iterator<Item = (&'a RobustFutexes, usize)>) {
        let mut next = input(&self.head);
        for (RobustFutexes { links, holders }, side) in futexes {
            links[side].store(next, Release);
            // The partner reads the word on every call, so it is written only once.
            if holders[side].load(Acquire) != self.thread {
                holders[side].store(self.thread, Release);
            }
            next = input(&links[side]);
        }
        self.head.list.next = ptr::with_exposed_provenance_mut(next);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        register(0);
    }
}

fn register(head: usize) {
    let head_bytes = size_of::<robust_list_head>();
    // SAFETY: the kernel reads the list only when the thread ends, and checks each address.
    let _ = unsafe { syscall(libc::SYS_set_robust_list, [head, head_bytes]) };
}
