//! A UDP socket, and its sources coming and going.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::destination::Destination;
use super::drops::Drops;
use super::dst_entry::{DstEntry, LastOutput};
use super::memberships::Multicast;
use super::options::Options;
use super::poll_timer::KernelPollTimer;
use super::senders::Senders;
use super::source::RxSource;
use super::take_back;
use crate::config;
use crate::handover::{
    Attention, Backoff, PendingError, Refusal, Release, Retry, Schedule, SourceAction, SourcePhase,
    Unread,
};
use crate::host::{self, Rules};
use crate::ring::Transport;
use crate::ring::local::{InheritedChannel, LocalChannel, Pairing};
use crate::ring::nic::LateOriginals;
use crate::shm::{ProcessToken, ReaderPhase};
use crate::socket::base::{Activity, Base};
use crate::socket::link::Link;
use crate::stats::{Reason, SocketCounter};
use crate::sys::clock::Moment;
use crate::sys::poll::READABLE;
use crate::sys::{lock, network, side_stack};

/// Every receive looks at each source.
pub(super) const MOST_SOURCES: usize = 64;

pub struct Datagram {
    pub base: Base,
    pub(in crate::socket) multicast: Multicast,
    /// IPV6_MTU, which cannot be read back.
    pub(super) v6_mtu: Option<u32>,
    pub(super) flows: Flows,
    pub(super) drops: Drops,
}

/// Where a datagram is read from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Source(usize),
    Kernel,
}

/// What a forked child starts afresh.
#[derive(Default)]
pub(super) struct Flows {
    /// Oldest first.
    pub sources: Vec<RxSource>,
    /// The parent's local sources, until a forked child first uses the socket.
    pub inherited: Vec<InheritedChannel>,
    pub options: Option<Arc<Options>>,
    /// Counts give-backs, so that work begun before one is not finished after it.
    pub revision: u64,
    /// That of the host's rules when it first asked for them, since its last give-back.
    pub generation: Option<u64>,
    pub senders: Senders,
    /// Shows the service thread that the socket is still open, without its lock.
    pub life: Option<Arc<()>>,
    pub late_originals: Option<LateOriginals>,
    pub has_sent: bool,
    /// Only a socket that is read through us may have datagrams taken from the kernel.
    pub has_received: bool,
    /// Before that counts again, once an eager socket has been left unread.
    pub receives_owed: u32,
    pub receive_backoff: Backoff,
    /// While an eager socket lacks a ring that it could have.
    pub schedule: Option<Schedule>,
    pub pairings: Vec<(Pairing, Backoff)>,
    /// The interfaces for which the service thread is installing steering rules.
    pub steering_asked: Vec<u32>,
    /// Joins that the service thread has yet to follow.
    pub joins_awaited: u32,
    /// Where the datagram lies that the program has peeked at.
    pub peeked: Option<Place>,
    /// The source whose turn it is.
    pub turn: usize,
    pub poll_timer: KernelPollTimer,

    pub routes: IndexMap<Destination, DstEntry, FxBuildHasher>,
    /// It has to go whenever a route or the options change.
    pub last_output: Option<LastOutput>,
    /// How many of those there have been. It tells the last one's entry from any that takes its place.
    pub look_ups: u64,
    /// Sends are counted here first, so that a quiet socket pays for no route.
    pub send_backoff: Backoff,
    /// Searches for a route that find none get only a small share of the time.
    pub next_search: Moment,
    /// When the service thread next comes to renew the routes.
    pub tending: Option<Moment>,
    pub errors_checked: Moment,
    /// The last send had MSG_MORE.
    pub is_unfinished: bool,
}

pub(super) fn first_backoff() -> Backoff {
    Backoff::after(config::current().borrow_after)
}

impl Flows {
    fn new() -> Self {
        Self {
            receive_backoff: first_backoff(),
            send_backoff: first_backoff(),
            ..Self::default()
        }
    }

    /// A datagram that has been peeked at is still the next. This source's has gone to the kernel socket.
    fn remove_source(&mut self, position: usize) {
        self.sources.remove(position);
        self.peeked = self.peeked.and_then(|place| match place {
            Place::Source(peeked) if peeked == position => self.place_of_taken_back(),
            Place::Source(peeked) if peeked > position => Some(Place::Source(peeked - 1)),
            _ => Some(place),
        });
    }

    /// The kernel socket, unless that may hold newer datagrams of a source that is still to be read.
    pub fn place_of_taken_back(&self) -> Option<Place> {
        let is_draining = |source: &RxSource| source.ending().is_some() && source.has_datagram();
        (!self.sources.iter().any(is_draining)).then_some(Place::Kernel)
    }

    /// Whether there is no pairing or give-back to move on.
    #[inline(always)]
    pub fn is_steady(&self) -> bool {
        self.pairings.is_empty() && self.sources.iter().all(RxSource::is_steady)
    }
}

impl Datagram {
    pub fn new(base: Base) -> Self {
        Self {
            base,
            multicast: Multicast::default(),
            v6_mtu: None,
            flows: Flows::new(),
            drops: Drops::default(),
        }
    }

    /// Whether it may have anything to give back.
    pub fn is_used(&self) -> bool {
        self.flows.has_sent || self.flows.has_received || self.flows.options.is_some()
    }

    #[inline]
    pub(super) fn note_receive(&mut self) {
        self.flows.receives_owed = self.flows.receives_owed.saturating_sub(1);
        if !self.flows.has_received && self.flows.receives_owed == 0 {
            self.flows.has_received = true;
            self.hurry_after(Retry::Later);
        }
    }

    /// The channel that it reads from, if there is just one.
    #[inline]
    pub fn local_channel(&self) -> Option<&LocalChannel> {
        match &self.flows.sources[..] {
            [only] => only.channel(),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn options(&mut self) -> &Arc<Options> {
        if self.flows.options.is_none() {
            self.read_options();
        }
        self.flows.options.as_ref().expect("just read")
    }

    #[cold]
    fn read_options(&mut self) {
        let kernel = self.base.kernel();
        (self.base).set_addresses(kernel.local_address(), kernel.peer_address());
        self.base.modes.read_blocking(kernel);
        self.flows.last_output = None;
        let is_volunteered = self.base.wishes.is_volunteered();
        self.flows.options = Some(Arc::new(Options::of(kernel, is_volunteered)));
        self.count_kernel_drops();
    }

    pub(super) fn count_kernel_drops(&mut self) {
        let gather = || {
            self.flows
                .sources
                .iter()
                .for_each(|source| source.queue.poll_all())
        };
        if self.drops.are_reported {
            self.drops
                .ask_kernel(self.base.kernel(), || side_stack::run_inside(gather));
        }
    }

    /// Whether anything may be borrowed, with the options as they are now.
    pub(super) fn check_borrowable(&mut self) -> Result<Arc<Options>, Reason> {
        self.base.kernel_only().map_or(Ok(()), Err)?;
        self.base.check_holders()?;
        if self.options().local.port() == 0 {
            self.read_options();
        }
        if let Some(obstacle) = self.options().obstacle {
            self.base.status.blame(Reason::SocketOption, obstacle);
        }
        match self.options() {
            // Routes and rings are those of the calling thread's namespace.
            options if options.namespace != network::namespace() => Err(Reason::NoNicRing),
            options if options.local.port() == 0 => Err(Reason::NotBusy),
            options if options.obstacle.is_some() => Err(Reason::SocketOption),
            options => Ok(Arc::clone(options)),
        }
    }

    /// Whatever is borrowed under them is given back when they change.
    pub(super) fn host_rules(&mut self) -> Rules {
        let rules = host::rules(self.options().namespace);
        self.flows.generation.get_or_insert(rules.generation);
        rules
    }

    pub fn is_on_any_ring(&self) -> bool {
        self.base.is_driven() || self.uses_nic()
    }

    pub fn uses_nic(&self) -> bool {
        self.flows
            .sources
            .iter()
            .any(|source| source.channel().is_none())
            || self
                .flows
                .routes
                .values()
                .any(|entry| entry.path().is_some())
    }

    /// Shows the ring that carries any of the socket's flows, or else `reason`.
    pub(super) fn show_path_or(&mut self, reason: Reason) {
        let by_source = self.flows.sources.iter().find_map(RxSource::path);
        let path = by_source.or_else(|| self.flows.routes.values().find_map(DstEntry::path));
        let was_driven = self.base.is_driven();
        self.base.set_path(path.ok_or(reason));
        if !was_driven && self.base.is_driven() && self.base.holding().is_shared() {
            let driven = (self.base.become_driver()).and_then(|()| self.check_options());
            (driven.err())
                .inspect(|&reason| self.give_back(Refusal::new(reason, Retry::Soon).into()));
        }
    }

    /// Another holder may have connected it or set an option, while this process was not its driver.
    fn check_options(&self) -> Result<(), Reason> {
        let is_outdated = |known: &Options| {
            *known != Options::of(self.base.kernel(), self.base.wishes.is_volunteered())
        };
        match self.base.holding().is_shared()
            && self.flows.options.as_deref().is_some_and(is_outdated)
        {
            true => Err(Reason::SharedWithProcess),
            false => Ok(()),
        }
    }

    /// Counts what has not fitted, which a program that does not read would never get to.
    pub fn count_drops(&self) {
        for source in &self.flows.sources {
            source.count_drops(&self.base.status);
        }
    }

    /// The watchdog's visit.
    pub(in crate::socket) fn attend(&mut self, is_busy: bool) -> Attention {
        if (self.flows.sources.iter()).all(|source| source.phase.is_closed()) {
            return self.attend_orphans(is_busy);
        }
        let attention = self
            .base
            .attend(is_busy, Activity::Receiving, Moment::now());
        if let Attention::Neglected(pause) = attention {
            // While its rules are still installed, no newer datagram can get there first.
            self.flows
                .sources
                .iter()
                .for_each(|source| take_back::pass_on_backlog(source, self.base.kernel()));
            let release = Release::for_now(Reason::Unread, Unread::Keep);
            if self.base.wishes.is_eager {
                // A publisher may never read, and its sending stays.
                self.close_sources(|_| Some(release));
                self.flows.has_received = false;
                self.flows.receives_owed = Schedule::calls_owed_after(pause);
            } else {
                self.give_back(release);
                self.flows.receive_backoff.hold(pause);
                self.flows.send_backoff.hold(pause);
            }
        }
        attention
    }

    /// What a NIC ring or a dead sender has left may go to the kernel socket once that is empty:
    /// until then it would get behind newer datagrams, and the socket is readable anyway.
    fn attend_orphans(&mut self, is_busy: bool) -> Attention {
        let has_leftovers = |source: &RxSource| {
            let view = source.view(false);
            view.is_orphan && view.has_unread
        };
        if !self.flows.sources.iter().any(has_leftovers) {
            return self.base.unwatch();
        }
        match self
            .base
            .attend(is_busy, Activity::GivenBack, Moment::now())
        {
            Attention::Neglected(_) if self.base.kernel().events(READABLE) & READABLE == 0 => {
                let release = Release::for_now(Reason::Unread, Unread::HandOver);
                self.close_sources(|source| has_leftovers(source).then_some(release));
                self.base.unwatch()
            }
            attention => attention,
        }
    }

    /// Called once in a while. Frees the pages of queues that have had no datagram since.
    pub fn shrink_if_idle(&self) {
        self.flows.sources.iter().for_each(RxSource::shrink_if_idle);
    }

    /// What SO_MEMINFO lacks: the bytes that wait on rings, and the datagrams that did not fit.
    /// The second wraps.
    pub fn ring_memory(&self) -> (usize, u32) {
        (self.flows.sources.iter()).for_each(|source| source.queue.poll_all());
        self.count_drops();
        let unread = self
            .flows
            .sources
            .iter()
            .map(|source| source.queue.unread());
        let stats = self.base.status.stats.as_ref();
        let drops = stats.map_or(0, |stats| stats.get(SocketCounter::DroppedQueueFull)) as u32;
        (unread.sum(), drops.wrapping_sub(self.drops.diverted()))
    }

    pub(super) fn add_source(&mut self, source: RxSource) -> Result<(), Refusal> {
        if self.flows.sources.len() >= MOST_SOURCES {
            return Err(Reason::OutOfResources.into());
        }
        let was_driven = self.base.is_driven();
        source
            .channel()
            .inspect(|channel| channel.transport.on_drive());
        self.flows.sources.push(source);
        self.relink();
        let mut driven = self.base.begin_driving();
        if driven.is_ok() && !was_driven {
            driven = self.check_options().map_err(Refusal::from);
        }
        driven.inspect_err(|&refusal| self.give_back(refusal.into()))
    }

    pub(super) fn relink(&mut self) {
        let sources = self.flows.sources.iter();
        let queues: Vec<_> = sources.map(|source| source.queue.clone()).collect();
        let link = (!queues.is_empty()).then(|| Link::new(queues, self.base.sink()) as _);
        self.base.set_link(link);
    }

    pub(in crate::socket) fn give_back(&mut self, release: Release) {
        let flows = &mut self.flows;
        self.base.note_retry(release.refusal());
        flows.revision += 1;
        (flows.generation, flows.senders, flows.joins_awaited) = Default::default();
        flows.pairings.clear();
        flows.receive_backoff.put_off(Retry::Later);
        if !flows.routes.is_empty() {
            flows.send_backoff.put_off(Retry::Later);
        }
        flows.routes.clear();
        flows.last_output = None;
        self.close_sources(|_| Some(release));
        self.flows.options = None;
        self.show_path_or(release.reason);
        self.hurry_after(Retry::Later);
    }

    /// Has the service thread try again, if the socket is eager.
    pub(super) fn hurry_after(&mut self, retry: Retry) {
        if self.base.is_hurried() && self.flows.schedule.is_none() {
            let (mut pause, now) = (Backoff::default(), Moment::now());
            pause.put_off(retry);
            let schedule = self.flows.schedule.insert(Schedule::new(now));
            schedule.put_off(pause.calls_left(), now);
            self.base.wake_by(schedule.due(), now);
        }
    }

    /// The service thread counts a backlog through a descriptor, without the socket's lock.
    pub(in crate::socket) fn before_descriptor_goes(&self) {
        let is_awaited = |source: &&RxSource| source.phase == SourcePhase::Pending;
        for source in self.flows.sources.iter().filter(is_awaited) {
            (source.claim).end(Refusal::STARTING);
        }
    }

    /// Closes the sources whose claim or partner has ended, and moves the closed ones on.
    pub(in crate::socket) fn look(&mut self) {
        self.close_sources(|source| source.ending().map(Release::from));
    }

    pub(super) fn close_sources(&mut self, ending: impl Fn(&RxSource) -> Option<Release>) {
        side_stack::run_inside(|| self.close_and_drain(ending));
    }

    fn close_and_drain(&mut self, ending: impl Fn(&RxSource) -> Option<Release>) {
        let (now, kernel) = (Moment::now(), self.base.kernel());
        let (mut last, mut met_error, mut late) = (None, None, None);
        let was_diverting = self.diverts();
        for source in &mut self.flows.sources {
            let Some(release) = ending(source) else {
                continue;
            };
            if !source.phase.is_closed() {
                // First, so that the recovery from a panic in it tries again.
                source.claim.end(release.refusal());
                late = lock(&source.claim.late_originals).take().or(late);
                source.phase.close(release.unread, now);
                let can_send = !self.flows.is_unfinished && kernel.0 >= 0;
                let close =
                    |channel| take_back::close(channel, can_send.then_some(kernel), release.unread);
                met_error = source.channel().and_then(close).or(met_error);
                last = Some(release);
            } else if release.unread == Unread::Close {
                (source.channel()).inspect(|channel| channel.close(ReaderPhase::Discarding));
            }
            source.phase.close(release.unread, now);
        }
        self.retire_filter(was_diverting, late, now);
        let (before, mut position) = (self.flows.sources.len(), 0);
        while let Some(source) = self.flows.sources.get_mut(position) {
            if drain(source, &self.base, now) {
                position += 1;
            } else {
                self.drops.add(source.take_unreported_drops());
                self.flows.remove_source(position);
            }
        }
        if self.flows.sources.len() != before {
            self.relink();
        }
        if let Some(error) = met_error.filter(|_| !self.base.may_have_error()) {
            self.base.set_error(PendingError::Held(error));
        }
        if let Some(release) = last {
            self.flows.receive_backoff.put_off(release.retry);
            self.show_path_or(release.reason);
            self.hurry_after(release.retry);
        }
        let deadlines = (self.flows.sources.iter()).filter_map(|source| source.phase.deadline());
        let turn = (self.flows.schedule.filter(|_| self.base.is_hurried())).and_then(|it| it.due());
        let filter_ends = self.flows.late_originals.as_ref().map(|late| late.until);
        self.base
            .wake_by(deadlines.chain(turn).chain(filter_ends).min(), now);
    }

    fn book_pause(&self, limit: impl Fn(&RxSource) -> Option<Duration>) -> Option<Duration> {
        self.flows.sources.iter().find_map(|source| {
            let limit = limit(source)?;
            let partner = source.channel()?.transport.responsiveness();
            partner.book_pause(limit)
        })
    }

    pub(in crate::socket) fn settling_pause(&self) -> Option<Duration> {
        let is_awaited = |source: &RxSource| source.phase.deadline().map(|_| Duration::MAX);
        self.book_pause(|source| source.phase.grace().or_else(|| is_awaited(source)))
    }

    #[inline]
    pub(in crate::socket) fn grace_pause(&self) -> Option<Duration> {
        self.book_pause(|source| source.phase.grace())
    }

    pub(in crate::socket) fn abandon_flows(&mut self) -> bool {
        let parents = mem::ManuallyDrop::new(mem::replace(&mut self.flows, Flows::new()));
        let channels = parents
            .sources
            .iter()
            .filter_map(|source| source.channel()?.inherit());
        let older = parents
            .inherited
            .iter()
            .filter_map(InheritedChannel::inherit);
        self.flows.inherited = channels.chain(older).collect();
        !parents.sources.is_empty()
    }

    /// Ends the borrows that this process has inherited, and says whether there were any.
    pub(in crate::socket) fn take_back_inherited(&mut self, driver: Option<ProcessToken>) -> bool {
        let channels = mem::take(&mut self.flows.inherited);
        let was_driven = channels.iter().any(|channel| channel.is_driven_by(driver));
        for channel in channels {
            take_back::close_inherited(&channel, self.base.kernel());
        }
        was_driven
    }
}

/// Does what a closed source's phase asks for, and says whether the source stays.
fn drain(source: &mut RxSource, base: &Base, now: Moment) -> bool {
    while source.phase.is_closed() {
        let view = source.view(base.holding().is_shared());
        match (source.phase.look(&view, now), source.channel()) {
            (None, Some(channel)) if channel.incoming().is_frozen() => {
                channel.note_recall();
                break;
            }
            (None, _) => break,
            (Some(SourceAction::PassToKernel { may_drop }), _) => {
                let dropped = take_back::pass_to_kernel(source, base.kernel(), may_drop);
                base.status.count(SocketCounter::DroppedUnread, dropped);
            }
            (Some(SourceAction::NoteSilence), channel) => {
                channel.inspect(|channel| channel.transport.responsiveness().set_silent(true));
            }
            (Some(SourceAction::Remove), channel) => {
                source.count_drops(&base.status);
                channel.inspect(|channel| channel.detach());
                return false;
            }
        }
    }
    true
}
