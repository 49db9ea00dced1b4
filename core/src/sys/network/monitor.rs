//! News of changes to interfaces, routes and neighbours.

use std::os::fd::RawFd;

use linux_raw_sys::netlink::nlmsghdr;
use rustix::net::RecvFlags;
use rustix::net::netlink::SocketAddrNetlink;

use crate::sys::netlink::open_socket;
use crate::sys::plain::Plain;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// A storm of changes must not hold the caller. What is left keeps the descriptor readable.
const MOST_PER_DRAIN: usize = 1024;

/// What to ask the kernel for again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Links or addresses.
    pub interfaces: bool,
    /// Routes, rules or neighbours. Set with `interfaces` too, since the IPv4 routes that depend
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
pub struct Monitor(PrivateFd);

impl Monitor {
    pub fn open() -> Result<Self> {
        let socket = open_socket(None)?;
        let groups = GROUPS.iter().map(|group| 1 << (group - 1)).sum();
        socket.with(|fd| rustix::net::bind(fd, &SocketAddrNetlink::new(0, groups)))?;
        Ok(Self(socket))
    }

    /// Readable while there is news. The number can change, as [`PrivateFd::number`] says.
    pub fn fd(&self) -> RawFd {
        self.0.number()
    }

    /// What has changed since the last call. If news was lost, everything may have.
    pub fn drain(&self) -> Changes {
        let mut changes = Changes::default();
        for _ in 0..MOST_PER_DRAIN {
            match self.next_kind() {
                Err(Errno::AGAIN) => break,
                Ok(libc::RTM_NEWLINK..=libc::RTM_DELADDR) | Err(Errno::NOBUFS) => {
                    changes = Changes::ALL;
                }
                Ok(_) => changes.next_hops = true,
                Err(_) => return Changes::ALL,
            }
        }
        changes
    }

    /// Reads a message's header and discards the rest.
    fn next_kind(&self) -> Result<u16> {
        let mut header = nlmsghdr::zeroed();
        (self.0).with(|fd| rustix::net::recv(fd, header.bytes_mut(), RecvFlags::DONTWAIT))?;
        Ok(header.nlmsg_type)
    }
}
