//! What carries a borrowed stream.

use std::ffi::c_int;
use std::sync::Arc;

use super::history::Totals;
use super::meter::Meter;
use super::source::Source;
use crate::handover::{Action, Event, PartnerView, TookBack};
use crate::ring::Responsiveness;
use crate::socket::base::Base;
use crate::socket::link::AnyLink;
use crate::stats::Path;
use crate::sys::buffers::BuffersMut;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{Errno, Result};

/// How a send on a ring has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sent {
    /// All that the source had.
    All,
    SourceFailed,
    /// The source has to fetch more first.
    SourceSlow,
    Full,
    /// It may take more at once.
    Again,
    /// The same, but other threads have to get at the socket first.
    TurnOver,
    /// The ring cannot be trusted.
    Broken,
    /// It has taken nothing, since its buffers are no longer those that the program has set.
    Outgrown,
}

impl Sent {
    pub fn of_failure(error: Errno) -> Self {
        match error {
            Errno::INPROGRESS => Self::SourceSlow,
            _ => Self::SourceFailed,
        }
    }
}

/// A method that returns an event has it reported to the machine.
pub(super) trait StreamPath {
    fn kind(&self) -> Path;

    /// Its readiness, for waits.
    fn link(&self) -> Arc<AnyLink>;

    fn send(&self, base: &Base, meter: &mut Meter, source: &mut impl Source, flags: c_int) -> Sent;

    /// Called after each send.
    fn review_send(&self, base: &Base, sent: Sent, heeds_congestion: bool) -> Option<Event>;

    /// Fills `buffers` as far as it can, from the start of what is unread. Fails if they are bad.
    fn receive(
        &self,
        base: &Base,
        meter: &mut Meter,
        buffers: &mut BuffersMut<'_>,
        is_peek: bool,
    ) -> Result<Option<Event>>;

    /// Called when a receive that needs more has found the ring empty.
    fn review_empty(&mut self, base: &Base, meter: &mut Meter, will_wait: bool) -> Option<Event>;

    /// Receives from the kernel socket before the switch. Gives `None` if the ring is next.
    fn receive_before_ring(
        &self,
        base: &Base,
        _: &Meter,
        buffers: &mut BuffersMut<'_>,
        flags: c_int,
    ) -> Option<Result<usize>> {
        Some(buffers.receive_from(base.kernel(), flags))
    }

    /// Moves to the kernel socket what the ring has not delivered. After a part it is called again.
    fn take_back(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack;

    /// What has happened that no view shows. Called before each call, and at each look.
    fn news(&mut self, base: &Base, meter: &mut Meter) -> Option<Event>;

    /// Takes in all that has arrived.
    fn gather(&self);

    /// Carries out one of the actions that concern only this kind of path.
    fn perform(&mut self, action: Action, base: &mut Base, meter: &mut Meter) -> Option<Event>;

    /// The bytes that the peer has not read or, on a NIC ring, acknowledged.
    fn undelivered(&self) -> usize;

    /// Counts that change with each arrival and each send.
    fn activity(&self) -> Totals;

    /// What it has carried.
    fn totals(&self) -> Totals;

    /// Whether that number has been closed behind our back, and may mean another file.
    fn is_lost(&self, _: KernelSocket) -> bool {
        false
    }

    fn partner(&self, _is_leaving: bool) -> PartnerView {
        PartnerView::default()
    }

    fn responsiveness(&self) -> Option<&Responsiveness> {
        None
    }
}
