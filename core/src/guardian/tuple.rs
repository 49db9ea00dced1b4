//! What names a guarded socket.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::proto::{FlowKey, Protocol, as_ipv6};

/// A TCP flow's local end and its peer, without scopes, and with IPv4 mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tuple {
    addresses: [[u8; 16]; 2],
    ports: [u16; 2],
}

impl Tuple {
    pub fn new(local: SocketAddr, peer: SocketAddr) -> Self {
        let octets = |end: SocketAddr| as_ipv6(end.ip()).octets();
        Self {
            addresses: [local, peer].map(octets),
            ports: [local.port(), peer.port()],
        }
    }

    pub fn of(key: &FlowKey) -> Option<Self> {
        let peer = key.remote().filter(|_| key.protocol() == Protocol::Tcp)?;
        Some(Self::new(key.local(), peer))
    }

    /// The local end and the peer, as the wire has them.
    pub fn ends(self) -> [SocketAddr; 2] {
        let ip = |end: usize| Ipv6Addr::from(self.addresses[end]).to_canonical();
        [0, 1].map(|end| (ip(end), self.ports[end]).into())
    }

    /// The flow that would receive an IP packet, if that is a whole TCP segment. IP options and
    /// extension headers could send it elsewhere, so there must be none.
    pub fn receiving(packet: &[u8]) -> Option<Self> {
        const TCP: u8 = libc::IPPROTO_TCP as u8;
        const SHORTEST_SEGMENT: usize = 20;
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
        fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
            bytes.get(at..)?.first_chunk().copied()
        }
        let number = |bytes, at| field(bytes, at).map(u16::from_be_bytes);

        let ([source, destination], segment) = match field(packet, 0)? {
            [0x45, _, _, _, _, _, _, _, _, TCP]
                if number(packet, 6)? & MORE_FRAGMENTS_AND_OFFSET == 0 =>
            {
                let ips = [field::<4>(packet, 12)?, field(packet, 16)?];
                let len = usize::from(number(packet, 2)?);
                (ips.map(IpAddr::from), packet.get(20..len)?)
            }
            [0x60..0x70, _, _, _, _, _, TCP, ..] => {
                let ips = [field::<16>(packet, 8)?, field(packet, 24)?].map(IpAddr::from);
                // A mapped address would pass for an IPv4 flow's.
                if ips.iter().any(|ip| ip.to_canonical().is_ipv4()) {
                    return None;
                }
                (ips, packet.get(40..40 + usize::from(number(packet, 4)?))?)
            }
            _ => return None,
        };
        let header = segment.get(..SHORTEST_SEGMENT)?;
        let local = (destination, number(header, 2)?).into();
        Some(Self::new(local, (source, number(header, 0)?).into()))
    }
}
