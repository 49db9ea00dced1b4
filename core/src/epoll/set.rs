//! The user-level half of an epoll set: its borrowed members and which of them are ready.
//!
//! A member stays in the kernel's set under a token of ours, edge-triggered, so that whatever
//! happens to its kernel socket is noticed. Hot members are looked at directly on every pass. The
//! others are armed, and turn hot when their ring announces them.

use std::os::fd::RawFd;
use std::sync::Arc;

use slab::Slab;
use smallvec::SmallVec;

use super::echo::Echo;
use super::eviction::Eviction;
use super::hot::Hot;
use super::member::{Interest, Member, Report, Status};
use super::privacy::Privacy;
use super::ready_flag::ReadyFlag;
use super::rings::MemberRings;
use super::token::Token;
use crate::fd::{Descriptors, Handle, Tenant};
use crate::ring::AnyRing;
use crate::shm::{Doorbell, WaiterSlot};
use crate::socket::AnyLink;
use crate::stats::{WaitCounter, WaitSetStats};
use crate::sys::Result;
use crate::sys::clock::{Cycle, Moment};
use crate::sys::fork_family::Users;
use crate::sys::poll::{self, EpollEvent, READABLE};

/// Each event from the kernel is compared with them.
const MOST_ECHOES: usize = 64;
/// More than Linux lets sets nest. Another process can delete a set from one of ours unseen, so
/// what we know may have circles.
pub(super) const MOST_LEVELS: usize = 8;

pub type InnerSets = SmallVec<[Handle<EpollSet>; 2]>;

/// The calls of epoll_wait that we have seen on a set.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Waits {
    #[default]
    None,
    /// None could block, so the program spins or sleeps somewhere else.
    NonBlocking,
    Blocking,
}

#[derive(Default)]
pub struct EpollSet {
    pub(super) descriptors: Descriptors,
    pub(super) privacy: Privacy,
    /// Present once the set has been through a fork.
    pub(super) users: Option<Users>,
    pub(super) members: Slab<Member>,
    hot: Hot,
    /// The kernel gives them to the next wait.
    pub(super) echoes: Vec<Echo>,
    rings: MemberRings,
    pub(super) slot: WaiterSlot,
    /// The doorbells of the threads that sleep in our wait.
    sleepers: Vec<usize>,
    pub(super) eviction: Eviction,
    expects_member: bool,
    /// The kernel's events filled the last wait's array, so it is the members' turn.
    pub members_go_first: bool,
    /// When the kernel's set was last asked, if it had nothing.
    pub kernel_was_quiet: Option<Moment>,
    pub(super) waits: Waits,
    /// The sets that are nested in it, each with the number that it was added under.
    nested: Vec<(Handle<EpollSet>, RawFd)>,
    flag: ReadyFlag,
    /// Threads that sleep in a wait of ours of which it is an inner set.
    pub(super) outer_sleepers: u32,
    /// Counts the times that a wait of ours has seen to its members.
    pub(super) looks: u32,
    /// Present once it has had a member.
    stats: Option<WaitSetStats>,
}

/// After a panic it loses its members anyway, as their flows are given back.
impl Tenant for EpollSet {}

impl EpollSet {
    pub(super) fn new(descriptors: Descriptors, slot: WaiterSlot) -> Self {
        Self {
            descriptors,
            slot,
            ..Self::default()
        }
    }

    /// Called just before a fork. Holding a copy counts for nothing, as with a socket.
    pub fn prepare_to_share(&mut self) {
        let is_in_use = self.has_members()
            || self.expects_member
            || !self.eviction.in_kernel.is_empty()
            || !self.sleepers.is_empty()
            || self.privacy.is_exposed();
        if self.users.is_none() && self.privacy == Privacy::Private {
            self.users = Users::new().ok();
        }
        if let Some(users) = self.users.as_mut().filter(|_| is_in_use) {
            users.join();
        }
    }

    /// In a forked child. The members' links are the parent's, and must not be dropped.
    pub fn inherit(&mut self) {
        let mut fresh = Self::new(self.descriptors.inherited(), self.slot);
        // Without the list, the child's first use exposes the set.
        let is_exposed = self.privacy.is_exposed();
        fresh.users = self.users.take().filter(|_| !is_exposed);
        fresh.users.iter_mut().for_each(Users::inherit);
        fresh.privacy = match fresh.users {
            Some(_) if !self.has_members() && self.privacy != Privacy::Inherited => Privacy::Shared,
            _ => Privacy::Inherited,
        };
        fresh.nested = self.nested.clone();
        if self.is_inner() {
            fresh.flag = ReadyFlag::Closed;
        }
        std::mem::forget(std::mem::replace(self, fresh));
    }

    pub fn fd(&self) -> RawFd {
        self.descriptors.any()
    }

    /// Whether the set's users may have changed since [`super::control::review_users`].
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        self.privacy == Privacy::Inherited || self.users.as_ref().is_some_and(Users::has_news)
    }

    /// Whether it can have members. A shared set can again once its other users have gone.
    pub(super) fn check_private(&mut self) -> bool {
        let is_private = matches!(self.privacy, Privacy::Private | Privacy::Shared)
            && self.users.as_mut().is_none_or(Users::join_alone);
        if is_private {
            self.privacy = Privacy::Private;
        }
        is_private
    }

    #[inline]
    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    #[inline]
    pub fn rings(&self) -> impl Iterator<Item = &AnyRing> {
        self.rings.iter()
    }

    pub(super) fn add_member(&mut self, member: Member, fd: RawFd) -> usize {
        self.rings.add(member.link.channel.rings());
        let index = self.members.insert(member);
        match self.members.len() {
            1 => {}
            2 => self
                .members
                .iter()
                .for_each(|(_, it)| it.link.channel.ask_for_stamps()),
            _ => self.members[index].link.channel.ask_for_stamps(),
        }
        self.echoes.retain(|echo| echo.fd != fd);
        let _ = self.rewatch(index);
        self.mark_hot(index);
        self.take_over_waits();
        self.publish();
        index
    }

    fn publish(&mut self) {
        if let Some(&fd) = self.descriptors.first() {
            let stats = self.stats.get_or_insert_with(|| WaitSetStats::open(fd));
            stats.describe(fd, self.members.len());
        }
    }

    #[inline]
    pub fn count(&self, counter: WaitCounter) {
        self.stats.as_ref().inspect(|stats| stats.count(counter));
    }

    /// Brings threads out of the kernel's epoll_wait, and says whether all are out.
    pub(super) fn take_over_waits(&mut self) -> bool {
        self.expects_member = self.members.is_empty();
        self.eviction.begin(self.fd())
    }

    /// Whether a thread has to wait through us, and not in the kernel's epoll_wait. Evicting it
    /// later would make an inner set readable.
    #[inline]
    pub fn needs_our_wait(&self) -> bool {
        self.has_members() || self.expects_member || self.has_inner_sets() || self.is_inner()
    }

    pub(super) fn remove_member(&mut self, index: usize) -> Option<Status> {
        let member = self.members.try_remove(index)?;
        if member.is_hot {
            self.hot.retain(|hot| hot != index);
        }
        self.rings.remove(&member.link.channel.rings());
        if !self.has_members() {
            self.flag.close();
        }
        self.echoes
            .extend(member.echo().filter(|_| self.echoes.len() < MOST_ECHOES));
        self.publish();
        Some(member.status)
    }

    pub(super) fn relink_member(&mut self, index: usize, link: Arc<AnyLink>) {
        if self.members.contains(index) {
            self.rings.add(link.channel.rings());
            if self.members.len() > 1 {
                link.channel.ask_for_stamps();
            }
            let old = self.members[index].relink(link);
            self.rings.remove(&old.channel.rings());
            self.mark_hot(index);
        }
    }

    /// epoll_ctl's change to a member. With no interest it is deleted.
    #[inline]
    pub(super) fn change_member(&mut self, index: usize, interest: Option<Interest>) -> Result<()> {
        let member = &mut self.members[index];
        let before = member.status;
        match interest {
            Some(interest) => member.rearm(interest),
            None => member.status = Status::Deleted,
        }
        (self.rewatch(index)).inspect_err(|_| self.members[index].status = before)?;
        self.mark_hot(index);
        Ok(())
    }

    /// Has a member looked at again.
    pub fn mark_hot(&mut self, index: usize) {
        if let Some(member) = self.members.get_mut(index)
            && member.status == Status::Armed
        {
            member.idle_passes = 0;
            if !std::mem::replace(&mut member.is_hot, true) {
                self.hot.push(index);
            }
            if self.may_be_awaited_unseen() {
                let _ = self.rewatch(index);
                self.members[index].call_watchdog();
            }
            self.wake_sleepers();
        }
    }

    /// Takes our tokens out of what the kernel returned, and says how many events are left.
    #[inline]
    pub fn sift(&mut self, events: &mut [EpollEvent]) -> usize {
        let mut kept = 0;
        for position in 0..events.len() {
            let event = events[position];
            match Token::of(event) {
                None if self.privacy == Privacy::Private
                    && self.echoes.iter().any(|echo| echo.is(event)) => {}
                None => {
                    events[kept] = event;
                    kept += 1;
                }
                Some(Token::EVICTOR) => self.end_eviction_if_over(),
                // A stale one would keep the set's own waiters awake.
                Some(Token::READY_FLAG) if self.flag.is_high() => _ = self.update_flag(),
                Some(Token(index)) => {
                    if let Some(member) = self.members.get_mut(index) {
                        member.note_kernel_edge(event.events);
                        self.mark_hot(index);
                    }
                }
            }
        }
        self.echoes.clear();
        kept
    }

    #[inline(always)]
    pub fn has_announcements(&self) -> bool {
        self.rings.have_announcements()
    }

    /// How many members a pass looks at.
    #[inline]
    pub fn hot_members(&self) -> usize {
        self.hot.len()
    }

    /// Whether it is known that no member is ready.
    #[inline]
    pub fn is_quiet(&mut self) -> bool {
        !self.rings().any(AnyRing::needs_dispatch)
            && match self.hot.only() {
                Some(index) => !self.members[index].is_due(),
                None => !(self.hot.iter()).any(|index| self.members[index].is_due()),
            }
    }

    /// Reports the one member that can be ready, if it is. Gives `None` if [`Self::harvest`] has to.
    #[inline(always)]
    pub fn harvest_one(&mut self, events: &mut [EpollEvent]) -> Option<usize> {
        let has_announcements = || self.rings.have_announcements();
        (self.hot)
            .harvest_one((&mut self.members, self.slot), events, has_announcements)
            .inspect(|&count| self.rewatch_fired(count))
    }

    /// Finds the one member that can be ready, if it is. [`Self::report_only`] may follow, as long
    /// as the set stays locked.
    #[inline(always)]
    pub(super) fn find_only(&mut self) -> Option<(usize, Report)> {
        if self.has_inner_sets() || self.rings().any(AnyRing::is_polled) {
            return None;
        }
        let index = self.hot.only()?;
        let report = self.members[index].look()?;
        // Another that was ready before it has been announced by now.
        (!self.has_announcements()).then_some((index, report))
    }

    #[inline(always)]
    pub(super) fn report_only(&mut self, (index, report): (usize, Report)) -> EpollEvent {
        let event = self.members[index].take_event(report);
        self.hot.end_turn();
        self.rewatch_fired(1);
        event
    }

    /// Fills `events` from the kernel's set without waiting. [`Self::sift`] has to follow.
    #[inline(always)]
    pub(super) fn ask_kernel(&mut self, events: &mut [EpollEvent]) -> Result<usize> {
        let asked = Moment::now();
        let taken = poll::epoll_take(self.fd(), events)?;
        // A spin with the set locked could not watch its inner sets.
        self.kernel_was_quiet = (taken == 0 && !self.has_inner_sets()).then_some(asked);
        self.looks = self.looks.wrapping_add(1);
        Ok(taken)
    }

    /// Reports ready members, in the order in which they became so, and returns how many. The pass
    /// `began` before announcements were dispatched.
    #[inline]
    pub fn harvest(&mut self, events: &mut [EpollEvent], began: Cycle) -> usize {
        let count = (self.hot).harvest_several((&mut self.members, self.slot), events, began);
        self.rewatch_fired(count);
        count
    }

    fn arm_members(&mut self) {
        (self.hot).retain(|index| !self.members[index].cool(self.slot));
    }

    /// Arms every member and enters a sleeper, unless a member turns out to be ready.
    pub fn prepare_to_sleep(&mut self, doorbell: &Doorbell) -> bool {
        self.arm_members();
        if self.hot.len() == 0 {
            self.sleepers.push(doorbell.number());
        }
        self.hot.len() == 0
    }

    pub(super) fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(Doorbell::ring_own);
    }

    pub fn remove_sleeper(&mut self, doorbell: &Doorbell) {
        self.sleepers
            .retain(|&sleeper| sleeper != doorbell.number());
    }

    pub(super) fn is_slept_on(&self) -> bool {
        self.descriptors.waiters > 0
    }

    #[inline]
    pub(super) fn may_be_awaited_unseen(&self) -> bool {
        self.is_inner() || self.waits != Waits::Blocking
    }

    pub(super) fn end_eviction_if_over(&mut self) {
        self.eviction.end_if_over(self.fd());
    }
}

/// As an outer set.
impl EpollSet {
    #[inline]
    pub(super) fn has_inner_sets(&self) -> bool {
        !self.nested.is_empty()
    }

    pub(super) fn inner_sets(&self) -> InnerSets {
        self.nested.iter().map(|&(set, _)| set).collect()
    }

    /// Called after the kernel has added `inner` to it.
    pub(super) fn nest(&mut self, inner: (Handle<EpollSet>, RawFd)) {
        self.unnest(|known| known == inner);
        self.nested.push(inner);
        self.wake_sleepers();
        self.eviction.begin(self.fd());
    }

    pub(super) fn unnest(&mut self, is_gone: impl Fn((Handle<EpollSet>, RawFd)) -> bool) {
        self.nested.retain(|&known| !is_gone(known));
    }
}

/// As an inner set.
impl EpollSet {
    /// Whether it is, or has been, nested or polled.
    #[inline]
    pub(super) fn is_inner(&self) -> bool {
        self.flag.is_wanted()
    }

    pub(super) fn become_inner(&mut self) {
        if !self.is_inner() {
            self.flag = ReadyFlag::Closed;
            for index in Vec::from_iter(self.members.iter().map(|(index, _)| index)) {
                let _ = self.rewatch(index);
                self.mark_hot(index);
            }
            self.eviction.begin(self.fd());
        }
    }

    #[inline]
    pub fn rewatch(&mut self, index: usize) -> Result<()> {
        match self.is_inner() && self.members.contains(index) {
            true => self.members[index].rewatch(self.descriptors.any(), Token(index)),
            false => Ok(()),
        }
    }

    /// Follows a pass that has `reported` that many members.
    #[inline(always)]
    fn rewatch_fired(&mut self, reported: usize) {
        if reported > 0 && self.is_inner() {
            self.rewatch_hot();
        }
    }

    #[inline(never)]
    fn rewatch_hot(&mut self) {
        for index in self.hot.iter() {
            let _ = self.members[index].rewatch(self.descriptors.any(), Token(index));
        }
    }

    /// Makes the flag show whether a member is ready, and says whether that has made an edge.
    #[inline(never)]
    pub(super) fn update_flag(&mut self) -> Result<bool> {
        self.looks = self.looks.wrapping_add(1);
        let has_news = self.hot.flag((&mut self.members, self.slot));
        let is_edge = has_news.is_some_and(|has_news| has_news || !self.flag.is_high());
        if is_edge {
            (self.flag).raise(self.descriptors.any(), Token::READY_FLAG.event(READABLE))?;
        } else if has_news.is_none() {
            self.flag.lower();
        }
        Ok(is_edge)
    }

    pub(super) fn add_outer_sleeper(&mut self, doorbell: &Doorbell) {
        self.outer_sleepers += 1;
        self.arm_members();
        self.sleepers.push(doorbell.number());
    }

    pub(super) fn remove_outer_sleeper(&mut self, doorbell: &Doorbell) {
        self.outer_sleepers -= 1;
        self.remove_sleeper(doorbell);
    }
}
