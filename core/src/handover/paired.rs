//! A flow on the local or the rdma ring, where each direction moves by itself.
//!
//! To switch, a reader invites, and the writer opens its queue after so many bytes of the kernel's.
//! To give back, each writer freezes its reader and writes what is unread to its kernel socket.

use std::time::Duration;

use super::event::{
    Action, Actions, Count, Ending, Event, Inflow, KernelQueues, Outflow, TookBack, View,
};
use super::release::{Refusal, Release, Unread};
use super::settling::Settling;
use super::terms::{FLUSH_LIMIT, POLL_GAP, RECALL_LIMIT, RETURN_LIMIT, Terms};
use crate::shm::{ReaderPhase, WriterPhase};
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// A reader that takes less than this from a full queue within [`Terms::stall`] gains nothing by the ring.
const LEAST_DRAIN: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Rx {
    Kernel,
    /// While the queue has bytes and those before them do not come: our count, and since when.
    Switching {
        gap: Option<(u64, Moment)>,
    },
    Ring,
    /// The partner is writing our unread bytes to its kernel socket.
    Recalled {
        until: Moment,
    },
    /// It has, and `len` bytes are on their way since we had read `from`.
    Arriving {
        from: u64,
        len: u64,
        until: Moment,
    },
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Tx {
    Kernel,
    /// The queue would be open, but each send has found earlier bytes unacknowledged.
    Behind {
        until: Moment,
    },
    /// They would fill a queue, so sends wait for them as they would for room.
    Draining {
        look: Moment,
        until: Moment,
    },
    Ring,
    /// The queue has been full, and `delivered` is what the partner had read at the last check.
    Congested {
        check: Moment,
        delivered: Option<u64>,
    },
    Freezing {
        until: Moment,
    },
    Returning {
        until: Moment,
    },
    /// The last segments before the borrow may still await their ACK, and hold these bytes up.
    Departing {
        until: Moment,
    },
    Closed,
}

impl Tx {
    fn is_unopened(self) -> bool {
        matches!(
            self,
            Self::Kernel | Self::Behind { .. } | Self::Draining { .. }
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Leaving {
    settling: Settling,
    last_look: Moment,
    /// The partner's last word is overdue: it has frozen bytes, or the kernel socket has later ones.
    is_word_due: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Paired {
    terms: &'static Terms,
    rx: Rx,
    tx: Tx,
    leaving: Option<Leaving>,
    /// What the partner had read when the program last asked, and since when.
    awaited: Option<(Option<u64>, Moment)>,
}

impl Paired {
    pub fn new(terms: &'static Terms) -> Self {
        Self {
            terms,
            rx: Rx::Kernel,
            tx: Tx::Kernel,
            leaving: None,
            awaited: None,
        }
    }

    /// Returns why the borrow has ended, once it has.
    pub fn on(
        &mut self,
        event: Event,
        view: &View,
        now: Moment,
        out: &mut Actions,
    ) -> Option<Refusal> {
        if matches!(self.rx, Rx::Switching { .. }) && view.missing() == Some(0) {
            self.rx = Rx::Ring;
        }
        // What the partner has done explains what the kernel socket shows, but not what we are asked.
        let asked = matches!(event, Event::GiveBack(_));
        let mut causes = [self.follow_partner(view, now), self.judge(event, view, now)];
        if asked {
            causes.reverse();
        }
        for release in causes.into_iter().flatten() {
            self.leave(release, view, now, out);
        }
        if self.leaving.is_none() {
            self.switch(event, view, now, out);
            return None;
        }
        self.close_sending(event, view, now, out);
        // Whatever these actions bring is part of the next view.
        if !out.is_empty() {
            out.extend((out[..] == [Action::KeepUnread]).then_some(Action::Look));
            return None;
        }
        self.close_receiving(event, view, now, out);
        let is_over = (self.rx, self.tx) == (Rx::Done, Tx::Closed);
        let leaving = self.leaving.as_mut()?;
        leaving.last_look = now;
        is_over.then(|| leaving.settling.release.refusal())
    }

    fn follow_partner(&mut self, view: &View, now: Moment) -> Option<Release> {
        let partner = &view.partner;
        let reason = match self.tx {
            _ if self.leaving.is_some() => return None,
            _ if partner.reading >= ReaderPhase::Stopped
                || partner.writing >= WriterPhase::TakingBack
                || partner.reading == ReaderPhase::OnKernel && self.tx != Tx::Kernel =>
            {
                partner.failure.unwrap_or(Reason::PeerGaveBack)
            }
            _ if partner.is_gone => Reason::PeerDied,
            _ if self.rx == Rx::Kernel && partner.unread > 0 => {
                return Some(Release::for_now(Reason::PartnerRefused, Unread::Reset));
            }
            Tx::Draining { until, .. } if now >= until => Reason::SlowReader,
            Tx::Congested { check, delivered } if now >= check => {
                let is_little = |(now, before): (u64, u64)| now.wrapping_sub(before) < LEAST_DRAIN;
                let has_stalled = partner.delivered.is_none()
                    || partner.delivered.zip(delivered).is_some_and(is_little);
                self.tx = match partner.is_writable {
                    true => Tx::Ring,
                    false => Tx::Congested {
                        check: now + self.terms.stall,
                        delivered: partner.delivered,
                    },
                };
                (has_stalled && !partner.is_writable).then_some(Reason::SlowReader)?
            }
            _ => return None,
        };
        Some(Release::for_now(reason, Unread::Keep))
    }

    /// The give-back that an event calls for.
    fn judge(&mut self, event: Event, view: &View, now: Moment) -> Option<Release> {
        let partner = &view.partner;
        // Over a network, bytes that are taken back can overtake the word of it.
        let is_unseen = event == Event::KernelReadable
            && partner.writing == WriterPhase::Open
            && !(partner.is_gone || self.terms.may_leave_bytes)
            || partner.has_unseen_bytes;
        // The word of its switch died with it, and we have read what another holder wrote afterwards.
        let is_overrun = self.terms.may_leave_bytes
            && partner.is_gone
            && partner.unread > 0
            && partner.switch_at.is_some_and(|at| view.kernel_read > at);
        let (reason, unread) = match (event, &mut self.rx) {
            (_, Rx::Switching { .. } | Rx::Ring) if is_overrun => (Reason::PeerDied, Unread::Reset),
            (Event::GiveBack(release), _) => return Some(release),
            (_, Rx::Ring) if is_unseen && !partner.is_order_known => {
                (Reason::UnseenBytes, Unread::Reset)
            }
            (Event::KernelQueues(kernel), Rx::Switching { .. } | Rx::Ring)
                if partner.is_uncounted && Some(kernel.unread) > view.missing() =>
            {
                (Reason::UnseenBytes, Unread::Reset)
            }
            (Event::Neglected(_), _) => (Reason::Unread, Unread::Keep),
            // On Linux the peer's kernel would have taken them, whatever its program does.
            (Event::OutputAwaited, _) => {
                let same = self
                    .awaited
                    .filter(|(known, _)| *known == partner.delivered);
                let (_, since) = *self
                    .awaited
                    .insert(same.unwrap_or((partner.delivered, now)));
                (now - since >= self.terms.stall).then_some((Reason::SlowReader, Unread::Keep))?
            }
            (Event::Unacknowledged, _) if matches!(self.tx, Tx::Behind { until } if now >= until) => {
                (Reason::SlowReader, Unread::Keep)
            }
            (Event::ReadsCounted(Count::Differs) | Event::WritesCounted(Count::Differs), _) => {
                return Some(Release::for_good(Reason::UnseenBytes, Unread::Keep));
            }
            (Event::KernelTrouble(reason), _) => (reason, Unread::Keep),
            (Event::KernelReadable, Rx::Ring) => (Reason::KernelBytes, Unread::Keep),
            (Event::Recalled, Rx::Switching { .. } | Rx::Ring) => {
                let until = now + RECALL_LIMIT;
                self.rx = Rx::Recalled { until };
                (Reason::PeerGaveBack, Unread::Keep)
            }
            // Nothing can come now that would let a reader reach the ring.
            (Event::EndOfFile, Rx::Switching { .. }) if partner.unread > 0 => {
                (Reason::Closing, Unread::Reset)
            }
            (Event::EndOfFile, _) => (Reason::Closing, Unread::Keep),
            // The partner may have lied about its switch, and then the gap never closes.
            (Event::KernelDry, Rx::Switching { gap }) if partner.unread > 0 => {
                let since = gap.filter(|gap| gap.0 == view.kernel_read);
                let (_, since) = *gap.insert(since.unwrap_or((view.kernel_read, now)));
                match self.leaving {
                    None if now - since > FLUSH_LIMIT => {
                        *gap = None;
                        (Reason::KernelBytes, Unread::Keep)
                    }
                    Some(_) if now - since > self.terms.gap => {
                        (Reason::PartnerRefused, Unread::Reset)
                    }
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(Release::for_now(reason, unread))
    }

    /// Begins the give-back, or asks more of the one that is under way.
    fn leave(&mut self, release: Release, view: &View, now: Moment, out: &mut Actions) {
        let leaving = self.leaving.get_or_insert(Leaving {
            settling: Settling::new(release),
            last_look: now,
            is_word_due: false,
        });
        leaving.settling.ask(release);
        // Before it is asked, or it might freeze them with nobody waiting for the outcome.
        if (release.unread, self.unread()) == (Unread::Claim, Unread::Claim)
            && view.partner.is_unresponsive()
        {
            out.push(Action::KeepUnread);
        }
        if release.unread == Unread::Reset {
            (self.rx, self.tx) = (Rx::Done, Tx::Closed);
            let discard = Action::Close(ReaderPhase::Discarding);
            out.extend([Action::Reset, discard, Action::Look]);
        }
    }

    /// A direction switches once no thread would miss that, and our count is the kernel's.
    fn switch(&mut self, event: Event, view: &View, now: Moment, out: &mut Actions) {
        let may_invite = self.rx == Rx::Kernel
            && !view.has_kernel_readers
            && !view.has_kernel_registrations
            && !view.may_wait_unseen;
        let may_open = self.tx.is_unopened()
            && !view.has_kernel_writers
            && view.partner.reading == ReaderPhase::Inviting;
        match event {
            Event::Call | Event::Lifted => {
                out.extend(may_invite.then_some(Action::CountReads));
                out.extend((may_open && event == Event::Call).then_some(Action::CountWrites));
            }
            Event::Look => {
                if let Tx::Draining { look, .. } = &mut self.tx {
                    *look = now + POLL_GAP;
                    out.extend(may_open.then_some(Action::CountWrites));
                }
            }
            Event::Unacknowledged if self.tx == Tx::Kernel => {
                let until = now + FLUSH_LIMIT;
                self.tx = Tx::Behind { until };
            }
            // Only the kernel's EAGAIN would end a wait that we cannot see.
            Event::Congested if self.is_behind() && !view.may_wait_unseen => {
                let (look, until) = (now + POLL_GAP, now + 2 * self.terms.stall);
                self.tx = Tx::Draining { look, until };
            }
            Event::ReadsCounted(Count::Agrees) if may_invite => {
                self.rx = Rx::Switching { gap: None };
                out.push(Action::Invite);
            }
            Event::WritesCounted(Count::Agrees) if may_open => {
                self.tx = Tx::Ring;
                out.push(Action::Open);
            }
            Event::Congested if self.tx == Tx::Ring => {
                let (check, delivered) = (now + self.terms.stall, None);
                self.tx = Tx::Congested { check, delivered };
            }
            _ => {}
        }
    }

    fn close_sending(&mut self, event: Event, view: &View, now: Moment, out: &mut Actions) {
        let (partner, terms) = (&view.partner, self.terms);
        match (self.tx, event) {
            (Tx::Closed, _) => return,
            // With no socket to write to, the partner reads on from the ring.
            (Tx::Ring | Tx::Congested { .. } | Tx::Freezing { .. }, _)
                if view.is_lost || partner.reading == ReaderPhase::Discarding => {}
            (Tx::Ring | Tx::Congested { .. }, _) => {
                let until = now + terms.freeze;
                self.tx = Tx::Freezing { until };
                let ending = match self.unread() {
                    Unread::Leave | Unread::Close => Ending::Close,
                    Unread::Discard => Ending::Reset,
                    _ => Ending::None,
                };
                return out.extend([Action::Freeze(ending), Action::Look]);
            }
            (Tx::Freezing { until }, _) => {
                match partner.owes_answer && !partner.is_silent {
                    true if now < until => return,
                    true => out.push(Action::NoteSilence),
                    false => {}
                }
                let until = now + RETURN_LIMIT;
                self.tx = Tx::Returning { until };
                return out.push(Action::TakeBack);
            }
            (Tx::Returning { until }, Event::TookBack(outcome)) => match outcome {
                TookBack::Part if now < until => return,
                TookBack::AwaitingGuardian | TookBack::Stranded => return,
                TookBack::Part | TookBack::Failed => out.push(Action::Reset),
                TookBack::All if !terms.departure.is_zero() && !partner.is_overdrawn => {
                    let until = now + terms.departure;
                    self.tx = Tx::Departing { until };
                    return out.push(Action::AskDeparture);
                }
                TookBack::All | TookBack::Nothing => {}
            },
            (Tx::Returning { .. } | Tx::Departing { .. }, Event::KernelQueues(_)) => return,
            (Tx::Returning { .. }, _) => return out.push(Action::TakeBack),
            (Tx::Departing { until }, Event::Departed(false)) if now < until => return,
            (Tx::Departing { .. }, Event::Departed(_)) => {}
            (Tx::Kernel | Tx::Behind { .. } | Tx::Draining { .. }, _) => {}
            (Tx::Departing { .. }, _) => return out.push(Action::AskDeparture),
        }
        self.tx = Tx::Closed;
        out.extend([Action::Close(ReaderPhase::Stopped), Action::Look]);
    }

    fn close_receiving(&mut self, event: Event, view: &View, now: Moment, out: &mut Actions) {
        let partner = &view.partner;
        let on_ring = matches!(self.rx, Rx::Switching { .. } | Rx::Ring);
        let is_in_doubt = partner.has_loss || partner.is_uncounted;
        let needs_kernel = on_ring && (is_in_doubt || partner.may_add && partner.unread == 0)
            || matches!(self.rx, Rx::Arriving { .. });
        match event {
            Event::KernelQueues(kernel) => self.drain(view, kernel, now, out),
            Event::Refilled(_) if needs_kernel => {}
            _ if needs_kernel => return out.push(Action::AskKernelQueues),
            _ => self.drain(view, KernelQueues::default(), now, out),
        }
        let inflow = self.inflow();
        if let (Tx::Closed, Some(leaving)) = (self.tx, &mut self.leaving)
            && self.rx != Rx::Done
            && (leaving.settling).on(event, view, (inflow, self.terms), now, out)
        {
            self.rx = Rx::Done;
        }
    }

    /// Follows the partner's bytes until the kernel socket has all that are left.
    fn drain(&mut self, view: &View, kernel: KernelQueues, now: Moment, out: &mut Actions) {
        let partner = &view.partner;
        let has_only_an_error = kernel.has_error && kernel.unread == 0;
        let has_closed = partner.has_closed();
        if matches!(self.rx, Rx::Switching { .. } | Rx::Ring) {
            // What the kernel socket holds may repeat the ring's bytes, or follow missing ones.
            if partner.has_loss && !has_only_an_error {
                out.push(Action::Reset);
            }
            let is_cut_off = partner.has_loss && view.missing().is_some_and(|missing| missing > 0);
            // A writer looks at our phase after each send, so it takes back whatever comes later.
            let is_final = match partner.may_add {
                true => has_only_an_error,
                // Bytes that went round the ring may be on their way until then.
                false if partner.is_uncounted && !partner.has_loss => kernel.has_ended,
                false => self.tx == Tx::Closed || has_closed || partner.writing > WriterPhase::Open,
            };
            if is_cut_off || partner.unread == 0 && is_final {
                // An error that came after a FIN would read as a clean end.
                let is_in_doubt = has_only_an_error && (partner.has_loss || partner.may_add);
                out.extend(is_in_doubt.then_some(Action::Reset));
                out.extend(partner.has_loss.then_some(Action::ReportReset));
                self.rx = match partner.recalled == 0 || partner.has_loss || partner.may_add {
                    true => Rx::Done,
                    false => Rx::Recalled {
                        until: now + RECALL_LIMIT,
                    },
                };
            } else if let Some(leaving) = &mut self.leaving {
                let is_next = self.rx == Rx::Ring || kernel.unread == 0;
                let has_news = is_next && (kernel.unread > 0 || kernel.has_ended);
                leaving.is_word_due = partner.unread == 0 && (partner.recalled > 0 || has_news);
            }
        }
        self.rx = match self.rx {
            Rx::Kernel => Rx::Done,
            Rx::Recalled { .. } if has_closed && !self.terms.arrival.is_zero() => Rx::Arriving {
                from: view.kernel_read,
                len: partner.recalled,
                until: now + self.terms.arrival,
            },
            Rx::Recalled { until } if has_closed || now >= until => Rx::Done,
            Rx::Arriving { from, len, until } => {
                let arrived = view.kernel_read.wrapping_sub(from) + kernel.unread;
                let is_over = arrived >= len.min(kernel.room) || kernel.has_ended || now >= until;
                if is_over { Rx::Done } else { self.rx }
            }
            other => other,
        };
    }

    fn unread(&self) -> Unread {
        (self.leaving).map_or(Unread::Keep, |leaving| leaving.settling.release.unread)
    }

    pub fn deadline(&self) -> Option<Moment> {
        let poll = self.leaving.map(|leaving| leaving.last_look + POLL_GAP);
        let sending = match self.tx {
            Tx::Congested { check, .. } | Tx::Draining { look: check, .. } => Some(check),
            Tx::Freezing { until } => Some(until),
            Tx::Returning { .. } | Tx::Departing { .. } => poll,
            Tx::Kernel | Tx::Behind { .. } | Tx::Ring | Tx::Closed => None,
        };
        let receiving = match self.rx {
            Rx::Recalled { until } => Some(until),
            Rx::Arriving { .. } => poll,
            _ => None,
        };
        let waiting = self
            .leaving
            .and_then(|leaving| leaving.settling.deadline(poll));
        [sending, receiving, waiting].into_iter().flatten().min()
    }

    #[inline]
    pub fn inflow(&self) -> Inflow {
        match self.rx {
            Rx::Kernel | Rx::Done => Inflow::Kernel,
            Rx::Switching { .. } => Inflow::Switching,
            Rx::Ring => Inflow::Ring,
            Rx::Recalled { .. } | Rx::Arriving { .. } => Inflow::Returning,
        }
    }

    #[inline]
    pub fn outflow(&self) -> Outflow {
        match self.tx {
            Tx::Kernel | Tx::Behind { .. } | Tx::Departing { .. } | Tx::Closed => Outflow::Kernel,
            Tx::Ring | Tx::Congested { .. } => Outflow::Ring,
            Tx::Draining { .. } | Tx::Freezing { .. } | Tx::Returning { .. } => Outflow::Held,
        }
    }

    #[inline]
    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    pub fn is_settling(&self) -> bool {
        (self.leaving).is_some_and(|leaving| self.tx != Tx::Closed || leaving.settling.is_awaited())
    }

    pub fn owes_other_reader(&self) -> bool {
        self.unread() == Unread::HandOver && matches!(self.rx, Rx::Switching { .. } | Rx::Ring)
    }

    #[inline]
    pub fn heeds_congestion(&self) -> bool {
        matches!(self.tx, Tx::Ring)
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        matches!(self.tx, Tx::Behind { .. })
    }

    pub fn grace(&self) -> Option<Duration> {
        let is_word_due = self.leaving?.is_word_due && self.inflow() != Inflow::Kernel;
        match self.tx {
            Tx::Freezing { .. } => Some(self.terms.freeze),
            _ => (is_word_due || self.inflow() == Inflow::Returning).then_some(RECALL_LIMIT),
        }
    }

    pub fn readable(&self, in_kernel: u64, view: &View) -> u64 {
        match (self.inflow(), view.missing()) {
            (Inflow::Kernel | Inflow::Returning, _) => in_kernel,
            // No read gets across a gap.
            (_, Some(missing)) if missing > in_kernel => in_kernel,
            _ => in_kernel + view.partner.unread,
        }
    }
}
