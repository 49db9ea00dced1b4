//! The kernel's table of neighbours.

use std::net::IpAddr;

use linux_raw_sys::netlink::{NDA_FLAGS_EXT, ndmsg};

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
    /// The kernel is told that it is in use, and so finds or checks it. That takes CAP_NET_ADMIN.
    Refreshed,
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
    let mut netlink = Netlink::open(None)?;
    let (state, address, is_plain) = match netlink.get::<ndmsg>(&request) {
        Ok((found, attributes)) => {
            let is_plain =
                found.ndm_flags & !libc::NTF_ROUTER == 0 && !attributes.has(NDA_FLAGS_EXT as u16);
            (
                found.ndm_state,
                attributes.value(libc::NDA_LLADDR),
                is_plain,
            )
        }
        Err(Errno::NOENT) => (libc::NUD_NONE, None, true),
        Err(error) => return Err(error),
    };
    // The request would clear the flags of an entry that somebody manages.
    let mut refresh = || {
        let in_use = ndmsg {
            ndm_flags: libc::NTF_USE,
            ..wanted
        };
        let request = Request::new(libc::RTM_NEWNEIGH, &in_use).with_ip(libc::NDA_DST, ip);
        staleness == Staleness::Refreshed && is_plain && netlink.create(&request).is_ok()
    };
    let is_usable = state & usable != 0 || refresh() && state == libc::NUD_STALE;
    Ok(address.filter(|_| is_usable))
}
