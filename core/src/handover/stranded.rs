//! A flow that has to leave a NIC ring, while no guardian can take its socket out of repair mode.
//!
//! The engine goes on until one can, and ends the connection itself if that comes first.

use std::time::Duration;

use super::event::{Action, Actions, Event};
use super::release::{Refusal, Release, Unread};
use crate::stats::Reason;
use crate::sys::clock::Moment;

const SEARCH_GAP: Duration = Duration::from_millis(100);
/// For this long after the loss, a call that needs the kernel socket waits for a service to restart.
pub const RESTART_LIMIT: Duration = Duration::from_secs(10);

/// What a give-back's caller cannot do without. Each outweighs those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Need {
    /// The ring serves it as well.
    #[default]
    Nothing,
    Kernel,
    /// It is done with the socket, whose bytes have yet to be delivered.
    Delivery,
    Reset,
}

impl Need {
    pub fn of(release: Release) -> Self {
        match (release.unread, release.reason) {
            (Unread::Discard | Unread::Reset, _) | (_, Reason::InternalError) => Self::Reset,
            (Unread::Leave | Unread::Close, _) => Self::Delivery,
            (Unread::Flush | Unread::HandOver, _) | (_, Reason::UnservedCall | Reason::IoUring) => {
                Self::Kernel
            }
            (Unread::Keep | Unread::Claim, _) => Self::Nothing,
        }
    }
}

pub(super) enum Outcome {
    Stays,
    HasGuardian,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stranded {
    pub refusal: Refusal,
    pub need: Need,
    pub next_search: Moment,
    since: Moment,
}

impl Stranded {
    pub fn new(refusal: Refusal, need: Need, now: Moment) -> Self {
        Self {
            refusal,
            need,
            next_search: now + SEARCH_GAP,
            since: now,
        }
    }

    pub fn on(&mut self, event: Event, now: Moment, out: &mut Actions) -> Outcome {
        match event {
            Event::HasGuardian(true) => return Outcome::HasGuardian,
            Event::HasGuardian(false) => self.next_search = now + SEARCH_GAP,
            Event::GiveBack(release) => {
                self.need = self.need.max(Need::of(release));
                if release.retry >= self.refusal.retry {
                    self.refusal = release.refusal();
                }
            }
            _ => {}
        }
        let last = match self.need {
            Need::Delivery => Action::Orphan,
            Need::Reset => Action::Abandon,
            Need::Kernel if event == Event::HasGuardian(false) && self.is_hopeless(now) => {
                Action::Abandon
            }
            _ if event == Event::HasGuardian(false) => return Outcome::Stays,
            need => {
                let is_due =
                    now >= self.next_search || need == Need::Kernel && self.is_hopeless(now);
                out.push(Action::Tend);
                out.extend(is_due.then_some(Action::AskGuardian));
                return Outcome::Stays;
            }
        };
        out.push(last);
        Outcome::Ended
    }

    fn is_hopeless(&self, now: Moment) -> bool {
        now >= self.since + RESTART_LIMIT
    }
}
