//! This process's line to whichever guardian it has. One that dies or leaves is replaced.

use std::future::poll_fn;
use std::os::fd::RawFd;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use super::channel::{Channel, Outcome, Phase};
use super::message::{Request, Welcome};
use super::{Tuple, contact};
use crate::handover::{Refusal, Retry};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{Passed, PrivateFd};
use crate::sys::{self, Errno, lock, privilege};
use crate::{config, service};

pub const NO_GUARDIAN: Refusal = Refusal::new(Reason::NoGuardian, Retry::MuchLater);
pub const AWAITING_GUARDIAN: Refusal = Refusal::STARTING;

const SEARCH_GAP: Duration = Duration::from_millis(100);
/// After a guardian that never said welcome.
const START_GAP: Duration = Duration::from_secs(2);
/// How often the service thread moves on requests that nobody awaits.
const BACKGROUND_GAP: Duration = Duration::from_millis(5);

static LINE: PerProcess<Mutex<Line>> = PerProcess::new();

/// Tells a guardian from those that the process had before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuardianId(u64);

/// A guardian that is serving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    pub tenure: GuardianId,
    pub offer: Welcome,
    pub rule_changes: u64,
}

impl Contact {
    /// Whether the same guardian has told of a change of the rules.
    pub fn has_news_since(self, earlier: Self) -> bool {
        self.tenure == earlier.tenure && self.rule_changes != earlier.rule_changes
    }
}

#[derive(Default)]
struct Line {
    channel: Option<Channel>,
    tenure: GuardianId,
    next_search: Moment,
    next_start: Moment,
    has_task: bool,
}

impl Line {
    fn open(&mut self, may_start: bool) {
        let now = Moment::now();
        let may_start = may_start && now >= self.next_start;
        let Some(directory) = (config::current().guardian_dir.as_deref())
            .filter(|_| may_start || now >= self.next_search)
        else {
            return;
        };
        self.next_search = now + SEARCH_GAP;
        let start = |error| {
            self.next_start = now + START_GAP;
            let (program, [ours, theirs]) = (contact::program().ok_or(error)?, contact::pair()?);
            let start = move || {
                let started = contact::start(&program, directory, &[], &theirs);
                started
                    .inspect_err(|error| log::info!("cannot start {program:?}: {error}"))
                    .ok();
                None
            };
            service::schedule(start, Duration::ZERO);
            Ok::<PrivateFd, Errno>(ours)
        };
        let found = contact::knock().or_else(|_| contact::connect(directory));
        if let Ok(socket) = if may_start {
            found.or_else(start)
        } else {
            found
        } {
            (self.channel, self.tenure) =
                (Some(Channel::new(socket)), GuardianId(self.tenure.0 + 1));
        }
    }

    fn phase(&mut self) -> Phase {
        self.channel.as_mut().map_or(Phase::Cut, |channel| {
            let _ = channel.advance();
            channel.phase
        })
    }

    fn contact(&mut self) -> Result<Contact, Refusal> {
        match (self.phase(), &self.channel) {
            (Phase::Serving(offer), Some(channel)) => {
                self.next_start = Moment::default();
                Ok(Contact {
                    tenure: self.tenure,
                    offer,
                    rule_changes: channel.rule_changes,
                })
            }
            (Phase::Opening(until), _) if Moment::now() < until => Err(AWAITING_GUARDIAN),
            _ => Err(NO_GUARDIAN),
        }
    }

    fn queue(
        &mut self,
        tenure: GuardianId,
        request: Request,
        packet: &[u8],
        attached: &[Passed],
        is_awaited: bool,
    ) -> sys::Result<()> {
        let channel =
            (self.channel.as_mut().filter(|_| tenure == self.tenure)).ok_or(Errno::PIPE)?;
        let queued = channel.queue(request, packet, attached, is_awaited);
        if channel.has_unsent() && !std::mem::replace(&mut self.has_task, true) {
            service::schedule(go_on, BACKGROUND_GAP);
        }
        queued
    }
}

fn go_on() -> Option<Duration> {
    let mut line = lock(LINE.get());
    line.phase();
    line.has_task = line.channel.as_ref().is_some_and(Channel::has_unsent);
    line.has_task.then_some(BACKGROUND_GAP)
}

/// Looks for a guardian if there is none. If it `may_start` one, and has the privilege, it does.
pub fn reach(may_start: bool) -> Result<Contact, Refusal> {
    reach_starting_if(|| may_start && privilege::is_network_admin())
}

/// The same for work that takes no privilege. A guardian that is started without it serves only us.
pub fn reach_any() -> Result<Contact, Refusal> {
    reach_starting_if(|| true)
}

fn reach_starting_if(may_start: impl FnOnce() -> bool) -> Result<Contact, Refusal> {
    let mut line = lock(LINE.get());
    if line.phase() == Phase::Cut {
        line.open(may_start());
    }
    line.contact()
}

/// The same without looking for one.
pub fn present() -> Result<Contact, Refusal> {
    lock(LINE.get()).contact()
}

/// The same if it also answers. One that has been stopped would tell of no change.
pub fn responsive() -> Option<Contact> {
    let mut line = lock(LINE.get());
    let contact = line.contact().ok()?;
    line.channel.as_mut()?.beat().then_some(contact)
}

/// Whether [`reach`] could start one.
pub fn could_start() -> bool {
    config::current().guardian_dir.is_some()
        && privilege::is_network_admin()
        && contact::program().is_some()
}

/// How soon [`responsive`] has to be asked again to notice a reply that does not come.
pub fn patience() -> Option<Duration> {
    lock(LINE.get()).channel.as_ref()?.patience(Moment::now())
}

/// Readable when there is news of the guardian.
pub fn descriptor() -> Option<RawFd> {
    let line = lock(LINE.get());
    let channel = line
        .channel
        .as_ref()
        .filter(|channel| channel.phase != Phase::Cut);
    channel.map(Channel::descriptor)
}

/// That of the guardian that it has, or last had.
pub(super) fn latest() -> GuardianId {
    lock(LINE.get()).tenure
}

/// Each of these fails with EPIPE once that guardian is gone.
impl GuardianId {
    /// Queues `request`, and keeps what comes of it for [`Self::outcome`].
    pub fn submit(self, request: Request, packet: &[u8], attached: &[Passed]) -> sys::Result<()> {
        lock(LINE.get()).queue(self, request, packet, attached, true)
    }

    /// The same for a request whose outcome is of no interest.
    pub fn post(self, request: Request, packet: &[u8]) -> sys::Result<()> {
        self.post_with(request, packet, &[])
    }

    pub fn post_with(
        self,
        request: Request,
        packet: &[u8],
        attached: &[Passed],
    ) -> sys::Result<()> {
        lock(LINE.get()).queue(self, request, packet, attached, false)
    }

    fn with_channel<T>(self, call: impl FnOnce(&mut Channel) -> T) -> Option<T> {
        let line = &mut *lock(LINE.get());
        line.channel
            .as_mut()
            .filter(|_| self == line.tenure)
            .map(call)
    }

    /// What has come of the requests for `tuple`, or the first failure.
    pub async fn outcome(self, tuple: Tuple) -> Outcome {
        let collect = |channel: &mut Channel| channel.collect((tuple, None));
        let gone = || Poll::Ready(Some(Err(Errno::PIPE.into())));
        let outcome = poll_fn(|_| self.with_channel(collect).unwrap_or_else(gone)).await;
        outcome.unwrap_or_else(|| Ok(Default::default()))
    }

    pub async fn ask(self, request: Request, packet: &[u8], attached: &[Passed]) -> Outcome {
        self.submit(request, packet, attached)?;
        self.outcome(request.tuple).await
    }

    /// What has come of a question that was submitted. A change of the host's rules drops the answer.
    pub fn answer(self, request: Request) -> Poll<Option<Outcome>> {
        self.with_channel(|channel| channel.collect((request.tuple, Some(request.order))))
            .unwrap_or(Poll::Ready(Some(Err(Errno::PIPE.into()))))
    }

    /// Asks a question, unless that is under way. A later call gets the answer.
    pub fn inquire(self, request: Request, packet: &[u8]) -> Poll<Outcome> {
        match self.answer(request) {
            Poll::Ready(Some(outcome)) => Poll::Ready(outcome),
            Poll::Pending => Poll::Pending,
            Poll::Ready(None) => match self.submit(request, packet, &[]) {
                Ok(()) | Err(Errno::AGAIN) => Poll::Pending,
                Err(error) => Poll::Ready(Err(error.into())),
            },
        }
    }

    /// Nobody will collect what comes of the requests for `tuple`.
    pub(super) fn forget(self, tuple: Tuple) {
        self.with_channel(|channel| channel.forget(|(known, _)| known == tuple));
    }

    /// Whether that guardian has died.
    pub(super) fn is_cut(self) -> bool {
        let mut line = lock(LINE.get());
        self != line.tenure || line.phase() == Phase::Cut
    }

    /// Whether that guardian has died, or is leaving.
    pub fn is_over(self) -> bool {
        !present().is_ok_and(|contact| contact.tenure == self)
    }
}

/// Waits for a guardian until `limit` has passed.
pub(super) async fn reached(limit: Duration) -> Result<Contact, Refusal> {
    let until = Moment::now() + limit;
    let look = |_: &mut std::task::Context<'_>| match reach(false) {
        Err(refusal) if refusal == AWAITING_GUARDIAN || Moment::now() < until => Poll::Pending,
        outcome => Poll::Ready(outcome),
    };
    poll_fn(look).await
}

/// Lets the caller unlock its socket and sleep.
pub(super) async fn yield_once() {
    let mut is_first = true;
    poll_fn(|_| {
        if std::mem::take(&mut is_first) {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    })
    .await
}
