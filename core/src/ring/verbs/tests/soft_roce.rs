//! What needs the virtual machine of tests/soft-roce.sh: the real library, 802.1Q and huge pages.

use std::fs::read_to_string;
use std::net::{Ipv4Addr, UdpSocket};

use super::model::*;
use super::subnet::{self, as_ipoib, number_of, send};
use crate::proto::ipoib::Address;
use crate::ring::nic::Nic;
use crate::ring::verbs::channel::Channel;
use crate::ring::verbs::completions::CompletionQueue;
use crate::ring::verbs::device::{Verbs, open_with};
use crate::ring::verbs::device_pages::Mappings;
use crate::ring::verbs::health::Health;
use crate::ring::verbs::{discovery, open};
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;
use crate::sys::network::subnet::open_manager;
use crate::sys::private_fd::is_private;

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn the_real_library_finds_each_device_and_no_raw_packets() {
    let reason = |name| open(&interface(name), RingStats::unpublished()).err();
    let indices = ["veth0", "veth1"].map(|name| interface(name).index);
    ip("link add link veth0 name tagged up type vlan id 5");
    for name in ["veth0", "veth1", "tagged"] {
        assert_eq!(reason(name), Some(Reason::NoRawPackets), "{name}");
    }

    // In another namespace, the same index is another interface.
    let _wire = Wire::new(1).unwrap();
    assert!(indices.contains(&interface("near").index));
    assert_eq!(reason("near"), Some(Reason::NoNicRing));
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
    let mut health = Health::watch(&context, 1).unwrap();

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
    await_condition(PATIENCE, || {
        health.take_events(&context);
        health.verdict().is_err()
    });
    assert_eq!(health.verdict(), Err(Reason::LinkDown));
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

/// Soft-RoCE has no IPoIB interface and no steering, but the rest is as on InfiniBand.
fn open_datagram_pair(name: &str, address: Ipv4Addr) -> (Verbs, Address) {
    let gid = address.to_ipv6_mapped().octets();
    let mut described = as_ipoib(name, Address { qpn: 1, gid }, 0xffff);
    described.mtu = 1020;
    let stats = RingStats::unpublished();
    assert_eq!(
        open(&described, stats.clone()).err(),
        Some(Reason::NoRawPackets)
    );
    let nic = open_with(&described, stats, open_manager, |_| true).unwrap();
    // SAFETY: the queue pair is alive.
    let qpn = unsafe { (*nic.pair.as_ptr()).qp_num };
    (nic, Address { qpn, gid })
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn ud_queue_pairs_send_through_address_handles_that_follow_the_neighbour() {
    let (own, ends) = (Ipv4Addr::new(192, 0, 2, 1), ("192.0.2.1:1", "192.0.2.1:2"));
    let before = open_descriptors();
    let (mut sender, _) = open_datagram_pair("veth0", own);
    let mut numbers = Vec::new();
    // The neighbour comes back with another queue pair, as after a restart.
    for _ in 0..2 {
        let (mut receiver, address) = open_datagram_pair("veth0", own);
        let number = number_of(&sender, own.into(), Some(address)).unwrap();
        for payload in [numbered(0), vec![7; sender.largest_frame() - 42]] {
            send(&mut sender, number, ends, &payload);
            assert_eq!(subnet::next_payload(&mut receiver), payload);
        }
        numbers.push(number);
    }
    assert_eq!(numbers[0], numbers[1]);
    assert_eq!(sender.check_health(), Ok(()));
    drop(sender);
    assert_eq!(open_descriptors(), before);
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn a_ud_queue_pair_stays_attached_until_the_last_member_leaves() {
    let (far, group) = (Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(239, 1, 2, 3));
    let (mut sender, _) = open_datagram_pair("veth0", Ipv4Addr::new(192, 0, 2, 1));
    let (mut receiver, _) = open_datagram_pair("veth1", far);
    let member = UdpSocket::bind("0.0.0.0:0").unwrap();
    member.join_multicast_v4(&group, &far).unwrap();
    let number = number_of(&sender, group.into(), None).unwrap();
    let mut send =
        |payload: &[u8]| send(&mut sender, number, ("192.0.2.1:1", "239.1.2.3:2"), payload);

    let path = subnet::directory(&receiver)
        .await_group(group.into())
        .unwrap();
    let change = |nic: &mut Verbs, gid, joins: bool| {
        let (context, pair, groups) = (
            &nic.context,
            &nic.pair,
            &mut nic.ipoib.as_mut().unwrap().groups,
        );
        match joins {
            true => groups.join(context, pair, gid, path.lid),
            false => groups
                .leave(context, pair, gid)
                .map_err(|_| Reason::DeviceFailed),
        }
    };
    for (step, joins) in [true, true, false].into_iter().enumerate() {
        change(&mut receiver, path.gid, joins).unwrap();
        send(&numbered(step));
        assert_eq!(subnet::next_payload(&mut receiver), numbered(step));
    }
    // A second queue pair shows when the packet has arrived.
    let (mut witness, _) = open_datagram_pair("veth1", far);
    change(&mut witness, path.gid, true).unwrap();
    change(&mut receiver, path.gid, false).unwrap();
    send(&numbered(3));
    assert_eq!(subnet::next_payload(&mut witness), numbered(3));
    assert_eq!(take_batch(&mut receiver), []);

    // With the witness's group, the device is full one sooner than its limit says.
    let limit = receiver
        .context
        .query_device()
        .unwrap()
        .orig_attr
        .max_mcast_grp as u32;
    let gid_of = |number| {
        Ipv4Addr::from(0xef02_0000 + number)
            .to_ipv6_mapped()
            .octets()
    };
    let refusal =
        (0..=limit).find_map(|n| change(&mut receiver, gid_of(n), true).err().zip(Some(n)));
    assert_eq!(refusal, Some((Reason::GroupLimit, limit - 1)));
    change(&mut receiver, gid_of(0), false).unwrap();
    assert_eq!(change(&mut receiver, gid_of(limit), true), Ok(()));
}
