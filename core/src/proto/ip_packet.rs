//! From a received frame to what its IP packet carries, with the checks that Linux makes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::checksum::Sum;
use super::ip_options::{check_ipv4_options, ipv6_extensions_len};
use super::layout::{IPV4_HEADER, IPV6_HEADER};
use super::{Framing, ethernet};
use FrameError::{Checksum, Malformed, Unsupported};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameError {
    /// Cut short, with a wrong length or option, or with an address that cannot be on a wire.
    Malformed,
    Checksum,
    /// For another MAC address or VLAN.
    Foreign,
    /// Of another protocol, a fragment, or with an option that only the kernel can act on.
    Unsupported,
}

/// Which checksums need no adding up.
#[derive(Clone, Copy)]
pub(super) struct Trust {
    pub has_verified_checksums: bool,
    pub accepts_unfinished_checksum: bool,
}

/// A packet with sound IP headers.
pub(super) struct IpPacket<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub ttl: u8,
    pub tos: u8,
    pub payload: &'a [u8],
    /// Of the payload, within the bytes that were parsed.
    pub offset: usize,
    addresses: &'a [u8],
    protocol: u8,
    trust: Trust,
}

impl IpPacket<'_> {
    #[inline(always)]
    pub fn pseudo_header_sum(&self, len: usize) -> Sum {
        Sum::of_pseudo_header(self.addresses, self.protocol).with_number(len as u16)
    }

    #[inline(always)]
    pub fn check(&self, segment: &[u8], checksum: [u8; 2]) -> Result<(), FrameError> {
        if self.trust.has_verified_checksums {
            return Ok(());
        }
        let pseudo = self.pseudo_header_sum(segment.len());
        let is_good = (self.trust.accepts_unfinished_checksum && pseudo.folded() == checksum)
            || pseudo.with(segment).is_valid();
        is_good.then_some(()).ok_or(Checksum)
    }
}

/// What a packet carries. Each family of addresses gets its own inlined copy of `from_packet`.
pub(super) trait FromPacket<'a>: Sized {
    const PROTOCOL: u8;

    fn from_packet(packet: IpPacket<'a>) -> Result<Self, FrameError>;
}

#[inline(always)]
pub(super) fn parse_ethernet<'a, T: FromPacket<'a>>(
    frame: &'a [u8],
    framing: &Framing,
    has_verified_checksums: bool,
) -> Result<T, FrameError> {
    let (ethertype, bytes) = framing.open(frame)?;
    let offset = frame.len() - bytes.len();
    let trust = Trust {
        has_verified_checksums,
        accepts_unfinished_checksum: framing.accepts_unfinished_checksum,
    };
    match ethertype {
        ethernet::IPV4 => parse_ipv4(bytes, offset, trust),
        ethernet::IPV6 => parse_ipv6(bytes, offset, trust),
        _ => Err(Unsupported),
    }
}

#[inline(always)]
pub(super) fn parse_ipv4<'a, T: FromPacket<'a>>(
    bytes: &'a [u8],
    offset: usize,
    trust: Trust,
) -> Result<T, FrameError> {
    const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
    let header: &[u8; IPV4_HEADER] = bytes.first_chunk().ok_or(Malformed)?;
    if !matches!(header[0], 0x45..=0x4f) {
        return Err(Malformed);
    }
    let header_len = usize::from(header[0] & 0xf) * 4;
    let total_len = usize::from(number(header, 2));
    let payload = bytes.get(header_len..total_len).ok_or(Malformed)?;
    let options = &bytes[IPV4_HEADER..header_len];
    if !options.is_empty() {
        check_ipv4_options(options)?;
    }
    if !trust.has_verified_checksums && !Sum::default().with(header).with(options).is_valid() {
        return Err(Checksum);
    }
    if header[9] != T::PROTOCOL || number(header, 6) & MORE_FRAGMENTS_AND_OFFSET != 0 {
        return Err(Unsupported);
    }
    let source = Ipv4Addr::from(field::<4>(header, 12));
    let destination = Ipv4Addr::from(field::<4>(header, 16));
    if is_martian_ipv4(source, destination) {
        return Err(Malformed);
    }
    T::from_packet(IpPacket {
        source: source.into(),
        destination: destination.into(),
        ttl: header[8],
        tos: header[1],
        payload,
        offset: offset + header_len,
        addresses: &header[12..],
        protocol: T::PROTOCOL,
        trust,
    })
}

#[inline(always)]
pub(super) fn parse_ipv6<'a, T: FromPacket<'a>>(
    bytes: &'a [u8],
    offset: usize,
    trust: Trust,
) -> Result<T, FrameError> {
    let (header, rest) = bytes.split_first_chunk::<IPV6_HEADER>().ok_or(Malformed)?;
    let source = Ipv6Addr::from(field::<16>(header, 8));
    let destination = Ipv6Addr::from(field::<16>(header, 24));
    if header[0] >> 4 != 6 || is_martian_ipv6(source, destination) {
        return Err(Malformed);
    }
    let rest = rest.get(..number(header, 4).into()).ok_or(Malformed)?;
    let extensions_len = match header[6] {
        next if next == T::PROTOCOL => 0,
        next => ipv6_extensions_len(next, rest, T::PROTOCOL)?,
    };
    T::from_packet(IpPacket {
        source: source.into(),
        destination: destination.into(),
        ttl: header[7],
        tos: (number(header, 0) >> 4) as u8,
        payload: &rest[extensions_len..],
        offset: offset + IPV6_HEADER + extensions_len,
        addresses: &header[8..],
        protocol: T::PROTOCOL,
        trust,
    })
}

#[inline(always)]
fn is_martian_ipv4(source: Ipv4Addr, destination: Ipv4Addr) -> bool {
    let is_bad_source = match source.octets() {
        // A host with no address yet can talk to its own link.
        [0, 0, 0, 0] => !matches!(destination.octets(), [224, 0, 0, _] | [255, 255, 255, 255]),
        _ => source.is_loopback() || source.is_multicast() || source.is_broadcast(),
    };
    is_bad_source
        || source == destination
        || destination.is_loopback()
        || destination.is_unspecified()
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
pub(super) fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[offset..offset + N]);
    bytes
}

#[inline(always)]
pub(super) fn number(header: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(field(header, offset))
}

/// Of an IP packet that nobody has checked.
pub fn is_for_a_group(packet: &[u8]) -> bool {
    match packet.first().map(|first| first >> 4) {
        Some(4) => matches!(packet.get(16), Some(224..240)),
        _ => packet.get(24) == Some(&0xff),
    }
}
