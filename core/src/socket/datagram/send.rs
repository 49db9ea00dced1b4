//! Sending datagrams, each by its destination's route.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::destination::{Departure, Destination};
use super::driver::Datagram;
use super::dst_entry::{LastOutput, LocalOutput, Output, OutputKind, Way};
use super::options::Options;
use super::poll_timer::KernelPollTimer;
use super::{pairing, routing, segments};
use crate::fd::Direction;
use crate::handover::{PendingError, Release, Unread};
use crate::proto::{HeaderTemplate, as_ipv6};
use crate::ring::nic::NicRing;
use crate::shm::ReaderPhase;
use crate::shm::datagram::Envelope;
use crate::socket::base::Base;
use crate::socket::capture::tap;
use crate::socket::kinds::Socket;
use crate::socket::send_stamps;
use crate::socket::transfer::{Attempt, Transfer};
use crate::stats::{Path, Reason};
use crate::sys::buffers::{Buffers, Payload};
use crate::sys::clock::Moment;
use crate::sys::message::Batch;
use crate::sys::span::SpanMut;
use crate::sys::{Errno, side_stack};

const SERVED_FLAGS: c_int =
    libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_CONFIRM | libc::MSG_EOR | libc::MSG_WAITALL;

/// How often a sender looks for the ICMP error that its next send has to report.
const ERROR_CHECK_GAP: Duration = Duration::from_micros(20);

/// Sends one datagram with no control messages, on a socket that has nothing else to see to.
#[inline(always)]
pub fn send_at_once(
    socket: &mut Datagram,
    payload: &impl Payload,
    address: &Option<SocketAddr>,
) -> Option<usize> {
    let Datagram { base, flows, .. } = socket;
    if base.is_kernel_only() || base.may_have_error() || flows.is_unfinished || !flows.is_steady() {
        return None;
    }
    match (flows.last_output.as_ref()).and_then(|last| last.channel_to(address)) {
        Some(output) => write_channel(socket, &output, payload.buffers()),
        None => side_stack::run_inside(|| send_by_route(socket, payload, address)),
    }
}

#[inline(always)]
fn send_by_route(
    socket: &mut Datagram,
    payload: &impl Payload,
    address: &Option<SocketAddr>,
) -> Option<usize> {
    let is_on_nic = |it: &LastOutput| matches!(it.way, Way::Nic(_)) && it.address == *address;
    if !socket.flows.last_output.as_ref().is_some_and(is_on_nic)
        && let &Way::Local { output, .. } = find_way(socket, *address)?
    {
        return write_found(socket, &output, payload.buffers());
    }
    let (Datagram { base, flows, .. }, now) = (&mut *socket, Moment::now());
    let Way::Nic(place) = flows.last_output.as_ref()?.way else {
        return None;
    };
    let found = flows.routes.get_index_mut(place);
    let Some((destination, entry)) = found.filter(|it| it.1.look_up == flows.look_ups) else {
        flows.last_output = None;
        return None;
    };
    if entry.is_stale(now) || !base.holding().has_joined() {
        return None;
    }
    entry.count_send();
    flows.poll_timer.note_call(now);
    let (Output::Nic(output), Some(options)) = (&mut entry.output, flows.options.as_deref()) else {
        return None;
    };
    if base.error_queue.is_some() || options.timestamps.of_sends().is_some() {
        let destination = *destination;
        return write_stamped(socket, &destination, payload.buffers(), now);
    }
    let len = payload.size();
    if len > output.largest_payload
        || !payload.buffers().are_readable()
        || has_error(base, options, destination, (&mut flows.errors_checked, now))
    {
        return None;
    }
    let fill = |frame: &mut [u8]| _ = payload.copy_into(frame.into());
    (output.ring.send_datagram(&mut output.template, len, fill)).then_some(())?;
    end_on_nic(base, &mut flows.poll_timer, &output.ring, (1, len));
    Some(len)
}

/// Looks the route up, and remembers its way if that is a ring's.
#[inline(never)]
fn find_way(socket: &mut Datagram, address: Option<SocketAddr>) -> Option<&Way> {
    let Datagram { base, flows, .. } = socket;
    let options = (flows.options.as_deref()).filter(|options| options.segment_size == 0)?;
    let (place, _, entry) = (flows.routes).get_full_mut(&Destination::named(address, options)?)?;
    let way = entry.way(place)?;
    // Sends through a channel are counted only here. One is enough to keep its entry.
    if let Way::Local { .. } = way {
        let now = Moment::now();
        (!entry.is_stale(now) && base.holding().has_joined()).then_some(())?;
        entry.count_send();
        flows.poll_timer.note_call(now);
    }
    flows.look_ups += 1;
    entry.look_up = flows.look_ups;
    Some(&flows.last_output.insert(LastOutput { address, way }).way)
}

/// Keeps a second copy of the channel's code out of the NIC's path.
#[inline(never)]
fn write_found(socket: &mut Datagram, output: &LocalOutput, payload: Buffers<'_>) -> Option<usize> {
    write_channel(socket, output, payload)
}

#[inline(never)]
fn write_stamped(
    socket: &mut Datagram,
    destination: &Destination,
    payload: Buffers<'_>,
    now: Moment,
) -> Option<usize> {
    let mut unsent = Some(payload);
    let (sent, _) = write_nic(socket, destination, now, |_, _| {
        Some((*destination, unsent.take()?, 0))
    });
    (sent > 0).then_some(payload.remaining())
}

/// Goes through the steps of a send on a NIC ring, and sends nothing.
pub fn rehearse(socket: &mut Datagram, payload: &[u8], address: Option<SocketAddr>) -> Option<()> {
    let destination = Destination::named(address, socket.flows.options.as_deref()?)?;
    let Output::Nic(output) = &mut socket.flows.routes.get_mut(&destination)?.output else {
        return None;
    };
    let headers = output.template.len();
    (output.ring.transmitter()?).rehearse(headers + payload.len(), |frame, offloaded| {
        frame[headers..].copy_from_slice(payload);
        output.template.clone().finish(frame, offloaded);
    });
    Some(())
}

/// Any other send of one or more datagrams. Unless it is left to the kernel, it returns how many.
pub struct SendingDatagrams<'a> {
    batch: Batch<'a>,
    flags: c_int,
}

impl<'a> SendingDatagrams<'a> {
    #[inline]
    pub fn new(batch: Batch<'a>, flags: c_int) -> Self {
        Self { batch, flags }
    }

    /// Sends the next message on a ring, if it can go there, with any that can follow it at once.
    #[inline]
    fn write_ring(&mut self, socket: &mut Datagram, now: Moment) -> Option<()> {
        let is_served = self.flags & !SERVED_FLAGS == 0;
        let destination = Destination::of(&self.batch.current()?, socket.options());
        let address = destination.map_or_else(|address| address, |it| Some(it.0.address))?;
        // Bad buffers will only be refused.
        let buffers = self.batch.buffers()?;
        let destination = destination.ok().filter(|_| is_served);
        let sent = destination.and_then(|(to, how)| match routing::look_up(socket, &to, now) {
            OutputKind::Kernel => None,
            OutputKind::Local(output) if how.segment_size == 0 => {
                write_channel(socket, &output, buffers).map(|len| self.batch.complete(len))
            }
            OutputKind::Local(output) => write_segments(socket, &output, buffers, how)
                .map(|sent| self.finish_segments(socket, sent)),
            OutputKind::Nic => self.write_run(socket, &to, now),
        });
        // A flow that took both ways would lose its order.
        if sent.is_none() && routing::channel_to(socket, address).is_some_and(|it| it.has_sent()) {
            let cause = match destination {
                Some((_, how)) if how.segment_size > 0 => "UDP_SEGMENT",
                Some(_) => "a send's size or buffer",
                None if is_served => "a send's control message",
                None if self.flags & libc::MSG_MORE != 0 => "MSG_MORE",
                None => "a send's flags",
            };
            socket.base.status.blame(Reason::UnservedCall, cause);
            routing::close_channel_to(socket, address, Reason::UnservedCall);
        }
        sent
    }

    /// Sends the run of messages that starts with one to `destination`, with one doorbell.
    #[inline]
    fn write_run(
        &mut self,
        socket: &mut Datagram,
        destination: &Destination,
        now: Moment,
    ) -> Option<()> {
        let (sent, part) = write_nic(socket, destination, now, |options, last_len| {
            last_len.inspect(|&len| self.batch.complete(len));
            let (to, how) = Destination::of(&self.batch.current()?, options).ok()?;
            // Only the interface's qdisc can pace it.
            (!how.is_timed).then_some(())?;
            Some((to, self.batch.buffers()?, how.segment_size.into()))
        });
        if part > 0 {
            self.finish_segments(socket, part);
        }
        (sent + part > 0).then_some(())
    }

    /// Completes a message of which a ring has taken `sent` bytes. The kernel gets any others. If
    /// it refuses them they are lost, since an error would have the first ones sent again.
    fn finish_segments(&mut self, socket: &mut Datagram, sent: usize) {
        let Some(mut buffers) = self.batch.buffers() else {
            return self.batch.complete(sent);
        };
        let len = buffers.remaining();
        buffers.skip(sent);
        let mut rest = vec![0; buffers.remaining()];
        if !rest.is_empty()
            && buffers.copy_to(&mut rest.as_mut_slice().into())
            && let Some(message) = self.batch.current()
        {
            match message.send_instead(&rest, socket.base.kernel(), self.flags) {
                Ok(len) => socket.base.count_on_kernel(Direction::Send, len),
                Err(Errno::AGAIN) => {}
                Err(error) => socket.base.set_error(PendingError::Held(error)),
            }
        }
        self.batch.complete(len);
    }
}

impl Transfer for SendingDatagrams<'_> {
    const DIRECTION: Direction = Direction::Send;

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
        let Datagram { base, flows, .. } = socket;
        if base.may_have_error()
            && self.batch.done() == 0
            && let Some(error) = base.take_error()
        {
            return Attempt::Finished(Err(error));
        }
        flows.has_sent = true;
        // Each datagram has to be counted for the ids of its timestamps.
        let may_delegate = may_delegate && (base.error_queue.is_none() || self.batch.left() == 1);
        let is_first_part = self.flags & libc::MSG_MORE != 0 && !flows.is_unfinished;
        // Nothing can be taken back through a socket that holds part of a datagram.
        if is_first_part && base.is_borrowed() {
            base.status.blame(Reason::UnservedCall, "MSG_MORE");
            let release = Release::for_now(Reason::UnservedCall, Unread::Keep);
            socket.close_sources(|source| source.open_channel()?.has_sent().then_some(release));
        }
        let Datagram { base, flows, .. } = socket;
        // The kernel has the start of a datagram that the send before left unfinished.
        let continues =
            std::mem::replace(&mut flows.is_unfinished, self.flags & libc::MSG_MORE != 0);
        let may_use_ring =
            !base.is_kernel_only() && (flows.send_backoff.count_call() || base.is_borrowed());
        if !may_use_ring && may_delegate && self.batch.done() == 0 {
            return Attempt::Delegate;
        }
        let now = Moment::now();
        flows.poll_timer.note_call(now);
        while self.batch.left() > 0 {
            let is_first = self.batch.done() == 0;
            if may_use_ring && !(continues && is_first) && self.write_ring(socket, now).is_some() {
                continue;
            }
            // The rest of a batch might be for a ring.
            if may_delegate && is_first && (self.batch.left() == 1 || !socket.base.is_on_ring()) {
                return Attempt::Delegate;
            }
            let (kernel, flags) = (socket.base.kernel(), self.flags);
            match (self.batch.current()).map_or(Err(Errno::INVAL), |it| it.send_to(kernel, flags)) {
                Ok(len) => {
                    socket.base.count_on_kernel(Direction::Send, len);
                    self.batch.complete(len);
                }
                Err(Errno::AGAIN) => return Attempt::Unready(0),
                Err(error) => return Attempt::Finished(self.give_up(error)),
            }
        }
        Attempt::Finished(Ok(self.batch.done()))
    }

    #[inline]
    fn progress(&self) -> usize {
        self.batch.done()
    }
}

/// Returns the datagram's length.
#[inline(always)]
fn write_channel(
    socket: &mut Datagram,
    output: &LocalOutput,
    buffers: Buffers<'_>,
) -> Option<usize> {
    let fits = buffers.remaining() <= output.largest_payload;
    fits.then(|| write_pieces(socket, output, buffers, None))?
}

/// Returns how many bytes the channel has taken: all, unless it was closed on the way.
#[inline(never)]
fn write_segments(
    socket: &mut Datagram,
    output: &LocalOutput,
    buffers: Buffers<'_>,
    how: Departure,
) -> Option<usize> {
    let size = how.segment_size.into();
    let is_valid = segments::are_valid(buffers.remaining(), size, output.largest_segment.into());
    is_valid.then(|| write_pieces(socket, output, buffers, Some(size)))?
}

#[inline(always)]
fn write_pieces(
    socket: &mut Datagram,
    output: &LocalOutput,
    mut buffers: Buffers<'_>,
    segment_size: Option<usize>,
) -> Option<usize> {
    let (base, sources) = (&socket.base, &socket.flows.sources);
    let mut channels = sources.iter().filter_map(|source| source.open_channel());
    let channel = channels.find(|channel| *channel.key() == output.key)?;
    if channel.partner_reading() != ReaderPhase::Inviting || !buffers.are_readable() {
        return None;
    }
    let (total, mut sent) = (buffers.remaining(), 0);
    loop {
        let len = segment_size.map_or(total, |size| size.min(total - sent));
        let has_next = segment_size.is_some() && sent + len < total;
        tap((base, &output.key), Direction::Send, buffers, [0, len]);
        let envelope = Envelope::new(len, output.ttl, output.tos).with_next_segment(has_next);
        // A full queue drops it, and copies nothing.
        let fill = |mut payload: SpanMut<'_>| _ = { buffers }.copy_to(&mut payload);
        if channel.send_datagram(envelope, fill).is_err() {
            routing::close_channel_to(socket, output.key.remote()?, Reason::PartnerRefused);
            return Some(sent).filter(|&sent| sent > 0);
        }
        sent += len;
        if !has_next {
            break;
        }
        buffers.skip(len);
    }
    socket.base.status.count_on_ring(Direction::Send, 1, total);
    // A reader that stopped before it saw this datagram relies on this look.
    if channel.partner_reading() != ReaderPhase::Inviting {
        socket.look();
    }
    Some(total)
}

/// Sends messages with one doorbell, for as long as they take the ring of the `first` destination.
/// `next` gives each with its destination and its segment size or 0, and is told the length of the one
/// before once that is queued. Returns how many, and how many bytes of one more.
#[inline]
fn write_nic<'a>(
    socket: &mut Datagram,
    first: &Destination,
    now: Moment,
    mut next: impl FnMut(&Options, Option<usize>) -> Option<(Destination, Buffers<'a>, usize)>,
) -> (usize, usize) {
    if socket.base.error_queue.is_some() && send_stamps::would_overtake(&mut socket.base) {
        return (0, 0);
    }
    socket.options();
    let Datagram { base, flows, .. } = socket;
    let output = (flows.routes.get_mut(first)).map(|entry| &mut entry.output);
    let (Some(options), Some(Output::Nic(output))) = (flows.options.as_deref(), output) else {
        return (0, 0);
    };
    if has_error(base, options, first, (&mut flows.errors_checked, now)) {
        return (0, 0);
    }
    let (ring, source) = (Arc::clone(&output.ring), output.source);
    let Some(mut transmitter) = ring.transmitter() else {
        return (0, 0);
    };
    let (mut count, mut bytes, mut last_len, mut part) = (0, 0, None, 0);
    let (stamping, mut stamps) = (options.timestamps.of_sends(), Vec::new());
    let (mut destination, mut output) = (*first, output);
    'messages: while let Some((to, mut buffers, segment_size)) = next(options, last_len) {
        if to != destination {
            // The stamps share one source, and each family has its own option for errors.
            let is_alike = stamping.is_none() && to.address.is_ipv4() == first.address.is_ipv4();
            let entry = flows.routes.get_mut(&to).filter(|_| is_alike);
            match entry.and_then(|entry| entry.count_send_on(&ring, now)) {
                Some(found) => (destination, output) = (to, found),
                None => break,
            }
        }
        let (len, largest) = (buffers.remaining(), output.largest_payload);
        let (size, is_valid) = match segment_size {
            0 => (len, len <= largest),
            size => (size, segments::are_valid(len, size, largest)),
        };
        if !is_valid || !buffers.are_readable() {
            break;
        }
        let copy = (stamping.filter(|it| it.with_frames))
            .map(|_| frame_of(&output.template, buffers, size.min(len)));
        loop {
            let piece = size.min(len - part);
            let fill = |payload: &mut [u8]| _ = buffers.copy_to(&mut payload.into());
            if !transmitter.queue(&mut output.template, piece, fill) {
                break 'messages;
            }
            part += piece;
            if part == len {
                break;
            }
        }
        if let Some((wanted, queue)) = stamping.zip(base.error_queue.as_mut()) {
            stamps.extend(wanted.of_frame(queue.number_datagram(), copy.unwrap_or_default()));
        }
        (count, bytes, last_len, part) = (count + 1, bytes + len, Some(len), 0);
    }
    drop(transmitter);
    if !stamps.is_empty() {
        let source = match options.is_v6 {
            true => (as_ipv6(source.ip()), source.port()).into(),
            false => source,
        };
        send_stamps::add(base, stamps, source);
    }
    end_on_nic(base, &mut flows.poll_timer, &ring, (count, bytes + part));
    (count, part)
}

#[inline(always)]
fn end_on_nic(
    base: &Base,
    timer: &mut KernelPollTimer,
    ring: &NicRing,
    (count, bytes): (usize, usize),
) {
    // Only a system call or a run of frames takes long enough to pass for an absence.
    if ring.path != Path::Verbs || count > 1 {
        timer.note_return(Moment::now());
    }
    base.status.count_on_ring(Direction::Send, count, bytes);
}

/// The frame that `template` makes next, of the first `len` bytes.
#[cold]
fn frame_of(template: &HeaderTemplate, mut buffers: Buffers<'_>, len: usize) -> Box<[u8]> {
    let mut frame = vec![0; template.len() + len];
    buffers.copy_to(&mut (&mut frame[template.len()..]).into());
    template.clone().finish(&mut frame, false);
    frame.into()
}

/// Whether the kernel socket has an error for this send to report. It was last `checked` then.
#[inline(always)]
fn has_error(
    base: &Base,
    options: &Options,
    destination: &Destination,
    (checked, now): (&mut Moment, Moment),
) -> bool {
    let hears_errors =
        options.peer.is_some() || options.family_of(destination.address.ip()).reports_errors;
    let was_seen = || base.link().is_some_and(|link| link.has_kernel_news());
    if !hears_errors || !was_seen() && now < *checked + ERROR_CHECK_GAP {
        return false;
    }
    let has_error = base.kernel().has_error();
    // The fast path leaves the call to the slow one, which has to find the error too.
    if !has_error {
        *checked = now;
    }
    has_error
}
