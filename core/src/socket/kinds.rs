//! A socket of any kind, and the waits that its kind must not make while it is locked.

use std::os::fd::RawFd;
use std::time::Duration;

use super::base::Base;
use super::datagram::{Datagram, eager as eager_datagram, evict_driver};
use super::holders;
use super::send_stamps;
use super::stream::{Origin, Stream, eager as eager_stream};
use crate::fd::table::{self, Mark};
use crate::fd::{self, Direction, Index, Locked, Pool, Tenant};
use crate::handover::{Attention, JoinStep, Release, Unread};
use crate::proto::Protocol;
use crate::ring::local::LocalChannel;
use crate::shm::ProcessToken;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::{Errno, hook_guard, panic};

pub static SOCKETS: Pool<Socket> = Pool::new();
pub static SOCKET_AT: Index<Socket> = Index::new();

pub enum Socket {
    Listener(Base),
    Stream(Stream),
    Datagram(Datagram),
}

impl Socket {
    pub fn track(fd: RawFd, protocol: Protocol, origin: Origin) -> Locked<Self> {
        let mut socket = SOCKETS.insert(|handle| {
            let new = |reason| {
                let mut base = Base::new(handle.erased(), fd, protocol, reason);
                base.list();
                base
            };
            match protocol {
                Protocol::Tcp => Self::Stream(Stream::new(new(Reason::NotConnected), origin)),
                Protocol::Udp => Self::Datagram(Datagram::new(new(Reason::NotBusy))),
            }
        });
        Self::enter(&mut socket, fd);
        socket
    }

    /// Lets `fd`, one of its descriptors, lead to it.
    pub fn enter(socket: &mut Locked<Self>, fd: RawFd) {
        SOCKET_AT.set(fd, Some(socket));
        socket.base().mark(fd);
    }

    pub fn remove_descriptor(&mut self, fd: RawFd) {
        table::mark(fd, Mark::Unknown);
        SOCKET_AT.set(fd, None);
        if let Self::Datagram(datagram) = self {
            datagram.before_descriptor_goes();
        }
        let base = self.base();
        base.descriptors.remove(fd);
        if let (Some(stats), Some(&first)) = (&base.status.stats, base.descriptors.first()) {
            stats.set_fd(first);
        }
        base.link().inspect(|link| link.revise());
    }

    pub fn become_listener(socket: &mut Locked<Self>) {
        socket.replace_with(|socket| match socket {
            Self::Stream(stream) if !stream.base.is_borrowed() => {
                let mut base = stream.base;
                base.set_addresses(base.kernel().local_address(), None);
                base.keep_on_kernel(Reason::Listening);
                base.set_path(Err(Reason::Listening));
                Self::Listener(base)
            }
            other => other,
        });
    }

    #[inline(always)]
    pub fn base(&mut self) -> &mut Base {
        match self {
            Self::Listener(base)
            | Self::Stream(Stream { base, .. })
            | Self::Datagram(Datagram { base, .. }) => base,
        }
    }

    /// Begins to give every flow back. Whoever needs that to be over calls [`settle`].
    pub fn give_back(&mut self, release: Release) {
        let base = self.base();
        base.note_retry(release.refusal());
        // A held error's members must not outlast the socket, or hide it from another waiter.
        if !base.is_borrowed() && base.link().is_some() {
            base.restore_registrations();
            send_stamps::lift_after(base, Duration::ZERO);
        }
        match self {
            Self::Listener(_) => {}
            Self::Stream(stream) => stream.give_back(release),
            Self::Datagram(datagram) => datagram.give_back(release),
        }
    }

    /// Its one channel on the local ring, if that is all that it has.
    #[inline]
    pub fn local_channel(&self) -> Option<&LocalChannel> {
        match self {
            Self::Listener(_) => None,
            Self::Stream(stream) => stream.local_channel(),
            Self::Datagram(datagram) => datagram.local_channel(),
        }
    }

    /// Moves on whatever is under way.
    pub fn look(&mut self) {
        match self {
            Self::Listener(_) => {}
            Self::Stream(stream) => stream.look(),
            Self::Datagram(datagram) => datagram.look(),
        }
    }

    /// Has an eager socket borrowed as it stands now.
    pub fn hurry(&mut self) {
        let is_hurried = self.base().is_hurried();
        match self {
            Self::Stream(stream) if is_hurried => eager_stream::hurry(stream),
            Self::Datagram(datagram) if is_hurried => eager_datagram::hurry(datagram),
            _ => {}
        }
    }

    /// Whether its next call would find it on a ring.
    pub fn is_on_ring(&self) -> bool {
        match self {
            Self::Listener(_) => false,
            Self::Stream(stream) => stream.handover.is_on_ring(),
            Self::Datagram(datagram) => eager_datagram::is_on_ring(datagram),
        }
    }

    fn is_on_nic(&self) -> bool {
        match self {
            Self::Listener(_) => false,
            Self::Stream(stream) => stream.is_on_nic(),
            Self::Datagram(datagram) => datagram.uses_nic(),
        }
    }

    /// Also undoes what other threads have borrowed or cached while it was unlocked.
    fn keep_giving_back(&mut self, release: Release) {
        match self {
            Self::Stream(stream) if stream.handover.is_leaving() || !stream.is_active() => {
                stream.look()
            }
            // Asking the closed sources for more again would renew their deadlines.
            Self::Datagram(_) => self.give_back(release.refusal().into()),
            _ => self.give_back(release),
        }
    }

    /// Called after an epoll_ctl.
    pub fn on_lifted(&mut self) {
        if let Self::Stream(stream) = self {
            stream.on_lifted();
        }
    }

    /// How long to sleep before the next look, while a give-back's caller has to wait.
    pub fn settling_pause(&self) -> Option<Duration> {
        match self {
            Self::Listener(_) => None,
            Self::Stream(stream) => stream.settling_pause(),
            Self::Datagram(datagram) => datagram.settling_pause(),
        }
    }

    /// The same for any call, while bytes are between a ring and the kernel socket. The partner's
    /// budget bounds these pauses, however many flows it has.
    #[inline]
    pub fn grace_pause(&self) -> Option<Duration> {
        match self {
            Self::Listener(_) => None,
            Self::Stream(stream) => stream.grace_pause(),
            Self::Datagram(datagram) => datagram.grace_pause(),
        }
    }

    #[inline(always)]
    pub fn is_in_transit(&self) -> bool {
        matches!(self, Self::Stream(stream) if stream.handover.is_in_transit())
    }

    /// Cheaply rules out a [`Self::grace_pause`] for a busy stream.
    #[inline(always)]
    pub fn is_steady(&self) -> bool {
        matches!(self, Self::Stream(stream) if stream.is_steady())
    }

    /// The pending error, if a call in this direction has to report it now.
    #[inline]
    pub fn take_error(&mut self, direction: Direction) -> Option<Errno> {
        match self {
            Self::Stream(stream) => stream.take_error(direction),
            _ => (self.base().may_have_error()).then(|| self.base().take_error())?,
        }
    }

    #[inline]
    pub fn count_on_kernel(&mut self, direction: Direction, bytes: usize) {
        match self {
            Self::Stream(stream) => stream.count_on_kernel(direction, bytes),
            _ => self.base().count_on_kernel(direction, bytes),
        }
    }

    /// Lists an inherited socket in this process's stats.
    pub fn list(&mut self) {
        if let (true, Self::Datagram(datagram)) = (self.base().list(), self) {
            datagram.multicast.list(datagram.base.handle.number());
        }
    }

    /// Called after one of its descriptors has been closed.
    pub fn renew_locks(&mut self) {
        if !self.base().renew_locks() {
            self.give_back(Release::for_good(Reason::OutOfResources, Unread::Keep));
        }
    }

    /// Called just before a fork, with every socket locked.
    pub fn prepare_to_fork(&mut self) {
        self.base().note_fork();
        self.base().restore_disarmed_registrations();
        self.prepare_to_share();
    }

    /// Called before another process gets a copy.
    pub fn prepare_to_share(&mut self) {
        if self.base().prepare_to_share() {
            self.renew_locks();
        }
        if let Self::Stream(stream) = self {
            stream.follow_switch();
        }
    }

    /// Our close may then not be the last, and must not discard what a late partner has yet to return.
    pub fn prepare_to_pass_on(&mut self) {
        if self.base().link().is_some() {
            self.prepare_to_share();
        }
    }

    /// In a forked child.
    pub fn inherit(&mut self) {
        let was_active = self.abandon_rings();
        self.base().inherit(was_active);
    }

    fn take_back_inherited(&mut self, driver: Option<ProcessToken>) -> bool {
        match self {
            Self::Listener(_) => driver.is_none(),
            Self::Stream(stream) => stream.take_back_inherited(driver),
            Self::Datagram(datagram) => datagram.take_back_inherited(driver) || driver.is_none(),
        }
    }

    /// Forgets its rings without a word to them, and says whether it had or was seeking any.
    fn abandon_rings(&mut self) -> bool {
        match self {
            Self::Listener(_) => false,
            Self::Stream(stream) => stream.abandon_path(),
            Self::Datagram(datagram) => datagram.abandon_flows(),
        }
    }
}

impl Tenant for Socket {
    /// If a ring had its bytes, nobody knows how many have moved.
    #[cold]
    fn distrust(&mut self) {
        if !self.base().is_borrowed() && !matches!(self, Self::Stream(it) if it.is_active()) {
            return;
        }
        let was_borrowed = self.base().is_borrowed();
        self.base().keep_on_kernel(Reason::InternalError);
        let release = Release::for_good(Reason::InternalError, Unread::Reset);
        let has_survived = panic::survives(|| self.give_back(release));
        // The guardian's answer will end a transit.
        if !has_survived || self.base().is_borrowed() && !self.is_in_transit() {
            self.abandon_rings();
            panic::survives(|| self.base().set_link(None));
            self.base().set_path(Err(Reason::InternalError));
        }
        if let (true, Self::Stream(stream)) = (was_borrowed, self) {
            stream.reset_after_panic();
        }
    }

    fn on_visit(&mut self, is_busy: bool) -> Attention {
        match self {
            Self::Listener(base) => base.unwatch(),
            Self::Stream(stream) => stream.attend(is_busy),
            Self::Datagram(datagram) => datagram.attend(is_busy),
        }
    }

    /// Yields to other users first.
    fn on_event(&mut self) {
        if let Some(release) = self.base().requested.take() {
            self.prepare_to_pass_on();
            self.give_back(release);
        }
        let base = self.base();
        if base.is_driven()
            && let Some(reason) = base.kernel_only().or_else(|| base.check_sole_user().err())
        {
            let unread = match (base.has_other_user(), &self) {
                (false, _) => Unread::Keep,
                // A group's datagrams would keep the other user waiting.
                (true, Self::Datagram(_)) => Unread::Leave,
                (true, _) => Unread::HandOver,
            };
            self.give_back(Release::for_now(reason, unread));
        }
        if hook_guard::is_service() && self.base().take_lane_change() && self.is_on_nic() {
            self.give_back(Release::for_now(Reason::RingStarting, Unread::Keep));
        }
        self.look();
        send_stamps::lift(self.base());
        let has_turns = self.base().is_hurried() && hook_guard::is_service();
        match self {
            Self::Stream(stream) if has_turns => eager_stream::take_turn(stream),
            Self::Datagram(datagram) if has_turns => eager_datagram::take_turn(datagram),
            _ => {}
        }
    }
}

/// Locks the socket `fd` for a call that depends on the state of its flows.
#[inline(always)]
pub fn in_use(fd: RawFd) -> Option<Locked<Socket>> {
    join(SOCKET_AT.lock(fd)?)
}

/// Makes this process a user of the socket. Gives `None` if that was closed meanwhile.
#[inline(always)]
pub fn join(mut socket: Locked<Socket>) -> Option<Locked<Socket>> {
    match socket.base().holding().has_joined() {
        true => await_transit(socket),
        false => await_driver(socket),
    }
}

/// Waits, unlocked, while the kernel socket is being parked or rebuilt. Gives `None` if it was
/// closed meanwhile.
#[inline(always)]
pub fn await_transit(socket: Locked<Socket>) -> Option<Locked<Socket>> {
    match socket.is_in_transit() {
        true => await_returning_bytes(socket),
        false => Some(socket),
    }
}

/// Bytes on their way from a ring to the kernel socket would show on neither.
#[inline(never)]
pub fn await_returning_bytes(mut socket: Locked<Socket>) -> Option<Locked<Socket>> {
    while let Some(time) = socket.grace_pause() {
        socket = fd::pause(socket, time)?;
        socket.look();
    }
    Some(socket)
}

#[cold]
fn await_driver(mut socket: Locked<Socket>) -> Option<Locked<Socket>> {
    socket.list();
    while !socket.base().holding().has_joined() {
        let (driver, now) = (socket.base().begin_join(), Moment::now());
        let is_late = socket.base().holding().has_lost_patience(now);
        let is_blocked = driver.is_some_and(|driver| !holders::note_lateness(driver, is_late, now))
            || !socket.take_back_inherited(driver);
        match (socket.base().join(is_blocked, now), &mut *socket) {
            (JoinStep::Wait(time), _) => socket = fd::pause(socket, time)?,
            (JoinStep::Reset, Socket::Stream(stream)) => stream.base.kernel().reset(),
            (JoinStep::Reset, Socket::Datagram(datagram)) => evict_driver(datagram),
            (JoinStep::Joined, Socket::Stream(stream)) => stream.reset_if_orphaned(),
            _ => {}
        }
    }
    if socket.base().may_have_error() {
        socket.base().show_error();
    }
    socket.look();
    socket.hurry();
    await_returning_bytes(socket)
}

/// Gives every flow back and waits, unlocked, until that has done what `release` asks. Gives `None`
/// if the socket was closed meanwhile.
pub fn settle(mut socket: Locked<Socket>, release: Release) -> Option<Locked<Socket>> {
    socket.give_back(release);
    await_settling(socket, release)
}

fn await_settling(mut socket: Locked<Socket>, release: Release) -> Option<Locked<Socket>> {
    while let Some(time) = socket.settling_pause() {
        socket.base().settlers += 1;
        socket = fd::pause(socket, time)?;
        socket.base().settlers -= 1;
        socket.keep_giving_back(release);
    }
    Some(socket)
}

/// Gives back each socket that `concerns` us, and then settles them, so that their waits overlap.
pub fn give_back_each(
    concerns: impl Fn(&mut Socket) -> bool,
    release: impl Fn(&mut Socket) -> Release,
) {
    let begin = |mut socket: Locked<Socket>| {
        let mut socket = concerns(&mut socket).then(|| join(socket))??;
        let release = release(&mut socket);
        socket.give_back(release);
        Some((socket.handle(), release))
    };
    let begun: Vec<_> = SOCKETS.each().filter_map(begin).collect();
    for (handle, release) in begun {
        if let Some(mut socket) = handle.lock() {
            socket.keep_giving_back(release);
            await_settling(socket, release);
        }
    }
    crate::ring::nic::remove_overdue_rules();
}
