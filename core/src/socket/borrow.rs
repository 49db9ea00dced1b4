//! When a TCP flow is borrowed, and how each direction switches to the local ring.
//!
//! All of it happens inside the program's own sends and receives.

use std::sync::Arc;
use std::time::Duration;

use super::courtship::Courtship;
use super::holders::Holding;
use super::link::{FlowSink, Link};
use super::nic_stream::NicBorrow;
use super::options::{self, Blocking};
use super::state::{Direction, Origin, Socket};
use super::{process, take_back};
use crate::config;
use crate::proto::{FlowKey, Protocol};
use crate::ring::{Channel, rdma};
use crate::shm::ReaderPhase;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::{self, Errno};

pub(super) enum Stage {
    OnKernel,
    Pairing(Box<Courtship>),
    Borrowed(Borrow),
    OnNic(Box<NicBorrow>),
}

/// Where the next received byte comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inflow {
    /// The partner has not been invited to switch.
    Kernel,
    /// It has, and the bytes that it sent before switching are still to be read.
    Switching,
    Ring,
}

pub(super) struct Borrow {
    pub link: Arc<Link<Channel>>,
    pub inflow: Inflow,
    /// The flow is being given back, and only what is left in the queue keeps it here.
    pub draining: Option<Reason>,
    pub blocking: Blocking,
    /// While the service thread watches for a stall: how much the partner had read.
    pub delivered_at_tick: Option<u64>,
    pub kernel_checked: Moment,
    /// While the queue has bytes and those before them have not come: our count, and since when.
    pub gap: Option<(u64, Moment)>,
}

/// Whether the local ring has refused a flow that a ring to another host might take.
pub(super) fn may_be_elsewhere(reason: Reason) -> bool {
    use Reason::{LocalRingOff, NoSocketDiagnostics, PeerNotLocal};
    matches!(reason, PeerNotLocal | NoSocketDiagnostics | LocalRingOff)
}

impl Borrow {
    /// Whether there is no switch or give-back to move on.
    #[inline(always)]
    pub fn is_steady(&self) -> bool {
        self.inflow != Inflow::Kernel
            && self.link.sends_on_ring()
            && self.link.channel.partner_reading() == ReaderPhase::Inviting
            && !self.link.channel.ring().is_partner_gone()
            && !self.link.has_kernel_news()
    }

    /// Whether, besides, all that is left to receive comes through the ring.
    #[inline(always)]
    pub fn receives_steadily(&self) -> bool {
        self.inflow == Inflow::Ring && self.draining.is_none() && self.is_steady()
    }

    /// Whether a program that polls the empty queue is due to have the kernel socket looked at.
    #[inline]
    pub fn is_kernel_check_due(&self) -> bool {
        Moment::now() > self.kernel_checked + Duration::from_micros(20)
    }
}

impl Socket {
    /// Called at the start of every send and receive.
    #[inline(always)]
    pub(super) fn begin_stream(&mut self) {
        match &self.stage {
            Stage::Borrowed(borrow) if borrow.is_steady() => {}
            Stage::OnNic(borrow) if borrow.is_running() => self.review_nic(),
            _ => self.advance(),
        }
    }

    /// Counts a send or receive, if it can go to the kernel with nothing else to see to.
    #[inline(always)]
    pub fn rests_on_kernel(&mut self) -> bool {
        let owes_error = self.kept_error.is_some() || self.has_outlived_reader || self.owes_reset;
        match &mut self.stage {
            _ if owes_error || self.holding == Holding::Idle || self.protocol != Protocol::Tcp => {
                false
            }
            Stage::OnKernel => self.pinned.is_some() || !self.schedule.is_due(),
            Stage::Pairing(courtship) => self.pinned.is_none() && courtship.skips_call(),
            Stage::Borrowed(_) | Stage::OnNic(_) => false,
        }
    }

    #[inline(never)]
    fn advance(&mut self) {
        self.claim();
        if self.traffic.is_some() {
            return self.advance_nic();
        }
        if self.borrow().is_none() {
            if self.pinned.is_some() {
                self.stage = Stage::OnKernel;
                return;
            }
            if !self.schedule.is_due() {
                return;
            }
            if let Err(reason) = self.pair() {
                self.stay_on_kernel(reason);
            }
        }
        self.review();
        self.check_kernel_news();
        if self
            .borrow()
            .is_some_and(|borrow| borrow.inflow == Inflow::Kernel)
            && self.schedule.is_due()
        {
            self.schedule.back_off();
            self.lift_registrations(true);
        }
        self.switch_receiving();
        self.switch_sending();
    }

    fn stay_on_kernel(&mut self, reason: Reason) {
        let was_over_rdma =
            matches!(&self.stage, Stage::Pairing(courtship) if courtship.is_over_rdma());
        self.stage = Stage::OnKernel;
        match reason {
            _ if was_over_rdma => return self.note_rdma_setback(reason),
            _ if may_be_elsewhere(reason) && self.turn_to_nic() => {
                return self.advance_nic();
            }
            // A peer that has sent nothing may be a local one that is not established yet.
            Reason::PeerNotLocal if self.kernel_bytes[Direction::Receive] == 0 => {
                self.schedule.back_off()
            }
            _ if may_be_elsewhere(reason) || reason == Reason::UnseenBytes => {
                self.pinned = Some(reason);
            }
            _ => self.schedule.put_off(reason),
        }
        self.explain(reason);
    }

    fn pair(&mut self) -> Result<(), Reason> {
        if matches!(self.stage, Stage::OnKernel) {
            self.stage = Stage::Pairing(Box::new(self.start_pairing()?));
        }
        let Stage::Pairing(courtship) = &mut self.stage else {
            return Ok(());
        };
        let (sink, paired) = (Arc::clone(&courtship.sink), courtship.advance()?);
        let reason = courtship.reason;
        match paired {
            Some(channel) => self.adopt(channel, sink),
            None => self.explain(reason),
        }
        Ok(())
    }

    fn start_pairing(&mut self) -> Result<Courtship, Reason> {
        let kernel = self.kernel();
        let (Origin::Connected | Origin::Accepted, Some(local), Some(peer), Ok(info)) = (
            self.origin,
            kernel.local_address(),
            kernel.peer_address(),
            kernel.tcp_info(),
        ) else {
            return Err(Reason::NotConnected);
        };
        self.set_addresses(Some(local), Some(peer));
        if !info.is_established() {
            return Err(Reason::Closing);
        }
        if info.used_fast_open() {
            return Err(Reason::UnseenBytes);
        }
        if !config::current().local && !rdma::is_on() {
            return Err(Reason::LocalRingOff);
        }
        self.check_borrowable()?;
        let (key, sink) = (
            FlowKey::connected(self.protocol, local, peer),
            FlowSink::new(self.handle),
        );
        let capacity = take_back::safe_capacity(kernel).map_err(|_| Reason::OutOfResources)?;
        let nearby = match config::current().local {
            true => Courtship::start(kernel, key, capacity, Arc::clone(&sink)),
            false => Err(Reason::LocalRingOff),
        };
        nearby.or_else(|reason| self.court_over_rdma(reason, key, capacity, sink))
    }

    /// Whether only this process's hooks use the socket and wait on it.
    pub(super) fn check_holders(&mut self) -> Result<(), Reason> {
        process::check_borrowing_allowed()?;
        self.check_sole_user()?;
        self.check_registrations()
    }

    pub(super) fn check_borrowable(&mut self) -> Result<(), Reason> {
        self.check_holders()?;
        self.check_waits()?;
        match options::has_plain_delivery(self.kernel()) {
            true => Ok(()),
            false => Err(Reason::SocketOption),
        }
    }

    fn adopt(&mut self, channel: Channel, sink: Arc<FlowSink>) {
        let path = channel.ring().path();
        self.rdma_setback = None;
        self.stage = Stage::Borrowed(Borrow {
            link: Arc::new(Link::new(channel, sink)),
            inflow: Inflow::Kernel,
            draining: None,
            blocking: Blocking::of(self.kernel()),
            delivered_at_tick: None,
            kernel_checked: Moment::now(),
            gap: None,
        });

        self.show(Ok(path));
        self.schedule.retry_soon();
        let _ = self.begin_driving(Self::check_borrowable);
    }

    /// Invites the partner to switch, once nobody here would go on waiting on the kernel alone.
    pub(super) fn switch_receiving(&mut self) {
        if self
            .borrow()
            .is_some_and(|borrow| borrow.inflow == Inflow::Kernel)
            && !self.in_kernel.any_in(Direction::Receive)
            && self.are_registrations_lifted()
            && self.reconcile(Direction::Receive)
            && let Some(borrow) = self.borrow_mut()
        {
            borrow.inflow = Inflow::Switching;
            borrow.link.channel.invite();
        }
    }

    fn switch_sending(&mut self) {
        let may_switch = |borrow: &Borrow| {
            borrow.draining.is_none()
                && !borrow.link.sends_on_ring()
                && borrow.link.channel.partner_reading() == ReaderPhase::Inviting
                && take_back::would_fit(self.kernel(), borrow.link.channel.capacity())
        };
        if !self.in_kernel.any_in(Direction::Send)
            && self.borrow().is_some_and(may_switch)
            && self.reconcile(Direction::Send)
            && let Some(link) = self.link()
        {
            self.kernel().push();
            link.channel.open_after(self.kernel_bytes[Direction::Send]);
            link.set_sends_on_ring(true);
        }
    }

    /// How many bytes the kernel has seen the program read or write.
    pub(super) fn kernel_total(&self, direction: Direction) -> sys::Result<u64> {
        let syn = u64::from(self.origin == Origin::Connected);
        match direction {
            Direction::Receive => self.kernel().total_read(),
            Direction::Send => (self.kernel().total_written()).map(|total| total.wrapping_sub(syn)),
        }
    }

    /// Checks our count of one direction's bytes against the kernel's. A difference means that
    /// the program has some way of its own to the socket, unless another process explains it.
    pub(super) fn reconcile(&mut self, direction: Direction) -> bool {
        match self.kernel_total(direction) {
            Err(Errno::AGAIN) => false,
            Ok(total)
                if total == self.kernel_bytes[direction] || self.holding != Holding::Alone =>
            {
                self.kernel_bytes[direction] = total;
                true
            }
            _ => {
                self.pin(Reason::UnseenBytes);
                false
            }
        }
    }
}
