//! A socket's registrations in epoll sets.
//!
//! A borrow lifts each into a member of the set's user-level half, and a give-back restores it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use super::epoll_set::{EpollSet, Privacy};
use super::give_back::Stranded;
use super::link::AnyLink;
use super::member::{Interest, Status, Token};
use super::pool::{Handle, Locked};
use super::state::Socket;
use super::table::{self, SOCKETS};
use super::transfer::seen_in;
use crate::stats::Reason;
use crate::sys::fork_family::Users;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{EpollEvent, epoll_control};
use crate::sys::{Errno, Result, lock, proc};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Kernel,
    Lifted(usize),
    /// A one-shot that fired while lifted. In the kernel it would still report errors.
    Withheld,
}

pub(super) struct Registration {
    set: Handle<EpollSet>,
    fd: RawFd,
    interest: Interest,
    place: Place,
}

impl Registration {
    pub fn forget_number(&mut self, fd: RawFd) {
        if self.fd == fd {
            self.fd = -1;
        }
    }

    /// Fails with EAGAIN for a one-shot whose state cannot be learnt now.
    fn lift(&mut self, link: &Arc<AnyLink>, is_rearmed: bool) -> Result<()> {
        let operation = if self.place == Place::Withheld {
            EPOLL_CTL_ADD
        } else {
            EPOLL_CTL_MOD
        };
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
        let watch = Token(set.members.vacant_key()).watch();
        epoll_control(set.fd(), operation, self.fd, watch)?;
        let index = set.add_member(Arc::clone(link), self.fd, self.interest);
        if is_rearmed {
            set.members[index].rearm(self.interest);
        } else if has_fired {
            set.members[index].status = Status::Fired;
        }
        members.push((self.set, index));
        self.place = Place::Lifted(index);
        Ok(())
    }

    /// The answer holds while the set stays locked and no thread is in the kernel's epoll_wait.
    fn ask_if_fired(&self, set: &mut EpollSet) -> Result<bool> {
        let inode = KernelSocket(self.fd).inode()?;
        let set_fd = set.fd();
        let ask = || proc::has_one_shot_fired(set_fd, self.fd, inode);
        set.take_over_waits()
            .then(ask)
            .flatten()
            .ok_or(Errno::AGAIN)
    }

    /// Returns whether the program still has this registration.
    fn restore(&mut self) -> bool {
        let (Place::Lifted(index), Some(mut set)) = (self.place, self.set.lock()) else {
            return matches!(self.place, Place::Kernel | Place::Withheld);
        };
        // A forked child has no members, and takes the registration as it was asked for.
        let status = set.remove_member(index).unwrap_or(Status::Armed);
        let operation = if status == Status::Armed {
            EPOLL_CTL_MOD
        } else {
            EPOLL_CTL_DEL
        };
        let _ = epoll_control(set.fd(), operation, self.fd, self.interest.0);
        self.place = if status == Status::Armed {
            Place::Kernel
        } else {
            Place::Withheld
        };
        status != Status::Deleted
    }

    /// epoll_ctl on a member needs no system call.
    fn control_member(&mut self, index: usize, operation: c_int, interest: Interest) -> Result<()> {
        let mut set = self.set.lock().ok_or(Errno::BADF)?;
        let member = set.members.get_mut(index).ok_or(Errno::NOENT)?;
        match (operation, member.status) {
            (EPOLL_CTL_ADD, Status::Armed | Status::Fired) => return Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, Status::Deleted) => return Err(Errno::NOENT),
            (EPOLL_CTL_DEL, _) => member.status = Status::Deleted,
            _ => {
                self.interest = interest;
                member.rearm(interest);
                set.stir(index);
            }
        }
        Ok(())
    }
}

/// epoll_ctl, where `call` is the program's own. `event` is `None` if it passed a null pointer.
pub fn control(
    _: &HookGuard,
    [set_fd, fd]: [RawFd; 2],
    operation: c_int,
    event: Option<EpollEvent>,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    settle(set_fd);
    let set = table::epoll_set(set_fd).map(|set| (set.handle(), set.privacy, set.users.is_some()));
    let interest = match (operation, event) {
        (EPOLL_CTL_DEL, _) => Interest(EpollEvent { events: 0, u64: 0 }),
        (EPOLL_CTL_ADD | EPOLL_CTL_MOD, Some(event)) => Interest(event),
        _ => return call(),
    };
    let Some(mut socket) = table::socket(fd) else {
        return call().inspect(|()| expose(fd));
    };
    socket.claim();
    if set.is_some_and(|(_, _, is_forked)| is_forked) {
        socket.mark_registration_edit();
    }
    let privacy = match set {
        Some((_, privacy, _)) if !interest.is_exclusive() => privacy,
        _ => Privacy::Exposed,
    };
    if privacy == Privacy::Shared && socket.is_borrowed() {
        socket = (socket.hand_back(Reason::EpollUse, Stranded::Keep)).ok_or(Errno::BADF)?;
    } else if !matches!(privacy, Privacy::Private | Privacy::Shared) {
        socket.pin(Reason::EpollUse);
        socket = (socket.hand_back(Reason::EpollUse, Stranded::Keep)).ok_or(Errno::BADF)?;
    }
    match set {
        Some((set, ..)) => socket.control(set, fd, operation, interest, call),
        None => call(),
    }
}

/// Called when the set `fd`, if it is one, can be waited on other than through our epoll_wait.
pub fn expose(fd: RawFd) {
    let Some(mut set) = table::epoll_set(fd).filter(|set| set.privacy != Privacy::Exposed) else {
        return;
    };
    set.privacy = Privacy::Exposed;
    set.users.iter_mut().for_each(Users::take_news);
    withdraw_members(set);
}

fn withdraw_members(set: Locked<EpollSet>) {
    let handle = set.handle();
    drop(set);
    for mut socket in SOCKETS.each() {
        if socket
            .registrations
            .iter()
            .any(|registration| registration.set == handle)
        {
            socket.claim();
            if let Some(mut socket) = socket.hand_back(Reason::EpollUse, Stranded::Keep)
                && !socket.is_borrowed()
            {
                // The process that lifted them may have ended without restoring them.
                socket.restore_registrations();
            }
        }
    }
}

/// Called before each use of the set `fd`. While two processes use one, it has no user-level half.
pub fn settle(fd: RawFd) {
    let Some(mut set) = table::epoll_set(fd).filter(|set| set.is_unsettled()) else {
        return;
    };
    let Some(users) = &mut set.users else {
        drop(set);
        return expose(fd);
    };
    users.take_news();
    if set.privacy == Privacy::Exposed || set.check_private() {
        return;
    }
    set.privacy = Privacy::Shared;
    let handle = set.handle();
    withdraw_members(set);
    if let Some(mut set) = handle.lock() {
        set.check_private();
    }
}

impl Socket {
    fn control(
        &mut self,
        set: Handle<EpollSet>,
        fd: RawFd,
        operation: c_int,
        interest: Interest,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let position =
            (self.registrations.iter()).position(|known| known.set == set && known.fd == fd);
        match position.map(|position| &mut self.registrations[position]) {
            Some(
                known @ &mut Registration {
                    place: Place::Lifted(index),
                    ..
                },
            ) => {
                return known.control_member(index, operation, interest);
            }
            Some(Registration {
                place: Place::Withheld,
                ..
            }) => match operation {
                EPOLL_CTL_ADD => return Err(Errno::EXIST),
                EPOLL_CTL_MOD => {
                    let set = set.lock().ok_or(Errno::BADF)?;
                    epoll_control(set.fd(), EPOLL_CTL_ADD, fd, interest.0)?;
                }
                _ => {}
            },
            _ => call()?,
        }
        if let Some(position) = position {
            self.note_registered_waits();
            self.registrations.swap_remove(position);
        }
        if operation == EPOLL_CTL_DEL || self.pinned.is_some() && !self.is_borrowed() {
            return Ok(());
        }
        self.registrations
            .retain(|known| known.set.lock().is_some());
        let mut registration = Registration {
            set,
            fd,
            interest,
            place: Place::Kernel,
        };
        let lifted = self.any_link().map(|link| registration.lift(&link, true));
        self.registrations.push(registration);
        match lifted {
            Some(Ok(())) => self.switch_receiving(),
            Some(Err(_)) => self.pin(Reason::EpollUse),
            None => {}
        }
        Ok(())
    }

    /// A registration is evidence once its set has been waited on through us.
    pub(super) fn note_registered_waits(&mut self) {
        for known in &self.registrations {
            if known.set.lock().is_some_and(|set| set.has_been_waited_on) {
                self.evidence.note_wait(seen_in(known.interest.0.events));
            }
        }
    }

    pub(super) fn is_registered_as(&self, fd: RawFd) -> bool {
        self.registrations.iter().any(|registration| {
            let is_deleted = |set: &EpollSet| match registration.place {
                Place::Lifted(index) => set
                    .members
                    .get(index)
                    .is_some_and(|member| member.status == Status::Deleted),
                _ => false,
            };
            registration.fd == fd && registration.set.lock().is_some_and(|set| !is_deleted(&set))
        })
    }

    /// Drops the deleted members that name `fd`, while the number still means this socket.
    pub(super) fn drop_deleted_members(&mut self, fd: RawFd) {
        self.registrations
            .retain(|registration| registration.fd != fd || registration.restore());
    }

    pub(super) fn check_registrations(&mut self) -> std::result::Result<(), Reason> {
        let mut all_private = !self.has_foreign_registration_edit();
        self.registrations.retain(|registration| {
            let is_private = registration.set.lock().map(|mut set| set.check_private());
            all_private &= is_private != Some(false);
            is_private.is_some()
        });
        all_private.then_some(()).ok_or(Reason::EpollUse)
    }

    /// Asking the kernel whether a one-shot has fired is slow, and most are soon armed again,
    /// which lifts them. So they are left out unless `with_one_shots`.
    pub(super) fn lift_registrations(&mut self, with_one_shots: bool) {
        let Some(link) = self.any_link() else {
            return;
        };
        let mut due = self
            .registrations
            .iter_mut()
            .filter(|known| match known.place {
                Place::Kernel => with_one_shots || !known.interest.is_one_shot(),
                Place::Lifted(_) => false,
                Place::Withheld => true,
            });
        if due.any(|known| !matches!(known.lift(&link, false), Ok(()) | Err(Errno::AGAIN))) {
            self.pin(Reason::EpollUse);
        }
    }

    pub(super) fn relink_registrations(&self, link: Arc<AnyLink>) {
        for registration in &self.registrations {
            if let (Place::Lifted(index), Some(mut set)) =
                (registration.place, registration.set.lock())
            {
                set.relink_member(index, Arc::clone(&link));
            }
        }
    }

    pub(super) fn are_registrations_lifted(&self) -> bool {
        (self.registrations.iter())
            .all(|known| known.place != Place::Kernel || known.set.lock().is_none())
    }

    pub(super) fn restore_registrations(&mut self) {
        if let Some(link) = self.any_link() {
            lock(&link.sink.members).clear();
        }
        self.registrations.retain(Registration::restore);
    }
}
