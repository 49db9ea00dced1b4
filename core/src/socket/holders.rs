//! Which processes use a socket that a fork has shared.
//!
//! Holding a copy counts for nothing. A process takes the user's lock when it first uses the
//! socket, and a flow is borrowed only while nobody else has that lock. Whoever has borrowed it
//! also holds a driver's lock, whose extent tells a newcomer whom to ask to give it back.

use std::ops::Range;

use rustix::process::{Pid, getpid};

use super::give_back::Stranded;
use super::state::Socket;
use super::{children, nic_stream};
use crate::ring::nic;
use crate::service;
use crate::shm::ProcessToken;
use crate::stats::Reason;
use crate::sys::{await_condition, fork_family, range_lock};

const USER: Range<i64> = 0..1;
/// Set for good once the socket has gone where its users take no locks.
const PINNED: Range<i64> = 1..2;
/// A byte for each pid, set when that process took the socket through exec or let a program that it
/// started inherit it. They are spaced, since locks that touch are merged.
const LOANS: Range<i64> = 4..1 << 24;
const MOST_LOANS_AT_ONCE: usize = 256;
/// A byte for each pid, spaced likewise, set when that process changed the socket's registration in
/// an epoll set that a fork has shared. No other process knows the registration after that.
const EDITS: Range<i64> = 1 << 24..1 << 25;
/// A driver's lock starts at its process token and is one longer than the socket's number.
const DRIVERS: Range<i64> = 1 << 25..2 << ProcessToken::BITS;

/// Whether the programs that a loan was made for have ended.
fn is_repaid(loan: &Range<i64>) -> bool {
    match Pid::from_raw(((loan.start - LOANS.start) / 2) as i32) {
        Some(pid) if pid == getpid() => !children::any_running(),
        pid => pid.is_some_and(|pid| !fork_family::is_alive(pid)),
    }
}

fn own_edit() -> Range<i64> {
    let start = EDITS.start + 1 + 2 * i64::from(getpid().as_raw_pid());
    start..start + 1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holding {
    /// No fork has happened since the socket was made.
    Alone,
    /// This process has not used it since a fork.
    Idle,
    User,
}

impl Socket {
    /// Called before any use that depends on the stream's state.
    #[inline]
    pub fn claim(&mut self) {
        if self.holding == Holding::Idle {
            self.become_user();
        }
    }

    #[cold]
    fn become_user(&mut self) {
        self.list();
        self.holding = Holding::User;
        let kernel = self.kernel();
        if self.pinned.is_none() && range_lock::lock_for_process(kernel, USER).is_err() {
            self.pin(Reason::OutOfResources);
        }
        let driver_has_left = await_condition(Stranded::Reset.patience(), || {
            let driver = range_lock::find_other(kernel, DRIVERS).unwrap_or_default();
            let request = |lock: Range<i64>| {
                let token = ProcessToken((lock.start - DRIVERS.start) as u64);
                service::request(token, (lock.end - lock.start - 1) as usize);
            };
            driver.map(request).is_none()
        });
        if !driver_has_left && self.is_stream() {
            kernel.reset();
        } else if self.is_stream() && nic::is_possible() {
            nic_stream::reset_if_orphaned(kernel);
        }
    }

    /// Called just before a fork, with everything locked.
    pub(super) fn prepare_to_share(&mut self) {
        if self.holding != Holding::Alone {
            return;
        }
        let is_in_use = self.is_borrowed()
            || !self.registrations.is_empty()
            || !self.in_kernel.is_empty()
            || self.blocked > 0;
        self.holding = if is_in_use {
            Holding::User
        } else {
            Holding::Idle
        };
        self.renew_locks();
    }

    /// Takes our locks anew: closing any descriptor of the socket drops them.
    pub(super) fn renew_locks(&mut self) {
        if self.holding != Holding::User || self.pinned.is_some() && !self.is_borrowed() {
            return;
        }
        let locked = range_lock::lock_for_process(self.kernel(), USER).is_ok();
        if !locked || self.lock_as_driver().is_err() {
            self.pin(Reason::OutOfResources);
        }
    }

    /// Ends a borrow's set-up, or gives the flow back at once if `check` refuses it.
    pub(super) fn begin_driving(
        &mut self,
        check: impl FnOnce(&mut Self) -> Result<(), Reason>,
    ) -> Result<(), Reason> {
        // A second user looks for the driver's lock after taking its own, so ours comes first too.
        let allowed = self.lock_as_driver().and_then(|()| check(self));
        match allowed {
            Ok(()) => self.lift_registrations(false),
            Err(reason) => self.give_back(reason),
        }
        allowed
    }

    fn lock_as_driver(&self) -> Result<(), Reason> {
        if !self.is_borrowed() || self.holding == Holding::Alone {
            return Ok(());
        }
        let start = DRIVERS.start + ProcessToken::own().0 as i64;
        let extent = start..start + self.handle.number() as i64 + 1;
        range_lock::lock_for_process(self.kernel(), extent).map_err(|_| Reason::OutOfResources)
    }

    pub(super) fn unlock_as_driver(&self) {
        if self.holding != Holding::Alone {
            range_lock::unlock_for_process(self.kernel(), DRIVERS);
        }
    }

    pub(super) fn pin_for_other_holders(&self) {
        if self.holding != Holding::Alone {
            let _ = range_lock::lock_for_socket(self.kernel(), PINNED);
        }
    }

    /// Keeps the flow on the kernel while the program that is about to start runs.
    pub(super) fn lend(&mut self) {
        self.claim();
        self.prepare_to_share();
        let start = LOANS.start + 2 * i64::from(getpid().as_raw_pid());
        if range_lock::lock_for_socket(self.kernel(), start..start + 1).is_err() {
            self.pin(Reason::OutOfResources);
        }
    }

    /// Called before an epoll_ctl on a set that a fork has shared.
    pub(super) fn mark_registration_edit(&mut self) {
        if self.holding != Holding::Alone
            && self.pinned.is_none()
            && !std::mem::replace(&mut self.has_marked_edit, true)
            && range_lock::lock_for_socket(self.kernel(), own_edit()).is_err()
        {
            self.pin(Reason::OutOfResources);
        }
    }

    pub(super) fn has_foreign_registration_edit(&self) -> bool {
        let is_marked = |range| range_lock::find_other(self.kernel(), range) != Ok(None);
        self.holding != Holding::Alone
            && (is_marked(EDITS.start..own_edit().start) || is_marked(own_edit().end..EDITS.end))
    }

    pub(super) fn check_sole_user(&self) -> Result<(), Reason> {
        if self.holding == Holding::Alone {
            return Ok(());
        }
        for _ in 0..MOST_LOANS_AT_ONCE {
            match range_lock::find_other(self.kernel(), USER.start..LOANS.end) {
                Ok(None) => return Ok(()),
                Ok(Some(USER)) | Err(_) => return Err(Reason::SharedWithProcess),
                Ok(Some(loan)) if LOANS.contains(&loan.start) && is_repaid(&loan) => {
                    range_lock::unlock_for_socket(self.kernel(), loan);
                }
                Ok(Some(_)) => return Err(Reason::HandedOver),
            }
        }
        Err(Reason::HandedOver)
    }

    pub(super) fn yield_to_other_users(&mut self) {
        if self.is_borrowed()
            && let Some(reason) = self.pinned.or_else(|| self.check_sole_user().err())
        {
            self.give_back(reason);
            // Nobody is left to put the unread bytes where the other user can reach them.
            if self
                .link()
                .is_some_and(|link| link.channel.ring().is_partner_gone())
                && self.check_sole_user().is_err()
            {
                self.abort(reason);
            }
            if !self.is_stream() && self.is_borrowed() && self.check_sole_user().is_err() {
                self.surrender_datagrams(true);
            }
        }
    }
}
