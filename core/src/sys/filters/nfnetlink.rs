//! Listing what a subsystem of netfilter has.

use rustix::net::netlink::NETFILTER;

use crate::sys::netlink::{Attributes, Netlink, Request};
use crate::sys::{Errno, Result};

/// A `struct nfgenmsg` for every family.
pub(super) const ANY_FAMILY: [u8; 4] = [0; 4];

/// A kernel that lacks the subsystem has nothing.
pub(super) fn dump(request: &Request, mut visit: impl FnMut(Attributes<'_>)) -> Result<()> {
    let dumped = Netlink::open(Some(NETFILTER))
        .and_then(|mut netlink| netlink.dump(request, |_: [u8; 4], found| visit(found)));
    match dumped {
        Err(Errno::PROTONOSUPPORT | Errno::INVAL) => Ok(()),
        dumped => dumped,
    }
}
