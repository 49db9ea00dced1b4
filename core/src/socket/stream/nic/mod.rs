//! The path of a NIC ring: our own TCP engine, while the kernel socket is **parked**: in repair
//! mode, empty, and deaf to segments.

mod following;
mod take_back;
mod take_over;

use std::cell::Cell;
use std::ffi::c_int;
use std::net::IpAddr;
use std::sync::Arc;

use super::custody::Custody;
use super::history::Totals;
use super::meter::Meter;
use super::path::{Sent, StreamPath};
use super::source::Source;
use super::transit::NicLink;
use crate::config;
use crate::fd::{Direction, EachWay};
use crate::handover::{Action, Doubt, Event, Release, TookBack, Unread};
use crate::host::Pass;
use crate::proto::tcp::{Engine, StopCause};
use crate::ring::nic::{self, Connection, LARGEST_BURST};
use crate::socket::base::Base;
use crate::socket::link::AnyLink;
use crate::socket::send_stamps;
use crate::socket::timestamps::Timestamps;
use crate::stats::{Path, Reason};
use crate::sys::buffers::{BuffersMut, Payload};
use crate::sys::{self, Errno, clock};

/// The thread that panicked cannot give the flow back while we hold the socket.
const SUSPECT: Event = Event::GiveBack(Release::for_good(Reason::InternalError, Unread::Keep));

pub(super) struct NicPath {
    link: NicLink,
    custody: Custody,
    /// As it stood when the route was looked up.
    network_revision: u64,
    /// That of the template.
    heading: Cell<(IpAddr, u8)>,
    retransmissions_counted: u64,
    pub pass: Pass,
    /// The host's rules may no longer allow it.
    pub is_barred: bool,
    /// What the kernel has to settle before the next borrow.
    pub doubt: Option<Doubt>,
    /// The engine's, when it was stopped.
    stop_cause: Option<StopCause>,
    /// The pass holds only for the TOS that it was obtained with.
    is_filtered: bool,
    /// The program has changed its buffers. The engine's do until this many bytes are queued.
    outgrown_at: usize,
    pub timestamps: Timestamps,
}

impl NicPath {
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

    /// As [`StreamPath::send`], for a payload that goes into the engine as one piece. Otherwise it
    /// moves nothing, and says so.
    #[inline(always)]
    pub fn send_whole(&self, base: &Base, meter: &mut Meter, payload: impl Payload) -> bool {
        let (connection, len, now) = (&self.link.channel, payload.size(), clock::monotonic());
        let write = |engine: &mut Engine| {
            let [room, _] = engine.send_space(len.min(connection.unsent_room(engine)));
            if room.len() != len || !payload.copy_into(room.into()) {
                return 0;
            }
            engine.commit(len, false, now);
            len
        };
        let is_sent = self.outgrown_at == usize::MAX
            && connection.write(now, write, |len| number(base, len)) == Some(len);
        if is_sent {
            count(base, meter, Direction::Send, len);
        }
        is_sent
    }

    /// `copy` gets the unread bytes. It returns how many to consume, and whether the buffers were good.
    #[inline(always)]
    pub fn receive_by(
        &self,
        base: &Base,
        meter: &mut Meter,
        mut copy: impl FnMut([&[u8]; 2]) -> (usize, bool),
    ) -> sys::Result<Option<Event>> {
        let connection = &self.link.channel;
        let read = |engine: &mut Engine| {
            let (taken, is_whole) = copy(engine.unread());
            engine.consume(taken);
            if config::current().tcp_quick_ack {
                engine.acknowledge_now();
            }
            (taken, is_whole)
        };
        match connection.read(read) {
            Some((taken, is_whole)) => {
                count(base, meter, Direction::Receive, taken);
                is_whole.then_some(None).ok_or(Errno::FAULT)
            }
            // Its unread bytes would make every wait return at once.
            _ => Ok(connection.is_suspect().then_some(SUSPECT)),
        }
    }

    pub fn fetch_send_stamps(&self, base: &mut Base) {
        if let Some(source) = base.local().filter(|_| base.error_queue.is_some()) {
            send_stamps::add(base, self.link.channel.fetch_send_stamps(), source);
        }
    }
}

/// Returns how many bytes it has copied, and whether the buffers were good.
#[inline]
pub(super) fn fill(buffers: &mut BuffersMut<'_>, [first, wrapped]: [&[u8]; 2]) -> (usize, bool) {
    let room = buffers.remaining();
    let is_whole = buffers.fill_from(first.into())
        && (wrapped.is_empty() || buffers.fill_from(wrapped.into()));
    (room - buffers.remaining(), is_whole)
}

#[inline(always)]
fn count(base: &Base, meter: &mut Meter, direction: Direction, len: usize) {
    base.status.count_on_ring(direction, (len > 0).into(), len);
    meter.traffic.note_call(direction, len);
}

/// The id of a send's timestamps.
#[inline(always)]
fn number(base: &Base, len: usize) -> u32 {
    base.error_queue.as_ref().map_or(0, |it| it.number(len))
}

impl StreamPath for NicPath {
    fn kind(&self) -> Path {
        self.link.channel.ring().path
    }

    fn link(&self) -> Arc<AnyLink> {
        self.link.clone()
    }

    #[inline(never)]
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
        let Some(written) = connection.write(now, write, |len| number(base, len)) else {
            return Sent::Broken;
        };
        count(base, meter, Direction::Send, written);
        match sent {
            _ if written == wanted => Sent::All,
            // TCP_NOTSENT_LOWAT has cut it short, and the bytes have left already.
            Sent::Full if written > 0 && connection.published.is_writable() => Sent::Again,
            sent => sent,
        }
    }

    #[inline]
    fn review_send(&self, _: &Base, sent: Sent, _: bool) -> Option<Event> {
        // Another thread may have taken ACKs since, and a short send is still owed its edge.
        if matches!(sent, Sent::Full | Sent::Again) || !self.link.channel.published.is_writable() {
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
        self.receive_by(base, meter, |unread| {
            let (copied, is_whole) = fill(buffers, unread);
            (if is_peek { 0 } else { copied }, is_whole)
        })
    }

    #[inline]
    fn review_empty(&mut self, base: &Base, meter: &mut Meter, _: bool) -> Option<Event> {
        self.link.channel.ending()?;
        self.news(base, meter)
    }

    fn take_back(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        self.return_to_kernel(base, meter)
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
            Action::TakeOver => {
                let outcome = self.custody.steer_and_take_over(base, meter).transpose()?;
                self.connection().inspect(|_| self.pass.mark_entry_again());
                outcome.unwrap_or_else(Event::Refused)
            }
            Action::AskRoute => self.ask_route(base),
            Action::AskAnswer => Event::Answered(self.is_answered(base.kernel())),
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
