//! The engine's unit of time.

/// A monotonic time, or a duration, in microseconds.
pub type Micros = u64;

pub const MILLISECOND: Micros = 1000;
