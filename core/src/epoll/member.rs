//! One borrowed flow in one epoll set: level, edge and one-shot.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::echo::{Echo, Snapshot};
use super::token::Token;
use crate::shm::WaiterSlot;
use crate::socket::AnyLink;
use crate::sys::Result;
use crate::sys::clock::Cycle;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{ANY, BROKEN, EpollEvent, Events, READABLE, WRITABLE, epoll_control};

const EDGE: Events = libc::EPOLLET as Events;
const ONE_SHOT: Events = libc::EPOLLONESHOT as Events;
const EXCLUSIVE: Events = libc::EPOLLEXCLUSIVE as Events;
/// All that Linux allows in an exclusive registration.
const WITH_EXCLUSIVE: Events =
    (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLWAKEUP) as Events | BROKEN | EDGE | EXCLUSIVE;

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
        self.has(EXCLUSIVE)
    }

    /// Whether the kernel refuses it, whatever the set holds.
    #[inline]
    pub fn is_invalid(self, operation: i32) -> bool {
        self.is_exclusive() && (operation == libc::EPOLL_CTL_MOD || self.has(!WITH_EXCLUSIVE))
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

/// What a member leaves the watchdog to do, other than for its input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outlook {
    Settled,
    /// It may turn ready with no arrival, or has, and a wait of ours may yet notice.
    Open,
    /// It is ready, and no wait of ours has come by since the last visit.
    Overlooked,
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
    /// What its token watches, if it is in the kernel's set.
    watched: Option<Events>,
    /// What the set's ready flag was last raised for, while it has been ready since.
    flagged: Option<Report>,
    /// The set's count at the watchdog's last visit.
    looks_seen: u32,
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
            watched: Some(ANY),
            flagged: None,
            looks_seen: 0,
        }
    }

    /// As on Linux, whatever is ready when a registration is changed counts as an edge.
    pub fn rearm(&mut self, interest: Interest) {
        if self.status != Status::Armed || self.interest.has(EDGE) {
            self.flagged = None;
        }
        (self.status, self.interest, self.edges) = (Status::Armed, interest, Events::MAX);
        (self.not_before, self.reported) = (Cycle::now(), None);
    }

    /// Returns the old link.
    pub fn relink(&mut self, link: Arc<AnyLink>) -> Arc<AnyLink> {
        // The new link counts arrivals its own way, and may show an error.
        self.edges |= READABLE | BROKEN;
        (self.reported, self.flagged) = (None, None);
        std::mem::replace(&mut self.link, link)
    }

    pub fn note_kernel_edge(&mut self, events: Events) {
        self.edges |= events;
        self.kernel_is_eventful |= events & !WRITABLE != 0;
    }

    /// What to report now, if anything. `arrivals` and `congestions` were read before.
    #[inline(always)]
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
        // Each dereference would work the fields' places out from the vtable again.
        let link = &*self.link;
        // In this order, each event is either the kernel's or already shows among the ring's.
        let (revision, kernel_share) = (link.revision(), link.kernel_share(wanted));
        let mut ready = link.ring_events(wanted, 0, self.kernel);
        let may_have_moved = || triggers & !ready & READABLE != 0 && link.channel.is_recalled();
        if self.kernel_is_eventful || kernel_share & WRITABLE != 0 || may_have_moved() {
            let Some(events) = link.outside_transit(revision, || self.kernel.events(ANY)) else {
                return Some(link.standing_events() & wanted).filter(|it| it & triggers != 0);
            };
            self.kernel_is_eventful = events & !WRITABLE != 0;
            link.note_kernel_events(events);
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

    #[inline(always)]
    pub fn look(&mut self) -> Option<Report> {
        let link = &*self.link;
        link.channel.prefetch();
        let (arrivals, congestions) = (link.channel.arrivals(), link.congestions());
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
        self.flagged.take_if(|_| !self.is_hot);
        !self.is_hot
    }
}

/// In an inner set.
impl Member {
    /// Any token makes the kernel's set readable, so it may watch only what would be reported. A
    /// socket in transit shows events that are not the connection's.
    fn exact_watch(&self) -> Option<Events> {
        let events = self.link.kernel_share(self.interest.0.events & ANY);
        (self.status == Status::Armed && !self.link.is_in_transit()).then_some(events)
    }

    fn note_watch(&mut self, watch: Option<Events>) {
        let before = std::mem::replace(&mut self.watched, watch);
        // An edge of the token's that was not taken yet goes with it.
        self.edges |= before.unwrap_or(0) & !watch.unwrap_or(0) & WRITABLE;
        self.kernel_is_eventful = true;
    }

    /// What a new member's token is to watch.
    pub fn first_watch(&mut self, is_inner: bool) -> Events {
        if is_inner {
            self.note_watch(self.exact_watch().or(Some(0)));
        }
        self.watched.unwrap_or(0)
    }

    /// Follows a change. Only arming it again can fail.
    pub fn rewatch(&mut self, set: RawFd, token: Token) -> Result<()> {
        let watch = self.exact_watch();
        let operation = match (self.watched, watch) {
            (watched, _) if watched == watch => return Ok(()),
            (None, _) => libc::EPOLL_CTL_ADD,
            // Otherwise it would still have errors to report.
            (_, None) => libc::EPOLL_CTL_DEL,
            _ => libc::EPOLL_CTL_MOD,
        };
        let event = token.watch(watch.unwrap_or(0));
        epoll_control(set, operation, self.kernel.0, event)?;
        self.note_watch(watch);
        Ok(())
    }

    /// Whether Linux would have woken the set's own waiters since the flag was raised for it.
    fn is_news(&self, now: Report) -> bool {
        self.flagged.is_none_or(|then| {
            now.events & !then.events != 0
                || now.events & READABLE != 0 && now.arrivals != then.arrivals
                || now.events & WRITABLE != 0 && now.congestions != then.congestions
        })
    }

    /// Gives `None` unless it is ready, and otherwise whether that is news.
    pub fn flag(&mut self) -> Option<bool> {
        let report = self.look();
        let is_news = report.map(|report| self.is_news(report));
        self.flagged = report;
        is_news
    }

    pub fn has_news(&mut self) -> bool {
        self.look().is_some_and(|report| self.is_news(report))
    }

    /// For a set that may be waited on where no hook is. Input stirs the flow by itself.
    pub fn call_watchdog(&self) {
        if self.interest.has(WRITABLE) || self.kernel_is_eventful {
            self.link.sink.open_outlook();
        }
    }

    /// `looks` counts the waits of ours that have seen to the set.
    pub fn outlook(&mut self, looks: u32, is_slept_on: bool) -> Outlook {
        let was_looked_at = std::mem::replace(&mut self.looks_seen, looks) != looks;
        let room = self.interest.0.events & WRITABLE & !self.link.kernel_share(WRITABLE);
        let awaits_room = self.link.ring_events(room, 0, self.kernel) & room != room;
        match self.has_news() {
            true if !was_looked_at && !is_slept_on => Outlook::Overlooked,
            true => Outlook::Open,
            false if awaits_room && self.status == Status::Armed => Outlook::Open,
            false => Outlook::Settled,
        }
    }
}
