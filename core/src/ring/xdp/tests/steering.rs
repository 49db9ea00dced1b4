//! What reaches the ring, and what the kernel.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::wire::*;
use crate::proto::{FlowKey, Protocol};
use crate::ring::MAX_RULES;
use crate::ring::bpf::xdp_program::Copying;
use crate::ring::nic::device::Frames;
use crate::ring::xdp::Attachment;
use crate::ring::xdp::attachment::Program;
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;
use crate::sys::network::{Interface, InterfaceKind};

#[test]
fn a_rule_steers_its_flow_and_no_other_until_it_is_removed() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    for (near, far) in [(NEAR, FAR), (NEAR_V6, FAR_V6)] {
        let (kernel, peer) = (listen(near), wire.peer(far, near));
        let stranger = wire.peer(&far.replace("9000", "9001"), near);
        let ends = (near.parse().unwrap(), far.parse().unwrap());
        install(nic, FlowKey::connected(Protocol::Tcp, ends.0, ends.1));
        install(nic, bound(&near.replace("7000", "7001")));
        peer.send(b"no rule").unwrap();
        assert_eq!(from_kernel(&kernel), b"no rule");

        let five_tuple = install(nic, FlowKey::connected(Protocol::Udp, ends.0, ends.1));
        peer.send(b"5-tuple").unwrap();
        stranger.send(b"another source").unwrap();
        assert_eq!(from_kernel(&kernel), b"another source");
        assert_eq!(from_ring(nic, 1), [b"5-tuple"]);

        let three_tuple = install(nic, bound(near));
        nic.remove(five_tuple);
        for sender in [&peer, &stranger] {
            sender.send(b"3-tuple").unwrap();
        }
        assert_eq!(from_ring(nic, 2), [b"3-tuple"; 2]);

        nic.remove(three_tuple);
        peer.send(b"removed").unwrap();
        assert_eq!(from_kernel(&kernel), b"removed");
    }
}

#[test]
fn no_rule_takes_a_group() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let refused = wire.open().install(&bound("239.1.2.3:7000"), any_tag());
    assert_eq!(refused, Err(Reason::RuleRefused));
}

#[test]
fn each_way_of_copying_takes_every_length_and_leaves_longer_frames_to_the_kernel() {
    for copying in [Copying::ByHelper, Copying::ByLoop] {
        let Some(wire) = Wire::isolated(1) else {
            return;
        };
        let mtu = if copying == Copying::ByLoop {
            3000
        } else {
            9000
        };
        ip(&format!("link set near mtu {mtu}"));
        wire.at_far_end(|| ip(&format!("link set far mtu {mtu}")));
        let program = Program::load(&[copying]).unwrap();
        let attachment = Attachment::of(program, &interface("near"), false).unwrap();
        let nic = &mut *wire.join(&Arc::new(attachment));
        assert_eq!(nic.largest_frame(), mtu + 14);
        for (near, far, headers) in [(NEAR, FAR, 28), (NEAR_V6, FAR_V6, 48)] {
            let (kernel, peer) = (listen(near), wire.peer(far, near));
            install(nic, bound(near));
            let bytes = Vec::from_iter((0..20_000u32).map(|at| (at % 251) as u8));
            for len in 0..=mtu - headers {
                peer.send(&bytes[..len]).unwrap();
                assert_eq!(from_ring(nic, 1), [&bytes[..len]]);
            }
            for len in [mtu - headers + 1, bytes.len()] {
                peer.send(&bytes[..len]).unwrap();
                assert_eq!(from_kernel(&kernel), bytes[..len]);
            }
        }
    }
}

#[test]
fn a_vlans_rule_takes_only_its_tag_and_the_frame_loses_that() {
    for copying in [Copying::ByHelper, Copying::ByLoop] {
        let Some(wire) = Wire::isolated(1) else {
            return;
        };
        let near = interface("near");
        let program = Program::load(&[copying]).unwrap();
        let attachment = Arc::new(Attachment::of(program, &near, false).unwrap());
        // The kernel may lack 802.1Q, and a seat asks it nothing about that.
        let (parent, id) = (near.index, 5);
        let vlan = Interface {
            kind: InterfaceKind::Vlan { parent, id },
            ..near
        };
        let nic = &mut *take_seat(&attachment, &vlan, wire.stats.clone()).unwrap();
        install(nic, bound(NEAR));
        let far = wire.at_far_end(|| open_alone(&interface("far"), RingStats::unpublished()));
        let far = &mut *far.unwrap();
        let plain = frame(NEAR_MAC, FAR, NEAR, b"tagged");
        for tag in [
            &[][..],
            &[0x81, 0, 0, 0],
            &[0x81, 0, 0, 6],
            &[0x88, 0xa8, 0, 5],
        ] {
            let other = frame(NEAR_MAC, FAR, NEAR, b"other");
            assert!(queue(far, &[&other[..12], tag, &other[12..]].concat()));
        }
        assert!(queue(
            far,
            &[&plain[..12], &[0x81, 0, 0xe0, 5], &plain[12..]].concat()
        ));
        far.flush();
        let mut frames = Frames::new();
        await_condition(TEST_TIMEOUT, || {
            nic.receive(&mut frames);
            !frames.is_empty()
        });
        // SAFETY: it has not been refilled.
        assert_eq!(unsafe { &*frames[0].bytes }, plain);
    }
}

#[test]
fn a_tag_that_only_carries_a_priority_is_no_vlan() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    install(nic, bound(NEAR));
    let far = wire.at_far_end(|| open_alone(&interface("far"), RingStats::unpublished()));
    let (far, plain) = (&mut *far.unwrap(), frame(NEAR_MAC, FAR, NEAR, b"urgent"));
    assert!(queue(
        far,
        &[&plain[..12], &[0x81, 0, 0xe0, 0], &plain[12..]].concat()
    ));
    far.flush();
    assert_eq!(from_ring(nic, 1), [b"urgent"]);
}

#[test]
fn unusual_frames_are_not_steered() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    let far = wire.at_far_end(|| open_alone(&interface("far"), RingStats::unpublished()));
    let far = &mut *far.unwrap();
    install(nic, bound(NEAR));
    install(nic, bound(NEAR_V6));
    type Change = fn(&mut Vec<u8>);
    let changes: [(&str, bool, Change); 14] = [
        ("another MAC's front", false, |frame| frame[3] = 0),
        ("another MAC's back", false, |frame| frame[5] = 9),
        ("a VLAN tag", false, |frame| {
            drop(frame.splice(12..12, [0x81, 0, 0, 5]))
        }),
        ("another ethertype", false, |frame| frame[13] = 6),
        ("options", false, |frame| frame[14] = 0x46),
        ("a first fragment", false, |frame| frame[20] = 0x20),
        ("a last fragment", false, |frame| frame[21] = 1),
        ("TCP", false, |frame| frame[23] = 6),
        ("a cut payload", false, |frame| {
            frame.truncate(frame.len() - 1)
        }),
        ("a cut header", false, |frame| frame.truncate(40)),
        ("a wrong version", true, |frame| frame[14] = 0x40),
        ("an extension header", true, |frame| frame[20] = 0),
        ("a cut IPv6 payload", true, |frame| {
            frame.truncate(frame.len() - 1)
        }),
        ("a cut IPv6 header", true, |frame| frame.truncate(60)),
    ];
    for (what, is_v6, change) in changes {
        let (from, to) = if is_v6 {
            (FAR_V6, NEAR_V6)
        } else {
            (FAR, NEAR)
        };
        let mut unusual = frame(NEAR_MAC, from, to, b"unusual");
        change(&mut unusual);
        assert!(queue(far, &unusual) && queue(far, &frame(NEAR_MAC, from, to, b"plain")));
        far.flush();
        assert_eq!(from_ring(nic, 1), [b"plain"], "{what}");
    }
}

#[test]
fn a_peers_segmented_send_arrives_as_its_datagrams() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    for (near, far) in [(NEAR, FAR), (NEAR_V6, FAR_V6)] {
        install(nic, bound(near));
        let peer = wire.peer(far, near);
        let (level, name, size) = (libc::SOL_UDP, libc::UDP_SEGMENT, 3);
        // SAFETY: the option is an int.
        let set = unsafe {
            libc::setsockopt(
                peer.as_raw_fd(),
                level,
                name,
                (&raw const size).cast(),
                size_of::<i32>() as u32,
            )
        };
        assert_eq!(set, 0);
        peer.send(b"onetwosix").unwrap();
        assert_eq!(from_ring(nic, 3), [b"one", b"two", b"six"]);
    }
}

#[test]
fn a_driver_without_xdp_gets_the_generic_hook() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open_macvlan();
    assert!(ip("link show upper").contains("xdpgeneric"));
    install(nic, bound(NEAR));
    let peer = wire.peer(FAR, NEAR);
    peer.send(b"there").unwrap();
    assert_eq!(from_ring(nic, 1), [b"there"]);
    assert!(queue(nic, &frame(FAR_MAC, NEAR, FAR, b"back")));
    nic.flush();
    assert_eq!(from_kernel(&peer), b"back");
}

#[test]
fn a_full_map_refuses_a_rule_until_one_is_removed() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    let key = |port| {
        FlowKey::bound(
            Protocol::Udp,
            SocketAddr::from(([10, 9, 9, 9], port as u16)),
        )
    };
    let rules: Vec<_> = (0..MAX_RULES).map(|port| install(nic, key(port))).collect();
    assert_eq!(
        nic.install(&bound(NEAR), any_tag()),
        Err(Reason::RuleRefused)
    );
    nic.remove(rules[5]);
    install(nic, bound(NEAR));
    wire.peer(FAR, NEAR).send(b"the last").unwrap();
    assert_eq!(from_ring(nic, 1), [b"the last"]);
}
