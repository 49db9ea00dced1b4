//! How a connection's segments leave, as the kernel's routes and neighbours have it.

use std::ffi::c_int;
use std::net::SocketAddr;

use libc::{IPPROTO_IP, IPPROTO_IPV6};

use crate::proto::tcp::SegmentTemplate;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::NicRing;
use crate::socket::state::Socket;
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::{self, Route, RouteKind, RouteQuery};

/// What fixes a connection's headers, apart from the next hop.
pub struct Way {
    pub key: FlowKey,
    pub route: Route,
    peer: SocketAddr,
    kernel: KernelSocket,
    tos: u8,
}

impl Socket {
    /// Fails with [`Reason::PeerNotLocal`] if the peer has an address of this host.
    pub(in crate::socket) fn way_to_peer(&self) -> Result<Way, Reason> {
        let kernel = self.kernel();
        let (local, peer) = self.local.zip(self.peer).ok_or(Reason::NotConnected)?;
        let tos = match peer.ip().to_canonical().is_ipv4() {
            true => kernel.option::<c_int>((IPPROTO_IP, libc::IP_TOS)),
            false => kernel.option((IPPROTO_IPV6, libc::IPV6_TCLASS)),
        };
        let tos = tos.map_err(|_| Reason::Closing)? as u8;
        let query = RouteQuery {
            protocol: Protocol::Tcp as u8,
            source: Some(local.ip()),
            source_port: local.port(),
            destination: peer,
            interface: None,
            tos,
        };
        match network::route(&query) {
            Ok(route) if route.kind == RouteKind::Unicast => Ok(Way {
                key: FlowKey::connected(Protocol::Tcp, local, peer),
                route,
                peer,
                kernel,
                tos,
            }),
            Ok(route) if route.kind == RouteKind::Local => Err(Reason::PeerNotLocal),
            Ok(_) => Err(Reason::NoNextHop),
            // Such as no descriptor to ask with, which must not hold up a give-back.
            Err(_) => Err(Reason::OutOfResources),
        }
    }
}

impl Way {
    pub fn template(&self, ring: &NicRing) -> Result<SegmentTemplate, Reason> {
        let usual_ttl = match self.key.local().is_ipv4() {
            true => self.kernel.option::<c_int>((IPPROTO_IP, libc::IP_TTL)),
            false => self.kernel.option((IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS)),
        };
        let ttl = self.route.hop_limit.or(usual_ttl.ok().map(|ttl| ttl as u8));
        let ttl = ttl.ok_or(Reason::NoNextHop)?;
        let next_hop = ring
            .address_of(self.route.next_hop)
            .map_err(|refusal| refusal.reason)?;
        let (framing, local) = (&ring.framing, self.key.local());
        Ok(SegmentTemplate::new(
            framing, next_hop, local, self.peer, ttl, self.tos,
        ))
    }
}
