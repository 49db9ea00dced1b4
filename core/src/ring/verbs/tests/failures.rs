//! Refusals, errors and fork.

use rustix::process::{Pid, WaitOptions, waitpid};

use super::model::*;
use crate::ring::nic::Nic;
use crate::stats::{Reason, RingCounter};
use crate::sys::await_condition;

fn expect_alarm(nic: &mut dyn Nic, reason: Reason) {
    assert!(turns_readable(nic.alarms().unwrap()));
    await_condition(PATIENCE, || nic.check_health().is_err());
    assert_eq!(nic.check_health(), Err(reason));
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
            await_condition(PATIENCE, || {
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
fn a_link_that_goes_down_is_noticed() {
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        wire.at_far_end(|| ip("link set far down"));
        expect_alarm(&mut *nic, Reason::LinkDown);
        assert_eq!(open_on(wire, "near").err(), Some(Reason::LinkDown));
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
fn a_forked_child_gets_neither_the_buffers_nor_the_command_descriptor() {
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        let peer = wire.peer(FAR, NEAR);
        peer.send(b"before").unwrap();
        let buffer = next_frame(&mut *nic).0.bytes.cast::<u8>();
        let page = buffer.map_addr(|address| address & !(rustix::param::page_size() - 1));
        // The model's command descriptor is /dev/null, at a high number.
        let commands = (std::fs::read_dir("/proc/self/fd").unwrap().flatten())
            .filter(|fd| {
                fd.path()
                    .read_link()
                    .is_ok_and(|file| file.as_os_str() == "/dev/null")
            })
            .map(|fd| fd.file_name().to_str().unwrap().parse::<i32>().unwrap())
            .max()
            .unwrap();

        // SAFETY: the child only makes system calls, which fail on what it lacks.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                let has_buffers = libc::msync(page.cast_mut().cast(), 1, libc::MS_ASYNC) == 0;
                let has_commands = libc::fcntl(commands, libc::F_GETFD) >= 0;
                libc::_exit(i32::from(has_buffers) + 2 * i32::from(has_commands));
            }
            child
        };
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty())
            .unwrap()
            .unwrap();
        assert_eq!(status.exit_status(), Some(0));
        peer.send(&numbered(1)).unwrap();
        assert_eq!(from_ring(&mut *nic, 1), [numbered(1)]);
    });
}
