//! A TCP socket: it tells its machine what happens, and does what the machine asks.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::admission::{Admission, Whereabouts};
use super::approach::{Approach, Look};
use super::attempt::{Origin, Pairing, check_delivery};
use super::heir::Heir;
use super::meter::Meter;
use super::nic::NicPath;
use super::paired::PairedPath;
use super::parked;
use super::path::StreamPath;
use super::stand_in::StandIn;
use super::starved::Starvation;
use super::stranded::Stranding;
use crate::config;
use crate::fd::Direction;
use crate::handover::{Action, Event, Handover, Inflow, Outflow, Refusal, Release};
use crate::handover::{PendingError, Retry, RingKind, Selector, TookBack, View};
use crate::proto::tcp::Engine;
use crate::ring::local::{LocalChannel, Progress, SharedMemory};
use crate::ring::nic::{self, Connection};
use crate::ring::rdma::{self, Remote};
use crate::socket::base::Base;
use crate::socket::link::Link;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::{Errno, side_stack};

/// An enum, so that the fast path stays inlined.
pub(super) enum AnyPath {
    None,
    Local(PairedPath<SharedMemory>),
    Rdma(PairedPath<Remote>),
    Nic(Box<NicPath>),
}

/// Evaluates `$work` on a [`StreamPath`] of any kind, if there is one.
macro_rules! on_path {
    ($any:expr, $path:ident => $work:expr) => {
        match $any {
            AnyPath::None => None,
            AnyPath::Local($path) => Some($work),
            AnyPath::Rdma($path) => Some($work),
            AnyPath::Nic($path) => Some($work),
        }
    };
}
pub(super) use on_path;

/// What needs no word with the machine, while the path is quiet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Steady {
    Nothing,
    Sends,
    Everything,
}

pub struct Stream {
    pub base: Base,
    pub(in crate::socket) handover: Handover,
    pub(super) steady: Steady,
    pub(super) path: AnyPath,
    pub(super) meter: Meter,
    pub(super) admission: Admission,
    approach: Option<Approach>,
    pairing: Option<Pairing>,
    /// In a forked child, until the kernel socket has all that was on the parent's ring.
    pub(super) heir: Option<Box<Heir>>,
    pub(super) stranding: Option<Box<Stranding>>,
    pub(super) starvation: Option<Box<Starvation>>,
    pub origin: Origin,
}

impl Stream {
    pub fn new(mut base: Base, origin: Origin) -> Self {
        let (config, has_nic, has_rdma) = (config::current(), nic::is_possible(), rdma::is_on());
        if !config.local && !has_nic && !has_rdma {
            base.keep_on_kernel(Reason::LocalRingOff);
            base.set_path(Err(Reason::LocalRingOff));
        }
        Self {
            base,
            handover: Handover::new(Selector::new(config.borrow_after, has_rdma, has_nic)),
            steady: Steady::Nothing,
            path: AnyPath::None,
            meter: Meter::default(),
            admission: Admission::new(),
            approach: None,
            pairing: None,
            heir: None,
            stranding: None,
            starvation: None,
            origin,
        }
    }

    pub fn on_connected(&mut self) {
        (self.origin, self.meter.has_sent_syn) = (Origin::Connected, true);
        self.admission = Admission::new();
    }

    /// Called once its addresses are known.
    pub fn plan_approach(&mut self) {
        if self.base.is_kernel_only() || self.approach.is_some() || self.is_active() {
            return;
        }
        self.approach = Approach::new(&self.base, self.origin);
        if (self.approach.as_ref()).is_some_and(|it| it.calls_before_first_look() == 0) {
            self.run(Event::NotYet(0));
        }
    }

    /// Called before its last descriptor is closed.
    pub fn note_end(&self) {
        (self.approach.as_ref()).inspect(|approach| approach.note_end(&self.base));
    }

    /// Reports `event`, and then whatever comes of the machine's actions.
    #[inline(never)]
    pub(super) fn run(&mut self, event: Event) {
        side_stack::run_inside(|| self.run_actions(event));
    }

    fn run_actions(&mut self, event: Event) {
        self.steady = Steady::Nothing;
        if matches!(event, Event::GiveBack(_)) {
            self.end_probe();
        }
        let (mut event, now) = (Some(event), Moment::now());
        let mut actions = SmallVec::<[Action; 12]>::new();
        loop {
            if let Some(event) = event {
                let view = self
                    .view_for(self.handover.is_leaving() || matches!(event, Event::GiveBack(_)));
                actions.extend(self.handover.on(event, &view, now).into_iter().rev());
            }
            match actions.pop() {
                Some(action) => event = self.perform(action),
                None => break,
            }
        }
        let outflow = self.handover.outflow();
        if let Some(link) = self.base.link().filter(|_| self.base.is_borrowed()) {
            link.set_outflow(outflow);
            // Receives have gone back to the kernel socket.
            if self.handover.is_leaving()
                && matches!(self.handover.inflow(), Inflow::Kernel | Inflow::Returning)
            {
                self.local_channel()
                    .inspect(|channel| channel.note_recall());
            }
        }
        self.steady = match self.handover.inflow() {
            _ if outflow != Outflow::Ring || self.stranding.is_some() => Steady::Nothing,
            Inflow::Ring => Steady::Everything,
            Inflow::Switching => Steady::Sends,
            Inflow::Kernel if self.base.may_wait_unseen() => Steady::Sends,
            Inflow::Kernel | Inflow::Returning | Inflow::Held => Steady::Nothing,
        };
        let turn = self.handover.next_turn().filter(|_| self.base.is_hurried());
        (self.base).wake_by(self.handover.deadline().into_iter().chain(turn).min(), now);
    }

    pub(super) fn view(&self) -> View {
        self.view_for(self.handover.is_leaving())
    }

    fn view_for(&self, is_leaving: bool) -> View {
        let base = &self.base;
        let will_take_back = is_leaving && self.handover.outflow() != Outflow::Kernel;
        let is_lost = || on_path!(&self.path, path => path.is_lost(base.kernel())) == Some(true);
        View {
            is_kernel_only: base.is_kernel_only() || base.settlers > 0 || self.heir.is_some(),
            is_shared: base.holding().is_shared(),
            is_lost: base.kernel().0 < 0 || will_take_back && is_lost(),
            has_kernel_readers: base.in_kernel.any_in(Direction::Receive),
            has_kernel_writers: base.in_kernel.any_in(Direction::Send),
            has_kernel_users: !base.in_kernel.is_empty(),
            has_kernel_registrations: base.is_borrowed() && !base.registrations.are_lifted(),
            may_wait_unseen: base.may_wait_unseen(),
            kernel_read: self.meter.on_kernel[Direction::Receive],
            partner: on_path!(&self.path, path => path.partner(is_leaving)).unwrap_or_default(),
        }
    }

    fn perform(&mut self, action: Action) -> Option<Event> {
        // The partner's take-back needs the room that the ring's traffic would have made.
        if matches!(action, Action::Close(_) | Action::End(_)) {
            self.sample(Moment::now());
        }
        let (base, meter) = (&mut self.base, &mut self.meter);
        let give_back = |refusal: Refusal| Event::GiveBack(refusal.into());
        match action {
            Action::Look => return Some(Event::Look),
            Action::Try(ring) => return Some(self.attempt(ring).unwrap_or_else(Event::Refused)),
            Action::Show(reason) => base.set_path(Err(reason)),
            Action::Drive => return Some(self.drive().map_or_else(give_back, |()| Event::Call)),
            Action::LiftOneShots => {
                let lifted = base.lift_registrations(true);
                return Some(lifted.map_or_else(give_back, |()| Event::Lifted));
            }
            Action::TakeBack => {
                let outcome = on_path!(&mut self.path, path => path.take_back(base, meter))?;
                if outcome == TookBack::Stranded {
                    let connection = Arc::clone(self.connection()?);
                    let changes = self.admission.changes;
                    self.stranding = Some(Stranding::new(&mut self.base, connection, changes));
                }
                return Some(Event::TookBack(outcome));
            }
            Action::Tend => {
                if let AnyPath::Nic(path) = &mut self.path {
                    path.keep_buffers();
                }
                return self.stranding.as_mut()?.tend(base);
            }
            Action::AskGuardian => {
                let ended = self.stranding.take_if(|it| it.seek_guardian(base));
                return Some(Event::HasGuardian(ended.is_some()));
            }
            Action::Orphan => self.stranding.as_mut()?.orphan(base),
            Action::Abandon => self.stranding.as_mut()?.abandon(base),
            Action::Reset => parked::reset(base.kernel()),
            Action::ReportReset => base.report_reset(),
            Action::TimeOut => {
                base.kernel().reset();
                base.kernel().take_error();
                base.set_error(PendingError::Held(Errno::TIMEDOUT));
            }
            Action::Yield => base.unlock_as_driver(),
            Action::End(refusal) => {
                self.admission.is_refused = refusal.reason == Reason::NotAdmitted;
                // A turn that has found no proof leaves the probe to bring one.
                if !self.admission.is_refused || base.is_borrowed() {
                    self.admission.end_probe(base.kernel());
                }
                if let AnyPath::Nic(path) = &self.path {
                    path.doubt
                        .inspect(|&doubt| self.admission.proof.call_in_doubt(doubt));
                }
                on_path!(&self.path, path => meter.history.close(path.totals()));
                match refusal.retry {
                    // That no ring would have it is nothing to tell other holders.
                    Retry::Never if !base.is_borrowed() => base.keep_on_kernel(refusal.reason),
                    _ => base.note_retry(refusal),
                }
                base.set_link(None);
                on_path!(&mut self.path, path => path.perform(action, base, meter));
                (self.path, self.pairing, self.stranding) = (AnyPath::None, None, None);
                self.approach.iter_mut().for_each(Approach::withdraw_offers);
                base.set_path(Err(refusal.reason));
            }
            _ => {
                let event = on_path!(&mut self.path, path => path.perform(action, base, meter))?;
                if event == Some(Event::TookOver) {
                    self.show_ring();
                } else if matches!(action, Action::Open | Action::Close(_)) {
                    self.follow_switch();
                } else if matches!((action, event), (Action::TakeOver, Some(Event::Refused(_)))) {
                    self.starvation = Starvation::suspect(&self.base);
                    self.follow_starvation();
                }
                return event;
            }
        }
        None
    }

    fn attempt(&mut self, ring: RingKind) -> Result<Event, Refusal> {
        let (base, meter, admission) = (&mut self.base, &mut self.meter, &mut self.admission);
        let pairing = match &mut self.pairing {
            _ if ring == RingKind::Nic => None,
            Some(pairing) => Some(pairing),
            none => {
                // Most attempts find no partner, and those should not start the watch.
                if admission.is_outdated() || admission.proof.doubt().is_some() {
                    admission.check(base.kernel(), ring)?;
                }
                let approach = self.approach.as_mut().filter(|_| !base.wishes.is_eager);
                let bytes = meter.on_kernel.0.iter().sum();
                match approach.map_or(Look::Handshake, |it| it.look(base, bytes)) {
                    Look::NotYet(calls) => return Ok(Event::NotYet(calls)),
                    Look::Paired(channel) => {
                        admission.partner = Some(Whereabouts::ThisNamespace);
                        self.path = AnyPath::Local(PairedPath::new(channel, base));
                        return Ok(Event::Attached);
                    }
                    Look::Handshake => {}
                }
                let past = (self.origin, admission.partner.is_some());
                let pairing = none.insert(Pairing::start(ring, base, meter, past)?);
                if let (Pairing::Local(pairing), Some(approach)) = (&mut *pairing, &self.approach) {
                    pairing.serve(approach.service, approach.is_port_busy());
                }
                Some(pairing)
            }
        };
        self.path = match pairing {
            None => AnyPath::Nic(NicPath::prepare(base, meter, admission)?),
            Some(Pairing::Local(pairing)) => match pairing.advance()? {
                Progress::Waiting(reason) => return Ok(Event::Pairing(reason)),
                Progress::Paired(channel) => {
                    admission.partner = Some(match channel.transport.crosses_namespaces() {
                        true => Whereabouts::OtherNamespace,
                        false if pairing.is_redirected() => Whereabouts::Redirected,
                        false => Whereabouts::ThisNamespace,
                    });
                    AnyPath::Local(PairedPath::new(channel, base))
                }
            },
            Some(Pairing::Rdma(pairing)) => match pairing.advance()? {
                None => return Ok(Event::Pairing(Reason::Pairing)),
                Some(channel) => AnyPath::Rdma(PairedPath::new(channel, base)),
            },
        };
        self.pairing = None;
        Ok(Event::Attached)
    }

    fn drive(&mut self) -> Result<(), Refusal> {
        self.end_probe();
        self.base
            .set_link(on_path!(&self.path, path => path.link()));
        if self.is_on_nic() {
            self.base.set_path(Err(Reason::RingStarting));
        } else {
            self.show_ring();
            // The program has had time to set an option while the flow paired.
            check_delivery(&mut self.base, self.handover.ring())
                .inspect_err(|_| self.approach.iter().for_each(Approach::note_refusal))?;
            self.admission
                .check(self.base.kernel(), self.handover.ring())?;
            // Such a connection does not show that a refill would get through.
            if let (Some(Whereabouts::Redirected | Whereabouts::OtherNamespace), Some(local)) =
                (self.admission.partner, self.base.local())
            {
                StandIn::check_reachable(local)?;
            }
        }
        self.base.begin_driving()
    }

    fn show_ring(&mut self) {
        on_path!(&self.path, path => self.base.set_path(Ok(path.kind())));
    }

    /// Called at the start of every send and receive on the slow path.
    #[inline(always)]
    pub(super) fn begin_call(&mut self) {
        let is_steady = self.is_steady() && self.handover.inflow() != Inflow::Kernel;
        match &self.path {
            AnyPath::Local(path) if is_steady && path.is_quiet() => {}
            AnyPath::Rdma(path) if is_steady && path.is_quiet() => {}
            AnyPath::Nic(_) if is_steady => self.hear_news(),
            _ => self.begin_unsteady_call(),
        }
    }

    #[inline(never)]
    fn begin_unsteady_call(&mut self) {
        if !self.skip_call() {
            if self.base.is_kernel_only() {
                self.approach.iter_mut().for_each(Approach::withdraw_offers);
            }
            self.base.note_epoll_waits();
            self.hear_news();
            self.run(Event::Call);
        }
    }

    /// Counts a send or receive on the kernel, if there is nothing else to see to.
    #[inline(always)]
    pub fn skip_call(&mut self) -> bool {
        match self.base.is_kernel_only() {
            _ if self.heir.is_some() => false,
            true => !self.is_active(),
            false => self.handover.skip_call(),
        }
    }

    #[inline]
    pub fn hear_news(&mut self) {
        if self.heir.is_some() {
            return self.follow_inheritance();
        }
        let (base, meter) = (&self.base, &mut self.meter);
        let news = on_path!(&mut self.path, path => path.news(base, meter));
        self.report(news.flatten());
    }

    /// Whether a late partner has yet to take back bytes that come before the kernel socket's.
    pub fn awaits_partner(&self) -> bool {
        let partner = self.view().partner;
        // Those of one that has died are awaited too, until the refill.
        let is_to_come = !partner.has_closed() || self.handover.owes_other_reader();
        self.heir.is_some() || partner.unread > 0 && is_to_come && !partner.is_kept
    }

    #[inline(always)]
    pub(super) fn report(&mut self, event: Option<Event>) {
        if let Some(event) = event {
            self.run(event);
        }
    }

    pub(in crate::socket) fn give_back(&mut self, release: Release) {
        self.run(Event::GiveBack(release));
    }

    /// Says whether it has served the shutdown, which then must not reach the kernel.
    pub fn shut_down_if_stranded(&mut self, how: c_int) -> bool {
        let stranding = self.stranding.as_mut();
        stranding.map(|it| it.shut_down(&self.base, how)).is_some()
    }

    /// Restores the options that a probe of the host's rules has changed.
    pub fn end_probe(&mut self) {
        self.admission.end_probe(self.base.kernel());
    }

    pub fn look(&mut self) {
        self.follow_starvation();
        self.hear_news();
        if let AnyPath::Nic(path) = &self.path {
            path.fetch_send_stamps(&mut self.base);
        }
        self.run(Event::Look);
    }

    pub(in crate::socket) fn on_lifted(&mut self) {
        if self.base.is_borrowed() && self.steady == Steady::Nothing {
            self.run(Event::Lifted);
        }
    }

    fn book_pause(&self, limit: Duration) -> Option<Duration> {
        match on_path!(&self.path, path => path.responsiveness())? {
            Some(partner) => partner.book_pause(limit),
            None => Some(self.handover.deadline()? - Moment::now()),
        }
    }

    pub(in crate::socket) fn settling_pause(&self) -> Option<Duration> {
        (self.handover.is_settling()).then(|| self.book_pause(Duration::MAX))?
    }

    #[inline]
    pub(in crate::socket) fn grace_pause(&self) -> Option<Duration> {
        match &self.heir {
            _ if self.is_steady() => None,
            Some(heir) => heir.grace_pause(),
            None => self.book_pause(self.handover.grace()?),
        }
    }

    #[inline(always)]
    pub(in crate::socket) fn is_steady(&self) -> bool {
        self.steady != Steady::Nothing
    }

    /// As on Linux, bytes that have arrived come before the error.
    #[inline]
    pub(in crate::socket) fn take_error(&mut self, direction: Direction) -> Option<Errno> {
        let has_bytes = || {
            let (kernel, link) = (self.base.kernel(), self.base.link());
            kernel.unread().is_ok_and(|unread| unread > 0)
                || link.is_some_and(|link| link.channel.unread() > 0)
        };
        (self.base.may_have_error()
            && !self.handover.is_in_transit()
            && (direction == Direction::Send || !has_bytes()))
        .then(|| self.base.take_error())?
    }

    #[inline]
    pub(in crate::socket) fn count_on_kernel(&mut self, direction: Direction, bytes: usize) {
        self.meter.add(direction, bytes);
        self.meter.traffic.note_call(direction, bytes);
        self.base.count_on_kernel(direction, bytes);
        if direction == Direction::Send && self.handover.is_behind() {
            side_stack::run_inside(|| self.review_backlog());
        }
    }

    /// It follows a send, so that none is refused just after a wait has shown room.
    #[cold]
    fn review_backlog(&mut self) {
        let (kernel, channel) = (self.base.kernel(), self.local_channel());
        kernel.push();
        if channel.is_some_and(|it| kernel.outgoing().unwrap_or(0) >= it.capacity() as u64) {
            self.run(Event::Congested);
        }
    }

    /// Takes in all that has arrived, and acts on it.
    pub fn catch_up(&mut self) {
        if on_path!(&self.path, path => path.gather()).is_some() || self.heir.is_some() {
            self.look();
        }
    }

    pub fn undelivered(&self) -> usize {
        on_path!(&self.path, path => path.undelivered()).unwrap_or(0)
    }

    pub fn is_on_nic(&self) -> bool {
        matches!(self.path, AnyPath::Nic(_))
    }

    /// Whether a NIC ring is what it has, or would get next.
    pub fn is_for_nic(&self) -> bool {
        self.handover.ring() == RingKind::Nic
    }

    /// While a NIC ring runs it.
    pub fn connection(&self) -> Option<&Arc<Connection>> {
        match &self.path {
            AnyPath::Nic(path) => path.connection(),
            _ => None,
        }
    }

    pub fn ask_engine<T>(&self, question: impl FnOnce(&Engine) -> T) -> Option<T> {
        self.connection()?.inspect(question)
    }

    #[inline]
    pub fn local_channel(&self) -> Option<&LocalChannel> {
        match &self.path {
            AnyPath::Local(path) => Some(&path.link.channel),
            _ => None,
        }
    }

    /// The link that a receive can sleep on alone: nothing is expected of its kernel socket. That
    /// is looked at once in a `gap`, since a run of such sleeps never would.
    #[inline]
    pub fn link_for_futex_wait(&mut self, gap: Duration) -> Option<Arc<Link<LocalChannel>>> {
        if let AnyPath::Local(path) = &mut self.path
            && path.kernel_checked + gap < Moment::of_last_tick()
        {
            let news = path.check_kernel(self.base.kernel());
            self.report(news);
        }
        match &self.path {
            AnyPath::Local(path) if self.steady == Steady::Everything && path.is_quiet() => {
                Some(Arc::clone(&path.link))
            }
            _ => None,
        }
    }

    pub(in crate::socket) fn is_active(&self) -> bool {
        self.pairing.is_some()
            || !matches!(self.path, AnyPath::None)
            || self.approach.as_ref().is_some_and(Approach::has_offers)
    }

    pub(in crate::socket) fn abandon_path(&mut self) -> bool {
        let was_active = self.is_active();
        let heir = match (self.local_channel(), &self.heir) {
            (Some(channel), _) => channel.inherit().map(Heir::new),
            (None, heir) => heir.as_ref().and_then(|heir| heir.inherit()),
        };
        mem::forget(mem::replace(&mut self.heir, heir));
        mem::forget(mem::replace(&mut self.path, AnyPath::None));
        mem::forget(self.pairing.take());
        mem::forget(self.approach.take());
        (self.stranding, self.starvation) = (None, None);
        self.admission.inherit();
        self.handover.start_over(config::current().borrow_after);
        self.approach = Approach::new(&self.base, self.origin);
        self.steady = Steady::Nothing;
        was_active
    }

    pub(in crate::socket) fn reset_after_panic(&mut self) {
        if parked::is_parked(self.base.kernel()) {
            parked::reset(self.base.kernel());
        }
        self.base.report_reset();
    }
}
