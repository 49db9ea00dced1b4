//! The finding that a flow may go on a ring under the present rules, and how long that holds.

use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use rustc_hash::FxHashSet;
use zerocopy::IntoBytes;

use super::answers;
use super::examiner::{Examiner, Marks, NOT_ADMITTED};
use super::watch::Rules;
use crate::guardian::message::{Order, Request};
use crate::guardian::{self, Tuple};
use crate::handover::{Refusal, Retry, Sight};
use crate::proto::FlowKey;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::filters::conntrack::{self, Entry};
use crate::sys::per_process::PerProcess;
use crate::sys::{lock, privilege};

/// With the service thread's rounds, a rule that nobody is told of takes effect within 2 s.
pub const UNSEEN_LIFETIME: Duration = Duration::from_millis(1400);
/// If we cannot renew a tracking entry, the kernel has to carry a packet well within its usual 30 s.
const UNKEPT_LIFETIME: Duration = Duration::from_secs(10);

/// With the generation that its findings are of.
static EXAMINER: PerProcess<Mutex<(u64, Examiner)>> = PerProcess::new();

/// Closes the taps that are idle, or all.
pub fn close_taps(only_idle: bool) {
    let close = lock(EXAMINER.get()).1.close_taps(only_idle);
    close();
}

/// What is still to be shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inquiry {
    /// Only that the flow is neither translated nor wrapped, as far as this process can tell.
    Delivered,
    /// Also that it leaves this interface as it is.
    Leaving(u32, Marks),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Term {
    /// Until the rules change.
    Standing,
    Until(Moment),
    /// While the flow's tracking entry is renewed at these times.
    Tracked {
        entry: Entry,
        next: Moment,
    },
    /// It has lapsed: the peer's entry was deleted, and one of our packets has made another.
    Remade,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    tuple: Tuple,
    term: Term,
    has_entry: bool,
    /// Nobody could look at tracking or at IPsec's policies.
    pub is_unexamined: bool,
}

impl Pass {
    /// Fails with [`Reason::NotAdmitted`] while it has to be asked again, after the kernel has carried more.
    pub fn obtain(key: &FlowKey, inquiry: Inquiry, rules: Rules) -> Result<Self, Refusal> {
        let (tuple, now) = (Tuple::of(key).ok_or(NOT_ADMITTED)?, Moment::now());
        let (is_filtered, is_admin) = (rules.sight != Sight::Open, privilege::is_network_admin());
        let lender = (!is_admin).then(guardian::lender).flatten();
        let entry = if let Some(lender) = lender {
            let request = match inquiry {
                _ if !is_filtered => Request::new(Order::Keep, tuple),
                Inquiry::Delivered => Request::new(Order::Prove, tuple),
                Inquiry::Leaving(interface, _) => Request {
                    interface,
                    ..Request::new(Order::ProveSending, tuple)
                },
            };
            let marks = match &inquiry {
                Inquiry::Leaving(_, marks) if is_filtered => marks.as_bytes(),
                _ => &[],
            };
            let Poll::Ready(answer) = lender.inquire(request, marks) else {
                return Err(NOT_ADMITTED);
            };
            Entry::decode(answer?.value)
        } else {
            let check_policies =
                || (is_admin && is_filtered).then(|| Examiner::check_policies(tuple));
            check_policies().transpose()?;
            let entry = is_admin
                .then(|| Examiner::keep(tuple))
                .transpose()?
                .flatten();
            if is_filtered {
                let (generation, examiner) = &mut *lock(EXAMINER.get());
                if std::mem::replace(generation, rules.generation) != rules.generation {
                    examiner.start_over();
                }
                if let Inquiry::Leaving(interface, marks) = inquiry {
                    examiner.check_departure(tuple, interface, marks)?;
                }
                if is_admin && entry.is_none() {
                    examiner.check_zones(tuple)?;
                }
            }
            entry.inspect(|_| conntrack::provide())
        };
        let is_unexamined = !is_admin && lender.is_none();
        let term = match entry {
            _ if rules.sight == Sight::Unseen => Term::Until(now + UNSEEN_LIFETIME),
            _ if is_unexamined && is_filtered => Term::Until(now + UNKEPT_LIFETIME),
            Some(entry) => Term::tracked(tuple, entry, now),
            None => Term::Standing,
        };
        Ok(Self {
            tuple,
            term,
            has_entry: entry.is_some(),
            is_unexamined,
        })
    }

    /// The kernel has last been seen to carry the flow that long ago.
    pub fn backdate(&mut self, age: Duration) {
        if let Term::Until(end) = &mut self.term {
            *end = end.earlier_by(age);
        }
    }

    /// Called once a connection is off the kernel, whose last segments have changed its entry.
    pub fn mark_entry_again(&self) {
        if self.has_entry {
            let _ = keep(self.tuple);
        }
    }

    /// Whether it holds until the rules change.
    pub fn is_standing(&self) -> bool {
        self.term == Term::Standing
    }

    /// Lapses if it is older than its flow's first answer, and says whether it has.
    pub fn heed_answers(&mut self, answered: &FxHashSet<Tuple>, now: Moment) -> bool {
        let is_older = matches!(self.term, Term::Tracked { entry, .. } if !entry.is_answered);
        let has_lapsed = is_older && answered.contains(&self.tuple);
        if has_lapsed {
            self.term = Term::Until(now);
        }
        has_lapsed
    }

    /// Whether [`Self::renew`] has anything to do.
    pub fn is_due(&self, now: Moment) -> bool {
        matches!(self.term, Term::Until(at) | Term::Tracked { next: at, .. } if now >= at)
    }

    /// After a failure the flow has to be admitted anew. One that has been idle since the last
    /// renewal is left to expire, as it would on the kernel.
    pub fn renew(&mut self, is_busy: bool, now: Moment) -> Result<(), Refusal> {
        match self.term {
            _ if !self.is_due(now) => {}
            Term::Tracked { entry, next }
                if !is_busy && now < next + (entry.timeout - entry.gap()) => {}
            Term::Tracked { entry: known, .. } if is_busy => match keep(self.tuple) {
                Poll::Ready(Ok(Some(entry)))
                    if entry.is_ours && !entry.is_answered && !known.is_ours =>
                {
                    self.term = Term::Remade;
                    return Err(NOT_ADMITTED);
                }
                Poll::Ready(Ok(Some(entry))) if entry.is_answered != known.is_answered => {
                    return Err(NOT_ADMITTED);
                }
                Poll::Ready(Ok(Some(entry))) => self.term = Term::tracked(self.tuple, entry, now),
                Poll::Ready(_) => return Err(Refusal::new(Reason::Tracked, Retry::Soon)),
                Poll::Pending => {}
            },
            _ => return Err(NOT_ADMITTED),
        }
        Ok(())
    }

    /// Called for a lapsed pass once no ring receives its flow. After a deletion Linux might have
    /// let nothing in that the program could answer. So an entry that an answer has made goes too,
    /// and the deletion takes effect now.
    pub fn repeat_deletion(self) {
        if self.term == Term::Remade && privilege::is_network_admin() {
            let _ = conntrack::delete(self.tuple.protocol(), self.tuple.ends());
        }
    }
}

impl Term {
    fn tracked(tuple: Tuple, entry: Entry, now: Moment) -> Self {
        if !entry.is_answered && privilege::is_network_admin() {
            answers::expect_answer(tuple, now);
        }
        let next = now + entry.gap();
        Self::Tracked { entry, next }
    }
}

fn keep(tuple: Tuple) -> Poll<Result<Option<Entry>, Refusal>> {
    match privilege::is_network_admin() {
        true => Poll::Ready(Examiner::keep(tuple)),
        false => {
            let answer = guardian::present()?
                .tenure
                .inquire(Request::new(Order::Keep, tuple), &[]);
            answer.map(|answer| Ok(Entry::decode(answer?.value)))
        }
    }
}
