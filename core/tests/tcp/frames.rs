//! The wire format, with etherparse as the oracle.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, Ipv4Header, Ipv6Header, PacketBuilder, TcpHeader, TcpOptionElement, VlanId,
    ip_number,
};
use fastrand::Rng;
use sockaccel_core::proto::FrameError::{Checksum, Malformed, Unsupported};
use sockaccel_core::proto::tcp::{
    Flags, Header, SackBlock, Segment, SegmentTemplate, TcpFrame, Timestamps, Transmit,
    complete_checksum, parse_segment,
};
use sockaccel_core::proto::{Framing, PlainFrame, parse_frame};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const TTL: u8 = 61;
const TOS: u8 = 0x28;

/// A segment from an interface to its own MAC address, so that one framing serves both ends.
struct Case {
    framing: Framing,
    ends: [SocketAddr; 2],
    header: Header,
    payload: Vec<u8>,
}

fn cases() -> impl Iterator<Item = Case> {
    (0..300).map(|seed| {
        let rng = &mut Rng::with_seed(seed);
        let (is_ipv4, has_timestamps) = (rng.bool(), rng.bool());
        let blocks = rng.usize(..=4 - usize::from(has_timestamps));
        Case {
            framing: Framing {
                mac: MAC,
                vlan: rng.bool().then_some(5),
                accepts_unfinished_checksum: false,
            },
            ends: [(); 2].map(|()| match is_ipv4 {
                true => ([10, 0, rng.u8(..), rng.u8(..)], rng.u16(..)).into(),
                false => ((0xfd << 120 | rng.u128(..) >> 8).to_be_bytes(), rng.u16(..)).into(),
            }),
            header: Header {
                sequence: rng.u32(..),
                acknowledgement: rng.u32(..),
                flags: Flags(rng.u8(..)),
                window: rng.u16(..),
                timestamps: has_timestamps.then(|| Timestamps {
                    value: rng.u32(..),
                    echo: rng.u32(..),
                }),
                sacks: (0..blocks)
                    .map(|_| SackBlock {
                        start: rng.u32(..),
                        end: rng.u32(..),
                    })
                    .collect(),
            },
            payload: (0..rng.usize(..40)).map(|_| rng.u8(..)).collect(),
        }
    })
}

impl Case {
    fn ip_offset(&self) -> usize {
        if self.framing.vlan.is_some() { 18 } else { 14 }
    }

    fn checksum_offset(&self) -> usize {
        self.ip_offset() + 16 + if self.ends[0].is_ipv4() { 20 } else { 40 }
    }

    fn template(&self) -> SegmentTemplate {
        SegmentTemplate::new(
            &self.framing,
            MAC,
            self.ends[0],
            self.ends[1],
            TTL,
            TOS,
            true,
        )
    }

    fn written(&self, is_offloaded: bool) -> Vec<u8> {
        let transmit = Transmit {
            header: self.header.clone(),
            payload: self.payload.split_at(self.payload.len() / 3).into(),
        };
        let mut template = self.template();
        let mut frame = vec![0xaa; template.frame_len(&transmit)];
        assert_eq!(template.write(&transmit, &mut frame[1..], is_offloaded), 0);
        assert_eq!(
            template.write(&transmit, &mut frame, is_offloaded),
            frame.len()
        );
        frame
    }

    fn oracles_header(&self) -> TcpHeader {
        let (header, [from, to]) = (&self.header, self.ends);
        let mut tcp = TcpHeader::new(from.port(), to.port(), header.sequence, header.window);
        tcp.acknowledgment_number = header.acknowledgement;
        [
            tcp.fin, tcp.syn, tcp.rst, tcp.psh, tcp.ack, tcp.urg, tcp.ece, tcp.cwr,
        ] = [
            Flags::FIN,
            Flags::SYN,
            Flags::RST,
            Flags::PSH,
            Flags::ACK,
            Flags::URG,
            Flags::ECE,
            Flags::CWR,
        ]
        .map(|flag| header.flags.has_any(flag));
        let timestamps =
            (header.timestamps).map(|it| TcpOptionElement::Timestamp(it.value, it.echo));
        let block = |index: usize| header.sacks.get(index).map(|it| (it.start, it.end));
        let sacks = block(0)
            .map(|first| TcpOptionElement::SelectiveAcknowledgement(first, [1, 2, 3].map(block)));
        let aligned = |option| [TcpOptionElement::Noop, TcpOptionElement::Noop, option];
        let options: Vec<_> = timestamps
            .into_iter()
            .chain(sacks)
            .flat_map(aligned)
            .collect();
        tcp.set_options(&options).unwrap();
        tcp
    }

    fn oracles_frame(&self, tcp: TcpHeader, id: u16) -> Vec<u8> {
        let ip = match self.ends.map(|end| end.ip()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                let mut ip =
                    Ipv4Header::new(0, TTL, ip_number::TCP, from.octets(), to.octets()).unwrap();
                (ip.identification, ip.dont_fragment) = (id, true);
                ip.dscp = (TOS >> 2).try_into().unwrap();
                IpHeaders::Ipv4(ip, Default::default())
            }
            [IpAddr::V6(from), IpAddr::V6(to)] => {
                let ip = Ipv6Header {
                    traffic_class: TOS,
                    hop_limit: TTL,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                IpHeaders::Ipv6(ip, Default::default())
            }
            _ => unreachable!(),
        };
        let link = PacketBuilder::ethernet2(MAC, MAC);
        let packet = match self.framing.vlan {
            Some(id) => link.single_vlan(VlanId::try_new(id).unwrap()).ip(ip),
            None => link.ip(ip),
        };
        let mut frame = Vec::new();
        (packet.tcp_header(tcp).write(&mut frame, &self.payload)).unwrap();
        frame
    }
}

#[test]
fn a_template_writes_what_the_oracle_does() {
    for case in cases() {
        let frame = case.written(false);
        let id = u16::from_be_bytes([4, 5].map(|index| frame[case.ip_offset() + index]));
        assert_eq!(frame, case.oracles_frame(case.oracles_header(), id));
    }
}

#[test]
fn the_oracles_frames_parse_unless_cut_or_flipped() {
    for case in cases() {
        let mut frame = case.oracles_frame(case.oracles_header(), 0);
        let len = frame.len();
        frame.extend(b"padding");
        let expected = TcpFrame {
            source: case.ends[0],
            destination: case.ends[1],
            segment: Segment {
                header: case.header.clone(),
                has_unknown_option: false,
                waited: 0,
                payload: &case.payload,
            },
        };
        let plain = PlainFrame::of(&frame, &case.framing, false).filter(|it| it.is_tcp());
        let is_plain = case.ends[0].is_ipv4() && case.framing.vlan.is_none();
        let plainly = is_plain.then(|| Ok(expected.clone()));
        assert_eq!(plain.map(PlainFrame::segment), plainly);
        assert_eq!(parse_segment(&frame, &case.framing, false), Ok(expected));
        assert_eq!(parse_frame(&frame, &case.framing, false), Err(Unsupported));
        for cut in 0..len {
            assert_eq!(
                parse_segment(&frame[..cut], &case.framing, true),
                Err(Malformed)
            );
        }
        frame[len - 1] ^= 1;
        assert_eq!(parse_segment(&frame, &case.framing, false), Err(Checksum));
        assert!(parse_segment(&frame, &case.framing, true).is_ok());
        let data_offset = case.checksum_offset() - 4;
        frame[data_offset] = 4 << 4;
        assert_eq!(parse_segment(&frame, &case.framing, true), Err(Malformed));
    }
}

#[test]
fn an_unfinished_checksum_passes_only_on_veth_and_can_be_completed() {
    for case in cases() {
        let (right, offset) = (case.written(false), case.checksum_offset());
        assert_eq!(case.written(true)[offset..][..2], [0, 0]);
        let mut frame = [&right[..], b"padding"].concat();
        frame[offset..][..2].fill(0);
        // The pseudo-header's sum is what the checksum covers besides the segment.
        let segment =
            etherparse::checksum::Sum16BitWords::new().add_slice(&frame[offset - 16..right.len()]);
        let unfinished = segment.add_slice(&right[offset..][..2]).ones_complement();
        frame[offset..][..2].copy_from_slice(&unfinished.to_ne_bytes());
        let veth = Framing {
            accepts_unfinished_checksum: true,
            ..case.framing
        };
        assert!(parse_segment(&frame, &veth, false).is_ok());
        assert_eq!(parse_segment(&frame, &case.framing, false), Err(Checksum));
        complete_checksum(&mut frame[case.ip_offset()..]);
        assert_eq!(frame[..right.len()], right);
    }
}

#[test]
fn odd_options_are_read_as_linux_reads_them() {
    let case = cases().next().unwrap();
    for (options, has_timestamps, has_unknown_option) in [
        (&[8, 10, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0][..], true, false),
        (
            &[2, 4, 5, 0, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2, 4, 2],
            true,
            false,
        ),
        (&[0, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2], false, false),
        (&[5, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2], false, false),
        (&[8, 4, 0, 0, 5, 4, 0, 0], false, false),
        (&[1, 1, 8, 10], false, false),
        (&[30, 4, 0, 0], false, true),
    ] {
        let mut tcp = case.oracles_header();
        tcp.set_options_raw(options).unwrap();
        let frame = case.oracles_frame(tcp, 0);
        let segment = parse_segment(&frame, &case.framing, false).unwrap().segment;
        let timestamps = has_timestamps.then_some(Timestamps { value: 1, echo: 2 });
        assert_eq!(segment.header.timestamps, timestamps, "{options:?}");
        assert_eq!(
            segment.has_unknown_option, has_unknown_option,
            "{options:?}"
        );
        assert!(segment.header.sacks.is_empty());
    }
}
