//! This process's standing among those that hold a socket.

use super::Base;
use crate::handover::{Holding, JoinStep, PendingError, Refusal, Retry};
use crate::proto::Protocol;
use crate::service;
use crate::shm::ProcessToken;
use crate::socket::ban;
use crate::socket::holders::{Holders, Title};
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// Who has to know when the socket's registrations change.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Edits {
    /// No fork has copied our record of them. A holder that came another way has sets of its own.
    Private,
    Unmarked,
    /// Other holders have been told that this process changes them.
    Marked,
}

pub(in crate::socket) struct Sharing {
    holding: Holding,
    pub title: Title,
    edits: Edits,
}

impl Default for Sharing {
    fn default() -> Self {
        Self {
            holding: Holding::Alone,
            title: Title::Own,
            edits: Edits::Private,
        }
    }
}

impl Sharing {
    /// In a forked child.
    pub(super) fn inherit(&mut self) {
        self.title.inherit();
        (self.holding, self.edits) = (Holding::Idle, Edits::Unmarked);
    }
}

impl Base {
    /// For a socket that another process or program has made.
    pub(in crate::socket) fn shared(mut self) -> Self {
        self.sharing.holding = Holding::Idle;
        self
    }

    #[inline]
    pub fn holding(&self) -> Holding {
        self.sharing.holding
    }

    pub(super) fn holders(&self) -> Option<Holders> {
        self.sharing
            .holding
            .is_shared()
            .then(|| Holders(self.kernel()))
    }

    pub(in crate::socket) fn check_sole_user(&self) -> Result<(), Reason> {
        let checked = self.holders().map_or(Ok(()), Holders::check_sole_user);
        checked.inspect_err(|_| self.error_queue.iter().for_each(|it| it.forget_numbers()))
    }

    pub(in crate::socket) fn has_other_user(&self) -> bool {
        self.holders().is_some_and(Holders::have_other_user)
    }

    /// Whether only this process's hooks use the socket and wait on it.
    pub(in crate::socket) fn check_holders(&mut self) -> Result<(), Reason> {
        if let Some(found) = ban::io_uring_use() {
            self.status.blame(Reason::IoUring, found.name());
        }
        ban::check()?;
        if service::is_forbidden() {
            self.status.blame(Reason::OutOfResources, "RLIMIT_NPROC");
            return Err(Reason::OutOfResources);
        }
        if !self.is_kernel_only() {
            self.sharing
                .title
                .change_to(Title::Own, Holders(self.kernel()));
        }
        self.check_sole_user()?;
        let relatives = self
            .holders()
            .filter(|_| self.sharing.edits != Edits::Private);
        if !self.registrations.check_private() || relatives.is_some_and(Holders::have_edited) {
            return Err(Reason::EpollUse);
        }
        Ok(())
    }

    /// Whether another user has to ask for a give-back first. Datagrams are sent on a NIC ring with no link.
    pub fn is_driven(&self) -> bool {
        self.is_borrowed() || self.protocol == Protocol::Udp && self.is_on_ring()
    }

    /// A second user looks for the driver's lock after taking its own, so ours comes first too.
    pub(in crate::socket) fn become_driver(&mut self) -> Result<(), Reason> {
        match self.lock_as_driver() {
            true => self.check_holders(),
            false => Err(Reason::OutOfResources),
        }
    }

    /// Ends a borrow's set-up. After a failure the flow has to be given back.
    pub(in crate::socket) fn begin_driving(&mut self) -> Result<(), Refusal> {
        self.become_driver()?;
        // Somebody has carried the connection on, so that reset is not coming.
        if self.error == PendingError::LateReset {
            self.error = PendingError::None;
        }
        self.modes.read_blocking(self.kernel());
        self.modes.read_reporting(self.kernel());
        self.lift_registrations(false)
    }

    fn lock_as_driver(&self) -> bool {
        let holders = self.holders().filter(|_| self.is_driven());
        holders.is_none_or(|holders| holders.lock_as_driver(self.handle.number()))
    }

    pub(in crate::socket) fn unlock_as_driver(&self) {
        self.holders()
            .into_iter()
            .for_each(Holders::unlock_as_driver);
    }

    pub(super) fn unlock_unless_driven(&self) {
        if !self.is_driven() {
            self.unlock_as_driver();
        }
    }

    /// Takes our locks anew, and says whether that worked: closing any descriptor drops them.
    pub(in crate::socket) fn renew_locks(&self) -> bool {
        let needs_none =
            !self.sharing.holding.is_user() || self.is_kernel_only() && !self.is_driven();
        needs_none || Holders(self.kernel()).lock_as_user() && self.lock_as_driver()
    }

    /// Takes the user's lock and asks for a give-back. Names any other process that drives the flow.
    pub(in crate::socket) fn begin_join(&mut self) -> Option<ProcessToken> {
        let holders = Holders(self.kernel());
        if self.sharing.holding == Holding::Idle && !holders.lock_as_user() {
            self.note_retry(Refusal::new(Reason::OutOfResources, Retry::Never));
            self.set_path(Err(Reason::OutOfResources));
        }
        holders.evict_driver()
    }

    pub(in crate::socket) fn join(&mut self, is_blocked: bool, now: Moment) -> JoinStep {
        self.sharing.holding.join(is_blocked, now)
    }

    /// Whether the program depends on it now, and not only at its next call.
    pub(in crate::socket) fn is_in_use(&self) -> bool {
        self.link().is_some()
            || self.is_driven()
            || !self.registrations.is_empty()
            || !self.in_kernel.is_empty()
            || self.descriptors.waiters > 0
    }

    /// Called before another process gets a copy. [`Self::renew_locks`] has to follow a `true`.
    pub(in crate::socket) fn prepare_to_share(&mut self) -> bool {
        if let PendingError::Held(error) = self.error
            && Holders(self.kernel()).share_error()
        {
            self.error = PendingError::Shared(error);
        }
        let was_alone = !self.sharing.holding.is_shared();
        self.sharing.holding.on_fork(self.is_in_use());
        was_alone
    }

    pub(in crate::socket) fn note_fork(&mut self) {
        if self.sharing.edits == Edits::Private {
            self.sharing.edits = Edits::Unmarked;
        }
    }

    #[inline]
    pub fn must_mark_registration_edit(&self) -> bool {
        self.sharing.edits == Edits::Unmarked && !self.is_kernel_only()
    }

    /// Called before an epoll_ctl on a set that a fork has shared. Says whether others will know.
    pub fn mark_registration_edit(&mut self) -> bool {
        let is_due = self.must_mark_registration_edit();
        if is_due {
            self.sharing.edits = Edits::Marked;
        }
        !is_due || Holders(self.kernel()).mark_edit()
    }
}
