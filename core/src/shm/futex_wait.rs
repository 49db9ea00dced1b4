//! Futex waits: short sleeps on a futex in a flow's memory, which cost far less than a doorbell.
//!
//! A reader arms the word, looks once more and sleeps. Whoever changes the flow then ends the wait,
//! after a fence. A waiting thread hears nothing of its kernel socket.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use std::time::Duration;

use super::atomic::{AtomicU64, fence};
use crate::sys::hook_guard::HookGuard;
use crate::sys::{Errno, Result, futex};

/// It is odd while armed, and never repeats, so a second reader that arms it hides no change from
/// the first. The futex is its low half.
#[derive(Default)]
#[repr(transparent)]
pub struct FutexWord(AtomicU64);

impl FutexWord {
    #[inline]
    pub fn arm(&self) -> FutexWait<'_> {
        let armed = self.0.fetch_or(1, AcqRel) | 1;
        fence(SeqCst);
        FutexWait { word: self, armed }
    }

    /// Says whether the caller has to [`Self::wake`] the waiters.
    #[inline]
    pub fn disarm(&self) -> bool {
        let seen = self.0.load(Relaxed);
        let next = seen.wrapping_add(1);
        seen & 1 != 0 && (self.0.compare_exchange(seen, next, AcqRel, Relaxed)).is_ok()
    }

    #[inline]
    pub fn wake(&self) {
        futex::wake_all(self.address());
    }

    #[inline]
    fn address(&self) -> *const u32 {
        ptr::from_ref(&self.0).cast()
    }
}

pub struct FutexWait<'a> {
    word: &'a FutexWord,
    armed: u64,
}

impl FutexWait<'_> {
    /// What the kernel checks before it sleeps.
    #[cfg(all(test, loom))]
    pub fn is_over(&self) -> bool {
        self.word.0.load(Relaxed) != self.armed
    }

    /// Says whether it was ended before `limit`. Fails with EINTR for a signal.
    #[inline]
    pub fn take(self, guard: &HookGuard, limit: Duration) -> Result<bool> {
        match futex::sleep(guard, self.word.address(), self.armed as u32, limit) {
            Ok(_) | Err(Errno::AGAIN) => Ok(true),
            Err(Errno::INTR) => Err(Errno::INTR),
            Err(_) => Ok(false),
        }
    }
}
