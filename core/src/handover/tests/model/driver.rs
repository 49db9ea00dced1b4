//! One end: a real machine, and a driver after `socket::stream` that can be interrupted anywhere.

use std::ops::Range;

use super::channel::Channel;
use super::heir::refill;
use super::kernel::{Kernel, Received};
use crate::handover::{Action, Count, Ending, Event, Handover, Holding, Inflow, Outflow};
use crate::handover::{Inheritance, Refill, Refusal, Retry, RingKind, Selector, TookBack, View};
use crate::shm::{ReaderPhase, WriterPhase};
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// A piece of a call, which the other end sees as a whole or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Work {
    /// Reads the clock, and reports.
    Run(Event),
    Report(Event),
    Perform(Action),
    WriteBack,
    BeginCall,
    Send,
    ReviewSend,
    Read,
    ReadKernel,
    ReviewDry {
        is_at_end: bool,
    },
    ReadIfMovedOn {
        from_ring: bool,
    },
    /// Waits, unlocked, while the give-back is settling.
    Settle,
    ShutDown,
    Disconnect,
    Close,
    Exit,
}

impl Work {
    /// Whether it runs on from the piece before it. Only an event that is an old reading of the
    /// kernel socket is kept apart from its action.
    pub fn follows_at_once(self, is_rdma: bool) -> bool {
        use Action::*;
        match self {
            Self::Report(event) => !matches!(event, Event::KernelQueues(_)),
            Self::Perform(Freeze(_) | End(_)) => !is_rdma,
            Self::Perform(action) => matches!(
                action,
                Try(_) | Show(_) | CountReads | CountWrites | NoteSilence | ReportReset
            ),
            _ => matches!(self, Self::ReadIfMovedOn { .. } | Self::Settle),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Hash)]
pub enum Process {
    #[default]
    Running,
    Stopped,
    Dead,
}

#[derive(Clone, Hash)]
pub struct End {
    pub handover: Handover,
    pub kernel: Kernel,
    pub process: Process,
    /// A forked child, which only reads.
    pub child: Option<Holding>,
    /// It has the flow's memory, and has yet to find all the partner's bytes on the kernel socket.
    pub heir: Option<Inheritance>,
    pub has_left: bool,
    pub has_yielded: bool,
    kept: Vec<u8>,
    has_frozen: bool,
    has_closed: bool,
    /// The last is next.
    pub work: Vec<Work>,
    run_began: Moment,
    pub has_path: bool,
    pub has_descriptor: bool,
    pub has_event: bool,
    pub is_kernel_only: bool,
    pub is_partner_gone: bool,
    pub is_partner_silent: bool,
    pub is_partner_overdrawn: bool,
    pub is_short_of_memory: bool,
    holds_error: bool,
    /// What is left to write back, and whether a close would reset the connection before that.
    returning: Option<(Range<u8>, bool)>,
    pub sent: u8,
    /// The same, less the byte of a send that has not returned.
    pub accepted: u8,
    pub first_on_ring: u8,
    /// The outcome of a call, for the checker to take.
    pub outcome: Option<Received>,
}

impl End {
    pub fn new(has_rdma: bool) -> Self {
        Self {
            handover: Handover::new(Selector::new(0, has_rdma, false)),
            kernel: Kernel::default(),
            process: Process::Running,
            child: None,
            heir: None,
            has_left: false,
            has_yielded: false,
            kept: Vec::new(),
            has_frozen: false,
            has_closed: false,
            work: Vec::new(),
            run_began: Moment::default(),
            has_path: false,
            has_descriptor: true,
            has_event: false,
            is_kernel_only: false,
            is_partner_gone: false,
            is_partner_silent: false,
            is_partner_overdrawn: false,
            is_short_of_memory: false,
            holds_error: false,
            returning: None,
            sent: 0,
            accepted: 0,
            first_on_ring: 0,
            outcome: None,
        }
    }

    /// Puts `work` before whatever is waiting.
    pub fn begin(&mut self, work: &[Work]) {
        self.work.extend(work.iter().rev());
    }

    pub fn is_busy(&self) -> bool {
        match self.work.last() {
            Some(Work::Settle) => !self.handover.is_settling(),
            next => next.is_some(),
        }
    }

    pub fn is_driver(&self) -> bool {
        self.has_path && !self.has_yielded
    }

    pub fn is_taking_back(&self) -> bool {
        self.has_frozen && self.has_path && !self.has_closed
    }

    pub fn close_descriptor(&mut self) {
        self.has_descriptor = false;
        if self.child.is_none() {
            self.kernel.close();
        }
    }

    pub fn die(&mut self) {
        self.close_descriptor();
        *self = Self {
            kernel: self.kernel.clone(),
            process: Process::Dead,
            child: self.child,
            heir: self.heir,
            has_left: self.has_left,
            has_descriptor: false,
            sent: self.sent,
            accepted: self.accepted,
            first_on_ring: self.first_on_ring,
            ..Self::new(false)
        };
    }
}

pub struct Driver<'a> {
    pub side: usize,
    pub end: &'a mut End,
    pub partner: &'a mut End,
    pub channel: &'a mut Channel,
    pub now: Moment,
}

impl Driver<'_> {
    fn view(&mut self) -> View {
        let end = &*self.end;
        let mut view = View {
            is_kernel_only: end.is_kernel_only,
            is_shared: end.child.is_some(),
            is_lost: !end.has_descriptor,
            kernel_read: end.kernel.read.into(),
            ..View::default()
        };
        if end.has_path {
            view.partner = self.channel.view(self.side, end.is_partner_gone);
            view.partner.is_silent = end.is_partner_silent;
            view.partner.is_overdrawn = end.is_partner_overdrawn;
            view.partner.is_kept = !end.kept.is_empty();
            view.partner.unread += end.kept.len() as u64;
        }
        view
    }

    pub fn work(&mut self, work: Work) {
        let (inflow, outflow) = (self.end.handover.inflow(), self.end.handover.outflow());
        match work {
            Work::Run(event) => {
                self.end.run_began = self.now;
                self.work(Work::Report(event));
            }
            Work::Report(event) => {
                let view = self.view();
                let actions = self.end.handover.on(event, &view, self.end.run_began);
                (self.end.work).extend(actions.into_iter().rev().map(Work::Perform));
            }
            Work::Perform(action) => {
                let event = self.perform(action);
                self.end.work.extend(event.map(Work::Report));
            }
            Work::WriteBack => {
                let outcome = self.write_back();
                self.end.work.push(Work::Report(Event::TookBack(outcome)));
            }
            Work::BeginCall => {
                let is_steady =
                    outflow == Outflow::Ring && matches!(inflow, Inflow::Switching | Inflow::Ring);
                let is_quiet = self.is_invited() && !self.end.is_partner_gone;
                if self.end.has_path && !(is_steady && is_quiet) {
                    self.work(Work::Run(Event::Call));
                }
            }
            Work::Send => self.send(outflow),
            Work::ReviewSend if !self.is_invited() => self.end.begin(&[Work::Run(Event::Look)]),
            Work::ReviewSend => {
                if self.end.handover.heeds_congestion()
                    && !self.channel.outgoing(self.side).is_writable()
                {
                    self.end.begin(&[Work::Run(Event::Congested)]);
                }
            }
            Work::Read => self.read(inflow),
            Work::ReadKernel => self.read_kernel(inflow),
            Work::ReviewDry { .. } if inflow != Inflow::Switching => self.end.begin(&[Work::Read]),
            Work::ReviewDry { is_at_end: false } | Work::Settle => {}
            Work::ReviewDry { is_at_end: true } => match self.view().partner.may_have_more() {
                true => (self.end).begin(&[
                    Work::Run(Event::EndOfFile),
                    Work::ReadIfMovedOn { from_ring: false },
                ]),
                false => self.end.outcome = Some(Received::EndOfFile),
            },
            Work::ReadIfMovedOn { from_ring } => {
                let from = if from_ring {
                    Inflow::Ring
                } else {
                    Inflow::Switching
                };
                self.end.work.extend((inflow != from).then_some(Work::Read));
            }
            Work::ShutDown => self.end.kernel.shut_down(),
            Work::Disconnect => self.end.kernel.reset(),
            Work::Close => self.end.close_descriptor(),
            Work::Exit => self.end.die(),
        }
        if let Some(remote) = self.channel.remote(self.side) {
            remote.transmit();
        }
        if self.end.work.is_empty() {
            self.end.accepted = self.end.sent;
            // States that differ only in a stale reading of the clock are the same.
            self.end.run_began = Moment::default();
        }
    }

    fn is_invited(&mut self) -> bool {
        self.channel.outgoing(self.side).reading == ReaderPhase::Inviting
    }

    fn send(&mut self, outflow: Outflow) {
        let (end, queue) = (&mut *self.end, self.channel.outgoing(self.side));
        match outflow {
            _ if end.holds_error => end.outcome = Some(Received::Reset),
            Outflow::Ring => {
                let len = u8::from(queue.is_writable());
                (queue.tail, end.sent) = (queue.tail + len, end.sent + len);
                end.begin(&[Work::ReviewSend]);
            }
            Outflow::Kernel if !end.kernel.is_reset => {
                end.kernel.send(end.sent);
                end.sent += 1;
                if end.handover.is_behind() {
                    end.begin(&[Work::Run(Event::Congested)]);
                }
            }
            Outflow::Kernel | Outflow::Held => {}
        }
    }

    fn read(&mut self, inflow: Inflow) {
        let view = self.view();
        let is_shared_memory = self.channel.remote(self.side).is_none();
        let (end, queue) = (&mut *self.end, self.channel.incoming(self.side));
        let event = match inflow {
            Inflow::Switching if view.missing() == Some(0) => {
                return end.begin(&[Work::Run(Event::Look), Work::Read]);
            }
            _ if end.holds_error && end.kernel.unread.is_empty() && view.partner.unread == 0 => {
                return end.outcome = Some(Received::Reset);
            }
            Inflow::Ring if !end.kept.is_empty() => {
                end.outcome = Some(Received::Byte(end.kept.remove(0)));
                return queue.is_kept = !end.kept.is_empty();
            }
            Inflow::Ring if queue.unread() > 0 => {
                end.outcome = Some(Received::Byte(self.partner.first_on_ring + queue.head));
                return queue.head += 1;
            }
            Inflow::Ring if queue.is_frozen && is_shared_memory => Some(Event::Recalled),
            Inflow::Ring if end.handover.is_leaving() => Some(Event::Look),
            Inflow::Ring => end.kernel.news(),
            Inflow::Switching => return end.begin(&[Work::ReadKernel]),
            Inflow::Kernel | Inflow::Returning => return self.read_kernel(inflow),
            Inflow::Held => unreachable!("only a NIC ring holds receives"),
        };
        if let Some(event) = event {
            end.begin(&[Work::Run(event), Work::ReadIfMovedOn { from_ring: true }]);
        }
    }

    fn read_kernel(&mut self, inflow: Inflow) {
        let is_switching = inflow == Inflow::Switching;
        let must_stop = is_switching && self.channel.remote(self.side).is_some();
        if must_stop && self.view().missing() == Some(0) {
            return self.end.begin(&[Work::Run(Event::Look), Work::Read]);
        }
        match self.end.kernel.receive() {
            dry @ (Received::Nothing | Received::EndOfFile) if is_switching => {
                let is_at_end = dry == Received::EndOfFile;
                (self.end).begin(&[Work::Run(Event::KernelDry), Work::ReviewDry { is_at_end }]);
            }
            Received::EndOfFile if inflow == Inflow::Returning => {
                self.end.begin(&[Work::Run(Event::Look)]);
            }
            received => self.end.outcome = Some(received),
        }
    }

    fn perform(&mut self, action: Action) -> Option<Event> {
        let (side, view) = (self.side, self.view());
        let (end, channel) = (&mut *self.end, &mut *self.channel);
        match action {
            Action::Look => return Some(Event::Look),
            Action::Try(RingKind::Local) if channel.remote(side).is_some() => {
                return Some(Event::Refused(Refusal::new(
                    Reason::PeerNotLocal,
                    Retry::NextRing,
                )));
            }
            Action::Try(_) if end.has_path => return Some(Event::Attached),
            Action::Try(_) => {
                (end.has_path, end.has_left, end.has_yielded) = (true, false, false);
                (end.has_frozen, end.has_closed) = (false, false);
                return Some(Event::Pairing(Reason::Pairing));
            }
            Action::Show(_) => {}
            Action::Drive => return Some(Event::Call),
            Action::End(refusal) => {
                end.is_kernel_only |= refusal.retry == Retry::Never;
                (end.has_left, end.kept) = (true, Vec::new());
                if std::mem::take(&mut end.has_path)
                    && let Some(remote) = channel.remote(side)
                {
                    remote.release();
                }
            }
            Action::CountReads => return Some(Event::ReadsCounted(Count::Agrees)),
            Action::CountWrites
                if channel.remote(side).is_none() && end.kernel.has_unacknowledged() =>
            {
                return Some(Event::Unacknowledged);
            }
            Action::CountWrites => return Some(Event::WritesCounted(Count::Agrees)),
            Action::Invite => channel.incoming(side).stop(ReaderPhase::Inviting),
            Action::Open => {
                end.first_on_ring = end.sent;
                channel.outgoing(side).open_after(end.kernel.written);
            }
            Action::Freeze(ending) => {
                let has_unread = view.partner.unread + view.partner.recalled > 0
                    || !end.kernel.unread.is_empty();
                channel.remote(side)?.freeze(match ending {
                    Ending::Close => has_unread || end.kernel.resets_on_close,
                    ending => ending == Ending::Reset,
                });
            }
            Action::TakeBack => {
                if end.returning.is_none() {
                    if channel.remote(side).is_some_and(|remote| !remote.decide()) {
                        return Some(Event::TookBack(TookBack::Failed));
                    }
                    let Some(rest) = channel.outgoing(side).take_back() else {
                        return Some(Event::TookBack(TookBack::Failed));
                    };
                    let usual = std::mem::replace(&mut end.kernel.resets_on_close, true);
                    (end.returning, end.has_frozen) = (Some((rest, usual)), true);
                }
                end.work.push(Work::WriteBack);
            }
            Action::AskDeparture => return Some(Event::Departed(end.kernel.in_flight.is_empty())),
            Action::AskKernelQueues => return Some(Event::KernelQueues(end.kernel.queues())),
            Action::Close(reading) => {
                end.stop_returning();
                channel.outgoing(side).writing = WriterPhase::Closed;
                end.has_closed = true;
                if end.has_frozen {
                    channel.outgoing(side).finish_take_back();
                }
                channel.incoming(side).stop(reading);
                match channel.remote(side) {
                    Some(remote) => remote.close(),
                    None => self.partner.notify(),
                }
            }
            Action::NoteSilence => end.is_partner_silent = true,
            Action::Yield => end.has_yielded = true,
            Action::KeepUnread => {
                let queue = channel.incoming(side);
                while queue.unread() > 0 {
                    end.kept.push(self.partner.first_on_ring + queue.head);
                    (queue.head, queue.is_kept) = (queue.head + 1, true);
                }
            }
            Action::Refill(_) if channel.remote(side).is_some() || !end.has_descriptor => {
                return Some(Event::Refilled(Refill::Impossible));
            }
            Action::Refill(last) => {
                let (queue, mut kept) = (channel.incoming(side), std::mem::take(&mut end.kept));
                let outcome = refill(end, self.partner, queue, &mut kept, last);
                (queue.is_kept, end.kept) = (!kept.is_empty(), kept);
                return Some(Event::Refilled(outcome));
            }
            Action::Reset if !end.has_descriptor => {}
            Action::Reset => end.kernel.reset(),
            Action::ResetOnClose => end.kernel.resets_on_close |= end.has_descriptor,
            Action::ReportReset => end.holds_error |= !end.kernel.is_reset,
            Action::LiftOneShots
            | Action::TakeOver
            | Action::AskRoute
            | Action::AskAnswer
            | Action::TimeOut
            | Action::Tend
            | Action::AskGuardian
            | Action::Orphan
            | Action::Abandon
            | Action::AskPathSymmetry => {
                unreachable!("{action:?} on a paired flow with no epoll set")
            }
        }
        None
    }

    fn write_back(&mut self) -> TookBack {
        let (kernel, returning) = (&mut self.end.kernel, &mut self.end.returning);
        let (rest, _) = returning.as_mut().unwrap();
        let outcome = if rest.start == rest.end || kernel.is_reset {
            TookBack::Nothing
        } else if self.end.is_partner_gone && kernel.has_fin && kernel.unread.is_empty()
            || kernel.has_sent_fin
        {
            TookBack::Failed
        } else if self.end.is_short_of_memory {
            self.end.is_short_of_memory = false;
            return TookBack::Part;
        } else {
            rest.for_each(|position| kernel.send(self.end.first_on_ring + position));
            self.channel.outgoing(self.side).is_written_back = true;
            TookBack::All
        };
        self.end.stop_returning();
        outcome
    }
}

impl End {
    fn stop_returning(&mut self) {
        if let Some((_, usual)) = self.returning.take() {
            self.kernel.resets_on_close = usual;
        }
    }

    /// A word from the partner asks the service thread to look.
    pub fn notify(&mut self) {
        (self.has_event, self.is_partner_silent) = (self.has_path, false);
    }
}
