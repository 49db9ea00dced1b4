//! How a connection's segments leave, as the kernel's routes and neighbours have it.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use libc::{IPPROTO_IP, IPPROTO_IPV6};

use crate::handover::{Refusal, Retry};
use crate::host::Marks;
use crate::proto::tcp::SegmentTemplate;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::NicRing;
use crate::socket::base::Base;
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::{self, Route, RouteKind, RouteQuery};

/// What fixes a connection's headers, apart from the next hop.
pub struct Egress {
    pub key: FlowKey,
    pub route: Route,
    peer: SocketAddr,
    kernel: KernelSocket,
    device: Option<u32>,
    tos: u8,
}

impl Egress {
    /// With a route of any kind.
    fn look_up(base: &Base) -> Result<Self, Reason> {
        let kernel = base.kernel();
        let (local, peer) = base.local().zip(base.peer()).ok_or(Reason::NotConnected)?;
        let tos = match peer.ip().to_canonical().is_ipv4() {
            true => kernel.option::<c_int>((IPPROTO_IP, libc::IP_TOS)),
            false => kernel.option((IPPROTO_IPV6, libc::IPV6_TCLASS)),
        };
        let tos = tos.map_err(|_| Reason::Closing)? as u8;
        let device = kernel.option::<u32>((libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX));
        let device = device.ok().filter(|&index| index != 0);
        let query = RouteQuery {
            protocol: Protocol::Tcp as u8,
            source: Some(local.ip()),
            source_port: local.port(),
            destination: peer,
            interface: device,
            tos,
            user: kernel.owner().map_err(|_| Reason::Closing)?,
        };
        // Frames have no scope.
        let [local_end, peer_end] = [local, peer].map(|end| SocketAddr::new(end.ip(), end.port()));
        Ok(Self {
            key: FlowKey::connected(Protocol::Tcp, local_end, peer_end),
            route: network::route(&query).map_err(|_| Reason::OutOfResources)?,
            peer,
            kernel,
            device,
            tos,
        })
    }

    /// Through an interface.
    pub fn to_peer(base: &Base) -> Result<Self, Refusal> {
        let egress = Self::look_up(base)?;
        match egress.route.kind {
            // It is bound to a VRF.
            RouteKind::Unicast if egress.device.is_some_and(|it| it != egress.route.interface) => {
                Err(Refusal::new(Reason::InterfaceUnsuitable, Retry::NextRing))
            }
            RouteKind::Unicast => Ok(egress),
            RouteKind::Local => Err(Refusal::new(Reason::NoNicRing, Retry::NextRing)),
            _ => Err(Reason::NoNextHop.into()),
        }
    }

    pub fn leads_to_this_host(base: &Base) -> bool {
        Self::look_up(base).is_ok_and(|egress| egress.route.kind == RouteKind::Local)
    }

    /// A failure to ask, such as for lack of a descriptor, must not hold up a give-back.
    pub fn is_missing(base: &Base) -> bool {
        let leads_nowhere = |kind| !matches!(kind, RouteKind::Unicast | RouteKind::Local);
        Self::look_up(base).is_ok_and(|egress| leads_nowhere(egress.route.kind))
    }

    fn ttl(&self) -> Result<u8, Reason> {
        let ttl = (self.kernel.ttl(self.key.local().ip())).and_then(|ttl| self.route.ttl_for(ttl));
        ttl.map_err(|_| Reason::NoNextHop)
    }

    pub fn marks(&self) -> Result<Marks, Reason> {
        Ok(Marks::new(self.ttl()?, self.tos, &self.route))
    }

    pub fn template(&self, ring: &NicRing) -> Result<SegmentTemplate, Refusal> {
        let (ttl, tos) = (self.ttl()?, self.tos);
        let next_hop = ring.address_of(self.route.next_hop, network::Staleness::Accepted)?;
        let (local, peer) = (self.key.local(), self.peer);
        let dont_fragment = match self.kernel.option((IPPROTO_IP, libc::IP_MTU_DISCOVER)) {
            Ok(libc::IP_PMTUDISC_WANT) => !self.route.is_mtu_locked,
            discovery => discovery == Ok(libc::IP_PMTUDISC_DO),
        };
        Ok(SegmentTemplate::new(
            &ring.framing,
            next_hop,
            local,
            peer,
            ttl,
            tos,
            dont_fragment,
        ))
    }

    /// What of the template can change, and needs no neighbour.
    pub fn heading(&self) -> (IpAddr, u8) {
        (self.route.next_hop, self.tos)
    }
}
