//! A process's own line to the guardian, whose closing tells of the process's death.
//!
//! Nothing here waits. A request is queued, and its answer is collected later, by its tuple.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::message::{self, Answer, Failure, HELLO, Order, Reply, Request};
use super::{Tuple, door};
use crate::service;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{self, PrivateFd, Registry};
use crate::sys::{self, Errno, clock, lock};

/// Giving up can cost a connection, so this allows for a heavily loaded machine.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// The guardian drops replies that do not fit in the socket.
const MOST_IN_FLIGHT: usize = 64;
/// Past this, segments are dropped. Other requests are few for each flow.
const MOST_QUEUED: usize = 2048;
/// How often the service thread moves on requests that nobody awaits.
const BACKGROUND_GAP: Duration = Duration::from_millis(5);

static CHANNEL: PerProcess<Mutex<Option<Channel>>> = PerProcess::new();

pub type Outcome = Result<Answer, Failure>;

/// Queues `request`, and keeps what comes of it for [`outcome`]. ENOTCONN and EPIPE mean that there
/// is no guardian, and EAGAIN that it is behind with an earlier answer.
pub fn submit(request: Request, packet: &[u8], socket: Option<KernelSocket>) -> sys::Result<()> {
    with_channel(|channel| channel.queue(request, packet, socket, true))?
}

/// The same for a request whose outcome is of no interest.
pub fn post(request: Request, packet: &[u8]) -> sys::Result<()> {
    with_channel(|channel| channel.queue(request, packet, None, false))?
}

/// What has come of the requests for `tuple`, or the first failure. ETIMEDOUT means no answer.
pub async fn outcome(tuple: Tuple) -> Outcome {
    let collect = |_: &mut std::task::Context<'_>| {
        with_channel(|channel| channel.collect(tuple)).unwrap_or(Poll::Ready(Ok(Answer::default())))
    };
    poll_fn(collect).await
}

pub async fn ask(request: Request, packet: &[u8], socket: Option<KernelSocket>) -> Outcome {
    submit(request, packet, socket)?;
    outcome(request.tuple).await
}

/// Nobody will collect what comes of the requests for `tuple`.
pub fn forget(tuple: Tuple) {
    let _ = with_channel(|channel| {
        let entries = channel.entries.iter_mut();
        entries.for_each(|entry| entry.is_awaited &= entry.request.tuple != tuple);
        channel.outcomes.retain(|(known, _)| *known != tuple);
    });
}

/// Whether there is a guardian, and it has answered all that it was asked.
pub async fn is_answering() -> bool {
    let look = |channel: &mut Channel| match channel.advance() {
        Ok(()) if !channel.entries.is_empty() => Poll::Pending,
        outcome => Poll::Ready(outcome.is_ok() && !channel.is_cut()),
    };
    poll_fn(|_| with_channel(look).unwrap_or(Poll::Ready(false))).await
}

/// Whether the guardian is known to have died.
pub fn is_cut() -> bool {
    lock(CHANNEL.get()).as_ref().is_some_and(Channel::is_cut)
}

fn with_channel<T>(call: impl FnOnce(&mut Channel) -> T) -> sys::Result<T> {
    let door = private_fd::inherited()
        .filter(|door| door.is_open())
        .ok_or(Errno::NOTCONN)?;
    let mut channel: MutexGuard<'_, _> = lock(CHANNEL.get());
    Ok(call(match &mut *channel {
        Some(channel) => channel,
        none => none.insert(Channel::open(door)?),
    }))
}

struct Entry {
    request: Request,
    packet: Vec<u8>,
    deadline: Moment,
    is_awaited: bool,
}

struct Channel {
    socket: PrivateFd,
    /// Requests that have no reply yet. The guardian answers in order.
    entries: VecDeque<Entry>,
    /// How many of them have been sent.
    sent: usize,
    outcomes: Vec<(Tuple, Outcome)>,
    has_task: bool,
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
        // The hello has a reply too.
        let welcome = Entry {
            request: Request::new(Order::OpenRing, Tuple::default()),
            packet: Vec::new(),
            deadline: Moment::now() + REPLY_TIMEOUT,
            is_awaited: false,
        };
        Ok(Self {
            socket: sent.and(socket)?,
            entries: [welcome].into(),
            sent: 1,
            outcomes: Vec::new(),
            has_task: false,
        })
    }

    fn queue(
        &mut self,
        request: Request,
        packet: &[u8],
        socket: Option<KernelSocket>,
        is_awaited: bool,
    ) -> sys::Result<()> {
        let state = self.advance();
        // The number of an attached socket is good only now, so it cannot stand in the queue.
        let is_crowded = request.order == Order::Inject && self.entries.len() >= MOST_QUEUED
            || socket.is_some() && self.entries.len() >= MOST_IN_FLIGHT;
        match state {
            Ok(()) | Err(Errno::AGAIN) if request.order.only_undoes() => {}
            Ok(()) if is_crowded || socket.is_some() && self.sent < self.entries.len() => {
                return Err(Errno::AGAIN);
            }
            _ => state?,
        }
        let deadline = clock::since_epoch() + REPLY_TIMEOUT.as_nanos() as u64;
        let entry = Entry {
            request: Request {
                deadline,
                ..request
            },
            packet: packet.to_vec(),
            deadline: Moment::now() + REPLY_TIMEOUT,
            is_awaited: is_awaited && state.is_ok(),
        };
        if socket.is_some() {
            self.send(&entry, socket)?;
            self.sent += 1;
        }
        self.entries.push_back(entry);
        let _ = self.advance();
        if !is_awaited || state.is_err() {
            self.go_on_in_background();
        }
        state
    }

    fn go_on_in_background(&mut self) {
        let task = || {
            let mut channel = lock(CHANNEL.get());
            let channel = channel.as_mut()?;
            let _ = channel.advance();
            channel.has_task = channel.sent < channel.entries.len();
            channel.has_task.then_some(BACKGROUND_GAP)
        };
        if self.sent < self.entries.len() && !std::mem::replace(&mut self.has_task, true) {
            service::schedule(task, BACKGROUND_GAP);
        }
    }

    fn collect(&mut self, tuple: Tuple) -> Poll<Outcome> {
        let _ = self.advance();
        if (self.entries.iter()).any(|entry| entry.is_awaited && entry.request.tuple == tuple) {
            return Poll::Pending;
        }
        let outcomes = self.outcomes.extract_if(.., |(known, _)| *known == tuple);
        let outcomes = outcomes.map(|(_, outcome)| outcome);
        Poll::Ready(outcomes.fold(Ok(Answer::default()), Outcome::and))
    }

    /// Takes replies and sends what then fits. Fails with EAGAIN while a reply is overdue: a
    /// guardian that has once failed to answer in time is not waited for until it has caught up.
    fn advance(&mut self) -> sys::Result<()> {
        let now = Moment::now();
        let (failure, state) = match self.exchange() {
            Err(error) if error != Errno::AGAIN => (error, error),
            _ if (self.entries.front()).is_none_or(|entry| now < entry.deadline) => return Ok(()),
            _ => (Errno::TIMEDOUT, Errno::AGAIN),
        };
        for entry in &mut self.entries {
            if std::mem::take(&mut entry.is_awaited) {
                (self.outcomes).push((entry.request.tuple, Err(failure.into())));
            }
        }
        if state == Errno::PIPE {
            (self.entries, self.sent) = Default::default();
        }
        Err(state)
    }

    fn exchange(&mut self) -> sys::Result<()> {
        while self.sent > 0 {
            let outcome = match self.take_reply() {
                Err(Errno::AGAIN) => break,
                taken => taken?,
            };
            self.sent -= 1;
            if let Some(entry) = self.entries.pop_front().filter(|entry| entry.is_awaited) {
                self.outcomes.push((entry.request.tuple, outcome));
            }
        }
        while self.sent < MOST_IN_FLIGHT.min(self.entries.len()) {
            self.send(&self.entries[self.sent], None)?;
            self.sent += 1;
        }
        Ok(())
    }

    fn send(&self, entry: &Entry, socket: Option<KernelSocket>) -> sys::Result<()> {
        let parts = [entry.request.as_bytes(), &entry.packet];
        let sent = self.socket.with(|channel| match socket {
            Some(socket) => socket.with(|fd| message::send(channel, parts, &[fd])),
            None => message::send(channel, parts, &[]),
        });
        sent.map_err(|error| match error {
            Errno::CONNRESET => Errno::PIPE,
            error => error,
        })
    }

    fn take_reply(&self) -> sys::Result<Outcome> {
        let mut reply = Reply::new_zeroed();
        let mut registry = Registry::lock();
        let (len, attached) =
            match message::receive(registry.borrow(&self.socket)?, reply.as_mut_bytes()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => Err(Errno::PIPE),
                received => received,
            }?;
        let files: Vec<_> = attached.into_iter().map(|fd| registry.adopt(fd)).collect();
        drop(registry);
        let files = match len == size_of::<Reply>() {
            true => files.into_iter().collect(),
            false => Err(Errno::PROTO),
        };
        let answer = |files| reply.outcome().map(|value| Answer { value, files });
        Ok(files.map_err(Failure::from).and_then(answer))
    }

    fn is_cut(&self) -> bool {
        KernelSocket(self.socket.number()).events(0) != 0
    }
}
