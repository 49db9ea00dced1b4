//! The two ends in virtual time: what can happen next, and what it does.

use std::time::Duration;

use super::channel::Channel;
use super::driver::{Driver, End, Process, Work};
use super::kernel::Received;
use super::ledger::Ledger;
use crate::handover::terms::{HAND_OVER_LIMIT, POLL_GAP};
use crate::handover::{Event, Holding, Inheritance, JoinStep, Release, RingKind, Unread};
use crate::shm::ReaderPhase;
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// A poll comes this late, so that a wait has a few and not hundreds.
const POLL_DELAY: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    // What a program or its surroundings choose to do.
    /// Both ends pair.
    Borrow,
    Send,
    Read,
    GiveBack(Unread),
    ShutDown,
    Close,
    /// A close by an inline system call.
    CloseUnseen,
    Exit,
    Fork,
    /// The child begins to use the socket.
    Join,
    ChildRead,
    Stop,
    Continue,
    Kill,
    /// The kernel refuses the next bytes that are taken back, once.
    RunShort,
    Overdraw,
    /// A long time passes, whatever is in flight.
    Lag,
    /// A settling call looks between two pauses.
    Poll,

    // What happens by itself.
    Work,
    /// The service thread looks, after an event or at the deadline.
    Serve,
    /// A segment from this end arrives.
    Segment,
    /// So does an rdma message.
    Message,
    NoticeDeath,
    ChildJoins,
    /// Nothing else can, so time passes until the next deadline.
    Tick,
}

/// A step, and the end that takes it.
pub type Move = (usize, Step);

#[derive(Clone, Hash)]
pub struct World {
    pub ends: [End; 2],
    pub channel: Channel,
    pub ledger: Ledger,
    pub now: Moment,
}

impl World {
    pub fn new(ring: RingKind) -> Self {
        let end = End::new(ring == RingKind::Rdma);
        Self {
            ends: [end.clone(), end],
            channel: match ring {
                RingKind::Rdma => Channel::Rdma(Default::default()),
                _ => Channel::Shared(Default::default()),
            },
            ledger: Ledger::default(),
            now: Moment::default(),
        }
    }

    fn is_rdma(&self) -> bool {
        matches!(self.channel, Channel::Rdma(_))
    }

    pub fn allows(&self, (side, step): Move) -> bool {
        let (end, partner) = (&self.ends[side], &self.ends[1 - side]);
        let runs = end.process == Process::Running;
        let may_call = |end: &End| {
            end.process == Process::Running && end.has_descriptor && end.work.is_empty()
        };
        let is_sole_user =
            |end: &End| may_call(end) && matches!(end.child, None | Some(Holding::Idle));
        let is_reading = self.ledger.endings[side].is_none();
        match step {
            // A child without the flow's memory cannot tell that the ring had bytes for it, once
            // both drivers have vanished.
            Step::Kill | Step::CloseUnseen
                if !partner.has_descriptor
                    && [end, partner]
                        .iter()
                        .any(|it| it.child.is_some() && it.heir.is_none()) =>
            {
                false
            }
            // Nor can it once it has gone ahead of a late partner.
            Step::Kill | Step::CloseUnseen
                if partner.has_yielded && partner.child.is_some() && partner.heir.is_none() =>
            {
                false
            }
            Step::Borrow => (0..2).all(|side| {
                let end = &self.ends[side];
                is_sole_user(end)
                    && !(end.has_path || end.is_kernel_only || end.kernel.is_reset)
                    && !self.channel.has_message_from(side)
            }),
            Step::Send => is_sole_user(end) && !end.kernel.has_sent_fin,
            Step::Read => is_sole_user(end) && is_reading,
            Step::GiveBack(_) => is_sole_user(end) && end.has_path,
            // Such a close can reset nothing, so it loses what an rdma ring has yet to send.
            Step::CloseUnseen => may_call(end) && end.has_path && !self.is_rdma(),
            Step::ShutDown | Step::Close | Step::Exit => may_call(end),
            Step::Fork => may_call(end) && end.child.is_none(),
            Step::Join => end.child == Some(Holding::Idle),
            Step::ChildRead => {
                end.child == Some(Holding::User) && is_reading && end.work.is_empty()
            }
            Step::Stop | Step::RunShort | Step::Overdraw => runs,
            Step::Continue => end.process == Process::Stopped,
            // Bytes that an rdma partner has left on the ring die with it, and a child cannot tell.
            Step::Kill => end.process != Process::Dead && !(self.is_rdma() && end.child.is_some()),
            Step::Lag => !self
                .ends
                .iter()
                .any(|end| end.process == Process::Running && end.is_busy()),
            Step::Poll => runs && !end.work.is_empty() && !end.is_busy(),
            Step::Work => runs && end.is_busy(),
            Step::Serve => {
                let is_due = || end.handover.deadline().is_some_and(|at| at <= self.now);
                runs && !end.is_busy() && (end.has_event || is_due())
            }
            Step::Segment => !end.kernel.in_flight.is_empty(),
            Step::Message => {
                partner.process == Process::Running && self.channel.has_message_from(side)
            }
            Step::NoticeDeath => {
                runs && partner.process == Process::Dead
                    && !end.is_partner_gone
                    && !self.channel.has_message_from(1 - side)
            }
            Step::ChildJoins => match end.child {
                Some(holding @ Holding::Joining { until }) => {
                    let can_take_back = end.heir.is_some()
                        && !end.has_left
                        && !self.channel.clone().outgoing(side).is_being_taken_back();
                    until <= self.now
                        || !end.is_driver() && (end.heir.is_none() || end.has_left || can_take_back)
                        || holding.has_lost_patience(self.now) && can_take_back
                }
                Some(Holding::User) if end.heir.is_some() => {
                    let mut later = self.clone();
                    later.driver(side).follow_inheritance();
                    later.ends[side].heir != end.heir
                }
                _ => false,
            },
            Step::Tick => self.next_deadline().is_some(),
        }
    }

    /// The moves that come by themselves. Without any, the world is at rest.
    pub fn due_moves(&self) -> Vec<Move> {
        use Step::*;
        let mut moves = Vec::new();
        for step in [Work, Serve, Segment, Message, NoticeDeath, ChildJoins] {
            for side in [0, 1] {
                if self.allows((side, step)) {
                    moves.push((side, step));
                }
            }
        }
        if moves.is_empty() && self.allows((0, Tick)) {
            moves.push((0, Tick));
        }
        moves
    }

    fn next_deadline(&self) -> Option<Moment> {
        let deadlines = [0, 1].into_iter().flat_map(|side| {
            let (end, is_alone) = (
                &self.ends[side],
                self.ends[1 - side].process == Process::Dead,
            );
            let own = (end.handover.deadline()).filter(|_| end.process == Process::Running);
            let delayed = |at| {
                if at <= self.now + POLL_GAP {
                    at + POLL_DELAY
                } else {
                    at
                }
            };
            match end.child {
                Some(holding @ Holding::Joining { until }) => {
                    match holding.has_lost_patience(self.now) {
                        true => [own.map(delayed), Some(until)],
                        false => [own.map(delayed), Some(self.now + POLL_DELAY)],
                    }
                }
                Some(Holding::User)
                    if end.heir.is_some() && (end.kernel.queues().has_ended || is_alone) =>
                {
                    [own.map(delayed), Some(self.now + HAND_OVER_LIMIT)]
                }
                _ => [own.map(delayed), None],
            }
        });
        deadlines.flatten().min()
    }

    /// Tells `observe` each piece of work that the move does.
    pub fn apply(&mut self, (side, step): Move, observe: &mut dyn FnMut(Work)) {
        let give_back = |release| Work::Run(Event::GiveBack(release));
        let for_now = |unread| give_back(Release::for_now(Reason::Closing, unread));
        let for_good = |unread| give_back(Release::for_good(Reason::Closing, unread));
        let is_rdma = self.is_rdma();
        self.ledger.note(step, &self.ends, side, is_rdma);
        let end = &mut self.ends[side];
        let waiting = end.work.len();
        match step {
            Step::Borrow => return self.borrow(observe),
            Step::Send => end.begin(&[Work::BeginCall, Work::Send]),
            Step::Read => end.begin(&[Work::BeginCall, Work::Read]),
            Step::GiveBack(Unread::Discard) => {
                end.begin(&[for_good(Unread::Discard), Work::Settle, Work::Disconnect])
            }
            Step::GiveBack(unread) => end.begin(&[for_now(unread), Work::Settle]),
            Step::ShutDown => end.begin(&[for_good(Unread::Keep), Work::Settle, Work::ShutDown]),
            Step::Close => {
                end.begin(&[for_now(Unread::Close), Work::Settle, Work::Close]);
                if end.child.is_some() {
                    end.begin(&[for_now(Unread::Leave), Work::Settle]);
                }
            }
            Step::CloseUnseen if end.child.is_some() => {
                end.begin(&[Work::Close, for_good(Unread::Keep)]);
            }
            Step::CloseUnseen => end.begin(&[Work::Close, for_good(Unread::Discard)]),
            Step::Exit => end.begin(&[for_now(Unread::Leave), Work::Settle, Work::Exit]),
            Step::Fork => {
                end.child = Some(Holding::Idle);
                end.heir = (end.has_path && !is_rdma).then(Inheritance::default);
            }
            Step::ChildJoins if end.child == Some(Holding::User) => {
                self.driver(side).follow_inheritance()
            }
            Step::Join | Step::ChildJoins => self.join(side),
            Step::ChildRead => {
                self.driver(side).follow_inheritance();
                let end = &mut self.ends[side];
                let is_early = |it: &Received| *it == Received::EndOfFile && end.heir.is_some();
                end.outcome = Some(end.kernel.receive()).filter(|it| !is_early(it));
            }
            Step::Stop => end.process = Process::Stopped,
            Step::Continue => end.process = Process::Running,
            Step::Kill => {
                end.die();
                if let Some(remote) = self.channel.remote(side) {
                    remote.in_flight.clear();
                }
            }
            Step::RunShort => end.is_short_of_memory = true,
            Step::Overdraw => end.is_partner_overdrawn = true,
            Step::Lag => self.now = self.now + HAND_OVER_LIMIT + POLL_DELAY,
            Step::Tick => self.now = self.next_deadline().unwrap(),
            Step::Work => {}
            Step::Poll => end.begin(&[Work::Run(Event::Look)]),
            Step::Serve => {
                end.has_event = false;
                end.begin(&[Work::Run(Event::Look)]);
                if end.has_path && end.child.is_some_and(Holding::is_user) {
                    end.begin(&[for_now(Unread::HandOver)]);
                }
            }
            Step::Segment => {
                let segment = end.kernel.in_flight.remove(0);
                self.ends[1 - side].kernel.arrive(segment);
            }
            Step::Message => {
                let message = self.channel.remote(side).unwrap().in_flight.remove(0);
                if self.channel.remote(1 - side).unwrap().hear(message) {
                    self.ends[1 - side].notify();
                }
            }
            Step::NoticeDeath => {
                (end.is_partner_gone, end.has_event) = (true, end.has_path);
                if let Some(remote) = self.channel.remote(side) {
                    remote.on_partner_death();
                }
            }
        }
        if step == Step::Work || self.ends[side].work.len() > waiting {
            self.work(side, observe);
        }
        let is_stopped = self.channel.incoming(side).reading >= ReaderPhase::Stopped;
        (self.ledger).check_move(&mut self.ends, side, is_stopped, self.now);
    }

    fn driver(&mut self, side: usize) -> Driver<'_> {
        let [end, partner] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        Driver {
            side,
            end,
            partner,
            channel: &mut self.channel,
            now: self.now,
        }
    }

    fn join(&mut self, side: usize) {
        let mut driver = self.driver(side);
        let (mut holding, now) = (driver.end.child.unwrap(), driver.now);
        driver.end.has_event |= driver.end.has_path;
        let is_blocked = driver.end.is_driver() && !holding.has_lost_patience(now)
            || !driver.take_back_inherited();
        if holding.join(is_blocked, now) == JoinStep::Reset {
            driver.end.kernel.reset();
        }
        driver.end.child = Some(holding);
    }

    /// Does the next piece of work, and those that follow it at once.
    fn work(&mut self, side: usize, observe: &mut dyn FnMut(Work)) {
        let is_rdma = self.is_rdma();
        let mut driver = self.driver(side);
        let mut is_first = true;
        while driver.end.is_busy()
            && let Some(work) =
                (driver.end.work).pop_if(|work| is_first || work.follows_at_once(is_rdma))
        {
            observe(work);
            driver.work(work);
            is_first = false;
        }
    }

    /// Calls until each end has attached. Its first look at the ring is left for later.
    fn borrow(&mut self, observe: &mut dyn FnMut(Work)) {
        self.channel = match self.channel {
            Channel::Shared(_) => Channel::Shared(Default::default()),
            Channel::Rdma(_) => Channel::Rdma(Default::default()),
        };
        for side in [0, 1] {
            self.ends[side].heir = None;
            while self.ends[side].handover.is_on_kernel() {
                let end = &mut self.ends[side];
                if end.work.is_empty() && !end.handover.skip_call() {
                    end.begin(&[Work::Run(Event::Call)]);
                }
                self.work(side, observe);
            }
        }
    }
}
