//! Receiving datagrams from a socket's feeds and its kernel socket, each flow's in order.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use libc::mmsghdr;

use super::feed::Feed;
use super::{ancillary, canonical};
use crate::shm::QueueError;
use crate::socket::state::{Direction, Socket};
use crate::socket::transfer::{Attempt, Transfer};
use crate::stats::{Reason, SocketCounter};
use crate::sys::clock::Moment;
use crate::sys::message::Message;
use crate::sys::poll::{PEER_SHUT_DOWN, READABLE};
use crate::sys::{Errno, Result};

/// A receive of one or more datagrams. Unless it is left to the kernel, it returns how many.
pub struct ReceiveDatagrams {
    batch: *mut [mmsghdr],
    done: usize,
    has_waited: bool,
    flags: c_int,
    /// recvmmsg's, which is looked at only after a datagram.
    deadline: Option<Moment>,
}

impl ReceiveDatagrams {
    /// # Safety
    /// `batch` must stay fit for recvmmsg.
    #[inline]
    pub unsafe fn new(batch: *mut [mmsghdr], flags: c_int, deadline: Option<Moment>) -> Self {
        Self {
            batch,
            done: 0,
            has_waited: false,
            flags,
            deadline,
        }
    }
}

impl Transfer for ReceiveDatagrams {
    const DIRECTION: Direction = Direction::Receive;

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
        if let Some(error) = socket.kept_error.take() {
            return Attempt::Finished(self.give_up(error));
        }
        if self.flags & (libc::MSG_ERRQUEUE | libc::MSG_OOB) != 0 {
            return Attempt::Delegate;
        }
        socket.datagrams().has_received = true;
        // When a borrow is due we make the kernel's call ourselves, to see the source.
        if socket.feeds().is_empty()
            && may_delegate
            && self.done == 0
            && (socket.pinned.is_some() || !socket.schedule.is_due())
        {
            return Attempt::Delegate;
        }
        // With the options comes how the socket blocks, which would otherwise be asked each time.
        socket.options();
        let stops_at_one = self.flags & libc::MSG_WAITFORONE != 0;
        while self.done < self.batch.len() {
            // SAFETY: the caller of `new` vouched for the batch.
            let (entry, mut message) = unsafe {
                let entry = &mut (*self.batch)[self.done];
                (&mut entry.msg_len, Message::new(&mut entry.msg_hdr))
            };
            let flags = if stops_at_one && self.done > 0 {
                self.flags | libc::MSG_DONTWAIT
            } else {
                self.flags
            };
            match socket.next_datagram(&mut message, flags & !libc::MSG_WAITFORONE) {
                Ok(len) => *entry = len as u32,
                Err(Errno::AGAIN) if stops_at_one && self.done > 0 => break,
                // A shutdown or a full error queue ends every wait of ours at once.
                Err(Errno::AGAIN)
                    if self.has_waited
                        && self.done == 0
                        && socket.kernel().events(PEER_SHUT_DOWN) != 0 =>
                {
                    return Attempt::Unserved;
                }
                Err(Errno::AGAIN) => {
                    self.has_waited = true;
                    return Attempt::Unready(0);
                }
                Err(error) => {
                    socket.kept_error = (self.done > 0).then_some(error);
                    return Attempt::Finished(self.give_up(error));
                }
            }
            self.done += 1;
            if self
                .deadline
                .is_some_and(|deadline| deadline <= Moment::now())
            {
                break;
            }
        }
        Attempt::Finished(Ok(self.done))
    }

    #[inline]
    fn progress(&self) -> usize {
        self.done
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Feed(usize),
    Kernel,
}

impl Socket {
    /// The first feed with a datagram, from the one whose turn it is.
    #[inline]
    fn ready_feed(&self, turn: usize) -> Option<usize> {
        let feeds = self.feeds();
        let has_any = |&position: &usize| feeds[position].unread() > 0;
        (turn..feeds.len())
            .chain(0..turn.min(feeds.len()))
            .find(has_any)
    }

    /// A closed feed's datagrams come before all others of their flow, except its backlog.
    #[inline]
    fn source_while_draining(&self) -> Option<Source> {
        let position = self
            .feeds()
            .iter()
            .position(|feed| feed.is_closed() && feed.unread() > 0)?;
        let feed = &self.feeds()[position];
        if feed.backlog.load(Relaxed) > 0 && self.kernel().events(READABLE) & READABLE != 0 {
            return Some(Source::Kernel);
        }
        feed.backlog.store(0, Relaxed);
        Some(Source::Feed(position))
    }

    /// With `will_wait`, an idle kernel socket is left for the wait to look at.
    #[inline]
    fn choose_source(&mut self, will_wait: impl FnOnce(&Self) -> bool) -> Option<Source> {
        let is_still_there = |source: &Source| match *source {
            Source::Feed(position) => self.feeds()[position].unread() > 0,
            Source::Kernel => true,
        };
        let peeked = self
            .datagrams
            .as_ref()
            .and_then(|state| state.peeked)
            .filter(is_still_there);
        if let Some(source) = peeked.or_else(|| self.source_while_draining()) {
            return Some(source);
        }
        let Some(state) = self.datagrams.as_deref() else {
            return Some(Source::Kernel);
        };
        let Some(link) = &state.link else {
            return Some(Source::Kernel);
        };
        if let Some(feed) = self.sole_feed() {
            feed.prefetch();
        }
        let ready = self.ready_feed(state.turn).or_else(|| {
            let any = self
                .feeds()
                .iter()
                .fold(false, |any, feed| any | feed.poll());
            any.then(|| self.ready_feed(state.turn))?
        });
        let asks_kernel = link.has_kernel_news()
            || match ready {
                Some(position) => {
                    state.lookout.is_kernels_turn()
                        || self.feeds()[position].older_on_kernel.load(Relaxed) > 0
                }
                None => !will_wait(self) && self.datagrams().lookout.is_due(Moment::now()),
            };
        if asks_kernel {
            self.choose_with_kernel(ready)
        } else {
            ready.map(Source::Feed)
        }
    }

    #[inline(never)]
    fn choose_with_kernel(&mut self, ready: Option<usize>) -> Option<Source> {
        self.datagrams().link.as_ref()?.clear_kernel_news();
        let is_readable = self.kernel().events(READABLE) != 0;
        let (state, now) = (self.datagrams(), Moment::now());
        state.lookout.note_look(now);
        if !is_readable {
            state.errors_checked = now;
        }
        if let Some(position) = ready {
            let older = &self.feeds()[position].older_on_kernel;
            older.store(
                if is_readable {
                    older.load(Relaxed).saturating_sub(1)
                } else {
                    0
                },
                Relaxed,
            );
        }
        if !is_readable {
            ready.inspect(|&position| self.feeds()[position].backlog.store(0, Relaxed));
            return ready.map(Source::Feed);
        }
        // What we saw there may have come after a feed's end, and so after all that the feed holds.
        self.review_feeds();
        self.source_while_draining().or(Some(Source::Kernel))
    }

    #[inline(always)]
    fn next_datagram(&mut self, message: &mut Message<'_>, flags: c_int) -> Result<usize> {
        loop {
            let will_wait = |socket: &Self| socket.patience(Direction::Receive, flags).is_some();
            let received = match self.choose_source(will_wait).ok_or(Errno::AGAIN)? {
                Source::Feed(position) => self.read_feed(position, message, flags),
                Source::Kernel => self.read_kernel_datagram(message, flags),
            };
            if let Some(received) = received {
                return received;
            }
        }
    }

    /// Gives `None` if another source has to be tried.
    fn read_kernel_datagram(
        &mut self,
        message: &mut Message<'_>,
        flags: c_int,
    ) -> Option<Result<usize>> {
        self.datagrams().peeked = None;
        let (len, source) = match message.receive_from(self.kernel(), flags) {
            // A full error queue keeps the socket looking ready.
            Err(Errno::AGAIN) => {
                let ready = self
                    .ready_feed(0)
                    .map(|position| self.read_feed(position, message, flags));
                return ready.unwrap_or(Some(Err(Errno::AGAIN)));
            }
            Err(error) => return Some(Err(error)),
            Ok(received) => received,
        };
        if flags & libc::MSG_PEEK == 0 {
            self.count_on_kernel(Direction::Receive, len);
            for Feed { backlog, .. } in self.feeds().iter().map(|feed| &**feed) {
                backlog.store(backlog.load(Relaxed).saturating_sub(1), Relaxed);
            }
        } else {
            self.datagrams().peeked = Some(Source::Kernel);
        }
        // More may follow.
        self.datagrams()
            .link
            .as_ref()
            .inspect(|link| link.note_kernel_events(READABLE));
        if let Some(source) = source.filter(|_| self.pinned.is_none() && self.schedule.is_due()) {
            self.consider_receiving(canonical(source));
        }
        Some(Ok(len))
    }

    /// Gives `None` if another source has to be tried.
    #[inline]
    fn read_feed(
        &mut self,
        position: usize,
        message: &mut Message<'_>,
        flags: c_int,
    ) -> Option<Result<usize>> {
        let Some(mut buffers) = message.buffers() else {
            return Some(Err(Errno::FAULT));
        };
        self.options();
        let state = self.datagrams.as_deref()?;
        let (feed, options) = (&self.feeds()[position], state.options.as_deref()?);
        let is_peek = flags & libc::MSG_PEEK != 0;
        let room = buffers.remaining();
        let taken = feed.front().and_then(|front| {
            let front = front.ok_or(QueueError::Corrupt)?;
            // SAFETY: the payload stays in its queue until it is popped.
            unsafe {
                buffers.fill_from(ptr::slice_from_raw_parts(
                    front.payload.cast(),
                    front.payload.len().min(room),
                ))
            };
            if !is_peek {
                // SAFETY: as above.
                unsafe { self.capture_datagram_received(feed.channel(), front.payload) };
                feed.pop(&front)?;
            }
            Ok(front.envelope)
        });
        let envelope = match taken {
            Ok(envelope) => envelope,
            Err(error) => {
                self.abandon_feed(position, error);
                return None;
            }
        };
        let len = envelope.payload_len();
        message.set_address(|| ancillary::source(&envelope, options, feed));
        let truncated = if len > room { libc::MSG_TRUNC } else { 0 };
        let mut description = message.describe(truncated | flags & libc::MSG_CMSG_CLOEXEC);
        if options.reports_anything {
            ancillary::write(&mut description, &envelope, options, feed);
        }
        if !is_peek {
            self.count_datagrams_on_ring(Direction::Receive, 1, len);
            self.count(SocketCounter::DroppedQueueFull, feed.take_drops());
        }
        let is_closed = feed.is_closed();
        let state = self.datagrams();
        state.turn = position + usize::from(!is_peek);
        if !is_peek {
            state.lookout.note_datagram(Moment::now);
        }
        state.peeked = is_peek.then_some(Source::Feed(position));
        if is_closed {
            self.review_feeds();
        }
        Some(Ok(if flags & libc::MSG_TRUNC != 0 {
            len
        } else {
            len.min(room)
        }))
    }

    #[cold]
    fn abandon_feed(&mut self, position: usize, error: QueueError) {
        let abandoned = std::sync::Arc::clone(&self.feeds()[position]);
        let reason = if error == QueueError::TakenBack {
            Reason::PeerGaveBack
        } else {
            Reason::PartnerRefused
        };
        self.close_feeds(|feed| ptr::eq(feed, &*abandoned).then_some(reason));
        self.drop_feeds(|feed| ptr::eq(feed, &*abandoned));
        self.datagrams()
            .link
            .as_ref()
            .inspect(|link| link.note_kernel_events(READABLE));
    }

    /// FIONREAD: the length of the next datagram.
    pub(in crate::socket) fn next_length(
        &mut self,
        on_kernel: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        self.begin_datagrams();
        if let Some(Source::Feed(position)) = self.choose_source(|_| true)
            && let Ok(Some(front)) = self.feeds()[position].front()
        {
            self.datagrams().peeked = Some(Source::Feed(position));
            return Ok(front.payload.len());
        }
        on_kernel().inspect(|&len| self.datagrams().peeked = (len > 0).then_some(Source::Kernel))
    }
}
