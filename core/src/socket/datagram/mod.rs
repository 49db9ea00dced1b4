//! UDP sockets.
//!
//! The kernel socket stays bound and keeps getting whatever no ring takes. Receiving merges it with
//! any number of **sources**: a local sender's channel, or an inbox on a NIC ring. Sending looks
//! each destination up in a route cache.

mod adjustments;
mod ancillary;
mod claim;
pub mod control;
mod destination;
mod driver;
mod drops;
mod dst_entry;
pub mod eager;
mod eviction;
mod filter;
mod group_filter;
mod memberships;
mod obedience;
mod options;
mod pairing;
mod plan;
mod poll_timer;
mod receive;
mod reinjection;
mod route_search;
mod routing;
mod segments;
mod send;
mod senders;
mod source;
mod steer;
mod take_back;

pub use driver::Datagram;
pub use eviction::evict_driver;
pub use receive::{ReceivingDatagrams, next_length, receive_at_once};
pub use routing::follow_network;
pub use send::{SendingDatagrams, rehearse, send_at_once};
