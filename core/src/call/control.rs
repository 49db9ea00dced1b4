//! fcntl, ioctl and socket options on a socket that may be borrowed.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::descriptors::give_back;
use crate::fd;
use crate::handover::{PendingError, Release, Unread};
use crate::proto::tcp::Engine;
use crate::ring::nic;
use crate::socket::{self, SOCKET_AT, Socket, datagram, options, stream};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::OptionName;
use crate::sys::{Errno, Result};

/// What a call does to a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Whether and how long calls wait.
    Blocking,
    /// How bytes are delivered, in a way that the ring may not follow.
    Delivery,
    /// When segments are sent.
    Segmenting,
    /// TCP_QUICKACK.
    Acknowledging,
    /// Anything else, which only a NIC ring has to care about.
    Other,
}

impl Change {
    pub fn of_option(_: &HookGuard, option: OptionName) -> Option<Self> {
        Some(match option {
            _ if options::changes_delivery(option) => Self::Delivery,
            _ if options::changes_blocking(option) => Self::Blocking,
            _ if !nic::is_possible() => return None,
            (libc::IPPROTO_TCP, libc::TCP_NODELAY | libc::TCP_CORK) => Self::Segmenting,
            (libc::IPPROTO_TCP, libc::TCP_QUICKACK) => Self::Acknowledging,
            _ => Self::Other,
        })
    }
}

/// Makes `call`, which does not block, and keeps the flow in step with it.
pub fn change<T>(_: &HookGuard, fd: RawFd, change: Change, call: impl FnOnce() -> T) -> T {
    let socket = socket::in_use(fd).and_then(|mut socket| {
        let unread = match (change, &mut *socket) {
            (Change::Other, Socket::Stream(it)) if it.is_on_nic() => Unread::Keep,
            (Change::Delivery, Socket::Stream(it)) if it.base.is_borrowed() => Unread::Flush,
            (Change::Delivery, Socket::Datagram(it)) if it.is_used() => Unread::Flush,
            _ => return Some(socket),
        };
        give_back(socket, Release::for_now(Reason::SocketOption, unread))
    });
    let outcome = call();
    if let Some(mut socket) = socket {
        follow(&mut socket, change);
    }
    outcome
}

fn follow(socket: &mut Socket, change: Change) {
    if matches!(change, Change::Blocking | Change::Delivery) {
        socket.base().follow_blocking();
    } else if let Socket::Stream(stream) = socket
        && let Some(connection) = stream.connection()
    {
        let kernel = stream.base.kernel();
        if change == Change::Segmenting {
            let options = options::segmenting(kernel);
            connection.adjust(|engine| engine.set_options(options));
        } else if change == Change::Acknowledging && options::acknowledges_at_once(kernel) {
            connection.adjust(Engine::acknowledge_now);
        }
    }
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
    if let (Some(Socket::Stream(stream)), Some(option)) = (socket.as_deref_mut(), option)
        && stream.is_for_nic()
    {
        if stream::is_disturbed(option) {
            let release = Release::for_now(Reason::SocketOption, Unread::Keep);
            socket = socket.and_then(socket::join);
            if matches!(socket.as_deref(), Some(Socket::Stream(it)) if it.is_on_nic()) {
                socket = socket.and_then(|socket| give_back(socket, release));
            }
        } else {
            // A reset may have arrived.
            stream.hear_news();
            socket = socket.and_then(socket::await_transit);
        }
    }
    let base = (socket.as_mut().map(|socket| socket.base()))
        .filter(|base| option == Some((libc::SOL_SOCKET, libc::SO_ERROR)) && base.may_have_error());
    let Some(base) = base else {
        return call().map(|returned| (returned, None));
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

/// SIOCOUTQ, or SIOCOUTQNSD if `only_unsent`, where a NIC ring has the answer.
pub fn outgoing(_: &HookGuard, fd: RawFd, only_unsent: bool) -> Option<usize> {
    let mut socket = socket::await_transit(SOCKET_AT.lock(fd)?)?;
    let Socket::Stream(stream) = &mut *socket else {
        return None;
    };
    stream.is_on_nic().then(|| stream.catch_up())?;
    stream.ask_engine(match only_unsent {
        true => Engine::unsent_len,
        false => Engine::outgoing_len,
    })
}

/// FIONREAD, given the kernel's answer.
pub fn unread(_: &HookGuard, fd: RawFd, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
    let mut socket = socket::in_use(fd);
    loop {
        let unread = match socket.as_deref_mut() {
            Some(Socket::Stream(stream)) => {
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
