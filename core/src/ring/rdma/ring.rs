//! The ring that joins this process to one partner on another host. Whichever thread wants news
//! polls it for all.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::control::Control;
use super::endpoint::Endpoint;
use super::enrolment::RingEnrolment;
use super::message::{Carrier, Tag};
use super::session::{Notice, Session};
use super::wire::Wire;
use crate::ring::Responsiveness;
use crate::ring::flows::Flows;
use crate::service;
use crate::shm::doorbell::{Doorbell, ProcessToken};
use crate::shm::mailbox::{Mailbox, WaiterSlot};
use crate::shm::mapped::Mapped;
use crate::stats::{Path, RingStats};
use crate::sys::{Errno, Result, lock};

/// More batches than a completion queue holds.
const MOST_BATCHES: usize = 16;
const MOST_CONTROL_READS: usize = 64;

pub(super) struct State {
    pub session: Session,
    /// The service thread takes it away once the queue pair has failed.
    pub wire: Option<Wire>,
    pub control: Option<Control>,
    pub enrolment: RingEnrolment,
    sleepers: usize,
}

pub struct RdmaRing {
    /// The same in both processes.
    pub(super) id: u64,
    /// 0 in the process that accepted the queue pair's connection, 1 in the other.
    pub(super) side: u8,
    pub(super) partner: ProcessToken,
    pub(in crate::ring) flows: Flows,
    pub(super) stats: RingStats,
    state: Mutex<State>,
    mailbox: Mapped<Mailbox>,
    tags_given: AtomicU32,
    has_failed: AtomicBool,
    is_partner_gone: AtomicBool,
    pub(super) responsiveness: Responsiveness,
    /// The program has polled since the service thread last asked.
    pub(super) was_polled: AtomicBool,
}

impl State {
    #[inline]
    fn poll(&mut self) {
        if let Some(wire) = &mut self.wire {
            wire.poll(&mut self.session);
        }
    }

    pub fn drain(&mut self) {
        if let Some(wire) = &mut self.wire {
            let _ = (0..MOST_BATCHES).all(|_| wire.poll(&mut self.session));
        }
    }

    #[inline]
    pub fn transmit(&mut self) {
        if let Some(wire) = &mut self.wire {
            wire.transmit(&mut self.session);
        }
    }

    /// Says whether anything came.
    fn read_control(&mut self) -> bool {
        let Some(mut control) = self.control.take() else {
            return false;
        };
        let mut has_any = false;
        let outcome = (0..MOST_CONTROL_READS).try_for_each(|_| {
            let read = control.read();
            // A message may count on what the queue pair delivered before it was sent.
            self.drain();
            has_any |= read.is_ok();
            read.and_then(|()| {
                control.deliver(|bytes| self.session.receive(Carrier::Control, bytes))
            })
        });
        match outcome {
            Ok(()) | Err(Errno::AGAIN | Errno::INTR) => self.control = Some(control),
            Err(_) => self.session.on_peer_death(),
        }
        has_any
    }

    fn arm(&mut self) -> Option<RawFd> {
        let armed = self.wire.as_ref()?.arm();
        if armed.is_err() {
            self.session.fail();
        }
        self.drain();
        armed.ok()
    }
}

impl RdmaRing {
    pub(super) fn new(
        (id, side): (u64, u8),
        partner: ProcessToken,
        endpoint: Arc<Endpoint>,
        control: Control,
    ) -> Result<Self> {
        let stats = RingStats::open(Path::Rdma, 0);
        Ok(Self {
            id,
            side,
            partner,
            flows: Flows::new(stats.clone()),
            state: Mutex::new(State {
                session: Session::new(stats.clone()),
                wire: Some(Wire::new(endpoint, stats.clone())),
                control: Some(control),
                enrolment: RingEnrolment::new(),
                sleepers: 0,
            }),
            stats,
            mailbox: Mapped::private()?,
            tags_given: AtomicU32::new(0),
            has_failed: AtomicBool::new(false),
            is_partner_gone: AtomicBool::new(false),
            responsiveness: Responsiveness::new(None),
            was_polled: AtomicBool::new(false),
        })
    }

    /// Both ends give out tags, each of its own parity.
    pub(super) fn next_tag(&self) -> Option<Tag> {
        let given = self.tags_given.fetch_add(1, Relaxed);
        (given + 1)
            .checked_mul(2)
            .map(|even| even + Tag::from(self.side))
    }

    #[inline]
    pub(in crate::ring) fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// Makes a change, and then sends and announces whatever that has led to.
    #[inline]
    pub(super) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let outcome = change(&mut state);
        self.conclude(&mut state);
        outcome
    }

    #[inline]
    fn conclude(self: &Arc<Self>, state: &mut State) {
        state.transmit();
        if state.session.has_failed() {
            (self.is_partner_gone).store(state.session.is_partner_gone(), Release);
            self.has_failed.store(true, Release);
        }
        if let Some(control) = &mut state.control {
            control.write(&mut state.session.outbox);
        }
        for notice in state.session.notices.drain(..) {
            match notice {
                Notice::Activity(index, slots) => {
                    self.mailbox().announce(index, slots, Doorbell::ring_own)
                }
                Notice::Event(index) => self.post_event(index),
            }
        }
    }

    /// This thread may hold a socket's lock, so the service thread calls the owner.
    #[cold]
    fn post_event(self: &Arc<Self>, index: usize) {
        let ring = Arc::clone(self);
        let on_event = move || {
            ring.flows.on_event(index);
            None
        };
        service::schedule(on_event, Duration::ZERO);
    }

    /// Takes a batch of completions, unless another thread has the ring.
    #[inline]
    pub fn poll_once(self: &Arc<Self>) {
        self.was_polled.store(true, Relaxed);
        if let Ok(mut state) = self.state.try_lock() {
            state.poll();
            self.conclude(&mut state);
        }
    }

    /// Takes every completion.
    #[inline]
    pub(super) fn drain(self: &Arc<Self>) {
        self.was_polled.store(true, Relaxed);
        self.change(State::drain);
    }

    /// Also reads the control connection, which takes a system call.
    pub(super) fn serve(self: &Arc<Self>) {
        if self.change(State::read_control) {
            self.responsiveness.set_silent(false);
        }
    }

    /// Tells the owners of the flows that have had activity.
    #[inline]
    pub(in crate::ring) fn dispatch(self: &Arc<Self>) {
        self.poll_once();
        if !self.mailbox().activity.is_empty() {
            self.flows.dispatch(&self.mailbox().activity);
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Acquire)
    }

    #[inline]
    pub fn is_partner_gone(&self) -> bool {
        self.is_partner_gone.load(Acquire)
    }

    /// Gives a descriptor that the next completion makes readable. [`Self::end_watch`] follows.
    pub(super) fn watch(self: &Arc<Self>) -> Option<RawFd> {
        self.change(|state| {
            state.sleepers += 1;
            state.arm()
        })
    }

    pub(super) fn end_watch(self: &Arc<Self>) {
        self.change(|state| {
            state.sleepers -= 1;
            if (state.wire.as_ref()).is_some_and(|wire| wire.clear_events().is_err()) {
                state.session.fail();
            }
            // The event that we have used up may have been the one that others sleep for.
            if state.sleepers > 0 {
                state.arm();
            }
            state.drain();
        });
    }

    pub(in crate::ring) fn add_sleeper(
        self: &Arc<Self>,
        slot: WaiterSlot,
        doorbell: &Doorbell,
    ) -> Option<RawFd> {
        self.mailbox().add_sleeper(slot, doorbell.number());
        self.watch()
    }

    pub(in crate::ring) fn remove_sleeper(self: &Arc<Self>, slot: WaiterSlot, doorbell: &Doorbell) {
        self.mailbox().remove_sleeper(slot, doorbell.number());
        self.was_polled.store(true, Relaxed);
        self.end_watch();
    }
}
