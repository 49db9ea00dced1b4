//! Two ends of a flow, a kernel connection and a ring, with no clock and no system call.
//!
//! Each end has one thread of the program and a service thread. Waits, epoll sets, peeks and a
//! partner that breaks the protocol are left out.

mod channel;
mod driver;
mod heir;
mod kernel;
mod ledger;
mod remote;
mod search;
mod world;

pub use search::{Coverage, History};
pub use world::{Move, Step};
