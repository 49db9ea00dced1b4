//! What a socket's waiting threads and epoll sets watch.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Base;
use crate::fd::Direction;
use crate::handover::{Refusal, Retry};
use crate::proto::Protocol;
use crate::ring::FlowOwner;
use crate::socket::holders::Holders;
use crate::socket::link::{AnyLink, FlowSink, Link};
use crate::socket::prospect::Prospect;
use crate::stats::Reason;
use crate::sys::poll::READABLE;

#[derive(Default)]
pub(super) struct Waits {
    /// What they have to watch beside the kernel socket: a ring, or else a held error.
    link: Option<Arc<AnyLink>>,
    is_borrowed: bool,
    prospect: Option<Arc<Prospect>>,
    sink: Option<Arc<FlowSink>>,
}

impl Waits {
    pub fn link_to_ring(&self) -> Option<&Arc<AnyLink>> {
        self.link.as_ref().filter(|_| self.is_borrowed)
    }
}

impl Base {
    #[inline]
    pub fn link(&self) -> Option<&Arc<AnyLink>> {
        self.waits.link.as_ref()
    }

    /// Whether a ring has, or may get, something for it to read.
    #[inline]
    pub fn is_borrowed(&self) -> bool {
        self.waits.is_borrowed
    }

    /// Whether the service thread is to borrow it, whatever the program does.
    #[inline]
    pub fn is_hurried(&self) -> bool {
        self.wishes.is_eager && !self.is_kernel_only() && self.holding().has_joined()
    }

    /// What a wait has to watch, lest it keep that from happening or miss a send's timestamp.
    #[inline]
    pub fn prospect(&mut self) -> Option<Arc<Prospect>> {
        ((self.is_hurried() || self.error_queue.is_some()) && !self.waits.is_borrowed)
            .then(|| Arc::clone(self.waits.prospect.get_or_insert_default()))
    }

    /// Gives `None` if a call with `flags` does not wait, and otherwise its time limit.
    #[inline]
    pub fn wait_limit(&self, direction: Direction, flags: c_int) -> Option<Option<Duration>> {
        // Another user could change it unseen.
        let is_current =
            self.is_borrowed() || !self.holding().is_shared() && !self.is_kernel_only();
        (self.modes).wait_limit((direction, flags), is_current, || self.kernel())
    }

    /// Whether the program's own receive would sleep where no [`Prospect`] can reach it.
    #[inline]
    pub fn would_miss_borrow(&self, flags: c_int) -> bool {
        self.is_hurried()
            && flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0
            && self.wait_limit(Direction::Receive, flags).is_some()
            && self.kernel().events(READABLE) == 0
    }

    pub(in crate::socket) fn sink(&mut self) -> Arc<FlowSink> {
        Arc::clone(
            self.waits
                .sink
                .get_or_insert_with(|| FlowSink::new(self.handle)),
        )
    }

    /// Makes every wait watch `link` from now on. [`Self::begin_driving`] has to follow a first.
    pub(in crate::socket) fn set_link(&mut self, link: Option<Arc<AnyLink>>) {
        let is_ending = self.waits.is_borrowed && link.is_none();
        let has_error = self.shows_error();
        let is_borrowed = link.is_some();
        let link = link.or_else(|| has_error.then(|| Link::new((), self.sink()) as _));
        match &link {
            Some(link) => {
                let may_get_stamps = self.protocol == Protocol::Udp && self.error_queue.is_some();
                link.may_get_stamps.store(may_get_stamps, Relaxed);
                link.set_has_error(has_error);
                self.registrations.relink(link);
            }
            None if self.waits.link.is_some() => self.restore_registrations(),
            None => {}
        }
        self.waits.is_borrowed = is_borrowed;
        if is_borrowed {
            self.sink().on_stir();
        }
        if link.is_some() {
            self.waits
                .prospect
                .take()
                .inspect(|prospect| prospect.announce());
        }
        if let Some(old) = mem::replace(&mut self.waits.link, link) {
            old.revise();
        }
        if is_ending {
            self.holders().map(Holders::take_borrow_mark);
            self.unlock_unless_driven();
        }
    }

    pub(in crate::socket) fn restore_disarmed_registrations(&mut self) {
        if !self.registrations.is_empty() {
            self.registrations
                .restore_disarmed(self.waits.link.as_ref());
        }
    }

    pub fn restore_registrations(&mut self) {
        self.registrations.restore(self.waits.link.as_ref());
    }

    pub(in crate::socket) fn lift_registrations(
        &mut self,
        with_one_shots: bool,
    ) -> Result<(), Refusal> {
        let lift = |link| self.registrations.lift(link, with_one_shots);
        (self.waits.link.as_ref().map_or(Ok(()), lift))
            .map_err(|_| Refusal::new(Reason::EpollUse, Retry::Never))
    }
}
