//! What the rings on network interfaces have in common: UDP frames in and out of a [`Nic`].

mod device;
mod inbox;
mod port;
mod registry;
mod ring;

pub use device::{Frame, Frames, Nic, RuleId};
pub use inbox::{Inbox, SourceFilter, Subscription};
pub use registry::{TICK, find, network_revision};
pub use ring::{NicRing, Steering, Transmitter};
