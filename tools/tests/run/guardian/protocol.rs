//! Messages that our own client would never send.

use std::io::Write;
use std::os::fd::AsFd;

use rustix::net::SocketType;
use rustix::net::sockopt::set_socket_linger;
use sockaccel_core::guardian::message::{self, Failure, HELLO, Order, Reply, Request};
use sockaccel_core::guardian::{REPAIR_REFUSED, Repair, block_on};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::Errno;
use zerocopy::IntoBytes;

use super::channel::{Channel, knock, own_door, request};
use super::flow::{Flow, empty_ledger};
use super::hosts::{TEST_TIMEOUT, as_nobody, eventually, guarded};
use super::processes::{FRONT, STEWARD, stop, the};

fn assert_still_serves() {
    let flow = Flow::plain();
    as_nobody(|| block_on(flow.park().set_repair(flow.socket(), Repair::Off))).unwrap();
    assert!(!flow.is_in_repair());
}

#[test]
fn a_bad_hello_only_closes_its_channel() {
    guarded(|| {
        let longer = [HELLO, b"0"].concat();
        for hello in [&b"sockaccel guardian 0"[..], &longer, b"s", b""] {
            assert_eq!(
                Channel::offer(&own_door(), SocketType::SEQPACKET, hello).notice(),
                None
            );
        }
        assert_eq!(
            Channel::offer(&own_door(), SocketType::STREAM, HELLO).notice(),
            None
        );
        let (pipe, _) = std::io::pipe().unwrap();
        for count in 0..3 {
            knock(&own_door(), HELLO, &vec![pipe.as_fd(); count]);
        }
        assert_still_serves();
    });
}

#[test]
fn a_process_cannot_touch_anothers_guarded_socket() {
    guarded(|| {
        let (flow, other) = (Flow::plain(), Channel::open());
        let _guarded = flow.park();
        for order in [
            Order::RepairOff,
            Order::Rebind,
            Order::Reconnect,
            Order::DropInput,
            Order::Release,
        ] {
            assert_eq!(other.ask(order, &flow, &[]), Err(Errno::PERM.into()));
        }
        let (inject, packet) = (request(Order::Inject, &flow), flow.packet([0, 0], b""));
        let injected = other.say([inject.as_bytes(), &packet], &[]);
        assert_eq!(injected, Err(Errno::PERM.into()));
        let resumed = other.ask(Order::Resume, &flow, &[flow.ours.as_fd()]);
        assert_eq!(resumed, Err(REPAIR_REFUSED.into()));
        assert!(flow.is_in_repair());
    });
}

#[test]
fn an_enrolment_needs_the_socket_that_it_names_and_a_ledger() {
    guarded(|| {
        let (flow, another, channel) = (Flow::plain(), Flow::plain(), Channel::open());
        let (ours, listener) = (flow.ours.as_fd(), flow._listener.as_fd());
        let file = empty_ledger().with(|fd| rustix::io::dup(fd)).unwrap();
        let (ledger, (pipe, _)) = (file.as_fd(), std::io::pipe().unwrap());
        for (attached, failure) in [
            (&[][..], Failure::from(Errno::MFILE)),
            (&[ours], Errno::MFILE.into()),
            (&[ours, ledger, ledger], Errno::PROTO.into()),
            (&[ours, pipe.as_fd()], Errno::INVAL.into()),
            (&[another.ours.as_fd(), ledger], REPAIR_REFUSED.into()),
            (&[channel.0.as_fd(), ledger], REPAIR_REFUSED.into()),
            (&[listener, ledger], Reason::NotConnected.into()),
        ] {
            assert_eq!(channel.ask(Order::Enrol, &flow, attached), Err(failure));
        }
        assert_eq!(channel.enrol(&flow), Ok(()));
    });
}

#[test]
fn only_a_plain_segment_for_the_guarded_socket_is_injected() {
    guarded(|| {
        let channel = Channel::open();
        // Where to put which byte: version, options, length, fragment, protocol, addresses, ports.
        let v4 = [
            (0, 0x55),
            (0, 0x46),
            (3, 39),
            (2, 1),
            (6, 0x20),
            (7, 1),
            (9, 17),
            (15, 9),
            (19, 9),
            (20, 0),
            (22, 0),
        ];
        let v6 = [
            (0, 0x70),
            (5, 19),
            (4, 1),
            (6, 0),
            (6, 17),
            (23, 9),
            (39, 9),
            (40, 0),
            (42, 0),
        ];
        for (host, changes) in [("10.0.0.1", &v4[..]), ("[fd00::1]", &v6)] {
            let flow = Flow::accepted("[::]:0", host);
            channel.enrol(&flow).unwrap();
            let request = request(Order::Inject, &flow);
            let inject = |packet: &[u8]| channel.say([request.as_bytes(), packet], &[]);
            let packet = flow.packet([0, 0], b"");
            assert_eq!(inject(&packet), Ok(()));
            for len in 0..packet.len() {
                assert_eq!(inject(&packet[..len]), Err(Errno::INVAL.into()));
            }
            for &(at, byte) in changes {
                let mut changed = packet.clone();
                changed[at] = byte;
                assert!(inject(&changed).is_err(), "{host} {at}");
            }
        }
    });
}

#[test]
fn garbage_is_refused() {
    guarded(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        let steward = the(STEWARD);
        let mut random = fastrand::Rng::with_seed(4);
        let sound = request(Order::Release, &flow);
        let lengths = (1..size_of::<Request>()).filter(|&len| len != size_of::<Reply>());
        for len in lengths.chain([100_000]) {
            let bytes: Vec<_> = sound.as_bytes().iter().copied().cycle().take(len).collect();
            assert_eq!(channel.say([&bytes, &[]], &[]), Err(Errno::PROTO.into()));
        }
        for _ in 0..2000 {
            let mut bytes = vec![0; size_of::<Request>() + random.usize(..2) * random.usize(..99)];
            random.fill(&mut bytes);
            bytes[8..12].copy_from_slice(&random.u32(..16).to_ne_bytes());
            assert!(channel.say([&bytes, &[]], &[]).is_err());
        }
        assert_eq!(the(STEWARD), steward);
        assert_still_serves();
    });
}

#[test]
fn a_process_that_reads_no_replies_delays_nobody() {
    guarded(|| {
        let deaf = Channel::open();
        for _ in 0..2000 {
            eventually(|| message::send(deaf.0.as_fd(), [b"?", &[]], &[]).is_ok());
        }
        assert_still_serves();
    });
}

#[test]
fn rules_are_only_for_ones_own_ring_and_guarded_sockets() {
    guarded(|| {
        let (flow, owner, other) = (Flow::plain(), Channel::open(), Channel::open());
        let refused = Err(Errno::PERM.into());
        assert_eq!(owner.ask(Order::OpenRing, &flow, &[]), Ok(()));
        assert_eq!(other.enrol(&flow), Ok(()));
        assert_eq!(owner.ask(Order::InstallRule, &flow, &[]), refused);
        for order in [
            Order::InstallRule,
            Order::RemoveRule,
            Order::TakeQueue,
            Order::CloseRing,
        ] {
            assert_eq!(other.ask(order, &flow, &[]), refused, "{order:?}");
        }
        assert_eq!(owner.ask(Order::TakeQueue, &flow, &[]), refused);
        flow.assert_carries_bytes();
    });
}

#[test]
fn a_late_order_is_carried_out_only_if_it_undoes() {
    guarded(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        let late = |order| channel.say([Request::new(order, flow.tuple()).as_bytes(), &[]], &[]);
        channel.enrol(&flow).unwrap();
        assert_eq!(late(Order::RepairOn), Err(Errno::TIMEDOUT.into()));
        channel.ask(Order::RepairOn, &flow, &[]).unwrap();
        assert_eq!([Order::RepairOff, Order::Release].map(late), [Ok(()); 2]);
        flow.assert_carries_bytes();
    });
}

#[test]
fn a_socket_that_lingers_on_close_delays_nobody() {
    guarded(|| {
        // The front discards the one, and the steward the other.
        for hello in [b"?", HELLO] {
            let flow = Flow::plain();
            flow.ours.set_nonblocking(true).unwrap();
            eventually(|| (&flow.ours).write(&[0; 1 << 16]).is_err());
            set_socket_linger(&flow.ours, Some(10 * TEST_TIMEOUT)).unwrap();
            // The guardian's close has to be the last.
            let stopped = [FRONT, STEWARD].map(the).map(stop);
            knock(&own_door(), hello, &[flow.ours.as_fd()]);
            drop((flow.ours, stopped));
            assert_eq!(Channel::open().enrol(&Flow::plain()), Ok(()));
        }
    });
}

#[test]
fn a_channel_whose_other_end_is_a_guardian_is_closed() {
    guarded(|| {
        let channel = Channel::through(&own_door());
        let welcome = channel.next().unwrap();
        channel.send([welcome.as_bytes(), &[]], &[]);
        assert!(channel.next().is_none());
    });
}
