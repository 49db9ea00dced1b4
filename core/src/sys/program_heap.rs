//! When a library that uses the program's `malloc` may be called with our locks held.
//!
//! A signal handler may have interrupted that allocator. And a forking thread holds the locks of
//! one such as jemalloc while it waits for ours.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::hook_guard::HookGuard;
use super::per_process::PerProcess;
use super::{await_condition, signal};

/// Far longer than any call to a working device.
const EXCLUSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Counts {
    users: AtomicUsize,
    forks: AtomicUsize,
}

static COUNTS: PerProcess<Counts> = PerProcess::new();

/// Counts until it is dropped. A forked child drops it from counts that it no longer uses.
#[must_use]
pub struct Presence(&'static AtomicUsize);

impl Presence {
    fn among(count: &'static AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Never waits. The allocator may be used for as long as the result is kept.
pub fn try_enter() -> Option<Presence> {
    let counts = COUNTS.get();
    let presence = Presence::among(&counts.users);
    (counts.forks.load(SeqCst) == 0 && !signal::is_in_handler()).then_some(presence)
}

/// Called before the first fork handler runs, with no lock held. Keep the result over the fork.
pub fn announce_fork(_: &HookGuard) -> Presence {
    let counts = COUNTS.get();
    let presence = Presence::among(&counts.forks);
    await_condition(EXCLUSION_TIMEOUT, || counts.users.load(SeqCst) == 0);
    presence
}
