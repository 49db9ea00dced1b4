//! Sockets and epoll sets being made, connected, accepted and shut down.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::duties::DUTIES;
use super::{descriptors, guest};
use crate::config::{self, Ends, Role};
use crate::epoll;
use crate::fd::{Locked, table};
use crate::handover::PendingError;
use crate::handover::{Release, Unread};
use crate::proto::Protocol;
use crate::service;
use crate::socket::stream::Origin;
use crate::socket::{SOCKET_AT, Socket, await_transit, travel};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;

pub(super) fn protocol_of(family: c_int, kind: c_int, protocol: c_int) -> Option<Protocol> {
    let kind = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    match (kind, protocol) {
        _ if family != libc::AF_INET && family != libc::AF_INET6 => None,
        (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Some(Protocol::Tcp),
        (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Some(Protocol::Udp),
        _ => None,
    }
}

fn track(
    guard: &HookGuard,
    fd: RawFd,
    protocol: Protocol,
    origin: Origin,
) -> Option<Locked<Socket>> {
    if !table::can_hold(fd) || config::is_too_early() || !guest::arrive(guard) {
        return None;
    }
    let mut socket = Socket::track(fd, protocol, origin);
    set_defaults(KernelSocket(fd), protocol);
    if descriptors::is_standard(fd) {
        socket.base().status.blame(Reason::Stdio, travel::STANDARD);
        socket.give_back(Release::for_good(Reason::Stdio, Unread::Keep));
    }
    Some(socket)
}

fn set_defaults(socket: KernelSocket, protocol: Protocol) {
    match (protocol, config::current()) {
        (Protocol::Tcp, settings) if settings.tcp_no_delay => {
            let _ = socket.set_option((libc::IPPROTO_TCP, libc::TCP_NODELAY), 1);
        }
        (Protocol::Udp, settings) if !settings.multicast_loop => {
            let _ = socket.set_option((libc::IPPROTO_IP, libc::IP_MULTICAST_LOOP), 0);
            let _ = socket.set_option((libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP), 0);
        }
        _ => {}
    }
}

/// Called after socket has returned `fd`.
pub fn created(guard: &HookGuard, fd: RawFd, family: c_int, kind: c_int, protocol: c_int) {
    descriptors::given_out(guard, fd);
    if let Some(protocol) = protocol_of(family, kind, protocol) {
        track(guard, fd, protocol, Origin::Fresh);
    }
}

/// Called after epoll_create has returned `fd`.
pub fn set_created(guard: &HookGuard, fd: RawFd) {
    descriptors::given_out(guard, fd);
    if config::is_too_early() || guest::arrive(guard) {
        epoll::table::track(fd);
    }
}

pub fn bound(_: &HookGuard, fd: RawFd) {
    if let Some(mut socket) = SOCKET_AT.lock(fd) {
        let base = socket.base();
        base.set_addresses(KernelSocket(fd).local_address(), base.peer());
    }
}

pub fn listening(_: &HookGuard, fd: RawFd) {
    if let Some(mut socket) = SOCKET_AT.lock(fd) {
        Socket::become_listener(&mut socket);
    }
}

fn has_flows(socket: &Locked<Socket>) -> bool {
    match &**socket {
        Socket::Listener(_) => false,
        Socket::Stream(stream) => stream.origin != Origin::Fresh,
        Socket::Datagram(_) => true,
    }
}

/// Called before any other connect, which a socket that is being rebuilt would carry out.
pub fn connecting(_: &HookGuard, fd: RawFd) {
    SOCKET_AT.lock(fd).and_then(await_transit);
}

/// Called before a connect to AF_UNSPEC, which drops the connection.
pub fn disconnecting(_: &HookGuard, fd: RawFd) {
    let release = Release::for_good(Reason::Closing, Unread::Discard);
    if let Some(socket) = SOCKET_AT.lock(fd).filter(has_flows)
        && let Some(Socket::Stream(stream)) = descriptors::give_back(socket, release).as_deref_mut()
    {
        // It is not the next connection's.
        stream.base.set_error(PendingError::None);
    }
}

/// Called after a TCP connect that has succeeded or is under way.
pub fn connected(guard: &HookGuard, fd: RawFd, peer: SocketAddr) {
    if let Some(mut socket) = SOCKET_AT.lock(fd)
        && let Socket::Stream(stream) = &mut *socket
        && stream.origin != Origin::Accepted
        && !stream.base.is_borrowed()
    {
        let local = KernelSocket(fd).local_address();
        stream.on_connected();
        stream.base.set_addresses(local, Some(peer));
        apply_rules(&mut socket, Role::TcpClient, local);
    }
    start_service(guard);
}

/// Called after accept has returned `fd`.
pub fn accepted(guard: &HookGuard, listener: RawFd, fd: RawFd) {
    descriptors::given_out(guard, fd);
    let known = SOCKET_AT.lock(listener);
    let Some(mut listener) = known.or_else(|| adopt_listener(guard, listener)) else {
        return;
    };
    listener.list();
    if !matches!(*listener, Socket::Listener(_)) {
        Socket::become_listener(&mut listener);
    }
    let base = listener.base();
    let (listening_on, limits, signed_by) = (
        base.local(),
        base.modes.has_expired_limit,
        base.modes.signed_by,
    );
    drop(listener);
    if let Some(mut socket) = track(guard, fd, Protocol::Tcp, Origin::Accepted) {
        let kernel = KernelSocket(fd);
        let exact = listening_on.filter(|address| !address.ip().is_unspecified());
        let local = exact.or_else(|| kernel.local_address());
        socket.base().set_addresses(local, kernel.peer_address());
        socket.base().modes.has_expired_limit = limits;
        socket.base().modes.signed_by = signed_by;
        apply_rules(&mut socket, Role::TcpServer, listening_on);
    }
    start_service(guard);
}

/// Called after what may have hurried a socket, since no data call need follow.
pub fn start_service(guard: &HookGuard) {
    service::start_if_wanted(guard, &DUTIES);
}

/// A listener may come from anywhere, such as a service manager: what it accepts is new.
fn adopt_listener(guard: &HookGuard, fd: RawFd) -> Option<Locked<Socket>> {
    guest::arrive(guard).then_some(())?;
    let option = |name| KernelSocket(fd).option((libc::SOL_SOCKET, name)).ok();
    let protocol = option(libc::SO_PROTOCOL).filter(|&protocol| protocol == libc::IPPROTO_TCP)?;
    let protocol = protocol_of(option(libc::SO_DOMAIN)?, libc::SOCK_STREAM, protocol)?;
    track(guard, fd, protocol, Origin::Fresh)
}

/// Called before shutdown. Says whether that is done, and must not reach the kernel.
pub fn shutting_down(_: &HookGuard, fd: RawFd, how: c_int) -> bool {
    let unread = match how {
        // A read would find the end of file before bytes that were still on their way.
        libc::SHUT_RD if !table::is_udp(fd) => Unread::Claim,
        libc::SHUT_RD | libc::SHUT_WR => Unread::Keep,
        // Bytes that reach a fully shut down socket reset it, so they have to be there first.
        libc::SHUT_RDWR => Unread::Claim,
        _ => return false,
    };
    let release = Release::for_good(Reason::Closing, unread);
    let socket = SOCKET_AT.lock(fd).filter(has_flows);
    match (socket.and_then(|it| descriptors::give_back(it, release))).as_deref_mut() {
        Some(Socket::Stream(stream)) => stream.shut_down_if_stranded(how),
        _ => false,
    }
}

pub(super) fn apply_rules(socket: &mut Socket, role: Role, bound: Option<SocketAddr>) {
    let (local, remote) = (socket.base().local(), socket.base().peer());
    let is_volunteered = socket.base().wishes.is_volunteered();
    let ends = (bound.zip(local)).map(|(bound, local)| Ends {
        bound,
        local,
        remote,
        is_volunteered,
    });
    if ends.is_some_and(|ends| !config::current().rules.accelerates(&[role], ends)) {
        socket.give_back(Release::for_good(Reason::ExcludedByRule, Unread::Keep));
    }
    let base = socket.base();
    if config::current().tcp_quick_ack {
        let _ = (base.kernel()).set_option((libc::IPPROTO_TCP, libc::TCP_QUICKACK), 1);
    }
    base.set_path(Err(Reason::NotBusy));
    if let Socket::Stream(stream) = socket {
        stream.plan_approach();
    }
    socket.hurry();
}
