//! Calls that change what a UDP socket gets or how it sends. The common ones are followed on the
//! ring. Others give its flows back first, and they are borrowed again as things then stand.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use libc::{IP_TOS, IPPROTO_IP, IPPROTO_IPV6, IPV6_TCLASS, SO_RCVBUF, SO_RCVBUFFORCE, SOL_SOCKET};

use super::driver::Datagram;
use super::drops::REPORT_DROPS;
use super::{adjustments, claim, eager, memberships, options};
use crate::handover::{Release, Unread};
use crate::socket::kinds::{Socket, in_use, settle};
use crate::socket::option_names::name_of;
use crate::socket::send_stamps;
use crate::socket::timestamps::Timestamps;
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::OptionName;
use crate::sys::{Errno, Result};

/// Makes `call` with the socket locked, and on the kernel unless it `may_stay`. `after` says whether
/// its rings have all that they need.
fn change(
    fd: RawFd,
    release: Release,
    may_stay: impl FnOnce(&Datagram) -> bool,
    call: impl FnOnce() -> Result<usize>,
    after: impl FnOnce(&mut Datagram) -> bool,
) -> Result<usize> {
    let Some(mut socket) = in_use(fd) else {
        return call();
    };
    if matches!(&*socket, Socket::Datagram(datagram) if datagram.is_used() && !may_stay(datagram)) {
        // Datagrams that a sender takes back have to reach the socket as it is now.
        socket = settle(socket, release).ok_or(Errno::BADF)?;
    }
    let outcome = call();
    let is_followed = match (outcome, &mut *socket) {
        (Ok(_), Socket::Datagram(datagram)) => after(datagram) && datagram.base.is_on_ring(),
        _ => false,
    };
    if !is_followed {
        socket.hurry();
    }
    outcome
}

/// IP_TOS or IPV6_TCLASS, which some QUIC stacks set before every send.
fn set_tos(fd: RawFd, option: OptionName, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let mut socket = in_use(fd);
    let returned = call()?;
    if let Some(Socket::Datagram(datagram)) = socket.as_deref_mut()
        && let Some(options) = datagram.flows.options.as_mut().map(Arc::make_mut)
        && let Ok(tos) = datagram.base.kernel().option::<c_int>(option)
    {
        let family = match option.0 {
            IPPROTO_IP => &mut options.v4,
            _ => &mut options.v6,
        };
        family.later_tos = Some(tos as u8).filter(|&tos| tos != family.tos);
        datagram.flows.last_output = None;
        eager::prepare_routes(datagram);
    }
    Ok(returned)
}

/// setsockopt. `value` is called only once the kernel has taken the option.
pub fn set_option<'a>(
    _: &HookGuard,
    fd: RawFd,
    option: OptionName,
    value: impl Fn() -> &'a [u8],
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let unread = match option {
        (IPPROTO_IP, IP_TOS) | (IPPROTO_IPV6, IPV6_TCLASS) => return set_tos(fd, option, call),
        _ if options::is_inert(option) => return call(),
        // Only the kernel keeps the offset, so it needs the datagrams that a NIC ring has delivered.
        (SOL_SOCKET, libc::SO_PEEK_OFF) => Unread::HandOver,
        _ => Unread::Flush,
    };
    let is_buffer = matches!(option, (SOL_SOCKET, SO_RCVBUF | SO_RCVBUFFORCE));
    let is_join = memberships::is_join(option);
    let may_stay = |socket: &Datagram| match is_join {
        Some(is_join) => !is_join || adjustments::can_follow_join(socket),
        None => is_buffer && adjustments::can_follow_buffer(socket),
    };
    change(
        fd,
        Release::for_now(Reason::SocketOption, unread),
        may_stay,
        call,
        |socket| {
            if !socket.base.is_kernel_only() {
                (socket.base.status).blame(Reason::SocketOption, name_of(option));
            }
            socket.yield_filter(option);
            note_option(socket, option, value());
            let followed = match memberships::group_of(option, value()).zip(is_join) {
                Some((group, is_join)) => adjustments::follow_membership(socket, group, is_join),
                None if is_buffer => adjustments::follow_buffer(socket).map(|()| true),
                None => Ok(false),
            };
            followed.inspect_err(|&refusal| socket.give_back(refusal.into())) == Ok(true)
        },
    )
}

/// Records what cannot be read back, or is needed while the socket is on the kernel.
fn note_option(socket: &mut Datagram, option: OptionName, value: &[u8]) {
    let number = value
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
        .filter(|&it| it != 0);
    match option {
        _ if !options::is_followed(option) => {
            socket.give_back(Release::for_good(Reason::SocketOption, Unread::Keep))
        }
        (IPPROTO_IPV6, libc::IPV6_MTU) => socket.v6_mtu = number,
        REPORT_DROPS => socket.drops.are_reported = number.is_some(),
        _ if Timestamps::OPTIONS.contains(&option) => send_stamps::follow_options(&mut socket.base),
        (SOL_SOCKET, _) => {}
        _ => (socket.multicast).note(socket.base.handle.number(), option, value),
    }
}

/// bind or connect, after which its flows are new ones.
pub fn readdress(_: &HookGuard, fd: RawFd, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let (release, mut bound_to) = (Release::for_now(Reason::NotBusy, Unread::Flush), None);
    let result = change(
        fd,
        release,
        |_| false,
        call,
        |socket| {
            let kernel = socket.base.kernel();
            bound_to = kernel.local_address();
            socket.base.set_addresses(bound_to, kernel.peer_address());
            false
        },
    );
    if let Some(local) = bound_to {
        claim::end_those_with_rivals(local.port());
    }
    result
}
