//! How a server finds its client, when NAT has turned that from another destination to a port of
//! their common network namespace, as for a sidecar.
//!
//! Addresses only suggest which socket it is. NAT may have changed the client's port to one that
//! another connection has since been given. So the client is told by its counts of bytes.

use std::net::SocketAddr;

use crate::sys::kernel_socket::KernelSocket;
use crate::sys::sock_diag::{self, TcpSocket};
use crate::sys::{Errno, Result};

/// What connection tracking says that a connection was made to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tracking {
    /// It is not tracked, or was meant for this end.
    Direct,
    /// The peer's address, though NAT may have led elsewhere.
    Outgoing,
    Redirected(SocketAddr),
}

impl Tracking {
    pub fn of(socket: KernelSocket, [local, remote]: [SocketAddr; 2]) -> Self {
        let unscoped = |end: SocketAddr| SocketAddr::new(end.ip(), end.port());
        match socket.original_destination(local.is_ipv4()) {
            None => Self::Direct,
            Some(original) if original == unscoped(remote) => Self::Outgoing,
            Some(original) if original == unscoped(local) => Self::Direct,
            Some(original) => Self::Redirected(original),
        }
    }
}

pub(super) struct Redirection {
    /// As each socket has them.
    pub client: [SocketAddr; 2],
    server: [SocketAddr; 2],
    proof: Proof,
}

#[derive(Debug, PartialEq, Eq)]
enum Proof {
    NotBegun,
    /// The server's socket when it last had rivals, and those others that could still be its client.
    Begun(TcpSocket, Vec<[SocketAddr; 2]>),
    Done,
}

/// True of the real client, whose counts were read between those of its server.
fn could_be_client(socket: &TcpSocket, [before, after]: [&TcpSocket; 2]) -> bool {
    const SYN: u64 = 1;
    before.received + SYN <= socket.written
        && socket.acknowledged <= after.received + SYN
        && (before.acknowledged..=after.written).contains(&socket.received)
}

impl Redirection {
    /// For the socket that has accepted a connection which was meant for `original`.
    pub fn find(server @ [_, peer]: [SocketAddr; 2], original: SocketAddr) -> Option<Self> {
        let (client, proof) = ([peer, original], Proof::NotBegun);
        sock_diag::tcp_socket(client).map(|_| Self {
            client,
            server,
            proof,
        })
    }

    /// Fails with EAGAIN while the two sockets have yet to show that they are one connection.
    pub fn prove(&mut self) -> Result<()> {
        if self.proof == Proof::Done {
            return Ok(());
        }
        let server = || sock_diag::tcp_socket(self.server).ok_or(Errno::CONNRESET);
        let before = server()?;
        let sockets = sock_diag::tcp_sockets_to(self.client[1])?;
        self.proof
            .look(self.client, &sockets, [&before, &server()?])
    }
}

impl Proof {
    /// A server whose counts go on has a live client. So once the rivals are ruled out, that is `client`.
    fn look(
        &mut self,
        client: [SocketAddr; 2],
        sockets: &[TcpSocket],
        server: [&TcpSocket; 2],
    ) -> Result<()> {
        let possible = sockets
            .iter()
            .filter(|socket| could_be_client(socket, server));
        let (claimed, others): (Vec<_>, Vec<_>) =
            possible.map(|it| it.ends).partition(|&it| it == client);
        let counts = |socket: &TcpSocket| (socket.received, socket.acknowledged);
        match self {
            _ if claimed.is_empty() => return Err(Errno::PERM),
            Self::NotBegun => *self = Self::Begun(*server[1], others),
            Self::Begun(since, rivals) if !rivals.is_empty() => {
                rivals.retain(|rival| others.contains(rival));
                *since = *server[1];
            }
            Self::Begun(since, _) if counts(since) != counts(server[0]) => *self = Self::Done,
            Self::Begun(..) | Self::Done => {}
        }
        (*self == Self::Done).then_some(()).ok_or(Errno::AGAIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::sock_diag::SocketOwner;

    /// A client with this port, or the server for 0, after so many one-byte round trips.
    fn socket(port: u16, trips: u64) -> TcpSocket {
        let sent = trips + u64::from(port != 0);
        TcpSocket {
            ends: [port, 80].map(|port| ([127, 0, 0, 1], port).into()),
            owner: SocketOwner { uid: 0, inode: 1 },
            is_established: true,
            written: sent,
            acknowledged: sent,
            received: trips,
        }
    }

    /// Each look has the round trips of the server, the claimed client and another.
    fn judge(looks: &[[u64; 3]]) -> Vec<Result<()>> {
        let mut proof = Proof::NotBegun;
        let look = |&[server, claimed, other]: &[u64; 3]| {
            let sockets = [socket(1, claimed), socket(2, other)];
            proof.look(sockets[0].ends, &sockets, [&socket(0, server); 2])
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn a_twin_has_to_fall_out_of_step() {
        let verdicts = judge(&[[5, 5, 5], [6, 6, 6], [7, 7, 6], [7, 7, 6], [8, 8, 6]]);
        assert_eq!(verdicts[..4], [Err(Errno::AGAIN); 4]);
        assert_eq!(verdicts[4], Ok(()));
    }

    #[test]
    fn a_client_that_only_has_the_right_port_is_refused() {
        assert_eq!(
            judge(&[[5, 5, 5], [6, 5, 6]]),
            [Err(Errno::AGAIN), Err(Errno::PERM)]
        );
    }

    #[test]
    fn a_server_that_stands_still_proves_nothing() {
        assert_eq!(judge(&[[5, 5, 0]; 3]), [Err(Errno::AGAIN); 3]);
    }
}
