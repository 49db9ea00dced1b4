//! Receiving from a flow that is borrowed, or was while the call waited.

use std::ffi::c_int;

use super::borrow::{Inflow, Stage};
use super::state::{Direction, Socket};
use super::transfer::{Attempt, Shortcut, Transfer};
use crate::config;
use crate::shm::QueueError;
use crate::stats::Reason;
use crate::sys::buffers::{self, Buffers};
use crate::sys::{Errno, Result};

const SERVED_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_PEEK
    | libc::MSG_WAITALL
    | libc::MSG_NOSIGNAL
    | libc::MSG_CMSG_CLOEXEC;
/// These leave the stream alone.
const SIDE_CHANNELS: c_int = libc::MSG_OOB | libc::MSG_ERRQUEUE;

/// How many batches of other flows' frames a receive looks past for its own.
const MOST_POLLS: usize = 128;

pub struct Receive<'a> {
    whole: Buffers<'a>,
    rest: Buffers<'a>,
    flags: c_int,
}

/// How a read from one source ended.
enum Step {
    /// The source has changed, or may have more.
    Continue,
    /// Nothing more for now, beyond this many peeked bytes of the ring.
    Dry(usize),
    Ended(Result<usize>),
}

impl<'a> Receive<'a> {
    #[inline]
    pub fn new(buffers: Buffers<'a>, flags: c_int) -> Self {
        Self {
            whole: buffers,
            rest: buffers,
            flags,
        }
    }

    #[inline]
    fn has(&self, flags: c_int) -> bool {
        self.flags & flags != 0
    }

    #[inline]
    fn filled(&self) -> usize {
        self.whole.remaining() - self.rest.remaining()
    }

    /// How many bytes have been received for good.
    #[inline]
    fn moved(&self) -> usize {
        if self.has(libc::MSG_PEEK) {
            0
        } else {
            self.filled()
        }
    }

    #[inline]
    fn read_ring(&mut self, socket: &mut Socket) -> Step {
        let Some(borrow) = socket.borrow() else {
            return self.read_nic(socket);
        };
        let channel = &borrow.link.channel;
        let before = self.filled();
        let outcome = loop {
            let peek_at = self.has(libc::MSG_PEEK).then(|| self.filled() - before);
            match channel.receive(&mut self.rest, peek_at) {
                Ok(1..) if self.rest.remaining() > 0 => {}
                outcome => break outcome,
            }
        };
        let taken = self.filled() - before;
        let peeked = if self.has(libc::MSG_PEEK) { taken } else { 0 };
        socket.capture_received(&self.whole, before..before + taken - peeked);
        socket.count_on_ring(Direction::Receive, taken - peeked);
        match outcome {
            Ok(_) if self.rest.remaining() == 0 && (taken > 0 || channel.unread() > 0) => {
                return Step::Ended(Ok(self.filled()));
            }
            Ok(_) if borrow.draining.is_some() => socket.finish_draining(),
            Ok(_) if self.filled() > 0 && !self.has(libc::MSG_WAITALL) => {}
            // A call that goes on to wait looks at the kernel socket there.
            Ok(_) if socket.patience(Direction::Receive, self.flags).is_some() => {}
            Ok(_) if borrow.is_kernel_check_due() => socket.check_kernel(),
            Ok(_) => {}
            Err(QueueError::TakenBack) => socket.discard_unread(Reason::PeerGaveBack),
            Err(QueueError::Corrupt) => socket.abort(Reason::PartnerRefused),
        }
        match socket.borrow() {
            Some(borrow) if borrow.draining.is_none() => Step::Dry(peeked),
            // Bytes that were left in the queue by a dead partner are the last.
            Some(borrow) if peeked > 0 && borrow.link.channel.ring().is_partner_gone() => {
                Step::Ended(Ok(self.filled()))
            }
            Some(borrow) if peeked > 0 || borrow.link.channel.awaits_last_word() => {
                Step::Dry(peeked)
            }
            _ => self.start_over_if_peeking(),
        }
    }

    #[inline]
    fn read_nic(&mut self, socket: &mut Socket) -> Step {
        let Some(connection) = socket.connection() else {
            return Step::Continue;
        };
        let _ = (0..MOST_POLLS).all(|_| connection.unread() == 0 && connection.ring().poll());
        let (before, is_peek) = (self.filled(), self.has(libc::MSG_PEEK));
        let has_any = connection.unread() > 0;
        if has_any {
            connection.adjust(|engine| {
                for piece in engine.unread() {
                    let len = piece.len().min(self.rest.remaining());
                    // SAFETY: it is a slice.
                    unsafe { self.rest.fill_from(&piece[..len]) };
                }
                engine.consume(if is_peek { 0 } else { self.filled() - before });
                if config::current().tcp_quick_ack {
                    engine.acknowledge_now();
                }
            });
        }
        let (taken, is_ending) = (self.filled() - before, connection.ending().is_some());
        if taken > 0 && !is_peek {
            socket.count_on_ring(Direction::Receive, taken);
            socket.sample(Direction::Receive, taken);
        }
        if has_any && self.rest.remaining() == 0 {
            return Step::Ended(Ok(self.filled()));
        }
        if is_ending && (self.filled() == 0 || self.has(libc::MSG_WAITALL)) {
            socket.review_nic();
        }
        match socket.connection() {
            // Its unread bytes would make every wait return at once.
            Some(connection) if taken == 0 && connection.is_suspect() => {
                socket.give_back(Reason::InternalError);
                self.start_over_if_peeking()
            }
            Some(_) => Step::Dry(if is_peek { taken } else { 0 }),
            None => self.start_over_if_peeking(),
        }
    }

    fn start_over_if_peeking(&mut self) -> Step {
        if self.has(libc::MSG_PEEK) {
            self.rest = self.whole;
        }
        Step::Continue
    }

    #[inline(never)]
    fn read_kernel(&mut self, socket: &mut Socket) -> Step {
        let is_peek = self.has(libc::MSG_PEEK);
        if self.filled() > 0 && socket.has_pending_error() {
            return Step::Ended(Ok(self.filled()));
        }
        let Some(received) =
            socket.receive_before_ring(&mut self.rest, self.flags & libc::MSG_PEEK)
        else {
            return Step::Continue;
        };
        match received {
            Ok(len @ 1..) if is_peek => {
                let is_at_switch = socket.bytes_before_ring() == Some(len as u64);
                if self.rest.remaining() == 0 || !is_at_switch {
                    return Step::Dry(0);
                }
                return self.read_ring(socket);
            }
            Ok(len @ 1..) => socket.count_on_kernel(Direction::Receive, len),
            Err(Errno::AGAIN) | Ok(0) => {
                socket.recount_if_behind();
                socket.check_gap();
            }
            Err(_) => {}
        }
        match received {
            Ok(_) if self.rest.remaining() == 0 => Step::Ended(Ok(self.filled())),
            Ok(0) | Err(Errno::AGAIN) if socket.inflow() == Inflow::Ring => Step::Continue,
            Ok(0) if socket.doubts_end_of_file() => match socket.only_awaits_partner() {
                true => Step::Dry(0),
                false => Step::Continue,
            },
            Ok(0) => Step::Ended(Ok(self.filled())),
            Ok(_) => Step::Continue,
            // The ring is no use until the bytes before it have arrived.
            Err(Errno::AGAIN) if socket.bytes_before_ring().is_some() => Step::Dry(usize::MAX),
            Err(Errno::AGAIN) => Step::Dry(0),
            Err(error) => {
                socket.owes_reset |= self.filled() > 0 && error == Errno::CONNRESET;
                Step::Ended(self.give_up(error))
            }
        }
    }
}

impl Transfer for Receive<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline]
    fn flags(&self) -> c_int {
        self.flags
    }

    #[inline]
    fn begin(socket: &mut Socket) {
        socket.begin_stream();
    }

    #[inline]
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt {
        if self.has(!SERVED_FLAGS) {
            return if self.has(SIDE_CHANNELS) && socket.nic_borrow().is_none() {
                Attempt::Delegate
            } else {
                Attempt::Unserved
            };
        }
        if let Some(error) = socket.kept_error.take() {
            return Attempt::Finished(self.give_up(error));
        }
        self.start_over_if_peeking();
        let peeks_at_all = self.has(libc::MSG_PEEK) && self.has(libc::MSG_WAITALL);
        loop {
            let inflow = socket.inflow();
            if inflow != Inflow::Ring
                && self.filled() == 0
                && let Some(error) = socket.take_late_reset(Direction::Receive)
            {
                return Attempt::Finished(Err(error));
            }
            let step = match inflow {
                Inflow::Ring => self.read_ring(socket),
                Inflow::Kernel if may_delegate && self.moved() == 0 => return Attempt::Delegate,
                // poll cannot wait for more than the bytes that the kernel socket has already.
                Inflow::Switching if peeks_at_all && may_delegate && socket.has_kernel_bytes() => {
                    return Attempt::Unserved;
                }
                _ => self.read_kernel(socket),
            };
            let is_enough =
                self.filled() > 0 && (!self.has(libc::MSG_WAITALL) || self.rest.remaining() == 0);
            match step {
                Step::Continue => {}
                Step::Ended(result) => return Attempt::Finished(result),
                Step::Dry(_) if is_enough => return Attempt::Finished(Ok(self.filled())),
                Step::Dry(peeked) => return Attempt::Unready(peeked),
            }
        }
    }

    #[inline]
    fn progress(&self) -> usize {
        self.filled()
    }
}

impl Socket {
    /// Receives from a steady flow, where that takes one copy.
    ///
    /// # Safety
    /// `buffer` must be writable.
    #[inline(always)]
    pub unsafe fn receive_stream_at_once(
        &mut self,
        buffer: *mut [u8],
        wants_all: bool,
    ) -> Shortcut {
        let borrow = match &self.stage {
            _ if self.kept_error.is_some() || buffer.is_empty() => return Shortcut::Closed,
            Stage::Borrowed(borrow) if borrow.receives_steadily() => borrow,
            // SAFETY: the caller vouches for it.
            Stage::OnNic(_) if !wants_all => return unsafe { self.receive_from_nic(buffer) },
            _ => return Shortcut::Closed,
        };
        // SAFETY: the caller vouches for it.
        match unsafe { borrow.link.channel.receive_whole(buffer, wants_all) } {
            Some(0) => Shortcut::Empty,
            Some(len) => {
                self.count_on_ring(Direction::Receive, len);
                Shortcut::Moved(len)
            }
            None => Shortcut::Closed,
        }
    }

    /// # Safety
    /// `buffer` must be writable.
    #[inline(never)]
    unsafe fn receive_from_nic(&mut self, buffer: *mut [u8]) -> Shortcut {
        self.review_nic();
        let list = buffers::entry(buffer);
        // SAFETY: the caller vouches for it.
        let Some(buffers) = (unsafe { Buffers::new(&list, 1) }) else {
            return Shortcut::Closed;
        };
        let mut receive = Receive::new(buffers, 0);
        match (receive.read_nic(self), receive.filled()) {
            (Step::Dry(_), 0) => Shortcut::Empty,
            (_, 0) => Shortcut::Closed,
            (_, len) => Shortcut::Moved(len),
        }
    }

    #[inline]
    fn inflow(&mut self) -> Inflow {
        let has_switched = |socket: &Self| socket.bytes_before_ring() == Some(0);
        let inflow = match &self.stage {
            Stage::Borrowed(borrow) => borrow.inflow,
            Stage::OnNic(borrow) if borrow.is_running() => return Inflow::Ring,
            Stage::OnNic(_) => return Inflow::Switching,
            _ => Inflow::Kernel,
        };
        match inflow {
            Inflow::Switching if has_switched(self) => {
                if let Some(borrow) = self.borrow_mut() {
                    borrow.inflow = Inflow::Ring;
                }
                Inflow::Ring
            }
            inflow => inflow,
        }
    }

    /// How many bytes are still to come through the kernel, once the partner has switched.
    pub(super) fn bytes_before_ring(&self) -> Option<u64> {
        let total = self.link()?.channel.kernel_bytes()?;
        Some(total.saturating_sub(self.kernel_bytes[Direction::Receive]))
    }

    fn has_kernel_bytes(&self) -> bool {
        self.kernel().unread() != Ok(0)
    }

    /// Bytes that seem to be missing may have been read behind our back.
    fn recount_if_behind(&mut self) {
        if self.bytes_before_ring().is_some_and(|missing| missing > 0)
            && let Ok(total) = self.kernel().total_read()
        {
            self.kernel_bytes[Direction::Receive] = total;
        }
    }

    /// How many bytes wait on the ring and on the kernel socket together.
    pub(super) fn unread(&mut self, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
        if let Some(unread) = self.ask_engine(|engine| engine.unread_len()) {
            return on_kernel().map(|_| unread);
        }
        if let Some(remote) = self.link().and_then(|link| link.channel.remote()) {
            remote.gather();
        }
        self.review();
        let in_kernel = on_kernel()?;
        let on_ring = self.link().map(|link| link.channel.unread());
        self.review();
        let has_gap = (self.bytes_before_ring()).is_some_and(|before| before > in_kernel as u64);
        match (on_ring, self.link()) {
            // The partner took its bytes back just now.
            (Some(_), None) => on_kernel(),
            // No read gets across a gap. But 0 after POLLIN would be taken for end of file.
            _ if has_gap && in_kernel > 0 => Ok(in_kernel),
            _ => Ok(in_kernel + on_ring.unwrap_or(0)),
        }
    }
}
