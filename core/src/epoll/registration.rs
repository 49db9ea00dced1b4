//! A socket's registrations in epoll sets.
//!
//! A borrow lifts each into a member of the set's user-level half, and a give-back restores it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use smallvec::SmallVec;

use super::member::{Interest, Member, Outlook, Status};
use super::set::{EpollSet, Waits};
use super::token::Token;
use crate::fd::{Handle, Locked};
use crate::handover::Backlog;
use crate::socket::AnyLink;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{ANY, BROKEN, EpollEvent, Events, READABLE, epoll_control};
use crate::sys::{Errno, Result, lock, proc};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Kernel,
    Lifted(usize),
    /// A one-shot that fired while lifted. In the kernel it would still report errors.
    Withheld,
}

struct Registration {
    set: Handle<EpollSet>,
    fd: RawFd,
    interest: Interest,
    place: Place,
}

fn has_fired(in_kernel: EpollEvent) -> bool {
    in_kernel.events & (ANY | BROKEN) == 0
}

impl Registration {
    /// Fails with EAGAIN for a one-shot whose state cannot be learnt now.
    fn lift(&mut self, link: &Arc<AnyLink>, is_rearmed: bool) -> Result<()> {
        // The sink learns of the member before anyone can arm it.
        let mut members = lock(&link.sink.members);
        let Some(mut set) = self.set.lock() else {
            return Ok(());
        };
        let has_fired = match self.place {
            Place::Kernel if self.interest.is_one_shot() && !is_rearmed => {
                self.ask_if_fired(&mut set)?
            }
            place => place == Place::Withheld,
        };
        let mut member = Member::new(Arc::clone(link), self.fd, self.interest);
        if is_rearmed {
            member.rearm(self.interest);
        } else if has_fired {
            member.status = Status::Fired;
        }
        let watch = Token(set.members.vacant_key()).watch(member.first_watch(set.is_inner()));
        match self.place {
            Place::Withheld => epoll_control(set.fd(), EPOLL_CTL_ADD, self.fd, watch)?,
            _ => self.replace(&set, watch)?,
        }
        let index = set.add_member(member, self.fd);
        members.push((self.set, index));
        self.place = Place::Lifted(index);
        Ok(())
    }

    /// Changes what the kernel has. A token is never exclusive: Linux promises only that at least
    /// one waiter wakes.
    fn replace(&self, set: &EpollSet, event: EpollEvent) -> Result<()> {
        let control = |operation, event| epoll_control(set.fd(), operation, self.fd, event);
        if !self.interest.is_exclusive() {
            return control(EPOLL_CTL_MOD, event);
        }
        control(EPOLL_CTL_DEL, event)?;
        control(EPOLL_CTL_ADD, event).inspect_err(|_| _ = control(EPOLL_CTL_ADD, self.interest.0))
    }

    /// The answer holds while the set stays locked and no thread is in the kernel's epoll_wait.
    fn ask_if_fired(&self, set: &mut EpollSet) -> Result<bool> {
        let inode = KernelSocket(self.fd).inode()?;
        let set_fd = set.fd();
        let ask = || {
            Some(has_fired(
                *proc::registrations_in(set_fd)?.get(&(self.fd, inode))?,
            ))
        };
        let answer = set.take_over_waits().then(ask).flatten();
        answer.ok_or(Errno::AGAIN)
    }

    /// Returns whether the program still has this registration.
    fn restore(&mut self) -> bool {
        let (Place::Lifted(index), Some(mut set)) = (self.place, self.set.lock()) else {
            return matches!(self.place, Place::Kernel | Place::Withheld);
        };
        // A forked child has no members. If it cannot reconcile, it takes the registration as it was.
        let status = set.remove_member(index).unwrap_or(Status::Armed);
        if status == Status::Armed {
            // An inner set has no token during a transit.
            if self.replace(&set, self.interest.0) == Err(Errno::NOENT) {
                let _ = epoll_control(set.fd(), EPOLL_CTL_ADD, self.fd, self.interest.0);
            }
            self.place = Place::Kernel;
        } else {
            let _ = epoll_control(set.fd(), EPOLL_CTL_DEL, self.fd, self.interest.0);
            self.place = Place::Withheld;
        }
        status != Status::Deleted
    }

    /// Follows what other holders of the set have made of it, and says whether it is still there.
    fn reconcile(&mut self, in_kernel: Option<EpollEvent>) -> bool {
        match (in_kernel, self.place) {
            (Some(event), _) if Token::of(event).is_some() => {
                (self.set.lock()).inspect(|set| _ = self.replace(set, self.interest.0));
            }
            // Another thread may have changed it since.
            (Some(event), place) if has_fired(event) || place == Place::Kernel => {}
            (Some(event), _) => self.interest = Interest(event),
            (None, Place::Lifted(_)) => {
                self.place = Place::Withheld;
                return self.interest.is_one_shot();
            }
            (None, _) => return true,
        }
        self.place = Place::Kernel;
        true
    }

    /// epoll_ctl on a member needs no system call, except in an inner set.
    #[inline]
    fn control_member(
        &mut self,
        set: &mut EpollSet,
        index: usize,
        operation: c_int,
        interest: Interest,
    ) -> Result<()> {
        let member = set.members.get(index).ok_or(Errno::NOENT)?;
        match (operation, member.status) {
            (EPOLL_CTL_ADD, Status::Armed | Status::Fired) => Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, Status::Deleted) => Err(Errno::NOENT),
            (EPOLL_CTL_MOD, _) if self.interest.is_exclusive() => Err(Errno::INVAL),
            (EPOLL_CTL_DEL, _) => set.change_member(index, None),
            _ => (set.change_member(index, Some(interest))).map(|()| self.interest = interest),
        }
    }
}

#[derive(Default)]
pub struct Registrations(SmallVec<[Registration; 1]>);

impl Registrations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The events of one in `set` that reports with `data`, and stays armed when it has.
    pub fn reporting_as(&self, set: Handle<EpollSet>, data: u64) -> Option<Events> {
        let is_it = |known: &Registration| known.set == set && { known.interest.0.u64 } == data;
        let found = (self.0.iter()).find(|known| is_it(known) && !known.interest.is_one_shot());
        found.map(|known| known.interest.0.events)
    }

    pub(super) fn are_in(&self, set: Handle<EpollSet>) -> bool {
        self.0.iter().any(|known| known.set == set)
    }

    fn position(&self, set: Handle<EpollSet>, fd: RawFd) -> Option<usize> {
        (self.0.iter()).position(|known| known.set == set && known.fd == fd)
    }

    /// Makes the change on a member. Gives `None` if there is none, and [`Self::change`] is next.
    #[inline]
    pub(super) fn change_member(
        &mut self,
        (mut set, fd): (Locked<EpollSet>, RawFd),
        operation: c_int,
        interest: Interest,
    ) -> Option<Result<()>> {
        let position = self.position(set.handle(), fd)?;
        let Place::Lifted(index) = self.0[position].place else {
            return None;
        };
        Some(self.0[position].control_member(&mut set, index, operation, interest))
    }

    /// Has the kernel make the change, and forgets the registration as it was. If there is a `muted`
    /// event, the kernel gets that, and [`Self::add`] has to lift it.
    pub(super) fn change(
        &mut self,
        (set, fd): (Handle<EpollSet>, RawFd),
        operation: c_int,
        (interest, muted): (Interest, Option<EpollEvent>),
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let position = self.position(set, fd);
        if let (Some(_), Some(mut set)) = (position, set.lock()) {
            set.echoes.retain(|echo| echo.fd != fd);
        }
        let control = |operation| {
            let set = set.lock().ok_or(Errno::BADF)?;
            epoll_control(set.fd(), operation, fd, muted.unwrap_or(interest.0))
        };
        match (position.map(|position| self.0[position].place), operation) {
            (Some(Place::Withheld), EPOLL_CTL_ADD) => return Err(Errno::EXIST),
            (Some(Place::Withheld), EPOLL_CTL_MOD) => control(EPOLL_CTL_ADD)?,
            (Some(Place::Withheld), _) => {}
            _ if muted.is_some() => control(operation)?,
            _ => call()?,
        }
        position.map(|position| self.0.swap_remove(position));
        Ok(())
    }

    /// Records one that the kernel has just taken. Fails if it cannot be lifted onto `link`.
    pub(super) fn add(
        &mut self,
        (set, fd): (Handle<EpollSet>, RawFd),
        interest: Interest,
        link: Option<&Arc<AnyLink>>,
    ) -> Result<()> {
        self.0.retain(|known| known.set.lock().is_some());
        let mut registration = Registration {
            set,
            fd,
            interest,
            place: Place::Kernel,
        };
        let lifted = link.map_or(Ok(()), |link| registration.lift(link, true));
        if let (Err(_), Some(set)) = (lifted, set.lock()) {
            let _ = registration.replace(&set, interest.0);
        }
        self.0.push(registration);
        lifted
    }

    /// The events that sets which have been waited on through us watch for. A set that has been
    /// closed counts too: some programs make one for each wait.
    pub fn awaited(&self) -> Events {
        let is_awaited =
            |known: &&Registration| known.set.lock().is_none_or(|set| set.waits > Waits::None);
        (self.0.iter().filter(is_awaited)).fold(0, |all, known| all | known.interest.0.events)
    }

    /// What its members know of unread input.
    pub fn watch_input(&self, is_busy: bool) -> Backlog {
        let mut backlog = Backlog::default();
        for known in self
            .0
            .iter()
            .filter(|known| known.interest.0.events & READABLE != 0)
        {
            if let (Place::Lifted(index), Some(mut set)) = (known.place, known.set.lock())
                && let is_slept_on = set.is_slept_on()
                && let has_outer_sleeper = set.outer_sleepers > 0
                && let Some(member) = set
                    .members
                    .get_mut(index)
                    .filter(|it| it.status != Status::Deleted)
            {
                backlog.is_queueing = is_busy;
                backlog.is_awaited |=
                    is_slept_on && member.is_due() || has_outer_sleeper && member.has_news();
                backlog.has_had_edge |= is_slept_on || has_outer_sleeper;
            }
        }
        backlog
    }

    /// The worst among its members of sets that may be waited on where no hook is.
    pub fn outlook(&self) -> Outlook {
        let of = |known: &Registration| {
            let Place::Lifted(index) = known.place else {
                return None;
            };
            let mut set = known.set.lock().filter(|set| set.may_be_awaited_unseen())?;
            let (looks, is_slept_on) = (set.looks, set.is_slept_on() || set.outer_sleepers > 0);
            Some(set.members.get_mut(index)?.outlook(looks, is_slept_on))
        };
        self.0
            .iter()
            .filter_map(of)
            .fold(Outlook::Settled, Ord::max)
    }

    pub fn name(&self, fd: RawFd) -> bool {
        self.0.iter().any(|registration| {
            let is_deleted = |set: &EpollSet| match registration.place {
                Place::Lifted(index) => {
                    (set.members.get(index)).is_some_and(|member| member.status == Status::Deleted)
                }
                _ => false,
            };
            registration.fd == fd && registration.set.lock().is_some_and(|set| !is_deleted(&set))
        })
    }

    /// Drops the deleted members that name `fd`, while the number still means this socket.
    pub fn drop_deleted_members(&mut self, fd: RawFd) {
        self.0.retain(|known| known.fd != fd || known.restore());
    }

    /// A child gets no members, and so could not tell which have been deleted or have fired.
    pub fn restore_disarmed(&mut self, link: Option<&Arc<AnyLink>>) {
        self.0.retain(|known| {
            let is_disarmed = |index| {
                let set = known.set.lock();
                set.is_some_and(|set| {
                    set.members
                        .get(index)
                        .is_some_and(|it| it.status != Status::Armed)
                })
            };
            !matches!(known.place, Place::Lifted(index) if is_disarmed(index)) || known.restore()
        });
        let is_lifted = |&(set, index): &_| {
            (self.0.iter()).any(|known| known.set == set && known.place == Place::Lifted(index))
        };
        link.inspect(|link| lock(&link.sink.members).retain(is_lifted));
    }

    /// For a socket with no members. `in_kernel` gives what `set` has under a number.
    pub(super) fn reconcile(
        &mut self,
        set: Handle<EpollSet>,
        in_kernel: impl Fn(RawFd) -> Option<EpollEvent>,
    ) {
        (self.0).retain(|known| known.set != set || known.reconcile(in_kernel(known.fd)));
    }

    /// The number means another file now.
    pub fn forget_number(&mut self, fd: RawFd) {
        (self.0.iter_mut().filter(|known| known.fd == fd)).for_each(|known| known.fd = -1);
    }

    /// Whether every set can have members.
    pub fn check_private(&mut self) -> bool {
        let mut all_private = true;
        self.0.retain(|registration| {
            let is_private = registration.set.lock().map(|mut set| set.check_private());
            all_private &= is_private != Some(false);
            is_private.is_some()
        });
        all_private
    }

    /// Asking the kernel whether a one-shot has fired is slow, and most are soon armed again,
    /// which lifts them. So they are left out unless `with_one_shots`.
    pub fn lift(&mut self, link: &Arc<AnyLink>, with_one_shots: bool) -> Result<()> {
        let mut due = self.0.iter_mut().filter(|known| match known.place {
            Place::Kernel => with_one_shots || !known.interest.is_one_shot(),
            Place::Lifted(_) => false,
            Place::Withheld => true,
        });
        due.try_for_each(|known| match known.lift(link, false) {
            Err(Errno::AGAIN) => Ok(()),
            outcome => outcome,
        })
    }

    pub fn relink(&self, link: &Arc<AnyLink>) {
        for known in &self.0 {
            if let (Place::Lifted(index), Some(mut set)) = (known.place, known.set.lock()) {
                set.relink_member(index, Arc::clone(link));
            }
        }
    }

    pub fn are_lifted(&self) -> bool {
        (self.0.iter()).all(|known| known.place != Place::Kernel || known.set.lock().is_none())
    }

    pub fn restore(&mut self, link: Option<&Arc<AnyLink>>) {
        if let Some(link) = link {
            lock(&link.sink.members).clear();
        }
        self.0.retain(Registration::restore);
    }
}
