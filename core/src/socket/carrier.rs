//! What a waiting thread needs of whatever carries a borrowed flow.

use smallvec::{SmallVec, smallvec};

use crate::ring::{AnyRing, Channel};
use crate::shm::WaiterSlot;

pub type Rings = SmallVec<[AnyRing; 2]>;

pub trait Carrier: Send + Sync {
    fn rings(&self) -> Rings;

    /// Called on every turn of a spin, with no lock held.
    fn gather(&self);

    /// How much there is to read, in no particular unit.
    fn unread(&self) -> usize;

    /// Changes whenever something arrives.
    fn arrivals(&self) -> u64;

    fn await_bytes(&self, lane: WaiterSlot);

    /// Wakes this process's waiters, after a change that was not an arrival.
    fn wake_own(&self);

    /// Asked only of a flow whose sends wait for room on the ring.
    fn is_writable(&self) -> bool {
        false
    }

    fn await_room(&self, _: WaiterSlot) {}

    /// Called when a receive may soon follow.
    fn prefetch(&self) {}
}

impl Carrier for Channel {
    fn rings(&self) -> Rings {
        smallvec![self.ring().any()]
    }

    #[inline]
    fn gather(&self) {
        match self.remote() {
            None => self.prefetch(),
            Some(remote) => remote.poll_once(),
        }
    }

    #[inline]
    fn unread(&self) -> usize {
        Self::unread(self)
    }

    #[inline]
    fn arrivals(&self) -> u64 {
        Self::arrivals(self)
    }

    fn await_bytes(&self, lane: WaiterSlot) {
        Self::await_bytes(self, lane);
    }

    fn wake_own(&self) {
        Self::wake_own(self);
    }

    #[inline]
    fn is_writable(&self) -> bool {
        Self::is_writable(self)
    }

    fn await_room(&self, lane: WaiterSlot) {
        Self::await_room(self, lane);
    }

    #[inline]
    fn prefetch(&self) {
        Self::prefetch(self);
    }
}
