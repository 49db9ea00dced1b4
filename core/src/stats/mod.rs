//! Counters in shared memory, for `accel stats` to read.
//!
//! Nothing here fails or waits for a reader. A record that cannot be had in the process's file
//! lives on the heap, and is counted as unlisted.

mod advice;
mod codes;
mod counters;
pub mod directory;
mod dump;
mod file;
pub mod format;
#[cfg(test)]
mod manual;
mod program;
mod reason;
mod record_handle;
mod records;
pub mod reporter;
mod store;
mod summary;
mod sums;
mod totals;

pub use codes::Path;
pub use counters::{Counter, ProcessCounter, RingCounter, SocketCounter, WaitCounter};
pub(crate) use file::{StatsFile, allocate_and_map};
pub use reason::Reason;
pub use records::{Listing, RingStats, SocketStats, WaitSetStats};
pub use store::{count, is_published, publish, publish_in, withdraw};
pub(crate) use store::{prepare_to_fork, published_file};
pub use summary::Summary;
pub use sums::Sums;
