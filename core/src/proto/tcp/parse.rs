//! From a received frame to a TCP segment.

use std::net::SocketAddr;

use super::segment::TCP_HEADER;
use super::{Flags, Header, Segment, options};
use crate::proto::FrameError::{self, Malformed};
use crate::proto::ip_packet::{self, FromPacket, IpPacket, Trust, field, number};
use crate::proto::layout::TCP;
use crate::proto::{ETHERNET_HEADER, Framing, ethernet};

pub(super) const CHECKSUM_OFFSET: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TcpFrame<'a> {
    /// Never a mapped address, and with no scope.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub segment: Segment<'a>,
}

/// Whether a frame that nobody has checked says so with no VLAN tag or extension header between.
#[inline(always)]
pub fn is_plainly_tcp(frame: &[u8]) -> bool {
    const IPV4_PROTOCOL: usize = ETHERNET_HEADER + 9;
    const IPV6_NEXT_HEADER: usize = ETHERNET_HEADER + 6;
    frame.len() > IPV4_PROTOCOL
        && match number(frame, ETHERNET_HEADER - 2) {
            ethernet::IPV4 => frame[IPV4_PROTOCOL] == TCP,
            ethernet::IPV6 => frame[IPV6_NEXT_HEADER] == TCP,
            _ => false,
        }
}

/// Checks all that the frame alone can tell. Whether its destination is ours is up to the caller.
#[inline(always)]
pub fn parse_segment<'a>(
    frame: &'a [u8],
    framing: &Framing,
    has_verified_checksums: bool,
) -> Result<TcpFrame<'a>, FrameError> {
    ip_packet::parse_ethernet(frame, framing, has_verified_checksums)
}

impl<'a> FromPacket<'a> for TcpFrame<'a> {
    const PROTOCOL: u8 = TCP;

    #[inline(always)]
    fn from_packet(packet: IpPacket<'a>) -> Result<Self, FrameError> {
        let tcp: &[u8; TCP_HEADER] = packet.payload.first_chunk().ok_or(Malformed)?;
        let header_len = usize::from(tcp[12] >> 4) * 4;
        let options = (packet.payload.get(TCP_HEADER..header_len)).ok_or(Malformed)?;
        packet.check(packet.payload, field(tcp, CHECKSUM_OFFSET))?;
        let mut segment = Segment {
            header: Header {
                sequence: u32::from_be_bytes(field(tcp, 4)),
                acknowledgement: u32::from_be_bytes(field(tcp, 8)),
                flags: Flags(tcp[13]),
                window: number(tcp, 14),
                ..Header::default()
            },
            has_unknown_option: false,
            waited: 0,
            payload: &packet.payload[header_len..],
        };
        options::read(options, &mut segment);
        Ok(Self {
            source: (packet.source, number(tcp, 0)).into(),
            destination: (packet.destination, number(tcp, 2)).into(),
            segment,
        })
    }
}

/// Sets the TCP checksum of an IP packet, which padding may follow. Anything else is left as it is.
pub fn complete_checksum(ip_packet: &mut [u8]) {
    let trust = Trust {
        has_verified_checksums: true,
        accepts_unfinished_checksum: true,
    };
    let found = match ip_packet.first().map(|byte| byte >> 4) {
        Some(4) => ip_packet::parse_ipv4(ip_packet, 0, trust),
        _ => ip_packet::parse_ipv6(ip_packet, 0, trust),
    };
    if let Ok(RightChecksum { offset, bytes }) = found {
        ip_packet[offset..][..2].copy_from_slice(&bytes);
    }
}

struct RightChecksum {
    offset: usize,
    bytes: [u8; 2],
}

impl FromPacket<'_> for RightChecksum {
    const PROTOCOL: u8 = TCP;

    fn from_packet(packet: IpPacket<'_>) -> Result<Self, FrameError> {
        let after = packet.payload.get(CHECKSUM_OFFSET + 2..).ok_or(Malformed)?;
        let before = &packet.payload[..CHECKSUM_OFFSET];
        let pseudo = packet.pseudo_header_sum(packet.payload.len());
        Ok(Self {
            offset: packet.offset + CHECKSUM_OFFSET,
            bytes: pseudo.with(before).with(after).checksum(),
        })
    }
}
