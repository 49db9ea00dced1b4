//! The part of a borrowed flow that waiting threads look at without the socket's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use super::readiness::Readiness;
use crate::epoll::EpollSet;
use crate::fd::{AnyHandle, Handle};
use crate::handover::Outflow;
use crate::ring::FlowOwner;
use crate::shm::WaiterSlot;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::lock;
use crate::sys::poll::{Events, READABLE, WRITABLE};

const ERROR: Events = libc::EPOLLERR as Events;

/// A socket's sink: it passes the rings' news on to the socket and its epoll sets.
pub struct FlowSink {
    socket: AnyHandle,
    /// The watchdog has it on its rounds.
    is_watched: AtomicBool,
    /// A member may turn ready unnoticed. Without this the watchdog leaves the sets unlocked.
    has_open_outlook: AtomicBool,
    /// Each set, and the socket's place in it.
    pub members: Mutex<Vec<(Handle<EpollSet>, usize)>>,
}

impl FlowSink {
    pub fn new(socket: AnyHandle) -> Arc<Self> {
        Arc::new(Self {
            socket,
            is_watched: AtomicBool::new(false),
            has_open_outlook: AtomicBool::new(false),
            members: Mutex::default(),
        })
    }

    #[inline]
    fn each_member(&self, visit: impl Fn(&mut EpollSet, usize)) {
        for &(set, member) in lock(&self.members).iter() {
            if let Some(mut set) = set.lock() {
                visit(&mut set, member);
            }
        }
    }

    /// Has the watchdog look at its members, and not only at its input.
    pub fn open_outlook(&self) {
        self.has_open_outlook.store(true, SeqCst);
        self.on_stir();
    }

    pub(super) fn has_open_outlook(&self) -> bool {
        self.has_open_outlook.load(SeqCst)
    }

    /// Asks `look`, which says whether the outlook stays open, if it is.
    pub(super) fn review_outlook(&self, look: impl FnOnce() -> bool) {
        if self.has_open_outlook.swap(false, SeqCst) && look() {
            self.has_open_outlook.store(true, SeqCst);
        }
    }

    /// Called when the watchdog drops it, before the flow is armed.
    pub(super) fn unwatch(&self) {
        self.is_watched.store(false, SeqCst);
    }
}

impl FlowOwner for FlowSink {
    fn number(&self) -> Option<usize> {
        Some(self.socket.number())
    }

    fn on_activity(&self) {
        self.each_member(EpollSet::mark_hot);
    }

    fn on_stir(&self) {
        if !self.is_watched.swap(true, SeqCst) {
            super::watchdog::enter(self.socket);
        }
    }

    fn on_event(&self) {
        self.socket.notify();
    }
}

pub type AnyLink = Link<dyn Readiness>;

pub struct Link<C: ?Sized> {
    pub sink: Arc<FlowSink>,
    /// The events that the kernel socket does not answer for, and those that the ring does.
    withheld: AtomicU32,
    on_ring: AtomicU32,
    /// EPOLLERR, while the socket holds an error.
    held_error: AtomicU32,
    /// A UDP socket's send may end any wait, and wakes only those that are armed for bytes.
    pub(super) may_get_stamps: AtomicBool,
    /// What the kernel socket showed as a take-over began, until that is over.
    standing: AtomicU32,
    /// Counts the changes that oblige a waiter to look at the socket again, in twos. It is odd
    /// during a [`Transit`].
    revision: AtomicU64,
    /// Counts the sends that found or left the queue too full to be writable.
    congestions: AtomicU64,
    kernel_has_news: AtomicBool,
    /// Threads that sleep in a poll or a receive until it is readable.
    pub sleeping_readers: AtomicU32,
    pub channel: C,
}

impl<C: Readiness> Link<C> {
    pub(super) fn new(channel: C, sink: Arc<FlowSink>) -> Arc<Self> {
        Arc::new(Self {
            channel,
            sink,
            withheld: AtomicU32::new(0),
            on_ring: AtomicU32::new(READABLE),
            held_error: AtomicU32::new(0),
            may_get_stamps: AtomicBool::new(false),
            standing: AtomicU32::new(0),
            revision: AtomicU64::new(0),
            congestions: AtomicU64::new(0),
            kernel_has_news: AtomicBool::new(false),
            sleeping_readers: AtomicU32::new(0),
        })
    }
}

impl<C: Readiness + ?Sized> Link<C> {
    pub(super) fn set_outflow(&self, outflow: Outflow) {
        let (withheld, on_ring) = match outflow {
            Outflow::Kernel => (0, READABLE),
            Outflow::Ring => (WRITABLE, READABLE | WRITABLE),
            Outflow::Held => (WRITABLE, READABLE),
        };
        if (self.withheld.load(Relaxed), self.on_ring.load(Relaxed)) != (withheld, on_ring) {
            self.on_ring.store(on_ring, Release);
            self.withheld.store(withheld, Release);
            self.revise();
        }
    }

    pub(super) fn has_error(&self) -> bool {
        self.held_error.load(Relaxed) != 0
    }

    pub(super) fn set_has_error(&self, has_error: bool) {
        self.held_error.store(ERROR * u32::from(has_error), Release);
    }

    #[inline]
    pub fn revision(&self) -> u64 {
        self.revision.load(Acquire)
    }

    /// Makes every waiter of this process look at the socket again.
    pub fn revise(&self) {
        self.advance_revision(2);
    }

    fn advance_revision(&self, step: u64) {
        self.revision.fetch_add(step, SeqCst);
        self.channel.wake_own();
        self.sink.on_activity();
    }

    pub(super) fn begin_transit(&self) -> Transit<'_, C> {
        self.revision.fetch_add(1, SeqCst);
        let transit = Transit(self);
        self.sink.each_member(|set, member| _ = set.rewatch(member));
        transit
    }

    pub fn is_in_transit(&self) -> bool {
        !self.revision().is_multiple_of(2)
    }

    /// No call can use these events up before the next [`Transit`] has ended, so they hold till then.
    pub(super) fn set_standing_events(&self, events: Events) {
        self.standing.store(events, SeqCst);
    }

    #[inline]
    pub fn standing_events(&self) -> Events {
        self.standing.load(Acquire)
    }

    /// Runs `question` to the kernel socket, and gives the answer if it can be trusted along with
    /// what was read since the revision `before`.
    #[inline]
    pub fn outside_transit<T>(&self, before: u64, question: impl FnOnce() -> T) -> Option<T> {
        Some(question()).filter(|_| before.is_multiple_of(2) && self.revision() == before)
    }

    #[inline]
    pub fn congestions(&self) -> u64 {
        self.congestions.load(Acquire)
    }

    pub(super) fn note_congestion(&self) {
        self.congestions.fetch_add(1, Release);
        self.sink.on_activity();
    }

    /// Those of `wanted` that the kernel socket answers for.
    #[inline]
    pub fn kernel_share(&self, wanted: Events) -> Events {
        wanted & !self.withheld.load(Acquire)
    }

    /// Those of `wanted` that hold on the ring, not counting `peeked` bytes as readable.
    #[inline(always)]
    pub fn ring_events(&self, wanted: Events, peeked: usize, kernel: KernelSocket) -> Events {
        let standing = wanted & self.standing_events();
        let (wanted, mut events) = (wanted & self.on_ring.load(Acquire), 0);
        if wanted & READABLE != 0 && self.channel.is_readable(peeked, kernel) {
            events |= READABLE;
        }
        if wanted & WRITABLE != 0 && self.channel.is_writable() {
            events |= WRITABLE;
        }
        events & wanted | standing | self.held_error.load(Acquire)
    }

    /// Asks the partner to announce the next change in `wanted`.
    pub fn arm(&self, wanted: Events, slot: WaiterSlot) {
        if wanted & READABLE != 0 || self.may_get_stamps.load(Relaxed) {
            self.channel.await_bytes(slot);
        }
        if wanted & WRITABLE != 0 {
            self.channel.await_room(slot);
        }
    }

    /// Passes on what a wait saw on the kernel socket, so that the next call does not miss it.
    #[inline]
    pub fn note_kernel_events(&self, events: Events) {
        if events & !WRITABLE != 0 {
            self.kernel_has_news.store(true, Relaxed);
        }
    }

    #[inline]
    pub(super) fn has_kernel_news(&self) -> bool {
        self.kernel_has_news.load(Relaxed)
    }

    pub(super) fn clear_kernel_news(&self) {
        self.kernel_has_news.store(false, Relaxed);
    }
}

/// While the kernel socket is being rebuilt, it shows errors that are not the connection's.
pub(super) struct Transit<'a, C: Readiness + ?Sized>(&'a Link<C>);

impl<C: Readiness + ?Sized> Drop for Transit<'_, C> {
    fn drop(&mut self) {
        self.0.advance_revision(1);
        self.0.set_standing_events(0);
    }
}
