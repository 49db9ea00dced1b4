//! A process's own channel to one guardian, whose closing tells each of the other's death.
//!
//! Nothing here waits. A request is queued, and its answer is collected later, by its tuple.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::task::Poll;
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::Tuple;
use super::message::{self, Answer, Failure, Notice, Order, Reply, Request, Welcome};
use crate::sys::clock::Moment;
use crate::sys::private_fd::{Passed, PrivateFd, Registry};
use crate::sys::{self, Errno, clock};

/// It allows for a heavily loaded machine.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
const BEAT_GAP: Duration = Duration::from_millis(300);
/// With the service thread's period, a stopped guardian is noticed within 2 s.
const BEAT_LIMIT: Duration = Duration::from_millis(900);
/// The guardian drops replies that do not fit in the socket.
const MOST_IN_FLIGHT: usize = 64;
/// Past this, segments and questions are dropped. Other requests are few for each flow.
const MOST_QUEUED: usize = 2048;

pub type Outcome = Result<Answer, Failure>;

/// What an answer is collected by: the tuple, and any question that was asked about it.
pub(super) type Subject = (Tuple, Option<Order>);

struct Entry {
    request: Request,
    packet: Vec<u8>,
    deadline: Moment,
    is_awaited: bool,
}

impl Entry {
    fn subject(&self) -> Subject {
        (
            self.request.tuple,
            Some(self.request.order).filter(|it| it.is_question()),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The welcome is due by then.
    Opening(Moment),
    Serving(Welcome),
    /// It only helps to give flows back.
    Leaving,
    Cut,
}

pub struct Channel {
    socket: PrivateFd,
    pub(super) phase: Phase,
    pub(super) rule_changes: u64,
    next_beat: Moment,
    /// Requests that have no reply yet. The guardian answers in order.
    entries: VecDeque<Entry>,
    /// How many of them have been sent.
    sent: usize,
    outcomes: VecDeque<(Subject, Outcome)>,
}

impl Channel {
    pub fn new(socket: PrivateFd) -> Self {
        Self {
            socket,
            phase: Phase::Opening(Moment::now() + REPLY_TIMEOUT),
            rule_changes: 0,
            next_beat: Moment::now() + BEAT_GAP,
            entries: VecDeque::new(),
            sent: 0,
            outcomes: VecDeque::new(),
        }
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.number()
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.entries.len()
    }

    /// EPIPE means that the guardian is gone, and EAGAIN that it is behind with an earlier answer.
    pub fn queue(
        &mut self,
        request: Request,
        packet: &[u8],
        attached: &[Passed],
        is_awaited: bool,
    ) -> sys::Result<()> {
        let (order, state) = (request.order, self.advance());
        // The number of an attached socket is good only now, so it cannot stand in the queue.
        let is_crowded = match attached {
            [] => {
                self.entries.len() >= MOST_QUEUED && (order == Order::Inject || order.is_question())
            }
            _ => self.entries.len() >= MOST_IN_FLIGHT || self.has_unsent(),
        };
        let state = match state {
            Ok(()) | Err(Errno::AGAIN) if is_crowded => return Err(Errno::AGAIN),
            Err(Errno::AGAIN) if order.is_vital() => Ok(()),
            Err(Errno::AGAIN) if order.only_undoes() => state,
            _ => Ok(state?),
        };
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
        if !attached.is_empty() {
            self.send(&entry, attached)?;
            self.sent += 1;
        }
        self.entries.push_back(entry);
        let _ = self.advance();
        state
    }

    /// What has come of the requests, or the first failure, if there were any. ETIMEDOUT means no answer.
    pub fn collect(&mut self, subject: Subject) -> Poll<Option<Outcome>> {
        let _ = self.advance();
        if (self.entries.iter()).any(|entry| entry.is_awaited && entry.subject() == subject) {
            return Poll::Pending;
        }
        let mut outcome: Option<Outcome> = None;
        while let Some(index) = self
            .outcomes
            .iter()
            .position(|(known, _)| *known == subject)
        {
            let next = self.outcomes.remove(index).map(|(_, next)| next);
            outcome = outcome.into_iter().chain(next).reduce(Outcome::and);
        }
        Poll::Ready(outcome)
    }

    /// Nobody will collect what comes of these.
    pub(super) fn forget(&mut self, is_meant: impl Fn(Subject) -> bool) {
        (self.entries.iter_mut()).for_each(|entry| entry.is_awaited &= !is_meant(entry.subject()));
        self.outcomes.retain(|&(subject, _)| !is_meant(subject));
    }

    /// Takes replies and sends what then fits. Fails with EAGAIN while a reply is overdue: a
    /// guardian that has once failed to answer in time is not waited for until it has caught up.
    pub(super) fn advance(&mut self) -> sys::Result<()> {
        let now = Moment::now();
        let (failure, state) = match self.exchange() {
            Err(error) if error != Errno::AGAIN => (Errno::PIPE, Errno::PIPE),
            _ if (self.entries.front()).is_none_or(|entry| now < entry.deadline) => return Ok(()),
            _ => (Errno::TIMEDOUT, Errno::AGAIN),
        };
        for entry in &mut self.entries {
            if (state == Errno::PIPE || !entry.request.order.is_vital())
                && std::mem::take(&mut entry.is_awaited)
            {
                self.outcomes
                    .push_back((entry.subject(), Err(failure.into())));
            }
        }
        if state == Errno::PIPE {
            (self.entries, self.sent, self.phase) = (VecDeque::new(), 0, Phase::Cut);
        }
        Err(state)
    }

    fn exchange(&mut self) -> sys::Result<()> {
        loop {
            match self.take_reply() {
                Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => break,
                taken => taken?,
            }
        }
        while self.sent < MOST_IN_FLIGHT.min(self.entries.len()) {
            self.send(&self.entries[self.sent], &[])?;
            self.sent += 1;
        }
        Ok(())
    }

    fn send(&self, entry: &Entry, attached: &[Passed]) -> sys::Result<()> {
        let parts = [entry.request.as_bytes(), &entry.packet];
        let sent = self.socket.send_message(parts, attached);
        sent.map_err(|error| match error {
            Errno::CONNRESET => Errno::PIPE,
            // Closing the channel over a passing shortage would look like our death.
            Errno::NOMEM | Errno::NOBUFS | Errno::TOOMANYREFS => Errno::AGAIN,
            error => error,
        })
    }

    fn take_reply(&mut self) -> sys::Result<()> {
        // The registry's lock holds up every send on an XDP ring.
        if self.socket.is_open() && !sys::poll::is_readable(self.socket.number()) {
            return Err(Errno::AGAIN);
        }
        let mut reply = Reply::new_zeroed();
        let mut registry = Registry::lock();
        let (len, attached) =
            message::receive(registry.borrow(&self.socket)?, reply.as_mut_bytes())?;
        let files: Vec<_> = attached.into_iter().map(|fd| registry.adopt(fd)).collect();
        drop(registry);
        match reply.notice() {
            _ if len != size_of::<Reply>() => return Err(Errno::PIPE),
            Some(notice) => self.heed(notice),
            None => {
                self.sent = self.sent.checked_sub(1).ok_or(Errno::PROTO)?;
                let answer = |files| reply.outcome().map(|value| Answer { value, files });
                let files = files.into_iter().collect::<sys::Result<_>>();
                let outcome = files.map_err(Failure::from).and_then(answer);
                if let Some(entry) = self.entries.pop_front().filter(|entry| entry.is_awaited) {
                    self.outcomes.push_back((entry.subject(), outcome));
                }
                // Whoever has asked a question may never come back for the answer.
                if self.outcomes.len() > MOST_QUEUED {
                    self.outcomes
                        .retain(|((_, question), _)| question.is_none());
                }
            }
        }
        Ok(())
    }

    /// Asks for a reply now and then. Says whether none is late.
    pub(super) fn beat(&mut self) -> bool {
        let now = Moment::now();
        if self.entries.is_empty() && now >= self.next_beat {
            self.next_beat = now + BEAT_GAP;
            self.watch();
            let _ = self.advance();
        }
        self.patience(now) != Some(Duration::ZERO)
    }

    /// How long until the oldest reply is late, if one is due.
    pub(super) fn patience(&self, now: Moment) -> Option<Duration> {
        Some(self.entries.front()?.deadline - (now + (REPLY_TIMEOUT - BEAT_LIMIT)))
    }

    fn watch(&mut self) {
        self.entries.push_back(Entry {
            request: Request {
                deadline: u64::MAX,
                ..Request::new(Order::Watch, Tuple::default())
            },
            packet: Vec::new(),
            deadline: Moment::now() + REPLY_TIMEOUT,
            is_awaited: false,
        });
    }

    fn heed(&mut self, notice: Notice) {
        match (notice, &mut self.phase) {
            (Notice::Welcome(offer), Phase::Opening(_)) => self.phase = Phase::Serving(offer),
            (Notice::Rules(sight), Phase::Serving(offer)) => {
                (offer.sight, self.rule_changes) = (sight, self.rule_changes + 1);
                self.forget(|(_, question)| question.is_some());
                self.watch();
            }
            (Notice::Leaving, _) => self.phase = Phase::Leaving,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guardian::contact;
    use crate::sys::mapping::create_sealed;

    #[test]
    fn a_private_descriptor_is_passed_though_the_program_takes_its_number() {
        let ([ours, theirs], file) = (
            contact::pair().unwrap(),
            create_sealed("passed", 1).unwrap(),
        );
        let (mut channel, attached) = (Channel::new(ours), [Passed::from(&file)]);
        let request = Request::new(Order::Anchor, Tuple::default());
        Registry::lock().vacate(file.number());
        channel.queue(request, &[], &attached, false).unwrap();
        let (_, received) = (theirs.with(|fd| message::receive(fd, &mut [0; 256]))).unwrap();
        let inode = file.with(|fd| rustix::fs::fstat(fd)).unwrap().st_ino;
        assert_eq!(rustix::fs::fstat(&received[0]).unwrap().st_ino, inode);
        drop(file);
        assert_eq!(
            channel.queue(request, &[], &attached, false),
            Err(Errno::BADF)
        );
    }
}
