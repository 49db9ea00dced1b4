//! The template and the parser on generated frames, with etherparse as the oracle.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, Ipv4Header, Ipv6Header, PacketBuilder, SlicedPacket, TransportSlice, VlanId,
    ip_number,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use sockaccel_core::proto::{Datagram, Framing, HeaderTemplate, PlainFrame, parse_frame};

use crate::frame_cases::{NEAR, cases};

/// A flow from an interface to its own MAC address, so that one framing serves both ends.
#[derive(Debug)]
struct Flow {
    framing: Framing,
    source: SocketAddr,
    destination: SocketAddr,
    ttl: u8,
    tos: u8,
    dont_fragment: bool,
}

prop_compose! {
    fn flows()(
        vlan in prop::option::of(1..4095u16),
        (is_ipv4, dont_fragment, ttl, tos) in any::<(bool, bool, u8, u8)>(),
        ends in any::<[(u128, u16); 2]>(),
    ) -> Flow {
        let [source, destination] = ends.map(|(bits, port)| match is_ipv4 {
            true => ((10 << 24 | bits as u32 >> 8).to_be_bytes(), port).into(),
            false => ((0xfd << 120 | bits >> 8).to_be_bytes(), port).into(),
        });
        Flow { framing: Framing { vlan, ..NEAR }, source, destination, ttl, tos, dont_fragment }
    }
}

/// Runs of ones make the most carries.
fn payloads() -> impl Strategy<Value = Vec<u8>> {
    let ones = (0..9000usize).prop_map(|len| vec![0xff; len]);
    prop_oneof![4 => vec(any::<u8>(), 0..100), 1 => ones]
}

impl Flow {
    fn template(&self) -> HeaderTemplate {
        let Self {
            framing,
            source,
            destination,
            ttl,
            tos,
            dont_fragment,
        } = *self;
        HeaderTemplate::new(
            &framing,
            framing.mac,
            source,
            destination,
            ttl,
            tos,
            dont_fragment,
        )
    }

    fn ip_start(&self) -> usize {
        self.framing.vlan.map_or(14, |_| 18)
    }

    fn id_in(&self, frame: &[u8]) -> u16 {
        u16::from_be_bytes(frame[self.ip_start() + 4..][..2].try_into().unwrap())
    }

    fn oracle_frame(&self, id: u16, payload: &[u8]) -> Vec<u8> {
        let ip = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let header = Ipv4Header {
                    dscp: (self.tos >> 2).try_into().unwrap(),
                    ecn: (self.tos & 3).try_into().unwrap(),
                    identification: id,
                    dont_fragment: self.dont_fragment,
                    ..Ipv4Header::new(0, self.ttl, ip_number::UDP, from.octets(), to.octets())
                        .unwrap()
                };
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let header = Ipv6Header {
                    traffic_class: self.tos,
                    hop_limit: self.ttl,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                IpHeaders::Ipv6(header, Default::default())
            }
            _ => unreachable!("a flow has one family"),
        };
        let link = PacketBuilder::ethernet2(self.framing.mac, self.framing.mac);
        let packet = match self.framing.vlan {
            Some(id) => link.single_vlan(VlanId::try_new(id).unwrap()).ip(ip),
            None => link.ip(ip),
        };
        let mut frame = Vec::new();
        let udp = packet.udp(self.source.port(), self.destination.port());
        udp.write(&mut frame, payload).unwrap();
        frame
    }
}

fn finished(template: &mut HeaderTemplate, payload: &[u8], is_offloaded: bool) -> Vec<u8> {
    let mut frame = [&vec![0xaa; template.len()], payload].concat();
    template.finish(&mut frame, is_offloaded);
    frame
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_template_writes_what_the_oracle_does(flow in flows(), payload in payloads()) {
        let mut template = flow.template();
        let frame = finished(&mut template, &payload, false);
        let id = flow.id_in(&frame);
        prop_assert_eq!(frame, flow.oracle_frame(id, &payload));

        let mut next = flow.oracle_frame(id.wrapping_add(1), &payload);
        next[template.len() - 2..][..2].fill(0);
        if flow.source.is_ipv4() {
            next[flow.ip_start() + 10..][..2].fill(0);
        }
        prop_assert_eq!(finished(&mut template, &payload, true), next);
    }

    #[test]
    fn a_checksum_of_zero_is_sent_as_all_ones(flow in flows()) {
        let mut template = flow.template();
        let field = template.len() - 2..template.len();
        let cancelling = finished(&mut template, &[0, 0], false)[field.clone()].to_vec();
        let frame = finished(&mut template, &cancelling, false);
        prop_assert_eq!(&frame[field], [0xff; 2]);
        prop_assert!(parse_frame(&frame, &flow.framing, false).is_ok());
    }

    #[test]
    fn the_largest_payload_fills_the_mtu(flow in flows(), mtu in 68..70_000u32) {
        let template = flow.template();
        let packet_len = template.len() - flow.ip_start() + template.largest_payload(mtu);
        prop_assert_eq!(packet_len, mtu.min(65_535) as usize);
        prop_assert_eq!(template.largest_payload(mtu % 28), 0);
    }

    #[test]
    fn the_oracles_frames_parse_unless_cut_or_flipped(
        flow in flows(),
        payload in payloads(),
        place: Index,
        bit in 0..8,
    ) {
        let mut frame = flow.oracle_frame(7, &payload);
        let Flow { framing, source, destination, ttl, tos, .. } = flow;
        let payload = frame.len() - payload.len()..frame.len();
        let expected = Datagram { source, destination, ttl, tos, payload };
        prop_assert_eq!(parse_frame(&frame, &framing, false), Ok(expected));
        prop_assert!(parse_frame(&frame[..place.index(frame.len())], &framing, true).is_err());

        // No checksum covers the start of an IPv6 header.
        let covered = &mut frame[flow.ip_start() + if source.is_ipv4() { 0 } else { 8 }..];
        *place.get_mut(covered) ^= 1u8 << bit;
        prop_assert!(parse_frame(&frame, &framing, false).is_err());
    }

    /// With checksums taken as verified, damage reaches every branch.
    #[test]
    fn a_damaged_frame_is_refused_or_read_as_the_oracle_reads_it(
        whole in select(cases().iter().map(|(_, draft, _)| draft.frame()).collect::<Vec<_>>()),
        edits in vec((any::<Index>(), prop_oneof![any::<u8>(), 0..9u8]), 1..4),
    ) {
        let mut frame = whole;
        for (place, byte) in edits {
            *place.get_mut(&mut frame) = byte;
        }
        for len in 0..=frame.len() {
            let frame = &frame[..len];
            for is_verified in [false, true] {
                if let Some(plain) = PlainFrame::of(frame, &NEAR, is_verified) {
                    prop_assert_eq!(plain.datagram(), parse_frame(frame, &NEAR, is_verified));
                }
            }
            let Ok(datagram) = parse_frame(frame, &NEAR, true) else { continue };
            let transport = SlicedPacket::from_ethernet(frame).unwrap().transport;
            let Some(TransportSlice::Udp(udp)) = transport else { panic!("not UDP: {frame:x?}") };
            prop_assert_eq!(datagram.source.port(), udp.source_port());
            prop_assert_eq!(datagram.destination.port(), udp.destination_port());
            prop_assert_eq!(&frame[datagram.payload], udp.payload());
        }
    }
}
