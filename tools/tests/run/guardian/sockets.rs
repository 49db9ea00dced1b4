//! What a process can do with its guarded sockets, with privileges and without.

use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;

use rustix::process::Signal;
use sockaccel_core::guardian::message::{Order, Request};
use sockaccel_core::guardian::{self, GuardedSocket, REPAIR_REFUSED, Repair, Tuple, block_on};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::Errno;
use sockaccel_core::sys::kernel_socket::KernelSocket;

use super::flow::{Flow, read};
use super::hosts::{
    as_nobody, eventually, guarded, in_doomed_child, on_peer, signal_guardian, unguarded,
};

/// The second time, the socket is bound already.
fn borrow_and_give_back_twice(flow: &Flow) {
    for off in [Repair::Off, Repair::OffWithoutProbe] {
        let peer = flow.ours.peer_addr().unwrap();
        let guarded = flow.park();
        assert!(flow.is_in_repair());
        flow.reconnect(&guarded, flow.sequences(), peer);
        block_on(guarded.set_repair(flow.socket(), off)).unwrap();
        block_on(guarded.release());
        flow.assert_carries_bytes();
    }
}

fn refusal(socket: &impl AsRawFd) -> Reason {
    block_on(GuardedSocket::enrol(KernelSocket(socket.as_raw_fd())))
        .unwrap_err()
        .reason
}

#[test]
fn nobody_borrows_and_gives_back_through_the_guardian() {
    guarded(|| {
        let flows = Flow::of_every_kind();
        as_nobody(|| flows.iter().for_each(borrow_and_give_back_twice));
        assert!(guardian::is_present());
    });
}

#[test]
fn without_a_guardian_only_the_privileged_borrow() {
    unguarded(|| {
        assert!(!guardian::is_present());
        for flow in Flow::of_every_kind() {
            assert_eq!(as_nobody(|| refusal(&flow.ours)), Reason::NoPrivilege);
            borrow_and_give_back_twice(&flow);
        }
    });
}

#[test]
fn the_close_after_a_guarded_socket_is_the_last() {
    guarded(|| {
        for _ in 0..100 {
            let flow = Flow::plain();
            let (socket, port) = (flow.socket(), flow.ends()[0].port());
            rustix::net::sockopt::set_socket_linger(&flow.ours, Some(Default::default())).unwrap();
            block_on(block_on(GuardedSocket::enrol(socket)).unwrap().release());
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

        let guarded = block_on(GuardedSocket::enrol(flow.socket())).unwrap();
        assert_eq!(refusal(&flow.ours), Reason::RepairRefused);
        block_on(guarded.release());
        flow.ours.shutdown(Shutdown::Write).unwrap();
        assert_eq!(refusal(&flow.ours), Reason::Closing);
    });
}

#[test]
fn another_namespace_is_left_to_the_process() {
    guarded(|| {
        on_peer(|| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let flow = Flow::new(ours, listener.accept().unwrap().0, listener);
            assert_eq!(as_nobody(|| refusal(&flow.ours)), Reason::NoPrivilege);

            let guarded = block_on(GuardedSocket::enrol(flow.socket())).unwrap();
            assert!(!guardian::is_present());
            let switched = as_nobody(|| block_on(guarded.set_repair(flow.socket(), Repair::On)));
            assert_eq!(switched, Err(Errno::PERM));
        });
        assert!(guardian::is_present());
    });
}

#[test]
fn a_guarded_socket_cannot_turn_into_another_connection() {
    guarded(|| {
        let flow = Flow::accepted("0.0.0.0:80", "10.0.0.1");
        as_nobody(|| {
            let guarded = block_on(GuardedSocket::enrol(flow.socket())).unwrap();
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
                let request = Request::new(Order::Inject, Tuple::default());
                let outcome = block_on(guardian::ask(request, &early, None));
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
fn a_killed_guardian_leaves_the_process_its_own_privileges() {
    guarded(|| {
        let (flow, later) = (Flow::plain(), Flow::plain());
        let guarded = flow.park();
        signal_guardian(Signal::KILL, None);
        assert!(!guardian::is_present());
        let switched = as_nobody(|| block_on(guarded.set_repair(flow.socket(), Repair::Off)));
        assert_eq!(switched, Err(Errno::PIPE));
        block_on(guarded.set_repair(flow.socket(), Repair::Off)).unwrap();
        block_on(guarded.release());
        flow.assert_carries_bytes();

        assert_eq!(as_nobody(|| refusal(&later.ours)), Reason::NoPrivilege);
        borrow_and_give_back_twice(&later);
    });
}

#[test]
fn a_stopped_guardian_is_waited_for_once_and_then_catches_up() {
    guarded(|| {
        // More releases than the channel has room for.
        let flows: Vec<_> = (0..300).map(|_| Flow::plain()).collect();
        let enrol = |flow: &Flow| block_on(GuardedSocket::enrol(flow.socket())).unwrap();
        let sockets: Vec<_> = flows.iter().map(enrol).collect();
        let kept = Flow::plain();
        let guarded = enrol(&kept);

        signal_guardian(Signal::STOP, Some('T'));
        for error in [Errno::TIMEDOUT, Errno::AGAIN] {
            let switched = as_nobody(|| block_on(guarded.set_repair(kept.socket(), Repair::On)));
            assert_eq!(switched, Err(error));
        }
        assert!(!guardian::is_present());
        drop(sockets);
        let peers: Vec<_> = flows.into_iter().map(|flow| flow.theirs).collect();

        signal_guardian(Signal::CONT, Some('S'));
        eventually(guardian::is_present);
        for peer in &peers {
            assert_eq!(read(peer), Ok(vec![]));
        }
        assert!(!kept.is_in_repair());
        block_on(guarded.release());
        as_nobody(|| borrow_and_give_back_twice(&kept));
    });
}

#[test]
fn a_socket_is_the_guarded_socket_of_one_process_at_a_time() {
    guarded(|| {
        let flow = Flow::plain();
        let guarded = block_on(GuardedSocket::enrol(flow.socket())).unwrap();
        let enrol = || block_on(GuardedSocket::enrol(flow.socket()));
        in_doomed_child(|| assert_eq!(enrol().err(), Some(REPAIR_REFUSED)));
        block_on(guarded.release());
        in_doomed_child(|| enrol().unwrap());
    });
}
