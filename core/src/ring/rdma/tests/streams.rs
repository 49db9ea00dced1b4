//! Whatever the order of events, the reader leaves the ring at the byte where the writer's kernel
//! socket takes over.

use fastrand::Rng;

use super::pair::{CAPACITY, End, Sending, TAG, open_pair, settle};
use crate::ring::rdma::session::RECEIVE_BUFFERS;
use crate::stats::RingCounter;

const STEPS: usize = 240;

fn size(random: &mut Rng) -> usize {
    let bits = random.u32(0..13);
    random.usize(1..=1 << bits)
}

/// One of the things that an end, its device or its network can do next.
pub fn step([a, b]: &mut [End; 2], random: &mut Rng, has_queue_pair: bool) {
    let (end, other) = if random.bool() { (a, b) } else { (b, a) };
    match random.u32(0..24) {
        0..2 => end.invite(),
        2..6 => end.write(size(random)),
        6..9 => end.read(size(random)),
        9..16 if has_queue_pair => end.deliver_to(other),
        16..20 => end.poll(random.usize(1..4)),
        20 if has_queue_pair => end.confirm(),
        21 => end.hear(other, size(random)),
        22 if end.is_asked_to_stop() || end.sending == Sending::Freezing => {
            end.give_back(random.u32(0..4) > 0)
        }
        23 => end.finish(),
        _ => {}
    }
    end.post();
}

fn run_to_the_end(ends: &mut [End; 2], random: &mut Rng, has_queue_pair: bool) {
    for _ in 0..100_000 {
        if ends.iter().all(|end| end.is_released) {
            return;
        }
        step(ends, random, has_queue_pair);
    }
    panic!("the give-back never ends");
}

fn assert_no_byte_lost_or_doubled([a, b]: &[End; 2], case: &str) {
    for (writer, reader) in [(a, b), (b, a)] {
        assert_eq!(writer.resent_from, Some(reader.consumed()), "{case}");
        assert!(!writer.has_reset, "{case}");
        assert_eq!(
            writer.stats.get(RingCounter::DroppedWrongState),
            0,
            "{case}"
        );
    }
}

/// Runs each of a few histories up to each of its steps, and then `upset`.
pub fn at_every_step(mut upset: impl FnMut(&mut [End; 2], &mut Rng, &str)) {
    for (seed, steps) in (0..6).flat_map(|seed| (0..STEPS).map(move |steps| (seed, steps))) {
        let mut ends = if seed % 2 == 0 {
            End::pair()
        } else {
            open_pair()
        };
        let mut random = Rng::with_seed(seed);
        (0..steps).for_each(|_| step(&mut ends, &mut random, true));
        upset(
            &mut ends,
            &mut random,
            &format!("seed {seed}, step {steps}"),
        );
    }
}

#[test]
fn a_give_back_at_every_step() {
    at_every_step(|ends, random, case| {
        ends[random.usize(0..2)].give_back(true);
        run_to_the_end(ends, random, true);
        assert_no_byte_lost_or_doubled(ends, case);
        settle(ends);
        for end in ends {
            assert_eq!(end.session.reap(), [TAG], "{case}");
        }
    });
}

#[test]
fn a_socket_that_is_lost_at_any_step_leaves_every_byte_or_a_reset() {
    let mut whole = 0;
    at_every_step(|ends, random, case| {
        ends[0].lose_socket();
        run_to_the_end(ends, random, true);
        let [writer, reader] = ends;
        assert!(
            reader.has_reset || reader.consumed() == writer.written(),
            "{case}"
        );
        whole += usize::from(!reader.has_reset);
    });
    assert!(whole > 5 * STEPS, "only {whole} streams ended whole");
}

#[test]
fn the_queue_pair_is_lost_at_every_step() {
    let mut rescues = 0;
    at_every_step(|ends, random, case| {
        // Sometimes in the middle of a give-back, and always some time before anyone knows.
        if random.bool() {
            ends[0].give_back(true);
            (0..random.u32(0..40)).for_each(|_| step(ends, random, true));
        }
        (0..random.u32(0..40)).for_each(|_| step(ends, random, false));
        ends[random.usize(0..2)].session.fail();
        run_to_the_end(ends, random, false);
        assert_no_byte_lost_or_doubled(ends, case);
        rescues += ends[0].stats.get(RingCounter::OpRescue);
    });
    assert!(rescues > 50, "only {rescues} rescues were tried");
}

#[test]
fn a_partner_that_dies_at_any_step_never_leaves_a_clean_end_with_bytes_missing() {
    at_every_step(|ends, random, case| {
        if random.bool() {
            ends[1].give_back(false);
            (0..random.u32(0..80)).for_each(|_| step(ends, random, true));
        }
        let [survivor, dead] = ends;
        survivor.poll(usize::MAX);
        survivor.session.on_peer_death();
        for _ in 0..3 {
            survivor.give_back(true);
            survivor.read(CAPACITY);
        }
        survivor.finish();
        assert!(survivor.is_released, "{case}");
        if !survivor.has_reset {
            assert_eq!(
                survivor.consumed(),
                dead.resent_from.unwrap_or(dead.written()),
                "{case}"
            );
            // Another process may hold the dead one's socket, and read on.
            assert_eq!(survivor.resent_from, Some(dead.consumed()), "{case}");
        }
    });
}

#[test]
fn long_streams_never_run_out_of_credits_or_room() {
    let (mut ends, mut random) = (open_pair(), Rng::with_seed(1));
    (0..100_000).for_each(|_| step(&mut ends, &mut random, true));
    for end in &ends {
        assert!(end.consumed() > 100 * CAPACITY as u64);
        assert!(
            end.stats.get(RingCounter::OpEager) > 0 && end.stats.get(RingCounter::OpPlaced) > 0
        );
    }
}

#[test]
fn a_small_write_is_one_message_until_the_credits_run_out() {
    let mut ends = open_pair();
    let mut counts = (1..2 * RECEIVE_BUFFERS).map(|_| {
        ends[0].write(8);
        ends[0].post();
        ends[0].in_flight.len()
    });
    assert!(counts.by_ref().take(100).eq(1..=100));
    assert!(counts.last() < Some(RECEIVE_BUFFERS));
    settle(&mut ends);
    ends[1].read(CAPACITY);
    assert_eq!(ends[1].consumed(), ends[0].written());
}
