//! What a process can do with its guarded sockets, with privileges and without.

use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use sockaccel_core::guardian::message::Order;
use sockaccel_core::guardian::{self, REPAIR_REFUSED, Repair, block_on};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::Errno;

use super::channel::{Channel, request};
use super::flow::{Flow, empty_ledger, enrol, read};
use super::hosts::{
    as_nobody, eventually, guarded, in_doomed_child, on_peer, ungranted, unguarded,
};

fn refusal(socket: &impl AsRawFd) -> Reason {
    enrol(socket, &empty_ledger()).unwrap_err().reason
}

#[test]
fn nobody_borrows_and_gives_back_through_the_guardian() {
    guarded(|| {
        let flows = Flow::of_every_kind();
        as_nobody(|| flows.iter().for_each(Flow::borrow_and_give_back_twice));
    });
}

#[test]
fn without_a_grant_only_the_privileged_borrow() {
    ungranted(|| {
        for flow in Flow::of_every_kind() {
            assert_eq!(as_nobody(|| refusal(&flow.ours)), Reason::NoPrivilege);
            flow.borrow_and_give_back_twice();
        }
    });
}

#[test]
fn without_a_guardian_there_is_no_borrow() {
    unguarded(|| {
        let flow = Flow::plain();
        assert_eq!(as_nobody(|| refusal(&flow.ours)), Reason::NoPrivilege);
        assert_eq!(refusal(&flow.ours), Reason::NoGuardian);
    });
}

#[test]
fn the_close_after_a_guarded_socket_is_the_last() {
    guarded(|| {
        for _ in 0..100 {
            let flow = Flow::plain();
            let port = flow.ends()[0].port();
            rustix::net::sockopt::set_socket_linger(&flow.ours, Some(Default::default())).unwrap();
            block_on(flow.enrol().release());
            drop((flow.ours, flow._listener));
            // With no lingering, only an open socket could still hold the port.
            let fresh = rustix::net::socket(
                rustix::net::AddressFamily::INET,
                rustix::net::SocketType::STREAM,
                None,
            );
            let address = std::net::SocketAddr::from(([10, 0, 0, 1], port));
            assert_eq!(rustix::net::bind(fresh.unwrap(), &address), Ok(()));
        }
    });
}

#[test]
fn only_an_established_connection_becomes_a_guarded_socket() {
    guarded(|| {
        let datagrams = UdpSocket::bind("10.0.0.1:0").unwrap();
        datagrams.connect("10.0.0.2:9").unwrap();
        assert_eq!(refusal(&datagrams), Reason::RepairRefused);
        assert_eq!(refusal(&std::io::stdout()), Reason::RepairRefused);
        let flow = Flow::plain();
        assert_eq!(refusal(&flow._listener), Reason::NotConnected);

        let guarded = flow.enrol();
        assert_eq!(refusal(&flow.ours), Reason::RepairRefused);
        block_on(guarded.release());
        flow.ours.shutdown(Shutdown::Write).unwrap();
        assert_eq!(refusal(&flow.ours), Reason::Closing);
    });
}

#[test]
fn a_socket_of_another_namespace_is_refused() {
    guarded(|| {
        Flow::plain().enrol();
        on_peer(|| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            assert_eq!(as_nobody(|| refusal(&ours)), Reason::NoPrivilege);
            assert_eq!(refusal(&ours), Reason::NoPrivilege);
        });
    });
}

#[test]
fn a_guarded_socket_cannot_turn_into_another_connection() {
    guarded(|| {
        let flow = Flow::accepted("0.0.0.0:80", "10.0.0.1");
        as_nobody(|| {
            let guarded = flow.enrol();
            assert_eq!(block_on(guarded.rebind(flow.socket())), Err(Errno::PERM));
            block_on(guarded.set_repair(flow.socket(), Repair::On)).unwrap();
            flow.reconnect(&guarded, [1, 1], "10.0.0.2:9".parse().unwrap());
            assert_eq!(refusal(&flow.ours), Reason::RepairRefused);
            let switched = block_on(guarded.set_repair(flow.socket(), Repair::OffWithoutProbe));
            assert_eq!(switched, Err(Errno::PERM));
            assert_eq!(refusal(&flow.ours), Reason::NotConnected);
        });
    });
}

#[test]
fn segments_are_injected_only_for_guarded_sockets() {
    guarded(|| {
        for flow in Flow::of_every_kind() {
            as_nobody(|| {
                let early = flow.packet([0, 0], b"early");
                eventually(|| guardian::reach(false).is_ok());
                let tenure = guardian::present().unwrap().tenure;
                let outcome = block_on(tenure.ask(request(Order::Inject, &flow), &early, &[]));
                assert_eq!(outcome.err(), Some(Errno::PERM.into()));

                let guarded = flow.park();
                let [next, sent] = flow.sequences();
                (block_on(guarded.set_repair(flow.socket(), Repair::OffWithoutProbe))).unwrap();
                guardian::inject(&flow.packet([next, sent], b"one")).unwrap();
                assert_eq!(read(&flow.ours).unwrap(), b"one");

                block_on(guarded.release());
                let mut padded = flow.packet([next.wrapping_add(3), sent], b"two");
                padded.extend([0; 9]);
                guardian::inject(&padded).unwrap();
                assert_eq!(read(&flow.ours).unwrap(), b"two");
            });
        }
    });
}

#[test]
fn a_socket_is_the_guarded_socket_of_one_process_at_a_time() {
    guarded(|| {
        let flow = Flow::plain();
        let guarded = flow.enrol();
        let enrol = || enrol(&flow.ours, &empty_ledger());
        in_doomed_child(|| assert_eq!(enrol().err(), Some(REPAIR_REFUSED)));
        block_on(guarded.release());
        in_doomed_child(|| enrol().unwrap());
    });
}

#[test]
fn a_ledger_serves_one_socket_and_a_disconnected_socket_gets_no_rule() {
    guarded(|| {
        let (flows, ledger) = ([Flow::plain(), Flow::plain()], empty_ledger());
        let _first = enrol(&flows[0].ours, &ledger).unwrap();
        assert_eq!(enrol(&flows[1].ours, &ledger).err(), Some(REPAIR_REFUSED));

        let (flow, channel) = (&flows[1], Channel::open());
        channel.enrol(flow).unwrap();
        channel.ask(Order::OpenRing, flow, &[]).unwrap();
        let anchored = channel.ask(Order::Anchor, flow, &[flow.ours.as_fd()]);
        assert_eq!(anchored, Err(Errno::PROTO.into()));
        Repair::On.apply(flow.socket()).unwrap();
        flow.socket().disconnect().unwrap();
        let installed = channel.ask(Order::InstallRule, flow, &[]);
        assert_eq!(installed, Err(Errno::PERM.into()));
    });
}
