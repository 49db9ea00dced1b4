//! One end of a TCP flow: on the kernel, pairing, or borrowed.

use std::time::Duration;

use super::event::{Action, Actions, Event, Inflow, Outflow, View};
use super::nic::OnNic;
use super::paired::Paired;
use super::release::{Refusal, Retry};
use super::schedule::Schedule;
use super::select::{RingKind, Selector};
use super::terms::{POLL_GAP, Terms};
use crate::stats::Reason;
use crate::sys::clock::Moment;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State {
    Kernel,
    Pairing { looks: u32 },
    Paired(Paired),
    OnNic(OnNic),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Handover {
    state: State,
    selector: Selector,
    /// If the flow is eager.
    schedule: Option<Schedule>,
}

impl Handover {
    pub fn new(selector: Selector) -> Self {
        Self {
            state: State::Kernel,
            selector,
            schedule: None,
        }
    }

    /// Forgets everything but the rings that the process has, as a forked child does.
    pub fn start_over(&mut self, borrow_after: u32) {
        let was_eager = self.schedule.is_some();
        *self = Self::new(self.selector.renewed(borrow_after));
        if was_eager {
            self.hurry(Moment::default());
        }
    }

    fn hurry(&mut self, now: Moment) {
        self.selector.hurry();
        self.schedule = Some(Schedule::new(now));
    }

    pub fn on(&mut self, event: Event, view: &View, now: Moment) -> Actions {
        match (event, self.schedule) {
            (Event::Hurry, _) => {
                self.hurry(now);
                Actions::new()
            }
            (_, Some(schedule)) => self.on_eager(event, schedule, view, now),
            (_, None) => self.step(event, view, now),
        }
    }

    /// A turn does what a call otherwise would. A call can only bring the next turn forward.
    fn on_eager(
        &mut self,
        event: Event,
        mut schedule: Schedule,
        view: &View,
        now: Moment,
    ) -> Actions {
        let was_on_ring = self.outflow() == Outflow::Ring;
        let is_unattached = self.is_on_kernel() && !view.is_kernel_only;
        let out = match event {
            Event::Call if is_unattached || self.state.is_preparing() => {
                schedule.count_call(now);
                if self.selector.backoff.count_call() {
                    schedule.hasten(now);
                }
                Actions::new()
            }
            Event::Turn => {
                self.selector.backoff.wait(0);
                self.step(Event::Call, view, now)
            }
            Event::Neglected(pause) => {
                schedule.hold(pause);
                self.step(Event::Neglected(0), view, now)
            }
            _ => self.step(event, view, now),
        };
        if was_on_ring {
            schedule.note_on_ring(now);
        }
        let has_ended = out.iter().any(|action| matches!(action, Action::End(_)));
        if has_ended || matches!(event, Event::Turn | Event::Pairing(_)) {
            schedule.put_off(self.selector.backoff.calls_left(), now);
        }
        if event == Event::Attached {
            schedule.hasten(now);
        } else if self.state.is_preparing() {
            schedule.hasten(now + POLL_GAP);
        }
        self.schedule = Some(schedule);
        out
    }

    /// When [`Event::Turn`] is due.
    pub fn next_turn(&self) -> Option<Moment> {
        let is_wanted = match &self.state {
            State::Kernel | State::Pairing { .. } => true,
            State::Paired(paired) => !paired.is_leaving() && !self.is_on_ring(),
            state => state.is_preparing(),
        };
        self.schedule.filter(|_| is_wanted)?.due()
    }

    /// Whether both directions have moved there.
    pub fn is_on_ring(&self) -> bool {
        self.outflow() == Outflow::Ring && self.inflow() != Inflow::Kernel
    }

    fn step(&mut self, event: Event, view: &View, now: Moment) -> Actions {
        let (mut out, selector) = (Actions::new(), &mut self.selector);
        if event == Event::Call && view.has_kernel_registrations && self.state.awaits_waiters() {
            // Most one-shots are soon armed again, which lifts them at no cost.
            if selector.backoff.count_call() {
                selector.put_off(Retry::Later);
                out.push(Action::LiftOneShots);
            }
        }
        if let Event::Neglected(pause) = event {
            selector.backoff.hold(pause);
        }
        let ring = selector.ring();
        let ended = match &mut self.state {
            State::Paired(paired) => (paired.on(event, view, now, &mut out))
                .map(|refusal| selector.on_given_back(refusal, now)),
            State::OnNic(nic) => nic.on(event, view, now, selector, &mut out),
            State::Kernel | State::Pairing { .. } => self.attempt(event, view, now, &mut out),
        };
        if let Some(refusal) = ended {
            self.state = State::Kernel;
            out.push(Action::End(refusal));
            // Both ends have to start pairing, and this may be the last call for a while.
            if (ring, self.ring()) == (RingKind::Local, RingKind::Rdma) {
                out.push(Action::Try(RingKind::Rdma));
            }
        }
        out
    }

    /// Returns why the attempt has ended, if it has.
    fn attempt(
        &mut self,
        event: Event,
        view: &View,
        now: Moment,
        out: &mut Actions,
    ) -> Option<Refusal> {
        let selector = &mut self.selector;
        match event {
            Event::Call if !view.is_kernel_only => {
                out.extend(selector.take_turn(now).map(Action::Try));
            }
            Event::Call if self.state != State::Kernel => return Some(Reason::HandedOver.into()),
            Event::NotYet(calls) => {
                self.state = State::Kernel;
                selector.backoff.wait(calls);
            }
            Event::Pairing(reason) => {
                let looks = match self.state {
                    State::Pairing { looks } => looks.saturating_add(1),
                    _ => 1,
                };
                self.state = State::Pairing { looks };
                selector.backoff.pace(looks);
                out.push(Action::Show(selector.reason_while_pairing(reason)));
            }
            Event::Attached => {
                self.state = match selector.ring() {
                    RingKind::Local if view.partner.is_bridged => {
                        State::Paired(Paired::new(&Terms::BRIDGE))
                    }
                    RingKind::Local => State::Paired(Paired::new(&Terms::SHARED_MEMORY)),
                    RingKind::Rdma => State::Paired(Paired::new(&Terms::NETWORK)),
                    RingKind::Nic => State::OnNic(OnNic::new(now)),
                };
                selector.on_borrowed();
                out.push(Action::Drive);
            }
            Event::Refused(refusal) => return Some(selector.on_refused(refusal, now)),
            Event::GiveBack(release) => {
                selector.put_off(Retry::Later);
                return Some(release.refusal());
            }
            _ => {}
        }
        None
    }

    /// When [`Event::Look`] is due, if nothing else happens.
    pub fn deadline(&self) -> Option<Moment> {
        match &self.state {
            State::Paired(paired) => paired.deadline(),
            State::OnNic(nic) => nic.deadline(),
            State::Kernel | State::Pairing { .. } => None,
        }
    }

    /// Counts a call on the kernel in place of [`Event::Call`], if that would do no more.
    #[inline]
    pub fn skip_call(&mut self) -> bool {
        self.is_on_kernel() && self.schedule.is_none() && !self.selector.backoff.count_call()
    }

    #[inline]
    pub fn is_on_kernel(&self) -> bool {
        matches!(self.state, State::Kernel | State::Pairing { .. })
    }

    #[inline]
    pub fn ring(&self) -> RingKind {
        self.selector.ring()
    }

    #[inline]
    pub fn inflow(&self) -> Inflow {
        match &self.state {
            State::Paired(paired) => paired.inflow(),
            State::OnNic(nic) => nic.inflow(),
            State::Kernel | State::Pairing { .. } => Inflow::Kernel,
        }
    }

    #[inline]
    pub fn outflow(&self) -> Outflow {
        match &self.state {
            State::Paired(paired) => paired.outflow(),
            State::OnNic(nic) => nic.outflow(),
            State::Kernel | State::Pairing { .. } => Outflow::Kernel,
        }
    }

    /// Whether a give-back has begun and not ended.
    #[inline]
    pub fn is_leaving(&self) -> bool {
        match &self.state {
            State::Paired(paired) => paired.is_leaving(),
            State::OnNic(nic) => nic.is_leaving(),
            State::Kernel | State::Pairing { .. } => false,
        }
    }

    /// Whether whoever asked for the give-back has to go on waiting. The deadlines bound that.
    pub fn is_settling(&self) -> bool {
        match &self.state {
            State::Paired(paired) => paired.is_settling(),
            _ => self.is_leaving(),
        }
    }

    /// Whether unread bytes have yet to reach the kernel socket, or to give way to a reset.
    pub fn owes_other_reader(&self) -> bool {
        matches!(&self.state, State::Paired(paired) if paired.owes_other_reader())
    }

    /// Whether the kernel socket is being parked or rebuilt, so that no call may touch it.
    #[inline]
    pub fn is_in_transit(&self) -> bool {
        matches!(
            self.state,
            State::OnNic(OnNic::Parking(..) | OnNic::Unparking(..))
        )
    }

    /// Whether a call that blocked in the kernel could miss the error that we are about to give.
    #[inline]
    pub fn is_unanswered(&self) -> bool {
        matches!(self.state, State::OnNic(OnNic::Unanswered(_)))
    }

    /// Whether [`Event::Congested`] would be news.
    #[inline]
    pub fn heeds_congestion(&self) -> bool {
        matches!(&self.state, State::Paired(paired) if paired.heeds_congestion())
    }

    /// Whether sends would take a ring, if the kernel socket's bytes were acknowledged.
    #[inline]
    pub fn is_behind(&self) -> bool {
        matches!(&self.state, State::Paired(paired) if paired.is_behind())
    }

    /// While bytes that the program may know of are between the ring and the kernel socket: the
    /// limit of the [`super::WaitBudget`] under which a call that misses them waits.
    pub fn grace(&self) -> Option<Duration> {
        match &self.state {
            State::Paired(paired) => paired.grace(),
            State::OnNic(nic) => (nic.inflow() == Inflow::Held).then_some(Duration::MAX),
            _ => None,
        }
    }

    /// FIONREAD, from the kernel socket's count and a view that was taken after it.
    pub fn readable(&self, in_kernel: u64, view: &View) -> u64 {
        match &self.state {
            State::Paired(paired) => paired.readable(in_kernel, view),
            _ => in_kernel,
        }
    }
}

impl State {
    fn is_preparing(&self) -> bool {
        matches!(self, Self::OnNic(OnNic::Preparing { .. }))
    }

    /// Whether the borrow can go no further while a waiter watches the kernel socket alone.
    fn awaits_waiters(&self) -> bool {
        match self {
            Self::Paired(paired) => paired.inflow() == Inflow::Kernel && !paired.is_leaving(),
            Self::OnNic(_) => self.is_preparing(),
            Self::Kernel | Self::Pairing { .. } => false,
        }
    }
}
