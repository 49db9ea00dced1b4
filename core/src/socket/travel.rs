//! A connection that leaves for another program by exec or SCM_RIGHTS, and its arrival there.
//!
//! It can be borrowed there only if it comes with a mark that was made for that very holder, by one
//! that vouches for it. Otherwise somebody who takes no locks may be using it too.

use std::os::fd::RawFd;

use rustix::process::{getpid, getppid};

use super::base::Base;
use super::datagram::Datagram;
use super::holders::{Holders, Leg, Loan, Title};
use super::kinds::{SOCKETS, Socket};
use super::stream::{Origin, Stream};
use super::{ban, children};
use crate::fd::{Direction, Locked};
use crate::handover::{Holding, Release, Unread};
use crate::proto::Protocol;
use crate::stats::Reason;
use crate::sys::inherited::ALWAYS_FOUND;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network;

pub const STANDARD: &str = "descriptor 0, 1 or 2";

/// How a connection has come to this program.
#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    Inherited,
    /// The same, as descriptor 0, 1 or 2 among others.
    Standard,
    /// By a leg with one of these names, or with none if it was only peeked at.
    Received(&'a [Leg]),
}

/// Holders ask each other for a give-back by names that stop at a network namespace.
fn is_at_home(kernel: KernelSocket) -> bool {
    kernel.namespace() == network::namespace()
}

/// Whether this end has connected, if the next holder may borrow the flow.
fn vouchable(socket: &Socket) -> Option<bool> {
    let Socket::Stream(Stream { base, origin, .. }) = socket else {
        return None;
    };
    // Neither such a limit nor a key can be read back.
    let limits = &base.modes.has_expired_limit;
    let is_plain = !limits[Direction::Receive] && !limits[Direction::Send];
    (is_plain
        && base.modes.signed_by.is_none()
        && !base.is_kernel_only()
        && *origin != Origin::Fresh)
        .then_some(*origin == Origin::Connected)
}

fn vouch_if(is_accounted_for: bool, socket: &Socket, holders: Holders) -> bool {
    let has_connected = vouchable(socket).filter(|_| is_accounted_for);
    has_connected.map_or_else(|| holders.disavow(), |it| holders.vouch(it));
    has_connected.is_some()
}

/// Keeps the flow on the kernel while the program that is about to start runs.
pub fn lend(socket: &mut Socket, loan: Loan, call: &'static str) {
    socket.prepare_to_share();
    let holders = Holders(socket.base().kernel());
    socket.base().status.blame(Reason::HandedOver, call);
    if !holders.mark_loan(loan) {
        socket.give_back(Release::for_good(Reason::OutOfResources, Unread::Keep));
    }
    // The next program must not find one copy and use another unseen.
    let copies = &socket.base().descriptors;
    let surviving = || {
        copies
            .iter()
            .filter(|&&fd| KernelSocket(fd).survives_exec())
    };
    let is_found_whole = surviving().all(|&fd| fd < ALWAYS_FOUND) || surviving().count() == 1;
    // The next program would not know of this one's children.
    let is_lent =
        [Loan::Spawn, Loan::FurtherSpawns].map(|it| move || holders.has_loan(it, getpid()));
    let hides_children =
        loan == Loan::Exec && children::any_running() && is_lent.iter().any(|it| it());
    let is_accounted_for = !hides_children && is_found_whole;
    let is_vouched = vouch_if(is_accounted_for, socket, holders);
    let title = &mut socket.base().sharing.title;
    if is_vouched && loan == Loan::Exec && *title != Title::Own {
        title.change_to(Title::OnLoan(None), holders);
    }
}

/// The same in the child of a vfork, which cannot take its parent's locks. Says whether it could.
pub fn lend_after_vfork(socket: &mut Socket, fd: RawFd) -> bool {
    let (base, holders) = (socket.base(), Holders(KernelSocket(fd)));
    let needs_no_lock = base.holding() == Holding::Alone && !base.is_in_use();
    let is_lent = needs_no_lock
        && base.descriptors.len() == 1
        && is_still(socket, fd)
        && matches!(socket, Socket::Stream(stream) if !stream.is_active())
        && vouchable(socket).is_some()
        && holders.mark_loan(Loan::Exec);
    if is_lent {
        socket.base().prepare_to_share();
        socket.base().status.blame(Reason::HandedOver, "vfork");
        vouch_if(true, socket, holders);
    }
    is_lent
}

/// Called when the child of a vfork makes a copy that we lose sight of.
pub fn lend_unseen_after_vfork(socket: &mut Socket, fd: RawFd) {
    if socket.base().holding().is_shared() && is_still(socket, fd) {
        let holders = Holders(KernelSocket(fd));
        holders.mark_loan(Loan::Exec);
        holders.disavow();
    }
}

/// Asks for a give-back, and says whether any other process still drives the flow.
pub fn evict_other_driver(fd: RawFd) -> bool {
    Holders(KernelSocket(fd)).evict_driver().is_some()
}

/// The child of a vfork may have reused the number.
fn is_still(socket: &mut Socket, fd: RawFd) -> bool {
    let (base, kernel) = (socket.base(), KernelSocket(fd));
    base.peer().is_some()
        && (base.local(), base.peer()) == (kernel.local_address(), kernel.peer_address())
}

/// Marks it for a copy that will travel on `leg`. Says whether it could.
pub fn pass(socket: &mut Socket, leg: Leg) -> bool {
    let holders = Holders(socket.base().kernel());
    if vouchable(socket).is_none() || !is_at_home(holders.0) || !holders.mark_pass(leg) {
        return false;
    }
    socket.prepare_to_share();
    socket.base().status.blame(Reason::HandedOver, "SCM_RIGHTS");
    vouch_if(true, socket, holders)
}

/// Takes a pass away, because that copy was never sent or has joined the descriptors of `socket`.
pub fn take_pass(socket: &mut Socket, names: &[Leg]) {
    if vouchable(socket).is_some() {
        Holders(socket.base().kernel()).take_pass(names);
    }
}

/// Tracks a socket, which is listed once it is used. Nobody vouches for a UDP socket.
pub fn adopt(fd: RawFd, protocol: Protocol, arrival: Arrival<'_>) -> Locked<Socket> {
    let holders = Holders(KernelSocket(fd));
    let has_connected = holders.has_connected();
    let mut socket = SOCKETS.insert(|handle| {
        let base = Base::new(handle.erased(), fd, protocol, Reason::NotBusy).shared();
        if protocol == Protocol::Udp {
            return Socket::Datagram(Datagram::new(base));
        }
        let mut stream = Stream::new(base, Origin::Accepted);
        if has_connected == Some(true) {
            stream.on_connected();
        }
        Socket::Stream(stream)
    });
    let base = socket.base();
    base.set_addresses(holders.0.local_address(), holders.0.peer_address());
    let takes_locks = !base.is_kernel_only() && ban::io_uring_use().is_none();
    let may_claim = has_connected.is_some() && takes_locks && is_at_home(holders.0);
    let title = match arrival {
        _ if !may_claim => None,
        Arrival::Standard => None,
        Arrival::Received(names) => holders.take_pass(names).then_some(Title::Own),
        Arrival::Inherited if holders.has_loan(Loan::Exec, getpid()) => Some(Title::OnLoan(None)),
        Arrival::Inherited => (getppid().filter(|&parent| holders.has_loan(Loan::Spawn, parent)))
            .map(|parent| Title::OnLoan(Some(parent))),
    };
    base.sharing.title = title.unwrap_or(Title::OnLoan(None));
    let (reason, cause) = match arrival {
        Arrival::Inherited => (Reason::HandedOver, "exec"),
        Arrival::Standard => (Reason::Stdio, STANDARD),
        Arrival::Received(_) => (Reason::HandedOver, "SCM_RIGHTS"),
    };
    base.status.blame(reason, cause);
    if title.is_none() {
        base.keep_on_kernel(reason);
        base.set_path(Err(reason));
    }
    Socket::enter(&mut socket, fd);
    socket
}
