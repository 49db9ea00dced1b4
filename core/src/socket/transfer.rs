//! What sends and receives have in common.

use std::ffi::c_int;
use std::time::Duration;

use super::borrow::{Inflow, Stage};
use super::evidence::Seen;
use super::give_back::Stranded;
use super::holders::Holding;
use super::kernel_calls::KernelCall;
use super::options::Blocking;
use super::pool::{Handle, Locked};
use super::state::{Direction, Socket};
use super::table::SOCKETS;
use crate::stats::{Reason, SocketCounter};
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::{Events, READABLE, WRITABLE};
use crate::sys::{Errno, Result};

/// A send or a receive, which remembers how far it has got.
pub trait Transfer {
    const DIRECTION: Direction;

    fn flags(&self) -> c_int;

    /// Called before each attempt, to move a borrow or a give-back on.
    fn begin(socket: &mut Socket);

    /// Goes as far as it can without waiting. With `may_delegate` it can leave a call that has
    /// moved nothing to the kernel.
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt;

    /// How many bytes or datagrams the call has to report so far.
    fn progress(&self) -> usize;

    /// What to return if it may not wait any longer.
    fn give_up(&self, error: Errno) -> Result<usize> {
        match self.progress() {
            0 => Err(error),
            progress => Ok(progress),
        }
    }
}

pub enum Attempt {
    Finished(Result<usize>),
    /// It can go on once the socket is ready, not counting this many bytes that it has peeked at.
    Unready(usize),
    /// The program's own call can be made on the kernel socket.
    Delegate,
    /// The same, once the flow has been given back.
    Unserved,
}

/// How far a plain call gets without a [`Transfer`].
#[derive(Clone, Copy)]
pub enum Shortcut {
    Moved(usize),
    /// All is well, and there is nothing to receive.
    Empty,
    /// There is nothing to receive, and a signal has ended the wait.
    Interrupted,
    /// Nothing has moved, and it takes a [`Transfer`].
    Closed,
}

impl Direction {
    pub fn events(self) -> Events {
        match self {
            Self::Receive => READABLE,
            Self::Send => WRITABLE,
        }
    }
}

pub(super) fn seen_in(events: Events) -> Seen {
    match (events & READABLE, events & WRITABLE) {
        (0, 0) => Seen::Nothing,
        (0, _) => Seen::Output,
        _ => Seen::Input,
    }
}

impl Socket {
    /// Called by a poll or a select for `events`.
    #[inline]
    pub fn note_wait(&mut self, events: Events) {
        self.evidence.note_wait(seen_in(events));
    }

    /// Whether the program would notice what a ring has for it.
    pub(super) fn check_waits(&mut self) -> std::result::Result<(), Reason> {
        self.note_registered_waits();
        let has_received = self.kernel_bytes[Direction::Receive] > 0 || !self.is_stream();
        let needed = if has_received {
            Seen::Input
        } else {
            Seen::Output
        };
        let is_seen = self.evidence.seen() >= needed || !Blocking::of(self.kernel()).never;
        is_seen.then_some(()).ok_or(Reason::UnseenWait)
    }

    /// Gives `None` if a call with `flags` does not wait, and otherwise its time limit.
    #[inline]
    pub fn patience(&self, direction: Direction, flags: c_int) -> Option<Option<Duration>> {
        let of = |blocking: &Blocking| (!blocking.never).then_some(blocking.timeouts[direction]);
        match &self.stage {
            _ if flags & libc::MSG_DONTWAIT != 0 => None,
            Stage::Borrowed(borrow) => of(&borrow.blocking),
            Stage::OnNic(borrow) => of(&borrow.blocking),
            _ => match self
                .datagrams
                .as_ref()
                .and_then(|state| state.blocking.as_ref())
                .filter(|_| self.is_borrowed() || self.holding == Holding::Alone)
            {
                Some(blocking) => of(blocking),
                None => of(&Blocking::of(self.kernel())),
            },
        }
    }

    /// Whether a receive that may not wait can fail without a look at the kernel socket.
    #[inline]
    pub fn trusts_empty_ring(&mut self) -> bool {
        match &mut self.datagrams {
            Some(state) => !state.lookout.is_due(Moment::now()),
            None => self
                .borrow()
                .is_none_or(|borrow| !borrow.is_kernel_check_due()),
        }
    }

    /// A call that has moved bytes returns their count, and leaves an error for the next call.
    pub(super) fn has_pending_error(&self) -> bool {
        self.kernel().has_error()
    }

    #[inline]
    pub(super) fn count_on_ring(&self, direction: Direction, bytes: usize) {
        self.count_datagrams_on_ring(direction, (bytes > 0).into(), bytes)
    }

    #[inline]
    pub(super) fn count_datagrams_on_ring(&self, direction: Direction, count: usize, bytes: usize) {
        let (calls, total) = match direction {
            Direction::Receive => (
                SocketCounter::RingReceives,
                SocketCounter::RingBytesReceived,
            ),
            Direction::Send => (SocketCounter::RingSends, SocketCounter::RingBytesSent),
        };
        self.count(calls, count as u64);
        self.count(total, bytes as u64);
    }

    #[inline]
    pub(super) fn count_on_kernel(&mut self, direction: Direction, bytes: usize) {
        let (calls, total) = match direction {
            Direction::Receive => (
                SocketCounter::KernelReceives,
                SocketCounter::KernelBytesReceived,
            ),
            Direction::Send => (SocketCounter::KernelSends, SocketCounter::KernelBytesSent),
        };
        self.note_kernel_bytes(direction, bytes as u64);
        self.evidence.note_progress();
        self.sample(direction, bytes);
        self.count(calls, (bytes > 0).into());
        self.count(total, bytes as u64);
    }

    /// After a give-back from a NIC ring, the count may start just below zero.
    #[inline]
    pub(super) fn note_kernel_bytes(&mut self, direction: Direction, bytes: u64) {
        self.kernel_bytes[direction] = self.kernel_bytes[direction].wrapping_add(bytes);
    }

    #[inline]
    pub(super) fn sample(&mut self, direction: Direction, bytes: usize) {
        if let Some(traffic) = &mut self.traffic {
            traffic.note_call(direction, bytes);
        }
    }

    #[inline]
    pub fn count_failure(&mut self, direction: Direction, error: Errno) {
        use SocketCounter::*;
        if error == Errno::AGAIN && !self.is_on_ring() {
            self.evidence
                .note_miss(seen_in(direction.events()), Moment::now);
        }
        let (counter, on_ring) = match (direction, error) {
            (_, Errno::INTR) => return,
            (Direction::Receive, Errno::AGAIN) => (ReceiveWouldBlock, RingReceiveWouldBlock),
            (Direction::Send, Errno::AGAIN) => (SendWouldBlock, RingSendWouldBlock),
            (Direction::Receive, _) => (ReceiveErrors, RingReceiveErrors),
            (Direction::Send, _) => (SendErrors, RingSendErrors),
        };
        self.count(counter, 1);
        self.count(on_ring, self.is_on_ring().into());
    }

    /// Whether a thread that waits on the kernel socket alone could come to miss bytes on a ring.
    pub fn may_yet_be_borrowed(&self) -> bool {
        self.pinned.is_none()
            && self
                .borrow()
                .is_none_or(|borrow| borrow.inflow == Inflow::Kernel)
    }
}

impl Locked<Socket> {
    /// Clears the way for a call that only the kernel serves.
    pub fn make_way(mut self, direction: Direction, flags: c_int) -> Option<Self> {
        self.claim();
        match direction {
            _ if self.pinned.is_some() && !self.is_borrowed() => {}
            // A datagram may be left corked.
            Direction::Send if !self.is_stream() => self.pin(Reason::UnservedCall),
            Direction::Receive => return self.hand_back(Reason::UnservedCall, Stranded::Reset),
            // The reader's byte totals skip an urgent byte, so they never agree again.
            Direction::Send if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) != 0 => {
                self.pin(Reason::UnservedCall);
            }
            Direction::Send => self.give_back(Reason::UnservedCall),
        }
        Some(self)
    }
}

/// Runs `change` on a socket that a thread is leaving, be it by return or by cancellation.
#[inline(always)]
fn on_leaving(socket: Handle<Socket>, change: impl FnOnce(Locked<Socket>)) {
    let _guard = HookGuard::enter_anywhere();
    if let Some(socket) = socket.lock() {
        change(socket);
    }
}

/// A thread that uses the kernel socket alone. While there is one, its direction does not switch.
pub struct InKernel {
    socket: Handle<Socket>,
    call: KernelCall,
    outcome: Option<Result<usize>>,
}

impl InKernel {
    #[inline(always)]
    pub fn new(socket: &mut Socket, direction: Direction) -> Self {
        Self {
            socket: socket.handle,
            call: socket.in_kernel.begin(Some(direction)),
            outcome: None,
        }
    }

    pub fn watching(socket: &mut Socket) -> Self {
        Self {
            socket: socket.handle,
            call: socket.in_kernel.begin(None),
            outcome: None,
        }
    }

    /// Records how many bytes the call moved, or how it failed.
    #[inline(always)]
    pub fn finish(mut self, outcome: Result<usize>) {
        self.outcome = Some(outcome);
    }
}

impl Drop for InKernel {
    fn drop(&mut self) {
        on_leaving(self.socket, |mut socket| {
            socket.in_kernel.end(self.call);
            let Some(direction) = self.call.direction else {
                return;
            };
            match self.outcome {
                Some(Ok(bytes)) => socket.count_on_kernel(direction, bytes),
                Some(Err(error)) => socket.count_failure(direction, error),
                None => {}
            }
        });
    }
}

/// A thread that waits in a send or receive of ours. The socket stays open for it.
pub struct Blocked {
    socket: Handle<Socket>,
    in_kernel: Option<InKernel>,
}

impl Blocked {
    #[inline]
    pub fn new(socket: &mut Socket, direction: Direction) -> Self {
        socket.blocked += 1;
        Self {
            socket: socket.handle,
            in_kernel: (!socket.is_borrowed()).then(|| InKernel::new(socket, direction)),
        }
    }

    /// Ends the wait. The caller passes the socket to [`Self::release`] when it is done with it.
    #[inline]
    pub fn resume(mut self) -> Option<Locked<Socket>> {
        self.in_kernel = None;
        let mut socket = std::mem::ManuallyDrop::new(self).socket.lock()?;
        socket.blocked -= 1;
        Some(socket)
    }

    /// Closes a socket that was kept open only for blocked threads, if none is left.
    #[inline(always)]
    pub fn release(socket: Locked<Socket>) {
        if socket.descriptors.is_empty() && socket.blocked == 0 {
            Self::close(socket);
        }
    }

    #[cold]
    fn close(mut socket: Locked<Socket>) {
        socket.discard_on_close();
        SOCKETS.remove(socket);
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        on_leaving(self.socket, |mut socket| {
            socket.blocked -= 1;
            Self::release(socket);
        });
    }
}
