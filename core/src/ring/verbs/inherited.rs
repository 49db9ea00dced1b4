//! Keeps a device's command descriptor from other processes. The kernel removes a dead process's
//! steering rules only when the last copy of that descriptor is closed.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::io::FdFlags;

const FREE: u64 = 0;

/// Each is an [`identity`]. A child of a process with more open devices keeps the rest until exec.
static OPEN: [AtomicU64; 64] = [const { AtomicU64::new(FREE) }; _];
static HAS_HANDLER: AtomicBool = AtomicBool::new(false);

/// While it lives, exec closes the descriptor and so does the child of a fork.
pub struct ClosedInChild(Option<&'static AtomicU64>);

impl ClosedInChild {
    pub fn new(fd: RawFd) -> Self {
        if !HAS_HANDLER.swap(true, Relaxed) {
            // SAFETY: the handler only makes system calls.
            unsafe { libc::pthread_atfork(None, None, Some(close_all)) };
        }
        Self(identity(fd).and_then(|identity| {
            // SAFETY: the descriptor is open, since it has an identity.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            rustix::io::fcntl_setfd(fd, FdFlags::CLOEXEC).ok()?;
            (OPEN.iter()).find(|slot| {
                slot.compare_exchange(FREE, identity, Relaxed, Relaxed)
                    .is_ok()
            })
        }))
    }
}

impl Drop for ClosedInChild {
    fn drop(&mut self) {
        if let Some(slot) = self.0 {
            slot.store(FREE, Relaxed);
        }
    }
}

/// The inode above the number, which tells the descriptor from one that took its number.
fn identity(fd: RawFd) -> Option<u64> {
    let number = u32::try_from(fd).ok()?;
    // SAFETY: the number is not negative, and fstat only fails on one that is closed.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    Some(status.st_ino << 32 | u64::from(number))
}

extern "C" fn close_all() {
    for slot in &OPEN {
        let recorded = slot.swap(FREE, Relaxed);
        let fd = recorded as RawFd;
        if recorded != FREE && identity(fd) == Some(recorded) {
            // SAFETY: only the parent's device uses it, and a child never touches that.
            unsafe { rustix::io::close(fd) };
        }
    }
}
