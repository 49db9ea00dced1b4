//! The path of a NIC ring: our own TCP engine, while the kernel socket is **parked**: in repair
//! mode, empty, and deaf to segments.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::admission::Admission;
use super::attempt::check_borrowable;
use super::history::Totals;
use super::meter::Meter;
use super::parked::Parked;
use super::path::{Sent, StreamPath};
use super::route::Egress;
use super::source::Source;
use super::take_back::{self, DeathResets};
use super::timeouts;
use super::traffic::SegmentsPerCall;
use super::transit::{self, Job, NOT_YET, NicLink, Parking, Resumed, established};
use crate::config;
use crate::fd::{Direction, EachWay};
use crate::guardian::{self, GuardedSocket};
use crate::handover::RingKind;
use crate::handover::{Action, Count, Doubt, Event, Refusal, Release, Retry, TookBack, Unread};
use crate::host::{Inquiry, Pass};
use crate::proto::ETHERNET_HEADER;
use crate::proto::tcp::{self, Engine, StopCause};
use crate::ring::nic::{self, Connection, LARGEST_BURST};
use crate::shm::ledger::{self, Phase};
use crate::socket::base::Base;
use crate::socket::link::{AnyLink, Link};
use crate::socket::{ban, options};
use crate::stats::{Path, Reason, SocketCounter};
use crate::sys::buffers::BuffersMut;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{READABLE, WRITABLE};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno, clock, network};

/// How many batches of other flows' frames a receive looks past for its own.
const MOST_POLLS: usize = 128;
/// One segment may have passed the NIC just before its rule.
const DROPS_OF_A_DETOUR: u32 = 2;

const UNSEEN_BYTES: Refusal = Refusal::new(Reason::UnseenBytes, Retry::Never);
/// The thread that panicked cannot give the flow back while we hold the socket.
const SUSPECT: Event = Event::GiveBack(Release::for_good(Reason::InternalError, Unread::Keep));

#[expect(
    clippy::large_enum_variant,
    reason = "the large one is the one that lasts"
)]
enum Stage {
    OnKernel,
    /// The service thread is installing its rule, or the machine has yet to hear that it has. With the
    /// file for its ledger.
    AwaitingRule(PrivateFd),
    ReadyToPark(PrivateFd),
    Parking(Job<Parking>),
    /// A panic has taken the parking job with it, at a step that nobody knows.
    CutShort,
    Parked(Parked),
    Unparking(Job<sys::Result<Resumed>>),
    /// Unsent bytes that the kernel has yet to take, now that it has the connection again.
    Returning(Vec<u8>, DeathResets),
    /// The guardian has yet to let go of the socket, and the take-back then ends like this.
    Releasing(Job<()>, TookBack),
}

pub(super) struct NicPath {
    link: NicLink,
    stage: Stage,
    guarded: Option<Arc<GuardedSocket>>,
    /// As it stood when the route was looked up.
    network_revision: u64,
    retransmissions_counted: u64,
    drops_when_parked: Option<u32>,
    pub pass: Pass,
    /// The host's rules may no longer allow it.
    pub is_barred: bool,
    /// What the kernel has to settle before the next borrow.
    pub doubt: Option<Doubt>,
}

impl NicPath {
    /// The kernel still carries the flow afterwards.
    pub fn prepare(
        base: &mut Base,
        meter: &mut Meter,
        admission: &mut Admission,
    ) -> Result<Box<Self>, Refusal> {
        let (kernel, info) = (base.kernel(), established(base.kernel())?);
        ban::check()?;
        if (meter.traffic).end_sample((&info).into(), info.mss as u16, SegmentsPerCall::ToBorrow) {
            return Err(Reason::Bulk.into());
        }
        let network_revision = nic::network_revision();
        let egress = Egress::to_peer(base)?;
        nic::check_possible(egress.route.interface)?;
        let link_mtu = egress.route.link_mtu().map_err(|_| Reason::LinkDown)?;
        // Room that the route does not explain is for headers that we would leave out, as IPsec's.
        if info.path_mtu < egress.route.path_mtu(link_mtu) {
            return Err(Reason::Encapsulated.into());
        }
        check_borrowable(base, RingKind::Nic)?;
        base.refuse_for(options::unserved_on_nic(kernel))?;
        guardian::check_means(kernel)?;
        let rules = admission.check(kernel, RingKind::Nic)?;
        let inquiry = Inquiry::Leaving(egress.route.interface, egress.marks()?);
        let pass = Pass::obtain(&egress.key, inquiry, rules)?;
        // Opening it can bounce the link, so all that needs no ring has come first.
        let ring = nic::find(egress.route.interface)?;
        if ring.namespace != kernel.namespace() || ring.namespace != network::namespace() {
            return Err(Refusal::new(Reason::NoNicRing, Retry::NextRing));
        }
        // A longer frame would go to the parked socket.
        if ETHERNET_HEADER + link_mtu as usize > ring.largest_frame() {
            return Err(Reason::InterfaceUnsuitable.into());
        }
        let (template, limit) = (egress.template(&ring)?, options::unsent_limit(kernel));
        let connection = Connection::new(ring, egress.key, template, limit, base.sink());
        Ok(Box::new(Self {
            link: Link::new(connection, base.sink()),
            stage: Stage::OnKernel,
            guarded: None,
            network_revision,
            retransmissions_counted: 0,
            drops_when_parked: None,
            pass,
            is_barred: false,
            doubt: None,
        }))
    }

    #[inline]
    fn parked(&self) -> Option<&Parked> {
        match &self.stage {
            Stage::Parked(parked) => Some(parked),
            _ => None,
        }
    }

    /// While the ring runs it.
    #[inline]
    pub fn connection(&self) -> Option<&Arc<Connection>> {
        self.parked().map(|_| &self.link.channel)
    }

    /// A small write goes in whole or not at all, so that those of several threads do not mix.
    #[inline]
    pub fn largest_whole_send(&self) -> usize {
        let buffer = self.parked().map_or(0, |parked| parked.terms.send_buffer);
        LARGEST_BURST.min(buffer / 4)
    }

    /// The kernel goes on carrying the flow while a slow rule is installed.
    fn steer_and_take_over(
        &mut self,
        base: &Base,
        meter: &mut Meter,
    ) -> Result<Option<Event>, Refusal> {
        if let Stage::OnKernel | Stage::AwaitingRule(_) | Stage::ReadyToPark(_) = self.stage {
            let awaits_rule = self.link.channel.steer_ahead()?;
            let ledger = match self.take_ledger() {
                Some(ledger) => ledger,
                None => open_ahead(awaits_rule).map_err(|_| Reason::OutOfResources)?,
            };
            if awaits_rule {
                self.stage = Stage::AwaitingRule(ledger);
                return Ok(None);
            }
            self.stage = Stage::ReadyToPark(ledger);
        }
        self.take_over(base, meter).map(Some)
    }

    /// Only while the kernel carries the flow.
    fn take_ledger(&mut self) -> Option<PrivateFd> {
        match mem::replace(&mut self.stage, Stage::OnKernel) {
            Stage::AwaitingRule(ledger) | Stage::ReadyToPark(ledger) => Some(ledger),
            _ => None,
        }
    }

    #[cold]
    fn news_of_rule(&mut self) -> Option<Event> {
        let outcome = self.link.channel.early_rule()?;
        self.stage = Stage::ReadyToPark(self.take_ledger()?);
        Some(outcome.map_or_else(Event::Refused, |()| Event::Steered))
    }

    fn take_over(&mut self, base: &Base, meter: &mut Meter) -> Result<Event, Refusal> {
        let kernel = base.kernel();
        let mut job = match mem::replace(&mut self.stage, Stage::OnKernel) {
            Stage::Parking(job) => job,
            Stage::CutShort => return Err(Refusal::new(Reason::InternalError, Retry::Never)),
            stage => {
                self.stage = stage;
                for direction in [Direction::Receive, Direction::Send] {
                    match meter.compare(base, direction) {
                        Count::Agrees => {}
                        Count::Differs => return Err(UNSEEN_BYTES),
                        Count::NotNow => return Err(NOT_YET),
                    }
                }
                established(kernel)?;
                let file = self.take_ledger().ok_or(Reason::OutOfResources)?;
                // This may be the service thread, and then the program is free to wait meanwhile.
                if self.link.channel.early_rule().is_some() {
                    let events = kernel.events(READABLE | WRITABLE);
                    self.link
                        .set_standing_events(events & (READABLE | WRITABLE));
                }
                Job::new(
                    kernel,
                    transit::park(Arc::clone(&self.link), kernel, file, meter.has_sent_syn),
                )
            }
        };
        self.stage = Stage::CutShort;
        let Poll::Ready(parking) = job.poll(kernel) else {
            self.stage = Stage::Parking(job);
            return Ok(Event::AwaitingGuardian);
        };
        self.stage = Stage::OnKernel;
        self.link.set_standing_events(0);
        let (parked, outcome) = parking.ok_or(UNSEEN_BYTES)?;
        if let Some(parked) = parked {
            meter.history.add(EachWay([
                parked.info.bytes_received,
                parked.info.bytes_acked,
            ]));
            meter.history.segments.add(parked.info.segments());
            self.guarded = Some(Arc::clone(&parked.guarded));
            (self.stage, self.drops_when_parked) = (Stage::Parked(parked), drops(kernel));
            meter.traffic = Default::default();
        }
        // The guardian may have gone while nobody could tell this flow.
        let is_guarded = (!self.has_lost_guardian()).then_some(()).ok_or(NOT_YET);
        outcome.and(is_guarded).map(|()| Event::TookOver)
    }

    #[inline(never)]
    fn reconsider(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        let (mss, revision) = (self.parked()?.terms.mss, nic::network_revision());
        let has_network_changed = mem::replace(&mut self.network_revision, revision) != revision;
        let has_kernel_news = self.link.has_kernel_news();
        if has_kernel_news {
            self.link.clear_kernel_news();
        }
        let ending = if has_kernel_news && Parked::is_broken(base.kernel()) {
            Reason::KernelBytes.into()
        } else if let Some(ending) = self.link.channel.ending() {
            ending
        } else if has_network_changed && self.follow_route(base).is_none() {
            Reason::PathTrouble.into()
        } else {
            let traffic = Some(&mut meter.traffic).filter(|traffic| traffic.has_sample())?;
            let (totals, had_paid_off) =
                (self.count_retransmissions(base)?, traffic.has_paid_off());
            if !traffic.end_sample(totals.into(), mss, SegmentsPerCall::ToKeep) {
                return (traffic.has_paid_off() && !had_paid_off).then_some(Event::PaidOff);
            }
            Refusal::new(Reason::Bulk, Retry::MuchLater)
        };
        Some(Event::RingEnded(ending))
    }

    /// Gives `None` if the ring can no longer carry the flow.
    fn follow_route(&self, base: &Base) -> Option<()> {
        let (egress, ring) = (Egress::to_peer(base).ok()?, self.link.channel.ring());
        let mtu = egress.route.path_mtu(egress.route.link_mtu().ok()?);
        // ACKs show that a neighbour which the kernel has let go stale is still right.
        if let Ok(template) = egress.template(ring) {
            self.link.channel.set_template(template);
        }
        let needed = self.parked()?.info.path_mtu;
        (egress.route.interface == ring.interface && mtu >= needed).then_some(())
    }

    fn ask_route(&self, base: &Base) -> Event {
        let connection = &self.link.channel;
        if Egress::is_missing(base) {
            // It may have been taken away on purpose, as by a blackhole route.
            connection.mute();
            return Event::HasRoute(false);
        }
        let Some(since) = connection
            .inspect(|engine| engine.gauges().stalled_since)
            .flatten()
        else {
            return Event::HasRoute(true);
        };
        let stalled = Duration::from_micros(clock::monotonic().saturating_sub(since));
        let is_only_silent =
            connection.inspect(Engine::stop_cause) == Some(Some(StopCause::Timeouts));
        Event::Stalled {
            left: timeouts::retransmission_limit(base.kernel()).saturating_sub(stalled),
            may_run_on: is_only_silent
                && !self.is_barred
                && !connection.is_muted()
                && !self.has_lost_guardian()
                && connection.ring().failure().is_none()
                && self.follow_route(base).is_some(),
        }
    }

    pub fn has_lost_guardian(&self) -> bool {
        let keeper = self.guarded.as_ref().and_then(|guarded| guarded.keeper());
        keeper.is_some_and(|keeper| keeper.is_over())
    }

    fn count_retransmissions(&mut self, base: &Base) -> Option<tcp::Totals> {
        let totals = self.link.channel.inspect(|engine| engine.totals())?;
        let counted = mem::replace(&mut self.retransmissions_counted, totals.retransmissions);
        let new = totals.retransmissions - counted;
        base.status.count(SocketCounter::Retransmissions, new);
        Some(totals)
    }

    /// Segments that arrive somewhere else than ours leave miss the rule, and the parked socket
    /// drops them.
    fn is_symmetric(&self, kernel: KernelSocket) -> Option<bool> {
        let drops = (drops(kernel).zip(self.drops_when_parked))
            .map(|(now, before)| now.wrapping_sub(before));
        self.gather();
        let connection = &self.link.channel;
        let received = connection.inspect(|engine| engine.totals().segments_received);
        match (received, drops) {
            (Some(0), Some(DROPS_OF_A_DETOUR..)) => Some(false),
            (Some(0), Some(_)) => None,
            _ => Some(true),
        }
    }

    /// Takes one step of the take-back, and gives its outcome if that is as far as it goes for now.
    fn step_back(&mut self, base: &mut Base, meter: &mut Meter) -> Option<TookBack> {
        let (link, kernel) = (Arc::clone(&self.link), base.kernel());
        let (connection, ring) = (&link.channel, link.channel.ring());
        // A socket that stays on the kernel for another cause may be on its way to another process.
        if !self.is_barred && base.kernel_only().is_none_or(|it| it == Reason::Closing) {
            connection.let_rule_linger();
        }
        let outcome = match mem::replace(&mut self.stage, Stage::OnKernel) {
            Stage::OnKernel
            | Stage::AwaitingRule(_)
            | Stage::ReadyToPark(_)
            | Stage::Parking(_)
            | Stage::CutShort => {
                // A panic, or the loss of the descriptor, may have cut a move short.
                connection.reset();
                ring.inject_segments(&connection.release());
                TookBack::Nothing
            }
            Stage::Parked(parked) => {
                self.count_retransmissions(base)
                    .inspect(|&totals| meter.history.segments.add(totals.into()));
                self.doubt = self.doubt.max(connection.inspect(doubt_of).flatten());
                meter.history.sample(self.activity(), Moment::now());
                // The rebuilt socket counts the unread bytes as received again.
                let EachWay([received, sent]) = self.totals();
                let unread = connection.inspect(Engine::unread_len).unwrap_or(0);
                (meter.history).close(EachWay([received.wrapping_sub(unread as u64), sent]));
                let (state, meter) = ((parked, connection.stop()?), meter.restarted());
                let work = transit::unpark(Arc::clone(&link), state, kernel, meter);
                self.stage = Stage::Unparking(Job::new(kernel, work));
                return None;
            }
            Stage::Unparking(mut job) => match job.poll(kernel) {
                Poll::Pending => {
                    self.stage = Stage::Unparking(job);
                    return Some(TookBack::AwaitingGuardian);
                }
                Poll::Ready(Some(Ok(resumed))) => {
                    *meter = resumed.meter;
                    let outcome =
                        self.write_back(resumed.unsent, resumed.death_resets, base, meter);
                    ring.inject_segments(&resumed.held);
                    outcome
                }
                Poll::Ready(failure) => {
                    let error = failure.and_then(Result::err).unwrap_or(Errno::BADF);
                    log::info!(
                        "descriptor {}: reset, since the kernel refused it: {error}",
                        kernel.0
                    );
                    // A job that was cut short has not.
                    connection.reset();
                    connection.release();
                    base.keep_on_kernel(match connection.is_suspect() {
                        true => Reason::InternalError,
                        false => Reason::RepairRefused,
                    });
                    TookBack::Failed
                }
            },
            Stage::Returning(unsent, death_resets) => {
                self.write_back(unsent, death_resets, base, meter)
            }
            Stage::Releasing(mut job, outcome) => {
                if job.poll(kernel).is_pending() {
                    self.stage = Stage::Releasing(job, outcome);
                    return Some(TookBack::AwaitingGuardian);
                }
                // Frames may have matched the rule until the guardian removed it.
                ring.poll_all();
                outcome
            }
        };
        let Some(guarded) = self.guarded.take_if(|_| outcome != TookBack::Part) else {
            return Some(outcome);
        };
        let release = async move { guarded.release().await };
        self.stage = Stage::Releasing(Job::new(kernel, release), outcome);
        None
    }

    fn write_back(
        &mut self,
        mut unsent: Vec<u8>,
        death_resets: DeathResets,
        base: &mut Base,
        meter: &mut Meter,
    ) -> TookBack {
        let written = take_back::write(base.kernel(), unsent[..].into());
        meter.add(Direction::Send, written.unwrap_or(0));
        let outcome = match written {
            Ok(written) if written < unsent.len() => {
                self.stage = Stage::Returning(unsent.split_off(written), death_resets);
                return TookBack::Part;
            }
            Ok(_) => TookBack::All,
            // The peer has reset the connection just now, and our send may have used the error up.
            Err(Errno::PIPE) => {
                base.report_reset();
                TookBack::Nothing
            }
            Err(_) => return TookBack::Failed,
        };
        death_resets.end(base.kernel());
        self.link.channel.set_phase(Phase::Kernel);
        outcome
    }
}

/// The service thread may do the take-over, and must not take a number that the program expects.
/// Gives the file for the ledger.
fn open_ahead(awaits_rule: bool) -> sys::Result<PrivateFd> {
    let ledger = ledger::create()?;
    if awaits_rule {
        guardian::provide_for_enrolment();
        take_back::largest_buffer(options::SEND_BUFFER)?;
        take_back::largest_buffer(options::RECEIVE_BUFFER)?;
    }
    Ok(ledger)
}

/// Each borrow starts the timers anew, so a dead peer would never be given up.
fn doubt_of(engine: &Engine) -> Option<Doubt> {
    match engine.stop_cause() {
        _ if engine.gauges().timeouts > 0 => Some(Doubt::Path),
        cause => (cause == Some(StopCause::Idle)).then_some(Doubt::Silence),
    }
}

fn drops(kernel: KernelSocket) -> Option<u32> {
    kernel.memory().ok().map(|memory| memory.drops)
}

impl StreamPath for NicPath {
    fn kind(&self) -> Path {
        self.link.channel.ring().path
    }

    fn link(&self) -> Arc<AnyLink> {
        self.link.clone()
    }

    #[inline]
    fn send(&self, base: &Base, meter: &mut Meter, source: &mut impl Source, flags: c_int) -> Sent {
        let (connection, wanted) = (&self.link.channel, source.remaining());
        let least = wanted * usize::from(wanted <= self.largest_whole_send());
        let (mut sent, now) = (Sent::Full, clock::monotonic());
        let write = |engine: &mut Engine| {
            let space = engine.send_space(wanted.min(connection.unsent_room(engine)));
            let fits = space[0].len() + space[1].len() >= least;
            let mut len = 0;
            for target in space.into_iter().filter(|it| fits && !it.is_empty()) {
                let (room, filled) = (target.len(), source.fill(&mut target.into()));
                len += filled.unwrap_or(0);
                if filled != Ok(room) {
                    sent = filled.map_or_else(Sent::of_failure, |len| match len {
                        0 => Sent::All,
                        _ => Sent::Again,
                    });
                    break;
                }
            }
            engine.commit(len, flags & libc::MSG_MORE != 0, now);
            len
        };
        let Some(written) = connection.adjust_at(|| now, write) else {
            return Sent::Broken;
        };
        (base.status).count_on_ring(Direction::Send, (written > 0).into(), written);
        meter.traffic.note_call(Direction::Send, written);
        match sent {
            _ if written == wanted => Sent::All,
            // TCP_NOTSENT_LOWAT has cut it short, and the bytes have left already.
            Sent::Full if written > 0 && connection.is_writable() => Sent::Again,
            sent => sent,
        }
    }

    #[inline]
    fn review_send(&self, _: &Base, sent: Sent, _: bool) -> Option<Event> {
        // Another thread may have taken ACKs since, and a short send is still owed its edge.
        if matches!(sent, Sent::Full | Sent::Again) || !self.link.channel.is_writable() {
            self.link.note_congestion();
        }
        (sent == Sent::Broken).then_some(SUSPECT)
    }

    #[inline]
    fn receive(
        &self,
        base: &Base,
        meter: &mut Meter,
        buffers: &mut BuffersMut<'_>,
        is_peek: bool,
    ) -> sys::Result<Option<Event>> {
        let (connection, room) = (&self.link.channel, buffers.remaining());
        let _ = (0..MOST_POLLS).all(|_| connection.unread() == 0 && connection.ring().poll());
        let read = |engine: &mut Engine| {
            let is_whole =
                (engine.unread().into_iter()).all(|piece| buffers.fill_from(piece.into()));
            let copied = room - buffers.remaining();
            let taken = if is_peek { 0 } else { copied };
            engine.consume(taken);
            if config::current().tcp_quick_ack {
                engine.acknowledge_now();
            }
            (taken, is_whole)
        };
        match (connection.unread() > 0).then(|| connection.adjust(read)) {
            Some(Some((taken, is_whole))) => {
                (base.status).count_on_ring(Direction::Receive, (taken > 0).into(), taken);
                meter.traffic.note_call(Direction::Receive, taken);
                is_whole.then_some(None).ok_or(Errno::FAULT)
            }
            // Its unread bytes would make every wait return at once.
            _ => Ok(connection.is_suspect().then_some(SUSPECT)),
        }
    }

    #[inline]
    fn review_empty(&mut self, base: &Base, meter: &mut Meter, _: bool) -> Option<Event> {
        self.link.channel.ending()?;
        self.news(base, meter)
    }

    fn take_back(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        loop {
            if let Some(outcome) = self.step_back(base, meter) {
                return outcome;
            }
        }
    }

    #[inline]
    fn news(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        let Some(connection) = self.connection() else {
            return matches!(self.stage, Stage::AwaitingRule(_)).then(|| self.news_of_rule())?;
        };
        connection.ring().poll();
        let has_news = connection.ending().is_some()
            || self.link.has_kernel_news()
            || self.network_revision != nic::network_revision()
            || meter.traffic.has_sample();
        has_news.then(|| self.reconsider(base, meter))?
    }

    fn gather(&self) {
        self.connection()
            .inspect(|connection| connection.ring().poll_all());
    }

    fn perform(&mut self, action: Action, base: &mut Base, meter: &mut Meter) -> Option<Event> {
        Some(match action {
            Action::TakeOver => {
                (self.steer_and_take_over(base, meter).transpose()?).unwrap_or_else(Event::Refused)
            }
            Action::AskRoute => self.ask_route(base),
            Action::AskAnswer => {
                let info = base.kernel().tcp_info();
                Event::Answered(
                    !info.is_ok_and(|info| info.is_established() && info.bytes_acked == 0),
                )
            }
            Action::AskPathSymmetry => Event::PathIsSymmetric(self.is_symmetric(base.kernel())),
            _ => return None,
        })
    }

    fn activity(&self) -> Totals {
        let counts = |engine: &Engine| {
            let totals = engine.totals();
            [
                totals.bytes_received,
                totals.bytes_acknowledged + engine.outgoing_len() as u64,
            ]
        };
        EachWay(self.link.channel.inspect(counts).unwrap_or_default())
    }

    fn totals(&self) -> Totals {
        let totals = self
            .link
            .channel
            .inspect(Engine::totals)
            .unwrap_or_default();
        EachWay([totals.bytes_received, totals.bytes_acknowledged])
    }

    fn undelivered(&self) -> usize {
        (self.link.channel.inspect(Engine::outgoing_len)).unwrap_or(0)
    }
}
