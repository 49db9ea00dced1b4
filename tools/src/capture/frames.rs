//! From records to Ethernet frames, with made-up headers for the flows that have none.

use std::net::SocketAddr;

use etherparse::{
    IpHeaders, NetHeaders, PacketBuilder, PacketBuilderStep, PacketHeaders, TcpHeader,
    TransportHeader,
};
use sockaccel_core::capture::format::{Record, kind};
use sockaccel_core::stats::format::decode_address;

use super::streams::{Segment, Streams};

const TTL: u8 = 64;
const NO_MAC: [u8; 6] = [0; 6];

pub struct Frame {
    pub bytes: Vec<u8>,
    /// Before it was cut to the snap length.
    pub length: u32,
    pub is_sent: bool,
}

/// Gives `None` if the record makes no sense.
pub fn frames_of(
    streams: &mut Streams,
    source: usize,
    record: &Record,
    mut bytes: Vec<u8>,
) -> Option<Vec<Frame>> {
    let (length, is_sent) = (record.length, record.is_sent != 0);
    if let kind::FRAME | kind::FRAME_WITHOUT_CHECKSUMS = record.kind {
        if record.kind == kind::FRAME_WITHOUT_CHECKSUMS && record.captured == length {
            fill_in_checksums(&mut bytes);
        }
        return Some(vec![Frame {
            bytes,
            length,
            is_sent,
        }]);
    }
    let ends = [
        decode_address(&record.local)?,
        decode_address(&record.peer)?,
    ];
    let payload = Payload::padded(bytes, length)?;
    match record.kind {
        kind::DATAGRAM => Some(vec![datagram(ends, is_sent, &payload)?]),
        kind::STREAM => (streams.segments_of(source, ends, record).iter())
            .map(|segment| tcp(ends, segment, &payload))
            .collect(),
        _ => None,
    }
}

/// Zeros stand for the bytes that were not captured, until the headers have been written.
#[derive(Default)]
struct Payload {
    bytes: Vec<u8>,
    padding: usize,
}

impl Payload {
    fn padded(mut bytes: Vec<u8>, length: u32) -> Option<Self> {
        let padding = usize::from(u16::try_from(length).ok()?).checked_sub(bytes.len())?;
        bytes.resize(length as usize, 0);
        Some(Self { bytes, padding })
    }

    /// `bytes` end with this payload.
    fn unpadded_frame(&self, mut bytes: Vec<u8>, is_sent: bool) -> Frame {
        let length = bytes.len() as u32;
        bytes.truncate(bytes.len() - self.padding);
        Frame {
            bytes,
            length,
            is_sent,
        }
    }
}

/// The headers up to IP's, and the source and destination ports.
fn start(
    mut ends: [SocketAddr; 2],
    is_sent: bool,
) -> Option<(PacketBuilderStep<IpHeaders>, [u16; 2])> {
    ends.rotate_left((!is_sent).into());
    let link = PacketBuilder::ethernet2(NO_MAC, NO_MAC);
    let ip = match ends {
        [SocketAddr::V4(from), SocketAddr::V4(to)] => {
            link.ipv4(from.ip().octets(), to.ip().octets(), TTL)
        }
        [SocketAddr::V6(from), SocketAddr::V6(to)] => {
            link.ipv6(from.ip().octets(), to.ip().octets(), TTL)
        }
        _ => return None,
    };
    Some((ip, ends.map(|end| end.port())))
}

fn datagram(ends: [SocketAddr; 2], is_sent: bool, payload: &Payload) -> Option<Frame> {
    let ((ip, [from, to]), mut bytes) = (start(ends, is_sent)?, Vec::new());
    ip.udp(from, to).write(&mut bytes, &payload.bytes).ok()?;
    Some(payload.unpadded_frame(bytes, is_sent))
}

fn tcp(ends: [SocketAddr; 2], segment: &Segment, payload: &Payload) -> Option<Frame> {
    let ((ip, [from, to]), mut bytes) = (start(ends, segment.is_sent)?, Vec::new());
    let header = TcpHeader {
        syn: segment.is_syn,
        psh: segment.has_payload,
        ack: segment.acknowledgement.is_some(),
        acknowledgment_number: segment.acknowledgement.unwrap_or(0),
        ..TcpHeader::new(from, to, segment.sequence, u16::MAX)
    };
    let payload = match segment.has_payload {
        true => payload,
        false => &Payload::default(),
    };
    ip.tcp_header(header)
        .write(&mut bytes, &payload.bytes)
        .ok()?;
    Some(payload.unpadded_frame(bytes, segment.is_sent))
}

/// Does what the NIC will, since Wireshark takes the zeros for errors.
fn fill_in_checksums(frame: &mut [u8]) -> Option<()> {
    let packet = PacketHeaders::from_ethernet_slice(frame).ok()?;
    let (mut transport, payload): (TransportHeader, _) =
        (packet.transport?, packet.payload.slice());
    let mut headers = Vec::new();
    match packet.net? {
        NetHeaders::Ipv4(ip, _) => {
            transport.update_checksum_ipv4(&ip, payload).ok()?;
            ip.write(&mut headers).ok()?;
        }
        NetHeaders::Ipv6(ip, _) => {
            transport.update_checksum_ipv6(&ip, payload).ok()?;
            ip.write(&mut headers).ok()?;
        }
        _ => return None,
    }
    transport.write(&mut headers).ok()?;
    let end = frame.len() - payload.len();
    frame[end.checked_sub(headers.len())?..end].copy_from_slice(&headers);
    Some(())
}

#[cfg(test)]
mod tests {
    use sockaccel_core::stats::format::encode_address;

    use super::*;

    #[test]
    fn a_record_that_makes_no_sense_gives_no_frame() {
        let address = |text: &str| encode_address(text.parse().ok());
        let sound = Record {
            local: address("127.0.0.1:1"),
            peer: address("127.0.0.1:2"),
            length: 65_507,
            ..Record::new(kind::DATAGRAM, true)
        };
        let frames_of = |record| frames_of(&mut Streams::default(), 0, &record, Vec::new());
        let frame = &frames_of(sound).unwrap()[0];
        assert_eq!((frame.length, frame.bytes.len()), (65_549, 42));
        for record in [
            Record { kind: 0, ..sound },
            Record {
                kind: kind::STREAM,
                ..sound
            },
            Record {
                length: 65_508,
                ..sound
            },
            Record {
                length: u32::MAX,
                ..sound
            },
            Record {
                peer: address("[::1]:2"),
                ..sound
            },
            Record {
                peer: address(""),
                ..sound
            },
        ] {
            assert!(frames_of(record).is_none(), "{record:?}");
        }
    }
}
