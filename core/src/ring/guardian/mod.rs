//! The guardian: a process that keeps the privileges which a server drops, and that tells the
//! peers when the server is killed. docs/guardian.md describes it. This is the program's side,
//! and what both sides share; [`super::guardian_server`] is the other.
//!
//! A program's processes share one [`door`], through which each opens a channel of its own.
//! Without a guardian, the same calls use the process's own privileges.

mod channel;
pub mod door;
mod lease;
pub mod message;
mod repair;
mod tuple;
mod ward;

pub use door::adopt_inherited;
pub(super) use lease::{Lease, QueueFiles};
pub(super) use repair::Connection;
pub use repair::{Repair, is_in_repair};
pub use tuple::Tuple;
pub use ward::{Ward, inject, is_present};
