//! A channel whose partner is on another host. The ring keeps its queues in
//! step with the partner's.

use std::sync::Arc;

use super::keeper;
use super::message::Tag;
use super::ring::RdmaRing;
use super::session::{Session, count_copy};
use crate::handover::PartnerView;
use crate::proto::FlowKey;
use crate::ring::channel::{Channel, Transport};
use crate::ring::flows::Flows;
use crate::ring::{AnyRing, FlowOwner, Responsiveness};
use crate::shm::queue::Cursors;
use crate::shm::queues::Queues;
use crate::shm::{Doorbell, QueueError, WriterPhase};
use crate::stats::{Path, Reason};
use crate::sys;

pub type RdmaChannel = Channel<Remote>;

pub struct Remote {
    pub(super) ring: Arc<RdmaRing>,
    pub(super) tag: Tag,
}

impl Remote {
    pub(super) fn into_channel(
        self,
        queues: &Queues,
        key: FlowKey,
        owner: Arc<dyn FlowOwner>,
    ) -> sys::Result<RdmaChannel> {
        let mut channel = Channel::new(self, (queues, 0), key, owner)?;
        channel.writer.never_start_over();
        Ok(channel)
    }

    /// Whether we have switched our sending, and the partner may not know.
    pub fn is_switch_unheard(&self) -> bool {
        self.session(|session, tag| session.flow(tag).is_some_and(|it| it.is_switch_unheard()))
    }

    fn session<T>(&self, change: impl FnOnce(&mut Session, Tag) -> T) -> T {
        self.ring
            .change(|state| change(&mut state.session, self.tag))
    }
}

impl Transport for Remote {
    const PATH: Path = Path::Rdma;
    const MAY_THAW: bool = true;
    const MAY_FOLLOW_GAP: bool = true;
    const SENDS_TAKE_TURNS: bool = true;

    fn ring(&self) -> AnyRing {
        AnyRing::Rdma(Arc::clone(&self.ring))
    }

    fn flows(&self) -> &Flows {
        &self.ring.flows
    }

    fn responsiveness(&self) -> &Responsiveness {
        &self.ring.responsiveness
    }

    fn is_partner_gone(&self) -> bool {
        self.ring.is_partner_gone()
    }

    fn wake_own(&self, index: usize, slots: u64) {
        (self.ring.mailbox()).announce(index, slots, Doorbell::ring_own);
    }

    fn on_sent(&self, _: &Cursors, len: usize) {
        self.ring.change(|state| {
            count_copy(&self.ring.stats, len);
            state.session.mark_ready(self.tag);
            state.transmit();
            // After the doorbell this delays nothing, and a flow that only sends needs its credits.
            state.drain();
        });
    }

    fn on_received(&self, len: usize, _: u64) {
        self.session(|session, tag| {
            count_copy(&self.ring.stats, len);
            session.mark_ready(tag);
        });
    }

    fn on_switch(&self) {
        self.session(Session::mark_ready);
    }

    fn on_close(&self, _: &Cursors) {
        self.session(Session::close);
    }

    fn on_detach(&self) {
        self.session(Session::release);
    }

    fn poll_once(&self) {
        self.ring.poll_once();
    }

    fn gather(&self, needed: impl FnOnce() -> bool) {
        if needed() {
            self.ring.drain();
        }
    }

    /// The partner may itself be waiting for our word on another ring, so every ring is served.
    fn listen(&self) {
        keeper::rings().iter().for_each(RdmaRing::serve);
    }

    fn describe(&self, view: &mut PartnerView) {
        view.may_add = view.writing != WriterPhase::Closed;
        let lacks_guardian = self.session(|session, tag| {
            view.has_loss = session.flow(tag).is_some_and(|flow| flow.has_loss);
            view.is_uncounted = session.flow(tag).is_some_and(|flow| flow.is_uncounted);
            view.owes_answer = session.awaits_frozen(tag);
            session.flow(tag).is_some_and(|flow| flow.lacks_guardian)
        });
        view.failure = match self.is_partner_gone() {
            true => Some(Reason::PeerDied),
            false if self.ring.has_failed() => Some(Reason::RdmaFailed),
            false => lacks_guardian.then_some(Reason::NoGuardian),
        };
    }

    /// If the partner leaves bytes on the ring, those after them may be on the kernel socket
    /// already. So no message is handled meanwhile.
    fn before_switch<T>(&self, read: impl FnOnce() -> T) -> T {
        self.ring.drain();
        self.session(|_, _| read())
    }

    /// A reset would drop the bytes that the kernel had just been given, though they reached the
    /// partner long ago. They are left there instead.
    fn freeze(&self, will_reset: impl FnOnce() -> bool) {
        self.ring.serve();
        if will_reset() {
            self.session(Session::leave);
        }
        self.session(Session::freeze);
    }

    fn settle_sending(&self) -> Result<(), QueueError> {
        self.session(Session::decide)
    }
}
