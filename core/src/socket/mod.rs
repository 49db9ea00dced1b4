//! The program's sockets. Streams and datagram sockets drive the machines of [`crate::handover`].
//!
//! Locks are taken in this order: a pool, one socket, a ring, one epoll set, then the rest. Nothing
//! waits for a partner with a socket locked: a give-back begins under the lock, and [`settle`] waits.

mod affinity;
pub mod ban;
mod base;
mod buffers;
mod capture;
pub mod children;
pub mod datagram;
mod error_queue;
mod holders;
mod kinds;
mod last_close;
mod link;
mod modes;
pub mod option_names;
pub mod options;
mod prospect;
mod readiness;
mod reading_errors;
pub mod send_stamps;
mod spin_hints;
mod status;
pub mod stream;
mod supervisor;
pub mod timestamps;
mod transfer;
pub mod travel;
mod watchdog;
pub mod wishes;

pub use base::Base;
pub use holders::{Leg, Loan, expect_exec, pid_namespace};
pub use kinds::{
    SOCKET_AT, SOCKETS, Socket, await_returning_bytes, await_transit, give_back_each, in_use, join,
    settle,
};
pub use last_close::prepare_to_close;
pub use link::{AnyLink, Link};
pub use prospect::Prospect;
pub use readiness::Rings;
pub use reading_errors::ReadingErrors;
pub use supervisor::Supervisor;
pub use transfer::{AtOnce, Attempt, Blocked, InKernel, Transfer, unserved_flag};
