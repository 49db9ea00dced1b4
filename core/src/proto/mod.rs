//! Protocol types and logic, with no I/O and no clock.

#![forbid(unsafe_code)]

mod checksum;
mod ethernet;
mod flow_key;
mod ip_options;
mod ip_packet;
mod ip_template;
pub mod ipoib;
mod parse;
mod protocol;
pub mod tcp;
mod template;

pub use ethernet::{Framing, VLAN_ID_MASK, group_mac};
pub use flow_key::{Endpoint, FlowKey, as_ipv6};
pub use ip_packet::FrameError;
pub use parse::{Datagram, parse_frame};
pub use protocol::Protocol;
pub use template::HeaderTemplate;

pub const ETHERNET_HEADER: usize = 14;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const UDP_HEADER: usize = 8;
const TCP: u8 = 6;
const UDP: u8 = 17;
