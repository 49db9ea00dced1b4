//! epoll_ctl, and sets that others come to use.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use super::member::{Interest, Token};
use super::set::{EpollSet, Privacy, SET_AT, SETS};
use crate::fd::{Handle, Locked};
use crate::handover::{Release, Retry, Unread};
use crate::socket::{self, SOCKET_AT, SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::fork_family::Users;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::EpollEvent;
use crate::sys::{Errno, Result, side_stack};

/// For a socket that a set will watch through the kernel alone. What a stream leaves on the ring
/// keeps its member, and a datagram socket's cannot wait for a sender.
pub fn release_of(socket: &Socket, retry: Retry) -> Release {
    let unread = match socket {
        Socket::Datagram(_) => Unread::HandOver,
        _ => Unread::Flush,
    };
    Release {
        retry,
        ..Release::for_now(Reason::EpollUse, unread)
    }
}

/// epoll_ctl, where `call` is the program's own. `event` is `None` if it passed a null pointer.
#[inline]
pub fn run(
    guard: &HookGuard,
    fds: [RawFd; 2],
    operation: c_int,
    event: Option<EpollEvent>,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let interest = match (operation, event) {
        (EPOLL_CTL_DEL, _) => Interest(EpollEvent { events: 0, u64: 0 }),
        (EPOLL_CTL_ADD | EPOLL_CTL_MOD, Some(event)) => Interest(event),
        _ => return call(),
    };
    at_once(fds, operation, interest)
        .unwrap_or_else(|| side_stack::run(guard, || with_review(fds, operation, interest, call)))
}

/// Changes a member, if nobody else has to know. Many event loops do that for each request.
#[inline]
fn at_once([set_fd, fd]: [RawFd; 2], operation: c_int, interest: Interest) -> Option<Result<()>> {
    let mut socket = SOCKET_AT
        .lock(fd)
        .filter(|it| it.is_steady() && !interest.is_exclusive())?;
    let (base, set) = (socket.base(), SET_AT.lock(set_fd)?);
    let is_unshared = set.privacy == Privacy::Private
        && (set.users.is_none() || !set.is_unsettled() && !base.must_mark_registration_edit());
    is_unshared.then(|| {
        base.registrations
            .change_member((set, fd), operation, interest)
    })?
}

fn with_review(
    [set_fd, fd]: [RawFd; 2],
    operation: c_int,
    interest: Interest,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    review_users(set_fd);
    let set = (SET_AT.lock(set_fd)).map(|set| (set.handle(), set.privacy, set.users.is_some()));
    let Some(mut socket) = socket::in_use(fd) else {
        return call().inspect(|()| expose(fd));
    };
    if set.is_some_and(|(_, _, is_forked)| is_forked) && !socket.base().mark_registration_edit() {
        socket.give_back(Release::for_good(Reason::OutOfResources, Unread::Keep));
    }
    let retry = match set.filter(|_| !interest.is_exclusive()) {
        Some((_, Privacy::Private, _)) => None,
        Some((_, Privacy::Shared, _)) => socket.base().link().map(|_| Retry::Later),
        _ => Some(Retry::Never),
    };
    if let Some(retry) = retry {
        let release = release_of(&socket, retry);
        socket = socket::settle(socket, release).ok_or(Errno::BADF)?;
    }
    match set {
        Some((set, ..)) => change(&mut socket, (set, fd), operation, interest, retry, call),
        None => call(),
    }
}

fn change(
    socket: &mut Socket,
    place: (Handle<EpollSet>, RawFd),
    operation: c_int,
    interest: Interest,
    given_back: Option<Retry>,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let base = socket.base();
    let locked = (place.0.lock().ok_or(Errno::BADF)?, place.1);
    if let Some(outcome) = base
        .registrations
        .change_member(locked, operation, interest)
    {
        return outcome;
    }
    base.note_epoll_waits();
    let is_lifted = given_back.is_none() || base.is_borrowed();
    let link = base.link().filter(|_| is_lifted).cloned();
    // Another thread would take its event from the kernel, and a second one from the member.
    let is_muted = link.is_some() && operation != EPOLL_CTL_DEL && !interest.is_exclusive();
    let muted = is_muted.then(|| Token::NOBODY.event(0));
    (base.registrations).change(place, operation, (interest, muted), call)?;
    if operation == EPOLL_CTL_DEL || base.is_kernel_only() && base.link().is_none() {
        return Ok(());
    }
    match base.registrations.add(place, interest, link.as_ref()) {
        Ok(()) => socket.on_lifted(),
        Err(_) => socket.give_back(Release::for_good(Reason::EpollUse, Unread::Keep)),
    }
    Ok(())
}

/// Called when the set `fd`, if it is one, can be waited on other than through our epoll_wait.
pub fn expose(fd: RawFd) {
    let set = SET_AT.lock(fd);
    let Some(mut set) = set.filter(|set| set.privacy != Privacy::Exposed) else {
        return;
    };
    set.privacy = Privacy::Exposed;
    set.users.iter_mut().for_each(Users::take_news);
    withdraw_members(set);
}

/// Called before we stop seeing any call.
pub fn expose_all() {
    let sets: Vec<RawFd> = SETS.each().map(|set| set.fd()).collect();
    for fd in sets {
        review_users(fd);
        expose(fd);
    }
}

fn withdraw_members(set: Locked<EpollSet>) {
    let handle = set.handle();
    drop(set);
    let is_member = |socket: &mut Socket| socket.base().registrations.are_in(handle);
    socket::give_back_each(is_member, |socket| release_of(socket, Retry::Later));
    for mut socket in SOCKETS.each() {
        // The process that lifted them may have ended without restoring them.
        if is_member(&mut socket) && !socket.base().is_borrowed() {
            socket.base().restore_registrations();
        }
    }
}

/// Called before each use of the set `fd`. While two processes use one, it has no user-level half.
pub(super) fn review_users(fd: RawFd) {
    let Some(mut set) = SET_AT.lock(fd).filter(|set| set.is_unsettled()) else {
        return;
    };
    let Some(users) = &mut set.users else {
        drop(set);
        return expose(fd);
    };
    users.take_news();
    if set.privacy == Privacy::Exposed || set.check_private() {
        return;
    }
    set.privacy = Privacy::Shared;
    let handle = set.handle();
    withdraw_members(set);
    if let Some(mut set) = handle.lock() {
        set.check_private();
    }
}
