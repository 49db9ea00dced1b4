//! Which socket is at the other end of a flow, as the kernel sees it.

use std::net::SocketAddr;

use crate::proto::{FlowKey, Protocol};
use crate::sys::sock_diag::{self, SocketOwner};
use crate::sys::{Errno, Result};

/// The socket that gets what `remote` sends to `local`. Fails with ENOTCONN if there is none in
/// this network namespace, and with EUSERS if there could be several.
pub(super) fn receiver(
    protocol: Protocol,
    local: SocketAddr,
    remote: SocketAddr,
) -> Result<SocketOwner> {
    if protocol == Protocol::Tcp {
        return sock_diag::owner(local, remote)?.ok_or(Errno::NOTCONN);
    }
    let mut sockets = sock_diag::udp_sockets_on(local.port())?;
    sockets.retain(|socket| socket.could_receive(local.ip(), Some(remote)));
    match &sockets[..] {
        [] => Err(Errno::NOTCONN),
        [only] if only.interface.is_none() => Ok(only.owner),
        _ => Err(Errno::USERS),
    }
}

pub fn peer_owner(key: &FlowKey) -> Result<SocketOwner> {
    let remote = key.remote().ok_or(Errno::NOTCONN)?;
    receiver(key.protocol(), remote, key.local())
}
