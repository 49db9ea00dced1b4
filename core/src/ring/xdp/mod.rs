//! The XDP ring. One XDP program serves every process on an interface: it copies a steered frame to
//! its process's ring buffer, or redirects it to the AF_XDP queues of the one process that has them.

mod attachment;
mod link_check;
mod netdev;
mod nic;
mod packet_socket;
pub(crate) mod probe;
mod rules;
mod seat;
mod setup;
mod tags;
#[cfg(test)]
pub(super) mod tests;
mod uplink;
mod zero_copy;

pub use super::bpf::is_proof_of_privilege;
pub use attachment::Attachment;
pub use rules::Rules;
pub use seat::{Access, Seat, Token};
pub use setup::open;
pub use uplink::{Uplink, ports_under};
