//! Rings: a device's queues, a steering table, and dispatch from one to the other's sinks.

mod device;
mod dispatch;
pub mod local;
pub mod nic;
mod steering;
mod tag;
#[cfg(test)]
mod tests;
pub mod xdp;

pub use device::{BATCH, Batch, Completion, Device};
pub use dispatch::{DropCause, Ring, Sink};
pub use steering::SinkId;
pub use tag::{FlowTag, MAX_RULES};
