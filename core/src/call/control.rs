//! fcntl, ioctl and socket options on a socket that may be borrowed.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::descriptors::give_back;
use crate::fd;
use crate::handover::{PendingError, Release, Unread};
use crate::ring::nic;
pub use crate::socket::options::Change;
use crate::socket::send_stamps;
use crate::socket::timestamps::Timestamps;
use crate::socket::{self, SOCKET_AT, Socket, datagram, options, stream};
use crate::stats::Reason;
use crate::sys::filters::ipsec;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::OptionName;
use crate::sys::{Errno, Result};

pub const TCP_INFO: OptionName = (libc::IPPROTO_TCP, libc::TCP_INFO);
pub const MEMORY_INFO: OptionName = (libc::SOL_SOCKET, libc::SO_MEMINFO);

/// Gives `None` for an option that no ring has to care about.
pub fn change_by(_: &HookGuard, option: OptionName) -> Option<Change> {
    use libc::*;
    Some(match option {
        _ if options::changes_delivery(option) => Change::Delivery,
        _ if options::limited_by(option).is_some() => Change::Blocking,
        options::REPORT_UNREAD => Change::Reporting,
        (SOL_SOCKET, SO_RCVBUF | SO_SNDBUF | SO_RCVBUFFORCE | SO_SNDBUFFORCE) => Change::Buffers,
        _ if ipsec::OWN_POLICIES.contains(&option) => Change::Policies,
        (SOL_SOCKET, SO_KEEPALIVE)
        | (IPPROTO_TCP, TCP_KEEPIDLE..=TCP_KEEPCNT | TCP_USER_TIMEOUT) => Change::Patience,
        _ if options::concerns_kernel_alone(option) || !nic::is_possible() => return None,
        (IPPROTO_TCP, TCP_NODELAY | TCP_CORK) => Change::Segmenting,
        (IPPROTO_TCP, TCP_QUICKACK) => Change::Acknowledging,
        (IPPROTO_IP, IP_TOS) | (IPPROTO_IPV6, IPV6_TCLASS) => Change::Marking,
        _ => Change::Other,
    })
}

/// Makes `call`, which does not block and sets what is called `name`, and keeps the flow in step with it.
pub fn change<T>(
    _: &HookGuard,
    fd: RawFd,
    (change, name): (Change, &'static str),
    option: Option<OptionName>,
    call: impl FnOnce() -> T,
) -> T {
    let socket = socket::in_use(fd).and_then(|mut socket| {
        if let Socket::Stream(stream) = &mut *socket {
            stream.end_probe();
        }
        let unread = match (change, &mut *socket) {
            (Change::Policies, _) => {
                return give_back(
                    socket,
                    Release::for_good(Reason::Encapsulated, Unread::Flush),
                );
            }
            (_, Socket::Stream(it)) if it.leaves_nic_for(change) => Unread::Keep,
            // They differ only for a stranded flow, where the option then takes effect late.
            (Change::Delivery, Socket::Stream(it))
                if it.is_on_nic() && option.is_some_and(options::may_take_effect_late) =>
            {
                Unread::Keep
            }
            (Change::Delivery, Socket::Stream(it)) if it.base.is_borrowed() => Unread::Flush,
            (Change::Delivery, Socket::Datagram(it)) if it.is_used() => Unread::Flush,
            _ => return Some(socket),
        };
        socket.base().status.blame(Reason::SocketOption, name);
        give_back(socket, Release::for_now(Reason::SocketOption, unread))
    });
    let Some(mut socket) = socket else {
        return call();
    };
    let outcome = match &mut *socket {
        Socket::Stream(stream) => stream.with_option(option, call),
        _ => call(),
    };
    if option.is_some_and(|option| Timestamps::OPTIONS.contains(&option)) {
        send_stamps::follow_options(socket.base());
    }
    if option.is_some_and(|option| options::SIGNATURES.contains(&option)) {
        socket.base().modes.signed_by = Some(name);
    }
    let kernel = socket.base().kernel();
    match (change, &mut *socket) {
        (Change::Blocking | Change::Delivery, _) => socket.base().modes.follow_blocking(kernel),
        (Change::Reporting, _) => socket.base().modes.read_reporting(kernel),
        (_, Socket::Stream(stream)) => stream.follow(change, name),
        _ => {}
    }
    outcome
}

/// Makes `call`, which asks for an address or for `option`, while the kernel socket tells the truth.
/// For SO_ERROR it also gives the error that we hold, which then stands for the kernel's.
pub fn inspect(
    _: &HookGuard,
    fd: RawFd,
    option: Option<OptionName>,
    call: impl FnOnce() -> Result<usize>,
) -> Result<(usize, Option<Errno>)> {
    let mut socket = SOCKET_AT.lock(fd).and_then(socket::await_transit);
    if let (Some(Socket::Stream(stream)), true) = (
        socket.as_deref_mut(),
        option.is_some_and(stream::is_probed_with),
    ) {
        stream.end_probe();
    }
    if let (Some(Socket::Stream(stream)), Some(option)) = (socket.as_deref_mut(), option)
        && stream.is_for_nic()
    {
        if stream::is_disturbed(option) {
            let release = Release::for_now(Reason::SocketOption, Unread::Keep);
            socket = socket.and_then(socket::join);
            if matches!(socket.as_deref(), Some(Socket::Stream(it)) if it.is_on_nic()) {
                socket = socket.and_then(|mut socket| {
                    socket
                        .base()
                        .status
                        .blame(Reason::SocketOption, "getsockopt");
                    give_back(socket, release)
                });
            }
        } else {
            // A reset may have arrived.
            stream.hear_news();
            socket = socket.and_then(socket::await_transit);
        }
    }
    if option == Some((libc::SOL_SOCKET, libc::SO_GET_FILTER))
        && matches!(socket.as_deref(), Some(Socket::Datagram(it)) if it.has_our_filter())
    {
        let release = Release::for_now(Reason::SocketOption, Unread::Keep);
        socket = socket.and_then(|socket| give_back(socket, release));
        if let Some(Socket::Datagram(datagram)) = socket.as_deref() {
            return Ok((datagram.without_late_filter(call)?, None));
        }
    }
    let base = (socket.as_mut().map(|socket| socket.base()))
        .filter(|base| option == Some((libc::SOL_SOCKET, libc::SO_ERROR)) && base.may_have_error());
    let Some(base) = base else {
        let returned = match socket.as_deref_mut() {
            Some(Socket::Stream(stream)) => stream.with_option(option, call),
            _ => call(),
        };
        return returned.map(|returned| (returned, None));
    };
    let error = base.take_error();
    let outcome = call().map(|returned| (returned, error));
    if let (Err(_), Some(error)) = (outcome, error) {
        base.set_error(PendingError::Held(error));
    }
    outcome
}

/// What getsockname and getpeername have to report, where the kernel socket no longer does.
pub fn original_addresses(_: &HookGuard, fd: RawFd) -> Option<[SocketAddr; 2]> {
    SOCKET_AT.lock(fd)?.base().original_addresses()
}

/// SIOCOUTQ, or SIOCOUTQNSD if `only_unsent`, given the kernel's answer.
pub fn outgoing(
    _: &HookGuard,
    fd: RawFd,
    only_unsent: bool,
    on_kernel: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let mut socket = SOCKET_AT.lock(fd);
    if let Some(Socket::Stream(stream)) = socket.as_deref_mut() {
        stream.catch_up();
    }
    let mut socket = socket.and_then(socket::await_transit);
    let on_ring = match socket.as_deref_mut() {
        Some(Socket::Stream(stream)) => stream.outgoing(only_unsent),
        _ => 0,
    };
    Ok(on_kernel()? + on_ring)
}

/// Adds what the rings know to the `value` of an option that the kernel has just reported.
pub fn correct(_: &HookGuard, fd: RawFd, option: OptionName, value: &mut [u8]) {
    const RECEIVE_MEMORY: usize = libc::SK_MEMINFO_RMEM_ALLOC as usize;
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    match (SOCKET_AT.lock(fd).as_deref_mut(), option) {
        (Some(Socket::Stream(stream)), TCP_INFO) => stream.progress().correct(value),
        (Some(Socket::Datagram(datagram)), MEMORY_INFO) => {
            let ((unread, drops), (words, _)) = (datagram.ring_memory(), value.as_chunks_mut());
            for (index, more) in [(RECEIVE_MEMORY, unread as u32), (DROPS, drops)] {
                if let Some(word) = words.get_mut(index) {
                    *word = u32::from_ne_bytes(*word).wrapping_add(more).to_ne_bytes();
                }
            }
        }
        _ => {}
    }
}

/// Called after SO_RCVTIMEO or SO_SNDTIMEO has been set to this many whole `seconds`.
pub fn limit_set(_: &HookGuard, fd: RawFd, option: OptionName, seconds: i64) {
    if let (Some(mut socket), Some(direction)) = (SOCKET_AT.lock(fd), options::limited_by(option)) {
        socket.base().modes.has_expired_limit[direction] = seconds < 0;
    }
}

/// FIONREAD, given the kernel's answer.
pub fn unread(_: &HookGuard, fd: RawFd, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
    let mut socket = socket::in_use(fd);
    loop {
        let unread = match socket.as_deref_mut() {
            Some(Socket::Stream(stream)) => {
                stream.recount();
                stream.catch_up();
                stream.readable(&on_kernel)
            }
            Some(Socket::Datagram(socket)) => datagram::next_length(socket, &on_kernel),
            _ => return on_kernel(),
        };
        let Some(time) = socket.as_ref().and_then(|socket| socket.grace_pause()) else {
            return unread;
        };
        socket = socket.and_then(|socket| fd::pause(socket, time));
    }
}
