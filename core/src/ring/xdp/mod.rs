//! The AF_XDP ring: an XDP program steers flows to one socket on each receive queue.

mod assembler;
mod attachment;
mod bpf;
mod cursor;
mod netdev;
mod nic;
pub(crate) mod probe;
mod program;
mod receiver;
mod rules;
mod sender;
mod setup;
mod socket;
#[cfg(test)]
pub(super) mod tests;
mod umem;

pub use attachment::Attachment;
pub use setup::open;
