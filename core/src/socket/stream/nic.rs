//! The path of a NIC ring: our own TCP engine, while the kernel socket is **parked**: in repair
//! mode, empty, and deaf to segments.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::attempt::check_borrowable;
use super::meter::Meter;
use super::parked::Parked;
use super::path::{Sent, StreamPath};
use super::route::Egress;
use super::source::Source;
use super::take_back::{self, DeathResets};
use super::traffic::SegmentsPerCall;
use crate::config;
use crate::fd::Direction;
use crate::guardian::{GuardedSocket, Repair};
use crate::handover::RingKind;
use crate::handover::{Action, Count, Event, Outflow, Refusal, Release, Retry, TookBack, Unread};
use crate::proto::ETHERNET_HEADER;
use crate::proto::tcp::{Engine, Snapshot, Totals};
use crate::ring::nic::{self, Connection, LARGEST_BURST};
use crate::socket::base::Base;
use crate::socket::link::{AnyLink, Link};
use crate::socket::{ban, options};
use crate::stats::{Path, Reason, SocketCounter};
use crate::sys::buffers::BuffersMut;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{self, Errno, clock, network};

/// How many batches of other flows' frames a receive looks past for its own.
const MOST_POLLS: usize = 128;
/// One segment may have passed the NIC just before its rule.
const DROPS_OF_A_DETOUR: u32 = 2;

/// The thread that panicked cannot give the flow back while we hold the socket.
const SUSPECT: Event = Event::GiveBack(Release::for_good(Reason::InternalError, Unread::Keep));

pub(super) struct NicPath {
    link: Arc<Link<Arc<Connection>>>,
    parked: Option<Parked>,
    /// Unsent bytes that the kernel has yet to take, once it has the connection again.
    returning: Option<(Vec<u8>, DeathResets)>,
    /// As it stood when the route was looked up.
    network_revision: u64,
    retransmissions_counted: u64,
    drops_when_parked: Option<u32>,
}

fn established(kernel: KernelSocket) -> Result<TcpInfo, Refusal> {
    match kernel.tcp_info() {
        Ok(info) if !info.is_established() => Err(Reason::Closing.into()),
        Ok(info) if info.has_rare_options() => {
            Err(Refusal::new(Reason::TcpFeature, Retry::NextRing))
        }
        Ok(info) if info.is_timing_out() => Err(Refusal::new(Reason::PathTrouble, Retry::Soon)),
        info => info.map_err(|_| Reason::Closing.into()),
    }
}

impl NicPath {
    /// The kernel still carries the flow afterwards.
    pub fn prepare(base: &mut Base, meter: &mut Meter) -> Result<Box<Self>, Refusal> {
        let (kernel, info) = (base.kernel(), established(base.kernel())?);
        // Both are asked first, since opening a ring can bounce a link and slow its bulk flows.
        ban::check()?;
        if (meter.traffic).end_sample((&info).into(), info.mss as u16, SegmentsPerCall::ToBorrow) {
            return Err(Reason::Bulk.into());
        }
        let network_revision = nic::network_revision();
        let egress = Egress::to_peer(base)?;
        let ring = nic::find(egress.route.interface)?;
        if ring.namespace != kernel.namespace() || ring.namespace != network::namespace() {
            return Err(Refusal::new(Reason::NoNicRing, Retry::NextRing));
        }
        // A longer frame would go to the parked socket.
        let link_mtu = egress.route.link_mtu().map_err(|_| Reason::LinkDown)?;
        if ETHERNET_HEADER + link_mtu as usize > ring.largest_frame() {
            return Err(Reason::InterfaceUnsuitable.into());
        }
        // Room that the route does not explain is for headers that we would leave out, as IPsec's.
        if info.path_mtu < egress.route.path_mtu(link_mtu)
            || network::may_hide_tunnel(&egress.route, link_mtu)
        {
            return Err(Reason::Encapsulated.into());
        }
        check_borrowable(base, RingKind::Nic)?;
        if !options::has_plain_segments(kernel) {
            return Err(Reason::SocketOption.into());
        }
        let (template, limit) = (egress.template(&ring)?, options::unsent_limit(kernel));
        let connection = Connection::new(ring, egress.key, template, limit, base.sink());
        Ok(Box::new(Self {
            link: Link::new(connection, base.sink()),
            parked: None,
            returning: None,
            network_revision,
            retransmissions_counted: 0,
            drops_when_parked: None,
        }))
    }

    /// While the ring runs it.
    #[inline]
    pub fn connection(&self) -> Option<&Arc<Connection>> {
        self.parked.as_ref().map(|_| &self.link.channel)
    }

    /// A small write goes in whole or not at all, so that those of several threads do not mix.
    #[inline]
    pub fn largest_whole_send(&self) -> usize {
        let parked = self.parked.as_ref();
        let buffer = parked.map_or(0, |parked| parked.terms.send_buffer);
        LARGEST_BURST.min(buffer / 4)
    }

    fn take_over(&mut self, base: &Base, meter: &mut Meter) -> Result<(), Refusal> {
        let not_yet = Refusal::new(Reason::RingStarting, Retry::Soon);
        if ban::CREDENTIAL_CHANGES.get().load(SeqCst) > 0 {
            return Err(not_yet);
        }
        for direction in [Direction::Receive, Direction::Send] {
            match meter.compare(base, direction) {
                Count::Agrees => {}
                Count::Differs => return Err(Refusal::new(Reason::UnseenBytes, Retry::Never)),
                Count::NotNow => return Err(not_yet),
            }
        }
        let (kernel, info) = (base.kernel(), established(base.kernel())?);
        let peer = kernel.peer_address().ok_or(Reason::Closing)?;
        let (connection, guarded) = (&self.link.channel, GuardedSocket::enrol(kernel)?);
        connection.steer()?;
        let (parked, snapshot) = Parked::park(guarded, kernel, peer, &info)?;
        let transit = self.link.begin_transit();
        let vacated = parked.vacate(kernel, &snapshot);
        let options = options::segmenting(kernel);
        let engine = Engine::new(parked.terms, snapshot, options, clock::monotonic());
        connection.start(engine);
        self.link.clear_kernel_news();
        self.link.set_outflow(Outflow::Ring);
        drop(transit);
        (self.parked, self.drops_when_parked) = (Some(parked), kernel.drops().ok());
        meter.traffic = Default::default();
        vacated.map_err(|_| Refusal::new(Reason::RepairRefused, Retry::MuchLater))
    }

    #[inline(never)]
    fn reconsider(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        let (mss, revision) = (self.parked.as_ref()?.terms.mss, nic::network_revision());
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
        let needed = self.parked.as_ref()?.path_mtu;
        (egress.route.interface == ring.interface && mtu >= needed).then_some(())
    }

    fn count_retransmissions(&mut self, base: &Base) -> Option<Totals> {
        let totals = self.link.channel.inspect(|engine| engine.totals())?;
        let counted = mem::replace(&mut self.retransmissions_counted, totals.retransmissions);
        let new = totals.retransmissions - counted;
        base.status.count(SocketCounter::Retransmissions, new);
        Some(totals)
    }

    /// Segments that arrive somewhere else than ours leave miss the rule, and the parked socket
    /// drops them.
    fn is_symmetric(&self, kernel: KernelSocket) -> Option<bool> {
        let drops = (kernel.drops().ok().zip(self.drops_when_parked))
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

    /// Leaves a working kernel socket, or one that has been reset at both ends.
    fn unpark(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        self.count_retransmissions(base);
        let (link, kernel) = (Arc::clone(&self.link), base.kernel());
        let (connection, _transit) = (&link.channel, link.begin_transit());
        let Some((parked, last)) = self.parked.take().zip(connection.stop()) else {
            connection.ring().inject_segments(&connection.release());
            return TookBack::Nothing;
        };
        meter.traffic = Default::default();
        self.resume(&parked, &last, base, meter)
            .unwrap_or_else(|error| {
                let fd = kernel.0;
                log::info!("descriptor {fd}: reset, since the kernel refused it: {error}");
                connection.reset(&last);
                connection.release();
                let _ = kernel.remove_filter();
                let _ = parked.leave_repair(kernel, Repair::OffWithoutProbe);
                base.keep_on_kernel(match connection.is_suspect() {
                    true => Reason::InternalError,
                    false => Reason::RepairRefused,
                });
                TookBack::Failed
            })
    }

    fn resume(
        &mut self,
        parked: &Parked,
        last: &Snapshot,
        base: &mut Base,
        meter: &mut Meter,
    ) -> sys::Result<TookBack> {
        let (kernel, connection) = (base.kernel(), Arc::clone(&self.link.channel));
        if Parked::is_broken(kernel) || connection.is_suspect() {
            return Err(Errno::CONNABORTED);
        }
        parked.rebuild(kernel, last)?;
        // The kernel's totals have started afresh, and nothing moves while the filter is on.
        meter.adopt_kernels(kernel, Direction::Receive)?;
        meter.adopt_kernels(kernel, Direction::Send)?;
        kernel.remove_filter()?;
        let held = connection.release();
        // The probe's answer replaces any ACK that was lost meanwhile.
        let how = match last.outgoing.is_empty() {
            true => Repair::OffWithoutProbe,
            false => Repair::Off,
        };
        self.returning = Some((Vec::new(), DeathResets::new(kernel)));
        parked.leave_repair(kernel, how)?;
        let outcome = self.write_back(&last.outgoing[last.sent..], base, meter)?;
        connection.ring().inject_segments(&held);
        Ok(outcome)
    }

    fn write_back(
        &mut self,
        unsent: &[u8],
        base: &mut Base,
        meter: &mut Meter,
    ) -> sys::Result<TookBack> {
        let written = match take_back::write(base.kernel(), unsent.into()) {
            // The peer has reset the connection just now, and our send may have used the error up.
            Err(Errno::PIPE) => {
                base.report_reset();
                return Ok(TookBack::Nothing);
            }
            written => written?,
        };
        meter.add(Direction::Send, written);
        match &mut self.returning {
            Some((rest, _)) if written < unsent.len() => *rest = unsent[written..].to_vec(),
            _ => return Ok(TookBack::All),
        }
        Ok(TookBack::Part)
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
                    sent = filled.map_or(Sent::SourceFailed, |_| Sent::All);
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
    ) -> Option<Event> {
        let (connection, room) = (&self.link.channel, buffers.remaining());
        let _ = (0..MOST_POLLS).all(|_| connection.unread() == 0 && connection.ring().poll());
        let read = |engine: &mut Engine| {
            (engine.unread().into_iter()).for_each(|piece| buffers.fill_from(piece.into()));
            let copied = room - buffers.remaining();
            let taken = if is_peek { 0 } else { copied };
            engine.consume(taken);
            if config::current().tcp_quick_ack {
                engine.acknowledge_now();
            }
            taken
        };
        match (connection.unread() > 0).then(|| connection.adjust(read)) {
            Some(Some(taken)) => {
                (base.status).count_on_ring(Direction::Receive, (taken > 0).into(), taken);
                meter.traffic.note_call(Direction::Receive, taken);
                None
            }
            // Its unread bytes would make every wait return at once.
            _ => connection.is_suspect().then_some(SUSPECT),
        }
    }

    #[inline]
    fn review_empty(&mut self, base: &Base, meter: &mut Meter, _: bool) -> Option<Event> {
        self.link.channel.ending()?;
        self.news(base, meter)
    }

    fn take_back(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        let outcome = match self.returning.as_mut().map(|(rest, _)| mem::take(rest)) {
            Some(rest) => (self.write_back(&rest, base, meter)).unwrap_or(TookBack::Failed),
            None => self.unpark(base, meter),
        };
        if outcome != TookBack::Part
            && let Some((_, death_resets)) = self.returning.take()
        {
            death_resets.end(base.kernel());
        }
        outcome
    }

    #[inline]
    fn news(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        let connection = self.connection()?;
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
            Action::TakeOver => self
                .take_over(base, meter)
                .map_or_else(Event::Refused, |()| Event::TookOver),
            Action::AskRoute => Event::HasRoute(!Egress::is_missing(base)),
            Action::AskPathSymmetry => Event::PathIsSymmetric(self.is_symmetric(base.kernel())),
            _ => return None,
        })
    }

    fn undelivered(&self) -> usize {
        (self.link.channel.inspect(Engine::outgoing_len)).unwrap_or(0)
    }
}
