//! What the rings on network interfaces have in common.

mod device;

pub use device::{Frame, Frames, Nic, RuleId};
