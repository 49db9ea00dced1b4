//! What `accel stats` and `sockaccel.h` show of one socket.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use crate::fd::Direction;
use crate::proto::Protocol;
use crate::stats::SocketCounter::{self, *};
use crate::stats::{Path, Reason, SocketStats};
use crate::sys::Errno;

pub struct Status {
    /// The ring that carries the socket, or why none does.
    shown: Result<Path, Reason>,
    /// The last word of [`Self::blame`].
    cause: Option<(Reason, &'static str)>,
    /// A forked child lists an inherited socket only once it uses it.
    pub stats: Option<SocketStats>,
}

impl Status {
    pub(super) fn unlisted(reason: Reason) -> Self {
        Self {
            shown: Err(reason),
            cause: None,
            stats: None,
        }
    }

    pub fn shown(&self) -> Result<Path, Reason> {
        self.shown
    }

    /// The option or call behind the reason that is shown.
    pub fn cause(&self) -> Option<&'static str> {
        let (reason, cause) = self.cause?;
        (self.shown == Err(reason)).then_some(cause)
    }

    pub(super) fn list(&mut self, fd: RawFd, protocol: Protocol, number: usize) {
        let reason = self.shown.err().unwrap_or(Reason::NotBusy);
        self.stats = Some(SocketStats::open(fd, protocol, reason).numbered(number));
        self.show_cause();
    }

    /// Names the option or call behind `reason`, such as `SO_RCVLOWAT` or `splice`, in at most 32
    /// bytes. Call it before or after the give-back: the name is shown whenever that reason is,
    /// until the next borrow.
    pub fn blame(&mut self, reason: Reason, cause: &'static str) {
        if self.cause.replace((reason, cause)) != Some((reason, cause)) {
            self.show_cause();
        }
    }

    /// A reason that is never shown must not push out the cause of the one that is.
    fn show_cause(&self) {
        if let (Some(stats), Some((reason, cause))) = (&self.stats, self.cause)
            && self.shown == Err(reason)
        {
            stats.set_cause(reason, cause);
        }
    }

    pub(super) fn set_addresses(&self, local: Option<SocketAddr>, peer: Option<SocketAddr>) {
        (self.stats.as_ref()).inspect(|stats| stats.set_addresses(local, peer));
    }

    pub(super) fn show(&mut self, fd: RawFd, path: Result<Path, Reason>) {
        let before = std::mem::replace(&mut self.shown, path);
        if path == before {
            return;
        }
        self.count(Borrows, (path.is_ok() && before.is_err()).into());
        self.count(GiveBacks, (path.is_err() && before.is_ok()).into());
        match path {
            Ok(path) => log::debug!("descriptor {fd}: borrowed onto the {} ring", path.name()),
            Err(reason) => log::debug!("descriptor {fd}: {}", reason.text()),
        }
        match (&self.stats, path) {
            (Some(stats), Ok(path)) => stats.set_on_ring(path),
            (Some(stats), Err(reason)) => stats.set_on_kernel(reason),
            (None, _) => {}
        }
        self.cause.take_if(|_| path.is_ok());
        self.show_cause();
    }

    #[inline]
    pub fn count(&self, counter: SocketCounter, n: u64) {
        if let Some(stats) = &self.stats {
            stats.add(counter, n);
        }
    }

    #[inline]
    pub fn count_on_ring(&self, direction: Direction, calls: usize, bytes: usize) {
        let counters = match direction {
            Direction::Receive => [RingReceives, RingBytesReceived],
            Direction::Send => [RingSends, RingBytesSent],
        };
        self.count(counters[0], calls as u64);
        self.count(counters[1], bytes as u64);
    }

    #[inline]
    pub(super) fn count_on_kernel(&self, direction: Direction, bytes: usize) {
        let counters = match direction {
            Direction::Receive => [KernelReceives, KernelBytesReceived],
            Direction::Send => [KernelSends, KernelBytesSent],
        };
        self.count(counters[0], (bytes > 0).into());
        self.count(counters[1], bytes as u64);
    }

    #[inline]
    pub(super) fn count_failure(&self, direction: Direction, error: Errno) {
        let (counter, on_ring) = match (direction, error) {
            (_, Errno::INTR) => return,
            (Direction::Receive, Errno::AGAIN) => (ReceiveWouldBlock, RingReceiveWouldBlock),
            (Direction::Send, Errno::AGAIN) => (SendWouldBlock, RingSendWouldBlock),
            (Direction::Receive, _) => (ReceiveErrors, RingReceiveErrors),
            (Direction::Send, _) => (SendErrors, RingSendErrors),
        };
        self.count(counter, 1);
        self.count(on_ring, self.shown.is_ok().into());
    }
}
