//! The last step of a pairing: each end registers its window, and shows it with a proof of the key.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use super::enrolment::FlowEnrolment;
use super::exit;
use super::flow::Flow;
use super::message::{Tag, Window};
use super::proof::{Answer, Role, Transcript};
use super::refusal::{BUSY, failure, peer_failure};
use super::remote::{RdmaChannel, Remote};
use super::ring::RdmaRing;
use crate::guardian::Tuple;
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::ring::FlowOwner;
use crate::ring::channel::fitting_capacity;
use crate::stats::Reason;
use crate::sys::Errno;

pub struct Wish {
    pub key: FlowKey,
    pub remote: SocketAddr,
    pub role: Role,
    pub capacity: usize,
    pub owner: Arc<dyn FlowOwner>,
}

pub struct Joining {
    ring: Arc<RdmaRing>,
    tag: Tag,
    role: Role,
    transcript: Transcript,
    window: Window,
    enrolment: FlowEnrolment,
    has_offered: bool,
    channel: Option<RdmaChannel>,
}

impl Joining {
    pub fn start(
        ring: Arc<RdmaRing>,
        wish: &Wish,
        answer: &Answer,
        transcript: Transcript,
    ) -> Result<Self, Refusal> {
        let (tag, capacity) = (answer.tag.get(), answer.capacity.get() as usize);
        let (endpoint, is_tag_taken) = ring.change(|state| {
            let endpoint = state.wire.as_ref().map(|wire| Arc::clone(&wire.endpoint));
            (endpoint, state.session.flow(tag).is_some())
        });
        let is_sound =
            capacity == fitting_capacity(wish.key.protocol(), capacity.min(wish.capacity));
        if is_tag_taken || !is_sound || answer.side > 1 {
            return Err(failure(Reason::PartnerRefused));
        }
        let endpoint = endpoint.ok_or(failure(Reason::RdmaFailed))?;
        let tuple = Tuple::new(wish.key.protocol(), wish.key.local(), wish.remote);
        let (enrolment, queues) =
            FlowEnrolment::new(tuple, capacity).map_err(|_| failure(Reason::OutOfResources))?;
        let (source_key, window) = endpoint.register(tag, &queues).map_err(failure)?;
        let remote = Remote {
            ring: Arc::clone(&ring),
            tag,
        };
        let channel = remote
            .into_channel(&queues, wish.key, Arc::clone(&wish.owner))
            .inspect_err(|_| endpoint.deregister(tag))
            .map_err(|error| match error {
                Errno::EXIST => BUSY,
                _ => failure(Reason::OutOfResources),
            })?;
        let flow = Flow::new(queues, channel.index(), source_key);
        ring.change(|state| state.session.add(tag, flow));
        Ok(Self {
            ring,
            tag,
            role: wish.role,
            transcript,
            window,
            enrolment,
            has_offered: false,
            channel: Some(channel),
        })
    }

    /// Gives the channel once the partner has proved the key.
    pub fn advance(&mut self) -> Result<Option<RdmaChannel>, Refusal> {
        self.ring.serve();
        let has_joined = self.ring.change(|state| {
            let session = &mut state.session;
            match (session.is_partner_gone(), session.has_failed()) {
                _ if exit::is_under_way() => return Err(failure(Reason::ProcessChange)),
                (true, _) => return Err(failure(Reason::RdmaNoControl)),
                (_, true) => return Err(failure(Reason::RdmaFailed)),
                _ => {}
            }
            // Once the partner has our offer, it takes a death without last words for a loss.
            let control = state
                .control
                .as_mut()
                .ok_or(failure(Reason::RdmaNoControl))?;
            let control = (control, session.outbox.len());
            if !(self.enrolment).advance(self.tag, &mut state.enrolment, control) {
                return Ok(false);
            }
            // The caller has seen a fresh proof already. The listener has not.
            if matches!(self.role, Role::Caller) && !mem::replace(&mut self.has_offered, true) {
                session.join(self.tag, self.transcript.offer(Role::Caller, self.window));
            }
            let flow = session.flow(self.tag).ok_or(failure(Reason::RdmaFailed))?;
            let Some(offer) = flow.offer else {
                return Ok(false);
            };
            let sender = match self.role {
                Role::Caller => Role::Listener,
                Role::Listener => Role::Caller,
            };
            if !self.transcript.accepts(sender, &offer) {
                return Err(peer_failure(self.role, Reason::RdmaKeyMismatch));
            }
            flow.window = Some(offer.window);
            if let Role::Listener = self.role {
                session.join(self.tag, self.transcript.offer(Role::Listener, self.window));
            }
            Ok(true)
        })?;
        Ok(self.channel.take_if(|_| has_joined))
    }
}
