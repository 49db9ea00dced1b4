//! News of changes to interfaces, routes and neighbours.

use std::os::fd::RawFd;

use crate::sys::Result;
use crate::sys::netlink::Notices;

const GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// What to ask the kernel for again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Links or addresses.
    pub interfaces: bool,
    /// Routes, rules, rp_filter or neighbours. Set with `interfaces` too, since the IPv4 routes that depend
    /// on a link or an address go without a word.
    pub next_hops: bool,
}

impl Changes {
    const ALL: Self = Self {
        interfaces: true,
        next_hops: true,
    };
}

#[derive(Debug)]
pub struct Monitor(Notices);

impl Monitor {
    pub fn open() -> Result<Self> {
        Notices::open(None, &GROUPS).map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.fd()
    }

    /// What has changed since the last call. If news was lost, everything may have.
    pub fn drain(&self) -> Changes {
        let mut changes = Changes::default();
        for kind in self.0.drain() {
            match kind {
                Ok(libc::RTM_NEWLINK..=libc::RTM_DELADDR) | Err(_) => changes = Changes::ALL,
                Ok(_) => changes.next_hops = true,
            }
        }
        changes
    }
}
