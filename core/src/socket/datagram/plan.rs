//! Which steering rules a socket can have on an interface without robbing another socket.
//!
//! A flow that other sockets could get too is diverted, if the ring can do that. Otherwise a group's
//! rule takes its datagrams from every member on the host. So it is installed only if all the
//! sockets that could get them are ours, and then for all of them at once.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustc_hash::FxHashMap;

use super::claim::{self, Claimant};
use super::driver::Datagram;
use super::group_filter;
use super::options::Options;
use crate::config;
use crate::fd::AnyHandle;
use crate::handover::Sight;
use crate::host;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::SourceFilter;
use crate::socket::kinds::{SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::filters::reverse_path;
use crate::sys::network::Interface;
use crate::sys::sock_diag::UdpSocket;

/// One socket as it stood, and the flows that it is to get.
pub struct Candidate {
    pub claimant: Claimant,
    pub revision: u64,
    pub options: Arc<Options>,
    joined: Vec<(IpAddr, SourceFilter)>,
    sight: Sight,
    /// The flows that the kernel has delivered to it through this interface.
    admitted: Vec<(FlowKey, Arc<AtomicBool>)>,
    pub flows: Vec<(FlowKey, SourceFilter)>,
    /// For each of those that is one admitted sender's.
    pub heard: FxHashMap<FlowKey, Arc<AtomicBool>>,
    /// Those that need no steering rule. The kernel goes on applying every filter to them.
    pub diverted: Vec<FlowKey>,
}

impl Candidate {
    fn of(socket: &mut Datagram, interface: u32) -> Result<Self, Reason> {
        let options = socket.check_borrowable()?;
        socket.base.check_waits()?;
        if !socket.flows.has_received || options.device.is_some_and(|device| device != interface) {
            return Err(Reason::NotBusy);
        }
        let (kernel, mut joined) = (socket.base.kernel(), Vec::new());
        let groups = socket.multicast.groups.iter();
        for &group in groups.filter(|&&group| options.covers(group)) {
            let filter = group_filter::membership(kernel, interface, group)
                .map_err(|_| Reason::SocketOption)?;
            joined.extend(filter.map(|filter| (group, filter)));
        }
        let senders = socket.flows.senders.admitted.iter();
        let admitted = senders
            .filter(|(key, sender)| key.is_multicast() || sender.interface == Some(interface));
        socket.flows.generation.get_or_insert_with(host::generation);
        Ok(Self {
            sight: host::sight(options.namespace),
            admitted: admitted
                .map(|(key, sender)| (*key, Arc::clone(&sender.heard)))
                .collect(),
            heard: FxHashMap::default(),
            claimant: Claimant {
                socket: socket.base.handle,
                inode: kernel.inode().map_err(|_| Reason::Closing)?,
            },
            revision: socket.flows.revision,
            options,
            joined,
            flows: Vec::new(),
            diverted: Vec::new(),
        })
    }

    fn key(&self, address: IpAddr) -> FlowKey {
        let local = SocketAddr::new(address, self.options.local.port());
        match self.options.peer {
            // Frames have no scope.
            Some(peer) => FlowKey::connected(Protocol::Udp, local, (peer.ip(), peer.port()).into()),
            None => FlowKey::bound(Protocol::Udp, local),
        }
    }

    /// By default it also gets the groups that others on its port have joined. The wildcard stands
    /// for those, unless one of the user's rules might name them.
    fn groups_heard(&self, shares_port: bool) -> Vec<IpAddr> {
        let (options, bound) = (&self.options, self.options.local.ip().to_canonical());
        let others = match bound.is_multicast() {
            true => vec![bound],
            false if options.peer.is_some() || !config::current().rules.is_empty() => Vec::new(),
            false => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
        };
        let is_heard = |&group: &IpAddr| {
            shares_port
                && options.covers(group)
                && options.family_of(group).hears_all_groups
                && self.filter_for(group).is_none()
        };
        let joined = self.joined.iter().map(|(group, _)| *group);
        joined.chain(others.into_iter().filter(is_heard)).collect()
    }

    fn gets_nothing(&self) -> bool {
        self.flows.is_empty() && self.diverted.is_empty()
    }

    fn filter_for(&self, group: IpAddr) -> Option<&SourceFilter> {
        let found = self.joined.iter().find(|(joined, _)| *joined == group);
        found.map(|(_, filter)| filter)
    }
}

/// Runs `work` on a socket from the service thread, unless it has been closed.
pub fn with_socket<T>(
    handle: AnyHandle,
    work: impl FnOnce(&mut Datagram) -> T,
) -> Result<T, Reason> {
    match SOCKETS.find(handle).as_deref_mut() {
        Some(Socket::Datagram(socket)) => Ok(work(socket)),
        _ => Err(Reason::Closing),
    }
}

/// The first candidate is `initiator`. Fails if it would get nothing.
pub fn make(
    initiator: AnyHandle,
    interface: &Interface,
    can_divert: impl Fn() -> bool,
) -> Result<Vec<Candidate>, Reason> {
    let mut first = with_socket(initiator, |socket| Candidate::of(socket, interface.index))??;
    let port = first.options.local.port();
    let on_port = claim::sockets_on(port)?;
    let mut refusal = Reason::Udp;
    let addresses = interface.addresses.iter();
    for &address in addresses.filter(|&&address| first.options.covers(address)) {
        let key = first.key(address);
        let is_rival = |socket: &UdpSocket| {
            socket.owner.inode != first.claimant.inode
                && socket.could_receive(address, key.remote())
        };
        if !first.options.may_receive(&key) {
            refusal = Reason::ExcludedByRule;
        } else if !on_port.iter().any(is_rival) {
            first.flows.push((key, SourceFilter::ALL));
        } else if can_divert() {
            first.diverted.push(key);
        } else {
            refusal = Reason::SharedPort;
        }
    }
    let groups = first.groups_heard(on_port.len() > 1);
    if !groups.is_empty() && can_divert() {
        first.joined.clear();
        for group in groups {
            match first.key(group) {
                key if first.options.may_receive(&key) => first.diverted.push(key),
                _ => refusal = Reason::ExcludedByRule,
            }
        }
    }

    let mut candidates = vec![first];
    if on_port.len() > 1 && !candidates[0].joined.is_empty() {
        for mut socket in SOCKETS.each() {
            if let Socket::Datagram(sibling) = &mut *socket
                && sibling.base.handle.number() != initiator.number()
                && sibling.base.local().map(|local| local.port()) == Some(port)
            {
                candidates.extend(Candidate::of(sibling, interface.index));
            }
        }
    }
    // A socket that gets one group needs its other groups in the same plan, or two plans would
    // take it from each other.
    let mut seen = BTreeSet::new();
    while let Some(group) = next_group(&candidates, &seen) {
        seen.insert(group);
        if let Err(reason) = add_group(&mut candidates, group, &on_port) {
            refusal = reason;
        }
    }
    if candidates[0].gets_nothing() {
        return Err(refusal);
    }
    narrow(&mut candidates, interface.index);
    if candidates[0].gets_nothing() {
        return Err(Reason::NotAdmitted);
    }
    candidates.retain(|candidate| !candidate.gets_nothing());
    Ok(candidates)
}

/// Where the host filters, each rule is for one sender that the kernel has delivered from.
fn narrow(candidates: &mut [Candidate], interface: u32) {
    let (is_open, checks_sources) = (
        candidates[0].sight == Sight::Open,
        reverse_path::is_filtered(interface),
    );
    let needs_route = |key: &FlowKey| checks_sources && key.local().is_ipv4();
    let mut admitted: FxHashMap<_, _> = (candidates.iter_mut())
        .flat_map(|it| it.admitted.drain(..))
        .collect();
    admitted.retain(|key, _| !checks_sources || reverse_path::accepts(interface, key));
    for candidate in candidates {
        for (wide, filter) in std::mem::take(&mut candidate.flows) {
            if is_open && !needs_route(&wide) {
                candidate.flows.push((wide, filter));
                continue;
            }
            let is_wanted = |key: &FlowKey| {
                key.remote()
                    .is_some_and(|sender| filter.admits(|| sender.ip()))
            };
            for (key, heard) in admitted
                .iter()
                .filter(|(key, _)| wide.covers(key) && is_wanted(key))
            {
                candidate.flows.push((*key, SourceFilter::ALL));
                candidate.heard.insert(*key, Arc::clone(heard));
            }
        }
    }
}

fn next_group(candidates: &[Candidate], seen: &BTreeSet<IpAddr>) -> Option<IpAddr> {
    let (first, others) = candidates.split_at(1);
    let served = others.iter().filter(|other| !other.flows.is_empty());
    let included = first.iter().chain(served);
    let mut groups = included.flat_map(|it| &it.joined).map(|(group, _)| *group);
    groups.find(|group| !seen.contains(group))
}

fn add_group(
    candidates: &mut [Candidate],
    group: IpAddr,
    on_port: &[UdpSocket],
) -> Result<(), Reason> {
    let wants_all = |it: &Candidate| it.filter_for(group) == Some(&SourceFilter::ALL);
    let admits_all = candidates.iter().any(wants_all);
    let mut sinks = Vec::new();
    for socket in on_port.iter().filter(|it| it.could_receive(group, None)) {
        let is_it = |candidate: &Candidate| candidate.claimant.inode == socket.owner.inode;
        let (Some(position), None) = (candidates.iter().position(is_it), socket.remote) else {
            return Err(Reason::SharedPort);
        };
        let candidate = &candidates[position];
        if !candidate.options.may_receive(&candidate.key(group)) {
            return Err(Reason::ExcludedByRule);
        }
        match candidate.filter_for(group) {
            Some(filter) => sinks.push((position, filter.clone())),
            None if !candidate.options.family_of(group).hears_all_groups => {}
            None if admits_all => sinks.push((position, SourceFilter::ALL)),
            // It would get whatever any socket on the host has asked for.
            None => return Err(Reason::SharedPort),
        }
    }
    for (position, filter) in sinks {
        let key = candidates[position].key(group);
        candidates[position].flows.push((key, filter));
    }
    Ok(())
}
