//! The path of the local and the rdma ring: a channel to an accelerated partner.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::history::Totals;
use super::meter::Meter;
use super::path::{Sent, StreamPath};
use super::refill::refill;
use super::source::Source;
use super::take_back::{self, DeathResets};
use crate::fd::{Direction, EachWay};
use crate::handover::{Action, Count, Ending, Event, KernelQueues, PartnerView, PendingError};
use crate::handover::{Refill, Release, TookBack, Unread};
use crate::ring::{Channel, Responsiveness, Transport};
use crate::shm::{QueueError, ReaderPhase};
use crate::socket::base::Base;
use crate::socket::buffers;
use crate::socket::capture::tap;
use crate::socket::link::{AnyLink, Link};
use crate::socket::options::RECEIVE_BUFFER;
use crate::stats::{Path, Reason};
use crate::sys::buffers::BuffersMut;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{BROKEN, PEER_SHUT_DOWN, READABLE, URGENT};
use crate::sys::{Errno, Result};

/// How often a program that polls the empty queue has the kernel socket looked at.
const KERNEL_CHECK_GAP: Duration = Duration::from_micros(20);

/// A long send to a partner that keeps up never waits, and so never unlocks the socket. Past this
/// time it lets a reader in, which the partner would otherwise take for stalled.
const LONGEST_TURN: Duration = Duration::from_millis(2);

const CORRUPT: Event = Event::GiveBack(Release::for_now(Reason::PartnerRefused, Unread::Reset));

pub(super) struct PairedPath<T: Transport> {
    pub link: Arc<Link<Channel<T>>>,
    pub kernel_checked: Moment,
    /// See [`super::Stream::follow_switch`].
    pub is_switch_marked: bool,
    inode: Result<u64>,
    /// The parts of our queue that the kernel socket has yet to take back.
    returning: Option<([Range<usize>; 2], Option<DeathResets>)>,
}

impl<T: Transport> PairedPath<T> {
    pub fn new(channel: Channel<T>, base: &mut Base) -> Self {
        channel.transport.on_drive();
        Self {
            link: Link::new(channel, base.sink()),
            kernel_checked: Moment::now(),
            is_switch_marked: false,
            inode: base.kernel().inode(),
            returning: None,
        }
    }

    /// Whether neither the partner nor the kernel socket has anything for the machine.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.link.channel.partner_reading() == ReaderPhase::Inviting
            && !self.link.channel.transport.is_partner_gone()
            && !self.link.has_kernel_news()
    }

    #[inline]
    pub fn is_kernel_check_due(&self) -> bool {
        Moment::now() > self.kernel_checked + KERNEL_CHECK_GAP
    }

    pub fn check_kernel(&mut self, kernel: KernelSocket) -> Option<Event> {
        self.link.clear_kernel_news();
        self.kernel_checked = Moment::now();
        let arrivals = self.link.channel.arrivals();
        match kernel.events(READABLE | PEER_SHUT_DOWN | URGENT) {
            0 => {
                self.link.channel.note_order(arrivals);
                None
            }
            events if events & (PEER_SHUT_DOWN | BROKEN) != 0 => {
                Some(Event::KernelTrouble(Reason::Closing))
            }
            events if events & !READABLE != 0 => Some(Event::KernelTrouble(Reason::KernelBytes)),
            _ => Some(Event::KernelReadable),
        }
    }

    /// The program may have counted the bytes that the partner has taken back, so a window that has
    /// closed must not keep them out.
    fn admit_recalled(&self, kernel: KernelSocket) {
        let partner = self.link.channel.view(false);
        let due = partner
            .switch_at
            .unwrap_or(0)
            .saturating_add(partner.recalled);
        if partner.recalled > 0
            && !self.is_lost(kernel)
            && kernel
                .tcp_info()
                .is_ok_and(|info| info.bytes_received < due)
        {
            let recalled = self.link.channel.capacity().min(partner.recalled as usize);
            buffers::reopen_window(kernel, recalled);
        }
    }

    fn count_writes(&self, base: &Base, meter: &mut Meter) -> Event {
        let (kernel, capacity) = (base.kernel(), self.link.channel.capacity());
        if kernel.outgoing().is_ok_and(|backlog| backlog > 0) {
            kernel.push();
            if !T::MAY_FOLLOW_GAP {
                return Event::Unacknowledged;
            } else if !take_back::would_fit(kernel, capacity) {
                return Event::WritesCounted(Count::NotNow);
            }
        }
        Event::WritesCounted(meter.compare(base, Direction::Send))
    }

    fn write_back(&mut self, base: &Base, meter: &mut Meter) -> Result<TookBack> {
        let (channel, kernel) = (&self.link.channel, base.kernel());
        let rest = match &mut self.returning {
            Some((rest, _)) => rest,
            None => {
                // Nobody knows where among the ring's bytes those belong that went round it. A
                // forked child takes ours back before it writes.
                let is_unordered = meter.has_missed_writes(kernel) && !channel.was_seized();
                if is_unordered {
                    channel.note_unseen_bytes();
                }
                let death_resets = (channel.undelivered() > 0).then(|| DeathResets::new(kernel));
                let rest = match channel.take_back() {
                    // A forked child is at it. The partner could pose as one only to stall us.
                    Err(QueueError::TakenBack) if base.has_other_user() => {
                        death_resets.inspect(|it| it.end(kernel));
                        return Ok(TookBack::Part);
                    }
                    taken => taken.map_err(|_| Errno::PROTO)?,
                };
                let rest = &mut self.returning.insert((rest, death_resets)).0;
                if is_unordered && !rest.iter().all(Range::is_empty) {
                    return Err(Errno::PROTO);
                }
                rest
            }
        };
        if rest.iter().all(Range::is_empty) {
            return Ok(TookBack::Nothing);
        }
        // Linux resets the connection of a process that dies with unread bytes. Doing so here
        // would lose those of ours that wait on the kernel socket.
        let events = kernel.events(PEER_SHUT_DOWN);
        if channel.transport.is_partner_gone()
            && events == PEER_SHUT_DOWN
            && kernel.unread() == Ok(0)
        {
            return Err(Errno::CONNRESET);
        }
        for range in rest {
            let written = take_back::write(kernel, channel.sent_bytes(range.clone()))?;
            meter.add(Direction::Send, written);
            range.start += written;
            if range.start < range.end {
                return Ok(TookBack::Part);
            }
        }
        channel.note_written_back();
        Ok(TookBack::All)
    }
}

impl<T: Transport> StreamPath for PairedPath<T> {
    fn kind(&self) -> Path {
        T::PATH
    }

    fn link(&self) -> Arc<AnyLink> {
        self.link.clone()
    }

    #[inline]
    fn send(&self, base: &Base, _: &mut Meter, source: &mut impl Source, _: c_int) -> Sent {
        let (channel, mut len) = (&self.link.channel, 0);
        let (mut sent, mut turn_start) = (Sent::All, None);
        while source.remaining() > 0 {
            if T::SENDS_TAKE_TURNS
                && len >= channel.capacity()
                && turn_start.get_or_insert_with(Moment::now).elapsed() > LONGEST_TURN
                && channel.unread() > 0
            {
                sent = Sent::TurnOver;
                break;
            }
            let outcome = channel.send(source.remaining(), |mut target| {
                let filled = source.fill(&mut target);
                if let Err(error) = filled {
                    sent = Sent::of_failure(error);
                }
                let (piece, filled) = (target.as_span(), filled.unwrap_or(0));
                let flow = (base, channel.key());
                tap(flow, Direction::Send, piece.buffers(), [len, filled]);
                filled
            });
            match outcome {
                Ok(Some(0)) => break,
                Ok(Some(piece)) => len += piece,
                Ok(None) => sent = Sent::Full,
                Err(_) => sent = Sent::Broken,
            }
            if sent != Sent::All {
                break;
            }
        }
        (base.status).count_on_ring(Direction::Send, (len > 0).into(), len);
        sent
    }

    #[inline(always)]
    fn review_send(&self, base: &Base, sent: Sent, heeds_congestion: bool) -> Option<Event> {
        let channel = &self.link.channel;
        // Looking for congestion takes the reader's cursor from its core, on every send of a stream.
        let is_of_interest = || heeds_congestion || !base.registrations.is_empty();
        // A reader that stopped before it saw these bytes relies on this look.
        if channel.partner_reading() != ReaderPhase::Inviting {
            Some(Event::Look)
        } else if sent == Sent::Broken {
            Some(CORRUPT)
        } else if sent == Sent::Full || is_of_interest() && !channel.has_room() {
            self.link.note_congestion();
            heeds_congestion.then_some(Event::Congested)
        } else {
            None
        }
    }

    #[inline]
    fn receive(
        &self,
        base: &Base,
        _: &mut Meter,
        buffers: &mut BuffersMut<'_>,
        is_peek: bool,
    ) -> Result<Option<Event>> {
        let (channel, start) = (&self.link.channel, *buffers);
        let taken = |rest: &BuffersMut<'_>| start.remaining() - rest.remaining();
        let outcome = loop {
            let peek_at = is_peek.then(|| taken(buffers));
            match channel.receive(buffers, peek_at) {
                Ok(Some(1..)) if buffers.remaining() > 0 => {}
                outcome => break outcome,
            }
        };
        if let len @ 1.. = taken(buffers) * usize::from(!is_peek) {
            let flow = (base, channel.key());
            tap(flow, Direction::Receive, start.as_buffers(), [0, len]);
            base.status.count_on_ring(Direction::Receive, 1, len);
        }
        match outcome {
            Ok(copied) => copied.map(|_| None).ok_or(Errno::FAULT),
            Err(QueueError::TakenBack) => Ok(Some(Event::Recalled)),
            Err(QueueError::Corrupt) => Ok(Some(CORRUPT)),
        }
    }

    /// A call that goes on to wait looks at the kernel socket there.
    #[inline]
    fn review_empty(&mut self, base: &Base, _: &mut Meter, will_wait: bool) -> Option<Event> {
        (!will_wait && self.is_kernel_check_due()).then(|| self.check_kernel(base.kernel()))?
    }

    fn receive_before_ring(
        &self,
        base: &Base,
        meter: &Meter,
        buffers: &mut BuffersMut<'_>,
        flags: c_int,
    ) -> Option<Result<usize>> {
        let channel = &self.link.channel;
        channel.transport.before_switch(|| {
            let switch_at = channel.switch_at();
            match switch_at.map(|at| at.saturating_sub(meter.on_kernel[Direction::Receive])) {
                Some(0) => None,
                limit => {
                    let limit = limit.unwrap_or(u64::MAX) as usize;
                    Some(buffers.receive_at_most(limit, base.kernel(), flags))
                }
            }
        })
    }

    fn take_back(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        let kernel = base.kernel();
        let was_intact = self.link.channel.undelivered() > 0 && kernel.events(0) & BROKEN == 0;
        let outcome = self.write_back(base, meter);
        if outcome != Ok(TookBack::Part)
            && let Some((_, Some(death_resets))) = self.returning.take()
        {
            death_resets.end(kernel);
        }
        match outcome {
            Ok(TookBack::All) if self.link.channel.transport.is_partner_gone() => {
                base.set_error(PendingError::LateReset);
            }
            // The peer has reset the connection just now, and our send may have used the error up.
            Err(Errno::PIPE) if was_intact => base.report_reset(),
            _ => {}
        }
        outcome.unwrap_or_else(|error| match error {
            Errno::PIPE => TookBack::Nothing,
            _ => TookBack::Failed,
        })
    }

    #[inline]
    fn news(&mut self, base: &Base, _: &mut Meter) -> Option<Event> {
        (self.link.has_kernel_news()).then(|| self.check_kernel(base.kernel()))?
    }

    fn gather(&self) {
        self.link.channel.transport.gather(|| true);
    }

    fn perform(&mut self, action: Action, base: &mut Base, meter: &mut Meter) -> Option<Event> {
        let (kernel, channel) = (base.kernel(), &self.link.channel);
        if action == Action::Freeze(Ending::Close) {
            channel.transport.on_closing();
        }
        match action {
            Action::CountReads => {
                return Some(Event::ReadsCounted(meter.compare(base, Direction::Receive)));
            }
            Action::CountWrites => return Some(self.count_writes(base, meter)),
            Action::Invite => channel.invite(),
            Action::Open => {
                // No answer of ours will carry the ACK that the partner needs for its own switch.
                if !T::MAY_FOLLOW_GAP && channel.switch_at().is_none() {
                    kernel.acknowledge();
                }
                channel.note_syn(meter.has_sent_syn);
                channel.open_after(meter.on_kernel[Direction::Send]);
            }
            Action::Freeze(ending) => channel.transport.freeze(|| match ending {
                Ending::Close => {
                    let partner = channel.view(false);
                    partner.unread + partner.recalled > 0
                        || kernel.unread() != Ok(0)
                        || take_back::resets_on_close(kernel)
                }
                ending => ending == Ending::Reset,
            }),
            Action::AskDeparture => {
                let is_held_up = kernel.unsent() != Ok(0)
                    && (kernel.tcp_info()).is_ok_and(|info| info.is_congestion_window_full());
                return Some(Event::Departed(!is_held_up));
            }
            Action::AskKernelQueues => {
                let events = kernel.events(PEER_SHUT_DOWN);
                return Some(Event::KernelQueues(KernelQueues {
                    unread: kernel.unread().unwrap_or(0),
                    room: kernel.option::<u32>(RECEIVE_BUFFER).map_or(0, u64::from) / 3,
                    has_error: events & libc::EPOLLERR as u32 != 0,
                    has_ended: events != 0,
                }));
            }
            Action::Close(reading) => {
                if let Some((_, Some(death_resets))) = self.returning.take() {
                    death_resets.end(kernel);
                }
                channel.close(reading);
            }
            Action::NoteSilence => channel.transport.responsiveness().set_silent(true),
            Action::KeepUnread => channel.keep_unread(),
            // A stand-in for another host would have one of our addresses, which programs trust.
            Action::Refill(_) if T::PATH != Path::Local => {
                return Some(Event::Refilled(Refill::Impossible));
            }
            Action::Refill(end) => {
                let outcome = channel
                    .with_unread(|queue, kept| refill(base, channel.key(), queue, kept, end));
                return Some(Event::Refilled(outcome));
            }
            Action::ResetOnClose => take_back::reset_on_close(kernel),
            // Waiters may hold the channel for a while yet.
            Action::End(_) => {
                self.admit_recalled(kernel);
                channel.detach();
            }
            _ => {}
        }
        None
    }

    fn undelivered(&self) -> usize {
        self.link.channel.undelivered()
    }

    fn activity(&self) -> Totals {
        EachWay([self.link.channel.arrivals(), self.link.channel.written()])
    }

    fn totals(&self) -> Totals {
        EachWay(self.link.channel.totals())
    }

    fn is_lost(&self, kernel: KernelSocket) -> bool {
        kernel.inode() != self.inode
    }

    fn partner(&self, is_leaving: bool) -> PartnerView {
        self.link.channel.view(is_leaving)
    }

    fn responsiveness(&self) -> Option<&Responsiveness> {
        Some(self.link.channel.transport.responsiveness())
    }
}
