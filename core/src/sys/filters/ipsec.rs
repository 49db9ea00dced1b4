//! IPsec's policies.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use rustix::net::netlink::XFRM;
use rustix::net::{AddressFamily, SocketType};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::netlink::{Attributes, Netlink, Request, family_of};
use crate::sys::network::Route;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, address};

const GET_POLICIES: u16 = 0x15;
const GET_DEFAULTS: u16 = 0x28;
const TEMPLATES: u16 = 5;
const MARK: u16 = 21;
const INTERFACE_ID: u16 = 31;
const INBOUND: u8 = 0;
const OUTBOUND: u8 = 1;
const BLOCK: u8 = 1;

/// The options that give a socket policies of its own.
pub const OWN_POLICIES: [OptionName; 4] = [
    (IPPROTO_IP, libc::IP_XFRM_POLICY),
    (IPPROTO_IPV6, libc::IPV6_XFRM_POLICY),
    (IPPROTO_IP, libc::IP_IPSEC_POLICY),
    (IPPROTO_IPV6, libc::IPV6_IPSEC_POLICY),
];

/// `struct xfrm_userpolicy_info`. Each pair has the destination first.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Policy {
    addresses: [[u8; 16]; 2],
    /// Each with its mask.
    ports: [[u16; 2]; 2],
    family: u16,
    prefixes: [u8; 2],
    protocol: u8,
    _padding: [u8; 3],
    interface: u32,
    _user_and_lifetimes: [u32; 25],
    priority: u32,
    _index: u32,
    direction: u8,
    action: u8,
    _rest: [u8; 6],
}

impl Policy {
    /// `ends` has the destination first.
    fn selects(&self, protocol: u8, ends: [SocketAddr; 2]) -> bool {
        let selects_end = |index: usize| {
            let (end, [port, mask]) = (ends[index], self.ports[index]);
            let [ours, its] =
                [address::padded(end.ip()), self.addresses[index]].map(u128::from_be_bytes);
            (ours ^ its).leading_zeros() >= self.prefixes[index].into()
                && (end.port().to_be() ^ port) & mask == 0
        };
        [0, family_of(ends[0].ip()).into()].contains(&self.family)
            && [0, protocol].contains(&self.protocol)
            && selects_end(0)
            && selects_end(1)
    }
}

fn each_policy(mut visit: impl FnMut(Policy, Attributes<'_>)) -> Result<()> {
    let mut netlink = match Netlink::open(Some(XFRM)) {
        Err(Errno::PROTONOSUPPORT) => return Ok(()),
        opened => opened?,
    };
    netlink.dump(
        &Request::new(GET_POLICIES, &()),
        |bytes: [u8; 168], attributes| {
            if let Ok((policy, _)) = Policy::read_from_prefix(&bytes) {
                visit(policy, attributes);
            }
        },
    )
}

/// Whether there is any policy, or packets without one are blocked.
pub fn is_in_use() -> Result<bool> {
    let mut is_in_use = false;
    each_policy(|_, _| is_in_use = true)?;
    let defaults = Netlink::open(Some(XFRM)).and_then(|mut netlink| {
        Ok(netlink
            .get::<[u8; 4]>(&Request::new(GET_DEFAULTS, &0u32))?
            .0)
    });
    Ok(is_in_use || defaults.is_ok_and(|actions| actions[..3].contains(&BLOCK)))
}

/// Whether a policy may wrap or block the flow, in either direction.
pub fn concerns(protocol: u8, [local, peer]: [SocketAddr; 2]) -> Result<bool> {
    // For each direction, the best priorities of those that interfere and of those that exempt.
    let mut best = [[u64::MAX; 2]; 2];
    each_policy(|policy, attributes| {
        let ends = match policy.direction {
            INBOUND => [local, peer],
            OUTBOUND => [peer, local],
            _ => return,
        };
        let exempts = policy.action != BLOCK && !attributes.has(TEMPLATES);
        let is_certain = policy.interface == 0 && !attributes.has(MARK);
        if policy.selects(protocol, ends)
            && !attributes.has(INTERFACE_ID)
            && (is_certain || !exempts)
        {
            let best = &mut best[usize::from(policy.direction)][usize::from(exempts)];
            *best = u64::from(policy.priority).min(*best);
        }
    })?;
    Ok((best.iter()).any(|&[interferes, exempts]| interferes <= exempts && interferes != u64::MAX))
}

/// The same for UDP with no privilege, which shows only outbound policies that select no source port.
///
/// A new socket is connected, and sends nothing. A policy that blocks fails that with EPERM, one
/// that encrypts lowers its MTU, and one that awaits its keys gives it loopback's.
pub fn shows_on(route: &Route, destination: SocketAddr) -> Result<bool> {
    let (family, option) = match destination.ip() {
        IpAddr::V4(_) => (AddressFamily::INET, (IPPROTO_IP, libc::IP_MTU)),
        IpAddr::V6(_) => (AddressFamily::INET6, (IPPROTO_IPV6, libc::IPV6_MTU)),
    };
    let mtu = PrivateFd::socket(family, SocketType::DGRAM, None)?.with_socket(|probe| {
        probe.set_option(
            (SOL_SOCKET, libc::SO_BINDTOIFINDEX),
            route.interface as c_int,
        )?;
        probe.with(|fd| rustix::net::bind(fd, &SocketAddr::new(route.source, 0)))?;
        probe.connect(destination)?;
        probe.option::<u32>(option)
    });
    // A route's own low MTU could hide a tunnel's.
    Ok(mtu != Ok(route.link_mtu()?))
}

/// Connects a socket in repair mode, which sends nothing, although a policy blocks the flow. That
/// policy applies again afterwards.
pub fn connect_past_policies(socket: KernelSocket, peer: SocketAddr) -> Result<()> {
    let exemption = Policy {
        family: family_of(peer.ip().to_canonical()).into(),
        direction: OUTBOUND,
        ..Policy::new_zeroed()
    };
    let option = OWN_POLICIES[usize::from(peer.is_ipv6())];
    socket.set_option(option, exemption)?;
    socket.connect(peer).and(socket.clear_option(option))
}
