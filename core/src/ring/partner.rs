//! The ring under a channel: one that joins this process to one other.

use std::sync::Arc;

use super::AnyRing;
use super::flows::Flows;
use super::local::LocalRing;
use super::rdma::RdmaRing;
use crate::shm::doorbell::Doorbell;
use crate::stats::{Path, Reason};

pub enum PartnerRing {
    Local(Arc<LocalRing>),
    Rdma(Arc<RdmaRing>),
}

impl PartnerRing {
    pub fn any(&self) -> AnyRing {
        match self {
            Self::Local(ring) => AnyRing::Local(Arc::clone(ring)),
            Self::Rdma(ring) => AnyRing::Rdma(Arc::clone(ring)),
        }
    }

    pub fn path(&self) -> Path {
        match self {
            Self::Local(_) => Path::Local,
            Self::Rdma(_) => Path::Rdma,
        }
    }

    #[inline]
    pub fn is_partner_gone(&self) -> bool {
        match self {
            Self::Local(ring) => ring.is_partner_gone(),
            Self::Rdma(ring) => ring.is_partner_gone(),
        }
    }

    /// Whether the partner has let a request time out, and sent nothing since.
    pub fn is_partner_silent(&self) -> bool {
        match self {
            Self::Local(ring) => ring.is_partner_silent(),
            Self::Rdma(ring) => ring.is_partner_silent(),
        }
    }

    pub fn note_silence(&self) {
        match self {
            Self::Local(ring) => ring.note_silence(),
            Self::Rdma(ring) => ring.note_silence(),
        }
    }

    /// To a channel, a failure of the rdma ring looks like the partner giving the flow back.
    pub fn true_cause(&self, reason: Reason) -> Reason {
        match (self, reason) {
            (Self::Rdma(ring), Reason::PeerGaveBack) if ring.is_partner_gone() => Reason::PeerDied,
            (Self::Rdma(ring), Reason::PeerGaveBack) if ring.has_failed() => Reason::RdmaFailed,
            _ => reason,
        }
    }

    pub(super) fn flows(&self) -> &Flows {
        match self {
            Self::Local(ring) => &ring.flows,
            Self::Rdma(ring) => &ring.flows,
        }
    }

    pub(super) fn wake_own(&self, index: usize, slots: u64) {
        match self {
            Self::Local(ring) => ring.wake_own(index, slots),
            Self::Rdma(ring) => ring.mailbox().announce(index, slots, Doorbell::ring_own),
        }
    }
}
