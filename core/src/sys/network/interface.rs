//! Network interfaces.

use std::net::IpAddr;

use linux_raw_sys::netlink::{
    IFLA_BOND_ACTIVE_SLAVE, IFLA_BOND_MODE, IFLA_INET6_CONF, IFLA_IPOIB_MODE, IFLA_VLAN_ID,
    IFLA_VLAN_PROTOCOL, IFLA_XDP_PROG_ID, IPOIB_MODE_DATAGRAM, ifaddrmsg, ifinfomsg,
};

use super::rtnl::RtnlWait;
use crate::sys::netlink::{Attributes, Netlink, Request};
use crate::sys::plain::Plain;
use crate::sys::{Errno, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub kind: InterfaceKind,
    /// All zeros for IPoIB.
    pub mac: [u8; 6],
    pub mtu: u32,
    /// Up, with a carrier.
    pub is_running: bool,
    /// Those that are ready for use.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterfaceKind {
    /// A NIC itself.
    Ethernet,
    Veth,
    /// 802.1Q, on the interface with the index `parent`.
    Vlan {
        parent: u32,
        id: u16,
    },
    Bond(Bond),
    Ipoib(IpoibLink),
    Loopback,
    /// Any other kind, such as a bridge, MACsec, a macvlan or a bond in another mode, and the
    /// ports of any bond or bridge.
    Other,
}

/// A bond in active-backup or 802.3ad mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bond {
    /// In active-backup mode, the index of the one port in use, unless all are down.
    pub active_port: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpoibLink {
    pub address: [u8; 20],
    pub broadcast: [u8; 20],
    pub is_in_connected_mode: bool,
}

/// Fails with ENODEV if there is none.
pub fn interface(index: u32) -> Result<Interface> {
    let _wait = RtnlWait::begin();
    if index.cast_signed() <= 0 {
        return Err(Errno::NODEV);
    }
    let mut netlink = Netlink::open(None)?;
    let (link, attributes) = netlink.get(&link_request(index))?;
    let mut found = describe(&link, attributes);
    add_addresses(&mut netlink, std::slice::from_mut(&mut found))?;
    Ok(found)
}

/// In the order of their indexes. A change during the call can be missed, but a monitor reports it.
pub fn interfaces() -> Result<Vec<Interface>> {
    let _wait = RtnlWait::begin();
    let mut netlink = Netlink::open(None)?;
    let mut all = Vec::new();
    netlink.dump(&link_request(0), |link, attributes| {
        all.push(describe(&link, attributes));
    })?;
    all.sort_unstable_by_key(|interface| interface.index);
    add_addresses(&mut netlink, &mut all)?;
    Ok(all)
}

fn read_link<T>(index: u32, read: impl FnOnce(ifinfomsg, Attributes<'_>) -> T) -> Result<T> {
    let _wait = RtnlWait::begin();
    let mut netlink = Netlink::open(None)?;
    let (link, attributes) = netlink.get(&link_request(index))?;
    Ok(read(link, attributes))
}

/// No monitor reports a change of IPv6's.
pub(super) fn mtu_of(index: u32, is_ipv6: bool) -> Result<u32> {
    const DEVCONF_MTU6: usize = 2;
    let mtu = read_link(index, |_, link| {
        let own = ipv6_setting(link, DEVCONF_MTU6).filter(|_| is_ipv6);
        own.or_else(|| link.value(libc::IFLA_MTU))
    })?;
    mtu.ok_or(Errno::NODEV)
}

/// Whether its frames have Ethernet's header.
pub(super) fn is_ethernet(index: u32) -> Result<bool> {
    read_link(index, |link, _| link.ifi_type == libc::ARPHRD_ETHER)
}

/// IPv6's, which a router's advertisement can set.
pub(super) fn hop_limit_of(index: u32) -> Option<u8> {
    const DEVCONF_HOPLIMIT: usize = 1;
    let limit = read_link(index, |_, link| ipv6_setting(link, DEVCONF_HOPLIMIT));
    limit.ok()??.try_into().ok()
}

fn ipv6_setting(link: Attributes<'_>, place: usize) -> Option<u32> {
    let ipv6 = (link.nested(libc::IFLA_AF_SPEC)).nested(libc::AF_INET6 as u16);
    let (settings, _) = ipv6.bytes(IFLA_INET6_CONF as u16)?.as_chunks();
    settings.get(place).copied().map(u32::from_ne_bytes)
}

/// The indexes of a bond's ports.
pub fn ports_of(bond: u32) -> Result<Vec<u32>> {
    let _wait = RtnlWait::begin();
    let mut ports = Vec::new();
    Netlink::open(None)?.dump(&link_request(0), |link: ifinfomsg, attributes| {
        if attributes.value(libc::IFLA_MASTER) == Some(bond) {
            ports.push(link.ifi_index.cast_unsigned());
        }
    })?;
    Ok(ports)
}

/// Whether a VLAN of any kind in this namespace is on the interface.
pub fn carries_vlans(index: u32) -> Result<bool> {
    let _wait = RtnlWait::begin();
    let mut is_any = false;
    Netlink::open(None)?.dump(&link_request(0), |_: ifinfomsg, attributes| {
        let kind = (attributes.nested(libc::IFLA_LINKINFO)).text(libc::IFLA_INFO_KIND);
        is_any |= kind == Some(b"vlan")
            && attributes.value(libc::IFLA_LINK) == Some(index)
            && !attributes.has(libc::IFLA_LINK_NETNSID);
    })?;
    Ok(is_any)
}

/// The id of the XDP program that is attached.
pub fn xdp_program_on(interface: &Interface) -> Option<u32> {
    let _wait = RtnlWait::begin();
    let (mut netlink, request) = (Netlink::open(None).ok()?, link_request(interface.index));
    let (_, attributes) = netlink.get::<ifinfomsg>(&request).ok()?;
    let xdp = attributes.nested(libc::IFLA_XDP);
    xdp.value(IFLA_XDP_PROG_ID as u16)
}

fn link_request(index: u32) -> Request {
    let mut wanted = ifinfomsg::zeroed();
    wanted.ifi_index = index.cast_signed();
    Request::new(libc::RTM_GETLINK, &wanted)
}

fn describe(link: &ifinfomsg, attributes: Attributes<'_>) -> Interface {
    const RUNNING: u32 = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
    let name = attributes.text(libc::IFLA_IFNAME).unwrap_or_default();
    Interface {
        index: link.ifi_index.cast_unsigned(),
        name: String::from_utf8_lossy(name).into_owned(),
        kind: kind(link, attributes),
        mac: attributes.value(libc::IFLA_ADDRESS).unwrap_or_default(),
        mtu: attributes.value(libc::IFLA_MTU).unwrap_or_default(),
        is_running: link.ifi_flags & RUNNING == RUNNING,
        addresses: Vec::new(),
    }
}

fn kind(link: &ifinfomsg, attributes: Attributes<'_>) -> InterfaceKind {
    if link.ifi_type == libc::ARPHRD_LOOPBACK {
        return InterfaceKind::Loopback;
    }
    if attributes.has(libc::IFLA_MASTER) {
        return InterfaceKind::Other;
    }
    let info = attributes.nested(libc::IFLA_LINKINFO);
    match info.text(libc::IFLA_INFO_KIND) {
        Some(b"ipoib") => ipoib(attributes, info.nested(libc::IFLA_INFO_DATA))
            .map_or(InterfaceKind::Other, InterfaceKind::Ipoib),
        _ if link.ifi_type != libc::ARPHRD_ETHER => InterfaceKind::Other,
        Some(b"veth") => InterfaceKind::Veth,
        Some(b"vlan") => {
            vlan(attributes, info.nested(libc::IFLA_INFO_DATA)).unwrap_or(InterfaceKind::Other)
        }
        Some(b"bond") => bond(info.nested(libc::IFLA_INFO_DATA))
            .map_or(InterfaceKind::Other, InterfaceKind::Bond),
        // A stacked device may encrypt, spread or rewrite frames, and a ring would skip that.
        Some(_) => InterfaceKind::Other,
        None if (attributes.value(libc::IFLA_LINK))
            .is_some_and(|lower: u32| lower != link.ifi_index.cast_unsigned()) =>
        {
            InterfaceKind::Other
        }
        None => InterfaceKind::Ethernet,
    }
}

/// Other modes reorder, repeat or rewrite frames.
fn bond(data: Attributes<'_>) -> Option<Bond> {
    const ACTIVE_BACKUP: u8 = 1;
    const LACP: u8 = 4;
    let active_port = data.value(IFLA_BOND_ACTIVE_SLAVE as u16);
    matches!(data.value(IFLA_BOND_MODE as u16)?, ACTIVE_BACKUP | LACP)
        .then_some(Bond { active_port })
}

/// The flag in the address says only that the driver could use connected mode.
fn ipoib(link: Attributes<'_>, data: Attributes<'_>) -> Option<IpoibLink> {
    Some(IpoibLink {
        address: link.value(libc::IFLA_ADDRESS)?,
        broadcast: link.value(libc::IFLA_BROADCAST)?,
        is_in_connected_mode: data.value::<u16>(IFLA_IPOIB_MODE as u16)?
            != IPOIB_MODE_DATAGRAM as u16,
    })
}

/// `None` for 802.1ad, and for a parent in another namespace, whose index means nothing here.
fn vlan(link: Attributes<'_>, data: Attributes<'_>) -> Option<InterfaceKind> {
    let protocol = u16::from_be_bytes(data.value(IFLA_VLAN_PROTOCOL as u16)?);
    let is_plain = i32::from(protocol) == libc::ETH_P_8021Q && !link.has(libc::IFLA_LINK_NETNSID);
    is_plain.then_some(InterfaceKind::Vlan {
        parent: link.value(libc::IFLA_LINK)?,
        id: data.value(IFLA_VLAN_ID as u16)?,
    })
}

fn add_addresses(netlink: &mut Netlink, sorted: &mut [Interface]) -> Result<()> {
    const NOT_READY: u8 = (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) as u8;
    let request = Request::new(libc::RTM_GETADDR, &ifaddrmsg::zeroed());
    netlink.dump(&request, |address: ifaddrmsg, attributes| {
        // Where there are both, IFA_ADDRESS is the far end of a point-to-point link.
        let ip = (attributes.ip(libc::IFA_LOCAL)).or_else(|| attributes.ip(libc::IFA_ADDRESS));
        if matches!(address.ifa_family.into(), libc::AF_INET | libc::AF_INET6)
            && address.ifa_flags & NOT_READY == 0
            && let Ok(position) =
                sorted.binary_search_by_key(&address.ifa_index, |found| found.index)
        {
            sorted[position].addresses.extend(ip);
        }
    })
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
        let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn only_known_kinds_of_ethernet_link_are_taken_for_a_nic() {
        let kind_of = |attributes: Vec<u8>| {
            let link = ifinfomsg {
                ifi_type: libc::ARPHRD_ETHER,
                ifi_index: 4,
                ..ifinfomsg::zeroed()
            };
            kind(&link, Attributes(&attributes))
        };
        let named = |name: &str| {
            let text = attribute(libc::IFLA_INFO_KIND, format!("{name}\0").as_bytes());
            kind_of(attribute(libc::IFLA_LINKINFO, &text))
        };
        assert_eq!(kind_of(vec![]), InterfaceKind::Ethernet);
        assert_eq!(named("veth"), InterfaceKind::Veth);
        for name in [
            "macsec", "bond", "team", "bridge", "macvlan", "vxlan", "new",
        ] {
            assert_eq!(named(name), InterfaceKind::Other, "{name}");
        }
        let on = |lower: u32| kind_of(attribute(libc::IFLA_LINK, lower.as_bytes()));
        assert_eq!(
            [on(4), on(3)],
            [InterfaceKind::Ethernet, InterfaceKind::Other]
        );
    }

    /// Only a real InfiniBand port can have such an interface.
    #[test]
    fn an_ipoib_interface_is_told_by_its_driver() {
        let kind_of = |driver: &[u8], mode: u16, more: Vec<u8>| {
            let data = [attribute(1, &[1, 0x80]), attribute(2, mode.as_bytes())].concat();
            let info = [attribute(1, driver), attribute(2, &data)].concat();
            let all = [
                attribute(1, &[7; 20]),
                attribute(2, &[9; 20]),
                attribute(18, &info),
                more,
            ];
            let link = ifinfomsg {
                ifi_type: libc::ARPHRD_INFINIBAND,
                ..ifinfomsg::zeroed()
            };
            kind(&link, Attributes(&all.concat()))
        };
        for (mode, is_in_connected_mode) in [(0, false), (1, true)] {
            let link = IpoibLink {
                address: [7; 20],
                broadcast: [9; 20],
                is_in_connected_mode,
            };
            assert_eq!(
                kind_of(b"ipoib\0", mode, vec![]),
                InterfaceKind::Ipoib(link)
            );
        }
        let master = attribute(libc::IFLA_MASTER, 5u32.as_bytes());
        assert_eq!(kind_of(b"ipoib\0", 0, master), InterfaceKind::Other);
        assert_eq!(kind_of(b"bond\0", 0, vec![]), InterfaceKind::Other);
    }
}
