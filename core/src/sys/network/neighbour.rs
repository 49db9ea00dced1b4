//! The kernel's table of neighbours.

use std::net::IpAddr;

use linux_raw_sys::netlink::ndmsg;

use crate::sys::netlink::{Netlink, Request, family_of};
use crate::sys::plain::Plain;
use crate::sys::{Errno, Result};

const USABLE: u16 =
    libc::NUD_REACHABLE | libc::NUD_DELAY | libc::NUD_PROBE | libc::NUD_PERMANENT | libc::NUD_NOARP;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Staleness {
    /// The kernel then sends the next datagram and checks the address. That makes it usable again
    /// at once, which no monitor reports.
    Withheld,
    /// An address that a neighbour has just announced is stale too, and TCP's ACKs check it.
    Accepted,
}

/// The link address of `ip`.
pub fn neighbour<const N: usize>(
    interface: u32,
    ip: IpAddr,
    staleness: Staleness,
) -> Result<Option<[u8; N]>> {
    let ip = ip.to_canonical();
    let usable = USABLE | (libc::NUD_STALE * u16::from(staleness == Staleness::Accepted));
    let wanted = ndmsg {
        ndm_family: family_of(ip),
        ndm_ifindex: interface.cast_signed(),
        ..ndmsg::zeroed()
    };
    let request = Request::new(libc::RTM_GETNEIGH, &wanted).with_ip(libc::NDA_DST, ip);
    match Netlink::open(None)?.get::<ndmsg>(&request) {
        Ok((found, attributes)) if found.ndm_state & usable != 0 => {
            Ok(attributes.value(libc::NDA_LLADDR))
        }
        Ok(_) | Err(Errno::NOENT) => Ok(None),
        Err(error) => Err(error),
    }
}
