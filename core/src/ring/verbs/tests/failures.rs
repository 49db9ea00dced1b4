//! Refusals and errors.

use super::model::*;
use crate::ring::nic::device::Nic;
use crate::stats::{Reason, RingCounter};
use crate::sys::await_condition;

fn expect_alarm(nic: &mut dyn Nic, reason: Reason) {
    assert!(turns_readable(nic.alarms().unwrap()));
    await_condition(TEST_TIMEOUT, || nic.check_health().is_err());
    assert_eq!(nic.check_health().map_err(Reason::from), Err(reason));
    assert!(!queue_datagram(nic, None, (NEAR, FAR), b"x"));
}

#[test]
fn a_device_that_will_not_do_gives_its_reason() {
    for (refused, reason) in [
        ("raw-qp", Reason::NoRawPackets),
        ("raw-qp-permission", Reason::NoPrivilege),
        ("memory=65536", Reason::MemlockLimit),
    ] {
        on_model(refused, "", |wire| {
            assert_eq!(open_on(wire, "near").err(), Some(reason))
        });
    }
}

#[test]
fn a_refused_rule_leaves_the_device_and_its_tags_working() {
    on_model("ipv6-rules,rules=1", "", |wire| {
        let mut nic = open_near(wire);
        assert_eq!(
            nic.install(&bound(NEAR_V6), any_tag()),
            Err(Reason::RuleRefused)
        );
        let only = install(&mut *nic, bound("10.0.0.1:1"));
        assert_eq!(
            nic.install(&bound(NEAR), any_tag()),
            Err(Reason::RuleRefused)
        );
        nic.remove(only);
        install(&mut *nic, bound(NEAR));
        wire.peer(FAR, NEAR).send(b"x").unwrap();
        assert_eq!(next_frame(&mut *nic).0.tag, Some(any_tag()));
    });
}

#[test]
fn errors_and_events_raise_the_alarm() {
    for (refused, injected, reason, drops, failures) in [
        ("", "receive-error=1", Reason::DeviceFailed, 1, 0),
        ("extended-cq", "receive-error=1", Reason::DeviceFailed, 1, 0),
        ("", "send-error=0", Reason::DeviceFailed, 0, 1),
        ("", "port-down=2", Reason::LinkDown, 0, 0),
        ("", "device-fatal=2", Reason::DeviceFailed, 0, 0),
    ] {
        on_model(refused, injected, |wire| {
            let mut nic = open_near(wire);
            install(&mut *nic, bound(NEAR));
            let peer = wire.peer(FAR, NEAR);
            peer.send(&numbered(0)).unwrap();
            assert_eq!(from_ring(&mut *nic, 1), [numbered(0)]);
            assert!(queue_datagram(&mut *nic, None, (NEAR, FAR), b"x"));
            nic.flush();
            peer.send(&numbered(1)).unwrap();
            await_condition(TEST_TIMEOUT, || {
                take_batch(&mut *nic);
                nic.check_health().is_err()
            });
            expect_alarm(&mut *nic, reason);
            assert_eq!(wire.stats.get(RingCounter::DroppedByDevice), drops);
            assert_eq!(wire.stats.get(RingCounter::SendFailures), failures);
        });
    }
}

#[test]
fn a_review_finds_a_failed_send_that_asked_for_no_completion() {
    on_model("", "send-error=0", |wire| {
        let mut nic = open_near(wire);
        assert!(queue_datagram(&mut *nic, None, (NEAR, FAR), b"x"));
        nic.flush();
        nic.review_sends();
        assert!(!queue_datagram(&mut *nic, None, (NEAR, FAR), b"x"));
        assert_eq!(wire.stats.get(RingCounter::SendFailures), 1);
    });
}

#[test]
fn a_link_that_goes_down_is_noticed() {
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        wire.at_far_end(|| ip("link set far down"));
        expect_alarm(&mut *nic, Reason::LinkDown);
        assert_eq!(open_on(wire, "near").err(), Some(Reason::LinkDown));
    });
}

#[test]
fn a_frame_of_an_unseen_vlan_ends_the_ring() {
    on_model("", "", |wire| {
        // A GID does not tell what kind of device it is for.
        ip("link add link near name upper up type macvlan");
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        // The id 0 only carries a priority.
        for id in [0, 5] {
            assert_eq!(nic.check_health(), Ok(()));
            let mut tagged = frame(NEAR_MAC, FAR, NEAR, &numbered(0));
            tagged[6..12].copy_from_slice(&FAR_MAC);
            tagged.splice(12..12, [0x81, 0, 0x60, id]);
            wire.at_far_end(|| send_frame("far", &tagged));
            assert_eq!(next_frame(&mut *nic).1, tagged);
        }
        expect_alarm(&mut *nic, Reason::InterfaceUnsuitable);
    });
}

#[test]
fn a_failed_post_loses_only_the_sends_that_it_refused() {
    on_model("memory=300000", "post-send=5,post-receive=140", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        let peer = wire.peer(FAR, NEAR);
        for number in 0..8 {
            assert!(queue_datagram(
                &mut *nic,
                None,
                (NEAR, FAR),
                &numbered(number)
            ));
        }
        nic.flush();
        assert!((0..5).all(|number| from_kernel(&peer) == numbered(number)));
        assert_eq!(wire.stats.get(RingCounter::SendFailures), 3);

        for payload in (100..500).map(numbered) {
            assert!(queue_datagram(&mut *nic, None, (NEAR, FAR), &payload));
            nic.flush();
            assert_eq!(from_kernel(&peer), payload);
            peer.send(&payload).unwrap();
            assert_eq!(from_ring(&mut *nic, 1), [payload]);
        }
        assert_eq!(nic.check_health(), Ok(()));
    });
}

#[test]
fn a_failure_at_any_step_of_opening_leaves_nothing_behind() {
    // The domain, the channel, three completion queues, the pair, the buffers and three states.
    for step in 0..10 {
        on_model("", &format!("command={step}"), |wire| {
            let before = open_descriptors();
            let failure = open_on(wire, "near").err();
            // Where there are huge pages, the buffers get a second try.
            assert_eq!(
                failure.or((step == 6).then_some(Reason::DeviceFailed)),
                Some(Reason::DeviceFailed)
            );
            assert_eq!(open_descriptors(), before);
            drop(open_near(wire));
            assert_eq!(open_descriptors(), before);
        });
    }
}

#[test]
fn a_refusal_need_not_set_errno() {
    on_model("errno,inline,wall-clock,rule-tags", "", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        wire.peer(FAR, NEAR).send(&numbered(0)).unwrap();
        assert_eq!(from_ring(&mut *nic, 1), [numbered(0)]);
    });
}

#[test]
fn a_clock_that_is_being_adjusted_costs_no_frame() {
    for injected in ["clock-busy=1", "clock-retry=1"] {
        on_model("", injected, |wire| {
            let mut nic = open_near(wire);
            install(&mut *nic, bound(NEAR));
            let peer = wire.peer(FAR, NEAR);
            for payload in (0..3).map(numbered) {
                peer.send(&payload).unwrap();
                assert_eq!(from_ring(&mut *nic, 1), [payload]);
            }
            assert_eq!(nic.check_health(), Ok(()));
        });
    }
}
