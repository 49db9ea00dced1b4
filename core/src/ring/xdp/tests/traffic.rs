//! Many frames: queues, buffers, order and drops.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::wire::*;
use crate::ring::nic::device::Nic;
use crate::ring::xdp::receiver::queue_of;
use crate::stats::RingCounter;
use crate::sys::await_condition;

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
fn frames_keep_their_order_while_every_queue_wraps() {
    let Some(wire) = Wire::new(1) else { return };
    stay_on_this_cpu();
    let (nic, peer) = (&mut *wire.open(), wire.peer(FAR, NEAR));
    install(nic, bound(NEAR));
    // One flush has several times what one kick sends.
    for first in (0..10_000).step_by(100) {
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
fn a_pause_loses_nothing_until_the_buffers_run_out_and_then_drops_are_counted() {
    let Some(wire) = Wire::new(1) else { return };
    stay_on_this_cpu();
    let (nic, peer) = (&mut *wire.open(), wire.peer(FAR, NEAR));
    install(nic, bound(NEAR));
    let sent = numbered(0..5000);
    for payload in &sent {
        peer.send(payload).unwrap();
        // Lets a deferred softirq run.
        std::thread::yield_now();
    }
    let mut received = from_ring(nic, 3000);
    assert_eq!(received[..3000], sent[..3000]);
    assert!(await_condition(TEST_TIMEOUT, || {
        received.extend(from_ring(nic, 0));
        nic.check_health().unwrap();
        received.len() + wire.stats.get(RingCounter::DroppedByDevice) as usize == sent.len()
    }));
    assert!(received.len() < sent.len());
    peer.send(b"again").unwrap();
    assert_eq!(from_ring(nic, 1), [b"again"]);
}

#[test]
fn unread_frames_leave_buffers_to_a_driver_that_may_be_zero_copy() {
    let Some(wire) = Wire::new(1) else { return };
    stay_on_this_cpu();
    let (nic, peer) = (&mut *wire.open_macvlan(), wire.peer(FAR, NEAR));
    install(nic, bound(NEAR));
    let sent = numbered(0..3000);
    for payload in &sent {
        peer.send(payload).unwrap();
        std::thread::yield_now();
    }
    assert!(await_condition(TEST_TIMEOUT, || {
        nic.check_health().unwrap();
        wire.stats.get(RingCounter::DroppedByDevice) == 3000 - 2048
    }));
    assert_eq!(from_ring(nic, 2048), sent[..2048]);
}

#[test]
fn four_queues_are_served_in_turn_and_each_in_order() {
    let Some(wire) = Wire::new(4) else { return };
    stay_on_this_cpu();
    let nic = &mut *wire.open();
    install(nic, bound(NEAR));
    // The peer hashes each flow to a queue: find a flow for each.
    let mut peers = [const { None }; 4];
    for port in 9000..9200 {
        let peer = wire.peer(&format!("10.0.0.2:{port}"), NEAR);
        assert!(!is_readable(nic, Duration::ZERO));
        peer.send(b"which?").unwrap();
        assert!(is_readable(nic, TEST_TIMEOUT));
        peers[queue_of(take_batch(nic)[0].0)] = Some(peer);
    }
    let sent = numbered(0..100);
    for payload in &sent {
        for peer in &peers {
            peer.as_ref().unwrap().send(payload).unwrap();
        }
    }
    let (mut received, mut turns) = ([const { Vec::new() }; 4], Vec::new());
    await_condition(TEST_TIMEOUT, || {
        for (buffer, payload) in take_batch(nic) {
            turns.push(queue_of(buffer));
            received[queue_of(buffer)].push(payload);
        }
        turns.len() == 400
    });
    assert!(received.iter().all(|payloads| *payloads == sent));
    assert_eq!(BTreeSet::from_iter(&turns[..128]).len(), 4);
}

#[test]
fn arrivals_is_readable_just_while_frames_wait() {
    let Some(wire) = Wire::new(1) else { return };
    let nic = &mut *wire.open();
    install(nic, bound(NEAR));
    nic.arm();
    assert!(!is_readable(nic, Duration::ZERO));
    wire.peer(FAR, NEAR).send(b"wake").unwrap();
    assert!(is_readable(nic, TEST_TIMEOUT));
    nic.acknowledge();
    assert_eq!(from_ring(nic, 1), [b"wake"]);
    assert!(!is_readable(nic, Duration::ZERO));
}

#[test]
fn sends_that_the_device_drops_are_counted_and_free_their_buffers() {
    let Some(wire) = Wire::new(1) else { return };
    let nic = &mut *wire.open();
    wire.at_far_end(|| ip("link set far down"));
    for _ in 0..2000 {
        assert!(queue(nic, &frame(FAR_MAC, NEAR, FAR, b"lost")));
    }
    nic.flush();
    assert_eq!(wire.stats.get(RingCounter::SendFailures), 2000);
}
