//! fcntl, ioctl and socket options on a socket that may be borrowed.

use std::os::fd::RawFd;

use super::give_back::Stranded;
use super::options::{self, Blocking};
use super::table;
use crate::stats::Reason;
use crate::sys::Result;
use crate::sys::critical::Critical;
use crate::sys::kernel_socket::OptionName;

/// What a call does to a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Whether and how long calls wait.
    Blocking,
    /// How bytes are delivered, in a way that the ring may not follow.
    Delivery,
}

impl Change {
    pub fn of_option(option: OptionName) -> Option<Self> {
        if options::changes_delivery(option) {
            return Some(Self::Delivery);
        }
        options::changes_blocking(option).then_some(Self::Blocking)
    }
}

/// Makes `call`, which does not block, and keeps the flow in step with it.
pub fn change<T>(_: &Critical, fd: RawFd, change: Change, call: impl FnOnce() -> T) -> T {
    let mut socket = table::socket(fd);
    if let Some(socket) = &mut socket {
        socket.claim();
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
    if let Some(socket) = &mut socket {
        let kernel = socket.kernel();
        if let Some(borrow) = socket.borrow_mut() {
            borrow.blocking = Blocking::of(kernel);
        }
        if let Some(blocking) = socket
            .datagrams
            .as_mut()
            .and_then(|state| state.blocking.as_mut())
        {
            *blocking = Blocking::of(kernel);
        }
    }
    outcome
}

/// FIONREAD, given the kernel's answer.
pub fn unread(_: &Critical, fd: RawFd, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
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
