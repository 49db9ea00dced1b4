//! The verbs ring's device: a raw packet queue pair, and steering rules in the NIC.

#[rustfmt::skip]
mod bindings;
mod chain;
mod channel;
mod completions;
mod context;
mod descriptor;
mod device;
mod device_pages;
mod discovery;
mod health;
mod ipoib;
mod library;
mod pool;
mod queue_pair;
mod receiver;
mod rules;
mod sender;
#[cfg(test)]
mod tests;

pub use device::open;
