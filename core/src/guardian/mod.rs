//! The guardian: a process that keeps the privileges which a server drops, and that tells the
//! peers when the server is killed. docs/guardian.md describes it. This is the program's side,
//! and what both sides share; the other is part of `accel`.
//!
//! A program's processes share one [`door`], through which each opens a channel of its own.
//! Without a guardian, the same calls use the process's own privileges.

mod blocking;
mod channel;
pub mod door;
mod guarded_socket;
mod lease;
pub mod message;
mod repair;
mod tuple;

pub use blocking::{block_on, is_present};
pub use channel::{ask, outcome};
pub use door::adopt_inherited;
pub use guarded_socket::{GuardedSocket, inject};
pub use lease::{Lease, QueueFiles};
pub use repair::{Connection, NO_PRIVILEGE, REPAIR_REFUSED, Repair, is_in_repair};
pub use tuple::Tuple;
