//! The headers of a UDP flow's outgoing frames, worked out once.

use std::net::SocketAddr;

use super::Framing;
use super::ip_template::IpTemplate;
use super::layout::{UDP, UDP_HEADER};

#[derive(Clone, Debug)]
pub struct HeaderTemplate {
    ip: IpTemplate,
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
        let ip = IpTemplate::new(framing, next_hop, ends, UDP, ttl, tos, dont_fragment);
        Self { ip }
    }

    /// The bytes in front of the payload.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "there are always headers")]
    pub fn len(&self) -> usize {
        self.ip.len() + UDP_HEADER
    }

    /// The most that one frame carries on a path with this MTU.
    #[inline]
    pub fn largest_payload(&self, mtu: u32) -> usize {
        (mtu.min(u16::MAX.into()) as usize).saturating_sub(self.ip.ip_len() + UDP_HEADER)
    }

    /// Writes the headers in front of the payload, which is all of `frame[self.len()..]` and no
    /// more than [`Self::largest_payload`]. Offloaded checksums are left zero.
    #[inline(always)]
    pub fn finish(&mut self, frame: &mut [u8], checksums_offloaded: bool) {
        let segment = self.ip.write(frame, checksums_offloaded);
        let udp_len = segment.len() as u16;
        let (udp, payload) = segment.split_at_mut(UDP_HEADER);
        let checksum = match checksums_offloaded {
            true => [0; 2],
            false => self.udp_checksum(udp_len, payload),
        };
        udp[..4].copy_from_slice(&self.ip.ports);
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        udp[6..].copy_from_slice(&checksum);
    }

    #[inline]
    fn udp_checksum(&self, udp_len: u16, payload: &[u8]) -> [u8; 2] {
        // The length is in both the pseudo-header and the header.
        let sum = self.ip.sum.with_number(udp_len).with_number(udp_len);
        match sum.with(payload).checksum() {
            // Zero would say that there is no checksum.
            [0, 0] => [0xff; 2],
            checksum => checksum,
        }
    }
}
