//! Unix sockets.

use rustix::net::netlink::SOCK_DIAG;

use super::BY_FAMILY;
use crate::sys::netlink::{Netlink, Request};
use crate::sys::plain::Plain;

/// `struct unix_diag_req`
#[derive(Clone, Copy)]
#[repr(C)]
struct Query {
    family: [u8; 4],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

/// `struct unix_diag_msg`
#[derive(Clone, Copy)]
#[repr(C)]
struct Reply([u32; 4]);

// SAFETY: their fields leave no gaps.
unsafe impl Plain for Query {}
// SAFETY: as above.
unsafe impl Plain for Reply {}

/// The inode of the socket that the one with `inode` is connected to. That is 0 until it has been
/// accepted, and once it is closed.
pub fn unix_peer(inode: u32) -> Option<u32> {
    const PEER: u16 = 2;
    let query = Query {
        family: [libc::AF_UNIX as u8, 0, 0, 0],
        states: u32::MAX,
        inode,
        show: 1 << PEER,
        cookie: [u32::MAX; 2],
    };
    let mut netlink = Netlink::open(Some(SOCK_DIAG)).ok()?;
    let (_, attributes) = (netlink.get::<Reply>(&Request::new(BY_FAMILY, &query))).ok()?;
    attributes.value(PEER)
}
