//! Which processes use a socket that a fork has shared.
//!
//! Holding a copy counts for nothing. A process takes the user's lock when it first uses the
//! socket, and a flow is borrowed only while nobody else has that lock. Whoever has borrowed it
//! also holds a driver's lock, whose extent tells a newcomer whom to ask to give it back.

use std::ops::Range;

use super::give_back::Stranded;
use super::state::{Direction, Socket};
use crate::ring::local::{self, ProcessToken, Ticket};
use crate::stats::Reason;
use crate::sys::{await_condition, range_lock};

const USER: Range<i64> = 0..1;
/// Set for good once the socket has gone where its users take no locks.
const PINNED: Range<i64> = 1..2;
/// A driver's lock starts at its process token and is as long as the flow's ticket.
const DRIVERS: Range<i64> = 2..2 << ProcessToken::BITS;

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
            let summon = |lock: Range<i64>| {
                let token = ProcessToken((lock.start - DRIVERS.start) as u64);
                local::summon(token, Ticket((lock.end - lock.start - 1) as u64));
            };
            driver.map(summon).is_none()
        });
        if !driver_has_left {
            kernel.reset();
        }
    }

    /// Called just before a fork, with everything locked.
    pub(super) fn prepare_to_share(&mut self) {
        if self.holding != Holding::Alone {
            return;
        }
        let is_in_use = self.borrow().is_some()
            || !self.registrations.is_empty()
            || self.in_kernel[Direction::Receive] + self.in_kernel[Direction::Send] + self.blocked
                > 0;
        self.holding = if is_in_use {
            Holding::User
        } else {
            Holding::Idle
        };
        self.renew_locks();
    }

    /// Takes our locks anew: closing any descriptor of the socket drops them.
    pub(super) fn renew_locks(&mut self) {
        if self.holding != Holding::User || self.pinned.is_some() && self.borrow().is_none() {
            return;
        }
        let locked = range_lock::lock_for_process(self.kernel(), USER).is_ok();
        if !locked || self.lock_as_driver().is_err() {
            self.pin(Reason::OutOfResources);
        }
    }

    pub(super) fn lock_as_driver(&self) -> Result<(), Reason> {
        let Some(link) = self.link().filter(|_| self.holding != Holding::Alone) else {
            return Ok(());
        };
        let start = DRIVERS.start + ProcessToken::own().0 as i64;
        let extent = start..start + link.channel.ticket().0 as i64 + 1;
        range_lock::lock_for_process(self.kernel(), extent).map_err(|_| Reason::OutOfResources)
    }

    pub(super) fn unlock_as_driver(&self) {
        if self.holding != Holding::Alone {
            range_lock::unlock(self.kernel(), DRIVERS);
        }
    }

    pub(super) fn pin_for_other_holders(&self) {
        if self.holding != Holding::Alone {
            let _ = range_lock::lock_for_good(self.kernel(), PINNED);
        }
    }

    pub(super) fn check_sole_user(&self) -> Result<(), Reason> {
        if self.holding == Holding::Alone {
            return Ok(());
        }
        match range_lock::find_other(self.kernel(), USER.start..PINNED.end) {
            Ok(None) => Ok(()),
            Ok(Some(PINNED)) => Err(Reason::HandedOver),
            _ => Err(Reason::SharedWithProcess),
        }
    }

    pub(super) fn yield_to_other_users(&mut self) {
        if self.borrow().is_some()
            && let Err(reason) = self.check_sole_user()
        {
            self.give_back(reason);
        }
    }
}
