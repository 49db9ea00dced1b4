//! What can stop, translate or wrap a packet in the calling thread's network namespace. Nearly every
//! question takes CAP_NET_ADMIN.

mod cgroup;
pub mod conntrack;
mod fickle;
pub mod ipsec;
mod legacy;
mod nfnetlink;
mod notices;
mod programs;
pub mod reverse_path;
mod sets;
pub mod tcx;
mod watcher;

pub use cgroup::Cgroup;
pub use notices::RuleNotices;
pub use watcher::Watcher;
