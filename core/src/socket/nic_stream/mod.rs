//! TCP on a NIC ring.
//!
//! The kernel socket is **parked** meanwhile: in repair mode, empty, and deaf to segments. Unlike on
//! the local ring, both directions move at once, and a give-back never waits for anyone.

mod borrow;
mod credentials;
mod detour;
mod give_back;
mod parked;
mod route;
mod traffic;

use std::sync::Arc;
use std::time::Instant;

use smallvec::smallvec;

pub use credentials::{begin_credential_change, end_credential_change};
pub(super) use parked::{is_disturbed, reset_if_orphaned};
pub(super) use traffic::Traffic;

use self::parked::Parked;
use super::borrow::Stage;
use super::carrier::{Carrier, Rings};
use super::link::Link;
use super::options::Blocking;
use super::state::Socket;
use crate::proto::tcp::Engine;
use crate::ring::AnyRing;
use crate::ring::nic::Connection;
use crate::shm::WaiterSlot;

pub(super) struct NicBorrow {
    pub link: Arc<Link<Arc<Connection>>>,
    pub blocking: Blocking,
    /// Absent while other threads are still being waited for to leave the kernel socket.
    parked: Option<Parked>,
    started: Instant,
    /// As it stood when the route was looked up.
    network_revision: u64,
    /// A give-back is waiting for the route to return.
    is_postponed: bool,
    retransmissions_counted: u64,
}

impl NicBorrow {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.parked.is_some()
    }
}

impl Socket {
    #[inline]
    pub(super) fn nic_borrow(&self) -> Option<&NicBorrow> {
        match &self.stage {
            Stage::OnNic(borrow) => Some(borrow),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn nic_borrow_mut(&mut self) -> Option<&mut NicBorrow> {
        match &mut self.stage {
            Stage::OnNic(borrow) => Some(borrow),
            _ => None,
        }
    }

    /// The connection, while a NIC ring runs it.
    #[inline]
    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        let borrow = self.nic_borrow().filter(|borrow| borrow.is_running())?;
        Some(&borrow.link.channel)
    }

    /// The most that a send can queue on the NIC ring.
    #[inline]
    pub(super) fn nic_send_buffer(&self) -> usize {
        let parked = self.nic_borrow().and_then(|borrow| borrow.parked.as_ref());
        parked.map_or(0, |parked| parked.terms.send_buffer)
    }

    /// Answers from the engine, once it has seen everything that has arrived.
    pub(super) fn ask_engine<T>(&mut self, question: impl FnOnce(&Engine) -> T) -> Option<T> {
        self.connection()?.ring().poll_all();
        self.review_nic();
        self.connection()?.inspect(question)
    }
}

impl Carrier for Arc<Connection> {
    fn rings(&self) -> Rings {
        smallvec![AnyRing::Nic(Arc::clone(self.ring()))]
    }

    #[inline]
    fn gather(&self) {
        self.ring().poll();
        self.ring().report_endings();
    }

    #[inline]
    fn unread(&self) -> usize {
        Connection::unread(self)
    }

    #[inline]
    fn arrivals(&self) -> u64 {
        Connection::arrivals(self)
    }

    fn await_bytes(&self, _: WaiterSlot) {
        Connection::await_bytes(self);
    }

    fn wake_own(&self) {
        self.ring().wake_sleepers();
    }

    #[inline]
    fn is_writable(&self) -> bool {
        Connection::is_writable(self)
    }

    fn await_room(&self, _: WaiterSlot) {
        Connection::await_room(self);
    }
}
