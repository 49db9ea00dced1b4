//! epoll_ctl, and sets that others come to use.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use super::member::Interest;
use super::privacy::Privacy;
use super::set::EpollSet;
use super::table::{SET_AT, SETS};
use super::token::Token;
use crate::fd::{self, Handle, Locked};
use crate::handover::{Release, Retry, Unread};
use crate::socket::{self, SOCKET_AT, SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::fork_family::Users;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::EpollEvent;
use crate::sys::{Errno, Result, proc, side_stack};

/// Between looks at a set that is readable only because threads are being evicted from it.
const EVICTION_GAP: Duration = Duration::from_micros(50);
const UNKNOWN: &str = "a set of unknown origin";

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
    if interest.is_invalid(operation) {
        return call();
    }
    at_once(fds, operation, interest)
        .unwrap_or_else(|| side_stack::run(guard, || with_review(fds, operation, interest, call)))
}

/// Changes a member, if nobody else has to know. Many event loops do that for each request.
#[inline]
fn at_once([set_fd, fd]: [RawFd; 2], operation: c_int, interest: Interest) -> Option<Result<()>> {
    let mut socket = SOCKET_AT.lock(fd).filter(|it| it.is_steady())?;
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
    if let Some(set) = SET_AT.lock(set_fd) {
        review_users(set);
    }
    let set = (SET_AT.lock(set_fd)).map(|set| (set.handle(), set.privacy, set.users.is_some()));
    let Some(mut socket) = socket::in_use(fd) else {
        return change_nested([set_fd, fd], operation, call);
    };
    if set.is_some_and(|(_, _, is_forked)| is_forked) && !socket.base().mark_registration_edit() {
        socket.give_back(Release::for_good(Reason::OutOfResources, Unread::Keep));
    }
    let privacy = set.map_or(Privacy::Exposed(UNKNOWN), |(_, privacy, _)| privacy);
    if privacy != Privacy::Private && !socket.base().is_kernel_only() {
        (socket.base().status).blame(Reason::EpollUse, privacy.cause());
    }
    let retry = match privacy {
        Privacy::Private => None,
        Privacy::Shared => socket.base().link().map(|_| Retry::Later),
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
    let is_muted = link.is_some() && operation != EPOLL_CTL_DEL;
    let muted = is_muted.then(|| Token::NOBODY.event(0));
    (base.registrations).change(place, operation, (interest, muted), call)?;
    if operation == EPOLL_CTL_DEL || base.is_kernel_only() && base.link().is_none() {
        return Ok(());
    }
    match base.registrations.add(place, interest, link.as_ref()) {
        Ok(()) => socket.on_lifted(),
        Err(_) => {
            base.status.blame(Reason::EpollUse, "a failed epoll_ctl");
            socket.give_back(Release::for_good(Reason::EpollUse, Unread::Keep));
        }
    }
    Ok(())
}

/// epoll_ctl for `fd`, which is no socket of ours and may be a set.
fn change_nested(
    [outer_fd, fd]: [RawFd; 2],
    operation: c_int,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let Some((inner, is_forked)) = as_inner(fd).and_then(|inner| {
        let is_forked = inner.lock()?.users.is_some();
        Some((inner, is_forked))
    }) else {
        return call();
    };
    forget_closed_sets(outer_fd);
    let mut outer = SET_AT.lock(outer_fd);
    call()?;
    let is_private = outer.as_mut().is_some_and(|outer| outer.check_private());
    let is_shared_edit = is_forked && outer.as_ref().is_some_and(|outer| outer.users.is_some());
    match (&mut outer, operation) {
        (Some(outer), EPOLL_CTL_DEL) => outer.unnest(|known| known == (inner, fd)),
        (Some(outer), EPOLL_CTL_ADD) if is_private => outer.nest((inner, fd)),
        _ => {}
    }
    let cause = match outer.map(|outer| outer.privacy) {
        None => UNKNOWN,
        Some(Privacy::Exposed(cause)) => cause,
        Some(_) => Privacy::Shared.cause(),
    };
    if operation == EPOLL_CTL_ADD
        && (!is_private || is_shared_edit)
        && let Some(mut inner) = inner.lock()
    {
        // The others that have it do not know where it is nested now, even once we have ended.
        inner.users.iter_mut().for_each(Users::join_for_good);
        expose_set(inner, cause);
    }
    Ok(())
}

/// The kernel drops a nested set when that is closed.
fn forget_closed_sets(outer_fd: RawFd) {
    let mut closed = (SET_AT.lock(outer_fd)).map_or_else(Default::default, |set| set.inner_sets());
    closed.retain(|set| set.lock().is_none());
    if let Some(mut outer) = SET_AT.lock(outer_fd) {
        outer.unnest(|(set, _)| closed.contains(&set));
    }
}

/// Called before `fd` is polled or nested. Gives it if it is a set that can have members.
#[inline]
pub fn as_inner(fd: RawFd) -> Option<Handle<EpollSet>> {
    review_users(SET_AT.lock(fd)?);
    let mut set = (SET_AT.lock(fd)).filter(|set| !set.privacy.is_exposed())?;
    set.become_inner();
    while set.eviction.is_under_way() {
        set = fd::pause(set, EVICTION_GAP)?;
        set.end_eviction_if_over();
    }
    Some(set.handle())
}

/// Called when the set `fd`, if it is one, can be waited on where no hook of ours sees it.
pub fn expose(fd: RawFd) {
    if let Some(set) = SET_AT.lock(fd) {
        expose_set(set, "a set that was passed on");
    }
}

fn expose_set(mut set: Locked<EpollSet>, cause: &'static str) {
    if !set.privacy.is_exposed() {
        set.privacy = Privacy::Exposed(cause);
        set.users.as_mut().map(Users::take_news);
        let handle = set.handle();
        withdraw_members(set);
        if let Some(set) = handle.lock() {
            expose_inner_sets(set);
        }
    }
}

/// Whoever else waits on `outer` does not watch their rings.
fn expose_inner_sets(mut outer: Locked<EpollSet>) {
    let (inner, cause) = (outer.inner_sets(), outer.privacy.cause());
    outer.unnest(|_| true);
    drop(outer);
    for set in inner {
        if let Some(set) = set.lock() {
            expose_set(set, cause);
        }
    }
}

/// Called before we stop seeing any call.
pub fn expose_all() {
    let sets: Vec<RawFd> = SETS.each().map(|set| set.fd()).collect();
    for fd in sets {
        if let Some(set) = SET_AT.lock(fd) {
            review_users(set);
        }
        expose(fd);
    }
}

pub(super) fn withdraw_members(set: Locked<EpollSet>) {
    let (handle, cause) = (set.handle(), set.privacy.cause());
    drop(set);
    let is_member = |socket: &mut Socket| socket.base().registrations.are_in(handle);
    socket::give_back_each(is_member, |socket| {
        if !socket.base().is_kernel_only() {
            socket.base().status.blame(Reason::EpollUse, cause);
        }
        release_of(socket, Retry::Later)
    });
    // Another process may have changed them, or have left its tokens in their place.
    let forked = handle.lock().filter(|set| set.users.is_some());
    let in_kernel = forked.and_then(|set| proc::registrations_in(set.fd()));
    for mut socket in SOCKETS.each() {
        if is_member(&mut socket) && !socket.base().is_borrowed() {
            let base = socket.base();
            if let (None, Some(all), Ok(inode)) = (base.link(), &in_kernel, base.kernel().inode()) {
                (base.registrations).reconcile(handle, |fd| all.get(&(fd, inode)).copied());
            } else {
                base.restore_registrations();
            }
        }
    }
}

/// Whether a process that has stopped using the set has left members in it.
fn has_foreign_tokens(set: &EpollSet) -> bool {
    let all = proc::registrations_in(set.fd()).unwrap_or_default();
    let tokens = all.into_values().filter_map(Token::of);
    tokens.filter(|token| token.is_of_member()).count() > set.members.len()
}

/// Called before each use of a set. While two processes use one, it has no user-level half.
pub(super) fn review_users(mut set: Locked<EpollSet>) {
    if !set.is_unsettled() {
        return;
    }
    let Some(users) = &mut set.users else {
        return expose_set(set, Privacy::Inherited.cause());
    };
    let follows_others = users.take_news();
    if set.privacy.is_exposed()
        || set.check_private() && !(follows_others && has_foreign_tokens(&set))
    {
        return;
    }
    set.privacy = Privacy::Shared;
    let handle = set.handle();
    withdraw_members(set);
    if let Some(mut set) = handle.lock()
        && !set.check_private()
    {
        expose_inner_sets(set);
    }
}
