//! What names a flow to the guardian.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::proto::tcp::Flags;
use crate::proto::{FlowKey, Protocol, as_ipv6};

/// A flow's local end and its peer, without scopes, and with IPv4 mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tuple {
    addresses: [[u8; 16]; 2],
    ports: [u16; 2],
    protocol: u32,
}

impl Tuple {
    pub fn new(protocol: Protocol, local: SocketAddr, peer: SocketAddr) -> Self {
        let octets = |end: SocketAddr| as_ipv6(end.ip()).octets();
        Self {
            addresses: [local, peer].map(octets),
            ports: [local.port(), peer.port()],
            protocol: protocol as u32,
        }
    }

    pub fn of(key: &FlowKey) -> Option<Self> {
        Some(Self::new(key.protocol(), key.local(), key.remote()?))
    }

    /// Its number in an IP header.
    pub fn protocol(self) -> u8 {
        self.protocol as u8
    }

    pub fn ports(self) -> [u16; 2] {
        self.ports
    }

    /// The local end and the peer, as the wire has them.
    pub fn ends(self) -> [SocketAddr; 2] {
        let ip = |end: usize| Ipv6Addr::from(self.addresses[end]).to_canonical();
        [0, 1].map(|end| (ip(end), self.ports[end]).into())
    }

    /// The flow that has sent the packet which starts like this, and the length of its IP header. IP
    /// options and extension headers could send it elsewhere, so there must be none.
    fn leading(packet: &[u8]) -> Option<(Self, usize)> {
        let (ips, protocol, header_len) = match field::<10>(packet, 0)? {
            [0x45, .., protocol] => (
                [field::<4>(packet, 12)?, field(packet, 16)?].map(IpAddr::from),
                protocol,
                20,
            ),
            [0x60..0x70, _, _, _, _, _, protocol, _, _, _] => (
                [field::<16>(packet, 8)?, field(packet, 24)?].map(IpAddr::from),
                protocol,
                40,
            ),
            _ => return None,
        };
        let tuple = Self {
            addresses: ips.map(|ip| as_ipv6(ip).octets()),
            ports: [number(packet, header_len)?, number(packet, header_len + 2)?],
            protocol: protocol.into(),
        };
        // A mapped address would pass for an IPv4 flow's.
        ips.iter()
            .all(|ip| ip.to_canonical() == *ip)
            .then_some((tuple, header_len))
    }

    pub fn sending(packet: &[u8]) -> Option<Self> {
        Self::leading(packet).map(|(tuple, _)| tuple)
    }

    /// Whether an IP packet's TCP segment is a SYN, with or without an ACK.
    pub fn is_handshake(packet: &[u8]) -> bool {
        const FLAGS: usize = 13;
        let flags =
            Self::leading(packet).and_then(|(_, header_len)| packet.get(header_len + FLAGS));
        flags.is_some_and(|&flags| Flags(flags).has_any(Flags::SYN))
    }

    /// The flow that would receive an IP packet, if that is a whole TCP segment.
    pub fn receiving(packet: &[u8]) -> Option<Self> {
        const SHORTEST_SEGMENT: usize = 20;
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
        let (mut tuple, header_len) = Self::leading(packet)?;
        let len = match header_len {
            20 if number(packet, 6)? & MORE_FRAGMENTS_AND_OFFSET != 0 => return None,
            20 => usize::from(number(packet, 2)?),
            _ => header_len + usize::from(number(packet, 4)?),
        };
        tuple.addresses.reverse();
        tuple.ports.reverse();
        let is_whole = (header_len + SHORTEST_SEGMENT..=packet.len()).contains(&len);
        (is_whole && tuple.protocol == Protocol::Tcp as u32).then_some(tuple)
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn number(bytes: &[u8], at: usize) -> Option<u16> {
    field(bytes, at).map(u16::from_be_bytes)
}
