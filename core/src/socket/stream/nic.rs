//! The path of a NIC ring: our own TCP engine, while the kernel socket is **parked**: in repair
//! mode, empty, and deaf to segments.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::admission::Admission;
use super::attempt::check_borrowable;
use super::custody::Custody;
use super::history::Totals;
use super::meter::Meter;
use super::parked::Parked;
use super::path::{Sent, StreamPath};
use super::route::Egress;
use super::source::Source;
use super::take_back;
use super::timeouts;
use super::traffic::SegmentsPerCall;
use super::transit::{NicLink, established};
use crate::fd::{Direction, EachWay};
use crate::handover::{
    Action, Doubt, Event, Refusal, Release, Retry, RingKind, Sight, TookBack, Unread,
};
use crate::host::{Inquiry, Pass};
use crate::proto::ETHERNET_HEADER;
use crate::proto::tcp::{self, Engine, StopCause};
use crate::ring::nic::{self, Connection, LARGEST_BURST};
use crate::socket::base::Base;
use crate::socket::link::{AnyLink, Link};
use crate::socket::send_stamps;
use crate::socket::timestamps::Timestamps;
use crate::socket::{ban, options};
use crate::stats::{Path, Reason, SocketCounter};
use crate::sys::buffers::BuffersMut;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{self, Errno, clock, network};
use crate::{config, guardian};

/// One segment may have passed the NIC just before its rule.
const DROPS_OF_A_DETOUR: u32 = 2;

/// The thread that panicked cannot give the flow back while we hold the socket.
const SUSPECT: Event = Event::GiveBack(Release::for_good(Reason::InternalError, Unread::Keep));

pub(super) struct NicPath {
    link: NicLink,
    custody: Custody,
    /// As it stood when the route was looked up.
    network_revision: u64,
    retransmissions_counted: u64,
    pub pass: Pass,
    /// The host's rules may no longer allow it.
    pub is_barred: bool,
    /// What the kernel has to settle before the next borrow.
    pub doubt: Option<Doubt>,
    /// The pass holds only for the TOS that it was obtained with.
    is_filtered: bool,
    /// The program has changed its buffers. The engine's do until this many bytes are queued.
    outgrown_at: usize,
    pub timestamps: Timestamps,
}

/// Options that the program sets while the engine runs.
impl NicPath {
    pub fn with_keepalive<T>(&mut self, kernel: KernelSocket, call: impl FnOnce() -> T) -> T {
        match self.custody.parked_mut() {
            Some(parked) => parked.blueprint.with_keepalive(kernel, call),
            None => call(),
        }
    }

    pub fn follow_patience(&self, base: &Base) {
        if let Some(parked) = self.custody.parked() {
            let keeps_alive = parked.blueprint.keeps_alive();
            (self.link.channel).set_patience(timeouts::patience(
                base.kernel(),
                keeps_alive,
                base.wishes.is_eager,
            ));
        }
    }

    /// Says whether it could.
    pub fn follow_tos(&self, base: &Base) -> bool {
        !self.is_filtered && self.follow_route(base).is_some()
    }

    /// A size that is set is at most the largest, which still has to take all that the engine holds.
    pub fn can_follow_buffers(&self) -> bool {
        let fits = |name, held| take_back::largest_buffer(name).is_ok_and(|it| held <= it / 3);
        self.custody.parked().is_some_and(|Parked { terms, .. }| {
            fits(options::SEND_BUFFER, terms.send_buffer)
                && fits(options::RECEIVE_BUFFER, terms.receive_buffer)
        })
    }

    pub fn follow_buffers(&mut self, kernel: KernelSocket) {
        if let Some(Parked { terms, .. }) = self.custody.parked() {
            let payload = |name| kernel.option::<u32>(name).unwrap_or(0) as usize / 2;
            let chosen = payload(options::SEND_BUFFER).min(payload(options::RECEIVE_BUFFER));
            self.outgrown_at = chosen.min(terms.send_buffer).min(terms.receive_buffer) / 2;
        }
    }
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
        nic::check_possible(egress.route.interface, base.lane())?;
        let link_mtu = egress.route.link_mtu().map_err(|_| Reason::LinkDown)?;
        // Room that the route does not explain is for headers that we would leave out, as IPsec's.
        if info.path_mtu < egress.route.path_mtu(link_mtu) {
            return Err(Reason::Encapsulated.into());
        }
        check_borrowable(base, RingKind::Nic)?;
        base.refuse_for(options::unserved_on_nic(kernel))?;
        let timestamps = Timestamps::of(kernel);
        send_stamps::check(base, timestamps)?;
        if timestamps.owe_reports(kernel) {
            base.status.blame(Reason::SocketOption, "SO_TIMESTAMPING");
            return Err(Refusal::new(Reason::SocketOption, Retry::Soon));
        }
        guardian::check_means(kernel)?;
        let rules = admission.check(kernel, RingKind::Nic)?;
        let inquiry = Inquiry::Leaving(egress.route.interface, egress.marks()?);
        let pass = Pass::obtain(&egress.key, inquiry, rules)?;
        // Opening it can bounce the link, so all that needs no ring has come first.
        let ring = nic::find(egress.route.interface, base.lane())?;
        if ring.namespace != kernel.namespace() || ring.namespace != network::namespace() {
            return Err(Refusal::new(Reason::NoNicRing, Retry::NextRing));
        }
        // A longer frame would go to the parked socket.
        if ETHERNET_HEADER + link_mtu as usize > ring.largest_frame() {
            return Err(Reason::InterfaceUnsuitable.into());
        }
        let (template, limit) = (egress.template(&ring)?, options::unsent_limit(kernel));
        let connection = Connection::new(ring, egress.key, template, limit, base.sink());
        if timestamps.are_wanted() {
            connection.log_arrivals();
        }
        (timestamps.of_sends()).inspect(|&wanted| connection.log_departures(wanted));
        let link = Link::new(connection, base.sink());
        Ok(Box::new(Self {
            custody: Custody::new(Arc::clone(&link)),
            link,
            network_revision,
            retransmissions_counted: 0,
            pass,
            is_barred: false,
            doubt: None,
            is_filtered: rules.sight != Sight::Open,
            outgrown_at: usize::MAX,
            timestamps,
        }))
    }

    /// While the ring runs it.
    #[inline]
    pub fn connection(&self) -> Option<&Arc<Connection>> {
        self.custody.parked().map(|_| &self.link.channel)
    }

    #[inline]
    pub fn poll(&self) {
        self.link.channel.ring().poll();
    }

    /// Whether [`StreamPath::news`] may have any, as of the last poll.
    #[inline(always)]
    pub fn has_news(&self, meter: &Meter) -> bool {
        self.connection().is_none_or(|connection| {
            connection.ending().is_some()
                || self.link.has_kernel_news()
                || connection.unread() > self.outgrown_at
                || self.network_revision != nic::network_revision()
                || meter.traffic.has_sample()
        })
    }

    /// A small write goes in whole or not at all, so that those of several threads do not mix.
    #[inline]
    pub fn largest_whole_send(&self) -> usize {
        let buffer = self
            .custody
            .parked()
            .map_or(0, |parked| parked.terms.send_buffer);
        LARGEST_BURST.min(buffer / 4)
    }

    #[inline(never)]
    fn reconsider(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        let (mss, revision) = (self.custody.parked()?.terms.mss, nic::network_revision());
        let has_network_changed = mem::replace(&mut self.network_revision, revision) != revision;
        let has_kernel_news = self.link.has_kernel_news();
        if has_kernel_news {
            self.link.clear_kernel_news();
        }
        let ending = if has_kernel_news && Parked::is_broken(base.kernel()) {
            Reason::KernelBytes.into()
        } else if let Some(ending) = self.link.channel.ending() {
            ending
        } else if self.link.channel.unread() > self.outgrown_at {
            Reason::SocketOption.into()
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
        let needed = self.custody.parked()?.info.path_mtu;
        (egress.route.interface == ring.interface && mtu >= needed).then_some(())
    }

    fn ask_route(&self, base: &Base) -> Event {
        let connection = &self.link.channel;
        if Egress::is_missing(base) {
            // It may have been taken away on purpose, as by a blackhole route.
            connection.mute();
            return Event::HasRoute(false);
        }
        if connection.inspect(Engine::stop_cause) == Some(Some(StopCause::Unreachable)) {
            return Event::Stalled {
                left: Duration::ZERO,
                may_run_on: false,
            };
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

    pub fn fetch_send_stamps(&self, base: &mut Base) {
        if let Some(source) = base.local().filter(|_| base.error_queue.is_some()) {
            send_stamps::add(base, self.link.channel.fetch_send_stamps(), source);
        }
    }

    pub fn has_lost_guardian(&self) -> bool {
        self.custody.has_lost_guardian()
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
        let drops = self.custody.drops_since_parking(kernel);
        self.gather();
        let connection = &self.link.channel;
        let received = connection.inspect(|engine| engine.totals().segments_received);
        match (received, drops) {
            (Some(0), Some(DROPS_OF_A_DETOUR..)) => Some(false),
            (Some(0), Some(_)) => None,
            _ => Some(true),
        }
    }

    /// Records what the engine has done, while it is still there to ask.
    fn close_accounts(&mut self, base: &Base, meter: &mut Meter) {
        self.count_retransmissions(base)
            .inspect(|&totals| meter.history.segments.add(totals.into()));
        let connection = &self.link.channel;
        self.doubt = self.doubt.max(connection.inspect(doubt_of).flatten());
        meter.history.sample(self.activity(), Moment::now());
        // The rebuilt socket counts the unread bytes as received again.
        let EachWay([received, sent]) = self.totals();
        let unread = connection.inspect(Engine::unread_len).unwrap_or(0);
        (meter.history).close(EachWay([received.wrapping_sub(unread as u64), sent]));
    }
}

/// Each borrow starts the timers anew, so a dead peer would never be given up.
fn doubt_of(engine: &Engine) -> Option<Doubt> {
    match engine.stop_cause() {
        _ if engine.gauges().timeouts > 0 => Some(Doubt::Path),
        cause => (cause == Some(StopCause::Idle)).then_some(Doubt::Silence),
    }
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
        if self.outgrown_at != usize::MAX && wanted + self.undelivered() > self.outgrown_at {
            return Sent::Outgrown;
        }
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
        let number = |len| base.error_queue.as_ref().map_or(0, |it| it.number(len));
        let Some(written) = connection.write(now, write, number) else {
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
        match sent {
            Sent::Broken => Some(SUSPECT),
            Sent::Outgrown => Some(Event::GiveBack(Release::for_now(
                Reason::SocketOption,
                Unread::Keep,
            ))),
            _ => None,
        }
    }

    #[inline(always)]
    fn receive(
        &self,
        base: &Base,
        meter: &mut Meter,
        buffers: &mut BuffersMut<'_>,
        is_peek: bool,
    ) -> sys::Result<Option<Event>> {
        let (connection, room) = (&self.link.channel, buffers.remaining());
        let read = |engine: &mut Engine| {
            let [first, wrapped] = engine.unread();
            let is_whole = buffers.fill_from(first.into())
                && (wrapped.is_empty() || buffers.fill_from(wrapped.into()));
            let copied = room - buffers.remaining();
            let taken = if is_peek { 0 } else { copied };
            engine.consume(taken);
            if config::current().tcp_quick_ack {
                engine.acknowledge_now();
            }
            (taken, is_whole)
        };
        match connection.read(read) {
            Some((taken, is_whole)) => {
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
        // A socket that stays on the kernel for another cause may be on its way to another process.
        if !self.is_barred && base.kernel_only().is_none_or(|it| it == Reason::Closing) {
            self.link.channel.let_rule_linger();
        }
        if self.connection().is_some() {
            self.close_accounts(base, meter);
        }
        let took_back = self.custody.take_back(base, meter);
        self.fetch_send_stamps(base);
        took_back
    }

    #[inline]
    fn news(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        if self.connection().is_none() {
            return self.custody.news_of_rule();
        }
        self.poll();
        self.has_news(meter).then(|| self.reconsider(base, meter))?
    }

    fn gather(&self) {
        self.connection()
            .inspect(|connection| connection.ring().poll_all());
    }

    fn perform(&mut self, action: Action, base: &mut Base, meter: &mut Meter) -> Option<Event> {
        Some(match action {
            Action::TakeOver => (self.custody.steer_and_take_over(base, meter).transpose()?)
                .unwrap_or_else(Event::Refused),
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
