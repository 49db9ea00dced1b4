//! A process's own line to the guardian, whose closing tells of the process's death.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use zerocopy::{FromZeros, IntoBytes};

use super::door;
use super::message::{self, HELLO, Refusal, Reply, Request};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{self, PrivateFd, Registry};
use crate::sys::raw::{output, syscall};
use crate::sys::{self, Errno, clock, lock, poll};

/// Giving up can cost a connection, so this allows for a heavily loaded machine.
const PATIENCE: Duration = Duration::from_secs(3);

static CHANNEL: PerProcess<Mutex<Option<Channel>>> = PerProcess::new();

/// Has the guardian carry out `request`. ENOTCONN and EPIPE mean that there is none, ETIMEDOUT
/// that it did not answer, and EAGAIN that it was not asked, being behind with an earlier answer.
pub fn ask(request: Request, packet: &[u8], socket: Option<KernelSocket>) -> Result<(), Refusal> {
    let mut channel = opened()?;
    (channel.as_mut().ok_or(Errno::NOTCONN)?).ask(request, packet, socket)
}

/// Whether there is a guardian, and it is not known to be dead or behind with an answer.
pub fn is_answering() -> bool {
    opened().is_ok_and(|mut channel| {
        (channel.as_mut()).is_some_and(|channel| channel.catch_up().is_ok() && !channel.is_cut())
    })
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
        let _ = channel.await_reply(PATIENCE);
        Ok(channel)
    }

    fn ask(
        &mut self,
        request: Request,
        packet: &[u8],
        socket: Option<KernelSocket>,
    ) -> Result<(), Refusal> {
        let deadline = clock::since_epoch() + PATIENCE.as_nanos() as u64;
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
        self.await_reply(PATIENCE)?.outcome()
    }

    fn catch_up(&mut self) -> sys::Result<()> {
        if self.is_reply_due {
            match self.await_reply(Duration::ZERO) {
                Err(Errno::TIMEDOUT) => return Err(Errno::AGAIN),
                late => late?,
            };
        }
        let mut sent = Ok(());
        sys::await_condition(PATIENCE, || {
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

    fn await_reply(&mut self, patience: Duration) -> sys::Result<Reply> {
        /// The program can make the descriptor move during a sleep.
        const LONGEST_SLEEP_MS: usize = 50;
        let started = Instant::now();
        loop {
            let is_last_look = started.elapsed() >= patience;
            match self.take_reply() {
                Err(Errno::AGAIN) if is_last_look => return Err(Errno::TIMEDOUT),
                Err(Errno::AGAIN) => {}
                outcome => return outcome,
            }
            let mut entry = poll::entry(self.socket.number(), poll::READABLE);
            // SAFETY: the kernel writes within the one entry.
            let _ = unsafe { syscall(libc::SYS_poll, [output(&mut entry), 1, LONGEST_SLEEP_MS]) };
        }
    }

    fn take_reply(&mut self) -> sys::Result<Reply> {
        let mut reply = Reply::new_zeroed();
        let received = (self.socket).with(|fd| message::receive(fd, reply.as_mut_bytes()));
        match received {
            Ok((0, _)) | Err(Errno::CONNRESET) => Err(Errno::PIPE),
            Ok((len, _)) => {
                self.is_reply_due = false;
                (len == size_of::<Reply>())
                    .then_some(reply)
                    .ok_or(Errno::PROTO)
            }
            Err(error) => Err(error),
        }
    }

    fn is_cut(&self) -> bool {
        KernelSocket(self.socket.number()).events(0) != 0
    }
}
