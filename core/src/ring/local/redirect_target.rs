//! How a client checks a process which says that NAT has turned the connection to it.
//!
//! Any user can make a socket that seems connected to the client's address. But only a listener's
//! owner has sockets on its port, and a SYN of our own shows which listener the destination leads to.

use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::net::{SocketFlags, SocketType};

use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::sock_diag::{self, SocketOwner};
use crate::sys::{Errno, Result, address, lock};

/// Each SYN holds a place in the listener's queue for a second.
const MEMORY: Duration = Duration::from_secs(2);

/// When each destination was seen to lead to each listener.
static SEEN: PerProcess<Mutex<FxHashMap<[SocketAddr; 2], Moment>>> = PerProcess::new();

/// Who owns the socket with this inode, if that is where the `client`'s connection has gone.
pub(super) fn server_of(
    client @ [local, destination]: [SocketAddr; 2],
    inode: u64,
) -> Result<SocketOwner> {
    let is_it =
        |socket: &sock_diag::TcpSocket| socket.is_established && socket.owner.inode == inode;
    let server = (sock_diag::tcp_sockets_to(local)?.into_iter().find(is_it)).ok_or(Errno::PERM)?;
    let (way, now) = ([destination, server.ends[0]], Moment::now());
    let mut seen = lock(SEEN.get());
    seen.retain(|_, at| now - *at < MEMORY);
    if let Entry::Vacant(place) = seen.entry(way) {
        leads_to(client, server.ends[0]).map_err(|_| Errno::PERM)?;
        place.insert(now);
    }
    Ok(server.owner)
}

/// Fails with EPERM unless a SYN reaches `listener`. The handshake is never completed, so no program
/// sees it.
pub fn leads_to([mut local, destination]: [SocketAddr; 2], listener: SocketAddr) -> Result<()> {
    let (family, flags) = (
        address::family(local.ip()),
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
    );
    let probe =
        PrivateFd::open(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None))?;
    let least_hops = match local {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MINTTL),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT),
    };
    local.set_port(0);
    probe.with(|fd| rustix::net::bind(fd, &local))?;
    let source = probe.with_socket(|probe| {
        probe.set_option(least_hops, 255)?;
        probe.local_address().ok_or(Errno::INVAL)
    })?;
    let was_there = sock_diag::is_half_open([listener, source])?;
    let _ = probe.with(|fd| rustix::net::connect(fd, &destination));
    (sock_diag::is_half_open([listener, source])? && !was_there)
        .then_some(())
        .ok_or(Errno::PERM)
}
