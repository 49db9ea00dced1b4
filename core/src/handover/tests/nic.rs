//! Single histories of a flow on a NIC ring.

use super::table::{END, Table, at, give_back};
use crate::handover::{
    Action::*, Event, Inflow, Outflow, Refusal, Retry, RingKind, TookBack, Unread,
};
use crate::stats::Reason;

const RING_ENDED: Event = Event::RingEnded(Refusal::new(Reason::Closing, Retry::Later));

fn running() -> Table {
    let mut table = Table::attached(RingKind::Nic);
    assert_eq!(flows(&table), (Inflow::Switching, Outflow::Kernel));
    table.check(&[(0, Event::Call, &[TakeOver]), (0, Event::TookOver, &[])]);
    assert_eq!(flows(&table), (Inflow::Ring, Outflow::Ring));
    table
}

fn flows(table: &Table) -> (Inflow, Outflow) {
    (table.handover.inflow(), table.handover.outflow())
}

#[test]
fn a_thread_on_the_kernel_socket_is_given_a_second_to_return() {
    let mut table = Table::attached(RingKind::Nic);
    table.view.has_kernel_users = true;
    let refusal = Refusal::STARTING;
    table.check(&[
        (1000, Event::Call, &[]),
        (1001, Event::Call, &[TakeBack]),
        (1001, Event::TookBack(TookBack::Nothing), &[End(refusal)]),
    ]);
}

#[test]
fn a_rule_that_came_late_needs_no_call_and_waits_little() {
    let mut table = Table::attached(RingKind::Nic);
    table.check(&[
        (0, Event::Call, &[TakeOver]),
        (1, Event::Look, &[]),
        (2, Event::Steered, &[Look]),
        (2, Event::Look, &[TakeOver]),
    ]);

    let mut table = Table::attached(RingKind::Nic);
    table.view.has_kernel_users = true;
    table.check(&[(0, Event::Steered, &[Look]), (4, Event::Look, &[])]);
    assert_eq!(table.handover.deadline(), Some(at(5)));
    let refusal = Refusal::STARTING;
    table.check(&[
        (6, Event::Look, &[TakeBack]),
        (6, Event::TookBack(TookBack::Nothing), &[End(refusal)]),
    ]);
}

#[test]
fn the_path_is_checked_until_it_is_known() {
    let mut table = running();
    table.check(&[
        (19, Event::Look, &[]),
        (20, Event::Look, &[AskPathSymmetry]),
        (20, Event::PathIsSymmetric(None), &[]),
    ]);
    assert_eq!(table.handover.deadline(), Some(at(40)));
    table.check(&[(40, Event::PathIsSymmetric(Some(true)), &[])]);
    assert_eq!(table.handover.deadline(), None);

    let refusal = Refusal::new(Reason::AsymmetricRoute, Retry::Never);
    running().check(&[
        (20, Event::PathIsSymmetric(Some(false)), &[TakeBack]),
        (20, Event::TookBack(TookBack::All), &[End(refusal)]),
    ]);
}

#[test]
fn a_flow_runs_on_while_it_waits_for_a_route() {
    for (time, has_route) in [(200, true), (15 * 60_000, false)] {
        let mut table = running();
        table.check(&[
            (0, RING_ENDED, &[AskRoute]),
            (0, Event::HasRoute(false), &[]),
            (99, Event::Look, &[]),
            (100, Event::Look, &[AskRoute]),
            (100, Event::HasRoute(false), &[]),
        ]);
        assert_eq!(flows(&table), (Inflow::Ring, Outflow::Ring));
        assert_eq!(table.handover.deadline(), Some(at(200)));
        table.check(&[
            (time, Event::HasRoute(has_route), &[TakeBack]),
            (time, Event::TookBack(TookBack::All), &[END]),
        ]);
    }
}

#[test]
fn sends_are_held_until_the_kernel_has_every_byte_or_the_flow_is_reset() {
    for (time, outcome, actions) in [
        (1, TookBack::All, &[END][..]),
        (1, TookBack::Failed, &[Reset, ReportReset, END]),
        (1000, TookBack::Part, &[Reset, ReportReset, END]),
    ] {
        let mut table = running();
        table.check(&[
            (0, give_back(Unread::Keep), &[TakeBack]),
            (0, Event::TookBack(TookBack::Part), &[]),
        ]);
        assert_eq!(flows(&table), (Inflow::Kernel, Outflow::Held));
        assert!(table.handover.is_settling());
        assert_eq!(table.handover.deadline(), Some(at(1)));
        table.check(&[
            (1, Event::Look, &[TakeBack]),
            (time, Event::TookBack(outcome), actions),
        ]);
        assert!(table.handover.is_on_kernel());
    }
}

#[test]
fn calls_are_held_while_the_guardian_is_awaited() {
    let mut table = Table::attached(RingKind::Nic);
    table.check(&[
        (0, Event::Call, &[TakeOver]),
        (0, Event::AwaitingGuardian, &[]),
        (8, Event::Look, &[TakeOver]),
        (8, Event::AwaitingGuardian, &[]),
    ]);
    assert_eq!(flows(&table), (Inflow::Held, Outflow::Held));
    assert_eq!(table.handover.deadline(), Some(at(9)));
    table.check(&[(9, Event::TookOver, &[])]);
    assert_eq!(flows(&table), (Inflow::Ring, Outflow::Ring));

    table.check(&[
        (10, give_back(Unread::Keep), &[TakeBack]),
        (10, Event::TookBack(TookBack::AwaitingGuardian), &[]),
        (2000, Event::Look, &[TakeBack]),
        (2000, Event::TookBack(TookBack::AwaitingGuardian), &[]),
    ]);
    assert_eq!(flows(&table), (Inflow::Held, Outflow::Held));
    assert!(table.handover.is_settling());
    // The guardian's delay takes nothing from the kernel's time.
    table.check(&[
        (2001, Event::TookBack(TookBack::Part), &[]),
        (2002, Event::TookBack(TookBack::All), &[END]),
    ]);
}

#[test]
fn a_give_back_waits_for_the_end_of_a_take_over() {
    for outcome in [Event::TookOver, Event::Refused(Reason::Bulk.into())] {
        let mut table = Table::attached(RingKind::Nic);
        table.check(&[
            (0, Event::AwaitingGuardian, &[]),
            (1, give_back(Unread::Reset), &[]),
            (1, give_back(Unread::Keep), &[]),
        ]);
        assert!(table.handover.is_settling());
        table.check(&[
            (2, outcome, &[Reset, TakeBack]),
            (2, Event::TookBack(TookBack::All), &[END]),
        ]);
    }
}

#[test]
fn a_reset_comes_before_the_take_back() {
    running().check(&[(0, give_back(Unread::Reset), &[Reset, TakeBack])]);
}

fn stalled(left_ms: u64) -> Event {
    let left = std::time::Duration::from_millis(left_ms);
    Event::Stalled {
        left,
        may_run_on: true,
    }
}

#[test]
fn a_silent_peer_is_given_up_when_linux_would() {
    for (has_answered, actions) in [(false, &[TimeOut, END][..]), (true, &[END])] {
        let mut table = running();
        table.check(&[
            (0, RING_ENDED, &[AskRoute]),
            (0, stalled(5000), &[TakeBack]),
            (0, Event::TookBack(TookBack::All), &[Show(Reason::Closing)]),
            (99, Event::Call, &[]),
            (4999, Event::Look, &[AskAnswer]),
            (4999, Event::Answered(false), &[]),
        ]);
        assert_eq!(flows(&table), (Inflow::Switching, Outflow::Kernel));
        assert_eq!(table.handover.deadline(), Some(at(5000)));
        table.check(&[(5000, Event::Answered(has_answered), actions)]);
    }
}

#[test]
fn the_engine_retransmits_to_the_end_of_a_short_limit() {
    running().check(&[
        (0, RING_ENDED, &[AskRoute]),
        (0, stalled(4000), &[]),
        (4000, stalled(0), &[TakeBack]),
        (
            4000,
            Event::TookBack(TookBack::All),
            &[Show(Reason::Closing)],
        ),
        (4000, Event::Answered(false), &[TimeOut, END]),
    ]);
}

#[test]
fn a_long_limit_or_a_give_back_leaves_a_silent_peer_to_the_kernel() {
    for (left, meanwhile) in [(60_001, Event::Look), (5000, give_back(Unread::Keep))] {
        running().check(&[
            (0, RING_ENDED, &[AskRoute]),
            (0, stalled(left), &[TakeBack]),
            (0, Event::TookBack(TookBack::AwaitingGuardian), &[]),
            (1, meanwhile, &[TakeBack]),
            (1, Event::TookBack(TookBack::All), &[END]),
        ]);
    }
}

fn stranded_by(release: Event) -> Table {
    let mut table = running();
    table.check(&[
        (0, release, &[TakeBack]),
        (0, Event::TookBack(TookBack::Stranded), &[Look]),
    ]);
    table
}

#[test]
fn a_stranded_flow_runs_on_until_there_is_a_guardian_however_late() {
    let mut table = stranded_by(give_back(Unread::Keep));
    table.check(&[
        (0, Event::Look, &[Tend]),
        (1, give_back(Unread::Claim), &[Tend]),
        (100, RING_ENDED, &[Tend, AskGuardian]),
        (3_600_000, Event::HasGuardian(false), &[]),
    ]);
    assert_eq!(flows(&table), (Inflow::Ring, Outflow::Ring));
    assert!(!table.handover.is_settling());
    assert_eq!(table.handover.deadline(), Some(at(3_600_100)));
    table.check(&[
        (3_600_100, Event::HasGuardian(true), &[TakeBack]),
        (3_600_100, Event::TookBack(TookBack::All), &[END]),
    ]);
}

#[test]
fn a_stranded_flow_that_is_let_go_of_is_finished_or_reset() {
    for (unread, actions) in [
        (Unread::Close, &[Orphan, END][..]),
        (Unread::Leave, &[Orphan, END]),
        (Unread::Discard, &[Abandon, END]),
    ] {
        stranded_by(give_back(unread)).check(&[(0, Event::Look, actions)]);
        stranded_by(give_back(Unread::Keep)).check(&[(5, give_back(unread), actions)]);
    }
}

#[test]
fn a_call_that_needs_the_kernel_waits_only_while_a_service_may_be_restarting() {
    let mut table = stranded_by(give_back(Unread::HandOver));
    table.check(&[(9_999, Event::HasGuardian(false), &[])]);
    assert!(table.handover.is_settling());
    table.check(&[(10_000, Event::HasGuardian(false), &[Abandon, END])]);

    stranded_by(give_back(Unread::Keep)).check(&[
        (20_000, Event::HasGuardian(false), &[]),
        (20_001, give_back(Unread::Flush), &[Tend, AskGuardian]),
        (20_001, Event::HasGuardian(false), &[Abandon, END]),
    ]);
}
