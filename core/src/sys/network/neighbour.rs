//! The kernel's table of neighbours.

use std::net::IpAddr;

use linux_raw_sys::netlink::ndmsg;

use crate::sys::netlink::{Netlink, Request, family_of};
use crate::sys::plain::Plain;
use crate::sys::{Errno, Result};

const USABLE: u16 =
    libc::NUD_REACHABLE | libc::NUD_DELAY | libc::NUD_PROBE | libc::NUD_PERMANENT | libc::NUD_NOARP;

/// The link address of `ip`. A stale one is withheld, so that the kernel sends the next datagram
/// and checks it. That makes it usable again at once, which no monitor reports.
pub fn neighbour<const N: usize>(interface: u32, ip: IpAddr) -> Result<Option<[u8; N]>> {
    let ip = ip.to_canonical();
    let wanted = ndmsg {
        ndm_family: family_of(ip),
        ndm_ifindex: interface.cast_signed(),
        ..ndmsg::zeroed()
    };
    let request = Request::new(libc::RTM_GETNEIGH, &wanted).with_ip(libc::NDA_DST, ip);
    match Netlink::open(None)?.get::<ndmsg>(&request) {
        Ok((found, attributes)) if found.ndm_state & USABLE != 0 => {
            Ok(attributes.value(libc::NDA_LLADDR))
        }
        Ok(_) | Err(Errno::NOENT) => Ok(None),
        Err(error) => Err(error),
    }
}
