//! One borrowed flow in one epoll set: level, edge and one-shot.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::echo::{Echo, Snapshot};
use crate::shm::WaiterSlot;
use crate::socket::AnyLink;
use crate::sys::clock::Cycle;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{ANY, BROKEN, EpollEvent, Events, READABLE, WRITABLE};

const EDGE: Events = libc::EPOLLET as Events;
const ONE_SHOT: Events = libc::EPOLLONESHOT as Events;

/// What the program asked of epoll_ctl.
#[derive(Clone, Copy)]
pub(super) struct Interest(pub EpollEvent);

impl Interest {
    #[inline]
    fn has(self, flag: Events) -> bool {
        self.0.events & flag != 0
    }

    pub fn is_one_shot(self) -> bool {
        self.has(ONE_SHOT)
    }

    /// The kernel does not let an exclusive registration be modified.
    pub fn is_exclusive(self) -> bool {
        self.has(libc::EPOLLEXCLUSIVE as Events)
    }
}

/// A member's index, as the data of its kernel registration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Token(pub usize);

impl Token {
    pub const EVICTOR: Self = Self((1 << 24) - 1);
    /// Of a registration that is about to be lifted.
    pub const NOBODY: Self = Self((1 << 24) - 2);
    /// The low 40 bits of every token. Programs always set the low half of their data, and this
    /// one is neither a descriptor nor an aligned pointer.
    const MARK: u64 = 0x5A_C3A5_9E71;
    const MARK_BITS: u32 = 40;

    #[inline]
    pub fn of(event: EpollEvent) -> Option<Self> {
        let is_token = event.u64 & ((1 << Self::MARK_BITS) - 1) == Self::MARK;
        is_token.then_some(Self((event.u64 >> Self::MARK_BITS) as usize))
    }

    pub fn event(self, events: Events) -> EpollEvent {
        let u64 = (self.0 as u64) << Self::MARK_BITS | Self::MARK;
        EpollEvent { events, u64 }
    }

    /// The kernel registration of the member with this token.
    pub fn watch(self) -> EpollEvent {
        self.event(ANY | EDGE)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Armed,
    /// One-shot, and reported.
    Fired,
    /// The program has deleted it. It is kept because many programs add it again at once.
    Deleted,
}

/// What a member has to report, and the counts that were read before.
#[derive(Clone, Copy)]
pub(super) struct Report {
    events: Events,
    arrivals: u64,
    congestions: u64,
}

pub(super) struct Member {
    pub link: Arc<AnyLink>,
    pub status: Status,
    pub is_hot: bool,
    pub idle_passes: u32,
    kernel: KernelSocket,
    interest: Interest,
    /// The kernel socket may have more to report than that it is writable.
    kernel_is_eventful: bool,
    /// Events that have had an edge which the counts below do not show.
    edges: Events,
    arrivals_reported: u64,
    congestions_reported: u64,
    /// What is still ready after a report or a change takes its turn from then.
    pub not_before: Cycle,
    was_put_off: bool,
    /// The kernel socket as of the last report, if the ring had ended by then.
    reported: Option<Snapshot>,
}

impl Member {
    pub fn new(link: Arc<AnyLink>, fd: RawFd, interest: Interest) -> Self {
        Self {
            link,
            status: Status::Armed,
            is_hot: false,
            idle_passes: 0,
            kernel: KernelSocket(fd),
            interest,
            kernel_is_eventful: true,
            edges: 0,
            arrivals_reported: 0,
            congestions_reported: 0,
            not_before: Cycle::default(),
            was_put_off: false,
            reported: None,
        }
    }

    /// As on Linux, whatever is ready when a registration is changed counts as an edge.
    pub fn rearm(&mut self, interest: Interest) {
        (self.status, self.interest, self.edges) = (Status::Armed, interest, Events::MAX);
        (self.not_before, self.reported) = (Cycle::now(), None);
    }

    /// Returns the old link.
    pub fn relink(&mut self, link: Arc<AnyLink>) -> Arc<AnyLink> {
        // The new link counts arrivals its own way, and may show an error.
        self.edges |= READABLE | BROKEN;
        self.reported = None;
        std::mem::replace(&mut self.link, link)
    }

    pub fn note_kernel_edge(&mut self, events: Events) {
        self.edges |= events;
        self.kernel_is_eventful |= events & !WRITABLE != 0;
    }

    /// What to report now, if anything. `arrivals` and `congestions` were read before.
    #[inline]
    fn due(&mut self, arrivals: u64, congestions: u64) -> Events {
        (self.try_due(arrivals, congestions))
            .unwrap_or_else(|| self.due_again(arrivals, congestions))
    }

    /// A take-over by the service thread may just have ended.
    #[cold]
    fn due_again(&mut self, arrivals: u64, congestions: u64) -> Events {
        self.try_due(arrivals, congestions).unwrap_or(0)
    }

    /// Gives `None` if the flow is moving. Whatever moves it also has the member looked at again.
    #[inline(always)]
    fn try_due(&mut self, arrivals: u64, congestions: u64) -> Option<Events> {
        let wanted = self.interest.0.events & ANY | BROKEN;
        let mut triggers = wanted;
        if self.interest.has(EDGE) {
            let has_arrived = arrivals != self.arrivals_reported;
            let has_drained = congestions != self.congestions_reported;
            let arrived = if has_arrived { READABLE } else { 0 };
            let drained = if has_drained { WRITABLE } else { 0 };
            triggers &= self.edges | arrived | drained;
        }
        if triggers == 0 || self.status != Status::Armed {
            return Some(0);
        }
        // In this order, each event is either the kernel's or already shows among the ring's.
        let (revision, kernel_share) = (self.link.revision(), self.link.kernel_share(wanted));
        let mut ready = self.link.ring_events(wanted, 0, self.kernel);
        let may_have_moved =
            || triggers & !ready & READABLE != 0 && self.link.channel.is_recalled();
        if self.kernel_is_eventful || kernel_share & WRITABLE != 0 || may_have_moved() {
            let Some(events) = (self.link).outside_transit(revision, || self.kernel.events(ANY))
            else {
                return Some(self.link.standing_events() & wanted).filter(|it| it & triggers != 0);
            };
            self.kernel_is_eventful = events & !WRITABLE != 0;
            self.link.note_kernel_events(events);
            ready |= events & kernel_share;
        }
        if ready & triggers == 0 {
            // Room on the ring comes without an edge from the kernel, so that one is kept.
            self.edges &= wanted & !kernel_share;
            return Some(0);
        }
        Some(ready)
    }

    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.due(self.link.channel.arrivals(), self.link.congestions()) != 0
    }

    #[inline]
    pub fn look(&mut self) -> Option<Report> {
        self.link.channel.prefetch();
        let (arrivals, congestions) = (self.link.channel.arrivals(), self.link.congestions());
        let events = self.due(arrivals, congestions);
        self.idle_passes = if events == 0 { self.idle_passes + 1 } else { 0 };
        (events != 0).then_some(Report {
            events,
            arrivals,
            congestions,
        })
    }

    /// Since when it has been ready. What came after the pass `began` is put off, once: a member
    /// that was ready before it may have been passed already.
    #[inline]
    pub fn ready_since(&mut self, began: Cycle) -> Option<Cycle> {
        let since = match self.link.channel.unread_since(began) {
            Some(since) => since,
            // More writes are unread than have stamps.
            None if self.link.channel.unread() > 0 => self.not_before,
            None => began,
        };
        self.was_put_off = since > began && !self.was_put_off;
        (!self.was_put_off).then(|| since.max(self.not_before))
    }

    #[inline]
    pub fn take_event(&mut self, report: Report) -> EpollEvent {
        let mut events = report.events;
        if self.kernel_is_eventful {
            events = self.remember(events);
        }
        self.arrivals_reported = report.arrivals;
        if events & WRITABLE != 0 {
            (self.congestions_reported, self.edges) = (report.congestions, 0);
        } else {
            self.edges = self.interest.0.events & WRITABLE;
        }
        if self.interest.is_one_shot() {
            self.status = Status::Fired;
        }
        let u64 = self.interest.0.u64;
        EpollEvent { events, u64 }
    }

    /// The give-back is near once the ring has ended. Returns the events, as of the snapshot.
    #[cold]
    fn remember(&mut self, events: Events) -> Events {
        let is_needed = self.interest.has(EDGE) && self.link.channel.has_ended();
        self.reported = is_needed.then(|| Snapshot::of(self.kernel)).flatten();
        let wanted = self.interest.0.events & ANY | BROKEN;
        // Room is never reported ahead of a send's view of it, so then the edge has to come.
        let all = self.reported.map_or(0, |snapshot| snapshot.events & wanted);
        self.reported.take_if(|_| all & !events & WRITABLE != 0);
        events | all & !WRITABLE
    }

    /// The edge that the kernel would repeat if it got the registration back now.
    pub fn echo(&self) -> Option<Echo> {
        let is_settled =
            self.status == Status::Armed && self.link.congestions() == self.congestions_reported;
        Some(Echo {
            fd: self.kernel.0,
            data: self.interest.0.u64,
            reported: self.reported.filter(|_| is_settled)?,
        })
    }

    /// Arms the flow so that it need not be looked at, unless it turns out to be ready.
    pub fn cool(&mut self, slot: WaiterSlot) -> bool {
        if self.status == Status::Armed {
            // Every read would announce room in a queue that has plenty.
            let has_room = self.link.ring_events(WRITABLE, 0, self.kernel) & WRITABLE != 0;
            let unchanging = if has_room { WRITABLE } else { 0 };
            self.link.arm(self.interest.0.events & !unchanging, slot);
        }
        self.is_hot = self.is_due();
        !self.is_hot
    }
}
