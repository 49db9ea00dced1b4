//! The operating system. Most calls are inline, and the few that enter our own hooks pass through them.

pub mod address;
pub mod allocator;
pub mod anchor;
pub mod atomic_ref;
pub mod block_cache;
pub mod buffers;
pub mod clock;
pub mod copy;
pub mod elf;
pub mod fault;
pub mod fault_guard;
#[cfg(feature = "faults")]
mod fault_switch;
pub mod fd_sets;
pub mod file;
pub mod filters;
pub(crate) mod flags;
pub mod fork_family;
pub mod fork_guard;
pub mod futex;
pub mod hook_guard;
pub mod inherited;
pub mod kernel_socket;
pub mod mapping;
pub mod message;
pub(crate) mod netlink;
pub mod network;
pub mod orphan;
pub mod packets;
pub mod panic;
pub mod per_process;
pub mod placement;
pub(crate) mod plain;
pub mod poll;
pub mod prefetch;
pub mod private_fd;
pub mod privilege;
pub mod proc;
pub mod program;
pub mod program_heap;
pub mod range_lock;
pub(crate) mod raw;
pub mod raw_ip;
pub mod robust_futex;
pub mod seccomp;
pub mod side_stack;
pub mod signal;
pub mod sock_diag;
pub mod span;
pub mod spare;
pub mod submission_queue;
pub mod tcp_info;
pub mod thread;
pub(crate) mod thread_variable;

use clock::Moment;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LockResult, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

pub use rustix::io::Errno;

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// Locks a mutex, poisoned or not: one failed call must not fail every later one.
#[inline(always)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let guard = lock_checked(mutex).unwrap_or_else(PoisonError::into_inner);
    fault::pass();
    guard
}

/// As [`Mutex::lock`].
#[inline(always)]
pub fn lock_checked<T>(mutex: &Mutex<T>) -> LockResult<MutexGuard<'_, T>> {
    try_lock(mutex).unwrap_or_else(|| contend_for(mutex))
}

#[inline(always)]
fn try_lock<T>(mutex: &Mutex<T>) -> Option<LockResult<MutexGuard<'_, T>>> {
    match mutex.try_lock() {
        Ok(guard) => Some(Ok(guard)),
        Err(TryLockError::Poisoned(error)) => Some(Err(error)),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// A sleep would cost both threads a system call, and the sleeper its wake-up.
#[cold]
fn contend_for<T>(mutex: &Mutex<T>) -> LockResult<MutexGuard<'_, T>> {
    const LONGEST_SPIN: Duration = Duration::from_micros(50);
    let mut taken = None;
    if flags::FLAGS.spins_for_ever.load(Relaxed) {
        spin_until(LONGEST_SPIN, || {
            taken = try_lock(mutex);
            taken.is_some()
        });
    }
    taken.unwrap_or_else(|| mutex.lock())
}

/// Waits for another process to make `done` true, and says whether it did within `limit`.
pub fn await_condition(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let started = Moment::now();
    while !done() {
        let waited = started.elapsed();
        if waited > limit {
            return false;
        }
        pause((waited / 4).min(Duration::from_millis(5)));
    }
    true
}

/// Sleeps for under a second. Unlike libc's sleeps, it is no cancellation point.
pub fn pause(time: Duration) {
    let _ = rustix::thread::nanosleep(&rustix::time::Timespec {
        tv_sec: 0,
        tv_nsec: time.subsec_nanos().max(1).into(),
    });
}

/// Like [`await_condition`] without sleeping, for what takes microseconds while a socket may be locked.
pub fn spin_until(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let started = clock::Moment::now();
    while !is_done() && started.elapsed() < limit {
        std::hint::spin_loop();
    }
}
