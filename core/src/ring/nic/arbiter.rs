//! Arbitration between the two ways on which a group's datagram reaches one socket.
//!
//! The NIC's **copy** is fast. The **original** goes through the kernel and the socket's filter, and
//! is the truth: it has passed the host's rules, and fragments have only that. A copy is delivered
//! in place of its original only while the kernel is seen to deliver its sender's datagrams unchanged,
//! and none of them is still to come.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::proto::tcp::Micros;
use crate::ring::bpf::debts::{DEBT_LIFETIME, Debt, Debts};

/// An original that is later than this may have been stopped, so further copies wait for theirs.
const USUAL_LAG: Micros = 20_000;
/// After this an original is no longer waited for, and is left to its debt.
pub const LONGEST_LAG: Micros = 100_000;
/// How long a sender's copies count after its last original, where nobody watches the host's rules.
const UNWATCHED_TRUST: Micros = 1_500_000;
/// A sender's place can go to another after this long.
const SILENCE: Micros = 1_000_000;
const MOST_SENDERS: usize = 32;
/// A kernel that lags further has filled its own receive queue.
const MOST_PENDING: usize = 4096;
const MOST_OVERTAKEN: usize = 32;
const MOST_AHEAD: usize = 8192;

/// One arrival of a datagram.
#[derive(Clone, Copy)]
pub struct Sighting {
    /// Equal ones are taken for equal datagrams.
    pub fingerprint: u64,
    /// Its TTL and TOS, which the host's rules may rewrite.
    pub marks: [u8; 2],
    pub hardware_time: u64,
    pub time: Micros,
}

/// What all of a ring's arbiters share.
#[derive(Default)]
pub struct Conditions {
    /// The ring buffer's count. After another, originals go past the filter.
    pub overflows: u64,
    /// Rises whenever the device may have dropped copies.
    pub gaps: u64,
    /// Without them the device gives no copies.
    pub debts: Option<Arc<Debts>>,
}

struct Pending {
    copy: Sighting,
    is_delivered: bool,
}

/// One sender's datagrams, which both ways keep in order.
#[derive(Default)]
struct Line {
    /// Copies whose originals have yet to come. The delivered ones are first.
    pending: VecDeque<Pending>,
    /// So many of those may lie before a datagram that is not among them, and confirm nothing.
    doubtful: usize,
    /// As [`Conditions::gaps`] stood at its last copy.
    gaps: u64,
    /// Delivered copies whose originals the kernel has dropped or reordered, and when that showed.
    overtaken: VecDeque<(u64, Micros)>,
    /// How many delivered originals have each fingerprint, and may yet be followed by their copies.
    ahead: FxHashMap<u64, u32>,
    /// When an original last matched its copy, unless one has come without since.
    confirmed: Option<Micros>,
    heard: Micros,
}

impl Line {
    fn doubt(&mut self) {
        (self.confirmed, self.doubtful) = (None, self.pending.len());
    }

    fn admits_copy(
        &mut self,
        copy: Sighting,
        trust: Micros,
        gaps: u64,
        incur_debt: impl FnOnce() -> bool,
    ) -> bool {
        if std::mem::replace(&mut self.gaps, gaps) != gaps {
            self.doubt();
        }
        if let Some(count) = self.ahead.get_mut(&copy.fingerprint) {
            *count -= 1;
            if *count == 0 {
                self.ahead.remove(&copy.fingerprint);
            }
            // It may be a later datagram's, which is only like that one.
            self.doubt();
            return false;
        }
        let is_within = |since: Micros, limit| copy.time.saturating_sub(since) < limit;
        let is_delivered = self.confirmed.is_some_and(|time| is_within(time, trust))
            && self.pending.len() < MOST_PENDING
            && (self.pending.front()).is_none_or(|first| is_within(first.copy.time, USUAL_LAG))
            && self.pending.back().is_none_or(|last| last.is_delivered)
            && incur_debt();
        // The newest has to be known, or a later copy could overtake its original.
        self.pending.truncate(MOST_PENDING);
        self.pending.push_back(Pending { copy, is_delivered });
        is_delivered
    }

    fn admits_original(&mut self, original: &mut Sighting) -> bool {
        let fingerprint = original.fingerprint;
        let is_its_copy = |pending: &Pending| pending.copy.fingerprint == fingerprint;
        let Some(position) = self.pending.iter().position(is_its_copy) else {
            return self.admits_stray(original);
        };
        let skipped = self.pending.drain(..position);
        (self.overtaken).extend(skipped.filter_map(|it| {
            it.is_delivered
                .then_some((it.copy.fingerprint, original.time))
        }));
        (self.overtaken).drain(..self.overtaken.len().saturating_sub(MOST_OVERTAKEN));
        let Pending { copy, is_delivered } = self.pending.pop_front().expect("just found");
        let confirms = position >= self.doubtful && copy.marks == original.marks;
        self.confirmed = confirms.then_some(original.time);
        self.doubtful = self.doubtful.saturating_sub(position + 1);
        original.hardware_time = copy.hardware_time;
        if is_delivered {
            self.ahead.clear();
        }
        !is_delivered
    }

    /// An original that has no pending copy.
    #[cold]
    fn admits_stray(
        &mut self,
        &Sighting {
            fingerprint, time, ..
        }: &Sighting,
    ) -> bool {
        (self.overtaken).retain(|&(_, since)| time.saturating_sub(since) < LONGEST_LAG);
        if let Some(position) = self.overtaken.iter().position(|&(it, _)| it == fingerprint) {
            self.overtaken.remove(position);
            return false;
        }
        if self.ahead.len() >= MOST_AHEAD {
            self.ahead.clear();
        }
        *self.ahead.entry(fingerprint).or_default() += 1;
        self.confirmed = None;
        true
    }

    /// When the last copy was delivered whose original has yet to come.
    fn owed_since(&self) -> Option<Micros> {
        let last = self.pending.iter().rfind(|pending| pending.is_delivered);
        last.map(|pending| pending.copy.time)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// A copy's original may have gone past the filter.
    Waiting,
    /// With [`Conditions::overflows`] as it stood.
    Running(u64),
    Stopped,
}

pub struct Arbiter {
    /// Its cookie.
    socket: u64,
    /// When an original last failed to come in its turn.
    last_skip: Option<Micros>,
    phase: Phase,
    trust: Micros,
    lines: FxHashMap<SocketAddr, Line>,
}

impl Arbiter {
    /// `is_watched` if the socket is given back whenever the host's rules change.
    pub fn new(socket: u64, is_watched: bool) -> Self {
        Self {
            socket,
            last_skip: None,
            phase: Phase::Waiting,
            trust: if is_watched {
                Micros::MAX
            } else {
                UNWATCHED_TRUST
            },
            lines: FxHashMap::default(),
        }
    }

    /// Called once every further copy has an original that meets the filter.
    pub fn start(&mut self, overflows: u64) {
        if self.phase == Phase::Waiting {
            self.phase = Phase::Running(overflows);
        }
    }

    /// No further copy is delivered.
    pub fn stop(&mut self) {
        self.phase = Phase::Stopped;
    }

    /// Lets [`Self::start`] follow a stop, and says whether there was one.
    pub fn resume(&mut self) -> bool {
        let was_stopped = self.phase == Phase::Stopped;
        if was_stopped {
            self.phase = Phase::Waiting;
            self.lines.values_mut().for_each(Line::doubt);
        }
        was_stopped
    }

    /// Whether the filter has yet to catch the original of a copy that has been delivered.
    pub fn is_owed(&self, now: Micros) -> bool {
        let mut times = self.lines.values().filter_map(Line::owed_since);
        times.any(|since| now.saturating_sub(since) < LONGEST_LAG)
    }

    /// Whether any may still come, however late or out of its turn.
    pub fn has_debts(&self, now: Micros) -> bool {
        let times = self.lines.values().filter_map(Line::owed_since);
        (times.chain(self.last_skip))
            .any(|since| now.saturating_sub(since) < DEBT_LIFETIME.as_micros() as Micros)
    }

    /// Says whether to deliver it.
    pub fn admits_copy(
        &mut self,
        sender: SocketAddr,
        copy: Sighting,
        conditions: &Conditions,
    ) -> bool {
        let (trust, debt) = (self.trust, Debt::new(self.socket, copy.fingerprint));
        let incur = || (conditions.debts.as_ref()).is_some_and(|it| it.incur(debt, copy.time));
        self.phase == Phase::Running(conditions.overflows)
            && (self.line(sender, copy.time))
                .is_some_and(|line| line.admits_copy(copy, trust, conditions.gaps, incur))
    }

    /// Says whether to deliver it. It gets its copy's hardware time.
    pub fn admits_original(
        &mut self,
        sender: SocketAddr,
        original: &mut Sighting,
        conditions: &Conditions,
    ) -> bool {
        // After a stop, originals may still be owed.
        let is_new = self.phase == Phase::Waiting && !self.lines.contains_key(&sender)
            || (self.line(sender, original.time)).is_none_or(|line| line.admits_original(original));
        let line = self.lines.get(&sender);
        let skip = line.and_then(|line| line.overtaken.back());
        self.last_skip = self.last_skip.max(skip.map(|&(_, time)| time));
        // A debt can also be from before a give-back.
        let debt = Debt::new(self.socket, original.fingerprint);
        (conditions.debts.as_ref()).is_none_or(|it| !it.repay(debt, !is_new, original.time))
    }

    fn line(&mut self, sender: SocketAddr, now: Micros) -> Option<&mut Line> {
        if self.lines.len() >= MOST_SENDERS && !self.lines.contains_key(&sender) {
            let is_idle = |_: &_, line: &mut Line| {
                now.saturating_sub(line.heard) > SILENCE && line.owed_since().is_none()
            };
            self.lines.extract_if(is_idle).next()?;
        }
        let line = self.lines.entry(sender).or_default();
        line.heard = now;
        Some(line)
    }
}

#[cfg(test)]
mod tests;
