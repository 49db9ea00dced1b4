//! What a route request cannot tell: whether IPsec has a say in a flow.

use std::ffi::c_int;
use std::net::SocketAddr;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use rustix::net::{AddressFamily, SocketType};

use super::Route;
use crate::sys::netlink::{Netlink, Request};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;

/// Whether a tunnel's headers could fit in the room that a route's own MTU leaves, and so not show.
pub fn may_hide_tunnel(route: &Route, link_mtu: u32) -> bool {
    route.path_mtu(link_mtu) < link_mtu
        && !matches!(outbound_policies(), Ok(0) | Err(Errno::PROTONOSUPPORT))
}

/// It takes CAP_NET_ADMIN.
fn outbound_policies() -> Result<u32> {
    let mut netlink = Netlink::open(Some(rustix::net::netlink::XFRM))?;
    let (_, attributes) = netlink.get::<u32>(&Request::new(XFRM_MSG_GETSPDINFO, &0u32))?;
    let counts = attributes.value::<[u32; 6]>(XFRMA_SPD_INFO);
    counts.map(|[_, outbound, ..]| outbound).ok_or(Errno::PROTO)
}

/// The MTU that a new UDP socket gets on `route`. Nothing is sent.
///
/// Reading IPsec policies takes a privilege, but their effect shows here: one that blocks fails
/// with EPERM, one that encrypts lowers the MTU, and one that awaits its keys gives loopback's.
/// It does not show while keys are awaited under `net.core.xfrm_larval_drop=0`.
pub fn datagram_mtu(route: &Route, destination: SocketAddr) -> Result<u32> {
    let (family, mtu) = match destination {
        SocketAddr::V4(_) => (AddressFamily::INET, (IPPROTO_IP, libc::IP_MTU)),
        SocketAddr::V6(_) => (AddressFamily::INET6, (IPPROTO_IPV6, libc::IPV6_MTU)),
    };
    PrivateFd::socket(family, SocketType::DGRAM, None)?.with_socket(|probe| {
        let interface = route.interface as c_int;
        probe.set_option((SOL_SOCKET, libc::SO_BINDTOIFINDEX), interface)?;
        probe.with(|fd| rustix::net::bind(fd, &SocketAddr::new(route.source, 0)))?;
        probe.connect(destination)?;
        probe.option(mtu)
    })
}
