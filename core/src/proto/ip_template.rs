//! What is the same in all of a flow's outgoing frames, up to the ports.

use std::net::{IpAddr, SocketAddr};

use super::checksum::Sum;
use super::layout::{IPV4_HEADER, IPV6_HEADER};
use super::{Framing, as_ipv6, ethernet};

const TAGGED_LINK_HEADER: usize = 18;
const DONT_FRAGMENT: u8 = 0x40;

/// Lengths, the id and checksums are zero in the stored headers.
#[derive(Clone, Debug)]
pub(super) struct IpTemplate {
    link: [u8; TAGGED_LINK_HEADER],
    link_len: usize,
    len: usize,
    ip: IpHeader,
    pub ports: [u8; 4],
    /// Of the pseudo-header and the ports.
    pub sum: Sum,
}

#[derive(Clone, Debug)]
enum IpHeader {
    V4 { bytes: [u8; IPV4_HEADER], id: u16 },
    V6 { bytes: [u8; IPV6_HEADER] },
}

impl IpHeader {
    #[inline(always)]
    fn len(&self) -> usize {
        match self {
            Self::V4 { .. } => IPV4_HEADER,
            Self::V6 { .. } => IPV6_HEADER,
        }
    }
}

impl IpTemplate {
    /// The source and the destination are of one family, where mapped addresses count as IPv4.
    pub fn new(
        framing: &Framing,
        next_hop: [u8; 6],
        ends: [SocketAddr; 2],
        protocol: u8,
        ttl: u8,
        tos: u8,
        dont_fragment: bool,
    ) -> Self {
        let [source, destination] = ends;
        let (ethertype, ip, pseudo_sum) = match ends.map(|end| end.ip().to_canonical()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                let flags = if dont_fragment { DONT_FRAGMENT } else { 0 };
                let start = [0x45, tos, 0, 0, 0, 0, flags, 0, ttl, protocol, 0, 0];
                let bytes = joined(&[&start, &from.octets(), &to.octets()]);
                // Flows between the same two hosts share one space of ids, so they start apart.
                let id = source.port().wrapping_mul(40_503) ^ destination.port();
                let sum = Sum::of_pseudo_header(&bytes[12..], protocol);
                (ethernet::IPV4, IpHeader::V4 { bytes, id }, sum)
            }
            addresses => {
                let [from, to] = addresses.map(|ip| as_ipv6(ip).octets());
                let start = [0x60 | tos >> 4, tos << 4, 0, 0, 0, 0, protocol, ttl];
                let bytes = joined(&[&start, &from, &to]);
                let sum = Sum::of_pseudo_header(&bytes[8..], protocol);
                (ethernet::IPV6, IpHeader::V6 { bytes }, sum)
            }
        };
        let tag = (framing.vlan).map(|id| [ethernet::VLAN, id].map(u16::to_be_bytes));
        let tag = tag.as_ref().map_or(&[][..], |tag| tag.as_flattened());
        let link = [&next_hop, &framing.mac, tag, &ethertype.to_be_bytes()];
        let ports = joined(&[ends.map(|end| end.port().to_be_bytes()).as_flattened()]);
        let link_len = link.iter().map(|part| part.len()).sum();
        Self {
            link: joined(&link),
            link_len,
            len: link_len + ip.len(),
            ip,
            ports,
            sum: pseudo_sum.with(&ports),
        }
    }

    /// Of the link's and IP's headers.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn ip_len(&self) -> usize {
        self.ip.len()
    }

    /// Writes the link's and IP's headers of a packet that fills the frame, and returns the rest.
    #[inline(always)]
    pub fn write<'a>(&mut self, frame: &'a mut [u8], checksums_offloaded: bool) -> &'a mut [u8] {
        // A copy of fixed size is faster, and the IP header overwrites what is too much.
        frame[..TAGGED_LINK_HEADER].copy_from_slice(&self.link);
        let (ip, segment) = frame[self.link_len..].split_at_mut(self.ip_len());
        let segment_len = segment.len() as u16;
        match &mut self.ip {
            IpHeader::V4 { bytes, id } => {
                let total_len = segment_len + IPV4_HEADER as u16;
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
                ip[4..6].copy_from_slice(&segment_len.to_be_bytes());
            }
        }
        segment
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
