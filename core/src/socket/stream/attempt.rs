//! Attempts to pair a stream, which the program's own sends and receives move on.

use super::meter::Meter;
use super::route::Egress;
use super::take_back;
use crate::config;
use crate::fd::Direction;
use crate::handover::{Refusal, Retry, RingKind};
use crate::proto::{FlowKey, Protocol};
use crate::ring::{local, nic, rdma};
use crate::socket::base::Base;
use crate::socket::options;
use crate::stats::Reason;
use crate::sys::seccomp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Neither connect nor listen has been called in this process.
    Fresh,
    Connected,
    Accepted,
}

pub(super) enum Pairing {
    Local(Box<local::Pairing>),
    Rdma(rdma::Pairing),
}

impl Pairing {
    pub fn start(
        ring: RingKind,
        base: &mut Base,
        meter: &Meter,
        (origin, has_had_partner): (Origin, bool),
    ) -> Result<Self, Refusal> {
        let kernel = base.kernel();
        if origin == Origin::Fresh {
            return Err(Reason::NotConnected.into());
        }
        let key = established_key(base)?;
        if ring == RingKind::Local && !config::current().local {
            return Err(rule_out_local(Reason::LocalRingOff, base, false));
        }
        check_borrowable(base, ring).map_err(|reason| match reason {
            // Only a NIC ring has timestamps.
            Reason::SocketOption
                if has_nic_ring(base) && check_delivery(base, RingKind::Nic).is_ok() =>
            {
                Refusal::new(reason, Retry::NextRing)
            }
            _ => reason.into(),
        })?;
        let sink = base.sink();
        let capacity = take_back::safe_capacity(kernel).map_err(|_| Reason::OutOfResources)?;
        if ring == RingKind::Rdma && seccomp::is_restricted() {
            return Err(Refusal::new(Reason::Sandboxed, Retry::NextRing));
        } else if ring == RingKind::Rdma {
            let has_connected = origin == Origin::Connected;
            return rdma::Pairing::start(key, has_connected, capacity, sink).map(Self::Rdma);
        }
        match local::Pairing::start(kernel, (key, capacity), sink, has_had_partner, || {
            has_other_ring(base)
        }) {
            Err(refusal) if refusal.retry == Retry::NextRing => {
                let may_be_early = meter.on_kernel[Direction::Receive] == 0;
                Err(rule_out_local(refusal.reason, base, may_be_early))
            }
            started => started.map(Box::new).map(Self::Local),
        }
    }
}

pub(super) fn established_key(base: &mut Base) -> Result<FlowKey, Refusal> {
    let kernel = base.kernel();
    let addresses = kernel.local_address().zip(kernel.peer_address());
    let (Some((local, peer)), Ok(info)) = (addresses, kernel.tcp_info()) else {
        return Err(Reason::NotConnected.into());
    };
    base.set_addresses(Some(local), Some(peer));
    if !info.is_established() {
        return Err(Reason::Closing.into());
    }
    if info.used_fast_open() {
        return Err(Refusal::new(Reason::UnseenBytes, Retry::Never));
    }
    Ok(FlowKey::connected(Protocol::Tcp, local, peer))
}

fn has_other_ring(base: &Base) -> bool {
    rdma::is_on() && Egress::to_peer(base).is_ok() || has_nic_ring(base)
}

fn has_nic_ring(base: &Base) -> bool {
    let has_nic = |egress: Egress| nic::check_possible(egress.route.interface, base.lane()).is_ok();
    nic::is_possible() && Egress::to_peer(base).is_ok_and(has_nic)
}

/// A peer on this host that has sent nothing `may_be_early`, and just not be established yet.
fn rule_out_local(reason: Reason, base: &Base, may_be_early: bool) -> Refusal {
    let is_loopback = (base.local()).is_some_and(|local| local.ip().to_canonical().is_loopback());
    let is_for_rdma = rdma::is_on() && !config::current().local && !is_loopback;
    let has_others = rdma::is_on() || nic::is_possible();
    let retry = match has_others && (is_for_rdma || !Egress::leads_to_this_host(base)) {
        true => Retry::NextRing,
        false if may_be_early => Retry::Later,
        false => Retry::Never,
    };
    Refusal::new(reason, retry)
}

pub(super) fn check_borrowable(base: &mut Base, ring: RingKind) -> Result<(), Reason> {
    check_use(base, ring)?;
    check_delivery(base, ring)
}

/// Who uses the socket, and how they wait.
pub(super) fn check_use(base: &mut Base, ring: RingKind) -> Result<(), Reason> {
    base.check_holders()?;
    // A NIC ring cannot take one direction alone.
    let is_sending_enough = ring != RingKind::Nic && base.is_feed();
    base.check_waits()
        .or_else(|reason| is_sending_enough.then_some(()).ok_or(reason))
}

pub(super) fn check_delivery(base: &mut Base, ring: RingKind) -> Result<(), Reason> {
    base.refuse_for(options::unserved_delivery(base.kernel(), ring))
}
