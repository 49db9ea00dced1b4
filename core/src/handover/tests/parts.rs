//! The small machines beside the stream's.

use std::time::Duration;

use super::table::at;
use crate::handover::{
    Holding, JoinStep, PendingError, SourceAction, SourcePhase, SourceView, Unread, WaitBudget,
};
use crate::sys::Errno;

#[test]
fn a_budget_runs_out_and_recovers() {
    let (mut budget, limit, mut now) = (WaitBudget::default(), Duration::from_millis(50), at(0));
    let pauses =
        std::iter::from_fn(|| budget.spend(limit, now).inspect(|&pause| now = now + pause));
    let pauses: Vec<_> = pauses.take(1000).collect();
    assert!(pauses.is_sorted());
    assert_eq!(pauses[0], Duration::from_micros(50));
    assert_eq!(pauses.last(), Some(&Duration::from_millis(1)));
    assert!((at(50)..at(60)).contains(&now), "{now:?}");
    assert_eq!(budget.debt(at(500)), Duration::ZERO);
}

#[test]
fn a_debt_is_at_most_a_second() {
    let mut budget = WaitBudget::default();
    (0..2000).for_each(|_| assert!(budget.spend(Duration::MAX, at(0)).is_some()));
    assert_eq!(budget.debt(at(0)), Duration::from_secs(1));
}

#[test]
fn a_late_reset_is_pending_but_the_kernel_holds_it() {
    let reset = Errno::CONNRESET;
    for (error, is_none, held) in [
        (PendingError::default(), true, None),
        (PendingError::Held(reset), false, Some(reset)),
        (PendingError::Shared(reset), false, Some(reset)),
        (PendingError::LateReset, false, None),
    ] {
        assert_eq!((error.is_none(), error.held()), (is_none, held));
    }
}

#[test]
fn only_the_first_fork_changes_a_holding() {
    for (mut holding, is_in_use, after) in [
        (Holding::Alone, true, Holding::User),
        (Holding::Alone, false, Holding::Idle),
        (Holding::User, false, Holding::User),
        (Holding::Idle, true, Holding::Idle),
    ] {
        holding.on_fork(is_in_use);
        assert_eq!(holding, after);
    }
}

#[test]
fn a_new_user_waits_a_second_for_the_driver() {
    for (has_driver, step) in [(false, JoinStep::Joined), (true, JoinStep::Reset)] {
        let mut holding = Holding::Idle;
        for (time, pause) in [(0, 0), (8, 2), (999, 5)] {
            assert_eq!(
                holding.join(true, at(time)),
                JoinStep::Wait(Duration::from_millis(pause))
            );
            assert!(holding.is_user() && !holding.has_joined());
        }
        assert_eq!(holding.join(has_driver, at(1000)), step);
        assert!(holding.has_joined());
    }
}

fn closed(unread: Unread) -> SourcePhase {
    let mut phase = SourcePhase::Open;
    phase.close(unread, at(0));
    phase
}

#[test]
fn unread_datagrams_are_kept_passed_on_or_dropped() {
    let pass = |may_drop| Some(SourceAction::PassToKernel { may_drop });
    let live = SourceView {
        has_unread: true,
        ..SourceView::default()
    };
    let orphan = SourceView {
        is_orphan: true,
        ..live
    };
    let shared = SourceView {
        is_shared: true,
        ..orphan
    };
    let unresponsive = SourceView {
        is_unresponsive: true,
        ..live
    };
    for (unread, view, time, action, is_waiting) in [
        (Unread::Keep, orphan, 250, None, false),
        (Unread::Flush, orphan, 0, None, false),
        (Unread::Flush, unresponsive, 0, None, false),
        (Unread::Flush, live, 249, None, true),
        (
            Unread::Flush,
            live,
            250,
            Some(SourceAction::NoteSilence),
            false,
        ),
        (Unread::Leave, orphan, 0, None, false),
        (Unread::Leave, shared, 0, pass(true), false),
        (Unread::HandOver, orphan, 0, pass(false), false),
        (Unread::HandOver, unresponsive, 0, None, false),
        (Unread::Close, live, 0, Some(SourceAction::Remove), true),
    ] {
        let mut phase = closed(unread);
        let outcome = (phase.look(&view, at(time)), phase.deadline().is_some());
        assert_eq!(outcome, (action, is_waiting), "{unread:?} {view:?}");
    }
}

#[test]
fn a_source_outlasts_a_take_back_for_a_short_while() {
    let recalled = SourceView {
        is_being_taken_back: true,
        ..SourceView::default()
    };
    for (view, time) in [(SourceView::default(), 1), (recalled, 50)] {
        let mut phase = closed(Unread::Keep);
        assert_eq!(phase.look(&recalled, at(0)), None);
        assert!(phase.grace().is_some());
        assert_eq!(phase.look(&view, at(time)), Some(SourceAction::Remove));
    }
}

#[test]
fn a_closed_source_never_opens_or_asks_for_less() {
    let mut phase = closed(Unread::HandOver);
    phase.open();
    phase.close(Unread::Keep, at(100));
    assert_eq!(phase, closed(Unread::HandOver));
}
