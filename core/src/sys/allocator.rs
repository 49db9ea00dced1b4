//! A heap of our own, because hooks run inside the program's allocator and its signal handlers.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::{Mutex, MutexGuard};

use dlmalloc::Dlmalloc;

use super::lock;

static HEAP: Mutex<Dlmalloc> = Mutex::new(Dlmalloc::new());

/// Use it only inside a [`super::critical::Critical`], where no handler can interrupt it.
pub struct Allocator;

// SAFETY: dlmalloc meets the contract, and the mutex serialises it.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { lock(&HEAP).malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { lock(&HEAP).free(block, layout.size(), layout.align()) }
    }
}

/// Keeps every thread out of the heap, so that a fork copies it in one piece.
pub fn freeze() -> MutexGuard<'static, Dlmalloc> {
    lock(&HEAP)
}
