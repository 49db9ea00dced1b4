//! Putting the datagrams that a NIC ring has delivered into their kernel socket, as if they came
//! from their senders.
//!
//! A group's must reach no other member again. Unless there is none, they go over loopback to a spare
//! port, from which a BPF program assigns them to the one socket.

use std::cell::OnceCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::net::SocketType;
use rustix::net::sockopt::set_ipv6_add_membership;

use super::claim::PortClaim;
use super::group_filter;
use super::options::Options;
use crate::proto::{ETHERNET_HEADER, Framing, HeaderTemplate};
use crate::ring::assigner::{Assigner, Stage};
use crate::ring::nic::NicRing;
use crate::shm::datagram::Queued;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::{self, LOOPBACK_INDEX};
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw_ip::LoopbackInjector;
use crate::sys::span::SpanMut;
use crate::sys::{self, Errno, address, seccomp};

/// Loopback delivers within the send, unless RPS moves that to another core.
const DELIVERY_LIMIT: Duration = Duration::from_millis(20);

/// Where a group's datagrams can be assigned to a socket with these options.
pub fn stage_for(options: &Options, group: IpAddr) -> Option<Stage> {
    let needs_address = group.is_ipv6() && options.v6.reports_destination;
    match options.peer {
        Some(_) => Some(Stage::Ingress),
        None if needs_address => (!options.reuses_port).then_some(Stage::Ingress),
        None => Some(Stage::Lookup),
    }
}

/// Serves one source's datagrams, for as long as its socket is locked.
pub struct Reinjector<'a> {
    ring: &'a NicRing,
    claim: &'a PortClaim,
    kernel: KernelSocket,
    /// For IPv4 and IPv6. One that has failed is not tried again.
    paths: [Option<sys::Result<PrivatePath>>; 2],
    is_alone: OnceCell<bool>,
    options: OnceCell<Options>,
}

impl<'a> Reinjector<'a> {
    pub fn new(ring: &'a NicRing, claim: &'a PortClaim, kernel: KernelSocket) -> Self {
        Self {
            ring,
            claim,
            kernel,
            paths: [None, None],
            is_alone: OnceCell::new(),
            options: OnceCell::new(),
        }
    }

    /// Says whether the kernel has taken it.
    pub fn inject(&mut self, queued: &Queued<'_>) -> bool {
        let (ring, destination) = (self.ring, queued.envelope.destination.address());
        let as_it_came = || ring.inject(&packet_of(ring, queued, destination));
        let group = destination.ip();
        if !group.is_multicast() {
            return as_it_came();
        }
        // The kernel's own loop is cheaper, but shows a TTL of 0.
        match self.is_only_taker(queued) {
            true if !self.options().family_of(group).reports_ttl => as_it_came(),
            is_only_taker => self.assign(queued, group).is_ok() || is_only_taker && as_it_came(),
        }
    }

    fn options(&self) -> &Options {
        self.options.get_or_init(|| Options::of(self.kernel, false))
    }

    fn assign(&mut self, queued: &Queued<'_>, group: IpAddr) -> sys::Result<()> {
        let stage = stage_for(self.options(), group).ok_or(Errno::OPNOTSUPP)?;
        let path = self.paths[usize::from(group.is_ipv6())]
            .get_or_insert_with(|| PrivatePath::open(self.ring, self.kernel, group, stage));
        let sent = (path.as_ref().map_err(|&error| error))?.send(self.ring, queued);
        sent.inspect_err(|&error| *path = Err(error))
    }

    /// Whether the kernel's own loop would give a group's datagram to this socket, and to no other.
    fn is_only_taker(&self, Queued { envelope, .. }: &Queued<'_>) -> bool {
        let [source, group] = [envelope.source, envelope.destination].map(|it| it.address().ip());
        let filter = || group_filter::membership(self.kernel, self.ring.interface, group);
        *self.is_alone.get_or_init(|| self.claim.has_sole_receiver())
            && matches!(filter(), Ok(Some(filter)) if filter.admits(source))
    }
}

struct PrivatePath {
    assigner: Assigner,
    stage: Stage,
    injector: LoopbackInjector,
    /// It keeps the port from others.
    spare: PrivateFd,
    port: u16,
}

impl PrivatePath {
    fn open(
        ring: &NicRing,
        kernel: KernelSocket,
        group: IpAddr,
        stage: Stage,
    ) -> sys::Result<Self> {
        if seccomp::is_restricted() || ring.namespace != network::namespace() {
            return Err(Errno::PERM);
        }
        let (any, loopback): (IpAddr, IpAddr) = match group {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        let addresses = network::interface(ring.interface).map_or(Vec::new(), |it| it.addresses);
        let own_address = (addresses.into_iter()).find(|it| it.is_ipv4() == group.is_ipv4());
        let spare = PrivateFd::socket(address::family(group), SocketType::DGRAM, None)?;
        spare.with(|fd| rustix::net::bind(fd, &SocketAddr::new(any, 0)))?;
        let port = (spare.with_socket(|it| it.local_address().ok_or(Errno::NOTCONN))?).port();
        Ok(Self {
            assigner: Assigner::attach(kernel, stage, port, group.is_ipv4())?,
            stage,
            injector: LoopbackInjector::open(ring.interface, own_address.unwrap_or(loopback))?,
            spare,
            port,
        })
    }

    fn send(&self, ring: &NicRing, queued: &Queued<'_>) -> sys::Result<()> {
        let destination = match (queued.envelope.destination.address().ip(), self.stage) {
            (IpAddr::V6(_), Stage::Lookup) => Ipv6Addr::LOCALHOST.into(),
            // IPv6 lets in only the groups that the packet's device has joined.
            (IpAddr::V6(group), Stage::Ingress) => {
                match (self.spare).with(|fd| set_ipv6_add_membership(fd, &group, LOOPBACK_INDEX)) {
                    Ok(()) | Err(Errno::ADDRINUSE) => group.into(),
                    Err(error) => return Err(error),
                }
            }
            (group, _) => group,
        };
        let packet = packet_of(ring, queued, SocketAddr::new(destination, self.port));
        let has_arrived = self.assigner.expect(queued.envelope.source.address());
        self.injector.inject(&packet)?;
        sys::spin_until(DELIVERY_LIMIT, &has_arrived);
        has_arrived().then_some(()).ok_or(Errno::TIMEDOUT)
    }
}

fn packet_of(ring: &NicRing, queued: &Queued<'_>, destination: SocketAddr) -> Vec<u8> {
    let Queued { envelope, payload } = queued;
    let framing = Framing {
        vlan: None,
        ..ring.framing
    };
    let (source, ttl, tos) = (envelope.source.address(), envelope.ttl(), envelope.tos());
    let mut template =
        HeaderTemplate::new(&framing, framing.mac, source, destination, ttl, tos, false);
    let mut frame = vec![0; template.len() + payload.len()];
    SpanMut::from(&mut frame[template.len()..]).fill_from(*payload);
    template.finish(&mut frame, false);
    frame.split_off(ETHERNET_HEADER)
}
