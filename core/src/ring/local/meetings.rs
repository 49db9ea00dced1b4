//! The partners that this process has lately shaken hands with, and the arenas that it got.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::channel::LocalChannel;
use super::partner::LocalRing;
use crate::shm::arena::Arena;
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;
use crate::sys::sock_diag::Inquirer;

/// How long a handshake vouches for the partner's user, who may give that identity up unseen.
const TERM: Duration = Duration::from_secs(1);
const MOST_MEETINGS: usize = 32;

static MEETINGS: PerProcess<Mutex<Meetings>> = PerProcess::new();
/// Or offers, which can outlast them.
static HAS_ANY: AtomicBool = AtomicBool::new(false);

/// One end's view of the connections to a port of this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRole {
    pub port: u16,
    pub is_client: bool,
}

#[derive(Clone)]
pub(super) struct Meeting {
    pub service: PortRole,
    pub ring: Weak<LocalRing>,
    pub arena: Arc<Arena>,
    /// Of its queues, and what our socket asked for.
    pub capacity: usize,
    pub wanted_capacity: usize,
    pub until: Moment,
}

/// One connection's offers, each with the end of its meeting.
pub(super) type Offered = Mutex<Vec<(LocalChannel, Moment)>>;

#[derive(Default)]
pub(super) struct Meetings {
    /// Oldest first.
    all: Vec<Meeting>,
    offered: Vec<Weak<Offered>>,
    pub inquirer: Option<Inquirer>,
}

impl Meetings {
    /// Newest first.
    pub fn of(&self, service: PortRole, now: Moment) -> impl Iterator<Item = &Meeting> {
        (self.all.iter().rev())
            .filter(move |it| it.service == service && now < it.until && !it.arena.is_forked())
    }

    /// Returns the one that is left over.
    pub fn keep(&mut self, inquirer: Inquirer) -> Option<Inquirer> {
        match self.all.is_empty() {
            true => Some(inquirer),
            false => self.inquirer.replace(inquirer),
        }
    }

    /// Has them withdrawn in time, even if their socket falls silent.
    pub fn watch(&mut self, offered: &Arc<Offered>) {
        self.offered.retain(|it| it.strong_count() > 0);
        self.offered.push(Arc::downgrade(offered));
    }
}

pub(super) fn with<T>(work: impl FnOnce(&mut Meetings) -> T) -> T {
    work(&mut lock(MEETINGS.get()))
}

#[inline]
pub fn has_met_any() -> bool {
    HAS_ANY.load(Relaxed)
}

pub(super) fn remember(service: PortRole, first: &LocalChannel, wanted: usize, checked: Moment) {
    let meeting = Meeting {
        service,
        ring: Arc::downgrade(&first.transport.ring),
        arena: Arc::clone(first.transport.queues.slot().arena()),
        capacity: first.capacity(),
        wanted_capacity: wanted,
        until: checked + TERM,
    };
    let _oldest = with(|meetings| {
        meetings.all.push(meeting);
        HAS_ANY.store(true, Relaxed);
        (meetings.all.len() > MOST_MEETINGS).then(|| meetings.all.remove(0))
    });
}

/// Ends the meetings that are `over`.
fn end(over: impl Fn(&Meeting) -> bool) {
    let _ended = with(|meetings| {
        let ended = Vec::from_iter(meetings.all.extract_if(.., |it| over(it)));
        let is_last = meetings.all.is_empty();
        let has_offers = meetings.offered.iter().any(|it| it.strong_count() > 0);
        HAS_ANY.store(!is_last || has_offers, Relaxed);
        (ended, meetings.inquirer.take_if(|_| is_last))
    });
}

pub fn forget(service: PortRole) {
    end(|it| it.service == service);
}

/// Unmaps every arena that has no flow, which a fork or mlockall would otherwise find.
pub fn forget_all() {
    has_met_any().then(|| expire(None));
}

/// Ends whatever does not last beyond `now`, or else everything.
pub(super) fn expire(now: Option<Moment>) {
    let is_over = |until| now.is_none_or(|now| now >= until);
    let watched = with(|meetings| meetings.offered.clone());
    for offered in watched.iter().filter_map(Weak::upgrade) {
        let mut left = lock(&offered);
        left.retain(|(_, until)| !is_over(*until));
        let is_spent = left.is_empty();
        drop(left);
        if is_spent {
            with(|meetings| {
                meetings
                    .offered
                    .retain(|it| it.as_ptr() != Arc::as_ptr(&offered))
            });
        }
    }
    end(|it| is_over(it.until));
}
