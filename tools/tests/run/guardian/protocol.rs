//! Messages that our own client would never send.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use sockaccel_core::guardian::message::{self, Failure, HELLO, Order, Reply, Request};
use sockaccel_core::guardian::{self, REPAIR_REFUSED, Repair, Tuple, block_on};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::{Errno, private_fd};
use zerocopy::{FromZeros, IntoBytes};

use super::flow::Flow;
use super::hosts::{NEAR, TEST_TIMEOUT, as_nobody, eventually, guarded};

type Outcome = Result<(), Failure>;

struct Channel(OwnedFd);

fn knock(hello: &[u8], attached: &[BorrowedFd<'_>]) {
    let door = private_fd::inherited().unwrap();
    eventually(|| {
        door.with(|door| message::send(door, [hello, &[]], attached))
            .is_ok()
    });
}

impl Channel {
    fn offer(kind: SocketType, hello: &[u8]) -> Self {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).unwrap();
        set_socket_timeout(&ours, Timeout::Recv, Some(TEST_TIMEOUT)).unwrap();
        knock(hello, &[theirs.as_fd()]);
        Self(ours)
    }

    fn open() -> Self {
        let channel = Self::offer(SocketType::SEQPACKET, HELLO);
        assert_eq!(channel.reply(), Some(Ok(())));
        channel
    }

    /// `None` if the guardian has closed the channel.
    fn reply(&self) -> Option<Outcome> {
        let mut reply = Reply::new_zeroed();
        let (len, _) =
            rustix::net::recv(&self.0, reply.as_mut_bytes(), RecvFlags::empty()).unwrap();
        (len > 0).then(|| reply.outcome().map(drop))
    }

    fn say(&self, parts: [&[u8]; 2], attached: &[BorrowedFd<'_>]) -> Outcome {
        message::send(self.0.as_fd(), parts, attached).unwrap();
        self.reply().unwrap()
    }

    fn ask(&self, order: Order, flow: &Flow, attached: &[BorrowedFd<'_>]) -> Outcome {
        self.say([request(order, flow).as_bytes(), &[]], attached)
    }
}

fn request(order: Order, flow: &Flow) -> Request {
    let [local, peer] = flow.ends();
    let mut request = Request::new(order, Tuple::new(local, peer));
    request.deadline = u64::MAX;
    request.interface = NEAR.into();
    request
}

fn assert_still_serves() {
    let flow = Flow::plain();
    as_nobody(|| block_on(flow.park().set_repair(flow.socket(), Repair::Off))).unwrap();
    assert!(guardian::is_present());
}

#[test]
fn a_bad_hello_only_closes_its_channel() {
    guarded(|| {
        let longer = [HELLO, b"0"].concat();
        for hello in [&b"sockaccel guardian 0"[..], &longer, b"s", b""] {
            assert_eq!(Channel::offer(SocketType::SEQPACKET, hello).reply(), None);
        }
        assert_eq!(Channel::offer(SocketType::STREAM, HELLO).reply(), None);
        let (pipe, _) = std::io::pipe().unwrap();
        for count in 0..3 {
            knock(HELLO, &vec![pipe.as_fd(); count]);
        }
        assert_still_serves();
    });
}

#[test]
fn a_process_cannot_touch_anothers_guarded_socket() {
    guarded(|| {
        let (flow, other) = (Flow::plain(), Channel::open());
        let _guarded = flow.park();
        for order in [Order::RepairOff, Order::Rebind, Order::Release] {
            assert_eq!(other.ask(order, &flow, &[]), Err(Errno::PERM.into()));
        }
        let (inject, packet) = (request(Order::Inject, &flow), flow.packet([0, 0], b""));
        let injected = other.say([inject.as_bytes(), &packet], &[]);
        assert_eq!(injected, Err(Errno::PERM.into()));
        assert!(flow.is_in_repair());
    });
}

#[test]
fn an_enrolment_needs_the_one_socket_that_it_names() {
    guarded(|| {
        let (flow, another, channel) = (Flow::plain(), Flow::plain(), Channel::open());
        let (ours, listener) = (flow.ours.as_fd(), flow._listener.as_fd());
        for (attached, failure) in [
            (&[][..], Failure::from(Errno::BADF)),
            (&[ours, ours], Errno::PROTO.into()),
            (&[another.ours.as_fd()], REPAIR_REFUSED.into()),
            (&[channel.0.as_fd()], REPAIR_REFUSED.into()),
            (&[listener], Reason::NotConnected.into()),
        ] {
            assert_eq!(channel.ask(Order::Enrol, &flow, attached), Err(failure));
        }
        assert_eq!(channel.ask(Order::Enrol, &flow, &[ours]), Ok(()));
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
            (channel.ask(Order::Enrol, &flow, &[flow.ours.as_fd()])).unwrap();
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
        let mut random = fastrand::Rng::with_seed(4);
        let sound = request(Order::Release, &flow);
        for len in (1..size_of::<Request>()).chain([100_000]) {
            let bytes: Vec<_> = sound.as_bytes().iter().copied().cycle().take(len).collect();
            assert_eq!(channel.say([&bytes, &[]], &[]), Err(Errno::PROTO.into()));
        }
        for _ in 0..2000 {
            let mut bytes = vec![0; size_of::<Request>() + random.usize(..2) * random.usize(..99)];
            random.fill(&mut bytes);
            bytes[8..12].copy_from_slice(&random.u32(..16).to_ne_bytes());
            assert!(channel.say([&bytes, &[]], &[]).is_err());
        }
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
        let (socket, refused) = ([flow.ours.as_fd()], Err(Errno::PERM.into()));
        assert_eq!(owner.ask(Order::OpenRing, &flow, &socket), Ok(()));
        assert_eq!(other.ask(Order::Enrol, &flow, &socket), Ok(()));
        assert_eq!(owner.ask(Order::InstallRule, &flow, &[]), refused);
        for order in [
            Order::InstallRule,
            Order::RemoveRule,
            Order::TakeQueue,
            Order::CloseRing,
        ] {
            assert_eq!(other.ask(order, &flow, &[]), refused, "{order:?}");
        }
        assert_eq!(owner.ask(Order::TakeQueue, &flow, &[]), Ok(()));
        assert_eq!(owner.ask(Order::TakeQueue, &flow, &[]), refused);
        flow.assert_carries_bytes();
    });
}
