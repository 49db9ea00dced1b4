//! What needs the virtual machine of tests/soft-roce.sh: the real library, 802.1Q and huge pages.

use std::fs::read_to_string;

use super::model::*;
use crate::ring::verbs::channel::Channel;
use crate::ring::verbs::completions::CompletionQueue;
use crate::ring::verbs::device_pages::Mappings;
use crate::ring::verbs::health::Health;
use crate::ring::verbs::{discovery, open};
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;
use crate::sys::private_fd::is_private;

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn the_real_library_finds_each_device_and_no_raw_packets() {
    let reason = |name| open(&interface(name), RingStats::unpublished()).err();
    let indices = ["veth0", "veth1"].map(|name| interface(name).index);
    ip("link add link veth0 name tagged up type vlan id 5");
    for name in ["veth1", "tagged"] {
        assert_eq!(
            reason(name).map(Reason::from),
            Some(Reason::NoRawPackets),
            "{name}"
        );
    }
    ip("link delete tagged");

    // In another namespace, the same index is another interface.
    let _wire = Wire::new(1).unwrap();
    assert!(indices.contains(&interface("near").index));
    assert_eq!(reason("near").map(Reason::from), Some(Reason::NoNicRing));
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn the_real_library_works_with_descriptors_that_move() {
    let before = open_descriptors();
    let older_mappings = Mappings::now().unwrap();
    let context = discovery::find(&interface("veth0")).unwrap().context;
    let channel = Channel::new(&context).unwrap();
    let mut added = open_descriptors();
    added.retain(|fd| !before.contains(fd));
    assert_eq!(added.len(), 3);
    assert!(added.into_iter().all(is_private));

    let intruders = displace_private_descriptors();
    let queue = CompletionQueue::richest(&context, 64, &channel, 0).unwrap();
    queue.arm(&context).unwrap();
    channel.clear(&context).unwrap();
    let mut health = Health::watch(&context, 1, false).unwrap();

    // Soft-RoCE maps a completion queue from the device. `dc` is "do not copy".
    let are_kept_from_children = || {
        let maps = read_to_string("/proc/self/smaps").unwrap();
        let flags = maps.split("/dev/infiniband/uverbs").skip(1).map(|rest| {
            let mut lines = rest.lines();
            lines.find(|line| line.starts_with("VmFlags:")).unwrap()
        });
        flags.map(|line| line.contains(" dc")).collect::<Vec<_>>()
    };
    assert_eq!(are_kept_from_children(), [false]);
    (older_mappings.keep_newer_from_children(&context.commands.fd)).unwrap();
    assert_eq!(are_kept_from_children(), [true]);

    ip("link set veth0 down");
    assert!(turns_readable(health.alarms()));
    await_condition(TEST_TIMEOUT, || {
        health.take_events(&context);
        health.verdict().is_err()
    });
    assert_eq!(
        health.verdict().map_err(Reason::from),
        Err(Reason::LinkDown)
    );
    ip("link set veth0 up");
    await_running("veth0");

    drop((health, queue, channel, context, intruders));
    assert_eq!(open_descriptors(), before);
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn buffers_use_huge_pages_unless_those_cannot_be_registered() {
    const HUGE_PAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
    // The pool takes 7 MB, or four huge pages.
    for (refused, left) in [("", "4\n"), ("memory=8000000", "8\n")] {
        on_model(refused, "", |wire| {
            let mut nic = open_near(wire);
            let free = read_to_string(format!("{HUGE_PAGES}/free_hugepages"));
            assert_eq!(free.unwrap(), left);
            install(&mut *nic, bound(NEAR));
            wire.peer(FAR, NEAR).send(&numbered(0)).unwrap();
            assert_eq!(from_ring(&mut *nic, 1), [numbered(0)]);
        });
    }
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn a_vlan_steers_only_its_own_frames() {
    let report = on_model("", "", |wire| {
        let add_vlans = |parent: &str, host, peer| {
            ip(&format!("address flush dev {parent}"));
            for id in [5, 6] {
                ip(&format!(
                    "link add link {parent} name vlan{id} mtu 1400 type vlan id {id}"
                ));
                configure(&format!("vlan{id}"), host, peer);
                await_running(&format!("vlan{id}"));
            }
        };
        add_vlans("near", 1, 2);
        wire.at_far_end(|| add_vlans("far", 2, 1));
        let mut nic = open_on(wire, "vlan5").unwrap();
        assert_eq!(nic.largest_frame(), 1418);

        for (near, far, headers) in [(NEAR, FAR, 46), (NEAR_V6, FAR_V6, 66)] {
            let kernel = listen(near);
            install(&mut *nic, bound(near));
            let peer = wire.peer(far, near);
            let payload = vec![7; nic.largest_frame() - headers];
            let (host, _) = near.rsplit_once(':').unwrap();
            let host = host.trim_matches(['[', ']']);

            wire.at_far_end(|| ip(&format!("route add {host} dev vlan6")));
            peer.send(b"another VLAN").unwrap();
            assert_eq!(from_kernel(&kernel), b"another VLAN");

            wire.at_far_end(|| ip(&format!("route replace {host} dev vlan5")));
            peer.send(&payload).unwrap();
            let (_, bytes) = next_frame(&mut *nic);
            assert_eq!(bytes[12..16], [0x81, 0, 0, 5]);
            assert_eq!(bytes[headers..], payload);

            assert!(queue_datagram(&mut *nic, Some(5), (near, far), &payload));
            nic.flush();
            assert_eq!(from_kernel(&peer), payload);
        }
    });
    assert_eq!(report.unwrap()["received"], 2);
}
