//! What sockets and waiting threads have to do with a ring of any kind.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::local::LocalRing;
use super::nic::NicRing;
use super::rdma::RdmaRing;
use crate::shm::neutral::NeutralDoorbells;
use crate::shm::{Doorbell, WaiterSlot};

#[derive(Clone)]
pub enum AnyRing {
    Local(Arc<LocalRing>),
    Nic(Arc<NicRing>),
    Rdma(Arc<RdmaRing>),
}

impl PartialEq for AnyRing {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Local(ring), Self::Local(other)) => Arc::ptr_eq(ring, other),
            (Self::Nic(ring), Self::Nic(other)) => Arc::ptr_eq(ring, other),
            (Self::Rdma(ring), Self::Rdma(other)) => Arc::ptr_eq(ring, other),
            _ => false,
        }
    }
}

impl AnyRing {
    /// Whether there is news of flows that [`Self::dispatch`] has not passed on.
    #[inline(always)]
    pub fn has_announcements(&self) -> bool {
        match self {
            Self::Local(ring) => ring.has_activity(),
            Self::Nic(ring) => ring.has_endings(),
            Self::Rdma(ring) => !ring.mailbox().activity.is_empty(),
        }
    }

    /// Only polling a device shows whether it has anything.
    #[inline]
    pub fn is_polled(&self) -> bool {
        !matches!(self, Self::Local(_))
    }

    #[inline]
    pub fn needs_dispatch(&self) -> bool {
        self.is_polled() || self.has_announcements()
    }

    /// Returns whether flows may have been given back. Call it with no lock held.
    #[inline]
    pub fn dispatch(&self) -> bool {
        match self {
            Self::Local(ring) => {
                ring.dispatch();
                false
            }
            Self::Rdma(ring) => {
                ring.dispatch();
                false
            }
            Self::Nic(ring) => {
                ring.poll();
                ring.report_endings()
            }
        }
    }

    /// Those by which its partner wakes us, if that is in another network namespace.
    pub(crate) fn neutral_doorbells(&self) -> Option<&Arc<NeutralDoorbells>> {
        match self {
            Self::Local(ring) => ring.neutral.as_ref(),
            Self::Nic(_) | Self::Rdma(_) => None,
        }
    }

    /// Returns a descriptor that the sleeper has to poll beside its doorbell.
    pub fn add_sleeper(&self, slot: WaiterSlot, doorbell: &Doorbell) -> Option<RawFd> {
        match self {
            Self::Local(ring) => ring.add_sleeper(slot, doorbell),
            Self::Nic(ring) => return ring.add_sleeper(doorbell),
            Self::Rdma(ring) => return ring.add_sleeper(slot, doorbell),
        }
        None
    }

    pub fn remove_sleeper(&self, slot: WaiterSlot, doorbell: &Doorbell) {
        match self {
            Self::Local(ring) => ring.remove_sleeper(slot, doorbell),
            Self::Nic(ring) => ring.remove_sleeper(doorbell),
            Self::Rdma(ring) => ring.remove_sleeper(slot, doorbell),
        }
    }
}
