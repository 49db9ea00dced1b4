//! Steering, receiving and sending.

use std::time::UNIX_EPOCH;

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::model::*;
use crate::proto::{FlowKey, Protocol};
use crate::ring::{BATCH, FlowTag};

#[test]
fn datagrams_pass_both_ways_without_each_optional_feature() {
    for refused in [
        "",
        "extended-cq",
        "flow-tags",
        "rule-tags",
        "timestamps",
        "wall-clock",
        "checksums",
        "inline",
    ] {
        let has = |needs: &[&str]| !needs.contains(&refused);
        let report = on_model(refused, "", |wire| {
            let mut nic = open_near(wire);
            nic.stamp_frames();
            for (near, far, headers) in [(NEAR, FAR, 42), (NEAR_V6, FAR_V6, 62)] {
                let peer = wire.peer(far, near);
                install(&mut *nic, bound(near));
                for payload in [numbered(1), vec![7; nic.largest_frame() - headers]] {
                    peer.send(&payload).unwrap();
                    let (frame, bytes) = next_frame(&mut *nic);
                    assert_eq!(bytes[headers..], payload);
                    let has_tags = has(&["extended-cq", "flow-tags", "rule-tags"]);
                    assert_eq!(frame.tag, has_tags.then(any_tag));
                    assert_eq!(
                        frame.stamp.hardware != 0,
                        has(&["extended-cq", "timestamps"])
                    );
                    assert_eq!(
                        frame.has_verified_checksums,
                        near == NEAR && has(&["checksums"])
                    );

                    assert!(queue_datagram(&mut *nic, None, (near, far), &payload));
                    nic.flush();
                    assert_eq!(from_kernel(&peer), payload);
                }
            }
            assert_eq!(nic.check_health(), Ok(()));
        });
        if let Some(report) = report {
            assert_eq!(report["inline_sends"], 2 * u64::from(has(&["inline"])));
            assert_eq!(
                report["checksummed_sends"],
                4 * u64::from(has(&["checksums"]))
            );
            assert!(report["rules_refused"] <= 1, "tags are probed once");
        }
    }
}

#[test]
fn the_narrowest_rule_wins_and_the_rest_reaches_the_kernel() {
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        for (near, far) in [(NEAR, FAR), (NEAR_V6, FAR_V6)] {
            let kernel = listen(near);
            let peer = wire.peer(far, near);
            let stranger = wire.peer(&far.replace("9000", "9001"), near);
            let key =
                FlowKey::connected(Protocol::Udp, near.parse().unwrap(), far.parse().unwrap());
            let narrow_tag = FlowTag::from_bits(any_tag().bits() + 1).unwrap();
            nic.install(&key, narrow_tag).unwrap();
            stranger.send(b"unmatched").unwrap();
            assert_eq!(from_kernel(&kernel), b"unmatched");

            let wide = install(&mut *nic, bound(near));
            for (sender, tag) in [(&peer, narrow_tag), (&stranger, any_tag())] {
                sender.send(b"steered").unwrap();
                assert_eq!(next_frame(&mut *nic).0.tag, Some(tag));
            }
            nic.remove(key);
            nic.remove(wide);
            peer.send(b"given back").unwrap();
            assert_eq!(from_kernel(&kernel), b"given back");
        }
    });
}

#[test]
fn groups_are_copied_but_not_what_this_host_sent() {
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        for (group, far) in [("239.129.2.3:7000", FAR), ("[ff05::1:2:3]:7000", FAR_V6)] {
            install(&mut *nic, bound(group));
            let peer = wire.peer(far, group);
            // The far end first poses as a NIC that loops our own frames back.
            for host in [1, 2] {
                wire.at_far_end(|| ip(&format!("link set far address 02:00:00:80:00:0{host}")));
                peer.send(&numbered(host)).unwrap();
            }
            assert_eq!(from_ring(&mut *nic, 1), [numbered(2)]);
        }
    });
}

#[test]
fn echoes_do_not_hide_the_frame_behind_them() {
    const GROUP: &str = "239.1.2.3:7000";
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(GROUP));
        let (kernel, peer) = (listen(NEAR), wire.peer(FAR, GROUP));
        // A veth keeps only the frames of one processor in order.
        let mut here = CpuSet::new();
        here.set(sched_getcpu());
        sched_setaffinity(None, &here).unwrap();
        for (host, count) in [(1, 3 * BATCH), (2, 1)] {
            wire.at_far_end(|| ip(&format!("link set far address 02:00:00:80:00:0{host}")));
            (0..count).for_each(|_| _ = peer.send(&numbered(host)).unwrap());
        }
        wire.at_far_end(|| ip("neighbour replace 10.0.0.1 lladdr 02:00:00:80:00:01 dev far"));
        peer.send_to(b"all have arrived", NEAR).unwrap();
        from_kernel(&kernel);
        assert_eq!(take_batch(&mut *nic).len(), 1);
    });
}

#[test]
fn small_queues_wrap_in_batches() {
    const BURST: usize = 24;
    const BURSTS: usize = 50;
    let report = on_model("memory=500000", "", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        let peer = wire.peer(FAR, NEAR);
        for first in (0..BURSTS).map(|burst| burst * BURST) {
            let payloads: Vec<_> = (first..first + BURST).map(numbered).collect();
            for payload in &payloads {
                peer.send(payload).unwrap();
                assert!(queue_datagram(&mut *nic, None, (NEAR, FAR), payload));
            }
            nic.flush();
            assert_eq!(from_ring(&mut *nic, BURST), payloads);
            assert!(
                payloads
                    .iter()
                    .all(|payload| from_kernel(&peer) == *payload)
            );
        }
        // With no flush, the send queue fills.
        assert!(!(0..100).all(|_| queue_datagram(&mut *nic, None, (NEAR, FAR), b"x")));
    });
    if let Some(report) = report {
        let frames = (BURST * BURSTS) as u64;
        assert_eq!(report["send_posts"], BURSTS as u64);
        assert!(report["signalled_sends"] <= frames / 8);
        assert!(report["receive_posts"] <= frames / 32);
    }
}

#[test]
fn the_queue_settings_reach_the_device() {
    let settings = [
        ("ACCEL_RECEIVE_DEPTH", "200"),
        ("ACCEL_SEND_DEPTH", "33"),
        ("ACCEL_SIGNAL_INTERVAL", "10"),
        ("ACCEL_LARGEST_INLINE", "0"),
    ];
    let report = on_model_with(&settings, "", "", |wire| {
        let mut nic = open_near(wire);
        let taken = (0..100).take_while(|_| queue_datagram(&mut *nic, None, (NEAR, FAR), b"x"));
        assert_eq!(taken.count(), 64);
        nic.flush();
    });
    let names = ["receive_requests", "signalled_sends", "inline_sends"];
    report.inspect(|report| assert_eq!(names.map(|name| report[name]), [256, 6, 0]));
}

#[test]
fn a_frame_wakes_a_sleeper() {
    let report = on_model("", "", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        let peer = wire.peer(FAR, NEAR);
        for number in 0..3 {
            nic.acknowledge();
            nic.arm();
            peer.send(&numbered(number)).unwrap();
            assert!(turns_readable(nic.arrivals()));
            assert_eq!(from_ring(&mut *nic, 1), [numbered(number)]);
            nic.acknowledge();
        }
    });
    assert!(report.is_none_or(|report| report["cq_events"] == 3));
}

#[test]
fn stamps_are_nanoseconds_whichever_clock_the_nic_keeps() {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    for traits in ["", "real-time-clock"] {
        on_model_that_has(traits, |wire| {
            let mut nic = open_near(wire);
            install(&mut *nic, bound(NEAR));
            let peer = wire.peer(FAR, NEAR);
            peer.send(b"unasked").unwrap();
            assert_eq!(next_frame(&mut *nic).0.stamp.hardware, 0);
            nic.stamp_frames();
            let before = now();
            peer.send(b"x").unwrap();
            let stamp = next_frame(&mut *nic).0.stamp.hardware;
            assert!((before..=now()).contains(&stamp), "{stamp}");
        });
    }
}

#[test]
fn a_flow_table_is_built_once() {
    let report = on_model("", "", |wire| {
        let mut nic = open_near(wire);
        let tcp = FlowKey::connected(Protocol::Tcp, NEAR.parse().unwrap(), FAR.parse().unwrap());
        for key in [tcp, bound(NEAR), bound(NEAR_V6), bound("239.1.2.3:7000")].repeat(3) {
            install(&mut *nic, key);
            nic.remove(key);
        }
    });
    let names = ["tables_created", "rules_created"];
    report.inspect(|report| assert_eq!(names.map(|name| report[name]), [3, 12 + 3]));
}
