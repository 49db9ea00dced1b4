//! From a received frame to a UDP datagram, with the checks that Linux makes.

use std::net::SocketAddr;
use std::ops::Range;

use super::FrameError::{self, Checksum, Malformed};
use super::Framing;
use super::ip_packet::{FromPacket, IpPacket, field, number, parse_ethernet};
use super::layout::{UDP, UDP_HEADER};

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

/// Checks all that the frame alone can tell. Whether its destination is ours is up to the caller.
#[inline(always)]
pub fn parse_frame(
    frame: &[u8],
    framing: &Framing,
    has_verified_checksums: bool,
) -> Result<Datagram, FrameError> {
    parse_ethernet(frame, framing, has_verified_checksums)
}

impl FromPacket<'_> for Datagram {
    const PROTOCOL: u8 = UDP;

    #[inline(always)]
    fn from_packet(packet: IpPacket<'_>) -> Result<Self, FrameError> {
        let udp: &[u8; UDP_HEADER] = packet.payload.first_chunk().ok_or(Malformed)?;
        let segment = trimmed(packet.payload, number(udp, 4).into())?;
        match field(udp, 6) {
            [0, 0] if packet.source.is_ipv4() => {}
            [0, 0] => return Err(Checksum),
            checksum => packet.check(segment, checksum)?,
        }
        Ok(Self {
            source: (packet.source, number(udp, 0)).into(),
            destination: (packet.destination, number(udp, 2)).into(),
            ttl: packet.ttl,
            tos: packet.tos,
            payload: packet.offset + UDP_HEADER..packet.offset + segment.len(),
        })
    }
}

#[inline(always)]
fn trimmed(segment: &[u8], udp_len: usize) -> Result<&[u8], FrameError> {
    let is_whole = |segment: &&[u8]| segment.len() >= UDP_HEADER;
    segment.get(..udp_len).filter(is_whole).ok_or(Malformed)
}
