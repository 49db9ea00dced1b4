//! Sending on a flow that is borrowed, or was while the call waited.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use super::state::{Direction, Socket};
use super::transfer::{Attempt, Shortcut, Transfer};
use crate::ring::nic::LARGEST_BURST;
use crate::shm::{QueueError, ReaderPhase};
use crate::stats::Reason;
use crate::sys::buffers::{self, Buffers};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{Errno, Result, clock, file};

/// Hints about segments mean nothing on the local ring, which delivers at once.
const SERVED_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_DONTROUTE
    | libc::MSG_CONFIRM
    | libc::MSG_WAITALL;

/// Where the bytes of a send come from. Both methods move it on, and return 0 if it has run dry.
pub trait Source {
    fn remaining(&self) -> usize;

    /// # Safety
    /// `target` must be writable, and no longer than what remains.
    unsafe fn fill(&mut self, target: *mut [u8]) -> Result<usize>;

    /// Does not block.
    fn send_to_kernel(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize>;
}

impl Source for Buffers<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        Buffers::remaining(self)
    }

    #[inline]
    unsafe fn fill(&mut self, target: *mut [u8]) -> Result<usize> {
        // SAFETY: the caller vouches for `target`.
        unsafe { self.copy_to(target) };
        Ok(target.len())
    }

    fn send_to_kernel(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize> {
        self.send_to(socket, flags)
    }
}

/// The file of a sendfile.
pub struct FileSource<'a> {
    pub file: RawFd,
    /// Without it, the file's own position is used.
    pub offset: Option<&'a Cell<i64>>,
    pub remaining: usize,
}

impl FileSource<'_> {
    /// Lets `use_bytes` read from the current offset, and moves on by what it returns.
    fn consume(&mut self, use_bytes: impl FnOnce(RawFd, i64) -> Result<usize>) -> Result<usize> {
        let start = match &self.offset {
            Some(offset) => offset.get(),
            None => file::position(self.file)?,
        };
        let len = use_bytes(self.file, start)?;
        match self.offset {
            Some(offset) => offset.set(start + len as i64),
            None => file::seek(self.file, start + len as i64)?,
        }
        self.remaining -= len;
        Ok(len)
    }
}

impl Source for FileSource<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    unsafe fn fill(&mut self, target: *mut [u8]) -> Result<usize> {
        // SAFETY: the caller vouches for `target`.
        self.consume(|file, offset| unsafe { file::read_at(file, target, offset) })
    }

    /// The kernel's sendfile cannot be told not to block.
    fn send_to_kernel(&mut self, socket: KernelSocket, _: c_int) -> Result<usize> {
        let mut space = vec![MaybeUninit::<u8>::uninit(); self.remaining.min(64 << 10)];
        let start = space.as_mut_ptr().cast::<u8>();
        let bytes = |len| std::ptr::slice_from_raw_parts_mut(start, len);
        self.consume(|file, offset| {
            // SAFETY: the range is `space`.
            let len = unsafe { file::read_at(file, bytes(space.len()), offset) }?;
            socket.send(bytes(len))
        })
    }
}

pub struct Send<S> {
    source: S,
    flags: c_int,
    sent: usize,
}

impl<S: Source> Send<S> {
    #[inline]
    pub fn new(source: S, flags: c_int) -> Self {
        Self {
            source,
            flags,
            sent: 0,
        }
    }

    /// Gives `None` if the flow has been given back with more to send.
    #[inline]
    fn write_ring(&mut self, socket: &mut Socket) -> Option<Attempt> {
        let channel = &socket.link()?.channel;
        let before = self.sent;
        let mut source_failed = false;
        let outcome = loop {
            if self.source.remaining() == 0 {
                break Ok(Some(0));
            }
            let outcome = channel.send(self.source.remaining(), |target| {
                // SAFETY: the channel lends a part of its queue, of at most the length asked for.
                let filled = unsafe { self.source.fill(target) };
                source_failed = filled.is_err();
                // SAFETY: as above.
                unsafe { socket.capture_sent(target, filled.unwrap_or(0), self.sent - before) };
                filled.unwrap_or(0)
            });
            match outcome {
                Ok(Some(len @ 1..)) => self.sent += len,
                _ => break outcome,
            }
        };
        socket.count_on_ring(Direction::Send, self.sent - before);
        socket.review_send(outcome);
        match outcome {
            // The kernel knows what is wrong with the source, and how to say so.
            Ok(Some(_)) if source_failed && self.sent == 0 => Some(Attempt::Unserved),
            Ok(Some(_)) => Some(Attempt::Finished(Ok(self.sent))),
            _ => socket.sends_on_ring().then_some(Attempt::Unready(0)),
        }
    }

    /// Gives `None` if there is room for more, or if the connection is suspect.
    #[inline]
    fn write_nic(&mut self, socket: &mut Socket) -> Option<Attempt> {
        let (link, wanted) = (&socket.nic_borrow()?.link, self.source.remaining());
        let least = if wanted <= socket.largest_whole_nic_send() {
            wanted
        } else {
            0
        };
        let (mut has_run_dry, mut source_failed) = (false, false);
        let now = clock::monotonic();
        let written = socket.connection()?.adjust_at(
            || now,
            |engine| {
                let space = engine.send_space(wanted.min(link.channel.unsent_room(engine)));
                let fits = space[0].len() + space[1].len() >= least;
                let mut len = 0;
                for target in space
                    .into_iter()
                    .filter(|target| fits && !target.is_empty())
                {
                    // SAFETY: it is a slice, and the two have at most the length asked for.
                    let filled = unsafe { self.source.fill(target) };
                    len += filled.unwrap_or(0);
                    (has_run_dry, source_failed) = (filled != Ok(target.len()), filled.is_err());
                    if has_run_dry {
                        break;
                    }
                }
                engine.commit(len, self.flags & libc::MSG_MORE != 0, now);
                len
            },
        )?;
        // Another thread may have taken ACKs since, and a short send is still owed its edge.
        if written < wanted && !has_run_dry || !link.channel.is_writable() {
            link.note_congestion();
        }
        self.sent += written;
        socket.count_on_ring(Direction::Send, written);
        socket.sample(Direction::Send, written);
        Some(match self.sent {
            0 if source_failed => Attempt::Unserved,
            sent if written == wanted || has_run_dry => Attempt::Finished(Ok(sent)),
            // TCP_NOTSENT_LOWAT has cut it short, and the bytes have left already.
            _ if written > 0 && socket.connection()?.is_writable() => return None,
            _ => Attempt::Unready(0),
        })
    }

    #[inline(never)]
    fn write_kernel(&mut self, socket: &mut Socket) -> Attempt {
        while self.source.remaining() > 0 && !(self.sent > 0 && socket.has_pending_error()) {
            let quiet = if self.sent > 0 { libc::MSG_NOSIGNAL } else { 0 };
            match self
                .source
                .send_to_kernel(socket.kernel(), self.flags | quiet)
            {
                Ok(0) => break,
                Ok(len) => {
                    self.sent += len;
                    socket.count_on_kernel(Direction::Send, len);
                }
                Err(Errno::AGAIN) => return Attempt::Unready(0),
                Err(error) => {
                    socket.owes_reset |= self.sent > 0 && error == Errno::CONNRESET;
                    return Attempt::Finished(self.give_up(error));
                }
            }
        }
        Attempt::Finished(Ok(self.sent))
    }
}

impl<S: Source> Transfer for Send<S> {
    const DIRECTION: Direction = Direction::Send;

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
        if self.flags & !SERVED_FLAGS != 0 {
            return Attempt::Unserved;
        }
        if socket.sends_on_ring()
            && let Some(attempt) = self.write_ring(socket)
        {
            return attempt;
        }
        while let Some(connection) = socket.connection() {
            if connection.is_suspect() {
                // The thread that panicked cannot do this while we hold the socket.
                socket.give_back(Reason::InternalError);
            } else if let Some(attempt) = self.write_nic(socket) {
                return attempt;
            }
        }
        if self.sent == 0
            && let Some(error) = socket.take_late_reset(Direction::Send)
        {
            Attempt::Finished(Err(error))
        } else if may_delegate && self.sent == 0 {
            Attempt::Delegate
        } else {
            self.write_kernel(socket)
        }
    }

    #[inline]
    fn progress(&self) -> usize {
        self.sent
    }
}

impl Socket {
    /// Sends on a steady flow, where that takes one copy. [`Self::review_send`] has to follow.
    ///
    /// # Safety
    /// `payload` must be readable.
    #[inline(always)]
    pub unsafe fn send_stream_at_once(&mut self, payload: *const [u8]) -> Shortcut {
        let Some(borrow) = self.borrow().filter(|borrow| borrow.is_steady()) else {
            // SAFETY: the caller vouches for it.
            return unsafe { self.send_on_nic(payload) }.map_or(Shortcut::Closed, Shortcut::Moved);
        };
        // SAFETY: the caller vouches for it.
        if !unsafe { borrow.link.channel.send_whole(payload) } {
            return Shortcut::Closed;
        }
        self.count_on_ring(Direction::Send, payload.len());
        Shortcut::Moved(payload.len())
    }

    /// # Safety
    /// `payload` must be readable.
    #[inline(never)]
    unsafe fn send_on_nic(&mut self, payload: *const [u8]) -> Option<usize> {
        if payload.len() > self.largest_whole_nic_send() {
            return None;
        }
        self.review_nic();
        let list = buffers::entry(payload);
        // SAFETY: the caller vouches for it.
        let mut send = Send::new(unsafe { Buffers::new(&list, 1) }?, 0);
        send.write_nic(self);
        (send.sent > 0).then_some(send.sent)
    }

    /// A small write goes in whole or not at all, so that those of several threads do not mix.
    #[inline]
    fn largest_whole_nic_send(&self) -> usize {
        LARGEST_BURST.min(self.nic_send_buffer() / 4)
    }

    /// Acts on how the last piece of a send has left the queue.
    #[inline(always)]
    pub fn review_send(&mut self, outcome: std::result::Result<Option<usize>, QueueError>) {
        let Some(channel) = self.link().map(|link| &link.channel) else {
            return;
        };
        // A reader that stopped before it saw these bytes relies on this look.
        if channel.partner_reading() != ReaderPhase::Inviting {
            self.give_back(Reason::PeerGaveBack);
        } else if outcome.is_err() {
            self.abort(Reason::PartnerRefused);
        } else if outcome == Ok(None) || self.would_heed_congestion() && !channel.has_room() {
            self.note_congestion();
        }
    }

    #[inline]
    fn sends_on_ring(&self) -> bool {
        self.link().is_some_and(|link| link.sends_on_ring())
    }
}
