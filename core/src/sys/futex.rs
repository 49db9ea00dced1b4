//! Futexes that other processes share. The kernel checks the addresses, and writes nothing there.

use std::time::Duration;

use super::hook_guard::HookGuard;
use super::raw::{input, syscall};
use super::{Result, poll};

/// Sleeps while `word` holds `expected`, and ends as [`poll::sleep`] does.
#[inline]
pub fn sleep(guard: &HookGuard, word: *const u32, expected: u32, limit: Duration) -> Result<usize> {
    let (word, limit) = (word.expose_provenance(), input(guard.sleep_limit(limit)));
    let arguments = [word, libc::FUTEX_WAIT as usize, expected as usize, limit];
    // SAFETY: the kernel only reads.
    unsafe { poll::cancellably(libc::SYS_futex, arguments) }
}

#[inline]
pub fn wake_all(word: *const u32) {
    let arguments = [word.addr(), libc::FUTEX_WAKE as usize, i32::MAX as usize];
    // SAFETY: the call touches no memory.
    let _ = unsafe { syscall(libc::SYS_futex, arguments) };
}
