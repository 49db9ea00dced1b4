//! Counters in shared memory.

mod reason;

pub use reason::Reason;
