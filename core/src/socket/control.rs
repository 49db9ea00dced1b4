//! fcntl, ioctl and socket options on a socket that may be borrowed.

use std::os::fd::RawFd;

use super::borrow::Stage;
use super::give_back::Stranded;
use super::options::{self, Blocking};
use super::state::Socket;
use super::{nic_stream, table};
use crate::proto::tcp::Engine;
use crate::ring::nic;
use crate::stats::Reason;
use crate::sys::Result;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::OptionName;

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
    let mut socket = table::socket(fd);
    if let Some(socket) = &mut socket {
        socket.claim();
        if change == Change::Other && socket.nic_borrow().is_some() {
            socket.give_back(Reason::SocketOption);
        }
    }
    if change == Change::Delivery {
        socket =
            socket.and_then(
                |socket| match socket.is_borrowed() || socket.datagrams.is_some() {
                    true => socket.hand_back(Reason::SocketOption, Stranded::Keep),
                    false => Some(socket),
                },
            );
    }
    let outcome = call();
    socket.iter_mut().for_each(|socket| socket.follow(change));
    outcome
}

impl Socket {
    fn follow(&mut self, change: Change) {
        match (change, self.connection()) {
            (Change::Blocking | Change::Delivery, _) => self.follow_blocking(),
            (Change::Segmenting, Some(connection)) => {
                let options = options::segmenting(self.kernel());
                connection.adjust(|engine| engine.set_options(options));
            }
            (Change::Acknowledging, Some(connection))
                if options::acknowledges_at_once(self.kernel()) =>
            {
                connection.adjust(Engine::acknowledge_now);
            }
            _ => {}
        }
    }

    fn follow_blocking(&mut self) {
        let kernel = self.kernel();
        let blocking = match (&mut self.stage, &mut self.datagrams) {
            (Stage::Borrowed(borrow), _) => Some(&mut borrow.blocking),
            (Stage::OnNic(borrow), _) => Some(&mut borrow.blocking),
            (_, state) => state.as_mut().and_then(|state| state.blocking.as_mut()),
        };
        if let Some(blocking) = blocking {
            *blocking = Blocking::of(kernel);
        }
    }
}

/// Makes `call`, which asks for an address or for `option`, while the kernel socket tells the truth.
pub fn inspect<T>(
    _: &HookGuard,
    fd: RawFd,
    option: Option<OptionName>,
    call: impl FnOnce() -> T,
) -> T {
    let mut socket = table::socket(fd);
    if let Some(socket) = &mut socket
        && socket.traffic.is_some()
        && let Some(option) = option
    {
        if nic_stream::is_disturbed(option) {
            socket.claim();
            socket.give_back_from_nic(Reason::SocketOption);
        }
        // A reset may have arrived.
        socket.review_nic();
    }
    call()
}

/// SIOCOUTQ, or SIOCOUTQNSD if `only_unsent`, where a NIC ring has the answer.
pub fn outgoing(_: &HookGuard, fd: RawFd, only_unsent: bool) -> Option<usize> {
    let ask = if only_unsent {
        Engine::unsent_len
    } else {
        Engine::outgoing_len
    };
    table::socket(fd)?.ask_engine(ask)
}

/// FIONREAD, given the kernel's answer.
pub fn unread(_: &HookGuard, fd: RawFd, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
    let Some(mut socket) = table::socket(fd) else {
        return on_kernel();
    };
    socket.claim();
    if socket.is_stream() {
        socket.unread(on_kernel)
    } else {
        socket.next_length(on_kernel)
    }
}
