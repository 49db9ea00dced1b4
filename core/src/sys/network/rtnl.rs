//! Questions that wait for the kernel's RTNL lock, which a driver holds for as long as it resets.
//!
//! Whoever asks one keeps our descriptors from changing meanwhile. So a call that would open one
//! waits just as long, and work that can be put off is.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::per_process::PerProcess;

static ASKERS: PerProcess<AtomicU32> = PerProcess::new();

/// Lasts as long as such a question.
pub struct RtnlWait(());

impl RtnlWait {
    pub fn begin() -> Self {
        ASKERS.get().fetch_add(1, Relaxed);
        Self(())
    }

    pub fn is_under_way() -> bool {
        ASKERS.get().load(Relaxed) > 0
    }
}

impl Drop for RtnlWait {
    fn drop(&mut self) {
        ASKERS.get().fetch_sub(1, Relaxed);
    }
}
