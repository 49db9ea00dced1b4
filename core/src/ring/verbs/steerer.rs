//! Who makes a queue pair's steering rules, and what goes with them. It shares no lock with the
//! data path.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use zerocopy::IntoBytes;

use super::bindings as c;
use super::context::is_mlx5;
use super::foreign::PairName;
use super::ipoib::Memberships;
use super::library::explain;
use super::queue_pair::QueuePair;
use super::rules::Rules;
use crate::guardian::Lease;
use crate::handover::Refusal;
use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowTag;
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::RuleTable;
use crate::stats::Reason;
use crate::sys::network::Interface;
use crate::sys::{Result, lock};

pub struct State {
    rules: Rules,
    pub memberships: Option<Memberships>,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for State {}

/// The fields are in the order in which they have to be destroyed.
pub struct Steerer {
    /// Held for as long as the firmware takes.
    pub state: Mutex<State>,
    /// The guardian makes the rules of a process that has dropped its privileges.
    lease: Mutex<Option<Lease>>,
    pair: Arc<QueuePair>,
    interface: u32,
    hears_standby_ports: bool,
    /// mlx5 destroys a flow table with its last rule, and builds it again for the next.
    drops_empty_tables: bool,
}

impl Steerer {
    pub fn new(
        pair: &Arc<QueuePair>,
        device: &c::ibv_device_attr,
        interface: &Interface,
        memberships: Option<Memberships>,
        hears_standby_ports: bool,
    ) -> Self {
        let rules = Rules::new(interface, pair.port, pair.received.has_tags());
        Self {
            state: Mutex::new(State { rules, memberships }),
            lease: Mutex::default(),
            pair: Arc::clone(pair),
            interface: interface.index,
            hears_standby_ports,
            drops_empty_tables: is_mlx5(device),
        }
    }

    pub fn has_lease_lapsed(&self) -> bool {
        lock(&self.lease).as_ref().is_some_and(Lease::has_lapsed)
    }

    pub fn clear(&self) {
        let mut state = lock(&self.state);
        state.rules.clear();
        let lease = lock(&self.lease).take();
        drop(lease);
        if let Some(memberships) = &mut state.memberships {
            memberships.groups.clear(&self.pair);
        }
    }

    fn install_by_guardian(&self, key: &FlowKey) -> Result<(), Refusal> {
        let mut lease = lock(&self.lease);
        let lease = match &mut *lease {
            Some(lease) => lease,
            none => {
                let name = PairName {
                    // SAFETY: the queue pair is alive.
                    handle: unsafe { (*self.pair.as_ptr()).handle },
                    port: self.pair.port.into(),
                };
                let commands = &self.pair.context.commands.fd;
                none.insert(Lease::of_queue_pair(
                    self.interface,
                    commands,
                    name.as_bytes(),
                )?)
            }
        };
        lease.install(key)
    }
}

/// A key for the same table that no frame has: its port is 0, and its addresses are reserved.
fn standing_key(like: &FlowKey) -> FlowKey {
    let (nobody, no_group): (IpAddr, IpAddr) = match like.local().ip() {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), [224, 0, 0, 0].into()),
        IpAddr::V6(_) => (
            Ipv6Addr::UNSPECIFIED.into(),
            [0xff00, 0, 0, 0, 0, 0, 0, 0].into(),
        ),
    };
    let local = SocketAddr::new(
        if like.is_multicast() {
            no_group
        } else {
            nobody
        },
        0,
    );
    match like.remote() {
        Some(_) => FlowKey::connected(like.protocol(), local, SocketAddr::new(nobody, 0)),
        None => FlowKey::bound(like.protocol(), local),
    }
}

impl RuleTable for Steerer {
    fn install(&self, key: &FlowKey, tag: FlowTag) -> Result<(), Reason> {
        // What a switch floods arrives on every port, and only TCP discards the copies.
        if self.hears_standby_ports && key.protocol() == Protocol::Udp {
            return Err(Reason::InterfaceUnsuitable);
        }
        let (State { rules, memberships }, pair) = (&mut *lock(&self.state), &*self.pair);
        if let Some(memberships) = memberships
            && pair.needs_attaching()
            && key.is_multicast()
        {
            return memberships.attach(pair, key);
        }
        let installed = rules.install(pair, key, tag);
        match installed.map_err(explain("install a steering rule")) {
            Err(Obstacle::NoPrivilege) => self.install_by_guardian(key).map_err(|it| it.reason),
            installed => installed.map_err(|_| Reason::RuleRefused),
        }
    }

    fn remove(&self, key: &FlowKey) -> Result<()> {
        let (State { rules, memberships }, pair) = (&mut *lock(&self.state), &*self.pair);
        pair.context.follow_descriptors();
        if self.drops_empty_tables && rules.is_last_in_table(key) {
            // Without it the next rule is only slower.
            // SAFETY: the pair is the context's, and outlives the rules.
            let _ =
                unsafe { rules.install_untagged(&pair.context, pair.as_ptr(), &standing_key(key)) };
        }
        let removed = match rules.has(key) {
            true => rules.remove(key),
            false if key.is_multicast() => Ok(()),
            false => (lock(&self.lease).as_ref()).map_or(Ok(()), |lease| lease.remove(key)),
        };
        let detached = (memberships.as_mut()).map_or(Ok(()), |it| it.follow_removal(pair, key));
        removed.and(detached)
    }
}
