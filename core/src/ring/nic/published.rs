//! What waiting threads see of a connection, without its lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use crate::proto::tcp::Engine;
use crate::sys::clock::Cycle;

#[derive(Default)]
pub struct Published {
    unread: AtomicUsize,
    arrivals: AtomicU64,
    /// The cycle at which it last turned readable. It stays 0 until somebody asks.
    unread_since: AtomicU64,
    is_writable: AtomicBool,
    awaits_bytes: AtomicBool,
    awaits_room: AtomicBool,
}

impl Published {
    #[inline]
    pub fn unread(&self) -> usize {
        self.unread.load(Acquire)
    }

    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Acquire)
    }

    pub fn ask_for_stamps(&self) {
        self.unread_since.fetch_max(1, Relaxed);
    }

    pub fn unread_since(&self) -> Option<Cycle> {
        (self.unread() > 0).then(|| Cycle(self.unread_since.load(Relaxed)))
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.is_writable.load(Acquire)
    }

    pub fn await_bytes(&self) {
        self.awaits_bytes.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn await_room(&self) {
        self.awaits_room.store(true, Relaxed);
        fence(SeqCst);
    }

    #[inline(always)]
    pub(super) fn follow(&self, engine: &Engine, unsent_limit: usize) {
        if self.unread_since.load(Relaxed) != 0 && self.unread() == 0 && engine.unread_len() > 0 {
            self.unread_since.store(Cycle::now().0, Relaxed);
        }
        self.unread.store(engine.unread_len(), Release);
        let is_writable = engine.is_writable() && 2 * engine.unsent_len() < unsent_limit;
        self.is_writable.store(is_writable, Release);
        // An edge that is seen has to find its bytes. Those that came with the engine count as one.
        self.arrivals
            .store(engine.totals().bytes_received + 1, Release);
    }

    /// The bytes have left with the engine.
    pub(super) fn forget_unread(&self) {
        self.unread.store(0, Release);
    }

    /// Says whether a thread has been waiting for what now holds, and has to be woken.
    #[inline(always)]
    pub(super) fn take_fulfilled_wishes(&self) -> bool {
        fence(SeqCst);
        let take = |wish: &AtomicBool| wish.load(Relaxed) && wish.swap(false, Relaxed);
        let has_bytes = self.unread() > 0 && take(&self.awaits_bytes);
        has_bytes | (self.is_writable() && take(&self.awaits_room))
    }
}
