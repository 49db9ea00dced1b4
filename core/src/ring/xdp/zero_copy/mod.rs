//! AF_XDP sockets on a device's receive queues, which the driver fills and sends from itself.
//!
//! The attachment binds them and lends them to one process after another. Their queues show at any
//! moment who has each buffer, so a process that is killed loses none.
//!
//! They do without `XDP_USE_NEED_WAKEUP`. With it, ixgbe, ice and i40e stop or slow a whole queue
//! while a process leaves its frames unread.

mod cursor;
mod lending;
mod queues;
mod socket;

pub use lending::{QueueFiles, unbind_when_outgrown};
pub use queues::Queues;
pub use socket::{MOST_QUEUES, Plan, allows_mtu, bind_queues};
