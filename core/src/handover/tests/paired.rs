//! Single histories of a flow on the local or the rdma ring.

use super::table::{END, Table, at, give_back};
use crate::handover::{Action, Action::*, Count, Ending, Event, Inflow, KernelQueues, Outflow};
use crate::handover::{RefillEnd, Refusal, Retry, RingKind, TookBack, Unread};
use crate::shm::{ReaderPhase, WriterPhase};
use crate::stats::Reason;

const STOP: [Action; 2] = [Close(ReaderPhase::Stopped), Look];

/// We send on the ring, and have invited the partner to.
fn switched(ring: RingKind) -> Table {
    let mut table = Table::attached(ring);
    table.view.partner.reading = ReaderPhase::Inviting;
    table.check(&[
        (0, Event::Call, &[CountReads, CountWrites]),
        (0, Event::ReadsCounted(Count::Agrees), &[Invite]),
        (0, Event::WritesCounted(Count::Agrees), &[Open]),
    ]);
    table
}

/// Bytes have been taken back, and a full congestion window holds them in our kernel socket.
fn held_up(unread: Unread, ending: Ending) -> Table {
    let mut table = switched(RingKind::Local);
    table.check(&[
        (0, give_back(unread), &[Freeze(ending), Look]),
        (0, Event::Look, &[TakeBack]),
        (0, Event::TookBack(TookBack::All), &[AskDeparture]),
        (0, Event::Departed(false), &[]),
    ]);
    table
}

/// The partner could read them already, and a reset would drop them from the kernel socket.
#[test]
fn bytes_that_were_taken_back_depart_before_a_reset_or_a_close() {
    for (unread, ending) in [
        (Unread::Keep, Ending::None),
        (Unread::Close, Ending::Close),
        (Unread::Discard, Ending::Reset),
    ] {
        let mut table = held_up(unread, ending);
        assert!(table.handover.is_settling());
        assert_eq!(table.handover.deadline(), Some(at(1)));
        table.check(&[
            (1, Event::Look, &[AskDeparture]),
            (1, Event::Departed(true), &STOP),
            (1, Event::Look, &[END]),
        ]);
    }
}

const DISCARD: [Action; 3] = [Reset, Close(ReaderPhase::Discarding), Look];

/// The partner has died after switching at 5, and our sending is closed.
fn bereaved() -> Table {
    let mut table = switched(RingKind::Rdma);
    let partner = &mut table.view.partner;
    (partner.is_gone, partner.writing) = (true, WriterPhase::Closed);
    (partner.switch_at, partner.unread) = (Some(5), 100);
    table.check(&[
        (0, Event::Look, &[Freeze(Ending::None), Look]),
        (0, Event::Look, &[TakeBack]),
        (0, Event::TookBack(TookBack::Nothing), &STOP),
    ]);
    table
}

#[test]
fn an_uncounted_death_is_over_at_the_fin_and_a_reset_at_any_byte() {
    let kernel = |unread, has_ended| {
        Event::KernelQueues(KernelQueues {
            unread,
            has_ended,
            ..KernelQueues::default()
        })
    };
    let end = [End(Refusal::new(Reason::PeerGaveBack, Retry::Later))];
    for (last, outcome) in [(kernel(0, true), &end[..]), (kernel(1, true), &DISCARD)] {
        let mut table = bereaved();
        table.view.partner.is_uncounted = true;
        table.check(&[
            (0, Event::Look, &[AskKernelQueues]),
            (0, kernel(5, false), &[]),
        ]);
        (table.view.kernel_read, table.view.partner.unread) = (5, 0);
        table.check(&[(0, kernel(0, false), &[]), (0, last, outcome)]);
    }
}

#[test]
fn a_switch_that_was_read_past_is_a_reset() {
    let mut table = bereaved();
    table.view.kernel_read = 6;
    table.check(&[(0, Event::Look, &DISCARD)]);
}

#[test]
fn a_departure_is_not_awaited_for_long() {
    held_up(Unread::Close, Ending::Close).check(&[
        (49, Event::Departed(false), &[]),
        (50, Event::Departed(false), &STOP),
    ]);
}

#[test]
fn the_unread_count_stops_at_a_gap_before_the_ring() {
    let Table { handover, mut view } = switched(RingKind::Local);
    (
        view.kernel_read,
        view.partner.switch_at,
        view.partner.unread,
    ) = (10, Some(15), 100);
    for (in_kernel, readable) in [(1, 1), (4, 4), (5, 105), (0, 0)] {
        assert_eq!(
            handover.readable(in_kernel, &view),
            readable,
            "{in_kernel} of 5"
        );
    }
}

#[test]
fn a_gap_that_stays_gives_the_flow_back_and_then_resets_it() {
    let mut table = switched(RingKind::Local);
    (table.view.partner.switch_at, table.view.partner.unread) = (Some(5), 100);
    table.check(&[
        (0, Event::KernelDry, &[]),
        (250, Event::KernelDry, &[]),
        (251, Event::KernelDry, &[Freeze(Ending::None), Look]),
        (251, Event::Look, &[TakeBack]),
        (251, Event::TookBack(TookBack::Nothing), &STOP),
        (300, Event::KernelDry, &[]),
        (1300, Event::KernelDry, &[]),
        (
            1301,
            Event::KernelDry,
            &[Reset, Close(ReaderPhase::Discarding), Look],
        ),
    ]);
}

#[test]
fn a_kernel_that_keeps_refusing_bytes_costs_the_connection() {
    let mut table = switched(RingKind::Local);
    table.check(&[
        (0, give_back(Unread::Keep), &[Freeze(Ending::None), Look]),
        (0, Event::Look, &[TakeBack]),
        (999, Event::TookBack(TookBack::Part), &[]),
    ]);
    assert_eq!(table.handover.outflow(), Outflow::Held);
    table.check(&[(
        1000,
        Event::TookBack(TookBack::Part),
        &[Reset, STOP[0], Look],
    )]);
}

/// After a FIN, the kernel would report that error as a clean end.
#[test]
fn an_error_before_the_partners_last_word_resets_the_connection() {
    let mut table = switched(RingKind::Rdma);
    let partner = &mut table.view.partner;
    (partner.writing, partner.switch_at, partner.may_add) = (WriterPhase::Open, Some(0), true);
    let broken = KernelQueues {
        has_error: true,
        has_ended: true,
        ..KernelQueues::default()
    };
    table.check(&[
        (0, give_back(Unread::Keep), &[Freeze(Ending::None), Look]),
        (0, Event::Look, &[TakeBack]),
        (0, Event::TookBack(TookBack::All), &STOP),
        (0, Event::Look, &[AskKernelQueues]),
        (0, Event::KernelQueues(broken), &[Reset, END]),
    ]);
}

#[test]
fn a_close_with_bytes_unread_on_the_ring_resets_the_connection() {
    let mut table = switched(RingKind::Local);
    (table.view.partner.switch_at, table.view.partner.unread) = (Some(0), 1);
    table.check(&[
        (0, give_back(Unread::Close), &[Freeze(Ending::Close), Look]),
        (0, Event::Look, &[TakeBack]),
        (0, Event::TookBack(TookBack::Nothing), &STOP),
        (
            0,
            Event::Look,
            &[ResetOnClose, Close(ReaderPhase::Discarding), END],
        ),
    ]);
}

/// Otherwise our FIN would leave first, and the partner would read a clean end.
#[test]
fn a_close_waits_for_bytes_that_are_being_taken_back() {
    let mut table = switched(RingKind::Local);
    let partner = &mut table.view.partner;
    (partner.writing, partner.switch_at, partner.recalled) = (WriterPhase::TakingBack, Some(0), 1);
    table.check(&[
        (0, give_back(Unread::Close), &[Freeze(Ending::Close), Look]),
        (0, Event::Look, &[TakeBack]),
        (0, Event::TookBack(TookBack::Nothing), &STOP),
        (0, Event::Look, &[]),
    ]);
    assert!(table.handover.is_settling());
    table.view.partner.writing = WriterPhase::Closed;
    table.check(&[(1, Event::Look, &[END])]);
}

/// A give-back with an unread byte, up to where our sending has ended.
fn with_unread_byte(unread: Unread, ending: Ending, is_overdrawn: bool) -> Table {
    let mut table = switched(RingKind::Local);
    let partner = &mut table.view.partner;
    (partner.switch_at, partner.unread, partner.is_overdrawn) = (Some(0), 1, is_overdrawn);
    table.view.is_shared = true;
    let first = [KeepUnread, Freeze(ending), Look];
    table.check(&[
        (
            0,
            give_back(unread),
            &first[usize::from(unread != Unread::Claim || !is_overdrawn)..],
        ),
        (0, Event::Look, &[TakeBack]),
        (0, Event::TookBack(TookBack::Nothing), &STOP),
    ]);
    table
}

#[test]
fn an_overdrawn_partner_is_not_waited_for_and_a_late_one_costs_nothing() {
    for (unread, ending, late) in [
        (Unread::Flush, Ending::None, &[][..]),
        (Unread::Claim, Ending::None, &[KeepUnread]),
        (Unread::Leave, Ending::Close, &[Yield]),
        (Unread::HandOver, Ending::None, &[Yield]),
    ] {
        let mut table = with_unread_byte(unread, ending, true);
        table.check(&[(0, Event::Look, late)]);
        assert!(!table.handover.is_settling(), "{unread:?}");

        let mut table = with_unread_byte(unread, ending, false);
        table.check(&[(0, Event::Look, &[]), (249, Event::Look, &[])]);
        assert!(table.handover.is_settling(), "{unread:?}");
        table.check(&[(250, Event::Look, &[&[NoteSilence], late].concat())]);
        assert!(!table.handover.is_settling(), "{unread:?}");
        assert_eq!(table.handover.inflow(), Inflow::Ring);
    }
}

#[test]
fn a_dead_partners_bytes_are_refilled_or_else_stay_readable_before_a_reset() {
    let mut table = with_unread_byte(Unread::HandOver, Ending::None, false);
    table.view.partner.is_gone = true;
    let not_yet = Event::Refilled(crate::handover::Refill::NotYet);
    table.check(&[
        (0, Event::Look, &[Refill(RefillEnd::AsPeer)]),
        (0, not_yet, &[]),
        (50, Event::Look, &[Refill(RefillEnd::AsPeer)]),
        (50, not_yet, &[Refill(RefillEnd::Reset)]),
        (50, not_yet, &[Reset, ReportReset]),
    ]);
    assert!(!table.handover.is_settling());
    assert_eq!(table.handover.inflow(), Inflow::Ring);
}

#[test]
fn a_count_that_differs_ends_the_borrow_for_good() {
    Table::attached(RingKind::Local).check(&[
        (0, Event::ReadsCounted(Count::NotNow), &[]),
        (0, Event::ReadsCounted(Count::Differs), &STOP),
        (
            0,
            Event::Look,
            &[End(Refusal::new(Reason::UnseenBytes, Retry::Never))],
        ),
    ]);
}

#[test]
fn no_direction_switches_under_a_waiter_on_the_kernel_socket() {
    let mut table = Table::attached(RingKind::Local);
    table.view.partner.reading = ReaderPhase::Inviting;
    (
        table.view.has_kernel_registrations,
        table.view.has_kernel_writers,
    ) = (true, true);
    (0..32).for_each(|_| table.check(&[(0, Event::Call, &[])]));
    table.check(&[(0, Event::Call, &[LiftOneShots])]);
    (
        table.view.has_kernel_registrations,
        table.view.has_kernel_readers,
    ) = (false, true);
    table.check(&[(0, Event::Lifted, &[])]);
    assert_eq!(table.handover.inflow(), Inflow::Kernel);
    table.view.has_kernel_readers = false;
    table.check(&[(0, Event::Lifted, &[CountReads])]);
}

const BEHIND: Event = Event::Unacknowledged;

/// Only our sending has yet to switch.
fn invited() -> Table {
    let mut table = Table::attached(RingKind::Local);
    table.view.partner.reading = ReaderPhase::Inviting;
    table.check(&[(0, Event::ReadsCounted(Count::Agrees), &[Invite])]);
    table
}

#[test]
fn sends_take_the_kernel_behind_a_few_unacknowledged_bytes() {
    for (last, outcome) in [
        (Event::WritesCounted(Count::Agrees), &[Open][..]),
        (BEHIND, &STOP),
    ] {
        let mut table = invited();
        table.check(&[
            (0, BEHIND, &[]),
            (249, BEHIND, &[]),
            (250, Event::Call, &[CountWrites]),
        ]);
        assert_eq!(table.handover.outflow(), Outflow::Kernel);
        table.check(&[(250, last, outcome)]);
    }
}

#[test]
fn sends_wait_for_a_backlog_as_long_as_for_a_stalled_reader() {
    let mut table = invited();
    table.check(&[
        (0, BEHIND, &[]),
        (0, Event::Congested, &[]),
        (1, Event::Look, &[CountWrites]),
        (1, BEHIND, &[]),
    ]);
    assert_eq!(table.handover.outflow(), Outflow::Held);
    assert_eq!(table.handover.deadline(), Some(at(2)));
    table.check(&[(20, Event::Look, &STOP)]);
    assert_eq!(table.handover.outflow(), Outflow::Kernel);

    let mut table = invited();
    table.view.may_wait_unseen = true;
    table.check(&[(0, BEHIND, &[]), (0, Event::Congested, &[])]);
    assert_eq!(table.handover.outflow(), Outflow::Kernel);
}
