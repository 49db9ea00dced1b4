//! What peers and other holders see when a process dies with guarded sockets.

use std::io::ErrorKind::{ConnectionAborted, ConnectionReset};

use std::io::Read;

use sockaccel_core::guardian::message::Order;
use sockaccel_core::guardian::{GuardedSocket, block_on};
use sockaccel_core::sys::private_fd::PrivateFd;

use super::channel::Channel;
use super::flow::{Flow, empty_ledger, read};
use super::hosts::{as_nobody, eventually, guarded, in_doomed_child, on_peer, shell, ungranted};
use super::processes::{STEWARD, the};

/// Leaves the socket with numbers that have nothing to do with the peer's.
fn make_stale(flow: &Flow, guarded: GuardedSocket) -> GuardedSocket {
    let stale = flow.sequences().map(|next| next.wrapping_sub(1 << 28));
    flow.reconnect(&guarded, stale, guarded.connection.peer);
    guarded
}

fn park_stale(flow: &Flow) -> GuardedSocket {
    make_stale(flow, flow.park())
}

/// More than a ledger's smallest circle holds.
fn last_words() -> Vec<u8> {
    (0..5000u32).map(|index| (index % 251) as u8).collect()
}

fn park_with_bytes_unsent(flow: &Flow) -> GuardedSocket {
    let ledger = empty_ledger();
    let guarded = flow.park_with(&ledger);
    block_on(guarded.drop_input(flow.socket())).unwrap();
    flow.record(&ledger, &last_words());
    make_stale(flow, guarded)
}

fn assert_finished(flow: Flow) {
    let mut received = vec![0; last_words().len()];
    (&flow.theirs).read_exact(&mut received).unwrap();
    assert_eq!(received, last_words());
    flow.assert_carries_bytes();
    drop(flow.ours);
    assert_eq!(read(&flow.theirs), Ok(vec![]));
}

#[test]
fn a_stream_is_finished_from_its_ledger() {
    guarded(|| {
        let flows = Flow::of_every_kind();
        in_doomed_child(|| as_nobody(|| flows.each_ref().map(park_with_bytes_unsent)));
        flows.into_iter().for_each(assert_finished);
    });
}

#[test]
fn finishing_a_stream_takes_no_grant() {
    ungranted(|| {
        let flow = Flow::plain();
        in_doomed_child(|| park_with_bytes_unsent(&flow));
        assert_finished(flow);
    });
}

#[test]
fn a_damaged_ledger_gives_a_reset_and_never_a_clean_end() {
    enum Damage {
        CutTo(u64),
        Word(u64, u64),
        Noise(u64),
    }
    use Damage::*;
    let inflict = |damage: &Damage, ledger: &PrivateFd| {
        ledger.with(|fd| match *damage {
            CutTo(len) => rustix::fs::ftruncate(fd, len),
            Word(index, value) => rustix::io::pwrite(fd, &value.to_ne_bytes(), 8 * index).map(drop),
            // It spares the phase, which would give it away at once.
            Noise(seed) => {
                let mut noise = [0; 4096];
                fastrand::Rng::with_seed(seed).fill(&mut noise);
                rustix::io::pwrite(fd, &noise, 8).map(drop)
            }
        })
    };
    guarded(|| {
        // The outgoing bytes' circle starts at 16384. The words are the phase and the capacities.
        let cuts = [1, 8, 48, 64, 72, 16_384, 16_385].map(CutTo);
        let words = [
            Word(0, 3),
            Word(6, 0),
            Word(6, 1024),
            Word(6, 1 << 40),
            Word(8, 3),
        ];
        let steward = the(STEWARD);
        for damage in cuts.into_iter().chain(words).chain((0..8).map(Noise)) {
            let (flow, ledger, channel) = (Flow::plain(), empty_ledger(), Channel::open());
            channel.enrol_with(&flow, &ledger).unwrap();
            channel.ask(Order::RepairOn, &flow, &[]).unwrap();
            flow.record(&ledger, &last_words());
            inflict(&damage, &ledger).unwrap();
            drop((flow.ours, channel));
            assert_eq!(read(&flow.theirs), Err(ConnectionReset));
        }
        assert_eq!(the(STEWARD), steward);
    });
}

#[test]
fn a_socket_that_was_parked_before_its_ledger_was_written_goes_on() {
    guarded(|| {
        let flow = Flow::plain();
        in_doomed_child(|| {
            let guarded = flow.park_with(&empty_ledger());
            block_on(guarded.drop_input(flow.socket())).unwrap();
            guarded
        });
        eventually(|| !flow.is_in_repair());
        flow.assert_carries_bytes();
    });
}

#[test]
fn without_a_rebuild_idle_peers_are_reset_and_other_holders_get_an_error() {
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
        in_doomed_child(|| flow.enrol());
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
