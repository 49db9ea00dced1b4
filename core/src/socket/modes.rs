//! The settings that every call needs, kept so that the kernel need not be asked.

use std::ffi::c_int;
use std::time::Duration;

use super::options::{self, Blocking};
use crate::fd::{Direction, EachWay};
use crate::sys::kernel_socket::KernelSocket;

#[derive(Default)]
pub struct Modes {
    blocking: Option<Blocking>,
    /// The program has set a negative time limit, under which calls do not wait. It reads back as none.
    pub has_expired_limit: EachWay<bool>,
    /// The option that has given it or its listener a key. That cannot be read back.
    pub signed_by: Option<&'static str>,
    /// TCP_INQ, while it is borrowed.
    reports_unread: bool,
}

impl Modes {
    pub(super) fn never_blocks(&self) -> bool {
        self.blocking.as_ref().is_some_and(|it| it.never)
    }

    /// What is kept counts only if it `is_current`.
    #[inline(always)]
    pub(super) fn wait_limit(
        &self,
        (direction, flags): (Direction, c_int),
        is_current: bool,
        kernel: impl FnOnce() -> KernelSocket,
    ) -> Option<Option<Duration>> {
        let of = |blocking: &Blocking| (!blocking.never).then_some(blocking.timeouts[direction]);
        match &self.blocking {
            _ if flags & libc::MSG_DONTWAIT != 0 || self.has_expired_limit[direction] => None,
            Some(known) if is_current => of(known),
            _ => of(&Blocking::of(kernel())),
        }
    }

    pub(super) fn read_blocking(&mut self, kernel: KernelSocket) {
        self.blocking = Some(Blocking::of(kernel));
    }

    /// Called after the program has changed whether or how long calls wait.
    pub fn follow_blocking(&mut self, kernel: KernelSocket) {
        if self.blocking.is_some() {
            self.read_blocking(kernel);
        }
    }

    #[inline]
    pub(super) fn reports_unread(&self) -> bool {
        self.reports_unread
    }

    pub fn read_reporting(&mut self, kernel: KernelSocket) {
        self.reports_unread = options::reports_unread(kernel);
    }
}
