//! Where the kernel would send a packet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use linux_raw_sys::netlink::rtattr_type_t::{RTA_DPORT, RTA_IP_PROTO, RTA_SPORT};
use linux_raw_sys::netlink::{RTAX_HOPLIMIT, RTAX_LOCK, RTAX_MTU, rtmsg};
use rustix::net::{AddressFamily, SocketType};
use zerocopy::IntoBytes;

use crate::sys::address;
use crate::sys::netlink::{Attributes, Netlink, Request, family_of, ip_from};
use crate::sys::plain::Plain;
use crate::sys::private_fd::PrivateFd;
use crate::sys::spare::{self, Kind};
use crate::sys::{Errno, Result};

/// Mapped addresses count as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    /// Its number in an IP header.
    pub protocol: u8,
    /// The wildcard or a group is as good as none.
    pub source: Option<IpAddr>,
    pub source_port: u16,
    pub destination: SocketAddr,
    /// The scope of a link-local destination wins over it.
    pub interface: Option<u32>,
    pub tos: u8,
    /// The socket's owner.
    pub user: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub kind: RouteKind,
    /// 0 if the destination cannot be reached.
    pub interface: u32,
    /// The wildcard if the kernel has none to offer.
    pub source: IpAddr,
    /// A gateway, which can be of the other family, or else the destination.
    pub next_hop: IpAddr,
    /// The route's own, or a learnt path MTU. No monitor reports that one was learnt.
    pub mtu: Option<u32>,
    /// It learns no path MTU, so routers may fragment what takes it.
    pub is_mtu_locked: bool,
    pub hop_limit: Option<u8>,
}

impl Route {
    fn nowhere(destination: IpAddr) -> Self {
        Self {
            kind: RouteKind::Other,
            interface: 0,
            source: match destination {
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            },
            next_hop: destination,
            mtu: None,
            is_mtu_locked: false,
            hop_limit: None,
        }
    }

    /// For a socket whose TTL reads as `own`. The route's replaces only the default, which a new socket shows.
    pub fn ttl_for(&self, own: u8) -> Result<u8> {
        let Some(limit) = self.hop_limit.filter(|&limit| limit != own) else {
            return Ok(own);
        };
        let family = address::family(self.source);
        let new = spare::take(Kind::Udp(family), || open_udp(family))?;
        let default = new.with_socket(|socket| socket.ttl(self.source));
        spare::put_back(Kind::Udp(family), new);
        provide_default_ttl(family);
        Ok(if own == default? { limit } else { own })
    }

    /// For a socket that is not connected, whose TTL does not read as its IPv6 interface's default.
    pub fn with_link_hop_limit(self) -> Self {
        let is_wanted = self.source.is_ipv6() && self.interface != 0;
        let of_link = || is_wanted.then(|| super::interface::hop_limit_of(self.interface))?;
        Self {
            hop_limit: self.hop_limit.or_else(of_link),
            ..self
        }
    }

    /// Asks for its interface's MTU, of which IPv6 has its own.
    pub fn link_mtu(&self) -> Result<u32> {
        super::interface::mtu_of(self.interface, self.source.is_ipv6())
    }

    /// The largest packet that it takes, given its interface's MTU.
    pub fn path_mtu(&self, link_mtu: u32) -> u32 {
        self.mtu.map_or(link_mtu, |mtu| mtu.min(link_mtu))
    }
}

fn open_udp(family: AddressFamily) -> Result<PrivateFd> {
    PrivateFd::socket(family, SocketType::DGRAM, None)
}

/// Lets the service thread call [`Route::ttl_for`] without opening anything.
pub fn provide_default_ttl(family: AddressFamily) {
    spare::provide(Kind::Udp(family), || open_udp(family));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    Local,
    Unicast,
    Multicast,
    /// Broadcast, encapsulated, unreachable: only the kernel knows what to do.
    Other,
}

/// IPsec policies and packet filters play no part in it.
pub fn route(query: &RouteQuery) -> Result<Route> {
    let route = look_up(query)?;
    // Only for IPv4 does the kernel check that a source is the host's own.
    let (IpAddr::V6(source), Some(given)) = (route.source, query.source) else {
        return Ok(route);
    };
    if given != source || source.is_loopback() || route.interface == 0 {
        return Ok(route);
    }
    let link = scope(query.destination).or(query.interface);
    let back = RouteQuery {
        source: None,
        destination: (source, query.source_port).into(),
        interface: source
            .is_unicast_link_local()
            .then(|| link.unwrap_or(route.interface)),
        ..*query
    };
    Ok(match look_up(&back)?.kind {
        RouteKind::Local => route,
        _ => Route::nowhere(query.destination.ip()),
    })
}

fn look_up(query: &RouteQuery) -> Result<Route> {
    let destination = query.destination.ip().to_canonical();
    let source = (query.source.map(|ip| ip.to_canonical()))
        .filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
    let unreachable = Route::nowhere(destination);
    if source.is_some_and(|ip| ip.is_ipv4() != destination.is_ipv4()) {
        return Ok(unreachable);
    }
    let mut netlink = Netlink::open(None)?;
    let (found, attributes) = match netlink.get(&request(query, source, destination)) {
        // The last two are for `prohibit` and `blackhole` routes.
        Err(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::ACCESS | Errno::INVAL) => {
            return Ok(unreachable);
        }
        reply => reply?,
    };
    let metrics = attributes.nested(libc::RTA_METRICS);
    let metric = |which| metrics.value::<u32>(which).filter(|&value| value != 0);
    Ok(Route {
        kind: kind(&found, attributes, destination),
        interface: attributes.value(libc::RTA_OIF).unwrap_or_default(),
        source: (source.or_else(|| attributes.ip(libc::RTA_PREFSRC))).unwrap_or(unreachable.source),
        next_hop: (gateway(attributes).filter(|_| !destination.is_multicast()))
            .unwrap_or(destination),
        mtu: metric(RTAX_MTU as u16),
        is_mtu_locked: metric(RTAX_LOCK as u16)
            .is_some_and(|locks| locks & 1 << RTAX_MTU as u32 != 0),
        hop_limit: metric(RTAX_HOPLIMIT as u16).and_then(|hops| hops.try_into().ok()),
    })
}

fn request(query: &RouteQuery, source: Option<IpAddr>, destination: IpAddr) -> Request {
    let bits = |ip: IpAddr| if ip.is_ipv4() { 32 } else { 128 };
    let wanted = rtmsg {
        rtm_family: family_of(destination),
        rtm_dst_len: bits(destination),
        rtm_src_len: source.map_or(0, bits),
        rtm_tos: query.tos,
        ..rtmsg::zeroed()
    };
    let interface = scope(query.destination).or(query.interface);
    let request = Request::new(libc::RTM_GETROUTE, &wanted)
        .with_ip(libc::RTA_DST, destination)
        .with(libc::RTA_OIF, interface.unwrap_or(0).as_bytes())
        .with(libc::RTA_UID, query.user.as_bytes())
        .with(RTA_IP_PROTO as u16, &[query.protocol])
        .with(RTA_SPORT as u16, &query.source_port.to_be_bytes())
        .with(RTA_DPORT as u16, &query.destination.port().to_be_bytes());
    match source {
        Some(ip) => request.with_ip(libc::RTA_SRC, ip),
        None => request,
    }
}

/// Linux ignores the scope of an address that is good beyond one link.
fn scope(destination: SocketAddr) -> Option<u32> {
    let SocketAddr::V6(v6) = destination else {
        return None;
    };
    let is_link_group = matches!(v6.ip().segments()[0] & 0xff0f, 0xff01 | 0xff02);
    Some(v6.scope_id()).filter(|&id| id != 0 && (is_link_group || v6.ip().is_unicast_link_local()))
}

fn kind(found: &rtmsg, attributes: Attributes<'_>, destination: IpAddr) -> RouteKind {
    match found.rtm_type {
        _ if attributes.has(libc::RTA_ENCAP) => RouteKind::Other,
        libc::RTN_LOCAL => RouteKind::Local,
        libc::RTN_UNICAST | libc::RTN_MULTICAST if destination.is_multicast() => {
            RouteKind::Multicast
        }
        libc::RTN_UNICAST => RouteKind::Unicast,
        _ => RouteKind::Other,
    }
}

fn gateway(attributes: Attributes<'_>) -> Option<IpAddr> {
    let of_other_family = || ip_from(attributes.bytes(libc::RTA_VIA)?.get(size_of::<u16>()..)?);
    attributes.ip(libc::RTA_GATEWAY).or_else(of_other_family)
}
