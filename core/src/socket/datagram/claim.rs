//! A port claim: the finding that certain flows are for one socket of ours and for nobody else.
//!
//! A ring takes datagrams away from the kernel, so the service thread keeps checking that it holds.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use crate::fd::AnyHandle;
use crate::handover::{Refusal, Retry};
use crate::host::NOT_ADMITTED;
use crate::proto::FlowKey;
use crate::ring::nic::{self, LateOriginals, NicRing, Steering, Subscription};
use crate::service;
use crate::stats::Reason;
use crate::sys::filters::reverse_path;
use crate::sys::per_process::PerProcess;
use crate::sys::sock_diag::{self, UdpSocket};
use crate::sys::{lock, network, spin_until};

/// Listing a port's sockets takes some tens of microseconds, so many ports take turns.
const PORTS_PER_TICK: usize = 4;
const OVERFLOWED: Refusal = Refusal::new(Reason::Unread, Retry::Soon);

/// Not empty while the service thread watches them.
static CLAIMS: PerProcess<Mutex<Vec<Weak<PortClaim>>>> = PerProcess::new();

#[derive(Clone, Copy)]
pub struct Claimant {
    pub socket: AnyHandle,
    pub inode: u64,
}

impl Claimant {
    pub fn has_rival(&self, keys: &[FlowKey], sockets: &[UdpSocket]) -> bool {
        sockets.iter().any(|socket| {
            let receives = |key: &FlowKey| socket.could_receive(key.local().ip(), key.remote());
            socket.owner.inode != self.inode && keys.iter().any(receives)
        })
    }
}

pub struct NicClaim {
    pub ring: Arc<NicRing>,
    /// Those that its interface had.
    pub addresses: Vec<IpAddr>,
    /// The ring's, before anything was steered.
    pub overflows: u64,
    /// Flows that it takes from nobody else.
    pub diverted: Mutex<Vec<FlowKey>>,
}

pub struct PortClaim {
    /// Those that it takes from the kernel. All are on one port.
    keys: Vec<FlowKey>,
    claimant: Claimant,
    /// Without SO_REUSEADDR or SO_REUSEPORT, the kernel itself keeps rivals away.
    pub is_contestable: bool,
    nic: Option<NicClaim>,
    steering: Mutex<Option<Steering>>,
    /// Held while the claimant's kernel socket is counted, or is read and may be.
    pub counting: Mutex<()>,
    ending: OnceLock<Refusal>,
    /// What its end has left, until the socket takes that over.
    pub late_originals: Mutex<Option<LateOriginals>>,
}

impl PortClaim {
    pub fn new(
        keys: Vec<FlowKey>,
        claimant: Claimant,
        is_contestable: bool,
        nic: Option<NicClaim>,
    ) -> Arc<Self> {
        let claim = Arc::new(Self {
            keys,
            claimant,
            is_contestable,
            nic,
            steering: Mutex::default(),
            counting: Mutex::default(),
            ending: OnceLock::new(),
            late_originals: Mutex::default(),
        });
        if claim.is_contestable || claim.nic.is_some() {
            sock_diag::provide();
            let mut claims = lock(CLAIMS.get());
            if claims.is_empty() {
                let mut watch = Watch::default();
                service::schedule(move || watch.tick(), nic::TICK);
            }
            claims.push(Arc::downgrade(&claim));
        }
        claim
    }

    fn port(&self) -> u16 {
        let first_diverted = || lock(&self.nic.as_ref()?.diverted).first().copied();
        (self.keys.first().copied().or_else(first_diverted)).map_or(0, |key| key.local().port())
    }

    pub fn diverts(&self) -> bool {
        self.diverted_count() > 0
    }

    pub fn diverted_count(&self) -> usize {
        self.nic.as_ref().map_or(0, |nic| lock(&nic.diverted).len())
    }

    /// Diverts another flow, or has the device give copies again of one that was left. Says whether it is new.
    pub fn divert(&self, subscription: Subscription) -> Result<bool, Refusal> {
        let (mut steering, key) = (lock(&self.steering), subscription.key);
        let (Some(steering), Some(NicClaim { ring, diverted, .. })) = (&mut *steering, &self.nic)
        else {
            return Err(Reason::RingStarting.into());
        };
        let is_new = !steering.resume_copies(ring, &key);
        if is_new {
            steering.attach(ring, vec![subscription])?;
            lock(diverted).push(key);
            // A datagram that has just passed the filter may have yet to reach its socket.
            spin_until(nic::IN_FLIGHT, || false);
        }
        Ok(is_new)
    }

    /// The filter goes on diverting the group, should the kernel still deliver it.
    pub fn stop_copies(&self, key: &FlowKey) {
        if let (Some(steering), Some(NicClaim { ring, .. })) = (&*lock(&self.steering), &self.nic) {
            steering.stop_copies(ring, key);
        }
    }

    pub fn has(&self, key: &FlowKey) -> bool {
        self.keys.contains(key)
    }

    /// Whether rp_filter would let in all that its rules take.
    fn passes_reverse_path(&self, interface: u32) -> bool {
        let passes = |key| reverse_path::accepts(interface, key);
        !reverse_path::is_filtered(interface) || self.keys.iter().all(passes)
    }

    /// Installs the steering rules, unless the claim has ended meanwhile. Nobody can remove
    /// them before `count_backlog` has run.
    pub fn steer(
        &self,
        subscriptions: Vec<Subscription>,
        count_backlog: impl FnOnce(),
    ) -> Result<(), Refusal> {
        if !self.keys.is_empty() {
            self.check_rivals(&sockets_on(self.port())?)?;
        }
        let mut steering = lock(&self.steering);
        match (self.ending(), &self.nic) {
            (Some(ending), _) => Err(ending),
            (None, Some(NicClaim { ring, .. })) if !self.passes_reverse_path(ring.interface) => {
                Err(NOT_ADMITTED)
            }
            (None, Some(NicClaim { ring, .. })) => {
                (steering.get_or_insert_default()).attach(ring, subscriptions)?;
                // A frame that just missed the rules may have yet to reach its socket.
                spin_until(nic::IN_FLIGHT, || false);
                let _readers = lock(&self.counting);
                count_backlog();
                Ok(())
            }
            (None, None) => Ok(()),
        }
    }

    /// Once a datagram has come through the ring: returns when the kernel has all older ones.
    pub fn await_backlog(&self) {
        drop(lock(&self.steering));
    }

    /// Whether the kernel would give these flows' datagrams to one socket alone, even a group's.
    pub fn has_sole_receiver(&self) -> bool {
        let is_alone = |sockets: Vec<UdpSocket>| {
            let shares_diverted =
                |nic: &NicClaim| self.claimant.has_rival(&lock(&nic.diverted), &sockets);
            !self.claimant.has_rival(&self.keys, &sockets)
                && !self.nic.as_ref().is_some_and(shares_diverted)
        };
        sockets_on(self.port()).is_ok_and(is_alone)
    }

    /// It shows before the first datagram goes to the kernel again, or after an overflow once the
    /// ring has been polled.
    #[inline]
    pub fn ending(&self) -> Option<Refusal> {
        let has_overflowed = |nic: &&NicClaim| nic.ring.overflows() != nic.overflows;
        let overflow = || (self.nic.as_ref().filter(has_overflowed)).map(|_| OVERFLOWED);
        self.ending.get().copied().or_else(overflow)
    }

    /// When this returns, nothing more will arrive through a NIC ring. Takes no socket's lock.
    pub fn end(&self, ending: Refusal) {
        let _ = self.ending.set(ending);
        let mut steering = lock(&self.steering);
        if let (Some(steering), Some(NicClaim { ring, .. })) = (&*steering, &self.nic) {
            let late = steering.release(ring);
            *lock(&self.late_originals) = late;
        }
        // Only now, or a panic would leave rules that take the socket's datagrams for good.
        *steering = None;
    }

    /// Call it with no socket locked.
    pub fn end_and_tell(&self, ending: Refusal) {
        self.end(ending);
        self.claimant.socket.notify();
    }

    fn check_rivals(&self, sockets: &[UdpSocket]) -> Result<(), Reason> {
        match self.claimant.has_rival(&self.keys, sockets) {
            true => Err(Reason::SharedPort),
            false => Ok(()),
        }
    }
}

pub fn sockets_on(port: u16) -> Result<Vec<UdpSocket>, Reason> {
    sock_diag::udp_sockets_on(port).map_err(|_| Reason::NoSocketDiagnostics)
}

fn watched() -> Vec<Arc<PortClaim>> {
    let claims = lock(CLAIMS.get());
    claims.iter().filter_map(Weak::upgrade).collect()
}

/// Call it with no socket locked.
pub fn end_those_with_rivals(port: u16) {
    let mut claims = watched();
    claims.retain(|claim| claim.is_contestable && claim.port() == port && claim.ending().is_none());
    if claims.is_empty() {
        return;
    }
    let sockets = sockets_on(port);
    let sockets = sockets.as_deref().map_err(|&reason| reason);
    for claim in claims {
        if let Err(reason) = sockets.and_then(|sockets| claim.check_rivals(sockets)) {
            claim.end_and_tell(reason.into());
        }
    }
}

#[derive(Default)]
struct Watch {
    network_revision: u64,
    /// The ports that are still to be looked at in this round.
    ports: Vec<u16>,
}

impl Watch {
    fn tick(&mut self) -> Option<Duration> {
        let revision = nic::network_revision();
        let has_network_changed =
            std::mem::replace(&mut self.network_revision, revision) != revision;
        let (claims, mut addresses_of) = (watched(), BTreeMap::new());
        for claim in &claims {
            if let Some(NicClaim {
                ring, addresses, ..
            }) = claim.nic.as_ref().filter(|_| has_network_changed)
            {
                let read =
                    || network::interface(ring.interface).map(|interface| interface.addresses);
                let current = addresses_of.entry(ring.interface).or_insert_with(read);
                let is_same =
                    current.as_ref() == Ok(addresses) && claim.passes_reverse_path(ring.interface);
                let renewal = Refusal::STARTING;
                if let Some(ending) = ring.failure().or((!is_same).then_some(renewal)) {
                    claim.end(ending);
                }
            }
        }
        if self.ports.is_empty() {
            let contestable = claims.iter().filter(|claim| claim.is_contestable);
            self.ports.extend(contestable.map(|claim| claim.port()));
            self.ports.sort_unstable();
            self.ports.dedup();
        }
        (0..PORTS_PER_TICK)
            .filter_map(|_| self.ports.pop())
            .for_each(end_those_with_rivals);

        // An overflow ends a claim without telling its socket.
        let endings = claims.iter().map(|claim| Some((claim, claim.ending()?)));
        let ended: Vec<_> = endings.flatten().collect();
        for (claim, ending) in &ended {
            claim.end_and_tell(*ending);
        }
        let has_ended = |claim| ended.iter().any(|(ended, _)| Arc::as_ptr(ended) == claim);
        let mut all = lock(CLAIMS.get());
        all.retain(|claim| claim.strong_count() > 0 && !has_ended(claim.as_ptr()));
        let pause = match claims.iter().any(|claim| claim.is_contestable) {
            true => nic::TICK,
            false => service::until_beat(),
        };
        (!all.is_empty()).then_some(pause)
    }
}
