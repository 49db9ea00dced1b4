//! Every short history of two ends, and random long ones, keep the rules of the model's ledger.

use super::model::{Coverage, History, Move, Step, Step::*};
use crate::handover::{Action, Ending, Inflow, Outflow, RefillEnd, RingKind, Unread};
use crate::shm::ReaderPhase;

/// A writes and B reads, unless both do both.
const A: usize = 0;
const B: usize = 1;

const KEEP: Step = GiveBack(Unread::Keep);
const FLUSH: Step = GiveBack(Unread::Flush);
const HAND_OVER: Step = GiveBack(Unread::HandOver);
const ENDINGS: [Step; 10] = [
    KEEP,
    FLUSH,
    GiveBack(Unread::Claim),
    HAND_OVER,
    GiveBack(Unread::Discard),
    GiveBack(Unread::Reset),
    ShutDown,
    Close,
    CloseUnseen,
    Exit,
];
const MISHAPS: [Step; 5] = [Stop, Kill, Lag, RunShort, Overdraw];

fn by(of_a: &[Step], of_b: &[Step]) -> Vec<Move> {
    let of_a = of_a.iter().map(|&step| (A, step));
    of_a.chain(of_b.iter().map(|&step| (B, step))).collect()
}

/// Each search starts with a byte on the ring, or one in the kernel before the borrow.
fn explore_one_way(ring: RingKind, [of_a, of_b]: [&[Step]; 2], mishaps: &[Step]) -> Coverage {
    let mut coverage = Coverage::default();
    let (endings, mishaps) = (by(of_a, of_b), by(mishaps, mishaps));
    let unread = History::new(ring).then(&[(A, Borrow), (A, Send)]);
    unread.explore(&[&by(&ENDINGS, &ENDINGS)], &mut coverage);
    unread.explore(&[&by(of_a, &[]), &by(&[], of_b)], &mut coverage);
    unread.explore(&[&endings, &mishaps], &mut coverage);
    unread.explore(&[&endings, &by(&[Send], &[Read])], &mut coverage);

    let forked = unread.then(&[(B, Fork)]);
    forked.explore(&[&by(&[], &[Join, Close]), &mishaps], &mut coverage);

    if ring == RingKind::Local {
        let loaded = forked.clone().then(&[(B, Send)]);
        let (of_a, of_b) = (by(&[Stop, Kill], &[]), by(&[], &[Stop, Kill, Close, Send]));
        loaded.explore(&[&[(B, Join)], &of_a, &of_b], &mut coverage);
    }

    let delayed = History::new(ring).then_undelivered(&[(A, Send)]);
    delayed.explore(&[&[(A, Borrow)], &[(A, Send)], &endings], &mut coverage);
    if ring == RingKind::Local {
        let (start, send) = (
            delayed.then_undelivered(&[(B, Fork), (A, Send)]),
            [(A, Send)],
        );
        start.explore(
            &[&[(A, Borrow)], &send, &[(A, Kill)], &[(B, HAND_OVER)]],
            &mut coverage,
        );
    }
    println!("{} states", coverage.states);
    coverage
}

fn assert_reaches(coverage: &Coverage, ring: RingKind, also: &[Action]) {
    use Action::*;
    let actions = [
        Look,
        Try(ring),
        Drive,
        CountReads,
        CountWrites,
        Invite,
        Open,
        Freeze(Ending::None),
        Freeze(Ending::Close),
        Freeze(Ending::Reset),
        TakeBack,
        Close(ReaderPhase::Stopped),
        Close(ReaderPhase::Discarding),
        NoteSilence,
        Reset,
        ResetOnClose,
    ];
    for action in actions.iter().chain(also) {
        assert!(coverage.actions.contains(action), "{action:?}");
    }
    assert!(coverage.actions.iter().any(|it| matches!(it, Show(_))));
    assert!(coverage.actions.iter().any(|it| matches!(it, End(_))));
    for inflow in [
        Inflow::Kernel,
        Inflow::Switching,
        Inflow::Ring,
        Inflow::Returning,
    ] {
        assert!(coverage.flows.iter().any(|it| it.0 == inflow), "{inflow:?}");
    }
    for outflow in [Outflow::Kernel, Outflow::Ring, Outflow::Held] {
        assert!(
            coverage.flows.iter().any(|it| it.1 == outflow),
            "{outflow:?}"
        );
    }
}

#[test]
fn every_short_history_in_shared_memory() {
    let coverage = explore_one_way(RingKind::Local, [&ENDINGS; 2], &MISHAPS);
    assert_reaches(
        &coverage,
        RingKind::Local,
        &[
            Action::AskDeparture,
            Action::KeepUnread,
            Action::Refill(RefillEnd::AsPeer),
            Action::Refill(RefillEnd::Reset),
        ],
    );
}

/// Messages in flight multiply the states, so fewer endings are combined.
#[test]
fn every_short_history_on_rdma() {
    let coverage = explore_one_way(RingKind::Rdma, [&[Close], &[HAND_OVER]], &[Stop, Kill]);
    let also = [Action::AskKernelQueues, Action::ReportReset];
    assert_reaches(&coverage, RingKind::Rdma, &also);
}

#[test]
#[ignore = "millions of states"]
fn every_short_history_in_both_directions() {
    let mut coverage = explore_one_way(RingKind::Rdma, [&ENDINGS; 2], &MISHAPS);
    for ring in [RingKind::Local, RingKind::Rdma] {
        let unread = History::new(ring).then(&[(A, Borrow), (A, Send), (B, Send)]);
        let others = [
            by(&MISHAPS, &MISHAPS),
            by(&[Send, Read], &[Send, Read]),
            by(&[], &ENDINGS),
        ];
        for (ending, others) in ENDINGS
            .iter()
            .flat_map(|it| others.iter().map(move |others| (it, others)))
        {
            unread.explore(&[&[(A, *ending)], others], &mut coverage);
        }
    }
    println!("{} states", coverage.states);
}

fn pick(random: &mut fastrand::Rng) -> Step {
    let steps: &[_] = match random.u8(..100) {
        0..60 => &[Send, Read],
        60..86 => &[Borrow, Borrow, Continue, Poll, ChildRead],
        86..94 => &[KEEP, FLUSH, HAND_OVER],
        94..96 => &ENDINGS,
        96..99 => &MISHAPS,
        _ => &[Fork, Join],
    };
    steps[random.usize(..steps.len())]
}

fn wander(seeds: u64) {
    for seed in 0..seeds {
        History::new(RingKind::Local).wander(seed, 400, pick);
        History::new(RingKind::Rdma).wander(seed, 400, pick);
    }
}

#[test]
fn long_histories() {
    wander(2000);
}

#[test]
#[ignore = "400,000 histories"]
fn many_long_histories() {
    wander(200_000);
}
