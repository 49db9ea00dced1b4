//! What processes share: queues, mailboxes, and the ways to wake a thread that waits for them.
//! Whatever the partner can write is checked before it is used.

pub(crate) mod arena;
pub mod circular;
pub mod datagram;
pub(crate) mod doorbell;
pub(crate) mod futex_wait;
pub mod ledger;
#[cfg(all(test, loom))]
mod loom_tests;
pub(crate) mod mailbox;
pub(crate) mod mapped;
pub(crate) mod neutral;
pub mod private_queue;
pub(crate) mod queue;
pub(crate) mod queues;
pub(crate) mod stamps;

pub use doorbell::{Doorbell, ProcessToken, inherited_wake_socket};
pub use mailbox::WaiterSlot;
pub use queue::{QueueError, ReaderPhase, WriterPhase};

/// Part of every name and message, so that processes of different versions never meet.
pub(crate) const PROTOCOL_VERSION: u32 = 3;

/// The atomics of shared memory, which loom replaces when it checks the protocols.
pub(crate) mod atomic {
    #[cfg(not(all(test, loom)))]
    pub use std::sync::atomic::{AtomicU64, fence};

    #[cfg(all(test, loom))]
    pub use loom::sync::atomic::{AtomicU64, fence};
}
