//! Where a flow on the rdma ring differs from one on the local ring: how it comes to pair, and
//! that its partner's word takes time to arrive, by another way than the kernel socket's bytes.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::borrow::Inflow;
use super::courtship::Courtship;
use super::give_back::TAKE_BACK_TIME;
use super::link::FlowSink;
use super::state::{Origin, Socket};
use super::take_back;
use crate::config;
use crate::proto::FlowKey;
use crate::ring::rdma;
use crate::stats::Reason;
use crate::sys::buffers::Buffers;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{PEER_SHUT_DOWN, READABLE};
use crate::sys::{self, await_condition};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);

/// The last pairing that failed.
#[derive(Clone, Copy)]
pub(super) struct Setback {
    reason: Reason,
    when: Instant,
    pause: Duration,
}

impl Socket {
    /// Called when the local ring has refused the flow for `reason`.
    pub(super) fn court_over_rdma(
        &self,
        reason: Reason,
        key: FlowKey,
        capacity: usize,
        sink: Arc<FlowSink>,
    ) -> Result<Courtship, Reason> {
        if !super::borrow::may_be_elsewhere(reason)
            || !rdma::is_on()
            || key.local().ip().is_loopback()
        {
            return Err(reason);
        }
        // A peer with an address of this host may just not be established yet.
        if config::current().local && self.way_to_peer().err() == Some(Reason::PeerNotLocal) {
            return Err(reason);
        }
        let has_connected = self.origin == Origin::Connected;
        let shown = match self.rdma_setback {
            // A call costs a queue pair. Listening is cheap, and has to go on for calls to meet it.
            Some(Setback {
                reason,
                when,
                pause,
            }) if when.elapsed() < pause && !(has_connected && is_about_peer(reason)) => {
                return Err(reason);
            }
            Some(setback) => setback.reason,
            None => Reason::Pairing,
        };
        let pairing = rdma::Pairing::start(key, has_connected, capacity, sink.clone())
            .map_err(|refusal| refusal.reason)?;
        Ok(Courtship::over_rdma(pairing, key, sink, shown))
    }

    /// Called when a pairing has failed. A NIC ring gets its turn before the next.
    pub(super) fn note_rdma_setback(&mut self, mut reason: Reason) {
        if reason == Reason::Pairing {
            return self.schedule.retry_soon();
        }
        let last = self.rdma_setback;
        // A caller with another key is silent most of the time.
        if reason == Reason::RdmaUnanswered
            && last.is_some_and(|last| last.reason == Reason::RdmaKeyMismatch)
        {
            reason = Reason::RdmaKeyMismatch;
        }
        self.rdma_setback = Some(Setback {
            reason,
            when: Instant::now(),
            pause: last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause)),
        });
        if !self.turn_to_nic() {
            self.schedule.back_off();
        }
        self.explain(reason);
    }

    /// Called when a NIC ring has refused the flow for `reason`. Says whether the rdma ring is
    /// tried again in its place.
    pub(super) fn return_to_rdma(&mut self, reason: Reason) -> bool {
        let is_passing = matches!(reason, Reason::RingStarting | Reason::PathTrouble);
        let Some(setback) = self
            .rdma_setback
            .filter(|_| !is_passing && !self.is_borrowed())
        else {
            return false;
        };
        self.traffic = None;
        self.schedule.back_off();
        self.explain(setback.reason);
        true
    }

    /// Receives from the kernel socket. If the partner has left bytes on the ring, those that come
    /// after them may be there already. Gives `None` if the ring is next.
    pub(super) fn receive_before_ring(
        &self,
        buffers: &mut Buffers<'_>,
        flags: c_int,
    ) -> Option<sys::Result<usize>> {
        let Some(remote) = self.link().and_then(|link| link.channel.remote()) else {
            return Some(buffers.receive_from(self.kernel(), flags));
        };
        remote.gather();
        remote.undisturbed(|| match self.bytes_before_ring().unwrap_or(u64::MAX) {
            0 => None,
            limit => Some(buffers.receive_at_most(limit as usize, self.kernel(), flags)),
        })
    }

    /// Called at an end of file that the partner's last bytes or word may still be behind.
    pub(super) fn doubts_end_of_file(&mut self) -> bool {
        let is_in_doubt = (self.borrow()).is_some_and(|borrow| {
            borrow.link.channel.remote().is_some() && borrow.inflow != Inflow::Kernel
        });
        // Whatever is on the ring cannot be reached now.
        if is_in_doubt && self.link().is_some_and(|link| link.channel.has_unread()) {
            self.abort(Reason::Closing);
        } else if is_in_doubt {
            self.give_back(Reason::Closing);
        }
        is_in_doubt
    }

    /// Precedes a give-back that a reset will follow. The kernel would drop the bytes that it had
    /// just been given, though they reached the partner long ago.
    pub(super) fn leave_sent_bytes(&self) {
        if let Some(remote) = self.link().and_then(|link| link.channel.remote()) {
            remote.leave_sent_bytes();
        }
    }

    /// Gives the flow back for a close or an exit.
    pub(super) fn give_back_to_close(&mut self, reason: Reason) {
        let kernel = self.kernel();
        if let Some(link) = self.link().filter(|link| link.channel.remote().is_some())
            && (link.channel.has_unread()
                || kernel.unread() != Ok(0)
                || take_back::resets_on_close(kernel))
        {
            self.leave_sent_bytes();
        }
        self.give_back(reason);
    }

    /// Whether the flow is still borrowed though it has nothing unread.
    pub(super) fn only_awaits_partner(&self) -> bool {
        (self.link())
            .is_some_and(|link| link.channel.remote().is_some() && !link.channel.has_unread())
    }

    pub(super) fn finish_draining_rdma(&mut self) {
        let Some((borrow, reason)) = self
            .borrow()
            .and_then(|borrow| Some((borrow, borrow.draining?)))
        else {
            return;
        };
        let (kernel, channel) = (self.kernel(), &borrow.link.channel);
        if borrow.inflow == Inflow::Kernel {
            return self.end_borrow(reason);
        }
        let is_frozen = || channel.unread() == 0 && channel.arrivals() > channel.consumed();
        let has_news = || kernel.events(READABLE) != 0;
        // Bytes that the program has been told of must not seem to be missing.
        let is_next = borrow.inflow == Inflow::Ring || kernel.unread() == Ok(0);
        if !channel.is_drained() && channel.unread() == 0 && (is_frozen() || is_next && has_news())
        {
            await_condition(TAKE_BACK_TIME, || {
                channel.is_drained() || channel.unread() > 0
            });
        }
        // Read before the loss, which comes with it.
        let is_settled = !channel.awaits_last_word();
        // What the kernel socket holds may repeat the ring's bytes, or follow some that are missing.
        let has_only_an_error = || self.has_pending_error() && kernel.unread() == Ok(0);
        let has_loss = channel.remote().is_some_and(rdma::Remote::has_loss);
        if has_loss && !has_only_an_error() {
            kernel.reset();
        }
        let is_cut_off = has_loss && self.bytes_before_ring().is_some_and(|missing| missing > 0);
        if is_cut_off || channel.unread() == 0 && (is_settled || has_only_an_error()) {
            if !has_loss && is_frozen() {
                await_taken_back(kernel, channel.arrivals() - channel.consumed());
            }
            if has_loss {
                self.report_reset();
            }
            self.end_borrow(reason);
        }
    }
}

/// Waits for `len` bytes that the program may know of to arrive again, which can take several round
/// trips. More than a third of the receive buffer may not fit in the window.
fn await_taken_back(kernel: KernelSocket, len: u64) {
    let buffer: c_int = kernel.option(take_back::RECEIVE_BUFFER).unwrap_or(0);
    let expected = len.min(buffer as u64 / 3);
    await_condition(TAKE_BACK_TIME, || {
        !kernel.unread().is_ok_and(|unread| unread < expected) || kernel.events(PEER_SHUT_DOWN) != 0
    });
}

fn is_about_peer(reason: Reason) -> bool {
    matches!(reason, Reason::RdmaUnanswered | Reason::RdmaKeyMismatch)
}
