//! Why an interface has no ring, or has lost it, and what follows from that.

use std::time::Duration;

use crate::guardian::NO_PRIVILEGE;
use crate::handover::{Refusal, Retry};
use crate::stats::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The ring is being opened, or has to be opened anew.
    Starting,
    NoDevice,
    /// A kind of link whose frames are not simply the NIC's.
    Stacked,
    /// Its rules would take the frames of a VLAN, which may go again.
    OtherVlan,
    NoLibrary,
    NoRawPackets,
    NoPrivilege,
    MemlockLimit,
    LinkDown,
    /// One that calls for nothing special.
    Other(Refusal),
}

impl Obstacle {
    /// How long nobody tries to open the ring again.
    pub(super) fn pause(self) -> Duration {
        match self {
            Self::Starting => Duration::ZERO,
            Self::LinkDown => Duration::from_millis(100),
            Self::NoDevice
            | Self::Stacked
            | Self::OtherVlan
            | Self::NoLibrary
            | Self::NoRawPackets => Duration::from_secs(60),
            _ => Duration::from_secs(1),
        }
    }

    pub fn refusal(self) -> Refusal {
        match self {
            Self::Starting => Refusal::STARTING,
            Self::NoDevice => Refusal::new(Reason::NoNicRing, Retry::NextRing),
            Self::Stacked => Refusal::new(Reason::InterfaceUnsuitable, Retry::NextRing),
            Self::OtherVlan => Refusal::new(Reason::InterfaceUnsuitable, Retry::MuchLater),
            Self::NoLibrary => Reason::NoVerbsLibrary.into(),
            Self::NoRawPackets => Reason::NoRawPackets.into(),
            Self::NoPrivilege => NO_PRIVILEGE,
            Self::MemlockLimit => Reason::MemlockLimit.into(),
            Self::LinkDown => Reason::LinkDown.into(),
            Self::Other(refusal) => refusal,
        }
    }
}

impl From<Reason> for Obstacle {
    fn from(reason: Reason) -> Self {
        Self::Other(reason.into())
    }
}

impl From<Obstacle> for Reason {
    fn from(obstacle: Obstacle) -> Self {
        obstacle.refusal().reason
    }
}
