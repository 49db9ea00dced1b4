//! What a waiting thread needs of whatever carries a borrowed flow.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::ring::nic::Connection;
use crate::ring::{AnyRing, Channel, Transport};
use crate::shm::{WaiterSlot, WriterPhase};
use crate::stats::Path;
use crate::sys::clock::Cycle;
use crate::sys::kernel_socket::KernelSocket;

pub type Rings = SmallVec<[AnyRing; 2]>;

/// The defaults are those of no ring at all.
pub trait Readiness: Send + Sync {
    fn rings(&self) -> Rings {
        Rings::new()
    }

    /// Called on every turn of a spin, with no lock held.
    fn gather(&self) {}

    /// Called when a receive may soon follow.
    fn prefetch(&self) {}

    /// How much there is to read, in no particular unit.
    fn unread(&self) -> usize {
        0
    }

    /// The same with what is on its way to the kernel socket, which would otherwise show on neither.
    fn unreceived(&self) -> usize {
        self.unread()
    }

    /// Whether that cannot be read yet, since earlier bytes have yet to reach the kernel socket.
    fn follows_gap(&self, _: KernelSocket) -> bool {
        false
    }

    /// Whether a receive would find more than `peeked` of it. Waits ask this through one virtual call.
    fn is_readable(&self, peeked: usize, kernel: KernelSocket) -> bool {
        self.unreceived() > peeked && !self.follows_gap(kernel)
    }

    /// Whether input may have moved to the kernel socket. One who has asked that before the ring
    /// has to ask it again.
    fn is_recalled(&self) -> bool {
        false
    }

    /// Changes whenever something arrives.
    fn arrivals(&self) -> u64 {
        0
    }

    /// From now on, [`Self::unread_since`] is wanted.
    fn ask_for_stamps(&self) {}

    /// When the oldest of what is unread arrived, if that is known.
    fn unread_since(&self, _recently: Cycle) -> Option<Cycle> {
        None
    }

    /// Whether the kernel socket has been given all that was to arrive on the ring.
    fn has_ended(&self) -> bool {
        false
    }

    /// Asked only of a flow whose sends wait for room on the ring.
    fn is_writable(&self) -> bool {
        false
    }

    fn await_bytes(&self, _: WaiterSlot) {}

    fn await_room(&self, _: WaiterSlot) {}

    /// Asks to be stirred by the next arrival, and says whether it will be.
    fn await_stir(&self) -> bool {
        false
    }

    /// Wakes this process's waiters, after a change that was not an arrival.
    fn wake_own(&self) {}
}

/// For a socket that has only an error to show.
impl Readiness for () {}

impl<T: Transport> Readiness for Channel<T> {
    fn rings(&self) -> Rings {
        smallvec![self.transport.ring()]
    }

    fn gather(&self) {
        self.transport.poll_once();
        self.prefetch();
    }

    fn prefetch(&self) {
        Self::prefetch(self);
    }

    fn unread(&self) -> usize {
        Self::unread(self)
    }

    fn unreceived(&self) -> usize {
        Self::unreceived(self)
    }

    fn follows_gap(&self, kernel: KernelSocket) -> bool {
        Self::follows_gap(self, kernel)
    }

    fn is_recalled(&self) -> bool {
        self.incoming().is_frozen()
    }

    fn arrivals(&self) -> u64 {
        Self::arrivals(self)
    }

    fn ask_for_stamps(&self) {
        self.incoming().ask_for_stamps();
    }

    fn unread_since(&self, recently: Cycle) -> Option<Cycle> {
        self.incoming().unread_since(recently)
    }

    fn has_ended(&self) -> bool {
        self.partner_writing() == WriterPhase::Closed && self.unread() == 0
    }

    fn is_writable(&self) -> bool {
        Self::is_writable(self)
    }

    fn await_bytes(&self, slot: WaiterSlot) {
        Self::await_bytes(self, slot);
    }

    fn await_room(&self, slot: WaiterSlot) {
        Self::await_room(self, slot);
    }

    fn await_stir(&self) -> bool {
        let is_local = T::PATH == Path::Local;
        is_local
            .then(|| self.await_bytes(WaiterSlot::WATCHDOG))
            .is_some()
    }

    fn wake_own(&self) {
        Self::wake_own(self);
    }
}

impl Readiness for Arc<Connection> {
    fn rings(&self) -> Rings {
        smallvec![AnyRing::Nic(Arc::clone(self.ring()))]
    }

    fn gather(&self) {
        self.ring().poll();
        self.ring().report_endings();
    }

    fn unread(&self) -> usize {
        Connection::unread(self)
    }

    fn arrivals(&self) -> u64 {
        self.published.arrivals()
    }

    fn ask_for_stamps(&self) {
        self.published.ask_for_stamps();
    }

    fn unread_since(&self, _: Cycle) -> Option<Cycle> {
        self.published.unread_since()
    }

    fn is_writable(&self) -> bool {
        self.published.is_writable()
    }

    fn await_bytes(&self, _: WaiterSlot) {
        self.published.await_bytes();
    }

    fn await_room(&self, _: WaiterSlot) {
        self.published.await_room();
    }

    fn wake_own(&self) {
        self.ring().wake_sleepers();
    }
}
