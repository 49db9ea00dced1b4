//! A message that is short, unknown or wrong for the state is dropped and counted.

use super::pair::{CAPACITY, End, TAG, open_pair, settle};
use crate::ring::rdma::control::split_messages;
use crate::ring::rdma::message::Carrier::{Control, QueuePair};
use crate::ring::rdma::message::Opcode::{self, *};
use crate::stats::RingCounter::{
    DroppedMalformed, DroppedStaleTag, DroppedUnknownOpcode, DroppedWrongState,
};
use crate::sys::Errno;

fn message(opcode: Opcode, words: &[u64], payload: &[u8]) -> Vec<u8> {
    [&opcode.header(0, TAG, words), payload].concat()
}

#[test]
fn each_fault_is_counted_and_leaves_the_stream_alone() {
    let beyond = CAPACITY as u64 + 1;
    let cases = [
        (QueuePair, vec![], DroppedMalformed),
        (
            QueuePair,
            message(Placed, &[0, 0, 1], &[])[..31].to_vec(),
            DroppedMalformed,
        ),
        (QueuePair, message(Eager, &[0, 0], &[]), DroppedMalformed),
        (QueuePair, message(Invite, &[], b"x"), DroppedMalformed),
        (QueuePair, vec![200; 64], DroppedUnknownOpcode),
        (
            QueuePair,
            message(Close, &[0, 0, 0], &[]),
            DroppedUnknownOpcode,
        ),
        (
            QueuePair,
            Invite.header(0, TAG + 2, &[]).to_vec(),
            DroppedStaleTag,
        ),
        (
            QueuePair,
            Credit.header(1000, 0, &[]).to_vec(),
            DroppedWrongState,
        ),
        (QueuePair, message(Invite, &[], &[]), DroppedWrongState),
        (QueuePair, message(Open, &[0], &[]), DroppedWrongState),
        (QueuePair, message(Opened, &[], &[]), DroppedWrongState),
        (
            QueuePair,
            message(Eager, &[1, 0], b"gap"),
            DroppedWrongState,
        ),
        (
            QueuePair,
            message(Eager, &[u64::MAX, 0], b"x"),
            DroppedWrongState,
        ),
        (
            QueuePair,
            message(Placed, &[0, 0, beyond], &[]),
            DroppedWrongState,
        ),
        (
            QueuePair,
            message(Placed, &[1, 0, 500], &[]),
            DroppedWrongState,
        ),
        (QueuePair, message(Consumed, &[1], &[]), DroppedWrongState),
        (Control, message(Frozen, &[1], &[]), DroppedWrongState),
        (Control, message(Reopen, &[8], &[]), DroppedWrongState),
        (Control, message(Died, &[0, 1, 0], &[]), DroppedWrongState),
        (Control, message(Rescue, &[beyond], b"x"), DroppedWrongState),
    ];
    for (carrier, bytes, counter) in cases {
        let mut ends = open_pair();
        ends[0].session.receive(carrier, &bytes);
        assert_eq!(ends[0].stats.get(counter), 1, "{bytes:?}");
        ends[1].write(1000);
        settle(&mut ends);
        ends[0].read(CAPACITY);
        assert_eq!(ends[0].consumed(), 1000, "{bytes:?}");
    }
}

#[test]
fn bytes_before_the_queue_is_open_are_refused() {
    let [mut end, _] = End::pair();
    end.session.receive(QueuePair, &message(Open, &[0], &[]));
    end.session
        .receive(QueuePair, &message(Eager, &[0, 0], b"x"));
    assert_eq!(end.stats.get(DroppedWrongState), 2);
}

#[test]
fn a_close_at_a_byte_that_never_came_is_a_loss() {
    let [mut end, _] = open_pair();
    end.session
        .receive(Control, &message(Close, &[5, 0, 0], &[]));
    assert!(end.session.flow(TAG).unwrap().has_loss);
}

#[test]
fn an_overlong_message_ends_the_control_connection() {
    assert_eq!(split_messages(&[0xff; 8], |_| panic!()), Err(Errno::PROTO));
}

#[test]
fn random_messages_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let [mut end, _] = open_pair();
        end.write(100);
        for _ in 0..50 {
            let mut bytes = Invite.header(random.u16(0..2), TAG, &[]).to_vec();
            bytes[0] = random.u8(0..18);
            for _ in 0..random.u32(0..5) {
                let word =
                    [0, random.u64(0..200), random.u64(0..9000), u64::MAX][random.usize(0..4)];
                bytes.extend(word.to_le_bytes());
            }
            end.session
                .receive([QueuePair, Control][random.usize(0..2)], &bytes);
            end.post();
        }
        if random.bool() {
            end.session.on_peer_death();
        }
        end.give_back(false);
        end.give_back(false);
        assert!(end.resent_from <= Some(100));
    }
}
