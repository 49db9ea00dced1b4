//! Protocol types and logic, with no I/O and no clock.

#![forbid(unsafe_code)]

mod checksum;
mod ethernet;
mod flow_key;
mod ip_options;
mod parse;
mod template;

pub use crate::stats::Protocol;
pub use ethernet::{Framing, group_mac};
pub use flow_key::{Endpoint, FlowKey};
pub use parse::{Datagram, FrameError, parse_frame};
pub use template::HeaderTemplate;

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const UDP_HEADER: usize = 8;
const UDP: u8 = 17;
