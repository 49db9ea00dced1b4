//! Network interfaces.

use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub kind: InterfaceKind,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// Up, with a carrier.
    pub is_running: bool,
    /// Those that are ready for use.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterfaceKind {
    Ethernet,
    Veth,
    /// 802.1Q, on the interface with the index `parent`.
    Vlan {
        parent: u32,
        id: u16,
    },
    Loopback,
    /// Not Ethernet, or a port of a bridge or a bond.
    Other,
}
