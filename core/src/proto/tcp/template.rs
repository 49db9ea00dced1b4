//! From a segment to an outgoing frame.

use std::net::SocketAddr;

use super::options::TIMESTAMPS_LEN;
use super::parse::CHECKSUM_OFFSET;
use super::segment::TCP_HEADER;
use super::{Transmit, options};
use crate::proto::Framing;
use crate::proto::ip_template::IpTemplate;
use crate::proto::layout::{IPV4_HEADER, TCP};

const LONGEST_SEGMENT: usize = u16::MAX as usize - IPV4_HEADER;

#[derive(Clone, Debug)]
pub struct SegmentTemplate {
    ip: IpTemplate,
}

impl SegmentTemplate {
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
        let ip = IpTemplate::new(framing, next_hop, ends, TCP, ttl, tos, dont_fragment);
        Self { ip }
    }

    #[inline(always)]
    pub fn frame_len(&self, transmit: &Transmit<'_>) -> usize {
        self.ip.len() + TCP_HEADER + options::len(&transmit.header) + transmit.payload_len()
    }

    /// Writes [`Self::frame_len`] bytes and returns their number, or zero if they do not fit in
    /// `frame` or in an IP packet. Offloaded checksums are left zero.
    #[inline(always)]
    pub fn write(
        &mut self,
        transmit: &Transmit<'_>,
        frame: &mut [u8],
        checksums_offloaded: bool,
    ) -> usize {
        // Each arm gets code for its own length, in which no bound needs checking.
        match options::len(&transmit.header) {
            TIMESTAMPS_LEN => self.write_with(TIMESTAMPS_LEN, transmit, frame, checksums_offloaded),
            len => self.write_with(len, transmit, frame, checksums_offloaded),
        }
    }

    #[inline(always)]
    fn write_with(
        &mut self,
        options_len: usize,
        transmit: &Transmit<'_>,
        frame: &mut [u8],
        checksums_offloaded: bool,
    ) -> usize {
        let (Transmit { header, payload }, header_len) = (transmit, TCP_HEADER + options_len);
        let segment_len = header_len + transmit.payload_len();
        let frame_len = self.ip.len() + segment_len;
        if frame_len > frame.len() || segment_len > LONGEST_SEGMENT {
            return 0;
        }
        let segment = self.ip.write(&mut frame[..frame_len], checksums_offloaded);
        let (tcp, body) = segment.split_at_mut(header_len);
        tcp[..4].copy_from_slice(&self.ip.ports);
        options::write_pair([header.sequence, header.acknowledgement], &mut tcp[4..]);
        tcp[12..14].copy_from_slice(&[((header_len / 4) << 4) as u8, header.flags.0]);
        tcp[14..16].copy_from_slice(&header.window.to_be_bytes());
        tcp[CHECKSUM_OFFSET..TCP_HEADER].fill(0);
        options::write(header, &mut tcp[TCP_HEADER..]);
        let (first, second) = body.split_at_mut(payload[0].len());
        first.copy_from_slice(payload[0]);
        if !second.is_empty() {
            second.copy_from_slice(payload[1]);
        }
        if !checksums_offloaded {
            let sum = self.ip.sum.with_number(segment.len() as u16);
            let checksum = sum.with(&segment[4..]).checksum();
            segment[CHECKSUM_OFFSET..][..2].copy_from_slice(&checksum);
        }
        frame_len
    }
}
