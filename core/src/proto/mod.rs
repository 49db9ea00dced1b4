//! Protocol types and logic, with no I/O and no clock.

#![forbid(unsafe_code)]

mod checksum;
mod ethernet;
mod flow_key;
mod ip_options;
mod ip_packet;
mod ip_template;
pub mod ipoib;
pub(crate) mod layout;
mod parse;
mod plain_frame;
mod protocol;
pub mod tcp;
mod template;

pub use ethernet::{Framing, VLAN_ID_MASK, group_mac};
pub use flow_key::{Endpoint, FlowKey, as_ipv6};
pub use ip_packet::{FrameError, is_for_a_group};
pub use layout::ETHERNET_HEADER;
pub use parse::{Datagram, parse_frame};
pub use plain_frame::PlainFrame;
pub use protocol::Protocol;
pub use template::HeaderTemplate;
