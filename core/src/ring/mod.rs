//! Rings: a device's queues, a steering table, and dispatch from one to the other's sinks. Each
//! kind has a folder.

mod any;
#[allow(unsafe_code)]
mod bpf;
mod channel;
mod dispatch;
mod flows;
mod kept;
pub mod local;
pub mod nic;
mod owner;
mod partner;
pub mod rdma;
mod steering;
mod tag;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
pub mod verbs;
#[allow(unsafe_code)]
pub mod xdp;

pub use any::AnyRing;
pub use bpf::assigner;
pub use bpf::sequence_reader::{FirstNumbers, SequenceReader};
pub use channel::{Channel, Transport};
pub use dispatch::{BATCH, Batch, Sink};
pub use owner::FlowOwner;
pub use partner::Responsiveness;
pub use steering::{SinkId, SteeringTable};
pub use tag::{FlowTag, MAX_RULES};
