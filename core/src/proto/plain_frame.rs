//! Frames of the commonest shape: unicast IPv4 for our own MAC address, with no VLAN tag or IP option.
//! They get the same checks as any other, in code from which the other shapes have dropped out.

use super::ip_packet::{Trust, field, number, parse_ipv4};
use super::layout::{ETHERNET_HEADER, IPV4_HEADER, TCP};
use super::tcp::TcpFrame;
use super::{Datagram, FrameError, Framing, ethernet};

#[derive(Clone, Copy)]
pub struct PlainFrame<'a> {
    packet: &'a [u8],
    trust: Trust,
}

impl<'a> PlainFrame<'a> {
    #[inline(always)]
    pub fn of(frame: &'a [u8], framing: &Framing, has_verified_checksums: bool) -> Option<Self> {
        let headers: &[u8; ETHERNET_HEADER + IPV4_HEADER] = frame.first_chunk()?;
        let is_plain = number(headers, ETHERNET_HEADER - 2) == ethernet::IPV4
            && headers[ETHERNET_HEADER] == 0x45
            && !(224..240).contains(&headers[ETHERNET_HEADER + 16])
            && field(headers, 0) == framing.mac
            && framing.vlan.is_none();
        is_plain.then(|| Self {
            packet: &frame[ETHERNET_HEADER..],
            trust: Trust {
                has_verified_checksums,
                accepts_unfinished_checksum: framing.accepts_unfinished_checksum,
            },
        })
    }

    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        self.packet[9] == TCP
    }

    /// As [`super::parse_frame`].
    #[inline(always)]
    pub fn datagram(self) -> Result<Datagram, FrameError> {
        parse_ipv4(self.packet, ETHERNET_HEADER, self.trust)
    }

    /// As [`super::tcp::parse_segment`].
    #[inline(always)]
    pub fn segment(self) -> Result<TcpFrame<'a>, FrameError> {
        parse_ipv4(self.packet, ETHERNET_HEADER, self.trust)
    }
}
