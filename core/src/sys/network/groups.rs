//! The multicast groups that the host's interfaces have joined. Linux 6.15 and later tell.

use std::net::IpAddr;

use linux_raw_sys::netlink::ifaddrmsg;
use rustc_hash::FxHashSet;

use crate::sys::Result;
use crate::sys::netlink::{Netlink, Notices, Request, family_of};
use crate::sys::plain::Plain;

/// Each with the index of its interface.
pub type Groups = FxHashSet<(u32, IpAddr)>;

/// Those of the same family as `like`.
pub fn groups(like: IpAddr) -> Result<Groups> {
    let wanted = ifaddrmsg {
        ifa_family: family_of(like),
        ..ifaddrmsg::zeroed()
    };
    let (request, mut all) = (
        Request::new(libc::RTM_GETMULTICAST, &wanted),
        Groups::default(),
    );
    Netlink::open(None)?.dump(&request, |found: ifaddrmsg, attributes| {
        all.extend((attributes.ip(libc::IFA_MULTICAST)).map(|group| (found.ifa_index, group)));
    })?;
    Ok(all)
}

/// A notice is sent within the call that makes a group's first join on an interface, or its last leave.
pub fn group_notices() -> Result<Notices> {
    const RTNLGRP_IPV4_MCADDR: u32 = 37;
    const RTNLGRP_IPV6_MCADDR: u32 = 38;
    Notices::open(None, &[RTNLGRP_IPV4_MCADDR, RTNLGRP_IPV6_MCADDR])
}
