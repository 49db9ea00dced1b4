//! Protocol types and logic, with no I/O and no clock.

#![forbid(unsafe_code)]

mod flow_key;

pub use crate::stats::Protocol;
pub use flow_key::FlowKey;
