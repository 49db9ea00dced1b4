//! Descriptors being duplicated, closed and given away.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use super::give_back::Stranded;
use super::holders::Holding;
use super::pool::{Handle, Locked};
use super::state::Socket;
use super::table::{self, SETS, SOCKETS};
use super::{registration, take_back};
use crate::service;
use crate::shm::ProcessToken;
use crate::stats::Reason;
use crate::sys::await_condition;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};
use crate::sys::kernel_socket::KernelSocket;

/// stdio reads and writes these without passing through our hooks.
pub(super) fn is_standard(fd: RawFd) -> bool {
    fd <= libc::STDERR_FILENO
}

/// Keeps a socket on the kernel for good, because it is going where we cannot see it used.
pub fn hand_over(_: &HookGuard, fd: RawFd, reason: Reason) {
    match table::socket(fd) {
        Some(socket) if is_vfork_child() => socket.hand_over_through_parent(fd, reason),
        Some(socket) => socket.hand_over(reason),
        None if is_vfork_child() => {}
        None => registration::expose(fd),
    }
}

/// Called after `copy` has become a duplicate of `original`.
pub fn duplicated(guard: &HookGuard, original: RawFd, copy: RawFd) {
    forget_stale(copy);
    if !table::can_hold(copy) {
        return hand_over(guard, original, Reason::OutOfResources);
    }
    if let Some(mut socket) = table::socket(original) {
        socket.descriptors.push(copy);
        table::enter_socket(copy, &socket);
        if is_standard(copy) {
            socket.hand_over(Reason::Stdio);
        }
    } else if let Some(mut set) = table::epoll_set(original) {
        set.descriptors.push(copy);
        table::enter_set(copy, set.handle());
    }
}

/// A socket that outlives the closing of one of its descriptors.
#[must_use = "closing drops the process's locks on the socket"]
pub struct Survivor(Handle<Socket>);

impl Survivor {
    /// Called after the descriptor has been closed.
    pub fn closed(self, _: &HookGuard) {
        if let Some(mut socket) = self.0.lock() {
            socket.renew_locks();
        }
    }
}

/// Called before `fd` is closed.
pub fn closing(_: &HookGuard, fd: RawFd) -> Option<Survivor> {
    let Some(mut socket) = table::socket(fd) else {
        forget_set(fd);
        return None;
    };
    let stays_open = socket.descriptors.len() > 1 || socket.blocked > 0;
    if stays_open && socket.is_registered_as(fd) {
        // Linux goes on reporting it, and we could no longer name the registration.
        socket.pin(Reason::EpollUse);
        socket = socket.hand_back(Reason::EpollUse, Stranded::Keep)?;
    } else if stays_open {
        socket.drop_deleted_members(fd);
    } else {
        socket = socket.prepare_to_close()?;
    }
    if socket.descriptors.len() == 1 && socket.blocked > 0 {
        socket.kept_open = socket.kernel().duplicate_privately().ok();
        if socket.kept_open.is_none() {
            socket.discard_on_close();
        }
    }
    socket.remove_descriptor(fd)
}

/// Called before every descriptor in `range` is closed.
pub fn closing_range(guard: &HookGuard, range: RangeInclusive<RawFd>) -> Vec<Survivor> {
    table::known_within(range)
        .filter_map(|fd| closing(guard, fd))
        .collect()
}

/// Drops what we knew of a number that the kernel has given out anew: it was closed unseen.
pub(super) fn forget_stale(fd: RawFd) {
    if let Some(mut socket) = table::socket(fd) {
        // The number means another file now, so nothing may be done through it.
        socket.descriptors.retain(|known| *known != fd);
        socket
            .registrations
            .iter_mut()
            .for_each(|registration| registration.forget_number(fd));
        socket.pin(Reason::UnseenBytes);
        if socket.descriptors.is_empty() {
            socket.discard_unread(Reason::UnseenBytes);
        }
        socket.remove_descriptor(fd);
    } else {
        forget_set(fd);
    }
}

fn forget_set(fd: RawFd) {
    if let Some(mut set) = table::epoll_set(fd) {
        table::clear(fd);
        set.descriptors.retain(|known| *known != fd);
        if set.descriptors.is_empty() {
            SETS.remove(set);
        }
    }
}

impl Socket {
    /// As on Linux, closing with unread bytes resets the connection.
    pub(super) fn discard_on_close(&mut self) {
        self.give_back_to_close(Reason::Closing);
        if self.is_borrowed() {
            if self.is_stream() && !self.only_awaits_partner() {
                take_back::reset_on_close(self.kernel());
            }
            self.discard_unread(Reason::Closing);
        }
    }
}

impl Locked<Socket> {
    pub(super) fn hand_over(mut self, reason: Reason) {
        self.pin(reason);
        self.hand_back(reason, Stranded::Reset);
    }

    /// Our numbers are the parent's, and a vfork child may have closed or reused any of them. So
    /// the parent's service thread gives the flow back.
    fn hand_over_through_parent(mut self, fd: RawFd, reason: Reason) {
        self.pinned.get_or_insert(reason);
        if !self.is_borrowed() {
            return self.explain(reason);
        }
        let handle = self.handle();
        drop(self);
        let is_back = await_condition(Stranded::Reset.patience(), || {
            service::request(ProcessToken::own(), handle.number());
            handle.lock().is_none_or(|socket| !socket.is_borrowed())
        });
        let is_same_socket =
            |socket: Self| socket.is_stream() && KernelSocket(fd).peer_address() == socket.peer;
        if !is_back && handle.lock().is_some_and(is_same_socket) {
            KernelSocket(fd).reset();
        }
    }

    /// Leaves the flow as Linux has to find it when this process's last descriptor is closed.
    fn prepare_to_close(mut self) -> Option<Self> {
        if !self.is_borrowed() {
            self.note_if_never_connected();
            return Some(self);
        }
        self.pinned.get_or_insert(Reason::Closing);
        if self.holding == Holding::Alone {
            self.discard_on_close();
            return Some(self);
        }
        // Another process may hold a copy, and want the unread bytes.
        // To a sender, `Closing` would say that nobody does.
        let reason = if self.is_stream() {
            Reason::Closing
        } else {
            Reason::SharedWithProcess
        };
        let mut socket = self.hand_back(reason, Stranded::Keep)?;
        if !socket.is_stream() && socket.is_borrowed() {
            socket.surrender_datagrams(true);
        }
        if socket.is_borrowed() {
            socket.abort(reason);
        }
        Some(socket)
    }

    fn remove_descriptor(mut self, fd: RawFd) -> Option<Survivor> {
        if table::names(fd, self.handle()) {
            table::clear(fd);
        }
        self.descriptors.retain(|known| *known != fd);
        if self.descriptors.is_empty() && self.blocked == 0 {
            SOCKETS.remove(self);
            return None;
        }
        if let (Some(stats), Some(&first)) = (&self.stats, self.descriptors.first()) {
            stats.set_fd(first);
        }
        if let Some(link) = self.any_link() {
            link.revise();
        }
        Some(Survivor(self.handle()))
    }
}
