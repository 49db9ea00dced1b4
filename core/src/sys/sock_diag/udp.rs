//! Who else has a UDP port.

use std::net::{IpAddr, SocketAddr};

use rustix::net::netlink::SOCK_DIAG;

use super::{ESTABLISHED, Reply, SocketId, SocketOwner, request};
use crate::sys::Result;
use crate::sys::netlink::{Attributes, Netlink};

const INET_DIAG_SKV6ONLY: u16 = 11;

/// Its addresses are never mapped ones, and have no scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpSocket {
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// The kernel tells only of sockets that are not connected.
    pub is_v6_only: bool,
    /// The one that it is bound to.
    pub interface: Option<u32>,
    pub owner: SocketOwner,
}

impl UdpSocket {
    /// Whether its addresses match a datagram to its port. With no `source`, one from anywhere.
    pub fn could_receive(&self, destination: IpAddr, source: Option<SocketAddr>) -> bool {
        let (local, destination) = (self.local.ip(), destination.to_canonical());
        let covers_family = match destination {
            IpAddr::V4(_) => local.is_ipv4() || !self.is_v6_only,
            IpAddr::V6(_) => local.is_ipv6(),
        };
        // A socket that is connected to port 0 hears all ports of that host.
        let hears = |(remote, source): (SocketAddr, SocketAddr)| {
            remote.ip() == source.ip().to_canonical() && [0, source.port()].contains(&remote.port())
        };
        (local == destination || (local.is_unspecified() && covers_family))
            && self.remote.zip(source).is_none_or(hears)
    }
}

/// The sockets of both families that are bound to `port`. Fails with ENOENT on a kernel that has
/// no udp_diag.
pub fn udp_sockets_on(port: u16) -> Result<Vec<UdpSocket>> {
    let mut netlink = Netlink::open(Some(SOCK_DIAG))?;
    let mut sockets = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        // The kernel filters by the port, unless it is 0.
        let ports = [port.to_be_bytes(), [0; 2]];
        let id = SocketId {
            ports,
            ..SocketId::default()
        };
        let request = request(family as u8, libc::IPPROTO_UDP, id);
        netlink.dump(&request, |reply: Reply, attributes| {
            if reply.id.ports[0] == ports[0] {
                sockets.push(describe(&reply, attributes));
            }
        })?;
    }
    Ok(sockets)
}

fn describe(reply: &Reply, attributes: Attributes<'_>) -> UdpSocket {
    let [local, remote] = reply.ends();
    UdpSocket {
        local,
        remote: (reply.state == ESTABLISHED).then_some(remote),
        is_v6_only: attributes.value(INET_DIAG_SKV6ONLY) == Some(1u8),
        interface: Some(reply.id.interface).filter(|&index| index != 0),
        owner: reply.owner(),
    }
}
