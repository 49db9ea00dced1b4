//! The operating system, reached without passing through our own hooks.

pub mod mapping;
pub mod per_process;
pub mod private_fd;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use rustix::io::{Errno, Result};

/// Locks a mutex, poisoned or not: one failed call must not fail every later one.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
