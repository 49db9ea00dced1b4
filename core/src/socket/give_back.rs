//! Giving a flow back to the kernel.
//!
//! Our sending returns at once. Our receiving returns when the queue is empty, or when the partner
//! has taken back what is in it; until then the flow is draining, and reads go on from the ring.

use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt::socket_error;

use super::borrow::{Inflow, Stage};
use super::pool::Locked;
use super::state::{Direction, Socket};
use super::take_back;
use crate::shm::{ReaderPhase, WriterPhase};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::poll::{BROKEN, PEER_SHUT_DOWN, READABLE, URGENT};
use crate::sys::{Errno, await_condition};

/// How long bytes that are being taken back are waited for, so that they never seem to vanish.
pub(super) const TAKE_BACK_TIME: Duration = Duration::from_millis(50);

/// What to do about unread bytes that the partner does not take back in time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stranded {
    /// Later receives will find them on the ring.
    Keep,
    /// The next reader will not, and must not mistake that for a clean end.
    Reset,
}

impl Stranded {
    pub fn patience(self) -> Duration {
        match self {
            Self::Keep => Duration::from_millis(250),
            Self::Reset => Duration::from_secs(1),
        }
    }
}

impl Socket {
    /// Keeps the flow on the kernel from now on.
    pub(super) fn pin(&mut self, reason: Reason) {
        self.claim();
        if self.pinned.is_none() {
            self.pinned = Some(reason);
            self.pin_for_other_holders();
        }
        self.give_back(reason);
    }

    /// Starts to give the flow back, and puts off the next borrow. It does not wait for the
    /// partner to take back what is unread here.
    pub(super) fn give_back(&mut self, reason: Reason) {
        self.schedule.back_off();
        if !self.is_stream() {
            return self.give_datagrams_back(reason);
        }
        if self.nic_borrow().is_some() {
            return self.give_back_from_nic(reason);
        }
        let kernel = self.kernel();
        let Stage::Borrowed(borrow) = &mut self.stage else {
            self.stage = Stage::OnKernel;
            return self.explain(reason);
        };
        if borrow.draining.is_none() {
            borrow.draining = Some(borrow.link.channel.ring().true_cause(reason));
            let (link, channel) = (&borrow.link, &borrow.link.channel);
            if link.sends_on_ring() && channel.partner_reading() != ReaderPhase::Discarding {
                let was_intact = kernel.events(0) & BROKEN == 0;
                let outcome = take_back::run(channel, kernel);
                self.owes_reset |= was_intact && outcome == Err(Errno::PIPE) && !kernel.has_error();
                let written = outcome.unwrap_or(0);
                self.kernel_bytes[Direction::Send] += written;
                self.has_outlived_reader = written > 0 && channel.ring().is_partner_gone();
            }
            channel.close(ReaderPhase::Stopped);
            link.set_sends_on_ring(false);
        }
        self.finish_draining();
    }

    /// Linux resets the connection of a process that dies with unread bytes. Ours may reach its
    /// socket only after the FIN, and the reset that answers them then reads as a clean end.
    #[inline]
    pub(super) fn take_late_reset(&mut self, direction: Direction) -> Option<Errno> {
        let kernel = self.kernel();
        let is_due = (self.has_outlived_reader || self.owes_reset)
            && (direction == Direction::Send || kernel.unread() == Ok(0));
        if is_due && std::mem::take(&mut self.owes_reset) {
            return Some(Errno::CONNRESET);
        }
        match is_due
            .then(|| kernel.with(|fd| socket_error(fd)))?
            .ok()?
            .err()?
        {
            Errno::PIPE => Some(Errno::CONNRESET),
            error => Some(error),
        }
    }

    pub(super) fn finish_draining(&mut self) {
        self.review_feeds();
        let Some(borrow) = self.borrow() else {
            return;
        };
        let channel = &borrow.link.channel;
        if channel.remote().is_some() {
            return self.finish_draining_rdma();
        }
        if let Some(reason) = borrow.draining
            && (borrow.inflow == Inflow::Kernel || channel.unread() == 0)
        {
            await_condition(TAKE_BACK_TIME, || {
                channel.partner_writing() != WriterPhase::TakingBack
                    || channel.arrivals() == channel.consumed()
                    || channel.ring().is_partner_gone()
            });
            self.end_borrow(reason);
        }
    }

    pub(super) fn end_borrow(&mut self, reason: Reason) {
        self.restore_registrations();
        if let Stage::Borrowed(borrow) = std::mem::replace(&mut self.stage, Stage::OnKernel) {
            borrow.link.revise();
            borrow.link.channel.detach();
            self.unlock_as_driver();
        }
        self.explain(reason);
    }

    /// Ends the borrow and the connection, when bytes cannot be delivered.
    pub(super) fn abort(&mut self, reason: Reason) {
        if self.is_stream() {
            self.kernel().reset();
        }
        self.discard_unread(reason);
    }

    /// Follows a reset of ours. A connection that had ended already gets no error from the kernel.
    pub(super) fn report_reset(&mut self) {
        if !self.has_pending_error() {
            self.kept_error = Some(Errno::CONNRESET);
        }
    }

    /// Ends the borrow of a connection whose unread bytes nobody will want.
    pub(super) fn discard_unread(&mut self, reason: Reason) {
        if !self.is_stream() {
            return self.discard_datagrams(reason);
        }
        self.give_back(reason);
        if let Some(link) = self.link() {
            link.channel.close(ReaderPhase::Discarding);
            self.end_borrow(reason);
        }
    }

    /// Called when a ring, a partner or another process asks.
    pub(super) fn attend(&mut self) {
        self.yield_to_other_users();
        self.review_feeds();
        self.review_nic();
        self.review();
    }

    /// Follows the partner, if it has given the flow back or died.
    pub(super) fn review(&mut self) {
        let Some(borrow) = self.borrow() else {
            return;
        };
        let channel = &borrow.link.channel;
        if borrow.draining.is_some() {
            self.finish_draining();
        } else if channel.partner_reading() >= ReaderPhase::Stopped
            || channel.partner_writing() >= WriterPhase::TakingBack
        {
            self.give_back(Reason::PeerGaveBack);
        } else if channel.ring().is_partner_gone() {
            self.give_back(Reason::PeerDied);
        } else if borrow.inflow == Inflow::Kernel && channel.unread() > 0 {
            self.abort(Reason::PartnerRefused);
        }
    }

    /// Called when the kernel socket is dry before the switch. Bytes in the queue make the socket
    /// look readable, so those that come before them cannot be waited for without end.
    pub(super) fn check_gap(&mut self) {
        let count = self.kernel_bytes[Direction::Receive];
        let Some(borrow) = self.borrow_mut() else {
            return;
        };
        if borrow.inflow != Inflow::Switching || borrow.link.channel.unread() == 0 {
            return;
        }
        let since = borrow.gap.take().filter(|gap| gap.0 == count);
        let since = since.map_or_else(Moment::now, |gap| gap.1);
        match borrow.draining {
            None if since.elapsed() > Stranded::Keep.patience() => {
                self.give_back(Reason::KernelBytes)
            }
            // Across a network they may take any time.
            Some(_) if borrow.link.channel.remote().is_some() => {}
            Some(_) if since.elapsed() > Stranded::Reset.patience() => {
                self.abort(Reason::PartnerRefused)
            }
            _ => borrow.gap = Some((count, since)),
        }
    }

    #[inline]
    pub(super) fn check_kernel_news(&mut self) {
        if self.link().is_some_and(|link| link.has_kernel_news()) {
            self.check_kernel();
        }
    }

    /// Gives the flow back if the kernel socket has something that the ring does not explain.
    pub(super) fn check_kernel(&mut self) {
        let kernel = self.kernel();
        let Some(borrow) = self.borrow_mut().filter(|borrow| borrow.draining.is_none()) else {
            return;
        };
        borrow.link.clear_kernel_news();
        borrow.kernel_checked = Moment::now();
        let unexpected = if borrow.inflow == Inflow::Ring {
            READABLE
        } else {
            0
        };
        let events = kernel.events(unexpected | PEER_SHUT_DOWN | URGENT);
        if events != 0 {
            self.review();
        }
        if events != 0
            && self
                .borrow()
                .is_some_and(|borrow| borrow.draining.is_none())
        {
            let is_ending = events & (PEER_SHUT_DOWN | BROKEN) != 0;
            self.give_back(if is_ending {
                Reason::Closing
            } else {
                Reason::KernelBytes
            });
        }
    }
}

impl Locked<Socket> {
    /// Gives the flow back and waits, unlocked, until unread bytes are on the kernel socket too.
    /// Gives `None` if the socket was closed meanwhile. Whatever holds a channel is dropped before
    /// the return: see [`Locked`].
    pub(super) fn hand_back(mut self, reason: Reason, stranded: Stranded) -> Option<Self> {
        self.give_back(reason);
        if !self.is_stream() {
            let (handle, is_due) = (self.handle(), self.take_back_is_due());
            drop(self);
            await_condition(Stranded::Keep.patience(), move || !is_due());
            let mut socket = handle.lock()?;
            if (stranded == Stranded::Reset || reason == Reason::EpollUse) && socket.is_borrowed() {
                socket.surrender_datagrams(false);
            }
            socket.review_feeds();
            return Some(socket);
        }
        let Some(link) = self.link().cloned() else {
            return Some(self);
        };
        let handle = self.handle();
        drop(self);
        let channel = &link.channel;
        let ring = channel.ring();
        // A stopped partner costs one wait, however many flows it has.
        let is_hopeless =
            || ring.is_partner_gone() || stranded == Stranded::Keep && ring.is_partner_silent();
        // A partner on another host has to answer even if nothing is unread, or the flow is reset.
        let patience = channel
            .remote()
            .map_or(stranded, |_| Stranded::Reset)
            .patience();
        if !await_condition(patience, || channel.is_drained() || is_hopeless()) {
            ring.note_silence();
        }
        let mut socket = handle.lock()?;
        socket.finish_draining();
        if stranded == Stranded::Reset && socket.link().is_some_and(|now| Arc::ptr_eq(now, &link)) {
            socket.abort(reason);
        }
        drop(link);
        Some(socket)
    }
}
