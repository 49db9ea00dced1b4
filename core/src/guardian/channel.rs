//! A process's own line to the guardian, whose closing tells of the process's death.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use zerocopy::{FromZeros, IntoBytes};

use super::door;
use super::message::{self, Answer, Failure, HELLO, Reply, Request};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{self, PrivateFd, Registry};
use crate::sys::{self, Errno, clock, lock, poll};

/// Giving up can cost a connection, so this allows for a heavily loaded machine.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

static CHANNEL: PerProcess<Mutex<Option<Channel>>> = PerProcess::new();

/// Has the guardian carry out `request`. ENOTCONN and EPIPE mean that there is none, ETIMEDOUT
/// that it did not answer, and EAGAIN that it was not asked, being behind with an earlier answer.
pub fn ask(
    request: Request,
    packet: &[u8],
    socket: Option<KernelSocket>,
) -> Result<Answer, Failure> {
    let mut channel = opened()?;
    (channel.as_mut().ok_or(Errno::NOTCONN)?).ask(request, packet, socket)
}

/// Whether there is a guardian, and it is not known to be dead or behind with an answer.
pub fn is_answering() -> bool {
    opened().is_ok_and(|mut channel| {
        (channel.as_mut()).is_some_and(|channel| channel.catch_up().is_ok() && !channel.is_cut())
    })
}

/// Whether the guardian is known to have died. Never waits.
pub fn is_cut() -> bool {
    (CHANNEL.get().try_lock()).is_ok_and(|channel| channel.as_ref().is_some_and(Channel::is_cut))
}

fn opened() -> sys::Result<MutexGuard<'static, Option<Channel>>> {
    let door = private_fd::inherited().ok_or(Errno::NOTCONN)?;
    let mut channel = lock(CHANNEL.get());
    if channel.is_none() {
        *channel = Some(Channel::open(door)?);
    }
    Ok(channel)
}

struct Channel {
    socket: PrivateFd,
    /// There is never more than one. While it is overdue, nobody waits for the guardian again.
    is_reply_due: bool,
    /// Orders that undo something, for which the socket had no room.
    backlog: VecDeque<Request>,
}

impl Channel {
    fn open(door: &PrivateFd) -> sys::Result<Self> {
        let mut registry = Registry::lock();
        let (ours, theirs) = door::socket_pair()?;
        let socket = registry.adopt(ours);
        let sent = (registry.borrow(door))
            .and_then(|door| message::send(door, [HELLO, &[]], &[theirs.as_fd()]));
        private_fd::close_quietly(theirs);
        drop(registry);
        let mut channel = Self {
            socket: sent.and(socket)?,
            is_reply_due: true,
            backlog: VecDeque::new(),
        };
        // If the welcome does not come, the first request finds out why.
        let _ = channel.await_reply(REPLY_TIMEOUT);
        Ok(channel)
    }

    fn ask(
        &mut self,
        request: Request,
        packet: &[u8],
        socket: Option<KernelSocket>,
    ) -> Result<Answer, Failure> {
        let deadline = clock::since_epoch() + REPLY_TIMEOUT.as_nanos() as u64;
        let urgent = Request {
            deadline,
            ..request
        };
        if let Err(error) = (self.catch_up()).and_then(|()| self.send(&urgent, packet, socket)) {
            if request.order.only_undoes() && error != Errno::PIPE {
                self.backlog.push_back(request);
                let _ = self.send_backlog();
            }
            return Err(error.into());
        }
        self.is_reply_due = true;
        let (reply, files) = self.await_reply(REPLY_TIMEOUT)?;
        reply.outcome().map(|value| Answer { value, files })
    }

    fn catch_up(&mut self) -> sys::Result<()> {
        if self.is_reply_due {
            match self.await_reply(Duration::ZERO) {
                Err(Errno::TIMEDOUT) => return Err(Errno::AGAIN),
                late => late?,
            };
        }
        let mut sent = Ok(());
        sys::await_condition(REPLY_TIMEOUT, || {
            sent = self.send_backlog();
            sent != Err(Errno::AGAIN)
        });
        sent
    }

    fn send_backlog(&mut self) -> sys::Result<()> {
        while let Some(request) = self.backlog.front() {
            self.send(request, &[], None)?;
            self.backlog.pop_front();
        }
        Ok(())
    }

    fn send(
        &self,
        request: &Request,
        packet: &[u8],
        socket: Option<KernelSocket>,
    ) -> sys::Result<()> {
        let parts = [request.as_bytes(), packet];
        self.socket.with(|channel| match socket {
            Some(socket) => socket.with(|fd| message::send(channel, parts, &[fd])),
            None => message::send(channel, parts, &[]),
        })
    }

    fn await_reply(&mut self, timeout: Duration) -> sys::Result<(Reply, Vec<PrivateFd>)> {
        /// The program can make the descriptor move during a sleep.
        const LONGEST_SLEEP_MS: usize = 50;
        let started = Instant::now();
        loop {
            let is_last_look = started.elapsed() >= timeout;
            match self.take_reply() {
                Err(Errno::AGAIN) if is_last_look => return Err(Errno::TIMEDOUT),
                Err(Errno::AGAIN) => {}
                outcome => return outcome,
            }
            poll::await_readable(self.socket.number(), LONGEST_SLEEP_MS);
        }
    }

    fn take_reply(&mut self) -> sys::Result<(Reply, Vec<PrivateFd>)> {
        let mut reply = Reply::new_zeroed();
        let mut registry = Registry::lock();
        let (len, attached) =
            match message::receive(registry.borrow(&self.socket)?, reply.as_mut_bytes()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => Err(Errno::PIPE),
                received => received,
            }?;
        let files: Vec<_> = attached.into_iter().map(|fd| registry.adopt(fd)).collect();
        drop(registry);
        self.is_reply_due = false;
        if len != size_of::<Reply>() {
            return Err(Errno::PROTO);
        }
        Ok((reply, files.into_iter().collect::<sys::Result<_>>()?))
    }

    fn is_cut(&self) -> bool {
        KernelSocket(self.socket.number()).events(0) != 0
    }
}
