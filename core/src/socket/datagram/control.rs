//! Calls that change what a UDP socket gets or how it sends. Most give its flows back first, and
//! they are borrowed again as things then stand.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::driver::Datagram;
use super::{claim, dst_entry, options};
use crate::handover::{Release, Unread};
use crate::socket::kinds::{Socket, in_use, settle};
use crate::socket::option_names::name_of;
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

/// IP_TOS or IPV6_TCLASS, which some QUIC stacks set before every send. Nothing is given back.
fn set_tos(fd: RawFd, option: OptionName, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let mut socket = in_use(fd);
    let returned = call()?;
    if let Some(Socket::Datagram(Datagram { base, flows, .. })) = socket.as_deref_mut()
        && let Some(options) = flows.options.as_mut().map(Arc::make_mut)
        && let Ok(tos) = base.kernel().option::<c_int>(option)
    {
        let family = match option.0 {
            libc::IPPROTO_IP => &mut options.v4,
            _ => &mut options.v6,
        };
        family.later_tos = Some(tos as u8).filter(|&tos| tos != family.tos);
        flows.last_output = None;
    }
    Ok(returned)
}

/// setsockopt. `value` is called only once the kernel has taken the option.
pub fn set_option<'a>(
    _: &HookGuard,
    fd: RawFd,
    option: OptionName,
    value: impl FnOnce() -> &'a [u8],
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let unread = match option {
        (libc::IPPROTO_IP, libc::IP_TOS) | (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
            return set_tos(fd, option, call);
        }
        // Only the kernel keeps the offset, so it needs the datagrams that a NIC ring has delivered.
        (libc::SOL_SOCKET, libc::SO_PEEK_OFF) => Unread::HandOver,
        _ => Unread::Flush,
    };
    let release = Release::for_now(Reason::SocketOption, unread);
    change(fd, release, call, |socket| {
        if !socket.base.is_kernel_only() {
            (socket.base.status).blame(Reason::SocketOption, name_of(option));
        }
        if !options::is_followed(option) {
            socket.give_back(Release::for_good(Reason::SocketOption, Unread::Keep));
        } else if option == (libc::IPPROTO_IPV6, libc::IPV6_MTU) {
            let mtu = value().first_chunk().copied().map(u32::from_ne_bytes);
            socket.v6_mtu = mtu.filter(|&mtu| mtu != 0);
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
