//! A socket's pending error, and how waits come to see it.

use std::ffi::c_int;

use super::Base;
use crate::handover::PendingError;
use crate::sys::Errno;

impl Base {
    #[inline]
    pub fn may_have_error(&self) -> bool {
        !self.error.is_none()
    }

    #[inline]
    pub(in crate::socket) fn holds_error(&self) -> bool {
        self.error.held().is_some()
    }

    #[inline]
    pub(in crate::socket) fn has_send_stamps(&self) -> bool {
        self.error_queue.as_ref().is_some_and(|it| !it.is_empty())
    }

    /// Whether the error that waits see is one that no send or receive reports.
    #[inline]
    pub fn shows_only_stamps(&self) -> bool {
        self.has_send_stamps() && !self.holds_error()
    }

    /// Whether a stream's kernel socket has an error, and not only stamps.
    pub(in crate::socket) fn has_kernel_error(&self) -> bool {
        let events = self.kernel().events(0) as c_int;
        events & libc::EPOLLERR != 0 && (self.error_queue.is_none() || events & libc::EPOLLHUP != 0)
    }

    pub(super) fn shows_error(&self) -> bool {
        self.holds_error() || self.has_send_stamps()
    }

    pub fn set_error(&mut self, error: PendingError) {
        if let (PendingError::Shared(_), Some(holders)) = (self.error, self.holders()) {
            holders.clear_error();
        }
        self.error = error;
        self.show_error();
        // A blocked call has been passing over the same event.
        if let Some(link) = self.link().filter(|_| self.has_send_stamps()) {
            link.revise();
        }
    }

    /// Lets waits see a held error, or stop seeing it.
    #[cold]
    pub fn show_error(&mut self) {
        if let (PendingError::Shared(_), Some(holders)) = (self.error, self.holders())
            && holders.have_reported_error()
        {
            self.error = PendingError::None;
        }
        // A new revision makes every waiter start over, the caller's own poll included.
        if self.link().is_some_and(|link| link.has_error()) == self.shows_error() {
            return;
        }
        let needs_lift = self.link().is_none();
        self.set_link(self.waits.link_to_ring().cloned());
        if needs_lift && self.check_holders().is_ok() && self.lift_registrations(true).is_ok() {
            self.link().inspect(|link| self.registrations.relink(link));
        }
    }

    /// For the one call that reports it.
    #[cold]
    pub fn take_error(&mut self) -> Option<Errno> {
        if let PendingError::Shared(_) = self.error {
            self.show_error();
        }
        let error = match self.error {
            PendingError::LateReset => match self.kernel().take_error()? {
                Errno::PIPE => Errno::CONNRESET,
                error => error,
            },
            error => error.held()?,
        };
        self.set_error(PendingError::None);
        Some(error)
    }

    /// Follows a reset of ours. A connection that had ended already gets no error from the kernel.
    pub(in crate::socket) fn report_reset(&mut self) {
        if !self.kernel().has_error() {
            self.set_error(PendingError::Held(Errno::CONNRESET));
        }
    }
}
