//! The kernel's word that nftables, an IPsec policy or a tc filter has changed.

use std::os::fd::RawFd;

use rustix::net::Protocol;
use rustix::net::netlink::{NETFILTER, XFRM};

use crate::sys::netlink::{Notices, open_socket};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, privilege};

const NFTABLES_GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;
/// XFRMNLGRP_POLICY.
const POLICY_GROUP: u32 = 4;
const ROUTE_GROUPS: [u32; 4] = [
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// Opening them takes CAP_NET_ADMIN, and reading them nothing.
pub struct RuleNotices {
    traffic_control: Notices,
    /// Anything that they hear is a change. A kernel may lack either.
    others: Vec<Notices>,
}

impl RuleNotices {
    pub fn open() -> Result<Self> {
        Self::open_by(Notices::open)
    }

    fn open_by(open: fn(Option<Protocol>, &[u32]) -> Result<Notices>) -> Result<Self> {
        let others = [(NETFILTER, NFTABLES_GROUP), (XFRM, POLICY_GROUP)]
            .map(|(protocol, group)| open(Some(protocol), &[group]))
            .into_iter()
            .filter(|opened| !matches!(opened, Err(Errno::PROTONOSUPPORT)))
            .collect::<Result<_>>()?;
        Ok(Self {
            traffic_control: open(None, &[libc::RTNLGRP_TC])?,
            others,
        })
    }

    /// For another process, which learns that a rule has changed, and nothing of the rule.
    pub fn lend() -> Result<Vec<PrivateFd>> {
        let lent = Self::open_by(open_powerless)?;
        let all = [lent.traffic_control].into_iter().chain(lent.others);
        all.map(Notices::into_headers_only).collect()
    }

    /// Takes up what [`Self::lend`] gave.
    pub fn adopt(files: Vec<PrivateFd>) -> Option<Self> {
        let mut all = files.into_iter().map(Notices::from);
        Some(Self {
            traffic_control: all.next()?,
            others: all.collect(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        (self.others.iter().chain([&self.traffic_control])).map(Notices::fd)
    }

    /// Has changes of routes and of routing rules count too, or no longer. An address has a route.
    pub fn follow_routes(&self, is_wanted: bool) -> Result<()> {
        let change = match is_wanted {
            true => libc::NETLINK_ADD_MEMBERSHIP,
            false => libc::NETLINK_DROP_MEMBERSHIP,
        };
        self.traffic_control.socket().with_socket(|socket| {
            (ROUTE_GROUPS.into_iter())
                .try_for_each(|group| socket.set_option((libc::SOL_NETLINK, change), group))
        })
    }

    /// Says whether any has come since the last call.
    pub fn take(&self) -> Result<bool> {
        let is_filter =
            |kind: &Result<u16>| !matches!(kind, Ok(libc::RTM_NEWQDISC..=libc::RTM_GETTCLASS));
        let (others, mut has_any) = (self.others.iter().flat_map(Notices::drain), false);
        for notice in others.chain(self.traffic_control.drain().filter(is_filter)) {
            match notice {
                Ok(_) | Err(Errno::NOBUFS) => has_any = true,
                Err(error) => return Err(error),
            }
        }
        Ok(has_any)
    }
}

/// Linux lets a socket give the orders that its maker could, if a setuid program is made to write to it.
fn open_powerless(protocol: Option<Protocol>, groups: &[u32]) -> Result<Notices> {
    Notices::join(privilege::without_any(|| open_socket(protocol))?, groups)
}
