//! The time of day.

use std::time::SystemTime;

/// In nanoseconds.
#[inline]
pub fn since_epoch() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_nanos() as u64)
}
