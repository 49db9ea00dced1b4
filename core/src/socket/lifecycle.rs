//! Sockets being made, connected, accepted and shut down.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::descriptors;
use super::give_back::Stranded;
use super::pool::Locked;
use super::state::{Origin, Socket};
use super::table::{self, SOCKETS};
use crate::config::{self, Role};
use crate::proto::Protocol;
use crate::stats::{Reason, SocketCounter};
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;

fn protocol_of(family: c_int, kind: c_int, protocol: c_int) -> Option<Protocol> {
    let kind = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    match (kind, protocol) {
        _ if family != libc::AF_INET && family != libc::AF_INET6 => None,
        (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Some(Protocol::Tcp),
        (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Some(Protocol::Udp),
        _ => None,
    }
}

fn track(fd: RawFd, protocol: Protocol, origin: Origin) -> Option<Locked<Socket>> {
    if !table::can_hold(fd) || config::is_too_early() {
        return None;
    }
    let mut socket = SOCKETS.insert(|handle| Socket::new(handle, fd, protocol, origin));
    table::enter_socket(fd, &socket);
    if socket.is_stream() && config::current().tcp_no_delay {
        let _ = KernelSocket(fd).set_option((libc::IPPROTO_TCP, libc::TCP_NODELAY), 1);
    }
    if descriptors::is_standard(fd) {
        socket.pin(Reason::Stdio);
    }
    Some(socket)
}

/// Called after socket has returned `fd`.
pub fn created(_: &HookGuard, fd: RawFd, family: c_int, kind: c_int, protocol: c_int) {
    descriptors::forget_stale(fd);
    if let Some(protocol) = protocol_of(family, kind, protocol) {
        track(fd, protocol, Origin::Fresh);
    }
}

pub fn bound(_: &HookGuard, fd: RawFd) {
    if let Some(mut socket) = table::socket(fd) {
        let peer = socket.peer;
        socket.set_addresses(KernelSocket(fd).local_address(), peer);
    }
}

pub fn listening(_: &HookGuard, fd: RawFd) {
    if let Some(mut socket) = table::socket(fd) {
        socket.become_listener();
    }
}

/// Called before a connect to AF_UNSPEC, which drops the connection.
pub fn disconnecting(_: &HookGuard, fd: RawFd) {
    if let Some(mut socket) = table::socket(fd).filter(|socket| socket.origin != Origin::Fresh) {
        socket.leave_sent_bytes();
        socket.pin(Reason::Closing);
        socket.discard_unread(Reason::Closing);
    }
}

/// Called after a connect that has succeeded or is under way.
pub fn connected(_: &HookGuard, fd: RawFd, peer: SocketAddr) {
    let Some(mut socket) = table::socket(fd) else {
        return;
    };
    if socket.origin == Origin::Accepted || socket.is_stream() && socket.is_borrowed() {
        return;
    }
    let local = KernelSocket(fd).local_address();
    socket.origin = Origin::Connected;
    socket.set_addresses(local, Some(peer));
    socket.apply_rules(Role::TcpClient, local, Some(peer));
}

/// Called after accept has returned `fd`.
pub fn accepted(_: &HookGuard, listener: RawFd, fd: RawFd) {
    descriptors::forget_stale(fd);
    let Some(mut listener) = table::socket(listener).or_else(|| adopt_listener(listener)) else {
        return;
    };
    listener.list();
    if listener.origin != Origin::Listener {
        listener.become_listener();
    }
    let listening_on = listener.local;
    drop(listener);
    if let Some(mut socket) = track(fd, Protocol::Tcp, Origin::Accepted) {
        let kernel = KernelSocket(fd);
        let exact = listening_on.filter(|address| !address.ip().is_unspecified());
        socket.set_addresses(
            exact.or_else(|| kernel.local_address()),
            kernel.peer_address(),
        );
        socket.apply_rules(Role::TcpServer, listening_on, None);
    }
}

/// A listener may come from anywhere, such as a service manager: what it accepts is new.
fn adopt_listener(fd: RawFd) -> Option<Locked<Socket>> {
    let option = |name| KernelSocket(fd).option((libc::SOL_SOCKET, name)).ok();
    let protocol = option(libc::SO_PROTOCOL).filter(|&protocol| protocol == libc::IPPROTO_TCP)?;
    let protocol = protocol_of(option(libc::SO_DOMAIN)?, libc::SOCK_STREAM, protocol)?;
    track(fd, protocol, Origin::Fresh)
}

/// Called before shutdown.
pub fn shutting_down(_: &HookGuard, fd: RawFd, how: c_int) {
    let is_valid = [libc::SHUT_RD, libc::SHUT_WR, libc::SHUT_RDWR].contains(&how);
    let Some(mut socket) = table::socket(fd)
        .filter(|socket| is_valid && (socket.origin != Origin::Fresh || !socket.is_stream()))
    else {
        return;
    };
    // To a sender, `Closing` would say that its unread datagrams are not wanted.
    let reason = if socket.is_stream() {
        Reason::Closing
    } else {
        Reason::UnservedCall
    };
    socket.pin(reason);
    if how == libc::SHUT_RDWR {
        // Bytes that reach a fully shut down socket reset it, so they have to be there first.
        socket.hand_back(reason, Stranded::Keep);
    }
}

impl Socket {
    /// A connect that does not block counts as made, since nothing tells us when it fails.
    pub(super) fn note_if_never_connected(&mut self) {
        use SocketCounter::{Borrows, KernelBytesReceived, KernelBytesSent};
        let uses = [KernelBytesSent, KernelBytesReceived, Borrows];
        if self.is_stream()
            && self.origin == Origin::Connected
            && (self.stats.as_ref()).is_some_and(|stats| uses.map(|it| stats.get(it)) == [0; 3])
            && self.kernel().peer_address().is_none()
        {
            self.explain(Reason::NotConnected);
        }
    }

    fn become_listener(&mut self) {
        self.origin = Origin::Listener;
        self.set_addresses(self.kernel().local_address(), None);
        self.pinned.get_or_insert(Reason::Listening);
        self.explain(Reason::Listening);
    }

    fn apply_rules(&mut self, role: Role, local: Option<SocketAddr>, peer: Option<SocketAddr>) {
        if local.is_some_and(|local| !config::current().rules.accelerates(role, local, peer)) {
            self.pin(Reason::ExcludedByRule);
        }
        if config::current().tcp_quick_ack {
            let _ = (self.kernel()).set_option((libc::IPPROTO_TCP, libc::TCP_QUICKACK), 1);
        }
        self.explain(Reason::NotBusy);
    }
}
