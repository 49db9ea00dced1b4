//! What a channel does, beyond moving its own cursors, when its partner is on another host.

use std::sync::Arc;
use std::time::Duration;

use super::keeper;
use super::message::Tag;
use super::ring::RdmaRing;
use super::session::{Session, count_copy};
use crate::shm::QueueError;
use crate::sys::await_condition;

/// How long a take-back waits to hear how far the partner has read.
const FREEZE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Remote {
    pub(in crate::ring) ring: Arc<RdmaRing>,
    pub(super) tag: Tag,
}

impl Remote {
    fn session<T>(&self, change: impl FnOnce(&mut Session, Tag) -> T) -> T {
        self.ring
            .change(|state| change(&mut state.session, self.tag))
    }

    /// Passes on a change of phase.
    pub fn publish(&self) {
        self.session(Session::mark_ready);
    }

    /// Called after `len` bytes have been copied into the queue.
    #[inline(never)]
    pub fn sent(&self, len: usize) {
        self.ring.change(|state| {
            count_copy(&self.ring.stats, len);
            state.session.mark_ready(self.tag);
            state.transmit();
            // After the doorbell this delays nothing, and a flow that only sends needs its credits.
            state.drain();
        });
    }

    /// Called after `len` bytes have been read from the queue.
    #[inline(never)]
    pub fn received(&self, len: usize) {
        self.session(|session, tag| {
            count_copy(&self.ring.stats, len);
            session.mark_ready(tag);
        });
    }

    /// For a spin.
    #[inline(never)]
    pub fn poll_once(&self) {
        self.ring.poll_once();
    }

    #[inline(never)]
    pub fn gather(&self) {
        self.ring.drain();
    }

    /// For a thread that waits for the partner's word. The partner may itself be waiting for ours
    /// on another ring, and the service thread for a lock of this thread's, so every ring is served.
    pub fn listen(&self) {
        keeper::rings().iter().for_each(RdmaRing::serve);
    }

    /// Runs `step`, which does not block, while no message is handled.
    pub fn undisturbed<T>(&self, step: impl FnOnce() -> T) -> T {
        self.session(|_, _| step())
    }

    /// Agrees with the partner on which bytes the kernel socket has to carry.
    pub fn settle_sending(&self) -> Result<(), QueueError> {
        self.ring.serve();
        self.session(Session::freeze);
        let is_answered = || {
            !self.session(Session::awaits_frozen) || {
                self.listen();
                !self.session(Session::awaits_frozen)
            }
        };
        // A stopped partner costs one wait, however many flows it has.
        if !self.ring.is_partner_silent() && !await_condition(FREEZE_TIMEOUT, is_answered) {
            self.ring.note_silence();
        }
        self.session(Session::decide)
    }

    /// Keeps the give-back that has to follow from taking back what has been sent.
    pub fn leave_sent_bytes(&self) {
        self.session(Session::leave);
    }

    pub fn close(&self) {
        self.session(Session::close);
    }

    /// Whether bytes of the partner's may never arrive.
    pub fn has_loss(&self) -> bool {
        self.session(|session, tag| session.flow(tag).is_some_and(|flow| flow.has_loss))
    }

    pub fn release(&self) {
        self.session(Session::release);
    }
}
