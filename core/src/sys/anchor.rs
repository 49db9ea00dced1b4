//! Keeping a file open with no descriptor.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{MapFlags, ProtFlags};

use super::Result;
use super::mapping::PAGE;

/// An inaccessible mapping. It holds the open file, and so its flock, in this process and in every
/// one forked from it, until they exec or end.
pub struct Anchor(AtomicPtr<c_void>);

impl Anchor {
    pub fn new(file: BorrowedFd<'_>) -> Result<Self> {
        let (access, flags) = (ProtFlags::empty(), MapFlags::SHARED);
        // SAFETY: the kernel picks an unused address.
        let page = unsafe { rustix::mm::mmap(ptr::null_mut(), PAGE, access, flags, file, 0) }?;
        Ok(Self(AtomicPtr::new(page)))
    }

    /// For this process alone.
    pub fn release(&self) {
        let page = self.0.swap(ptr::null_mut(), Relaxed);
        if !page.is_null() {
            // SAFETY: the page is ours, and nothing refers to it.
            let _ = unsafe { rustix::mm::munmap(page, PAGE) };
        }
    }
}
