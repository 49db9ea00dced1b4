//! The order of the rings, and the back-off between attempts.

use super::table::at;
use crate::handover::{Refusal, Retry, RingKind, RingKind::*, Selector};
use crate::stats::Reason;

/// How many calls pass before the next attempt, and its ring.
fn next_turn(selector: &mut Selector, time: u64) -> Option<(u32, RingKind)> {
    (0..100_000).find_map(|calls| Some((calls, selector.take_turn(at(time))?)))
}

fn refuse(selector: &mut Selector, retry: Retry) -> Refusal {
    selector.on_refused(Refusal::new(Reason::Closing, retry), at(0))
}

#[test]
fn the_local_ring_comes_first_and_the_others_take_turns() {
    let mut selector = Selector::new(4, true, true);
    assert_eq!(next_turn(&mut selector, 0), Some((4, Local)));
    for (retry, ring) in [
        (Retry::MuchLater, Local),
        (Retry::NextRing, Rdma),
        (Retry::Soon, Rdma),
        (Retry::Later, Nic),
        (Retry::Later, Rdma),
        (Retry::NextRing, Nic),
        (Retry::Later, Nic),
    ] {
        assert_ne!(refuse(&mut selector, retry).retry, Retry::Never);
        assert_eq!(
            next_turn(&mut selector, 0).unwrap().1,
            ring,
            "after {retry:?}"
        );
    }
    assert_eq!(refuse(&mut selector, Retry::NextRing).retry, Retry::Never);
}

#[test]
fn the_pause_doubles_up_to_a_limit() {
    let mut selector = Selector::new(0, false, false);
    for calls in [8, 16, 32, 64, 128, 256, 512, 1024, 1024] {
        refuse(&mut selector, Retry::Later);
        assert_eq!(next_turn(&mut selector, 0), Some((calls, Local)));
    }
    refuse(&mut selector, Retry::Soon);
    assert_eq!(next_turn(&mut selector, 0), Some((32, Local)));
}

#[test]
fn a_nic_ring_waits_for_more_calls_and_longer_after_each_give_back() {
    let mut selector = Selector::new(16, false, true);
    refuse(&mut selector, Retry::NextRing);
    for calls in [128, 128, 256, 512] {
        assert_eq!(next_turn(&mut selector, 0), Some((calls, Nic)));
        selector.on_given_back(Reason::Closing.into(), at(0));
    }
}

#[test]
fn a_costly_rdma_failure_is_also_put_off_by_time() {
    let mut selector = Selector::new(0, true, false);
    refuse(&mut selector, Retry::NextRing);
    for delay in [250, 500, 1000] {
        refuse(&mut selector, Retry::MuchLater);
        assert_eq!(next_turn(&mut selector, delay - 1), None);
        assert_eq!(next_turn(&mut selector, delay).unwrap().1, Rdma);
    }
}
