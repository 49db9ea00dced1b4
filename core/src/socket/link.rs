//! The part of a borrowed flow that waiting threads look at without the socket's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::carrier::Carrier;
use super::epoll_set::EpollSet;
use super::pool::Handle;
use super::state::Socket;
use crate::ring::FlowOwner;
use crate::shm::WaiterSlot;
use crate::sys::lock;
use crate::sys::poll::{Events, READABLE, WRITABLE};

/// The flow's sink: it passes the ring's news on to the socket and its epoll sets.
pub(super) struct FlowSink {
    socket: Handle<Socket>,
    /// Each set, and the flow's place in it.
    pub members: Mutex<Vec<(Handle<EpollSet>, usize)>>,
}

impl FlowSink {
    pub fn new(socket: Handle<Socket>) -> Arc<Self> {
        Arc::new(Self {
            socket,
            members: Mutex::default(),
        })
    }
}

impl FlowOwner for FlowSink {
    fn number(&self) -> Option<usize> {
        Some(self.socket.number())
    }

    fn on_activity(&self) {
        for &(set, member) in lock(&self.members).iter() {
            if let Some(mut set) = set.lock() {
                set.stir(member);
            }
        }
    }

    fn on_event(&self) {
        if let Some(mut socket) = self.socket.lock() {
            socket.attend();
        }
    }
}

pub type AnyLink = Link<dyn Carrier>;

pub struct Link<C: ?Sized> {
    pub(super) sink: Arc<FlowSink>,
    sends_on_ring: AtomicBool,
    /// Counts the changes that oblige a waiter to look at the socket again, in twos. It is odd
    /// during a [`Transit`].
    revision: AtomicU64,
    /// Counts the sends that found or left the queue too full to be writable.
    congestions: AtomicU64,
    kernel_has_news: AtomicBool,
    pub channel: C,
}

impl<C: Carrier> Link<C> {
    pub(super) fn new(channel: C, sink: Arc<FlowSink>) -> Self {
        Self {
            channel,
            sink,
            sends_on_ring: AtomicBool::new(false),
            revision: AtomicU64::new(0),
            congestions: AtomicU64::new(0),
            kernel_has_news: AtomicBool::new(false),
        }
    }
}

impl<C: Carrier + ?Sized> Link<C> {
    #[inline]
    pub fn sends_on_ring(&self) -> bool {
        self.sends_on_ring.load(Acquire)
    }

    pub(super) fn set_sends_on_ring(&self, on_ring: bool) {
        self.sends_on_ring.store(on_ring, Release);
        self.revise();
    }

    #[inline]
    pub fn revision(&self) -> u64 {
        self.revision.load(Acquire)
    }

    /// Makes every waiter of this process look at the socket again.
    pub(super) fn revise(&self) {
        self.advance_revision(2);
    }

    fn advance_revision(&self, step: u64) {
        self.revision.fetch_add(step, SeqCst);
        self.channel.wake_own();
        self.sink.on_activity();
    }

    /// The socket stays locked until the result is dropped.
    pub(super) fn begin_transit(&self) -> Transit<'_, C> {
        self.revision.fetch_add(1, SeqCst);
        Transit(self)
    }

    /// Runs `question` to the kernel socket, and gives the answer if it can be trusted.
    #[inline]
    pub(super) fn outside_transit<T>(&self, question: impl FnOnce() -> T) -> Option<T> {
        let before = self.revision();
        Some(question()).filter(|_| before.is_multiple_of(2) && self.revision() == before)
    }

    #[inline]
    pub(super) fn congestions(&self) -> u64 {
        self.congestions.load(Acquire)
    }

    pub(super) fn note_congestion(&self) {
        self.congestions.fetch_add(1, Release);
        self.sink.on_activity();
    }

    /// Those of `wanted` that the kernel socket answers for.
    #[inline]
    pub fn kernel_share(&self, wanted: Events) -> Events {
        if self.sends_on_ring() {
            wanted & !WRITABLE
        } else {
            wanted
        }
    }

    /// Those of `wanted` that hold on the ring, not counting `peeked` bytes as readable.
    #[inline]
    pub fn ring_events(&self, wanted: Events, peeked: usize) -> Events {
        let mut events = 0;
        if wanted & READABLE != 0 && self.channel.unread() > peeked {
            events |= READABLE;
        }
        if wanted & WRITABLE != 0 && self.sends_on_ring() && self.channel.is_writable() {
            events |= WRITABLE;
        }
        events & wanted
    }

    /// Asks the partner to announce the next change in `wanted`.
    pub fn arm(&self, wanted: Events, lane: WaiterSlot) {
        if wanted & READABLE != 0 {
            self.channel.await_bytes(lane);
        }
        if wanted & WRITABLE != 0 {
            self.channel.await_room(lane);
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
pub(super) struct Transit<'a, C: Carrier + ?Sized>(&'a Link<C>);

impl<C: Carrier + ?Sized> Drop for Transit<'_, C> {
    fn drop(&mut self) {
        self.0.advance_revision(1);
    }
}
