//! What a forked child has of its parent's channel: enough to end the borrow without the parent.

use std::sync::Arc;

use super::channel::LocalChannel;
use crate::proto::FlowKey;
use crate::ring::Responsiveness;
use crate::service;
use crate::shm::neutral::NeutralDoorbells;
use crate::shm::queues::{Half, Queues};
use crate::shm::{ProcessToken, ReaderPhase};

pub struct InheritedChannel {
    queues: Queues,
    side: usize,
    driver: ProcessToken,
    /// With its uid.
    partner: (ProcessToken, u32),
    neutral: Option<Arc<NeutralDoorbells>>,
    pub key: FlowKey,
}

impl LocalChannel {
    /// In a forked child, once.
    pub fn inherit(&self) -> Option<InheritedChannel> {
        let ring = &self.transport.ring;
        Some(InheritedChannel {
            queues: self.transport.queues.inherit()?,
            side: ring.side,
            driver: ring.own_token,
            partner: (ring.partner.token, ring.partner.uid),
            neutral: ring.neutral.clone(),
            key: *self.key(),
        })
    }
}

impl InheritedChannel {
    /// In a child of the child.
    pub fn inherit(&self) -> Option<Self> {
        let queues = self.queues.inherit()?;
        let neutral = self.neutral.clone();
        Some(Self {
            queues,
            neutral,
            ..*self
        })
    }

    pub fn outgoing(&self) -> Half {
        self.queues.half(self.side)
    }

    pub fn incoming(&self) -> Half {
        self.queues.half(!self.side)
    }

    /// Whether it is the flow's present channel, given who holds the driver's lock.
    pub fn is_driven_by(&self, driver: Option<ProcessToken>) -> bool {
        !self.queues.has_left(self.side) && driver.is_none_or(|driver| driver == self.driver)
    }

    pub fn responsiveness(&self) -> Responsiveness {
        Responsiveness::new(Some(self.partner.1))
    }

    /// Asks both writers to stop: the partner now, and the parent before its next send.
    pub fn stop(&self) {
        for side in [self.side, !self.side] {
            (self.queues.cursors(side)).set_reader_phase(ReaderPhase::Stopped);
        }
        self.wake_partner();
    }

    /// Says whether it is still there.
    pub fn wake_partner(&self) -> bool {
        let (partner, socket) = (self.partner.0, self.queues.socket_number(!self.side));
        match &self.neutral {
            Some(neutral) => neutral.request(partner, socket),
            None => service::request(partner, socket),
        }
    }
}
