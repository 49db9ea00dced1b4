//! What a give-back does with bytes that are still on the ring, once our own sending has ended.

use super::event::{Action, Actions, Event, Inflow, Refill, RefillEnd, View};
use super::release::{Release, Unread};
use super::terms::{RECALL_LIMIT, Terms};
use crate::shm::ReaderPhase;
use crate::sys::clock::Moment;

/// The wait of a caller that needs the unread bytes on the kernel socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Wait {
    NotBegun,
    ForPartner(Moment),
    /// A dead partner's socket closes a moment after its death shows.
    ForRefill(Moment),
    ForLastRefill,
    Over,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Settling {
    /// The most that has been asked for, and is still to do.
    pub release: Release,
    wait: Wait,
}

impl Settling {
    pub fn new(release: Release) -> Self {
        let wait = Wait::NotBegun;
        Self { release, wait }
    }

    pub fn ask(&mut self, release: Release) {
        self.release.retry = self.release.retry.max(release.retry);
        if release.unread > self.release.unread {
            (self.release.unread, self.wait) = (release.unread, Wait::NotBegun);
        }
    }

    /// Says whether we have given those bytes up, and receive only from the kernel socket.
    pub fn on(
        &mut self,
        event: Event,
        view: &View,
        (inflow, terms): (Inflow, &Terms),
        now: Moment,
        out: &mut Actions,
    ) -> bool {
        let (partner, unread) = (&view.partner, self.release.unread);
        let is_on_ring = matches!(inflow, Inflow::Switching | Inflow::Ring);
        let has_unread = partner.unread > 0 || partner.may_add && partner.recalled > 0;
        let is_for_others = unread == Unread::HandOver || unread == Unread::Leave && view.is_shared;
        let is_orphaned = is_on_ring && partner.has_closed();
        match unread {
            Unread::Keep => return false,
            // Once they are on the kernel socket, it resets the connection if they stay unread.
            Unread::Close if !is_on_ring && !partner.is_overdrawn => return false,
            Unread::Close if view.is_shared && !partner.has_closed() => return true,
            Unread::Close | Unread::Discard | Unread::Reset => {
                out.extend((unread == Unread::Close && has_unread).then_some(Action::ResetOnClose));
                out.extend(is_on_ring.then_some(Action::Close(ReaderPhase::Discarding)));
                return true;
            }
            _ if is_for_others && is_orphaned => {
                return self.advance_refill(event, (view, terms), now, out)
                    && self.reset(inflow, out);
            }
            _ => {}
        }
        if self.wait == Wait::NotBegun {
            self.wait = match partner.is_unresponsive() {
                true => Wait::ForPartner(now),
                false => Wait::ForPartner(now + terms.flush),
            };
        }
        let (Wait::ForPartner(until) | Wait::ForRefill(until)) = self.wait else {
            out.push(Action::Yield);
            return false;
        };
        if now < until && !is_orphaned {
            return false;
        }
        out.extend((now >= until && !partner.is_unresponsive()).then_some(Action::NoteSilence));
        self.wait = Wait::Over;
        if is_for_others && is_on_ring && (terms.may_leave_bytes || partner.is_kept) {
            return self.reset(inflow, out);
        } else if is_for_others {
            out.push(Action::Yield);
        } else {
            self.release.unread = Unread::Keep;
            out.extend((unread == Unread::Claim).then_some(Action::KeepUnread));
            out.extend((unread == Unread::Leave && has_unread).then_some(Action::ResetOnClose));
        }
        false
    }

    /// Another reader needs bytes that the partner will never take back.
    fn advance_refill(
        &mut self,
        event: Event,
        (view, terms): (&View, &Terms),
        now: Moment,
        out: &mut Actions,
    ) -> bool {
        let Event::Refilled(outcome) = event else {
            out.push(Action::Refill(RefillEnd::AsPeer));
            return false;
        };
        let until = match self.wait {
            _ if outcome != Refill::NotYet => return true,
            Wait::ForLastRefill => return true,
            Wait::ForRefill(until) => until,
            _ if view.partner.is_overdrawn => now,
            _ => now + RECALL_LIMIT.max(terms.arrival),
        };
        self.wait = Wait::ForRefill(until);
        if now >= until {
            self.wait = Wait::ForLastRefill;
            out.push(Action::Refill(RefillEnd::Reset));
        }
        false
    }

    /// The other reader gets a reset. We can still read the bytes, unless earlier ones go with it.
    fn reset(&mut self, inflow: Inflow, out: &mut Actions) -> bool {
        let are_lost = inflow != Inflow::Ring;
        self.release.unread = Unread::Keep;
        out.extend([Action::Reset, Action::ReportReset]);
        out.extend(are_lost.then_some(Action::Close(ReaderPhase::Discarding)));
        are_lost
    }

    /// `poll` is when to look for what nothing announces.
    pub fn deadline(&self, poll: Option<Moment>) -> Option<Moment> {
        match self.wait {
            _ if !self.is_awaited() => None,
            Wait::ForPartner(until) => Some(until),
            Wait::ForRefill(_) | Wait::ForLastRefill => poll,
            Wait::NotBegun | Wait::Over => None,
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.release.unread != Unread::Keep && self.wait != Wait::Over
    }
}
