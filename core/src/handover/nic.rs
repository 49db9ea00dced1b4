//! A flow on a NIC ring. Both directions move at once, and no partner is waited for.

use std::time::Duration;

use super::event::{Action, Actions, Event, Inflow, Outflow, TookBack, View};
use super::release::{Refusal, Release, Retry, Unread};
use super::select::Selector;
use super::stranded::{Need, Outcome, Stranded};
use super::terms::{POLL_GAP, RETURN_LIMIT};
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// How long other threads are given to return from the kernel socket.
const PREPARATION_LIMIT: Duration = Duration::from_secs(1);
/// The same while the peer's segments are held, which such a thread may be waiting for.
const STEERED_LIMIT: Duration = Duration::from_millis(5);
/// A guardian that is running answers in about this time.
const SHORTEST_GUARDIAN_GAP: Duration = Duration::from_micros(20);
const SYMMETRY_GAP: Duration = Duration::from_millis(20);
/// The kernel cannot take a connection back without a route, so that is waited for, as long as
/// Linux would go on retransmitting.
const ROUTE_LIMIT: Duration = Duration::from_secs(15 * 60);
const ROUTE_GAP: Duration = Duration::from_millis(100);
/// A rebuilt socket has no round-trip time, and takes up to 3 s over its first retransmission. With
/// less time than this left, the engine's own retransmissions are the better hope.
const SHORTEST_KERNEL_RUN: Duration = Duration::from_secs(4);
/// Beyond this, the kernel's own limit comes late by only a few percent.
const LONGEST_WATCH: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum OnNic {
    /// The kernel still carries the flow, and new waits go through us.
    Preparing {
        until: Moment,
        /// Once its segments are held, the take-over cannot wait for a call.
        steered: Option<Awaiting>,
    },
    /// The take-over awaits the guardian. A give-back has to wait for its end.
    Parking(Awaiting, Option<Release>),
    /// No route tells whether the peer's segments arrive here, so at first that is checked.
    Running { next_check: Option<Moment> },
    /// It has to leave, and runs on meanwhile.
    AwaitingRoute(Retrying),
    /// The give-back awaits the guardian.
    Unparking(Awaiting, Leaving),
    /// There is no guardian for it, so the engine runs on.
    Stranded(Stranded),
    /// The kernel has the connection again, and has yet to take its last unsent bytes.
    Returning(Retrying),
    /// The kernel carries the flow of a silent peer. Its limit counts from the give-back, so we keep Linux's.
    Unanswered(Retrying),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Leaving {
    refusal: Refusal,
    /// When the peer is to be given up, unless it answers.
    last_chance: Option<Moment>,
    need: Need,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Retrying {
    leaving: Leaving,
    next: Moment,
    until: Moment,
}

impl Retrying {
    fn new(refusal: Refusal, now: Moment, limit: Duration) -> Self {
        Self {
            leaving: Leaving {
                refusal,
                last_chance: None,
                need: Need::Nothing,
            },
            next: now,
            until: now + limit,
        }
    }

    fn await_answer(&mut self, event: Event, now: Moment, out: &mut Actions) -> Option<Refusal> {
        match event {
            Event::GiveBack(release) => return Some(release.refusal()),
            Event::Answered(true) => return Some(self.leaving.refusal),
            Event::Answered(false) if now >= self.until => {
                out.push(Action::TimeOut);
                return Some(self.leaving.refusal);
            }
            Event::Answered(false) => self.next = self.until.min(now + ROUTE_GAP),
            _ => out.extend((now >= self.next).then_some(Action::AskAnswer)),
        }
        None
    }
}

/// When to look for the guardian's answer. Its channel has the time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Awaiting {
    since: Moment,
    next: Moment,
}

impl Awaiting {
    fn new(since: Moment, now: Moment) -> Self {
        let next = now + ((now - since) / 4).clamp(SHORTEST_GUARDIAN_GAP, POLL_GAP);
        Self { since, next }
    }
}

impl OnNic {
    pub fn new(now: Moment) -> Self {
        let until = now + PREPARATION_LIMIT;
        Self::Preparing {
            until,
            steered: None,
        }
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
        if let Self::Parking(awaiting, asked) = self {
            match event {
                Event::AwaitingGuardian => *awaiting = Awaiting::new(awaiting.since, now),
                Event::GiveBack(release) => {
                    *asked = asked
                        .filter(|it| it.unread >= release.unread)
                        .or(Some(release));
                }
                Event::TookOver | Event::Refused(_) => {
                    let next = asked.map_or(event, Event::GiveBack);
                    *self = Self::new(now);
                    return self.on(next, view, now, selector, out);
                }
                _ => out.push(Action::TakeOver),
            }
            return None;
        }
        if matches!(event, Event::GiveBack(release) if release.unread == Unread::Reset) {
            out.push(Action::Reset);
        }
        let event = match event {
            Event::Neglected(_) => Event::RingEnded(Reason::Unread.into()),
            event => event,
        };
        let mut last_chance = None;
        let mut need = match event {
            Event::GiveBack(release) => Need::of(release),
            _ => Need::Nothing,
        };
        let leaving = match (&mut *self, event) {
            (Self::Returning(Retrying { leaving, .. }) | Self::Unparking(_, leaving), _) => {
                // Whoever asks for a give-back needs the borrow to end with it.
                leaving
                    .last_chance
                    .take_if(|_| matches!(event, Event::GiveBack(_)));
                leaving.need = leaving.need.max(need);
                let leaving = *leaving;
                return self.take_back(leaving, event, now, out);
            }
            (Self::Unanswered(waiting), _) => return waiting.await_answer(event, now, out),
            (Self::Stranded(stranded), _) => match stranded.on(event, now, out) {
                Outcome::Stays => None,
                Outcome::Ended => return Some(stranded.refusal),
                Outcome::HasGuardian => {
                    need = stranded.need;
                    Some(stranded.refusal)
                }
            },
            (_, Event::GiveBack(release)) => Some(selector.on_given_back(release.refusal(), now)),
            (_, Event::Refused(refusal)) => Some(selector.on_refused(refusal, now)),
            (_, Event::PaidOff) => {
                selector.backoff.forget_failures();
                None
            }
            (Self::Preparing { until, steered }, Event::Steered) => {
                (*until, *steered) = (now + STEERED_LIMIT, Some(Awaiting::new(now, now)));
                out.push(Action::Look);
                None
            }
            (Self::Preparing { until, steered }, Event::Call | Event::Look)
                if event == Event::Call || steered.is_some() =>
            {
                *steered = steered.map(|awaiting| Awaiting::new(awaiting.since, now));
                let is_watched = view.has_kernel_users || view.has_kernel_registrations;
                out.extend((!is_watched).then_some(Action::TakeOver));
                let refusal = Refusal::STARTING;
                (is_watched && now > *until).then(|| selector.on_refused(refusal, now))
            }
            (Self::Preparing { .. }, Event::AwaitingGuardian) => {
                *self = Self::Parking(Awaiting::new(now, now), None);
                None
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
                    .then(|| selector.on_given_back(waiting.leaving.refusal, now))
            }
            (Self::AwaitingRoute(waiting), Event::Stalled { left, may_run_on }) => {
                waiting.next = now + ROUTE_GAP.min(left);
                last_chance = (left <= LONGEST_WATCH).then(|| now + left);
                (!may_run_on || left.is_zero() || left > SHORTEST_KERNEL_RUN)
                    .then(|| selector.on_given_back(waiting.leaving.refusal, now))
            }
            (Self::AwaitingRoute(waiting), Event::Look) => {
                out.extend((now >= waiting.next).then_some(Action::AskRoute));
                None
            }
            _ => None,
        };
        let mut returning = Retrying::new(leaving?, now, RETURN_LIMIT);
        (returning.leaving.last_chance, returning.leaving.need) = (last_chance, need);
        *self = Self::Returning(returning);
        out.push(Action::TakeBack);
        None
    }

    fn take_back(
        &mut self,
        leaving: Leaving,
        event: Event,
        now: Moment,
        out: &mut Actions,
    ) -> Option<Refusal> {
        let Event::TookBack(outcome) = event else {
            out.push(Action::TakeBack);
            return None;
        };
        let (since, until) = match *self {
            Self::Unparking(awaiting, _) => (awaiting.since, now + RETURN_LIMIT),
            Self::Returning(returning) => (now, returning.until),
            _ => (now, now),
        };
        *self = match outcome {
            TookBack::AwaitingGuardian => Self::Unparking(Awaiting::new(since, now), leaving),
            TookBack::Stranded => {
                out.push(Action::Look);
                Self::Stranded(Stranded::new(leaving.refusal, leaving.need, now))
            }
            TookBack::Part if now < until => Self::Returning(Retrying {
                leaving,
                next: now + POLL_GAP,
                until,
            }),
            TookBack::Part | TookBack::Failed => {
                out.extend([Action::Reset, Action::ReportReset]);
                return Some(leaving.refusal);
            }
            TookBack::Nothing | TookBack::All => {
                let Some(until) = leaving.last_chance else {
                    return Some(leaving.refusal);
                };
                out.push(Action::Show(leaving.refusal.reason));
                Self::Unanswered(Retrying {
                    leaving,
                    next: until.min(now + ROUTE_GAP),
                    until,
                })
            }
        };
        None
    }

    #[inline]
    pub fn is_leaving(&self) -> bool {
        matches!(
            self,
            Self::Parking(_, Some(_)) | Self::Unparking(..) | Self::Returning(_)
        ) || matches!(self, Self::Stranded(stranded) if stranded.need != Need::Nothing)
    }

    pub fn deadline(&self) -> Option<Moment> {
        match self {
            Self::Preparing { steered, .. } => steered.map(|awaiting| awaiting.next),
            Self::Parking(awaiting, _) | Self::Unparking(awaiting, _) => Some(awaiting.next),
            Self::Running { next_check } => *next_check,
            Self::Stranded(stranded) => Some(stranded.next_search),
            Self::AwaitingRoute(retrying)
            | Self::Returning(retrying)
            | Self::Unanswered(retrying) => Some(retrying.next),
        }
    }

    #[inline]
    pub fn inflow(&self) -> Inflow {
        match self {
            Self::Preparing { .. } | Self::Unanswered(_) => Inflow::Switching,
            Self::Running { .. } | Self::AwaitingRoute(_) | Self::Stranded(_) => Inflow::Ring,
            Self::Parking(..) | Self::Unparking(..) => Inflow::Held,
            Self::Returning(_) => Inflow::Kernel,
        }
    }

    #[inline]
    pub fn outflow(&self) -> Outflow {
        match self {
            Self::Preparing { .. } | Self::Unanswered(_) => Outflow::Kernel,
            Self::Running { .. } | Self::AwaitingRoute(_) | Self::Stranded(_) => Outflow::Ring,
            Self::Parking(..) | Self::Unparking(..) | Self::Returning(_) => Outflow::Held,
        }
    }
}
