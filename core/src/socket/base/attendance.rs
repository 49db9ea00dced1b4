//! Whether the program attends to a socket where our hooks see it: the evidence before a borrow,
//! and the watchdog's visits during one.

use std::sync::atomic::Ordering::Relaxed;

use super::Base;
use crate::config;
use crate::epoll::Outlook;
use crate::fd::Direction;
use crate::handover::{Attention, Backlog, Evidence, Neglect, Seen};
use crate::ring::FlowOwner;
use crate::socket::{options, watchdog};
use crate::stats::Reason;
use crate::sys::Errno;
use crate::sys::clock::Moment;
use crate::sys::poll::{Events, READABLE, WRITABLE};

#[derive(Default)]
pub(super) struct Attendance {
    evidence: Evidence,
    neglect: Neglect,
}

/// What a borrowed flow is doing when the watchdog comes by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::socket) enum Activity {
    Receiving,
    /// That needs the watchdog too.
    Sending,
    GivenBack,
}

impl Base {
    /// Looks whether the program reads what the ring has for it. After [`Attention::Quiet`], the
    /// next arrival brings the watchdog back.
    pub(in crate::socket) fn attend(
        &mut self,
        is_busy: bool,
        flow: Activity,
        now: Moment,
    ) -> Attention {
        if self.wishes.is_eager && self.link().is_some_and(|it| it.channel.unread() > 0) {
            self.note_epoll_waits();
        }
        let sink = self.sink();
        let Some(link) = self.waits.link_to_ring() else {
            return self.unwatch();
        };
        if !self.is_eagerly_read() {
            watchdog::come_back_soon();
        }
        let (arrivals, unread) = (link.channel.arrivals(), link.channel.unread());
        let watched = match unread {
            0 => Backlog::default(),
            _ => self.registrations.watch_input(is_busy),
        };
        let mut outlook = Outlook::Settled;
        sink.review_outlook(|| {
            outlook = self.registrations.outlook();
            outlook != Outlook::Settled
        });
        let is_quiet = flow == Activity::Receiving && outlook == Outlook::Settled;
        let backlog = Backlog {
            consumed: arrivals.wrapping_sub(unread as u64),
            has_unread: unread > 0 || outlook == Outlook::Overlooked,
            is_awaited: watched.is_awaited || link.sleeping_readers.load(Relaxed) > 0,
            is_eagerly_read: self.is_eagerly_read(),
            is_left_over: flow == Activity::GivenBack,
            ..watched
        };
        match (self.attendance.neglect).look(backlog, config::current().unread_limit, now) {
            Attention::Quiet if !is_quiet || !link.channel.await_stir() => Attention::Waiting,
            Attention::Quiet => {
                sink.unwatch();
                // Its stir may have come before that, or its bytes before it was armed.
                if link.channel.arrivals() != arrivals || sink.has_open_outlook() {
                    sink.on_stir();
                }
                Attention::Quiet
            }
            attention @ Attention::Neglected(_) => {
                self.attendance.evidence.forget();
                attention
            }
            attention => attention,
        }
    }

    fn is_eagerly_read(&self) -> bool {
        self.wishes.is_eager && self.attendance.evidence.seen() == Seen::Input
    }

    /// Lets the watchdog go, while a flow that is being given back still has unread bytes.
    pub(in crate::socket) fn unwatch(&mut self) -> Attention {
        self.sink().unwatch();
        Attention::Quiet
    }

    /// An eager socket is trusted until it has had to be healed.
    pub(in crate::socket) fn needs_no_evidence(&self) -> bool {
        self.wishes.is_eager && !self.attendance.neglect.has_happened()
    }

    /// Called by a wait of ours for `events`.
    #[inline]
    pub fn note_wait(&mut self, events: Events) {
        self.attendance.evidence.note_wait(seen_in(events));
    }

    /// Asking locks each of its sets, so that stops once there is nothing left to learn.
    pub fn note_epoll_waits(&mut self) {
        if self.attendance.evidence.seen() < Seen::Input {
            self.note_wait(self.registrations.awaited());
        }
    }

    /// See [`Evidence::is_feed`].
    pub(in crate::socket) fn is_feed(&self) -> bool {
        self.attendance.evidence.is_feed()
    }

    /// Whether the program would notice what a ring has for it.
    pub(in crate::socket) fn check_waits(&mut self) -> Result<(), Reason> {
        self.note_epoll_waits();
        let is_seen = self.attendance.evidence.seen() == Seen::Input
            || self.needs_no_evidence()
            || !options::never_blocks(self.kernel());
        is_seen.then_some(()).ok_or(Reason::UnseenWait)
    }

    /// Whether a borrowed socket's program may wait for input where no hook sees it.
    pub(in crate::socket) fn may_wait_unseen(&self) -> bool {
        self.attendance.evidence.seen() < Seen::Input
            && !self.needs_no_evidence()
            && self.modes.never_blocks()
    }

    #[inline]
    pub(in crate::socket) fn count_on_kernel(&mut self, direction: Direction, bytes: usize) {
        self.attendance
            .evidence
            .note_progress(direction == Direction::Send);
        self.status.count_on_kernel(direction, bytes);
        if let (Some(queue), Direction::Send) = (&mut self.error_queue, direction) {
            queue.count_kernel_send(bytes);
        }
    }

    #[inline]
    pub fn count_failure(&mut self, direction: Direction, error: Errno) {
        if error == Errno::AGAIN {
            (self.attendance.evidence).note_miss(seen_in(direction.events()), Moment::now);
        }
        self.status.count_failure(direction, error);
    }
}

#[inline]
fn seen_in(events: Events) -> Seen {
    match (events & READABLE, events & WRITABLE) {
        (0, 0) => Seen::Nothing,
        (0, _) => Seen::Output,
        _ => Seen::Input,
    }
}
