//! The lengths of headers, and the protocol numbers in them.

use super::protocol::Protocol;

pub const ETHERNET_HEADER: usize = 14;
pub const VLAN_TAG: usize = 4;
pub const IPV4_HEADER: usize = 20;
pub const IPV6_HEADER: usize = 40;
pub const UDP_HEADER: usize = 8;
pub const TCP: u8 = Protocol::Tcp as u8;
pub const UDP: u8 = Protocol::Udp as u8;
