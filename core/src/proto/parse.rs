//! From a received frame to a UDP datagram, with the checks that Linux makes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use super::checksum::Sum;
use super::ip_options::{check_ipv4_options, ipv6_extensions_len};
use super::{Framing, IPV4_HEADER, IPV6_HEADER, UDP, UDP_HEADER, ethernet};
use FrameError::{Checksum, Malformed, Unsupported};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// Never a mapped address, and with no scope.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub ttl: u8,
    pub tos: u8,
    /// Within the frame.
    pub payload: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameError {
    /// Cut short, with a wrong length or option, or with an address that cannot be on a wire.
    Malformed,
    Checksum,
    /// For another MAC address or VLAN.
    Foreign,
    /// Not UDP, a fragment, or with an option that only the kernel can act on.
    Unsupported,
}

/// Checks all that the frame alone can tell. Whether its destination is ours is up to the caller.
#[inline]
pub fn parse_frame(
    frame: &[u8],
    framing: &Framing,
    has_verified_checksums: bool,
) -> Result<Datagram, FrameError> {
    let (ethertype, bytes) = framing.open(frame)?;
    let packet = Packet {
        bytes,
        offset: frame.len() - bytes.len(),
        has_verified_checksums,
        accepts_unfinished_checksum: framing.accepts_unfinished_checksum,
    };
    match ethertype {
        ethernet::IPV4 => packet.parse_ipv4(),
        ethernet::IPV6 => packet.parse_ipv6(),
        _ => Err(Unsupported),
    }
}

/// A frame from its IP header on.
struct Packet<'a> {
    bytes: &'a [u8],
    offset: usize,
    has_verified_checksums: bool,
    accepts_unfinished_checksum: bool,
}

impl Packet<'_> {
    #[inline(always)]
    fn parse_ipv4(&self) -> Result<Datagram, FrameError> {
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
        let header: &[u8; IPV4_HEADER] = self.bytes.first_chunk().ok_or(Malformed)?;
        if !matches!(header[0], 0x45..=0x4f) {
            return Err(Malformed);
        }
        let header_len = usize::from(header[0] & 0xf) * 4;
        let total_len = usize::from(number(header, 2));
        let segment = self.bytes.get(header_len..total_len).ok_or(Malformed)?;
        let mut sum = Sum::default().with(header);
        if header_len > IPV4_HEADER {
            let options = &self.bytes[IPV4_HEADER..header_len];
            check_ipv4_options(options)?;
            sum = sum.with(options);
        }
        if !self.has_verified_checksums && !sum.is_valid() {
            return Err(Checksum);
        }
        if header[9] != UDP || number(header, 6) & MORE_FRAGMENTS_AND_OFFSET != 0 {
            return Err(Unsupported);
        }
        let source = Ipv4Addr::from(field::<4>(header, 12));
        let destination = Ipv4Addr::from(field::<4>(header, 16));
        if is_martian_ipv4(source, destination) {
            return Err(Malformed);
        }
        let udp: &[u8; UDP_HEADER] = segment.first_chunk().ok_or(Malformed)?;
        let segment = trimmed(segment, number(udp, 4).into())?;
        if number(udp, 6) != 0 {
            self.check_udp(&header[12..], segment)?;
        }
        Ok(Datagram {
            source: (source, number(udp, 0)).into(),
            destination: (destination, number(udp, 2)).into(),
            ttl: header[8],
            tos: header[1],
            payload: self.payload(header_len, segment),
        })
    }

    #[inline(always)]
    fn parse_ipv6(&self) -> Result<Datagram, FrameError> {
        let (header, rest) = (self.bytes.split_first_chunk::<IPV6_HEADER>()).ok_or(Malformed)?;
        let source = Ipv6Addr::from(field::<16>(header, 8));
        let destination = Ipv6Addr::from(field::<16>(header, 24));
        if header[0] >> 4 != 6 || is_martian_ipv6(source, destination) {
            return Err(Malformed);
        }
        let rest = rest.get(..number(header, 4).into()).ok_or(Malformed)?;
        let extensions_len = match header[6] {
            UDP => 0,
            next => ipv6_extensions_len(next, rest)?,
        };
        let segment = &rest[extensions_len..];
        let udp: &[u8; UDP_HEADER] = segment.first_chunk().ok_or(Malformed)?;
        let segment = trimmed(segment, number(udp, 4).into())?;
        if number(udp, 6) == 0 {
            return Err(Checksum);
        }
        self.check_udp(&header[8..], segment)?;
        Ok(Datagram {
            source: (source, number(udp, 0)).into(),
            destination: (destination, number(udp, 2)).into(),
            ttl: header[7],
            tos: (number(header, 0) >> 4) as u8,
            payload: self.payload(IPV6_HEADER + extensions_len, segment),
        })
    }

    #[inline(always)]
    fn check_udp(&self, addresses: &[u8], segment: &[u8]) -> Result<(), FrameError> {
        if self.has_verified_checksums {
            return Ok(());
        }
        let pseudo = Sum::of_pseudo_header(addresses).with_number(segment.len() as u16);
        let is_good = (self.accepts_unfinished_checksum && pseudo.folded() == field(segment, 6))
            || pseudo.with(segment).is_valid();
        is_good.then_some(()).ok_or(Checksum)
    }

    #[inline(always)]
    fn payload(&self, ip_headers_len: usize, segment: &[u8]) -> Range<usize> {
        let start = self.offset + ip_headers_len;
        start + UDP_HEADER..start + segment.len()
    }
}

#[inline(always)]
fn trimmed(segment: &[u8], udp_len: usize) -> Result<&[u8], FrameError> {
    let is_whole = |segment: &&[u8]| segment.len() >= UDP_HEADER;
    segment.get(..udp_len).filter(is_whole).ok_or(Malformed)
}

#[inline(always)]
fn is_martian_ipv4(source: Ipv4Addr, destination: Ipv4Addr) -> bool {
    let is_bad_source = match source.octets() {
        // A host with no address yet can talk to its own link.
        [0, 0, 0, 0] => !matches!(destination.octets(), [224, 0, 0, _] | [255, 255, 255, 255]),
        _ => source.is_loopback() || source.is_multicast() || source.is_broadcast(),
    };
    is_bad_source || destination.is_loopback() || destination.is_unspecified()
}

#[inline(always)]
fn is_martian_ipv6(source: Ipv6Addr, destination: Ipv6Addr) -> bool {
    const LINK_SCOPE: u8 = 2;
    let is_internal = |ip: Ipv6Addr| ip.is_loopback() || ip.to_ipv4_mapped().is_some();
    source.is_multicast()
        || is_internal(source)
        || is_internal(destination)
        || destination.is_unspecified()
        || (destination.is_multicast() && destination.octets()[1] & 0xf < LINK_SCOPE)
}

#[inline(always)]
fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[offset..offset + N]);
    bytes
}

#[inline(always)]
fn number(header: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(field(header, offset))
}
