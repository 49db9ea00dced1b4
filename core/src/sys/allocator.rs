//! A heap of our own, because hooks run inside the program's allocator and its signal handlers.
//!
//! Rust aborts when an allocation fails. So when the kernel refuses more memory, a reserve takes
//! over, and memory counts as **short**: nothing new is tracked or borrowed, and no buffer grows.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;

use super::block_cache;
use super::fault::{self, Step};
use super::hook_guard::Thread;
use super::mapping::{self, PAGE};

const RESERVE_BYTES: usize = 4 << 20;
/// After each block. They begin at multiples of 16, so no two then share a cache line.
const PADDING: usize = 48;

static HEAP: Mutex<Heap> = Mutex::new(Heap {
    usual: Dlmalloc::new(),
    reserve: Dlmalloc::new_with_allocator(&RESERVE),
});
static RESERVE: Reserve = Reserve {
    start: AtomicPtr::new(ptr::null_mut()),
    is_taken: AtomicBool::new(false),
};
static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);

pub struct Heap {
    usual: Dlmalloc,
    reserve: Dlmalloc<&'static Reserve>,
}

impl Heap {
    fn allocate_as_usual(&mut self, layout: Layout) -> *mut u8 {
        let block = match fault::check(Step::Allocation) {
            // SAFETY: a layout's alignment is a power of two.
            Ok(()) => unsafe { self.usual.malloc(layout.size() + PADDING, layout.align()) },
            Err(_) => ptr::null_mut(),
        };
        if block.is_null() {
            HAS_RUN_OUT.store(true, Relaxed);
        }
        block
    }
}

/// Use it only inside a [`super::hook_guard::HookGuard`], where no handler can interrupt it.
pub struct Allocator;

// SAFETY: dlmalloc meets the contract, the mutex serialises it, and each block goes back to the
// heap that it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(block) = block_cache::take(layout) {
            return block;
        }
        let mut heap = freeze();
        let block = heap.allocate_as_usual(layout);
        if !block.is_null() || Thread::current().spares_reserve.load(Relaxed) {
            return block;
        }
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { heap.reserve.malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if let Some((block, layout)) = block_cache::exchange(block, layout) {
            // SAFETY: the cache gives a block back with its own layout.
            unsafe { free(block, layout) }
        }
    }
}

/// # Safety
/// As [`GlobalAlloc::dealloc`].
unsafe fn free(block: *mut u8, layout: Layout) {
    let mut heap = freeze();
    // SAFETY: the caller's contract is dlmalloc's.
    unsafe {
        match RESERVE.holds(block) {
            true => heap.reserve.free(block, layout.size(), layout.align()),
            false => (heap.usual).free(block, layout.size() + PADDING, layout.align()),
        }
    }
}

/// Called as a thread ends.
pub(super) fn close_block_cache() {
    // SAFETY: each was given up with that layout.
    block_cache::close(|block, layout| unsafe { free(block, layout) });
}

/// Keeps every thread out of the heap, so that a fork copies it in one piece.
pub fn freeze() -> MutexGuard<'static, Heap> {
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether memory has run out, and the kernel still refuses as much as the reserve holds.
#[inline]
pub fn is_short() -> bool {
    HAS_RUN_OUT.load(Relaxed) && !has_recovered()
}

#[cold]
fn has_recovered() -> bool {
    let (mut heap, layout) = (freeze(), Layout::new::<[u8; RESERVE_BYTES]>());
    let probe = heap.allocate_as_usual(layout);
    if !probe.is_null() {
        // SAFETY: it has just been allocated with this layout.
        unsafe {
            heap.usual
                .free(probe, layout.size() + PADDING, layout.align())
        };
        HAS_RUN_OUT.store(false, Relaxed);
    }
    !probe.is_null()
}

/// Called once the process has a socket. No other pays for the address space.
pub fn map_reserve() {
    let _heap = freeze();
    RESERVE.map();
}

/// Makes the program's mlockall, which counts every mapping against its limit, and fills them.
pub fn without_reserve<T>(call: impl FnOnce() -> T) -> T {
    let _heap = freeze();
    if RESERVE.is_taken.load(Relaxed) || RESERVE.start.load(Relaxed).is_null() {
        return call();
    }
    // SAFETY: it holds nothing until it is taken, which needs the heap.
    let _ = unsafe {
        rustix::mm::munmap(
            RESERVE.start.swap(ptr::null_mut(), Relaxed).cast(),
            RESERVE_BYTES,
        )
    };
    let outcome = call();
    RESERVE.map();
    outcome
}

/// Makes room in a buffer that we can do without, and says whether there was memory for it.
pub fn try_reserve(buffer: &mut Vec<u8>, additional: usize) -> bool {
    let spares_reserve = &Thread::current().spares_reserve;
    spares_reserve.store(true, Relaxed);
    let outcome = buffer.try_reserve_exact(additional);
    spares_reserve.store(false, Relaxed);
    outcome.is_ok()
}

/// It is not resident until it is used, and changes only while the heap is locked.
struct Reserve {
    start: AtomicPtr<u8>,
    is_taken: AtomicBool,
}

impl Reserve {
    fn holds(&self, block: *mut u8) -> bool {
        self.is_taken.load(Relaxed)
            && block.addr().wrapping_sub(self.start.load(Relaxed).addr()) < RESERVE_BYTES
    }

    fn map(&self) -> Option<*mut u8> {
        if self.start.load(Relaxed).is_null() {
            self.start.store(
                mapping::map_unlocked(RESERVE_BYTES, 0).ok()?.cast(),
                Relaxed,
            );
        }
        Some(self.start.load(Relaxed))
    }
}

// SAFETY: the bytes are handed out once, and nothing is ever released.
unsafe impl dlmalloc::Allocator for &'static Reserve {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let is_due = |_: &*mut u8| size <= RESERVE_BYTES && !self.is_taken.swap(true, Relaxed);
        (self.map().filter(is_due))
            .map_or((ptr::null_mut(), 0, 0), |start| (start, RESERVE_BYTES, 0))
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        PAGE
    }
}
