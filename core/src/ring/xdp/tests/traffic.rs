//! Many frames: order, overflows and wake-ups.

use std::net::{IpAddr, UdpSocket};
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::wire::*;
use crate::ring::nic::device::Nic;
use crate::ring::nic::listeners::Watch;
use crate::stats::RingCounter;
use crate::sys::Errno;

fn numbered(numbers: std::ops::Range<u32>) -> Vec<Vec<u8>> {
    numbers.map(|number| number.to_be_bytes().into()).collect()
}

fn is_readable(nic: &dyn Nic, within: Duration) -> bool {
    // SAFETY: the descriptor lives as long as `nic`.
    let arrivals = unsafe { BorrowedFd::borrow_raw(nic.arrivals()) };
    let polled = &mut [PollFd::new(&arrivals, PollFlags::IN)];
    poll(polled, Some(&within.try_into().unwrap())) == Ok(1)
}

/// Keeps veth's own queue, which drops uncounted when it is full, on one CPU and so in step.
fn stay_on_this_cpu() {
    let mut only = rustix::thread::CpuSet::new();
    only.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &only).unwrap();
}

#[test]
fn frames_keep_their_order_while_the_ring_buffer_wraps() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    stay_on_this_cpu();
    let (nic, peer) = (&mut *wire.open(), wire.peer(FAR, NEAR));
    install(nic, bound(NEAR));
    // One flush has several times what one call sends.
    for first in (0..40_000).step_by(100) {
        let payloads = numbered(first..first + 100);
        for payload in &payloads {
            assert!(queue(nic, &frame(FAR_MAC, NEAR, FAR, payload)));
        }
        nic.flush();
        for _ in &payloads {
            peer.send(&from_kernel(&peer)).unwrap();
        }
        assert_eq!(from_ring(nic, 100), payloads);
    }
    assert_eq!(nic.check_health(), Ok(()));
    assert_eq!(wire.stats.get(RingCounter::DroppedByDevice), 0);
    assert_eq!(wire.stats.get(RingCounter::SendFailures), 0);
}

#[test]
fn datagrams_that_overflow_take_the_kernel_until_their_rule_is_renewed() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    stay_on_this_cpu();
    let (nic, kernel, peer) = (&mut *wire.open(), listen(NEAR), wire.peer(FAR, NEAR));
    let overflows = nic.traits().overflows;
    install(nic, bound(NEAR));
    let sent = Vec::from_iter(numbered(0..1330).iter().map(|number| number.repeat(350)));
    for payload in &sent {
        peer.send(payload).unwrap();
        // Lets a deferred softirq run.
        std::thread::yield_now();
    }
    let first_spilled = from_kernel(&kernel);
    let mut received = from_ring(nic, 1200);
    assert_eq!(overflows.load(Relaxed), 1);
    received.push(first_spilled);
    received.extend((received.len()..sent.len()).map(|_| from_kernel(&kernel)));
    assert_eq!(received, sent);
    peer.send(b"behind them").unwrap();
    assert_eq!(from_kernel(&kernel), b"behind them");
    install(nic, bound(NEAR));
    peer.send(b"again").unwrap();
    assert_eq!(from_ring(nic, 1), [b"again"]);
    assert_eq!(wire.stats.get(RingCounter::DroppedByDevice), 0);
}

#[test]
fn the_flows_of_four_queues_each_keep_their_order() {
    let Some(wire) = Wire::isolated(4) else {
        return;
    };
    stay_on_this_cpu();
    let nic = &mut *wire.open();
    install(nic, bound(NEAR));
    let peers =
        Vec::from_iter((9000..9016).map(|port| wire.peer(&format!("10.0.0.2:{port}"), NEAR)));
    for round in 0..100 {
        for (flow, peer) in (0..).zip(&peers) {
            peer.send(&[flow, round]).unwrap();
        }
        std::thread::yield_now();
    }
    let mut expected = [0; 16];
    for payload in from_ring(nic, 1600) {
        assert_eq!(payload[1], expected[usize::from(payload[0])]);
        expected[usize::from(payload[0])] += 1;
    }
    assert_eq!(expected, [100; 16]);
}

#[test]
fn arrivals_is_readable_just_while_frames_wait() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    install(nic, bound(NEAR));
    nic.arm();
    assert!(!is_readable(nic, Duration::ZERO));
    wire.peer(FAR, NEAR).send(b"wake").unwrap();
    assert!(is_readable(nic, TEST_TIMEOUT));
    nic.acknowledge();
    assert_eq!(from_ring(nic, 1), [b"wake"]);
    nic.arm();
    assert!(!is_readable(nic, Duration::ZERO));
}

#[test]
fn sends_that_the_device_drops_are_counted() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let nic = &mut *wire.open();
    wire.at_far_end(|| ip("link set far down"));
    for _ in 0..2000 {
        assert!(queue(nic, &frame(FAR_MAC, NEAR, FAR, b"lost")));
    }
    nic.flush();
    assert_eq!(wire.stats.get(RingCounter::SendFailures), 2000);
}

#[test]
fn a_join_is_noticed_as_it_returns_with_and_without_a_filter() {
    let Some(_wire) = Wire::isolated(1) else {
        return;
    };
    let (near, group) = (interface("near").index, [239, 0, 0, 1].into());
    let first_look = Watch::open(false).and_then(|watch| watch.unheard(near, IpAddr::V4(group)));
    if let Err(Errno::INVAL | Errno::OPNOTSUPP) = first_look {
        return skip("watching for joins needs Linux 6.15");
    }
    for may_filter in [true, false] {
        let watch = Watch::open(may_filter).unwrap();
        let is_heard = || (watch.unheard(near, IpAddr::V4(group)).unwrap()).is_none();
        let member = UdpSocket::bind(NEAR).unwrap();
        assert!(!is_heard());
        (member.join_multicast_v4(&group, &[10, 0, 0, 1].into())).unwrap();
        assert!(is_heard());
        drop(member);
        assert!(!is_heard());
    }
}
