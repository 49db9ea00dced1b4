//! What can stop, translate or wrap a packet in the calling thread's network namespace. Nearly every
//! question takes CAP_NET_ADMIN.

pub mod conntrack;
pub mod ipsec;
mod legacy;
pub mod reverse_path;
mod sets;
mod tcx;
mod watcher;

pub use watcher::Watcher;
