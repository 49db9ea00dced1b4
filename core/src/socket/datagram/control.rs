//! Calls that change what a UDP socket gets or how it sends. Each gives its flows back first, and
//! they are borrowed again as things then stand.

use std::os::fd::RawFd;

use super::driver::Datagram;
use super::{claim, dst_entry, options};
use crate::handover::{Release, Unread};
use crate::socket::kinds::{Socket, in_use, settle};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::OptionName;
use crate::sys::{Errno, Result};

/// Makes `call` with the socket locked and on the kernel.
fn change(
    fd: RawFd,
    release: Release,
    call: impl FnOnce() -> Result<usize>,
    after: impl FnOnce(&mut Datagram),
) -> Result<usize> {
    let Some(mut socket) = in_use(fd) else {
        return call();
    };
    if matches!(&*socket, Socket::Datagram(datagram) if datagram.is_used()) {
        // Datagrams that a sender takes back have to reach the socket as it is now.
        socket = settle(socket, release).ok_or(Errno::BADF)?;
    }
    call().inspect(|_| {
        if let Socket::Datagram(datagram) = &mut *socket {
            after(datagram);
        }
    })
}

/// setsockopt. `value` is called only once the kernel has taken the option.
pub fn set_option<'a>(
    _: &HookGuard,
    fd: RawFd,
    option: OptionName,
    value: impl FnOnce() -> &'a [u8],
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    // Only the kernel keeps the offset, so it needs the datagrams that a NIC ring has delivered.
    let unread = match option {
        (libc::SOL_SOCKET, libc::SO_PEEK_OFF) => Unread::HandOver,
        _ => Unread::Flush,
    };
    let release = Release::for_now(Reason::SocketOption, unread);
    change(fd, release, call, |socket| {
        if !options::is_followed(option) {
            socket.give_back(Release::for_good(Reason::SocketOption, Unread::Keep));
        } else if option.0 != libc::SOL_SOCKET {
            (socket.multicast).note(socket.base.handle.number(), option, value());
        }
    })
}

/// bind or connect, after which its flows are new ones.
pub fn readdress(_: &HookGuard, fd: RawFd, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let (release, mut bound_to) = (Release::for_now(Reason::NotBusy, Unread::Flush), None);
    let result = change(fd, release, call, |socket| {
        let kernel = socket.base.kernel();
        bound_to = kernel.local_address();
        socket.base.set_addresses(bound_to, kernel.peer_address());
    });
    if let Some(local) = bound_to {
        claim::end_those_with_rivals(local.port());
        dst_entry::note_bind();
    }
    result
}
