//! Descriptors being duplicated, closed and given away.

use std::os::fd::RawFd;
use std::time::Duration;

use crate::epoll::{self, SET_AT};
use crate::fd::{Handle, Locked, table};
use crate::handover::{Release, Retry, Unread};
use crate::service;
use crate::shm::ProcessToken;
use crate::socket::travel::STANDARD;
use crate::socket::{self, SOCKET_AT, SOCKETS, Socket, travel};
use crate::stats::Reason;
use crate::sys::await_condition;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};
use crate::sys::kernel_socket::KernelSocket;

/// How long the child of a vfork waits for its parent's service thread.
const PARENT_LIMIT: Duration = Duration::from_secs(4);

/// stdio reads and writes these without passing through our hooks.
pub(super) fn is_standard(fd: RawFd) -> bool {
    fd <= libc::STDERR_FILENO
}

/// Keeps a socket on the kernel for good, because it is going where we cannot see it used.
pub fn hand_over(_: &HookGuard, fd: RawFd, reason: Reason, cause: &'static str) {
    let mut socket = SOCKET_AT.lock(fd);
    if let Some(socket) = &mut socket {
        socket.base().status.blame(reason, cause);
    }
    match socket {
        Some(socket) if is_vfork_child() => hand_over_through_parent(socket, fd, reason),
        Some(mut socket) => {
            socket.prepare_to_pass_on();
            give_back(socket, Release::for_good(reason, Unread::HandOver));
        }
        None if is_vfork_child() => {}
        None => epoll::control::expose(fd),
    }
}

/// Called before the child of a vfork lets `fd` survive its exec.
pub fn keeping_after_vfork(guard: &HookGuard, fd: RawFd) {
    if !(SOCKET_AT.lock(fd)).is_some_and(|mut socket| travel::lend_after_vfork(&mut socket, fd)) {
        hand_over(guard, fd, Reason::HandedOver, "vfork");
    }
}

/// As a user of the socket, and to its end. Gives `None` if it was closed meanwhile.
pub(super) fn give_back(socket: Locked<Socket>, release: Release) -> Option<Locked<Socket>> {
    socket::settle(socket::join(socket)?, release)
}

/// Our numbers are the parent's, and a vfork child may have closed or reused any of them. So the
/// parent's service thread gives the flow back.
fn hand_over_through_parent(mut socket: Locked<Socket>, fd: RawFd, reason: Reason) {
    let (handle, is_stream) = (socket.handle(), matches!(*socket, Socket::Stream(_)));
    travel::lend_unseen_after_vfork(&mut socket, fd);
    let base = socket.base();
    base.keep_on_kernel(reason);
    if !base.is_driven() {
        base.set_path(Err(reason));
        let is_shared = base.holding().is_shared();
        drop(socket);
        // Another holder may be driving it.
        if is_shared {
            await_condition(PARENT_LIMIT, || !travel::evict_other_driver(fd));
        }
        return;
    }
    base.requested = Some(Release::for_good(reason, Unread::HandOver));
    let peer = base.peer();
    drop(socket);
    let is_settled = |mut socket: Locked<Socket>| {
        socket.base().requested.is_none() && socket.settling_pause().is_none()
    };
    let is_back = await_condition(PARENT_LIMIT, || {
        service::request(ProcessToken::own(), handle.number());
        handle.lock().is_none_or(is_settled)
    });
    if !is_back && is_stream && KernelSocket(fd).peer_address() == peer {
        KernelSocket(fd).reset();
    }
}

/// Called after `copy` has become a duplicate of `original`.
pub fn duplicated(guard: &HookGuard, original: RawFd, copy: RawFd) {
    opened(guard, copy);
    if !table::can_hold(copy) {
        return hand_over(guard, original, Reason::OutOfResources, "dup");
    }
    if let Some(socket) = SOCKET_AT.lock(original) {
        add_duplicate(socket, copy);
    } else if let Some(set) = SET_AT.lock(original) {
        epoll::table::add_descriptor(set, copy);
    }
}

pub(super) fn add_duplicate(mut socket: Locked<Socket>, copy: RawFd) {
    socket.base().descriptors.add(copy);
    Socket::enter(&mut socket, copy);
    if is_standard(copy) {
        socket.base().status.blame(Reason::Stdio, STANDARD);
        give_back(socket, Release::for_good(Reason::Stdio, Unread::HandOver));
    }
}

/// Called when the kernel has given the program its lowest free number.
pub fn given_out(guard: &HookGuard, fd: RawFd) {
    opened(guard, fd);
    super::guest::note_number(guard, fd);
}

/// Called when the kernel has given a number out. If we know it, it was closed behind our back.
fn opened(guard: &HookGuard, fd: RawFd) {
    let Some(mut socket) = SOCKET_AT.lock(fd) else {
        super::io_uring::closing(guard, fd, || ());
        return epoll::table::forget(fd, false);
    };
    // The number means another file now, so nothing may be done through it.
    socket.remove_descriptor(fd);
    socket.base().registrations.forget_number(fd);
    let base = socket.base();
    let unread = match base.descriptors.is_empty() && !base.holding().is_shared() {
        true => Unread::Discard,
        false => Unread::Keep,
    };
    socket.give_back(Release::for_good(Reason::UnseenBytes, unread));
    remove_if_spent(socket);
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
pub fn closing(guard: &HookGuard, fd: RawFd) -> Option<Survivor> {
    let Some(socket) = SOCKET_AT.lock(fd) else {
        super::io_uring::closing(guard, fd, || ());
        epoll::table::forget(fd, true);
        return None;
    };
    let mut socket = socket::await_transit(socket)?;
    let base = socket.base();
    let stays_open = base.descriptors.len() > 1 || base.descriptors.waiters > 0;
    if stays_open && base.registrations.name(fd) {
        // Linux goes on reporting it, and we could no longer name the registration.
        base.status.blame(Reason::EpollUse, "close after dup");
        let release = epoll::control::release_of(&socket, Retry::Never);
        socket = give_back(socket, release)?;
    } else if stays_open {
        base.registrations.drop_deleted_members(fd);
    }
    let descriptors = &mut socket.base().descriptors;
    if descriptors.len() == 1 && (descriptors.waiters == 0 || !descriptors.keep_open()) {
        socket = socket::prepare_to_close(socket)?;
        // A thread may have begun to wait during a pause.
        if socket.base().descriptors.waiters > 0 {
            socket.base().descriptors.keep_open();
        }
    }
    // Another thread may have closed and reused the number meanwhile.
    if socket.base().descriptors.contains(&fd) {
        // An error that the give-back has left would keep its members, past their descriptor.
        let base = socket.base();
        if base.link().is_some() && !base.is_borrowed() && base.registrations.name(fd) {
            base.restore_registrations();
        }
        socket.remove_descriptor(fd);
    }
    remove_if_spent(socket)
}

fn remove_if_spent(mut socket: Locked<Socket>) -> Option<Survivor> {
    if !socket.base().descriptors.is_spent() {
        return Some(Survivor(socket.handle()));
    }
    if socket.base().link().is_some() {
        socket.base().restore_registrations();
    }
    SOCKETS.remove(socket);
    None
}
