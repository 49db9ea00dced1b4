//! What peers and other holders see when a process dies with guarded sockets.

use std::io::ErrorKind::{ConnectionAborted, ConnectionReset};

use sockaccel_core::guardian::{GuardedSocket, block_on};

use super::flow::{Flow, read};
use super::hosts::{as_nobody, guarded, in_doomed_child, on_peer, shell};

/// Leaves the socket with numbers that have nothing to do with the peer's.
fn park_stale(flow: &Flow) -> GuardedSocket {
    let (peer, guarded) = (flow.ours.peer_addr().unwrap(), flow.park());
    let stale = flow.sequences().map(|next| next.wrapping_sub(1 << 28));
    flow.reconnect(&guarded, stale, peer);
    guarded
}

#[test]
fn idle_peers_are_reset_and_other_holders_get_an_error() {
    guarded(|| {
        let flows = Flow::of_every_kind();
        in_doomed_child(|| as_nobody(|| flows.each_ref().map(park_stale)));
        for flow in &flows {
            assert_eq!(read(&flow.theirs), Err(ConnectionReset), "{:?}", flow.ours);
            assert_eq!(read(&flow.ours), Err(ConnectionAborted));
            assert!(!flow.is_in_repair());
        }
    });
}

#[test]
fn a_peer_is_reset_although_its_first_answer_is_lost() {
    guarded(|| {
        let flow = Flow::plain();
        flow.assert_carries_bytes();
        // Lets the last ACK go first.
        rustix::net::sockopt::set_tcp_quickack(&flow.theirs, true).unwrap();
        let lose_one = "nft 'table ip t { chain c { type filter hook output priority 0;
            meta l4proto tcp numgen inc mod 1000 0 counter drop; }; }'";
        on_peer(|| shell(lose_one));
        in_doomed_child(|| park_stale(&flow));
        assert_eq!(read(&flow.theirs), Err(ConnectionReset));
        assert!(on_peer(|| shell("nft list ruleset")).contains("packets 1 "));
    });
}

#[test]
fn a_guarded_socket_that_is_not_parked_ends_as_on_linux() {
    guarded(|| {
        let flow = Flow::plain();
        in_doomed_child(|| block_on(GuardedSocket::enrol(flow.socket())).unwrap());
        flow.assert_carries_bytes();
        drop(flow.ours);
        assert_eq!(read(&flow.theirs), Ok(vec![]));
    });
}

#[test]
fn a_childs_end_leaves_its_parents_guarded_sockets_alone() {
    guarded(|| {
        let (flow, childs) = (Flow::plain(), Flow::plain());
        let mut guarded = Some(flow.park());
        in_doomed_child(|| {
            drop(guarded.take());
            childs.park()
        });
        assert_eq!(read(&childs.theirs), Err(ConnectionReset));
        assert!(flow.is_in_repair());

        drop(guarded);
        assert_eq!(read(&flow.theirs), Err(ConnectionReset));
    });
}
