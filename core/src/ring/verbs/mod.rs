//! The verbs ring's device: a raw packet or IPoIB queue pair, and steering rules in the NIC.

#[rustfmt::skip]
pub(super) mod bindings;
mod chain;
pub(super) mod channel;
pub(super) mod completions;
pub(super) mod context;
pub(super) mod descriptor;
mod device;
pub(super) mod device_pages;
mod discovery;
mod foreign;
mod health;
mod ipoib;
pub(super) mod library;
mod originals;
mod pool;
mod queue_pair;
mod receiver;
mod rules;
mod sender;
mod steerer;
mod sysfs;
#[cfg(test)]
mod tests;

pub use device::open;
pub use discovery::check_vlans;
pub use foreign::{ForeignRules, PairName};
