//! The bytes that a partner had on the local ring when a forked child began to use the socket.
//!
//! The child reads only the kernel socket. A live partner sends them there, however late, and those
//! of a dead one are put there by a refill. Until then, an end of file is not the stream's.

use std::time::Duration;

use super::event::{Refill, RefillEnd};
use super::terms::{HAND_OVER_LIMIT, RECALL_LIMIT};
use crate::sys::clock::Moment;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Inheritance {
    /// Since when nothing but a refill, or a take-back that is under way, could bring the bytes.
    ended: Option<Moment>,
}

/// The kernel socket is asked before the queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct InheritanceView {
    /// The kernel socket shows an ending, or the partner is dead.
    pub has_ended: bool,
    pub has_unread: bool,
    pub is_being_taken_back: bool,
    /// That has got as far as the partner's kernel socket, which outlives it.
    pub is_written_back: bool,
    /// The parent has moved some into its own memory.
    pub is_kept_by_parent: bool,
    /// What has come of [`InheritanceStep::Refill`], just before this view.
    pub refilled: Option<(RefillEnd, Refill)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InheritanceStep {
    Wait,
    Refill(RefillEnd),
    Reset,
    Settled,
}

impl Inheritance {
    /// As [`super::Handover::grace`].
    pub const GRACE: Duration = RECALL_LIMIT;

    /// Nothing announces the partner's death to a child.
    pub const LOOK_GAP: Duration = Duration::from_millis(100);

    pub fn look(&mut self, view: &InheritanceView, now: Moment) -> InheritanceStep {
        self.ended.take_if(|_| !view.has_ended);
        match view.refilled {
            _ if view.is_kept_by_parent => InheritanceStep::Reset,
            _ if !view.has_unread && !view.is_being_taken_back => InheritanceStep::Settled,
            _ if view.has_ended && view.is_written_back => InheritanceStep::Settled,
            None if view.has_unread => InheritanceStep::Refill(RefillEnd::AsPeer),
            Some((_, Refill::Impossible)) if view.has_unread => InheritanceStep::Reset,
            _ if !view.has_ended || now - *self.ended.get_or_insert(now) < HAND_OVER_LIMIT => {
                InheritanceStep::Wait
            }
            Some((RefillEnd::AsPeer, _)) if view.has_unread => {
                InheritanceStep::Refill(RefillEnd::Reset)
            }
            _ => InheritanceStep::Reset,
        }
    }
}
