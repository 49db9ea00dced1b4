//! The headers of a flow's outgoing frames, worked out once.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::checksum::Sum;
use super::{Framing, IPV4_HEADER, IPV6_HEADER, UDP, UDP_HEADER, ethernet};

const TAGGED_LINK_HEADER: usize = 18;
const DONT_FRAGMENT: u8 = 0x40;

/// Lengths, the id and checksums are zero in the stored headers.
#[derive(Clone, Debug)]
pub struct HeaderTemplate {
    link: [u8; TAGGED_LINK_HEADER],
    link_len: usize,
    ip: IpHeader,
    ports: [u8; 4],
    /// Of the pseudo-header and the ports.
    udp_sum: Sum,
}

#[derive(Clone, Debug)]
enum IpHeader {
    V4 { bytes: [u8; IPV4_HEADER], id: u16 },
    V6 { bytes: [u8; IPV6_HEADER] },
}

impl HeaderTemplate {
    /// The addresses are of one family, where mapped ones count as IPv4.
    pub fn new(
        framing: &Framing,
        next_hop: [u8; 6],
        source: SocketAddr,
        destination: SocketAddr,
        ttl: u8,
        tos: u8,
        dont_fragment: bool,
    ) -> Self {
        let ends = [source, destination];
        let (ethertype, ip, pseudo_sum) = match ends.map(|end| end.ip().to_canonical()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                let flags = if dont_fragment { DONT_FRAGMENT } else { 0 };
                let start = [0x45, tos, 0, 0, 0, 0, flags, 0, ttl, UDP, 0, 0];
                let bytes = joined(&[&start, &from.octets(), &to.octets()]);
                // Flows between the same two hosts share one space of ids, so they start apart.
                let id = source.port().wrapping_mul(40_503) ^ destination.port();
                let sum = Sum::of_pseudo_header(&bytes[12..]);
                (ethernet::IPV4, IpHeader::V4 { bytes, id }, sum)
            }
            addresses => {
                let [from, to] = addresses.map(|ip| as_ipv6(ip).octets());
                let start = [0x60 | tos >> 4, tos << 4, 0, 0, 0, 0, UDP, ttl];
                let bytes = joined(&[&start, &from, &to]);
                let sum = Sum::of_pseudo_header(&bytes[8..]);
                (ethernet::IPV6, IpHeader::V6 { bytes }, sum)
            }
        };
        let tag = (framing.vlan).map(|id| [ethernet::VLAN, id].map(u16::to_be_bytes));
        let tag = tag.as_ref().map_or(&[][..], |tag| tag.as_flattened());
        let link = [&next_hop, &framing.mac, tag, &ethertype.to_be_bytes()];
        let ports = joined(&[ends.map(|end| end.port().to_be_bytes()).as_flattened()]);
        Self {
            link: joined(&link),
            link_len: link.iter().map(|part| part.len()).sum(),
            ip,
            ports,
            udp_sum: pseudo_sum.with(&ports),
        }
    }

    /// The bytes in front of the payload.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "there are always headers")]
    pub fn len(&self) -> usize {
        self.link_len + self.ip_len() + UDP_HEADER
    }

    /// The most that one frame carries on a path with this MTU.
    #[inline]
    pub fn largest_payload(&self, mtu: u32) -> usize {
        (mtu.min(u16::MAX.into()) as usize).saturating_sub(self.ip_len() + UDP_HEADER)
    }

    /// Writes the headers in front of the payload, which is all of `frame[self.len()..]` and no
    /// more than [`Self::largest_payload`]. Offloaded checksums are left zero.
    #[inline]
    pub fn finish(&mut self, frame: &mut [u8], checksums_offloaded: bool) {
        // A copy of fixed size is faster, and the IP header overwrites what is too much.
        frame[..TAGGED_LINK_HEADER].copy_from_slice(&self.link);
        let (ip, segment) = frame[self.link_len..].split_at_mut(self.ip_len());
        let udp_len = segment.len() as u16;
        match &mut self.ip {
            IpHeader::V4 { bytes, id } => {
                let total_len = udp_len + IPV4_HEADER as u16;
                *id = id.wrapping_add(1);
                ip[..IPV4_HEADER].copy_from_slice(bytes);
                ip[2..4].copy_from_slice(&total_len.to_be_bytes());
                ip[4..6].copy_from_slice(&id.to_be_bytes());
                if !checksums_offloaded {
                    let sum = Sum::default().with(bytes).with_number(total_len);
                    ip[10..12].copy_from_slice(&sum.with_number(*id).checksum());
                }
            }
            IpHeader::V6 { bytes } => {
                ip[..IPV6_HEADER].copy_from_slice(bytes);
                ip[4..6].copy_from_slice(&udp_len.to_be_bytes());
            }
        }
        let (udp, payload) = segment.split_at_mut(UDP_HEADER);
        let checksum = match checksums_offloaded {
            true => [0; 2],
            false => self.udp_checksum(udp_len, payload),
        };
        udp[..4].copy_from_slice(&self.ports);
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        udp[6..].copy_from_slice(&checksum);
    }

    #[inline]
    fn udp_checksum(&self, udp_len: u16, payload: &[u8]) -> [u8; 2] {
        // The length is in both the pseudo-header and the header.
        let sum = self.udp_sum.with_number(udp_len).with_number(udp_len);
        match sum.with(payload).checksum() {
            // Zero would say that there is no checksum.
            [0, 0] => [0xff; 2],
            checksum => checksum,
        }
    }

    #[inline]
    fn ip_len(&self) -> usize {
        match self.ip {
            IpHeader::V4 { .. } => IPV4_HEADER,
            IpHeader::V6 { .. } => IPV6_HEADER,
        }
    }
}

fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}

/// The parts one after another, then zeros.
#[inline]
fn joined<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let (mut bytes, mut filled) = ([0; N], 0);
    for part in parts {
        bytes[filled..][..part.len()].copy_from_slice(part);
        filled += part.len();
    }
    bytes
}
