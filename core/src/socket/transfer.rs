//! What sends and receives of every kind have in common.

use std::ffi::c_int;
use std::time::Duration;

use super::base::Base;
use super::kinds::{SOCKETS, Socket};
use super::last_close::prepare_to_close;
use crate::fd::{Direction, Handle, KernelCall, Locked};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

/// A send or a receive, which remembers how far it has got.
pub trait Transfer {
    const DIRECTION: Direction;
    /// The socket's timeout starts again whenever there is progress.
    const TIMES_EACH_STEP: bool = false;

    fn flags(&self) -> c_int;

    /// Goes as far as it can without waiting. With `may_delegate` it can leave a call that has
    /// moved nothing to the kernel.
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt;

    /// Called before the socket is unlocked.
    #[inline]
    fn before_wait(&mut self) {}

    /// Follows [`Attempt::Fetch`], with the socket unlocked.
    fn fetch(&mut self) {}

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
    /// Bytes are between a ring and the kernel socket. Even a call that does not block sleeps.
    Pause(Duration),
    /// Its next bytes have to be read from a disk.
    Fetch,
    /// The program's own call can be made on the kernel socket.
    Delegate,
    /// The same, once the flow has been given back.
    Unserved,
}

impl Attempt {
    #[cold]
    pub(super) fn unserved(base: &mut Base, cause: &'static str) -> Self {
        base.status.blame(Reason::UnservedCall, cause);
        Self::Unserved
    }
}

/// Names the first of a stream's `flags` that no ring serves.
#[cold]
pub fn unserved_flag(flags: c_int) -> Option<&'static str> {
    let names = [
        (libc::MSG_OOB, "MSG_OOB"),
        (libc::MSG_ERRQUEUE, "MSG_ERRQUEUE"),
        (libc::MSG_FASTOPEN, "MSG_FASTOPEN"),
        (libc::MSG_ZEROCOPY, "MSG_ZEROCOPY"),
        (libc::MSG_TRUNC, "MSG_TRUNC"),
    ];
    (names.into_iter().find(|(flag, _)| flags & flag != 0)).map(|(_, name)| name)
}

/// How far a call gets on the fast path.
#[derive(Clone, Copy)]
pub enum AtOnce {
    Moved(usize),
    /// All is well, and there is nothing to receive.
    Empty,
    /// There is nothing to receive, and a signal has ended the wait.
    Interrupted,
    /// Nothing has moved, and it takes a [`Transfer`].
    Unusual,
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
    /// With no direction it only watches.
    #[inline(always)]
    pub fn new(socket: &mut Locked<Socket>, direction: Option<Direction>) -> Self {
        Self {
            socket: socket.handle(),
            call: socket.base().in_kernel.begin(direction),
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
            socket.base().in_kernel.end(self.call);
            match (self.call.direction, self.outcome) {
                (Some(direction), Some(Ok(bytes))) => socket.count_on_kernel(direction, bytes),
                (Some(direction), Some(Err(error))) => {
                    socket.base().count_failure(direction, error)
                }
                _ => {}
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
    pub fn new(mut socket: Locked<Socket>, direction: Direction) -> Self {
        socket.base().descriptors.waiters += 1;
        let is_alone = !socket.base().is_borrowed();
        Self {
            socket: socket.handle(),
            in_kernel: is_alone.then(|| InKernel::new(&mut socket, Some(direction))),
        }
    }

    /// Ends the wait. The caller passes the socket to [`Self::release`] when it is done with it.
    #[inline]
    pub fn resume(mut self) -> Option<Locked<Socket>> {
        self.in_kernel = None;
        let mut socket = std::mem::ManuallyDrop::new(self).socket.lock()?;
        socket.base().descriptors.waiters -= 1;
        Some(socket)
    }

    /// Closes a socket that was kept open only for blocked threads, if none is left.
    #[inline(always)]
    pub fn release(mut socket: Locked<Socket>) {
        if socket.base().descriptors.is_spent() {
            Self::close(socket);
        }
    }

    #[cold]
    fn close(socket: Locked<Socket>) {
        if let Some(mut socket) = prepare_to_close(socket) {
            let last = socket.base().descriptors.take_kept_open();
            SOCKETS.remove(socket);
            // It can linger.
            last.inspect(PrivateFd::close_unlocked);
        }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        on_leaving(self.socket, |mut socket| {
            socket.base().descriptors.waiters -= 1;
            Self::release(socket);
        });
    }
}
