//! A flow on a NIC ring. Both directions move at once, and no partner is waited for.

use std::time::Duration;

use super::event::{Action, Actions, Event, TookBack, View};
use super::paired::{Inflow, Outflow, POLL_GAP, RETURN_LIMIT};
use super::release::{Refusal, Retry, Unread};
use super::select::Selector;
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// How long other threads are given to return from the kernel socket.
const PREPARATION_LIMIT: Duration = Duration::from_secs(1);
const SYMMETRY_GAP: Duration = Duration::from_millis(20);
/// The kernel cannot take a connection back without a route, so that is waited for, as long as
/// Linux would go on retransmitting.
const ROUTE_LIMIT: Duration = Duration::from_secs(15 * 60);
const ROUTE_GAP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum OnNic {
    /// The kernel still carries the flow, and new waits go through us.
    Preparing { until: Moment },
    /// No route tells whether the peer's segments arrive here, so at first that is checked.
    Running { next_check: Option<Moment> },
    /// It has to leave, and runs on meanwhile.
    AwaitingRoute(Retrying),
    /// The kernel has the connection again, and has yet to take its last unsent bytes.
    Returning(Retrying),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Retrying {
    refusal: Refusal,
    next: Moment,
    until: Moment,
}

impl Retrying {
    fn new(refusal: Refusal, now: Moment, limit: Duration) -> Self {
        Self {
            refusal,
            next: now,
            until: now + limit,
        }
    }

    fn write_on(&mut self, event: Event, now: Moment, out: &mut Actions) -> Option<Refusal> {
        self.next = now + POLL_GAP;
        match event {
            Event::TookBack(TookBack::Part) if now < self.until => return None,
            Event::TookBack(TookBack::Part | TookBack::Failed) => {
                out.extend([Action::Reset, Action::ReportReset]);
            }
            Event::TookBack(TookBack::Nothing | TookBack::All) => {}
            _ => {
                out.push(Action::TakeBack);
                return None;
            }
        }
        Some(self.refusal)
    }
}

impl OnNic {
    pub fn new(now: Moment) -> Self {
        let until = now + PREPARATION_LIMIT;
        Self::Preparing { until }
    }

    /// Returns what to show once the borrow has ended.
    pub fn on(
        &mut self,
        event: Event,
        view: &View,
        now: Moment,
        selector: &mut Selector,
        out: &mut Actions,
    ) -> Option<Refusal> {
        if matches!(event, Event::GiveBack(release) if release.unread == Unread::Reset) {
            out.push(Action::Reset);
        }
        let leaving = match (&mut *self, event) {
            (Self::Returning(returning), _) => return returning.write_on(event, now, out),
            (_, Event::GiveBack(release)) => Some(selector.on_given_back(release.refusal(), now)),
            (_, Event::Refused(refusal)) => Some(selector.on_refused(refusal, now)),
            (_, Event::PaidOff) => {
                selector.backoff.forget_failures();
                None
            }
            (Self::Preparing { until }, Event::Call) => {
                let is_watched = view.has_kernel_users || view.has_kernel_registrations;
                out.extend((!is_watched).then_some(Action::TakeOver));
                let refusal = Refusal::new(Reason::RingStarting, Retry::Soon);
                (is_watched && now > *until).then(|| selector.on_refused(refusal, now))
            }
            (Self::Preparing { .. }, Event::TookOver) => {
                let next_check = Some(now + SYMMETRY_GAP);
                *self = Self::Running { next_check };
                None
            }
            (Self::Running { .. }, Event::RingEnded(refusal)) => {
                *self = Self::AwaitingRoute(Retrying::new(refusal, now, ROUTE_LIMIT));
                out.push(Action::AskRoute);
                None
            }
            (Self::Running { next_check }, Event::PathIsSymmetric(is_symmetric)) => {
                *next_check = is_symmetric.is_none().then(|| now + SYMMETRY_GAP);
                let refusal = Refusal::new(Reason::AsymmetricRoute, Retry::Never);
                (is_symmetric == Some(false)).then_some(refusal)
            }
            (Self::Running { next_check }, Event::Look) => {
                let is_due = next_check.is_some_and(|at| now >= at);
                out.extend(is_due.then_some(Action::AskPathSymmetry));
                None
            }
            (Self::AwaitingRoute(waiting), Event::HasRoute(has_route)) => {
                waiting.next = now + ROUTE_GAP;
                (has_route || now >= waiting.until)
                    .then(|| selector.on_given_back(waiting.refusal, now))
            }
            (Self::AwaitingRoute(waiting), Event::Look) => {
                out.extend((now >= waiting.next).then_some(Action::AskRoute));
                None
            }
            _ => None,
        };
        *self = Self::Returning(Retrying::new(leaving?, now, RETURN_LIMIT));
        out.push(Action::TakeBack);
        None
    }

    pub fn deadline(&self) -> Option<Moment> {
        match self {
            Self::Preparing { .. } => None,
            Self::Running { next_check } => *next_check,
            Self::AwaitingRoute(retrying) | Self::Returning(retrying) => Some(retrying.next),
        }
    }

    #[inline]
    pub fn inflow(&self) -> Inflow {
        match self {
            Self::Preparing { .. } => Inflow::Switching,
            Self::Running { .. } | Self::AwaitingRoute(_) => Inflow::Ring,
            Self::Returning(_) => Inflow::Kernel,
        }
    }

    #[inline]
    pub fn outflow(&self) -> Outflow {
        match self {
            Self::Preparing { .. } => Outflow::Kernel,
            Self::Running { .. } | Self::AwaitingRoute(_) => Outflow::Ring,
            Self::Returning(_) => Outflow::Held,
        }
    }
}
