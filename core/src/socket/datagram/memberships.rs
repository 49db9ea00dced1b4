//! The groups that a socket is a member of, as `accel stats` lists them.

use std::net::IpAddr;

use libc::{IPPROTO_IP, IPPROTO_IPV6, MCAST_JOIN_SOURCE_GROUP, MCAST_LEAVE_SOURCE_GROUP};

use crate::stats::Listing;
use crate::sys::kernel_socket::OptionName;

/// Where the addresses start in a group_source_req.
const GROUP_AT: usize = 8;
const SOURCE_AT: usize = GROUP_AT + size_of::<libc::sockaddr_storage>();

#[derive(Clone, Copy, PartialEq)]
struct Request {
    group: IpAddr,
    source: Option<IpAddr>,
    /// Its index or its address, as the program gave it.
    interface: u32,
}

fn listing(owner: usize, request: Request) -> Listing {
    Listing::membership(owner, request.group, request.source)
}

fn bytes_at<const N: usize>(value: &[u8], offset: usize) -> Option<[u8; N]> {
    value.get(offset..)?.first_chunk().copied()
}

/// Also says whether the option joins or leaves.
fn parse((level, name): OptionName, value: &[u8]) -> Option<(bool, Request)> {
    let v4_at = |offset| bytes_at::<4>(value, offset).map(IpAddr::from);
    let v6_at = |offset| bytes_at::<16>(value, offset).map(IpAddr::from);
    let word_at = |offset| bytes_at(value, offset).map(u32::from_ne_bytes);
    let address_at = |offset| match level {
        IPPROTO_IP => v4_at(offset + 4),
        _ => v6_at(offset + 8),
    };
    let (joins, group, source, interface) = match (level, name) {
        (IPPROTO_IP, libc::IP_ADD_MEMBERSHIP | libc::IP_DROP_MEMBERSHIP) => {
            let interface = word_at(8).filter(|&index| index != 0).or(word_at(4));
            (name == libc::IP_ADD_MEMBERSHIP, v4_at(0), None, interface)
        }
        (IPPROTO_IP, libc::IP_ADD_SOURCE_MEMBERSHIP | libc::IP_DROP_SOURCE_MEMBERSHIP) => {
            let joins = name == libc::IP_ADD_SOURCE_MEMBERSHIP;
            (joins, v4_at(0), v4_at(8), word_at(4))
        }
        (IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP | libc::IPV6_DROP_MEMBERSHIP) => {
            let joins = name == libc::IPV6_ADD_MEMBERSHIP;
            (joins, v6_at(0), None, word_at(16))
        }
        (IPPROTO_IP | IPPROTO_IPV6, libc::MCAST_JOIN_GROUP | libc::MCAST_LEAVE_GROUP) => {
            let joins = name == libc::MCAST_JOIN_GROUP;
            (joins, address_at(GROUP_AT), None, word_at(0))
        }
        (IPPROTO_IP | IPPROTO_IPV6, MCAST_JOIN_SOURCE_GROUP | MCAST_LEAVE_SOURCE_GROUP) => {
            let (joins, source) = (name == MCAST_JOIN_SOURCE_GROUP, address_at(SOURCE_AT));
            (joins, address_at(GROUP_AT), source, word_at(0))
        }
        _ => return None,
    };
    let request = Request {
        group: group?,
        source,
        interface: interface?,
    };
    Some((joins, request))
}

/// Whether the option joins a group or one of its sources, or else leaves. `None` if it does neither.
pub fn is_join(option: OptionName) -> Option<bool> {
    parse(
        option,
        &[0; SOURCE_AT + size_of::<libc::sockaddr_storage>()],
    )
    .map(|(joins, _)| joins)
}

pub fn group_of(option: OptionName, value: &[u8]) -> Option<IpAddr> {
    parse(option, value).map(|(_, request)| request.group)
}

/// Where multicast is sent from. The kernel reports only the address of it.
#[derive(Clone, Copy, Default)]
pub struct GroupRoute {
    pub interface: Option<u32>,
    pub source: Option<IpAddr>,
}

/// What only the program's own calls show, and a forked child inherits.
#[derive(Default)]
pub struct Multicast {
    /// Every group that it has joined. The kernel knows where, and whether it still is a member.
    pub groups: Vec<IpAddr>,
    memberships: Vec<(Request, Listing)>,
    pub v4_route: GroupRoute,
    pub v6_route: GroupRoute,
}

impl Multicast {
    /// Follows an option that the kernel has taken, on the socket with the number `owner`.
    pub fn note(&mut self, owner: usize, option: OptionName, value: &[u8]) {
        let v4_at = |offset| bytes_at::<4>(value, offset).map(IpAddr::from);
        let word_at = |offset| bytes_at(value, offset).map(u32::from_ne_bytes);
        let index_at = |offset| word_at(offset).filter(|&index| index != 0);
        match option {
            (IPPROTO_IP, libc::IP_MULTICAST_IF) => {
                // An ip_mreqn, an ip_mreq or a bare address.
                let source = v4_at(4).or_else(|| v4_at(0));
                self.v4_route.source = source.filter(|ip| !ip.is_unspecified());
                self.v4_route.interface = index_at(8);
            }
            (IPPROTO_IPV6, libc::IPV6_MULTICAST_IF) => self.v6_route.interface = index_at(0),
            _ => {}
        }
        match parse(option, value) {
            Some((true, joined)) => {
                self.memberships.push((joined, listing(owner, joined)));
                if !self.groups.contains(&joined.group) {
                    self.groups.push(joined.group);
                }
            }
            Some((false, left)) => self.leave(left),
            None => {}
        }
    }

    pub fn count_of(&self, group: IpAddr) -> usize {
        (self.memberships.iter().filter(|(it, _)| it.group == group)).count()
    }

    pub fn count(&self) -> usize {
        self.memberships.len()
    }

    /// Lists the memberships again, in a forked child.
    pub fn list(&mut self, owner: usize) {
        for (request, listed) in &mut self.memberships {
            *listed = listing(owner, *request);
        }
    }

    fn leave(&mut self, left: Request) {
        let matches = |joined: &Request| {
            joined.group == left.group && (left.source.is_none() || joined.source == left.source)
        };
        // The program may name the interface in another way than when it joined.
        let interface = (self.memberships.iter().map(|(joined, _)| joined))
            .filter(|joined| matches(joined))
            .map(|joined| joined.interface)
            .min_by_key(|&interface| interface != left.interface);
        self.memberships
            .retain(|(joined, _)| !matches(joined) || Some(joined.interface) != interface);
    }
}
