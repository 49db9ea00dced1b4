//! Rings: a device's queues, a steering table, and dispatch from one to the other's sinks. Each
//! kind has a folder; the queues, doorbells and service thread that they share are here.

mod any;
pub mod capture;
mod channel;
pub mod datagram;
mod device;
mod dispatch;
mod doorbell;
mod flags;
mod flows;
mod foreign;
pub mod guardian;
pub mod guardian_server;
#[cfg(all(any(test, fuzzing), not(loom)))]
pub mod hostile;
pub mod local;
#[cfg(all(test, loom))]
mod loom_tests;
mod mailbox;
mod nap;
pub mod nic;
pub mod nic_device;
mod owner;
mod partner;
mod queue;
mod queues;
pub mod rdma;
pub mod service;
mod steering;
mod tag;
#[cfg(test)]
mod tests;
pub mod trial;
pub mod verbs;
pub mod xdp;

pub use any::AnyRing;
pub use channel::Channel;
pub use device::{BATCH, Batch, Completion, Device};
pub use dispatch::{DropCause, Ring, Sink};
pub use doorbell::{Doorbell, ProcessToken, heirloom};
pub use mailbox::Lane;
pub use owner::FlowOwner;
pub use queue::{QueueError, ReaderPhase, WriterPhase};
pub use steering::SinkId;
pub use tag::{FlowTag, MAX_RULES};

/// Part of every name and message, so that processes of different versions never meet.
const PROTOCOL_VERSION: u32 = 1;

/// The atomics of shared memory, which loom replaces when it checks the protocols.
mod shared {
    #[cfg(not(all(test, loom)))]
    pub use std::sync::atomic::{AtomicU64, fence};

    #[cfg(all(test, loom))]
    pub use loom::sync::atomic::{AtomicU64, fence};
}
