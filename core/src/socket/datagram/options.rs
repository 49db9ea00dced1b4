//! The options of a UDP socket that the rings follow.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::destination::canonical;
use crate::config::{self, Ends, Role};
use crate::proto::{FlowKey, Protocol};
use crate::socket::options::{concerns_kernel_alone, is_without_sigio};
use crate::socket::timestamps::Timestamps;
use crate::sys::kernel_socket::{KernelSocket, OptionName};

const LOCAL_PORT_RANGE: c_int = linux_raw_sys::net::IP_LOCAL_PORT_RANGE as c_int;

/// Whether it changes nothing of what a ring does.
pub fn is_inert(option: OptionName) -> bool {
    use libc::*;
    concerns_kernel_alone(option)
        || matches!(
            option,
            (
                SOL_SOCKET,
                SO_SNDBUF | SO_SNDBUFFORCE | SO_RCVLOWAT | SO_KEEPALIVE | SO_LINGER
            )
        )
}

/// Whether the rings behave as Linux does with this option set. Any other keeps the socket on the
/// kernel.
pub fn is_followed((level, name): OptionName) -> bool {
    use libc::*;
    matches!(
        (level, name),
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT | SO_BROADCAST)
            | (SOL_SOCKET, SO_RCVBUF | SO_RCVBUFFORCE)
            | (SOL_SOCKET, SO_RXQ_OVFL)
            | (SOL_SOCKET, SO_TIMESTAMP | SO_TIMESTAMPNS | SO_TIMESTAMPING)
            | (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX)
            | (
                SOL_SOCKET,
                SO_TXTIME | SO_INCOMING_CPU | SO_ATTACH_REUSEPORT_CBPF
            )
            | (IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT | LOCAL_PORT_RANGE)
            | (IPPROTO_IP, IP_PKTINFO | IP_RECVTTL | IP_RECVTOS)
            | (IPPROTO_IP, IP_TTL | IP_TOS)
            | (IPPROTO_IP, IP_RECVERR | IP_MTU_DISCOVER | IP_FREEBIND)
            | (IPPROTO_IP, IP_MULTICAST_IF | IP_MULTICAST_TTL)
            | (IPPROTO_IP, IP_MULTICAST_LOOP | IP_MULTICAST_ALL)
            | (IPPROTO_IP, IP_ADD_MEMBERSHIP..=MCAST_MSFILTER)
            | (IPPROTO_IPV6, IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT)
            | (IPPROTO_IPV6, IPV6_RECVTCLASS | IPV6_RECVERR)
            | (IPPROTO_IPV6, IPV6_UNICAST_HOPS | IPV6_TCLASS)
            | (IPPROTO_IPV6, IPV6_MTU_DISCOVER | IPV6_FREEBIND)
            | (IPPROTO_IPV6, IPV6_V6ONLY | IPV6_MTU | IPV6_DONTFRAG)
            | (IPPROTO_IPV6, IPV6_MULTICAST_IF | IPV6_MULTICAST_HOPS)
            | (IPPROTO_IPV6, IPV6_MULTICAST_LOOP | IPV6_MULTICAST_ALL)
            | (IPPROTO_IPV6, IPV6_ADD_MEMBERSHIP | IPV6_DROP_MEMBERSHIP)
            | (IPPROTO_IPV6, MCAST_JOIN_GROUP..=MCAST_MSFILTER)
            | (IPPROTO_UDP, UDP_CORK | UDP_SEGMENT | UDP_GRO)
    )
}

/// The options that IPv4 and IPv6 each have a form of.
#[derive(Clone, Default, PartialEq)]
pub struct FamilyOptions {
    pub reports_destination: bool,
    pub reports_ttl: bool,
    pub reports_tos: bool,
    pub reports_errors: bool,
    pub ttl: u8,
    pub tos: u8,
    /// Another that the program has set since, which counts as a control message of each send.
    pub later_tos: Option<u8>,
    /// Routers may not fragment what it sends.
    pub forbids_fragments: bool,
    /// Nor does the kernel: it fails the send.
    pub refuses_to_fragment: bool,
    pub multicast_ttl: u8,
    pub multicast_loops: bool,
    /// It gets the groups that other sockets have joined.
    pub hears_all_groups: bool,
}

impl FamilyOptions {
    fn read(kernel: KernelSocket, level: c_int) -> Self {
        use libc::*;
        let get = |v4, v6| {
            let name = if level == IPPROTO_IP { v4 } else { v6 };
            kernel.option::<c_int>((level, name)).unwrap_or(0)
        };
        let discovery = get(IP_MTU_DISCOVER, IPV6_MTU_DISCOVER);
        Self {
            reports_destination: get(IP_PKTINFO, IPV6_RECVPKTINFO) != 0,
            reports_ttl: get(IP_RECVTTL, IPV6_RECVHOPLIMIT) != 0,
            reports_tos: get(IP_RECVTOS, IPV6_RECVTCLASS) != 0,
            reports_errors: get(IP_RECVERR, IPV6_RECVERR) != 0,
            ttl: get(IP_TTL, IPV6_UNICAST_HOPS) as u8,
            tos: get(IP_TOS, IPV6_TCLASS) as u8,
            later_tos: None,
            forbids_fragments: (IP_PMTUDISC_WANT..=IP_PMTUDISC_PROBE).contains(&discovery),
            refuses_to_fragment: discovery > IP_PMTUDISC_WANT
                || level == IPPROTO_IPV6 && kernel.option((level, IPV6_DONTFRAG)) == Ok(1),
            multicast_ttl: get(IP_MULTICAST_TTL, IPV6_MULTICAST_HOPS) as u8,
            multicast_loops: get(IP_MULTICAST_LOOP, IPV6_MULTICAST_LOOP) != 0,
            hears_all_groups: get(IP_MULTICAST_ALL, IPV6_MULTICAST_ALL) != 0,
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Options {
    /// With mapped addresses as IPv4.
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
    pub namespace: Option<u64>,
    pub owner: u32,
    pub is_v6: bool,
    pub is_v6_only: bool,
    pub device: Option<u32>,
    /// What a ring's queue is to hold, as an SO_RCVBUF.
    pub receive_buffer: usize,
    /// UDP_SEGMENT, or 0.
    pub segment_size: u16,
    /// UDP_GRO. A ring delivers each datagram by itself all the same.
    pub coalesces: bool,
    /// SO_TXTIME is known to be set.
    pub takes_send_times: bool,
    /// Another socket may bind the same port.
    pub is_shareable: bool,
    /// SO_REUSEPORT.
    pub reuses_port: bool,
    /// What keeps it on the kernel for as long as it is set.
    pub obstacle: Option<&'static str>,
    pub timestamps: Timestamps,
    is_volunteered: bool,
    /// Whether any control message goes with a received datagram.
    pub reports_anything: bool,
    pub v4: FamilyOptions,
    pub v6: FamilyOptions,
}

pub fn queue_limit(kernel: KernelSocket, coalesces: bool) -> usize {
    let chosen = kernel
        .option::<u32>((libc::SOL_SOCKET, libc::SO_RCVBUF))
        .unwrap_or(0);
    // Linux charges coalesced datagrams for their bookkeeping just once.
    (chosen.max(config::current().smallest_udp_queue) as usize) << u8::from(coalesces)
}

impl Options {
    pub fn of(kernel: KernelSocket, is_volunteered: bool) -> Self {
        use libc::*;
        let number = |name| kernel.option::<u32>((SOL_SOCKET, name)).unwrap_or(0);
        let unbound = (Ipv4Addr::UNSPECIFIED, 0).into();
        let local = kernel.local_address().unwrap_or(unbound);
        let v4 = FamilyOptions::read(kernel, IPPROTO_IP);
        let v6 = FamilyOptions::read(kernel, IPPROTO_IPV6);
        let timestamps = Timestamps::of(kernel);
        let reports = |family: &FamilyOptions| {
            family.reports_destination || family.reports_ttl || family.reports_tos
        };
        let coalesces = kernel.option((IPPROTO_UDP, UDP_GRO)) == Ok(1);
        Self {
            local: canonical(local),
            peer: kernel.peer_address().map(canonical),
            namespace: kernel.namespace(),
            owner: kernel.owner().unwrap_or_default(),
            is_v6: local.is_ipv6(),
            is_v6_only: kernel.option((IPPROTO_IPV6, IPV6_V6ONLY)) == Ok(1),
            device: Some(number(SO_BINDTOIFINDEX)).filter(|&index| index != 0),
            receive_buffer: queue_limit(kernel, coalesces),
            segment_size: kernel
                .option::<u32>((IPPROTO_UDP, UDP_SEGMENT))
                .unwrap_or(0) as u16,
            coalesces,
            // Only its clock reads back, and the real-time clock is 0.
            takes_send_times: number(SO_TXTIME) != 0,
            is_shareable: number(SO_REUSEADDR) | number(SO_REUSEPORT) != 0,
            reuses_port: number(SO_REUSEPORT) != 0,
            obstacle: match () {
                _ if !timestamps.are_served() => Some("SO_TIMESTAMPING"),
                // Linux describes a stamped packet as it does a received one.
                _ if timestamps.of_sends().is_some_and(|it| it.with_frames)
                    && (timestamps.name_source() || local.is_ipv6())
                    && (reports(&v4) || reports(&v6)) =>
                {
                    Some("SO_TIMESTAMPING")
                }
                _ if kernel.option((IPPROTO_UDP, UDP_CORK)) != Ok(0) => Some("UDP_CORK"),
                _ => (!is_without_sigio(kernel)).then_some("O_ASYNC"),
            },
            timestamps,
            is_volunteered,
            reports_anything: timestamps.are_wanted()
                || number(SO_RXQ_OVFL) != 0
                || reports(&v4)
                || reports(&v6),
            v4,
            v6,
        }
    }

    #[inline]
    pub fn family_of(&self, address: IpAddr) -> &FamilyOptions {
        match address {
            IpAddr::V4(_) => &self.v4,
            IpAddr::V6(_) => &self.v6,
        }
    }

    /// Whether the socket can exchange datagrams of this address's family.
    #[inline]
    pub fn speaks(&self, address: IpAddr) -> bool {
        let is_dual = self.local.is_ipv6() && self.local.ip().is_unspecified() && !self.is_v6_only;
        address.is_ipv4() == self.local.is_ipv4() || is_dual
    }

    /// Whether its bound address lets it receive what is sent to `address`.
    pub fn covers(&self, address: IpAddr) -> bool {
        self.local.ip() == address || self.local.ip().is_unspecified() && self.speaks(address)
    }

    /// What it receives at `address`.
    pub fn key_for(&self, address: IpAddr) -> FlowKey {
        let local = SocketAddr::new(address, self.local.port());
        match self.peer {
            // Frames have no scope.
            Some(peer) => FlowKey::connected(Protocol::Udp, local, (peer.ip(), peer.port()).into()),
            None => FlowKey::bound(Protocol::Udp, local),
        }
    }

    /// The source address that it is bound to, if any.
    pub fn source(&self) -> Option<IpAddr> {
        Some(self.local.ip()).filter(|ip| !ip.is_unspecified() && !ip.is_multicast())
    }
}

/// What the user's rules say.
impl Options {
    pub fn may_receive(&self, key: &FlowKey) -> bool {
        let ends = Ends {
            bound: if key.is_multicast() {
                key.local()
            } else {
                self.local
            },
            local: key.local(),
            remote: self.peer,
            is_volunteered: self.is_volunteered,
        };
        self.may_act_as(Role::UdpReceiver, ends)
    }

    pub fn may_send(&self, source: SocketAddr, destination: SocketAddr) -> bool {
        let ends = Ends {
            bound: self.local,
            local: source,
            remote: Some(destination),
            is_volunteered: self.is_volunteered,
        };
        self.may_act_as(Role::UdpSender, ends)
    }

    fn may_act_as(&self, role: Role, ends: Ends) -> bool {
        let is_connected = self.peer.is_some() && self.peer == ends.remote;
        let roles = &[role, Role::UdpConnect][..1 + usize::from(is_connected)];
        config::current().rules.accelerates(roles, ends)
    }
}
