//! The parser on chosen frames.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SendFlags, SocketType};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use sockaccel_core::proto::FrameError::{Checksum, Foreign, Malformed};
use sockaccel_core::proto::{FrameError, Framing, group_mac, parse_frame};

use crate::frame_cases::{Draft, NEAR, PAYLOAD, PORT, cases, v4, v6};
use crate::namespace::{TEST_TIMEOUT, isolated, named};

fn verdict(draft: &Draft, framing: &Framing, is_verified: bool) -> Result<(), FrameError> {
    let frame = draft.frame();
    let datagram = parse_frame(&frame, framing, is_verified)?;
    assert_eq!(datagram.source, draft.sender());
    assert_eq!(&frame[datagram.payload], PAYLOAD);
    Ok(())
}

#[test]
fn each_case_gets_its_verdict() {
    for (name, draft, expected) in cases() {
        let found = verdict(&draft, &NEAR, false);
        assert_eq!(found, expected, "{name} to {}", draft.destination);
    }
}

fn packet_socket(interface: u32) -> OwnedFd {
    let socket = rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: interface as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as u32;
    // SAFETY: the pointer is good for `len` bytes.
    let result = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) };
    assert_eq!(result, 0);
    socket
}

#[test]
fn linux_delivers_the_same_cases() {
    isolated(|| {
        // Frames that are sent from one CPU arrive in order.
        let mut cpu = CpuSet::new();
        cpu.set(sched_getcpu());
        sched_setaffinity(None, &cpu).unwrap();
        let wire = packet_socket(named("far").index);
        let receiver = UdpSocket::bind(("::", PORT)).unwrap();
        receiver.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let (group, near) = ([224, 0, 0, 1].into(), [10, 0, 0, 1].into());
        receiver.join_multicast_v4(&group, &near).unwrap();
        let marker = v6().with(|draft| draft.source = "fd00::99".parse().unwrap());
        let next_sender = || {
            let mut payload = [0; 64];
            let (len, from) = receiver.recv_from(&mut payload).unwrap();
            assert_eq!(&payload[..len], PAYLOAD);
            SocketAddr::new(from.ip().to_canonical(), from.port())
        };
        let disagrees = |(_, draft, expected): &(_, Draft, Result<_, _>)| {
            for frame in [draft, &marker].map(Draft::frame) {
                rustix::net::send(&wire, &frame, SendFlags::empty()).unwrap();
            }
            let is_delivered = next_sender() != marker.sender();
            assert!(!is_delivered || next_sender() == marker.sender());
            is_delivered != expected.is_ok()
        };
        let differing = cases().into_iter().filter(disagrees);
        let differing: Vec<_> = differing
            .map(|(name, draft, _)| (name, draft.source))
            .collect();
        assert_eq!(differing, []);
    });
}

#[test]
fn a_mapped_source_cannot_pose_as_an_ipv4_peer() {
    let posing = v6().with(|draft| draft.source = "::ffff:10.0.0.2".parse().unwrap());
    assert_eq!(verdict(&posing, &NEAR, false), Err(Malformed));
}

#[test]
fn a_vlan_takes_only_its_own_tag() {
    let vlan = Framing {
        vlan: Some(5),
        ..NEAR
    };
    for (tags, expected) in [
        (&[0x81, 0, 0xa0, 5][..], Ok(())),
        (&[], Err(Foreign)),
        (&[0x81, 0, 0, 0], Err(Foreign)),
        (&[0x81, 0, 0, 6], Err(Foreign)),
        (&[0x88, 0xa8, 0, 5], Err(Foreign)),
        (&[0x81, 0, 0, 5, 0x81, 0, 0, 5], Err(Foreign)),
    ] {
        let draft = v4().with(|draft| draft.tags = tags);
        assert_eq!(verdict(&draft, &vlan, false), expected, "{tags:x?}");
    }
}

#[test]
fn a_checksum_is_excused_only_by_the_device_or_when_unfinished_on_veth() {
    let veth = Framing {
        accepts_unfinished_checksum: true,
        ..NEAR
    };
    for plain in [v4(), v6()] {
        let with = |checksum| plain.clone().with(|d| d.udp_checksum = Some(checksum));
        let (unfinished, wrong) = (with(plain.unfinished_checksum()), with(1));
        assert_eq!(verdict(&plain, &veth, false), Ok(()));
        assert_eq!(verdict(&unfinished, &veth, false), Ok(()));
        assert_eq!(verdict(&unfinished, &NEAR, false), Err(Checksum));
        assert_eq!(verdict(&wrong, &veth, false), Err(Checksum));
        assert_eq!(verdict(&wrong, &NEAR, true), Ok(()));
    }
    let absent = v6().with(|draft| draft.udp_checksum = Some(0));
    assert_eq!(verdict(&absent, &veth, true), Err(Checksum));
}

#[test]
fn a_group_has_its_low_bits_in_its_mac() {
    for (group, mac) in [
        ("239.129.2.3", [0x01, 0x00, 0x5e, 1, 2, 3]),
        ("ff05::1:8002:304", [0x33, 0x33, 0x80, 2, 3, 4]),
    ] {
        assert_eq!(group_mac(group.parse().unwrap()), mac);
    }
}
