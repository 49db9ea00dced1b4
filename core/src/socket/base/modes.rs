//! The settings that every call needs, kept so that the kernel need not be asked.

use std::ffi::c_int;
use std::time::Duration;

use super::Base;
use crate::fd::{Direction, EachWay};
use crate::socket::options::{self, Blocking};

#[derive(Default)]
pub struct Modes {
    blocking: Option<Blocking>,
    /// The program has set a negative time limit, under which calls do not wait. It reads back as none.
    pub has_expired_limit: EachWay<bool>,
    /// TCP_INQ, while it is borrowed.
    reports_unread: bool,
}

impl Modes {
    pub(super) fn never_blocks(&self) -> bool {
        self.blocking.as_ref().is_some_and(|it| it.never)
    }
}

impl Base {
    /// Gives `None` if a call with `flags` does not wait, and otherwise its time limit.
    #[inline]
    pub fn wait_limit(&self, direction: Direction, flags: c_int) -> Option<Option<Duration>> {
        let of = |blocking: &Blocking| (!blocking.never).then_some(blocking.timeouts[direction]);
        match &self.modes.blocking {
            _ if flags & libc::MSG_DONTWAIT != 0 || self.modes.has_expired_limit[direction] => None,
            // Another user could change it unseen.
            Some(known)
                if self.is_borrowed() || !self.holding().is_shared() && !self.is_kernel_only() =>
            {
                of(known)
            }
            _ => of(&Blocking::of(self.kernel())),
        }
    }

    pub(in crate::socket) fn read_blocking(&mut self) {
        self.modes.blocking = Some(Blocking::of(self.kernel()));
    }

    /// Called after the program has changed whether or how long calls wait.
    pub fn follow_blocking(&mut self) {
        if self.modes.blocking.is_some() {
            self.read_blocking();
        }
    }

    /// Whether each receive has to say how much is left to read.
    #[inline]
    pub(in crate::socket) fn reports_unread(&self) -> bool {
        match self.is_borrowed() {
            true => self.modes.reports_unread,
            false => options::reports_unread(self.kernel()),
        }
    }

    pub fn follow_reporting(&mut self) {
        self.modes.reports_unread = self.is_borrowed() && options::reports_unread(self.kernel());
    }
}
