//! What the service thread does to keep a borrowed stream within the host's rules.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::driver::{AnyPath, Stream};
use super::parked::Parked;
use crate::fd::Direction;
use crate::handover::{Doubt, Event, Refusal};
use crate::host::{NOT_ADMITTED, RULES_CHANGED};
use crate::socket::ban;
use crate::sys::clock::Moment;
use crate::sys::poll::PEER_SHUT_DOWN;

const IDLE_AFTER: Duration = Duration::from_secs(2);

impl Stream {
    /// Called when the rules or the guardian may have changed.
    pub(in crate::socket) fn obey(&mut self) {
        match &self.path {
            _ if self.is_active() && self.admission.is_outdated() => self.bar(RULES_CHANGED),
            AnyPath::Nic(path) if path.has_lost_guardian() => {
                self.leave(crate::guardian::AWAITING_GUARDIAN)
            }
            _ => {}
        }
    }

    /// An operator can end the parked socket, which a program that never waits would not notice.
    pub fn look_for_kill(&self) {
        if self.connection().is_some() && Parked::is_broken(self.base.kernel()) {
            (self.base.link()).inspect(|link| link.note_kernel_events(PEER_SHUT_DOWN));
        }
    }

    fn bar(&mut self, refusal: Refusal) {
        if let AnyPath::Nic(path) = &mut self.path {
            path.is_barred = true;
        }
        self.leave(refusal);
    }

    /// A flow that runs on a NIC ring may have to wait for a route.
    fn leave(&mut self, refusal: Refusal) {
        match self.connection() {
            _ if self.handover.is_leaving() && !self.handover.is_in_transit() => {}
            Some(_) if !self.handover.is_in_transit() => self.run(Event::RingEnded(refusal)),
            _ => self.give_back(refusal.into()),
        }
    }

    /// Called now and then. If a probe is due, it says whether the flow may be given back as idle.
    pub(in crate::socket) fn review(&mut self, now: Moment) -> Option<bool> {
        if let AnyPath::Nic(path) = &mut self.path {
            let lapse = path
                .pass
                .renew(true, now)
                .err()
                .filter(|_| path.connection().is_some())?;
            path.doubt = path.doubt.max(Some(Doubt::Rules));
            self.bar(if lapse == NOT_ADMITTED {
                RULES_CHANGED
            } else {
                lapse
            });
            return None;
        }
        if self.awaits_proof() {
            return Some(false);
        }
        (self.is_probed() && self.admission.is_probe_due(now)).then(|| {
            self.sample(now);
            !self.base.wishes.is_eager
                && ([Direction::Receive, Direction::Send].into_iter())
                    .all(|way| self.meter.history.idle(way, now) > IDLE_AFTER)
        })
    }

    /// An eager flow may stay silent, so a probe has to show that the host's rules let it pass. After
    /// one that is lost, more would add up to the end of the connection.
    fn awaits_proof(&self) -> bool {
        let has_lost_none =
            || (self.base.kernel().tcp_info()).is_ok_and(|it| it.unanswered_probes() == 0);
        self.base.is_hurried()
            && self.admission.is_refused
            && !self.is_active()
            && self.may_probe_unborrowed()
            && (self.admission.is_probing() || has_lost_none())
    }

    /// Another holder would see the probe's options, or keep them after our exit.
    fn may_probe_unborrowed(&self) -> bool {
        !ban::IS_EXITING.load(SeqCst) && self.base.check_sole_user().is_ok()
    }

    pub(super) fn follow_starvation(&mut self) {
        let Some(mut starvation) = self.starvation.take() else {
            return;
        };
        let may_be_probed = !self.is_active() && self.may_probe_unborrowed();
        let next = starvation.follow(&self.base, &mut self.admission, may_be_probed);
        self.base.wake_by(next, Moment::now());
        self.starvation = next.map(|_| starvation);
    }

    fn is_probed(&self) -> bool {
        self.base.is_borrowed() && !self.is_on_nic() && !self.handover.is_leaving()
    }

    /// Takes a probe one step further. Once it needs no other, says whether the flow may stay.
    pub(in crate::socket) fn probe(&mut self, now: Moment) -> Option<bool> {
        if self.awaits_proof() {
            return self.admission.probe(self.base.kernel(), now);
        }
        if !self.is_probed() {
            self.end_probe();
            // The give-back may have cut short a probe that is lost.
            return Some(false);
        }
        let passes = self.admission.probe(self.base.kernel(), now);
        if passes == Some(false) {
            self.leave(NOT_ADMITTED);
        }
        passes
    }

    /// Returns when to go on. A flow that is borrowed again has had an answer.
    pub(in crate::socket) fn mend_lost_probe(&mut self, now: Moment) -> Option<Duration> {
        (!self.is_probed() && !self.is_on_nic()).then_some(())?;
        if !self.may_probe_unborrowed() {
            self.end_probe();
            return None;
        }
        self.admission.mend(self.base.kernel(), now)
    }
}
