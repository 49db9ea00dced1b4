//! The program's sockets and epoll sets: what we know of each, and when a flow is borrowed and
//! given back.
//!
//! Locks are taken in this order: a pool, one socket, a ring, one epoll set, then the rest.

mod borrow;
mod capture;
mod carrier;
pub mod children;
pub mod control;
mod courtship;
pub mod datagram;
pub mod descriptors;
pub mod epoll_set;
mod evidence;
mod give_back;
mod holders;
pub mod io_uring;
mod kernel_calls;
pub mod lifecycle;
mod link;
mod member;
pub mod nic_stream;
mod options;
mod pool;
pub mod process;
mod queue_depths;
mod rdma;
mod receive;
mod recovery;
pub mod registration;
mod rhythm;
mod schedule;
mod send;
mod stall;
mod state;
pub mod table;
mod take_back;
mod transfer;

pub use carrier::Rings;
pub use link::{AnyLink, Link};
pub use pool::{Handle, Locked};
pub use receive::Receive;
pub use send::{FileSource, Send, Source};
pub use state::{Direction, Socket};
pub use transfer::{Attempt, Blocked, InKernel, Shortcut, Transfer};
