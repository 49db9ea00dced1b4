//! One queue that a UDP socket receives from: a local sender's channel, or an inbox on a NIC ring.
//!
//! A local sender takes its unread datagrams back and sends them through the kernel. Those of a
//! NIC or of a dead sender stay, and are read before the kernel socket's.

use super::release::Unread;
use super::terms::{FLUSH_LIMIT, RECALL_LIMIT};
use crate::sys::clock::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SourcePhase {
    /// The sender is not invited yet, or the steering rules are not installed.
    Pending,
    Open,
    /// Nothing more will come. A live sender has `until` to take back what is unread.
    Draining {
        unread: Unread,
        until: Moment,
    },
    /// The same once it is late. Another reader may still need the datagrams, if the sender dies.
    Overdue,
    /// It is at that.
    Recalled {
        until: Moment,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SourceView {
    pub has_unread: bool,
    /// Nobody will take its datagrams back.
    pub is_orphan: bool,
    pub is_being_taken_back: bool,
    pub is_unresponsive: bool,
    /// Another process may hold the socket.
    pub is_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceAction {
    /// Put the datagrams into the kernel socket, and look again. A group's may have to stay, since
    /// every member would get them again.
    PassToKernel {
        may_drop: bool,
    },
    NoteSilence,
    Remove,
}

impl SourcePhase {
    #[inline]
    pub fn is_closed(self) -> bool {
        !matches!(self, Self::Pending | Self::Open)
    }

    pub fn open(&mut self) {
        if *self == Self::Pending {
            *self = Self::Open;
        }
    }

    /// Begins the give-back, or asks more of the one that is under way.
    pub fn close(&mut self, unread: Unread, now: Moment) {
        match *self {
            Self::Draining { unread: known, .. } if known >= unread => {}
            Self::Recalled { .. } | Self::Overdue if unread < Unread::Close => {}
            _ => {
                let until = now + FLUSH_LIMIT;
                *self = Self::Draining { unread, until };
            }
        }
    }

    /// The sender has frozen the queue, so nothing more can be read from it.
    pub fn recall(&mut self, now: Moment) {
        if !matches!(self, Self::Recalled { .. }) {
            let until = now + RECALL_LIMIT;
            *self = Self::Recalled { until };
        }
    }

    pub fn look(&mut self, view: &SourceView, now: Moment) -> Option<SourceAction> {
        let (unread, until) = match *self {
            Self::Pending | Self::Open => return None,
            Self::Recalled { until } => {
                return (now >= until || !view.is_being_taken_back).then_some(SourceAction::Remove);
            }
            Self::Draining { unread, until } => (unread, until),
            Self::Overdue if view.has_unread && !view.is_orphan => return None,
            Self::Overdue => (Unread::HandOver, now),
        };
        let action = match unread {
            // Sent to a closed port, they would draw errors that Linux had no cause for.
            Unread::Close if view.is_being_taken_back => {
                self.recall(now);
                return None;
            }
            Unread::Close | Unread::Discard | Unread::Reset => return Some(SourceAction::Remove),
            _ if !view.has_unread => {
                self.recall(now);
                return self.look(view, now);
            }
            Unread::Keep => None,
            Unread::Leave if !view.is_shared => None,
            Unread::Flush | Unread::Claim if view.is_orphan => None,
            _ if view.is_orphan => Some(SourceAction::PassToKernel {
                may_drop: unread == Unread::Leave,
            }),
            _ if now >= until => Some(SourceAction::NoteSilence),
            _ if view.is_unresponsive => None,
            _ => return None,
        };
        *self = match unread {
            Unread::HandOver if !view.is_orphan => Self::Overdue,
            _ => Self::Draining {
                unread: Unread::Keep,
                until,
            },
        };
        action
    }

    pub fn deadline(self) -> Option<Moment> {
        match self {
            Self::Draining { unread, until } if unread != Unread::Keep => Some(until),
            Self::Recalled { until } => Some(until),
            _ => None,
        }
    }

    /// As [`super::Handover::grace`].
    pub fn grace(self) -> Option<std::time::Duration> {
        matches!(self, Self::Recalled { .. }).then_some(RECALL_LIMIT)
    }
}
