//! Sending datagrams, each through its destination's outlet.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use libc::mmsghdr;

use super::destination::Destination;
use super::feed::Feed;
use super::options::Options;
use super::outlet::{Exit, LocalWay, Way};
use crate::proto::FlowKey;
use crate::ring::Channel;
use crate::shm::ReaderPhase;
use crate::shm::datagram::Envelope;
use crate::socket::state::{Direction, Socket};
use crate::socket::transfer::{Attempt, Transfer};
use crate::stats::Reason;
use crate::sys::Errno;
use crate::sys::buffers::Buffers;
use crate::sys::clock::Moment;
use crate::sys::message::Message;

const SERVED_FLAGS: c_int =
    libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_CONFIRM | libc::MSG_EOR | libc::MSG_WAITALL;

/// How often a sender looks for the ICMP error that its next send has to report.
const ERROR_CHECK_GAP: Duration = Duration::from_micros(20);

/// A send of one or more datagrams. Unless it is left to the kernel, it returns how many.
pub struct SendDatagrams {
    batch: *mut [mmsghdr],
    done: usize,
    flags: c_int,
}

impl SendDatagrams {
    /// # Safety
    /// `batch` must stay fit for sendmmsg.
    #[inline]
    pub unsafe fn new(batch: *mut [mmsghdr], flags: c_int) -> Self {
        Self {
            batch,
            done: 0,
            flags,
        }
    }

    #[inline]
    fn next<'a>(&mut self) -> Option<Message<'a>> {
        // SAFETY: the caller of `new` vouched for the batch.
        unsafe {
            Some(Message::new(
                &mut (&mut *self.batch).get_mut(self.done)?.msg_hdr,
            ))
        }
    }

    #[inline]
    fn complete(&mut self, len: usize) {
        // SAFETY: as above.
        unsafe { (*self.batch)[self.done].msg_len = len as u32 };
        self.done += 1;
    }

    /// Sends the next message on a ring, if it can go there, with any that can follow it at once.
    #[inline]
    fn write_ring(&mut self, socket: &mut Socket, now: Moment) -> Option<()> {
        let is_served = self.flags & !SERVED_FLAGS == 0;
        let message = self.next()?;
        let (destination, buffers) = (
            Destination::of(&message, socket.options()),
            message.buffers(),
        );
        let address =
            destination.map_or_else(|address| address, |destination| Some(destination.address))?;
        let sent = destination
            .ok()
            .zip(buffers)
            .filter(|_| is_served)
            .and_then(
                |(destination, buffers)| match socket.prepare_outlet(&destination, now) {
                    Exit::Kernel => None,
                    Exit::Local(way) => socket
                        .write_channel(&way, buffers)
                        .map(|len| self.complete(len)),
                    Exit::Nic => self.write_nic(socket, &destination, now),
                },
            );
        // A flow that took both ways would lose its order. Bad buffers will only be refused.
        if sent.is_none()
            && buffers.is_some()
            && socket
                .channel_to(address)
                .and_then(|feed| feed.channel())
                .is_some_and(|channel| channel.has_sent())
        {
            socket.close_channel_to(address, Reason::UnservedCall);
        }
        sent
    }

    /// Sends the run of messages to `destination`, with one doorbell.
    #[inline]
    fn write_nic(
        &mut self,
        socket: &mut Socket,
        destination: &Destination,
        now: Moment,
    ) -> Option<()> {
        let sent = socket.write_nic(destination, now, |options, last_len| {
            last_len.inspect(|&len| self.complete(len));
            let message = self.next()?;
            let follows = Destination::of(&message, options).as_ref() == Ok(destination);
            follows.then(|| message.buffers())?
        });
        (sent > 0).then_some(())
    }
}

impl Transfer for SendDatagrams {
    const DIRECTION: Direction = Direction::Send;

    #[inline]
    fn flags(&self) -> c_int {
        self.flags
    }

    #[inline]
    fn begin(socket: &mut Socket) {
        socket.begin_datagrams();
    }

    #[inline]
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt {
        // The kernel has the start of a datagram that the send before left unfinished.
        let continues = std::mem::replace(
            &mut socket.datagrams().is_unfinished,
            self.flags & libc::MSG_MORE != 0,
        );
        let may_use_ring = socket.pinned.is_none()
            && (socket.datagrams().send_schedule.is_due() || socket.is_borrowed());
        if !may_use_ring && may_delegate && self.done == 0 {
            return Attempt::Delegate;
        }
        let now = Moment::now();
        socket.datagrams().lookout.note_call(now);
        while self.done < self.batch.len() {
            if may_use_ring
                && !(continues && self.done == 0)
                && self.write_ring(socket, now).is_some()
            {
                continue;
            }
            // The rest of a batch might be for a ring.
            if may_delegate && self.done == 0 && (self.batch.len() == 1 || !socket.is_on_ring()) {
                return Attempt::Delegate;
            }
            let (kernel, flags) = (socket.kernel(), self.flags);
            match self
                .next()
                .map_or(Err(Errno::INVAL), |message| message.send_to(kernel, flags))
            {
                Ok(len) => {
                    socket.count_on_kernel(Direction::Send, len);
                    self.complete(len);
                }
                Err(Errno::AGAIN) => return Attempt::Unready(0),
                Err(error) => return Attempt::Finished(self.give_up(error)),
            }
        }
        Attempt::Finished(Ok(self.done))
    }

    #[inline]
    fn progress(&self) -> usize {
        self.done
    }
}

impl Socket {
    #[inline]
    pub(super) fn channel_to(&self, address: SocketAddr) -> Option<&Arc<Feed>> {
        let leads_there = |feed: &&Arc<Feed>| {
            feed.channel()
                .is_some_and(|channel| channel.key().remote() == Some(address))
        };
        self.feeds()
            .iter()
            .filter(|feed| !feed.is_closed())
            .find(leads_there)
    }

    pub(super) fn close_channel_to(&mut self, address: SocketAddr, reason: Reason) {
        if let Some(closing) = self.channel_to(address).cloned() {
            self.close_feeds(|feed| std::ptr::eq(feed, &*closing).then_some(reason));
        }
    }

    #[inline(always)]
    fn open_channel(&self, key: &FlowKey) -> Option<&Channel> {
        for feed in self.feeds() {
            match feed.channel() {
                Some(channel) if !feed.is_closed() && channel.key() == key => return Some(channel),
                _ => {}
            }
        }
        None
    }

    /// Returns the datagram's length.
    #[inline(always)]
    pub(super) fn write_channel(
        &mut self,
        way: &LocalWay,
        mut buffers: Buffers<'_>,
    ) -> Option<usize> {
        let channel = self.open_channel(&way.key)?;
        let len = buffers.remaining();
        if channel.partner_reading() != ReaderPhase::Inviting || len > way.largest_payload {
            return None;
        }
        self.capture_datagram_sent(&way.key, buffers);
        let envelope = Envelope::new(len, way.ttl, way.tos);
        // SAFETY: the channel lends a part of its queue.
        let sent = channel.send_datagram(envelope, |payload| unsafe { buffers.copy_to(payload) });
        if sent.is_err() {
            self.close_channel_to(way.key.remote()?, Reason::PartnerRefused);
            return None;
        }
        self.count_datagrams_on_ring(Direction::Send, 1, len);
        // A reader that stopped before it saw this datagram relies on this look.
        if channel.partner_reading() != ReaderPhase::Inviting {
            self.review_feeds();
        }
        Some(len)
    }

    /// Sends datagrams with one doorbell, and returns how many. `next` gives each, and is told the
    /// length of the one before once that is queued.
    #[inline]
    pub(super) fn write_nic<'a>(
        &mut self,
        destination: &Destination,
        now: Moment,
        mut next: impl FnMut(&Options, Option<usize>) -> Option<Buffers<'a>>,
    ) -> usize {
        if self.has_error_to_report(destination.address, now) {
            return 0;
        }
        let state = self.datagrams();
        let way = (state.outlets.get_mut(destination)).map(|outlet| &mut outlet.way);
        let (
            Some(options),
            Some(Way::Nic {
                ring,
                template,
                largest_payload,
            }),
        ) = (state.options.as_deref(), way)
        else {
            return 0;
        };
        let Some(mut transmitter) = ring.transmitter() else {
            return 0;
        };
        let (mut count, mut bytes, mut last_len) = (0, 0, None);
        while let Some(mut buffers) = next(options, last_len) {
            let len = buffers.remaining();
            // SAFETY: the slice is writable.
            let fill = |payload: &mut [u8]| unsafe { buffers.copy_to(payload) };
            if len > *largest_payload || !transmitter.queue(template, len, fill) {
                break;
            }
            (count, bytes, last_len) = (count + 1, bytes + len, Some(len));
        }
        drop(transmitter);
        state.lookout.note_return(Moment::now());
        self.count_datagrams_on_ring(Direction::Send, count, bytes);
        count
    }

    #[inline]
    fn has_error_to_report(&mut self, destination: SocketAddr, now: Moment) -> bool {
        let options = self.options();
        let hears_errors =
            options.peer.is_some() || options.family_of(destination.ip()).reports_errors;
        let state = self.datagrams();
        let was_seen = state
            .link
            .as_ref()
            .is_some_and(|link| link.has_kernel_news());
        if !hears_errors || !was_seen && now - state.errors_checked < ERROR_CHECK_GAP {
            return false;
        }
        let has_error = self.has_pending_error();
        // A shortcut that finds one leaves the call to a transfer, which has to find it too.
        if !has_error {
            self.datagrams().errors_checked = now;
        }
        has_error
    }
}
