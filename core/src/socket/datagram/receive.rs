//! Receiving datagrams from a socket's sources and its kernel socket, each flow's in order.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;

use super::destination::canonical;
use super::driver::{Datagram, Flows, Place};
use super::drops::REPORT_DROPS;
use super::source::{Queue, RxSource};
use super::{ancillary, pairing, steer};
use crate::fd::Direction;
use crate::handover::{PendingError, Release, SourcePhase, Unread};
use crate::ring::nic::{DirectReceive, Inbox, NicRing, Taken};
use crate::shm::QueueError;
use crate::socket::base::Base;
use crate::socket::capture::tap;
use crate::socket::kinds::Socket;
use crate::socket::transfer::{AtOnce, Attempt, Transfer};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::message::{Batch, Message};
use crate::sys::poll::{PEER_SHUT_DOWN, READABLE};
use crate::sys::span::SpanMut;
use crate::sys::{Errno, Result, lock, side_stack};

/// Serves a socket with one source and nothing else to see to. `report` gets the sender's address.
#[inline(always)]
pub fn receive_at_once(
    Datagram { base, flows, .. }: &mut Datagram,
    buffer: &mut SpanMut<'_>,
    flags: c_int,
    report: Option<impl FnOnce(SocketAddr)>,
) -> AtOnce {
    let (Some(link), Some(options), [source]) = (base.link(), &flows.options, &flows.sources[..])
    else {
        return AtOnce::Unusual;
    };
    if link.has_kernel_news()
        || flows.poll_timer.is_kernels_turn()
        || source.older_on_kernel.get() > 0
        || base.may_have_error()
        || flows.peeked.is_some()
        || !flows.pairings.is_empty()
        || !source.is_steady()
    {
        return AtOnce::Unusual;
    }
    source.queue.prefetch();
    let mut taken = None;
    if let Queue::Nic(ring, inbox) = &source.queue
        && inbox.is_empty()
    {
        let (place, buffer) = ((&**ring, &**inbox), buffer.again());
        taken = side_stack::run_inside(move || take_from_ring(place, buffer));
        if taken.is_none() && inbox.is_empty() {
            return confirm_empty(base, flows, flags);
        }
    }
    let taken = match taken {
        Some(taken) => taken,
        None => match source.front() {
            Ok(Some(front)) => match Taken::copy(&front.envelope, front.payload, buffer) {
                Some(taken) if source.pop(&front).is_ok() => taken,
                _ => return AtOnce::Unusual,
            },
            Ok(None) => return confirm_empty(base, flows, flags),
            Err(_) => return AtOnce::Unusual,
        },
    };
    if let Some(report) = report {
        report(ancillary::sender(taken.source, options, source));
    }
    (base.status).count_on_ring(Direction::Receive, 1, taken.len);
    source.count_drops(&base.status);
    flows.poll_timer.note_datagram(Moment::now);
    AtOnce::Moved(taken.len.min(buffer.as_span().len()))
}

/// Polls the ring for an empty `inbox`.
#[inline(always)]
fn take_from_ring((ring, inbox): (&NicRing, &Inbox), buffer: SpanMut<'_>) -> Option<Taken> {
    let receive = DirectReceive::new(inbox, buffer);
    ring.poll_into(receive.as_ref());
    receive?.taken()
}

/// Follows a look at the one source that has found nothing. A call that goes on to wait looks at the
/// kernel socket there.
#[inline(always)]
fn confirm_empty(base: &Base, flows: &mut Flows, flags: c_int) -> AtOnce {
    if base.wait_limit(Direction::Receive, flags).is_some()
        || !flows.poll_timer.note_empty(Moment::now())
    {
        return AtOnce::Empty;
    }
    // The slow path counts the receives that an eager socket still owes.
    if !flows.has_received || base.kernel().events(READABLE) != 0 {
        return AtOnce::Unusual;
    }
    flows.errors_checked = Moment::now();
    flows.poll_timer.note_look(flows.errors_checked);
    AtOnce::Empty
}

/// Any other receive of one or more datagrams. Unless it is left to the kernel, it returns how many.
pub struct ReceivingDatagrams<'a> {
    batch: Batch<'a>,
    has_waited: bool,
    flags: c_int,
    /// recvmmsg's, which is looked at only after a datagram.
    deadline: Option<Moment>,
}

impl<'a> ReceivingDatagrams<'a> {
    #[inline]
    pub fn new(batch: Batch<'a>, flags: c_int, deadline: Option<Moment>) -> Self {
        Self {
            batch,
            has_waited: false,
            flags,
            deadline,
        }
    }

    #[inline]
    fn on_empty(&mut self, socket: &Datagram, may_delegate: bool) -> Attempt {
        let done = self.batch.done();
        if let Some(time) = socket.grace_pause() {
            note_kernel_news(socket);
            return Attempt::Pause(time);
        }
        if done > 0 && self.flags & libc::MSG_WAITFORONE != 0 {
            return Attempt::Finished(Ok(done));
        }
        // A shutdown or a full error queue ends every wait of ours at once.
        let has_waited = std::mem::replace(&mut self.has_waited, true);
        let events = has_waited.then(|| socket.base.kernel().events(PEER_SHUT_DOWN));
        match events.unwrap_or(0) {
            0 => Attempt::Unready(0),
            events if events & PEER_SHUT_DOWN != 0 && (done > 0 || !may_delegate) => {
                self.end_empty()
            }
            _ if done > 0 => Attempt::Finished(Ok(done)),
            _ => Attempt::Unserved,
        }
    }

    /// As a blocking receive ends on a socket that has been shut down.
    #[cold]
    fn end_empty(&mut self) -> Attempt {
        while let Some(mut message) = self.batch.current() {
            message.clear_address();
            message.describe(self.flags & libc::MSG_CMSG_CLOEXEC);
            self.batch.complete(0);
            if self.flags & libc::MSG_WAITFORONE != 0 {
                break;
            }
        }
        Attempt::Finished(Ok(self.batch.done()))
    }
}

impl Transfer for ReceivingDatagrams<'_> {
    const DIRECTION: Direction = Direction::Receive;
    const TIMES_EACH_STEP: bool = true;

    #[inline]
    fn flags(&self) -> c_int {
        self.flags
    }

    #[inline]
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt {
        let Socket::Datagram(socket) = socket else {
            return Attempt::Delegate;
        };
        pairing::begin_call(socket);
        if self.flags & libc::MSG_OOB != 0 {
            return Attempt::Delegate;
        }
        let (base, done) = (&mut socket.base, self.batch.done());
        if base.may_have_error() {
            if done > 0 {
                return Attempt::Finished(Ok(done));
            }
            if let Some(error) = base.take_error() {
                return Attempt::Finished(Err(error));
            }
        }
        socket.note_receive();
        // When a borrow is due we make the kernel's call ourselves, to see the sender.
        if socket.flows.sources.is_empty()
            && may_delegate
            && done == 0
            && !socket.drops.need_amending()
            && !count_receive(socket, self.flags)
        {
            return Attempt::Delegate;
        }
        // With the options comes how the socket blocks, which would otherwise be asked each time.
        socket.options();
        let stops_at_one = self.flags & libc::MSG_WAITFORONE != 0;
        let mut flags = self.flags & !libc::MSG_WAITFORONE;
        while let (done, Some(mut message)) = (self.batch.done(), self.batch.current()) {
            flags |= libc::MSG_DONTWAIT * c_int::from(stops_at_one && done > 0);
            match next_datagram(socket, &mut message, flags) {
                Ok(len) => self.batch.complete(len),
                Err(Errno::AGAIN) => return self.on_empty(socket, may_delegate),
                Err(error) => {
                    if done > 0 {
                        socket.base.set_error(PendingError::Held(error));
                    }
                    return Attempt::Finished(self.give_up(error));
                }
            }
            if (self.deadline).is_some_and(|deadline| deadline <= Moment::now()) {
                break;
            }
        }
        Attempt::Finished(Ok(self.batch.done()))
    }

    #[inline]
    fn progress(&self) -> usize {
        self.batch.done()
    }
}

/// Says whether a borrow is due. A process that only peeks leaves the reading to others, as a forking server does.
#[inline]
fn count_receive(socket: &mut Datagram, flags: c_int) -> bool {
    flags & libc::MSG_PEEK == 0
        && !socket.base.is_kernel_only()
        && socket.flows.receive_backoff.count_call()
}

fn note_kernel_news(socket: &Datagram) {
    (socket.base.link()).inspect(|link| link.note_kernel_events(READABLE));
}

/// The first source with a datagram, from the one whose turn it is.
#[inline]
fn ready_source(sources: &[RxSource], turn: usize) -> Option<usize> {
    (turn..sources.len())
        .chain(0..turn.min(sources.len()))
        .find(|&position| sources[position].has_datagram())
}

/// A closed source's datagrams come before all others of their flow, except its backlog.
#[inline]
fn place_while_draining(socket: &Datagram) -> Option<Place> {
    let sources = &socket.flows.sources;
    let position =
        (sources.iter()).position(|source| source.phase.is_closed() && source.has_datagram())?;
    let backlog = &sources[position].backlog;
    if backlog.get() > 0 && socket.base.kernel().events(READABLE) & READABLE != 0 {
        return Some(Place::Kernel);
    }
    backlog.set(0);
    Some(Place::Source(position))
}

/// A call with `flags` that will wait leaves an idle kernel socket for the wait to look at.
#[inline]
fn choose_place(socket: &mut Datagram, flags: Option<c_int>) -> Option<Place> {
    let peeked = socket.flows.peeked.and_then(|place| match place {
        Place::Source(position) if !socket.flows.sources[position].has_datagram() => {
            socket.flows.place_of_taken_back()
        }
        _ => Some(place),
    });
    if let Some(place) = peeked.or_else(|| place_while_draining(socket)) {
        return Some(place);
    }
    let Datagram { base, flows, .. } = socket;
    let (sources, Some(link)) = (&flows.sources, base.link().filter(|_| base.is_borrowed())) else {
        return Some(Place::Kernel);
    };
    if let [only] = &sources[..] {
        only.queue.prefetch();
    }
    let ready = ready_source(sources, flows.turn).or_else(|| {
        let any = (sources.iter()).fold(false, |any, source| any | source.queue.poll());
        any.then(|| ready_source(sources, flows.turn))?
    });
    let will_wait = |flags| base.wait_limit(Direction::Receive, flags).is_some();
    let asks_kernel = link.has_kernel_news()
        || match ready {
            Some(position) => {
                flows.poll_timer.is_kernels_turn() || sources[position].older_on_kernel.get() > 0
            }
            None => !flags.is_none_or(will_wait) && flows.poll_timer.note_empty(Moment::now()),
        };
    match asks_kernel {
        true => choose_with_kernel(socket, ready),
        false => ready.map(Place::Source),
    }
}

#[inline(never)]
fn choose_with_kernel(socket: &mut Datagram, ready: Option<usize>) -> Option<Place> {
    let Datagram { base, flows, .. } = socket;
    base.link()?.clear_kernel_news();
    let source = ready.map(|position| &flows.sources[position]);
    if let Some(source) = source.filter(|source| source.phase == SourcePhase::Pending) {
        source.claim.await_backlog();
    }
    let (is_readable, now) = (base.kernel().events(READABLE) != 0, Moment::now());
    flows.poll_timer.note_look(now);
    if !is_readable {
        flows.errors_checked = now;
        if let Some(source) = source {
            source.older_on_kernel.set(0);
            source.backlog.set(0);
        }
        return ready.map(Place::Source);
    }
    if let Some(older) = source.map(|source| &source.older_on_kernel) {
        older.set(older.get().saturating_sub(1));
    }
    // What we saw there may have come after a source's end, and so after all that it holds. An
    // overflow shows only behind the frames that came before it.
    side_stack::run_inside(|| flows.sources.iter().for_each(|it| it.queue.poll_all()));
    if !flows.is_steady() {
        socket.look();
    }
    place_while_draining(socket).or(Some(Place::Kernel))
}

#[inline(always)]
fn next_datagram(socket: &mut Datagram, message: &mut Message<'_>, flags: c_int) -> Result<usize> {
    loop {
        let received = match choose_place(socket, Some(flags)).ok_or(Errno::AGAIN)? {
            Place::Source(position) => read_source(socket, position, message, flags),
            Place::Kernel => read_kernel(socket, message, flags),
        };
        if let Some(received) = received {
            return received;
        }
    }
}

/// Gives `None` if another place has to be tried.
fn read_kernel(
    socket: &mut Datagram,
    message: &mut Message<'_>,
    flags: c_int,
) -> Option<Result<usize>> {
    socket.flows.peeked = None;
    let Datagram { base, flows, .. } = socket;
    let pending = (flows.sources.iter()).filter(|source| source.phase == SourcePhase::Pending);
    let claims = Vec::from_iter(pending.map(|source| Arc::clone(&source.claim)));
    let counts = Vec::from_iter(claims.iter().map(|claim| lock(&claim.counting)));
    let is_sampled = flows.senders.is_listening && !base.in_kernel.any_in(Direction::Receive);
    let sample = is_sampled.then(|| {
        flows
            .senders
            .sample(base.kernel(), flags & libc::MSG_PEEK != 0)
    });
    let sample = match sample.transpose() {
        Ok(sample) => sample.flatten(),
        Err(error) => return Some(Err(error)),
    };
    let control_room = message.control_room();
    let (len, sender) = match message.receive_from(socket.base.kernel(), flags) {
        // A full error queue keeps the socket looking ready.
        Err(Errno::AGAIN) => {
            drop(counts);
            return match ready_source(&socket.flows.sources, 0) {
                Some(position) => read_source(socket, position, message, flags),
                None => Some(Err(Errno::AGAIN)),
            };
        }
        Err(error) => return Some(Err(error)),
        Ok(received) => received,
    };
    if flags & libc::MSG_PEEK == 0 {
        socket.base.count_on_kernel(Direction::Receive, len);
        for source in &socket.flows.sources {
            source.backlog.update(|backlog| backlog.saturating_sub(1));
        }
    } else {
        socket.flows.peeked = Some(Place::Kernel);
    }
    drop(counts);
    socket.count_kernel_drops();
    if socket.drops.need_amending() {
        message.amend(control_room, REPORT_DROPS, socket.drops.total());
    }
    // It may be one that a sender is taking back just now.
    if !socket.flows.is_steady() {
        socket.look();
    }
    // More may follow.
    note_kernel_news(socket);
    if let Some(sender) = sender.filter(|_| sample.is_some() || count_receive(socket, flags)) {
        steer::consider_receiving(socket, canonical(sender), sample);
    }
    Some(Ok(len))
}

/// Gives `None` if another place has to be tried.
#[inline]
fn read_source(
    socket: &mut Datagram,
    position: usize,
    message: &mut Message<'_>,
    flags: c_int,
) -> Option<Result<usize>> {
    let Some(mut buffers) = message.buffers() else {
        return Some(Err(Errno::FAULT));
    };
    socket.options();
    let (base, source) = (&socket.base, &socket.flows.sources[position]);
    let (is_peek, room) = (flags & libc::MSG_PEEK != 0, buffers.remaining());
    let taken = source.front().and_then(|front| {
        let front = front.ok_or(QueueError::Corrupt)?;
        // As on Linux, a bad buffer costs the datagram.
        let is_whole = buffers.fill_from(front.payload);
        if !is_peek {
            // One that came through no channel has been tapped as a frame.
            if let Some(channel) = source.channel() {
                let (payload, len) = (front.payload.buffers(), front.payload.len());
                tap((base, channel.key()), Direction::Receive, payload, [0, len]);
            }
            source.pop(&front)?;
        }
        Ok(is_whole.then_some(front.envelope))
    });
    let taken = taken.inspect_err(|&error| abandon(socket, position, error));
    let Some(envelope) = taken.ok()? else {
        return Some(Err(Errno::FAULT));
    };
    let Datagram {
        base, flows, drops, ..
    } = socket;
    let (source, options) = (&flows.sources[position], flows.options.as_deref()?);
    let len = envelope.payload_len();
    let named = message.set_address(|| ancillary::sender(envelope.source, options, source));
    // As on Linux, bad room for control messages is only left empty.
    let may_describe = options.reports_anything && message.can_be_described();
    let truncated = if len > room { libc::MSG_TRUNC } else { 0 };
    let mut description = message.describe(truncated | flags & libc::MSG_CMSG_CLOEXEC);
    if may_describe {
        drops.add(source.take_drops_before(&envelope));
        let drops = drops.total() * u32::from(drops.are_reported);
        ancillary::write(&mut description, &envelope, options, source, drops);
    }
    if !is_peek {
        base.status.count_on_ring(Direction::Receive, 1, len);
        source.count_drops(&base.status);
        flows.poll_timer.note_datagram(Moment::now);
    }
    flows.turn = position + usize::from(!is_peek);
    flows.peeked = is_peek.then_some(Place::Source(position));
    if source.phase.is_closed() {
        socket.look();
    }
    let wants_full_len = flags & libc::MSG_TRUNC != 0;
    Some(named.map(|()| if wants_full_len { len } else { len.min(room) }))
}

#[cold]
fn abandon(socket: &mut Datagram, position: usize, error: QueueError) {
    let claim = Arc::clone(&socket.flows.sources[position].claim);
    let is_it = |source: &RxSource| Arc::ptr_eq(&source.claim, &claim);
    let release = match error {
        QueueError::TakenBack => Release::for_now(Reason::PeerGaveBack, Unread::Keep),
        QueueError::Corrupt => Release::for_now(Reason::PartnerRefused, Unread::Discard),
    };
    socket.close_sources(|source| is_it(source).then_some(release));
    // A partner that thaws its queue again must not keep this call going.
    if let Some(source) = socket.flows.sources.iter_mut().find(|source| is_it(source)) {
        source.phase.recall(Moment::now());
        socket.look();
    }
    note_kernel_news(socket);
}

/// FIONREAD: the length of the next datagram.
pub fn next_length(socket: &mut Datagram, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
    pairing::begin_call(socket);
    if let Some(Place::Source(position)) = choose_place(socket, None)
        && let Ok(Some(front)) = socket.flows.sources[position].front()
    {
        socket.flows.peeked = Some(Place::Source(position));
        return Ok(front.payload.len());
    }
    on_kernel().inspect(|&len| socket.flows.peeked = (len > 0).then_some(Place::Kernel))
}
