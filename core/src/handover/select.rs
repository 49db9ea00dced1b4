//! Which ring a TCP flow tries next, and when.

use std::time::Duration;

use super::backoff::Backoff;
use super::release::{Refusal, Retry};
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// A borrow onto a NIC ring and its give-back cost what this many times ACCEL_BORROW_AFTER's
/// default number of calls save.
const NIC_COST: u32 = 8;
const SHORTEST_NIC_PAUSE: u32 = 64;
const LONGEST_NIC_PAUSE: u32 = 1 << 16;
/// A peer that the guardian has not heard from is most likely on another host.
const LONG_LOCAL_PAUSES: std::ops::RangeInclusive<u32> = 8..=1 << 16;
/// An rdma attempt can cost a queue pair, so it is also put off by time.
const SHORTEST_RDMA_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RDMA_DELAY: Duration = Duration::from_secs(64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RingKind {
    Local,
    Rdma,
    Nic,
}

/// The local ring keeps the flow until it rules it out. The others then take turns.
const ORDER: [RingKind; 3] = [RingKind::Local, RingKind::Rdma, RingKind::Nic];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    has_rdma: bool,
    has_nic: bool,
    is_candidate: [bool; ORDER.len()],
    ring: RingKind,
    pub(super) backoff: Backoff,
    nic_pause: u32,
    rdma_delay: Duration,
    rdma_resumes: Moment,
    /// It is shown until rdma pairs, since a NIC ring is only second best.
    rdma_reason: Option<Reason>,
}

impl Selector {
    pub fn new(borrow_after: u32, has_rdma: bool, has_nic: bool) -> Self {
        Self {
            has_rdma,
            has_nic,
            is_candidate: [true, has_rdma, has_nic],
            ring: RingKind::Local,
            backoff: Backoff::after(borrow_after),
            nic_pause: borrow_after.saturating_mul(NIC_COST),
            rdma_delay: Duration::ZERO,
            rdma_resumes: Moment::default(),
            rdma_reason: None,
        }
    }

    pub(super) fn renewed(&self, borrow_after: u32) -> Self {
        Self::new(borrow_after, self.has_rdma, self.has_nic)
    }

    /// A NIC ring is tried at once, and still put off after a give-back.
    pub(super) fn hurry(&mut self) {
        self.nic_pause = 1;
    }

    #[inline]
    pub fn ring(&self) -> RingKind {
        self.ring
    }

    /// Counts a call, and gives the ring to try if an attempt is due.
    pub(super) fn take_turn(&mut self, now: Moment) -> Option<RingKind> {
        let is_due = self.backoff.count_call();
        if is_due && self.ring == RingKind::Rdma && now < self.rdma_resumes {
            self.backoff.put_off(Retry::Later);
            return None;
        }
        is_due.then_some(self.ring)
    }

    pub(super) fn reason_while_pairing(&self, reason: Reason) -> Reason {
        self.rdma_reason.unwrap_or(reason)
    }

    pub(super) fn on_borrowed(&mut self) {
        if self.ring == RingKind::Rdma {
            (self.rdma_reason, self.rdma_delay) = (None, Duration::ZERO);
        }
        self.backoff.put_off(Retry::Soon);
    }

    /// Returns what to show, with [`Retry::Never`] once no ring is left.
    pub(super) fn on_refused(
        &mut self,
        Refusal { reason, retry }: Refusal,
        now: Moment,
    ) -> Refusal {
        let refused = self.ring;
        self.put_off(retry);
        match (refused, retry) {
            (RingKind::Rdma, Retry::Soon) => {
                return Refusal::new(self.reason_while_pairing(reason), retry);
            }
            (_, Retry::Soon | Retry::Never)
            | (RingKind::Local, Retry::Later | Retry::MuchLater) => {
                return Refusal::new(reason, retry);
            }
            (_, Retry::NextRing) => self.is_candidate[refused as usize] = false,
            (RingKind::Rdma, _) => self.note_rdma_failure(reason, retry, now),
            (RingKind::Nic, _) => {}
        }
        let mut in_turn = (1..=ORDER.len()).map(|step| (refused as usize + step) % ORDER.len());
        let Some(next) = in_turn.find(|&index| self.is_candidate[index]) else {
            return Refusal::new(reason, Retry::Never);
        };
        self.ring = ORDER[next];
        match (refused, self.ring) {
            (RingKind::Local, RingKind::Rdma) => self.backoff.wait(0),
            (RingKind::Nic, RingKind::Rdma) => self.backoff.put_off(Retry::Later),
            (RingKind::Local | RingKind::Rdma, RingKind::Nic) => self.backoff.wait(self.nic_pause),
            _ => {}
        }
        let is_new = refused != self.ring;
        let reason = if is_new { Reason::NotBusy } else { reason };
        Refusal::new(self.reason_while_pairing(reason), Retry::Later)
    }

    /// The same for a flow that was on the ring, which keeps its turn.
    pub(super) fn on_given_back(&mut self, refusal: Refusal, now: Moment) -> Refusal {
        match (self.ring, refusal.retry) {
            (_, Retry::NextRing) => return self.on_refused(refusal, now),
            (RingKind::Nic, Retry::Soon | Retry::Later) if self.nic_pause == 0 => {
                self.backoff.wait(0)
            }
            (RingKind::Nic, _) => self.put_off(Retry::MuchLater),
            _ => self.put_off(Retry::Later),
        }
        refusal
    }

    pub(super) fn put_off(&mut self, retry: Retry) {
        match (self.ring, retry) {
            (RingKind::Nic, Retry::MuchLater) => {
                let shortest = self.nic_pause.max(SHORTEST_NIC_PAUSE);
                (self.backoff).double(shortest..=shortest.max(LONGEST_NIC_PAUSE));
            }
            (RingKind::Local, Retry::MuchLater) => self.backoff.double(LONG_LOCAL_PAUSES),
            _ => self.backoff.put_off(retry),
        }
    }

    fn note_rdma_failure(&mut self, reason: Reason, retry: Retry, now: Moment) {
        // A caller with another key is silent most of the time.
        if (self.rdma_reason, reason) != (Some(Reason::RdmaKeyMismatch), Reason::RdmaUnanswered) {
            self.rdma_reason = Some(reason);
        }
        if retry == Retry::MuchLater {
            self.rdma_delay = (2 * self.rdma_delay).clamp(SHORTEST_RDMA_DELAY, LONGEST_RDMA_DELAY);
            self.rdma_resumes = now + self.rdma_delay;
        }
    }
}
