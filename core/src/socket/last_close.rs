//! The close of a process's last descriptor of a socket, or the return of the last thread that waited on it.

use super::kinds::{Socket, settle};
use super::stream::Origin;
use crate::fd::Locked;
use crate::handover::{Release, Unread};
use crate::stats::{Reason, SocketCounter};

/// Leaves the flow as Linux has to find it.
pub fn prepare_to_close(mut socket: Locked<Socket>) -> Option<Locked<Socket>> {
    if let Socket::Stream(stream) = &*socket {
        stream.note_end();
    }
    if socket.base().link().is_none() {
        if let Socket::Stream(stream) = &mut *socket {
            stream.end_probe();
        }
        note_if_never_connected(&mut socket);
        return Some(socket);
    }
    // Other holders may yet borrow it.
    socket.base().keep_on_kernel(Reason::Closing);
    if socket.base().holding().is_shared() {
        socket = settle(socket, Release::for_now(Reason::Closing, Unread::Leave))?;
    }
    settle(socket, Release::for_now(Reason::Closing, Unread::Close))
}

/// A connect that does not block counts as made, since nothing tells us when it fails.
fn note_if_never_connected(socket: &mut Socket) {
    use SocketCounter::{Borrows, KernelBytesReceived, KernelBytesSent};
    let uses = [KernelBytesSent, KernelBytesReceived, Borrows];
    if let Socket::Stream(stream) = socket
        && stream.origin == Origin::Connected
        && (stream.base.status.stats.as_ref())
            .is_some_and(|stats| uses.map(|it| stats.get(it)) == [0; 3])
        && stream.base.kernel().peer_address().is_none()
    {
        stream.base.set_path(Err(Reason::NotConnected));
    }
}
