//! Calls that change what a UDP socket gets or how it sends. Each gives its flows back first, and
//! they are borrowed again as things then stand.

use std::net::IpAddr;
use std::os::fd::RawFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6};

use super::memberships::{self, Memberships, bytes_at};
use super::{claim, options, outlet};
use crate::socket::give_back::Stranded;
use crate::socket::state::Socket;
use crate::socket::table;
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::OptionName;
use crate::sys::{Errno, Result};

/// Where multicast is sent from. The kernel reports only the address of it.
#[derive(Clone, Copy, Default)]
pub(in crate::socket) struct GroupRoute {
    pub interface: Option<u32>,
    pub source: Option<IpAddr>,
}

/// What only the program's own calls show, and a forked child inherits.
#[derive(Default)]
pub(in crate::socket) struct Multicast {
    /// Every group that it has joined. The kernel knows where, and whether it still is a member.
    pub groups: Vec<IpAddr>,
    pub memberships: Memberships,
    pub v4_route: GroupRoute,
    pub v6_route: GroupRoute,
}

impl Multicast {
    fn note(&mut self, option: OptionName, value: &[u8]) {
        let v4_at = |offset| bytes_at::<4>(value, offset).map(IpAddr::from);
        let index_at = |offset| {
            bytes_at(value, offset)
                .map(u32::from_ne_bytes)
                .filter(|&index| index != 0)
        };
        match option {
            (IPPROTO_IP, libc::IP_MULTICAST_IF) => {
                // An ip_mreqn, an ip_mreq or a bare address.
                let source = v4_at(4)
                    .or_else(|| v4_at(0))
                    .filter(|ip| !ip.is_unspecified());
                self.v4_route = GroupRoute {
                    interface: index_at(8),
                    source,
                };
            }
            (IPPROTO_IPV6, libc::IPV6_MULTICAST_IF) => self.v6_route.interface = index_at(0),
            _ => {}
        }
        let group = memberships::joined_group(option, value);
        self.groups
            .extend(group.filter(|group| !self.groups.contains(group)));
    }
}

/// Makes `call` with the socket locked and on the kernel.
fn change(
    fd: RawFd,
    reason: Reason,
    stranded: Stranded,
    call: impl FnOnce() -> Result<usize>,
    after: impl FnOnce(&mut Socket),
) -> Result<usize> {
    let Some(mut socket) = table::socket(fd) else {
        return call();
    };
    socket.claim();
    if socket.datagrams.is_some() {
        // Datagrams that a sender takes back have to reach the socket as it is now.
        socket = socket.hand_back(reason, stranded).ok_or(Errno::BADF)?;
    }
    call().inspect(|_| after(&mut socket))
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
    let stranded = match option {
        (libc::SOL_SOCKET, libc::SO_PEEK_OFF) => Stranded::Reset,
        _ => Stranded::Keep,
    };
    change(fd, Reason::SocketOption, stranded, call, |socket| {
        if !options::is_followed(option) {
            socket.pin(Reason::SocketOption);
        } else if option.0 != libc::SOL_SOCKET {
            let (value, number) = (value(), socket.handle.number());
            socket.multicast.note(option, value);
            socket.multicast.memberships.note(number, option, value);
        }
    })
}

/// bind or connect.
pub fn readdress(_: &HookGuard, fd: RawFd, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let mut bound_to = None;
    let result = change(fd, Reason::NotBusy, Stranded::Keep, call, |socket| {
        let kernel = socket.kernel();
        bound_to = kernel.local_address();
        socket.set_addresses(bound_to, kernel.peer_address());
    });
    if let Some(local) = bound_to {
        claim::end_those_with_rivals(local.port());
        outlet::note_bind();
    }
    result
}
