//! Descriptors whose last close a partner could make slow.
//!
//! Closing a socket waits out its SO_LINGER, and so does closing a Unix socket that has such a
//! socket in its queue. They are closed by a thread of their own.

use std::io::IoSliceMut;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvFlags, ReturnFlags, Shutdown};

use crate::service;
use crate::sys::hook_guard::HookGuard;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, lock, panic, thread};

/// While this many threads are stuck in a close, further descriptors stay open.
const MOST_CLOSERS: usize = 16;
const CLOSER_GAP: Duration = Duration::from_millis(100);
/// A closer that takes longer has been held up on purpose.
const CLOSING_LIMIT: Duration = Duration::from_secs(1);
const STACK_BYTES: usize = 128 << 10;

static DISCARDED: PerProcess<Mutex<Vec<PrivateFd>>> = PerProcess::new();
static CLOSERS: PerProcess<AtomicUsize> = PerProcess::new();

pub(super) struct Foreign {
    fd: Option<PrivateFd>,
    closes_at_once: fn(BorrowedFd<'_>) -> Result<bool>,
}

impl Foreign {
    /// One that the partner passed.
    pub fn received(fd: PrivateFd) -> Self {
        Self {
            fd: Some(fd),
            closes_at_once: |fd| rustix::fs::fcntl_get_seals(fd).map(|_| true),
        }
    }

    /// A Unix socket of ours, to which the partner can send.
    pub fn connection(fd: PrivateFd) -> Self {
        Self {
            fd: Some(fd),
            closes_at_once: |fd| {
                rustix::net::shutdown(fd, Shutdown::Both)?;
                // Credentials tell an empty message from the end of the queue.
                rustix::net::sockopt::set_socket_passcred(fd, true)?;
                // The first look may find a pending reset.
                let peek = || has_control_data(fd);
                peek().or_else(|_| peek()).map(|any| !any)
            },
        }
    }

    /// For one that the partner can no longer reach.
    pub fn into_trusted(mut self) -> PrivateFd {
        self.fd.take().expect("it is taken only once")
    }
}

impl Deref for Foreign {
    type Target = PrivateFd;

    fn deref(&self) -> &PrivateFd {
        self.fd.as_ref().expect("it is taken only at its end")
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(fd) = self.fd.take()
            && !matches!(fd.with(self.closes_at_once), Ok(true) | Err(Errno::BADF))
        {
            let mut discarded = lock(DISCARDED.get());
            if discarded.is_empty() {
                service::schedule(close_discarded, Duration::ZERO);
            }
            discarded.push(fd);
        }
    }
}

/// Looks at the next message without taking it, since that would close what it carries.
pub(super) fn has_control_data(socket: BorrowedFd<'_>) -> Result<bool> {
    let (data, flags) = (&mut [0], RecvFlags::DONTWAIT | RecvFlags::PEEK);
    let none = &mut RecvAncillaryBuffer::default();
    let peeked = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(data)], none, flags)?;
    Ok(peeked.flags.contains(ReturnFlags::CTRUNC))
}

/// Starts another closer for as long as descriptors wait.
fn close_discarded() -> Option<Duration> {
    let closers = CLOSERS.get();
    lock(DISCARDED.get()).first()?;
    if closers.load(Relaxed) >= MOST_CLOSERS {
        return Some(CLOSER_GAP);
    }
    closers.fetch_add(1, Relaxed);
    let close_all = move || {
        let _guard = HookGuard::enter();
        let next = || lock(DISCARDED.get()).pop();
        while let Some(fd) = next() {
            let no_linger = (libc::SOL_SOCKET, libc::SO_LINGER);
            let _ = fd.with_socket(|socket| socket.set_option(no_linger, [0, 0]));
            fd.close_unlocked();
        }
    };
    let work = move || {
        panic::contain(close_all);
        closers.fetch_sub(1, Relaxed);
    };
    match thread::spawn(c"sockaccel", STACK_BYTES, &[], work) {
        Ok(closer) => service::expect_end(closer, CLOSING_LIMIT),
        Err(_) => _ = closers.fetch_sub(1, Relaxed),
    }
    Some(CLOSER_GAP)
}
