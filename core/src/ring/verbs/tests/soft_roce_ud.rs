//! IPoIB's queue pair, address handles and groups, on the real libibverbs and connection manager.

use std::net::{Ipv4Addr, UdpSocket};

use super::model::*;
use super::subnet::{self, as_ipoib, number_of, send};
use crate::proto::ipoib::Address;
use crate::ring::nic::device::Nic;
use crate::ring::verbs::device::{Verbs, open, open_with};
use crate::stats::{Reason, RingStats};
use crate::sys::network::subnet::{Manager, open_manager};
use crate::sys::{Result, await_condition};

/// The kernel keeps IPoIB's port space for InfiniBand, so the first command gets UDP's instead.
fn open_roce_manager() -> Result<Manager> {
    const PORT_SPACE: usize = 24;
    let (mut manager, mut other_space) = (open_manager()?, Some(0x0111u16));
    Ok(Box::new(move |command| {
        let mut command = command.to_vec();
        if let Some(space) = other_space.take() {
            command[PORT_SPACE..][..2].copy_from_slice(&space.to_ne_bytes());
        }
        manager(&command)
    }))
}

/// Soft-RoCE has no IPoIB interface and no steering, but the rest is as on InfiniBand.
fn open_datagram_pair(name: &str, address: Ipv4Addr) -> (Verbs, Address) {
    let gid = address.to_ipv6_mapped().octets();
    let mut described = as_ipoib(name, Address { qpn: 1, gid }, 0xffff);
    described.mtu = 1020;
    let stats = RingStats::unpublished();
    assert_eq!(
        open(&described, stats.clone()).map_err(Reason::from).err(),
        Some(Reason::NoRawPackets)
    );
    // An emulated kernel can answer later than the ring waits, and then it is opened again.
    let mut opened = Err(Reason::NoSubnetPath);
    await_condition(6 * TEST_TIMEOUT, || {
        opened =
            open_with(&described, stats.clone(), open_roce_manager, |_| true).map_err(Reason::from);
        !matches!(opened, Err(Reason::NoSubnetPath))
    });
    let nic = opened.unwrap();
    // SAFETY: the queue pair is alive.
    let qpn = unsafe { (*nic.pair.as_ptr()).qp_num };
    (nic, Address { qpn, gid })
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn ud_queue_pairs_send_through_address_handles_that_follow_the_neighbour() {
    let (own, ends) = (Ipv4Addr::new(192, 0, 2, 1), ("192.0.2.2:1", "192.0.2.1:2"));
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

    number_of(&receiver, group.into(), None).unwrap();
    let path = subnet::directory(&receiver)
        .await_group(group.into())
        .unwrap();
    let change = |nic: &mut Verbs, gid, joins: bool| {
        let mut state = nic.steerer.state.lock().unwrap();
        let (pair, groups) = (&nic.pair, &mut state.memberships.as_mut().unwrap().groups);
        match joins {
            true => groups.join(pair, gid, path.lid),
            false => groups.leave(pair, gid).map_err(|_| Reason::DeviceFailed),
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
        .pair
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
    assert_eq!(refusal, Some((Reason::RuleRefused, limit - 1)));
    change(&mut receiver, gid_of(0), false).unwrap();
    assert_eq!(change(&mut receiver, gid_of(limit), true), Ok(()));
}
