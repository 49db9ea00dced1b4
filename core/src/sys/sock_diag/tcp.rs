//! How far the TCP connections on a port have got.

use std::net::SocketAddr;

use rustix::net::netlink::SOCK_DIAG;

use super::{Reply, SocketId, SocketOwner, request_with_info};
use crate::sys::Result;
use crate::sys::netlink::{Attributes, Netlink, family_of};
use crate::sys::tcp_info::TcpInfo;

pub(super) const INFO: u16 = 2;

/// The counts of the end that connected include its SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpSocket {
    /// The local one first. They are never mapped ones, and have no scope.
    pub ends: [SocketAddr; 2],
    pub owner: SocketOwner,
    pub is_established: bool,
    /// It may be too high if a segment came meanwhile, but is never too low.
    pub written: u64,
    pub acknowledged: u64,
    pub received: u64,
}

fn describe(reply: &Reply, attributes: Attributes<'_>) -> Option<TcpSocket> {
    let (info, [.., queued]) = (
        TcpInfo::from_prefix(attributes.bytes(INFO)?),
        reply.expiry_and_queues,
    );
    Some(TcpSocket {
        ends: reply.ends(),
        owner: reply.owner(),
        is_established: info.is_established(),
        written: info.bytes_acked + u64::from(queued),
        acknowledged: info.bytes_acked,
        received: info.bytes_received,
    })
}

/// The established one with exactly these addresses.
pub fn tcp_socket([local, remote]: [SocketAddr; 2]) -> Option<TcpSocket> {
    let request = request_with_info(family_of(local.ip()), SocketId::of(local, remote));
    let mut netlink = Netlink::open(Some(SOCK_DIAG)).ok()?;
    let (reply, attributes) = netlink.get::<Reply>(&request).ok()?;
    describe(&reply, attributes).filter(|socket| socket.is_established)
}

/// Those that are connected to `remote`. It walks the kernel's whole table, twice.
pub fn tcp_sockets_to(remote: SocketAddr) -> Result<Vec<TcpSocket>> {
    let (mut netlink, mut id) = (Netlink::open(Some(SOCK_DIAG))?, SocketId::default());
    id.ports[1] = remote.port().to_be_bytes();
    let mut sockets = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        netlink.dump(
            &request_with_info(family as u8, id),
            |reply: Reply, attributes| {
                sockets.extend(describe(&reply, attributes).filter(|it| it.ends[1] == remote));
            },
        )?;
    }
    Ok(sockets)
}

/// Whether a listener at `local` has answered a SYN from `remote`, and awaits the rest.
pub fn is_half_open([local, remote]: [SocketAddr; 2]) -> Result<bool> {
    const SYN_RECEIVED: u8 = 3;
    let request = request_with_info(family_of(local.ip()), SocketId::of(local, remote));
    let mut netlink = Netlink::open(Some(SOCK_DIAG))?;
    let (reply, _) = netlink.get::<Reply>(&request)?;
    Ok(reply.state == SYN_RECEIVED)
}
