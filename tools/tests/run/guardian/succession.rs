//! What happens when one of the guardian's processes is killed, stopped or told to end.

use std::io::ErrorKind::ConnectionReset;
use std::os::fd::AsFd;

use rustix::process::{Signal, kill_process};
use sockaccel_core::guardian::message::{Notice, Order, Request};
use sockaccel_core::guardian::{self, NO_GUARDIAN, REPAIR_REFUSED, Repair, Tuple, block_on};
use sockaccel_core::proto::Protocol;
use sockaccel_core::sys::Errno;
use zerocopy::IntoBytes;

use super::channel::{Channel, request};
use super::flow::{Flow, read};
use super::hosts::{as_nobody, eventually, guarded};
use super::processes::{FRONT, STEWARD, kill, state_of, stop, the};

#[test]
fn a_killed_steward_is_replaced_and_parked_sockets_are_given_back() {
    guarded(|| {
        let flows = Flow::of_every_kind();
        let parked = as_nobody(|| flows.each_ref().map(Flow::park));
        let [front, steward] = [FRONT, STEWARD].map(the);
        kill(steward);
        for (flow, guarded) in flows.iter().zip(&parked) {
            as_nobody(|| flow.give_back(guarded, Repair::Off));
        }
        assert_eq!(the(FRONT), front);
        assert_ne!(the(STEWARD), steward);
        as_nobody(|| flows[0].borrow_and_give_back_twice());
    });
}

#[test]
fn a_resumed_socket_can_only_be_given_back_or_reset() {
    guarded(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        let resume = || channel.ask(Order::Resume, &flow, &[flow.ours.as_fd()]);
        assert_eq!(resume(), Err(REPAIR_REFUSED.into()));
        Repair::On.apply(flow.socket()).unwrap();
        assert_eq!(resume(), Ok(()));
        channel.ask(Order::OpenRing, &flow, &[]).unwrap();
        for order in [Order::RepairOn, Order::InstallRule] {
            assert_eq!(channel.ask(order, &flow, &[]), Err(Errno::PERM.into()));
        }
        drop(channel);
        assert_eq!(read(&flow.theirs), Err(ConnectionReset));
    });
}

#[test]
fn a_stopped_guardian_is_not_relied_on_for_news() {
    guarded(|| {
        let _guarded = Flow::plain().enrol();
        eventually(|| guardian::responsive().is_some());
        let stopped = [FRONT, STEWARD].map(the).map(stop);
        eventually(|| guardian::responsive().is_none());
        drop(stopped);
        eventually(|| guardian::responsive().is_some());
    });
}

#[test]
fn a_socket_is_not_resumed_under_ends_that_cannot_be_its_own() {
    guarded(|| {
        let channel = Channel::open();
        let resume = |flow: &Flow, local: &str, peer: &str| {
            let [ours, theirs] = flow.ends().map(|end| end.port());
            let end = |ip: &str, port| std::net::SocketAddr::new(ip.parse().unwrap(), port);
            let tuple = Tuple::new(Protocol::Tcp, end(local, ours), end(peer, theirs));
            let request = Request {
                tuple,
                ..request(Order::Resume, flow)
            };
            channel.say([request.as_bytes(), &[]], &[flow.ours.as_fd()])
        };
        let (flow, refused) = (Flow::plain(), Err(REPAIR_REFUSED.into()));
        Repair::On.apply(flow.socket()).unwrap();
        assert_eq!(resume(&flow, "10.0.0.1", "10.0.0.3"), refused);
        flow.socket().disconnect().unwrap();
        assert_eq!(resume(&flow, "10.0.0.1", "fd00::2"), refused);
        assert_eq!(resume(&flow, "fd00::1", "fd00::2"), refused);
        assert_eq!(resume(&flow, "10.0.0.1", "10.0.0.2"), Ok(()));
    });
}

#[test]
fn with_both_killed_a_privileged_process_gives_back_by_itself() {
    guarded(|| {
        let flow = Flow::plain();
        let guarded = flow.park();
        let [front, steward] = [FRONT, STEWARD].map(the);
        kill(front);
        kill(steward);
        assert_eq!(guardian::present(), Err(NO_GUARDIAN));
        flow.give_back(&guarded, Repair::Off);
    });
}

#[test]
fn a_stopped_steward_is_continued() {
    guarded(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        // Otherwise the stop would be too short to see.
        let front = stop(the(FRONT));
        let _steward = stop(the(STEWARD));
        drop(front);
        assert_eq!(channel.enrol(&flow), Ok(()));
    });
}

#[test]
fn a_guardian_that_stays_stopped_is_waited_for_once_and_then_catches_up() {
    guarded(|| {
        // More releases than the channel has room for.
        let flows: Vec<_> = (0..300).map(|_| Flow::plain()).collect();
        let sockets: Vec<_> = flows.iter().map(Flow::enrol).collect();
        let kept = Flow::plain();
        let guarded = kept.enrol();

        let stopped = [FRONT, STEWARD].map(the).map(stop);
        for error in [Errno::TIMEDOUT, Errno::AGAIN] {
            let switched = as_nobody(|| block_on(guarded.set_repair(kept.socket(), Repair::On)));
            assert_eq!(switched, Err(error));
        }
        drop(sockets);
        let peers: Vec<_> = flows.into_iter().map(|flow| flow.theirs).collect();

        drop(stopped);
        // In the library, the service thread sends what has had to wait.
        let tenure = guarded.keeper().unwrap();
        eventually(|| block_on(tenure.ask(request(Order::Watch, &kept), &[], &[])).is_ok());
        for peer in &peers {
            assert_eq!(read(peer), Ok(vec![]));
        }
        assert!(!kept.is_in_repair());
        block_on(guarded.release());
        as_nobody(|| kept.borrow_and_give_back_twice());
    });
}

fn check_departure(signal: Signal) {
    let (flow, busy, idle) = (Flow::plain(), Channel::open(), Channel::open());
    busy.enrol(&flow).unwrap();
    busy.ask(Order::RepairOn, &flow, &[]).unwrap();
    let guardian = [FRONT, STEWARD].map(the);
    kill_process(guardian[0], signal).unwrap();
    assert_eq!(
        [idle.notice(), idle.notice()],
        [Some(Notice::Leaving), None]
    );

    assert_eq!(busy.notice(), Some(Notice::Leaving));
    assert_eq!(busy.enrol(&Flow::plain()), Err(NO_GUARDIAN.into()));
    for order in [Order::RepairOff, Order::Release] {
        assert_eq!(busy.ask(order, &flow, &[]), Ok(()));
    }
    assert_eq!(busy.notice(), None);
    eventually(|| guardian.map(state_of) == [None; 2]);
    flow.assert_carries_bytes();
}

#[test]
fn after_sigterm_the_steward_stays_until_its_sockets_are_released() {
    guarded(|| check_departure(Signal::TERM));
}

#[test]
fn after_the_fronts_death_the_steward_stays_until_its_sockets_are_released() {
    guarded(|| check_departure(Signal::KILL));
}
