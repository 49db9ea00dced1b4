//! A guardian's last words give the survivor every byte, or else it gets a reset.

use std::collections::VecDeque;

use super::pair::{CAPACITY, End, TAG, open_pair, settle};
use super::streams::{at_every_step, step};
use crate::ring::rdma::last_words::write_last_words;
use crate::shm::queues::Queues;
use crate::stats::RingCounter;

#[test]
fn a_death_at_any_step_loses_no_byte() {
    let (mut cases, mut whole, mut rescues) = (0, 0, 0);
    at_every_step(|ends, random, case| {
        // Also at any step of a give-back by either end, and with the queue pair silent.
        if random.bool() {
            ends[random.usize(0..2)].give_back(random.bool());
            let has_queue_pair = random.bool();
            (0..random.u32(0..120)).for_each(|_| step(ends, random, has_queue_pair));
        }
        let [survivor, dead] = ends;
        let was_heard = survivor.has_heard(dead);
        let has_left_unread = survivor.queues.cursors(0).head() > dead.consumed();
        let was_settled = survivor.session.flow(TAG).unwrap().is_settled();
        let has_last_words = survivor.outlive(dead);
        assert!(survivor.is_released, "{case}");
        if was_heard || !survivor.has_reset {
            // A flow that has never sent closes unaided. A send that races with that takes its
            // bytes back before it returns, so these were never accepted.
            let accepted = if was_settled { 0 } else { dead.written() };
            let end = dead.resent_from.unwrap_or(accepted);
            assert_eq!(survivor.consumed(), end, "{case}");
        }
        if was_heard {
            assert_eq!(
                survivor.has_reset,
                has_left_unread && !was_settled,
                "{case}"
            );
            assert_eq!(
                survivor.stats.get(RingCounter::DroppedWrongState),
                0,
                "{case}"
            );
        }
        // Written to the kernel socket, what died unread draws the reset that Linux gives.
        if has_last_words && !has_left_unread {
            assert_eq!(survivor.resent_from, Some(dead.consumed()), "{case}");
        }
        cases += 1;
        whole += usize::from(!survivor.has_reset);
        rescues += survivor.stats.get(RingCounter::OpRescue);
    });
    assert!(whole > cases * 3 / 4, "only {whole} of {cases} ended whole");
    assert!(rescues > 500, "only {rescues} rescues were tried");
}

#[test]
fn bytes_that_never_left_arrive_though_the_queue_was_not_known_to_be_open() {
    let mut ends = End::pair();
    ends[0].invite();
    settle(&mut ends);
    let [survivor, dead] = &mut ends;
    dead.write(3000);
    survivor.outlive(dead);
    assert_eq!((survivor.consumed(), survivor.has_reset), (3000, false));
    assert_eq!(survivor.queues.cursors(1).kernel_bytes(), Some(7));
}

#[test]
fn only_a_count_that_agrees_vouches_for_the_kernels_bytes() {
    for (syn, total, is_uncounted, has_unseen_bytes) in [
        (false, Some(7), false, false),
        (true, Some(8), false, false),
        (false, Some(8), true, true),
        (false, None, true, false),
    ] {
        let [mut survivor, mut dead] = open_pair();
        dead.queues.cursors(0).note_syn(syn);
        dead.write(100);
        write_last_words(&dead.queues, TAG, total, &mut dead.session.outbox);
        survivor.hear(&mut dead, usize::MAX);
        let incoming = survivor.queues.cursors(1);
        assert_eq!(incoming.tail(), 0, "shown before the verdict");
        survivor.session.on_peer_death();
        assert_eq!(incoming.tail(), 100);
        assert_eq!(incoming.has_unseen_bytes(), has_unseen_bytes);
        assert_eq!(
            survivor.session.flow(TAG).unwrap().is_uncounted,
            is_uncounted
        );
    }
}

#[test]
fn a_death_during_a_take_back_is_a_reset() {
    let [mut survivor, mut dead] = open_pair();
    dead.write(100);
    dead.begin_take_back();
    assert!(survivor.outlive(&mut dead) && survivor.has_reset);
}

#[test]
fn input_that_was_kept_unread_is_a_reset_after_every_byte() {
    let [mut survivor, mut dead] = open_pair();
    dead.write(100);
    dead.queues.cursors(1).set_kept(true);
    survivor.outlive(&mut dead);
    assert_eq!((survivor.consumed(), survivor.has_reset), (100, true));
}

#[test]
fn no_cursors_make_the_guardian_panic_or_send_more_than_a_queue() {
    let mut random = fastrand::Rng::with_seed(1);
    let queues = Queues::private(CAPACITY).unwrap();
    let cursors = std::ptr::from_ref(queues.cursors(0))
        .cast::<u64>()
        .cast_mut();
    let words = 2 * size_of_val(queues.cursors(0)) / size_of::<u64>();
    for _ in 0..20_000 {
        let base = [0, (1 << 63) - 5000, 1 << 63, u64::MAX - 9000][random.usize(0..4)];
        for index in 0..words {
            let word = [0, base + random.u64(0..=9000), random.u64(..)][random.usize(0..3)];
            // SAFETY: both directions' cursors lie there, and are all atomics.
            unsafe { cursors.add(index).write(word) };
        }
        let mut outbox = VecDeque::new();
        write_last_words(&queues, TAG, Some(base), &mut outbox);
        assert!(outbox.len() < CAPACITY + 128);
    }
}
