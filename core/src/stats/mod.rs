//! Counters in shared memory, for `accel stats` to read.
//!
//! Nothing here fails or waits for a reader. A record that cannot be had in the process's file
//! lives on the heap, and is counted as unlisted.

mod codes;
mod counters;
pub mod directory;
mod file;
pub mod format;
#[cfg(test)]
mod manual;
mod reason;
mod records;
mod store;

pub use codes::{Path, Protocol};
pub use counters::{Counter, ProcessCounter, RingCounter, SocketCounter};
pub use reason::Reason;
pub use records::{RingStats, SocketStats};
pub use store::{configure, count, is_published, publish, withdraw};
