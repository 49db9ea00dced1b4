//! TCP's steering rules and checksums.

use std::net::SocketAddr;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};

use super::model::*;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::device::Nic;
use crate::ring::xdp;
use crate::stats::RingStats;

const TCP_HEADER: usize = 20;
const PAYLOAD: &[u8] = b"an odd length";

/// A SYN with data, and the offsets of its checksums.
fn segment(from: &str, to: &str, sequence: u32) -> (Vec<u8>, Vec<usize>) {
    let link = match [NEAR, NEAR_V6].contains(&from) {
        true => PacketBuilder::ethernet2(NEAR_MAC, FAR_MAC),
        false => PacketBuilder::ethernet2(FAR_MAC, NEAR_MAC),
    };
    let (from, to): (SocketAddr, SocketAddr) = (from.parse().unwrap(), to.parse().unwrap());
    let (ip, mut checksums) = match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => (
            link.ipv4(from.ip().octets(), to.ip().octets(), 64),
            vec![24],
        ),
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            (link.ipv6(from.ip().octets(), to.ip().octets(), 64), vec![])
        }
        _ => panic!("the families differ"),
    };
    let mut frame = Vec::new();
    let tcp = ip.tcp(from.port(), to.port(), sequence, 1000).syn();
    tcp.write(&mut frame, PAYLOAD).unwrap();
    checksums.push(frame.len() - PAYLOAD.len() - TCP_HEADER + 16);
    (frame, checksums)
}

fn steer(nic: &mut dyn Nic, near: &str, far: &str) {
    let (near, far) = (near.parse().unwrap(), far.parse().unwrap());
    install(nic, FlowKey::connected(Protocol::Tcp, near, far));
}

#[test]
fn a_tcp_rule_steers_its_connection_alone_until_it_is_removed() {
    for refused in ["", "extended-cq"] {
        on_model(refused, "", |wire| {
            xdp::tests::tcp::check_tcp_steering(wire, &mut *open_near(wire));
        });
    }
}

/// Linux answers a SYN for a closed port only if its checksums are right.
#[test]
fn the_device_fills_in_tcp_checksums_if_it_says_so() {
    for refused in ["", "checksums"] {
        on_model(refused, "", |wire| {
            let nic = &mut *open_near(wire);
            assert_eq!(nic.offloads_checksums(), refused.is_empty());
            for (near, far) in [(NEAR, FAR), (NEAR_V6, FAR_V6)] {
                steer(nic, near, far);
                let (mut unsummed, checksums) = segment(near, far, 100);
                checksums.iter().for_each(|&at| unsummed[at..][..2].fill(0));
                assert!(queue(nic, &unsummed));
                let mut answered = 100;
                if !nic.offloads_checksums() {
                    answered = 200;
                    assert!(queue(nic, &segment(near, far, answered).0));
                }
                nic.flush();

                let (frame, bytes) = next_frame(nic);
                assert_eq!(frame.tag, Some(any_tag()));
                let answer = SlicedPacket::from_ethernet(&bytes).unwrap().transport;
                let Some(TransportSlice::Tcp(answer)) = answer else {
                    panic!("{answer:?}");
                };
                assert!(answer.rst());
                let end = answered + 1 + PAYLOAD.len() as u32;
                assert_eq!(answer.acknowledgment_number(), end);
            }
        });
    }
}

#[test]
fn only_right_tcp_checksums_count_as_verified() {
    for refused in ["", "extended-cq", "checksums"] {
        on_model(refused, "", |wire| {
            let nic = &mut *open_near(wire);
            let peer = wire.at_far_end(|| open_alone(&interface("far"), RingStats::unpublished()));
            let peer = &mut *peer.unwrap();
            for (near, far) in [(NEAR, FAR), (NEAR_V6, FAR_V6)] {
                steer(nic, near, far);
                let (right, checksums) = segment(far, near, 100);
                let damaged = checksums.into_iter().chain([right.len() - 1]).map(|at| {
                    let mut frame = right.clone();
                    frame[at] ^= 1;
                    frame
                });
                for sent in damaged.chain([right.clone()]) {
                    assert!(queue(peer, &sent));
                    peer.flush();
                    let (frame, bytes) = next_frame(nic);
                    assert_eq!(bytes, sent);
                    let is_checked = near == NEAR && refused != "checksums";
                    assert_eq!(frame.has_verified_checksums, is_checked && sent == right);
                }
            }
        });
    }
}
