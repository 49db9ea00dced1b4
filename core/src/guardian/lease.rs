//! A NIC ring whose rules the guardian holds, seen from the process that drives it.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::line::{self, GuardianId};
use super::message::{Answer, Failure, Order, Request};
use super::{AWAITING_GUARDIAN, NO_PRIVILEGE, Tuple, block_on};
use crate::handover::Refusal;
use crate::proto::{FlowKey, Protocol};
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::{Passed, PrivateFd};
use crate::sys::{self, Errno, network};

/// Dropping it removes the rules.
pub struct Lease {
    place: Place,
    tenure: GuardianId,
}

/// An interface's index, and a number that no other open ring of the process has.
#[derive(Clone, Copy)]
struct Place(u32, u16);

impl Place {
    fn new(interface: u32) -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(0);
        Self(interface, NEXT.fetch_add(1, Relaxed))
    }
}

/// A guardian that lends privileges to this process. It may wait for its welcome.
pub fn find_lender() -> Option<GuardianId> {
    block_on(line::reached(Duration::ZERO))
        .ok()
        .filter(|_| is_of_our_namespace())
        .and_then(|_| lender())
}

/// An interface's index means another interface elsewhere.
pub fn is_of_our_namespace() -> bool {
    line::descriptor().is_some_and(|fd| KernelSocket(fd).namespace() == network::namespace())
}

/// The same, if it is in contact already.
pub fn lender() -> Option<GuardianId> {
    line::present()
        .ok()
        .filter(|it| it.offer.lends)
        .map(|it| it.tenure)
}

impl Lease {
    /// For a verbs queue pair that the process has made itself. It does not wait: if the guardian
    /// refuses, so it does each rule.
    pub fn of_queue_pair(
        interface: u32,
        commands: &PrivateFd,
        name: &[u8],
    ) -> Result<Self, Refusal> {
        let tenure = lender().ok_or(NO_PRIVILEGE)?;
        let place = Place::new(interface);
        let request = request(place, Order::ImportRing, Tuple::default());
        let posted = tenure.post_with(request, name, &[commands.into()]);
        posted.map_err(|_| Reason::RingStarting)?;
        Ok(Self { place, tenure })
    }

    /// A seat on the interface's XDP program. Without `credentials`, it takes trust.
    pub fn take(
        tenure: GuardianId,
        interface: u32,
        credentials: Option<[&PrivateFd; 2]>,
        wants_queues: bool,
    ) -> Result<(Self, Answer), Refusal> {
        let place = Place::new(interface);
        let lease = || Self { place, tenure };
        let request = request(place, Order::OpenRing, Tuple::default());
        let shown = Vec::from_iter(credentials.iter().flatten().map(|it| Passed::from(*it)));
        match block_on(tenure.ask(request, &[wants_queues.into()], &shown)) {
            Ok(answer) => Ok((lease(), answer)),
            Err(Failure::Error(Errno::TIMEDOUT)) => {
                // The ring may yet open. Some drivers take seconds to attach.
                drop(lease());
                Err(Reason::RingStarting.into())
            }
            Err(Failure::Error(Errno::AGAIN | Errno::PIPE)) => Err(AWAITING_GUARDIAN),
            Err(failure) => Err(failure.into()),
        }
    }

    /// The socket and the memory of its next AF_XDP queue.
    pub fn take_queue(&self) -> sys::Result<Vec<PrivateFd>> {
        Ok(self.ask(Order::TakeQueue)?.files)
    }

    /// The guardian steers only this process's guarded sockets, which then await its answer.
    pub fn install(&self, key: &FlowKey) -> Result<(), Refusal> {
        let tuple = Tuple::of(key)
            .filter(|_| key.protocol() == Protocol::Tcp)
            .ok_or(NO_PRIVILEGE)?;
        let request = request(self.place, Order::InstallRule, tuple);
        Ok(self
            .tenure
            .submit(request, &[], &[])
            .map_err(Failure::from)?)
    }

    pub fn remove(&self, key: &FlowKey) -> sys::Result<()> {
        let tuple = Tuple::of(key).ok_or(Errno::INVAL)?;
        match self
            .tenure
            .post(request(self.place, Order::RemoveRule, tuple), &[])
        {
            // A dead guardian's rules go with the ring, which is about to close.
            Err(Errno::PIPE) => Ok(()),
            posted => posted,
        }
    }

    /// Whether the guardian is leaving, or has died.
    pub fn has_lapsed(&self) -> bool {
        self.tenure.is_over()
    }

    /// Only the service thread opens and closes a ring, so it may wait.
    fn ask(&self, order: Order) -> Result<Answer, Failure> {
        let request = request(self.place, order, Tuple::default());
        block_on(self.tenure.ask(request, &[], &[]))
    }
}

fn request(Place(interface, ring): Place, order: Order, tuple: Tuple) -> Request {
    Request {
        ring,
        interface,
        ..Request::new(order, tuple)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.ask(Order::CloseRing);
    }
}
