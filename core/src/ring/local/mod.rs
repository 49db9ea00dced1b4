//! The local ring: TCP between two accelerated processes in one network namespace, through shared
//! memory. Whatever the partner can write is checked before it is used.

mod channel;
mod doorbell;
mod mailbox;
mod message;
mod pairing;
mod partner;
mod queue;
mod service;

pub use channel::{Channel, Ticket};
pub use doorbell::{Doorbell, ProcessToken, heirloom};
pub use mailbox::Lane;
pub use pairing::{Pairing, Progress};
pub use partner::{FlowOwner, LocalRing};
pub use queue::{QueueError, ReaderPhase, WriterPhase};
pub use service::{start_service_if_wanted, summon, watch_for_stall};

/// Part of every name and message, so that processes of different versions never meet.
const PROTOCOL_VERSION: u32 = 1;

/// The atomics of shared memory, which loom replaces when it checks the protocols.
mod shared {
    #[cfg(not(all(test, loom)))]
    pub use std::sync::atomic::{AtomicU64, fence};

    #[cfg(all(test, loom))]
    pub use loom::sync::atomic::{AtomicU64, fence};
}

#[cfg(all(test, loom))]
mod loom_tests;
