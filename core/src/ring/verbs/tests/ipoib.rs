//! IPoIB: opening, rules, framing and groups.

use std::net::{IpAddr, UdpSocket};

use super::model::*;
use super::subnet::*;
use crate::ring::nic::device::Nic;
use crate::ring::xdp;
use crate::stats::Reason;
use crate::sys::network::{Interface, InterfaceKind};

const GROUP: &str = "239.1.2.3:7000";
const GROUP_V6: &str = "[ff15::1:2:3]:7000";
/// A queue pair of its own, on a device with flow tags.
const ATTACHING: &str = "source-qpn";

fn member(group: &str, name: &str) -> UdpSocket {
    let (socket, interface) = (listen(group), interface(name));
    match (ip_of(group), interface.addresses[0]) {
        (IpAddr::V4(group), IpAddr::V4(own)) => socket.join_multicast_v4(&group, &own),
        (IpAddr::V6(group), _) => socket.join_multicast_v6(&group, interface.index),
        ends => panic!("{ends:?}"),
    }
    .unwrap();
    socket
}

#[test]
fn datagrams_pass_both_ways_with_either_kind_of_queue_pair() {
    for refused in [MLX5, MLX4, "checksums,extended-cq,inline"] {
        let report = on_subnet(refused, "", |wire| {
            let nic = &mut open_ipoib(wire);
            assert_eq!(nic.offloads_checksums(), refused == MLX5);
            for (near, far, headers) in [(NEAR, FAR, 42), (NEAR_V6, FAR_V6, 62)] {
                let (kernel, peer) = (listen(near), wire.peer(far, near));
                let (rule, number) = (nic.install(&bound(near), any_tag()), far_number(nic, far));
                let is_refused = refused == MLX4 && near == NEAR_V6;
                assert_eq!(rule.err(), is_refused.then_some(Reason::RuleRefused));
                for payload in [vec![], numbered(1), vec![7; nic.largest_frame() - headers]] {
                    peer.send(&payload).unwrap();
                    let received = if is_refused {
                        from_kernel(&kernel)
                    } else {
                        next_payload(nic)
                    };
                    assert_eq!(received, payload);
                    send(nic, number, (near, far), &payload);
                    assert_eq!(from_kernel(&peer), payload);
                }
                rule.into_iter().for_each(|()| nic.remove(bound(near)));
                peer.send(b"given back").unwrap();
                assert_eq!(from_kernel(&kernel), b"given back");
            }
            assert_eq!(nic.check_health(), Ok(()));
        });
        // The two addresses are one neighbour's.
        report.inspect(|report| assert_eq!(report["handles_created"], 1));
    }
}

#[test]
fn a_tcp_rule_steers_its_connection_alone() {
    on_subnet(MLX5, "", |wire| {
        xdp::tests::tcp::check_tcp_steering(wire, &mut open_ipoib(wire));
    });
}

#[test]
fn what_cannot_work_is_refused_with_its_reason() {
    on_subnet(MLX5, "", |wire| {
        let reason = |interface: Interface| open_described(wire, &interface).err().unwrap();
        let mut connected = near_as_ipoib();
        if let InterfaceKind::Ipoib(link) = &mut connected.kind {
            link.is_in_connected_mode = true;
        }
        assert_eq!(reason(connected), Reason::ConnectedMode);
        assert_eq!(
            reason(as_ipoib("near", host(FAR_MAC), 0x8001)),
            Reason::NoNicRing
        );
        assert_eq!(
            reason(as_ipoib("near", host(NEAR_MAC), 0x8002)),
            Reason::LinkDown
        );
        let with_mtu = |mtu| Interface {
            mtu,
            ..near_as_ipoib()
        };
        assert_eq!(reason(with_mtu(2045)), Reason::InterfaceUnsuitable);
        assert!(open_described(wire, &with_mtu(2044)).is_ok());
    });
    for (refused, reason) in [
        ("steering", Reason::NoRawPackets),
        ("underlay", Reason::NoRawPackets),
        ("joins", Reason::NoSubnetPath),
        ("raw-qp-permission", Reason::NoPrivilege),
    ] {
        on_subnet(refused, "", |wire| {
            assert_eq!(open_described(wire, &near_as_ipoib()).err(), Some(reason));
        });
    }
}

#[test]
fn a_group_is_sent_to_and_copied() {
    for refused in [MLX5, ATTACHING, MLX4, "source-qpn,rule-tags"] {
        on_subnet(refused, "", |wire| {
            let nic = &mut open_ipoib(wire);
            for (near, far, group) in [(NEAR, FAR, GROUP), (NEAR_V6, FAR_V6, GROUP_V6)] {
                let far_member = wire.at_far_end(|| member(group, "far"));
                let number = number_of(nic, ip_of(group), None).unwrap();
                send(nic, number, (near, group), &numbered(0));
                assert_eq!(from_kernel(&far_member), numbered(0));

                let (kernel, peer) = (member(group, "near"), wire.peer(far, group));
                let rule = nic.install(&bound(group), any_tag());
                match refused {
                    MLX5 if group == GROUP_V6 => assert_eq!(rule, Err(Reason::RuleRefused)),
                    _ => {
                        peer.send(&numbered(1)).unwrap();
                        assert_eq!(next_payload(nic), numbered(1));
                        assert_eq!(from_kernel(&kernel), numbered(1));
                        rule.unwrap();
                        nic.remove(bound(group));
                    }
                }
                peer.send(&numbered(2)).unwrap();
                assert_eq!(from_kernel(&kernel), numbered(2));
                assert_eq!(take_batch(nic), []);
            }
        });
    }
}

#[test]
fn unicast_that_is_sent_to_an_attached_group_is_left_to_the_kernel() {
    on_subnet(ATTACHING, "", |wire| {
        let nic = &mut open_ipoib(wire);
        install(nic, bound(GROUP));
        wire.at_far_end(|| ip("neighbour replace 10.0.0.1 lladdr 01:00:5e:01:02:03 dev far"));
        let (kernel, peer) = (listen(NEAR), wire.peer(FAR, GROUP));
        peer.send_to(&numbered(0), NEAR).unwrap();
        from_kernel(&kernel);
        peer.send(&numbered(1)).unwrap();
        assert_eq!(next_payload(nic), numbered(1));
    });
}

#[test]
fn our_own_multicast_is_not_received_again() {
    on_subnet(MLX5, "", |wire| {
        let nic = &mut open_ipoib(wire);
        install(nic, bound(GROUP));
        let peer = wire.peer(FAR, GROUP);
        // With our address, the peer stands in for a port that loops packets back.
        for (host, number) in [(1, 0), (2, 1)] {
            wire.at_far_end(|| ip(&format!("link set far address 02:00:00:80:00:0{host}")));
            peer.send(&numbered(number)).unwrap();
        }
        assert_eq!(next_payload(nic), numbered(1));
    });
}

#[test]
fn a_group_is_attached_once_for_all_its_rules_and_refused_at_the_limit() {
    const OTHER_PORT: &str = "239.1.2.3:7001";
    const OTHER_GROUP: &str = "239.1.2.4:7000";
    let report = on_subnet("source-qpn,groups=1", "", |wire| {
        let nic = &mut open_ipoib(wire);
        let (kernel, peer) = (member(GROUP, "near"), wire.peer(FAR, GROUP));
        let [first, second] = [GROUP, OTHER_PORT].map(|group| install(nic, bound(group)));
        let other_group = bound(OTHER_GROUP);
        assert_eq!(
            nic.install(&other_group, any_tag()),
            Err(Reason::RuleRefused)
        );

        nic.remove(first);
        peer.send(&numbered(0)).unwrap();
        assert_eq!(from_kernel(&kernel), numbered(0));
        assert_eq!(next_payload(nic), numbered(0));
        peer.send_to(&numbered(1), OTHER_PORT).unwrap();
        assert_eq!(next_payload(nic), numbered(1));

        nic.remove(second);
        install(nic, other_group);
        peer.send_to(&numbered(2), OTHER_GROUP).unwrap();
        assert_eq!(next_payload(nic), numbered(2));
        assert_eq!(nic.check_health(), Ok(()));
    });
    report.inspect(|report| assert_eq!(report["groups_attached"], 2));
}
