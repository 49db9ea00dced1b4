//! Which flows a socket can get from an interface without robbing another socket.
//!
//! One that others could get too, now or as soon as they join, is diverted. Any other is steered.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::claim::{self, Claimant};
use super::driver::Datagram;
use super::options::Options;
use super::{group_filter, reinjection};
use crate::config;
use crate::fd::AnyHandle;
use crate::handover::Sight;
use crate::host;
use crate::proto::FlowKey;
use crate::socket::kinds::{SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::filters::reverse_path;
use crate::sys::network::Interface;

/// A flow that has a steering rule. If it is one admitted sender's, its datagrams set the flag.
pub type Steered = (FlowKey, Option<Arc<AtomicBool>>);

/// A socket as it stood, and the flows that it is to get.
pub struct Plan {
    pub claimant: Claimant,
    pub revision: u64,
    pub options: Arc<Options>,
    joined: Vec<IpAddr>,
    pub sight: Sight,
    /// The flows that the kernel has delivered to it through this interface.
    admitted: Vec<Steered>,
    pub steered: Vec<Steered>,
    /// The kernel goes on applying every filter to these.
    pub diverted: Vec<FlowKey>,
}

impl Plan {
    /// Fails if the socket would get nothing.
    pub fn make(
        socket: AnyHandle,
        interface: &Interface,
        check_diverter: impl Fn() -> Result<(), Reason>,
    ) -> Result<Self, Reason> {
        let mut plan = with_socket(socket, |socket| Self::begin(socket, interface.index))??;
        let on_port = claim::sockets_on(plan.options.local.port())?;
        let (mut refusal, options) = (Reason::Udp, Arc::clone(&plan.options));
        let addresses = interface.addresses.iter().copied();
        let own = addresses.filter(|&address| options.covers(address));
        // Other members are to be expected on a group's port.
        let expects_rivals = options.is_shareable && !plan.joined.is_empty();
        let groups = plan.groups_heard(on_port.len() > 1);
        for (address, is_group) in
            (own.map(|it| (it, false))).chain(groups.into_iter().map(|it| (it, true)))
        {
            let key = options.key_for(address);
            let is_shared = is_group || plan.claimant.has_rival(&[key], &on_port);
            if !options.may_receive(&key) {
                refusal = Reason::ExcludedByRule;
                continue;
            }
            let check_diverting = || match reinjection::stage_for(&options, address) {
                None if is_group => Err(Reason::SocketOption),
                _ => check_diverter(),
            };
            match (is_shared || expects_rivals).then(check_diverting) {
                Some(Ok(())) => plan.diverted.push(key),
                // A member would otherwise show as on the ring, with its groups on the kernel.
                Some(Err(reason)) if plan.joined.contains(&address) => return Err(reason),
                Some(Err(_)) if is_shared => refusal = Reason::SharedPort,
                _ => plan.steered.push((key, None)),
            }
        }
        plan.is_useful().then_some(()).ok_or(refusal)?;
        plan.narrow(interface.index);
        plan.is_useful().then_some(plan).ok_or(Reason::NotAdmitted)
    }

    fn begin(socket: &mut Datagram, interface: u32) -> Result<Self, Reason> {
        let options = socket.check_borrowable()?;
        socket.base.check_waits()?;
        // Port 0 stands for any of the peer's, which no rule can say.
        if options.peer.is_some_and(|peer| peer.port() == 0) {
            return Err(Reason::Udp);
        }
        if socket.flows.receives_owed > 0 {
            return Err(Reason::Unread);
        }
        if !socket.flows.has_received || options.device.is_some_and(|device| device != interface) {
            return Err(Reason::NotBusy);
        }
        let (kernel, mut joined) = (socket.base.kernel(), Vec::new());
        let groups = socket.multicast.groups.iter();
        for &group in groups.filter(|&&group| options.covers(group)) {
            let filter = group_filter::membership(kernel, interface, group)
                .map_err(|_| Reason::SocketOption)?;
            joined.extend(filter.map(|_| group));
        }
        let senders = socket.flows.senders.admitted.iter();
        let admitted = senders.filter(|(_, sender)| sender.interface == Some(interface));
        socket.flows.generation.get_or_insert_with(host::generation);
        Ok(Self {
            sight: host::sight(options.namespace),
            admitted: admitted
                .map(|(key, sender)| (*key, Some(Arc::clone(&sender.heard))))
                .collect(),
            claimant: Claimant {
                socket: socket.base.handle,
                inode: kernel.inode().map_err(|_| Reason::Closing)?,
            },
            revision: socket.flows.revision,
            options,
            joined,
            steered: Vec::new(),
            diverted: Vec::new(),
        })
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
        let is_heard = |group: &IpAddr| {
            shares_port
                && options.covers(*group)
                && options.family_of(*group).hears_all_groups
                && !self.joined.contains(group)
        };
        let joined = self.joined.iter().copied();
        joined.chain(others.into_iter().filter(is_heard)).collect()
    }

    fn is_useful(&self) -> bool {
        !self.steered.is_empty() || !self.diverted.is_empty()
    }

    /// Where the host filters, each rule is for one sender that the kernel has delivered from.
    fn narrow(&mut self, interface: u32) {
        let checks_sources = reverse_path::is_filtered(interface);
        (self.admitted).retain(|(key, _)| !checks_sources || reverse_path::accepts(interface, key));
        for (wide, heard) in std::mem::take(&mut self.steered) {
            let needs_route = checks_sources && wide.local().is_ipv4();
            if self.sight == Sight::Open && !needs_route {
                self.steered.push((wide, heard));
            } else {
                let admitted = self.admitted.iter().filter(|(key, _)| wide.covers(key));
                self.steered.extend(admitted.cloned());
            }
        }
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

/// The same for work that was begun at this `revision` of its flows.
pub fn unless_given_back(handle: AnyHandle, revision: u64, work: impl FnOnce(&mut Datagram)) {
    let _ = with_socket(handle, |socket| {
        (socket.flows.revision == revision).then(|| work(socket))
    });
}
