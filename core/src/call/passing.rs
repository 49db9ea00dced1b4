//! Sockets that SCM_RIGHTS sends and brings, and those that a program starts with.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Mutex;

use smallvec::SmallVec;

use super::{descriptors, guest, lifecycle};
use crate::config::{self, Role};
use crate::fd::{Locked, table};
use crate::handover::{Release, Unread};
use crate::proto::Protocol;
use crate::socket::stream::Origin;
use crate::socket::travel::{self, Arrival};
use crate::socket::{self, Leg, SOCKET_AT, Socket};
use crate::stats::Reason;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::{inherited, lock, seccomp, sock_diag};

/// The inodes of Unix sockets and of their peers. Asking the kernel costs more than a pass does.
static PEERS: PerProcess<Mutex<[[u32; 2]; 31]>> = PerProcess::new();
/// Two threads that receive one connection must not both track it.
static ADOPTION: PerProcess<Mutex<()>> = PerProcess::new();

/// The inodes of a Unix socket and of its peer, which is 0 while that has none.
fn ends_of(channel: RawFd) -> Option<[u32; 2]> {
    let inode = KernelSocket(channel).socket_inode()?;
    let mut peers = lock(PEERS.get());
    let place = inode as usize % peers.len();
    if peers[place][0] != inode || peers[place][1] == 0 {
        peers[place] = [inode, sock_diag::unix_peer(inode)?];
    }
    Some(peers[place])
}

/// The names that a sender can have given the leg on which something has come to `channel`.
fn legs_to(channel: RawFd) -> SmallVec<[Leg; 2]> {
    let to = KernelSocket(channel).socket_inode().map(Leg::To);
    let from = ends_of(channel).map(|[_, peer]| Leg::From(peer));
    to.into_iter().chain(from).collect()
}

/// Called before `fd` is sent to the peer of `channel`, or to an address if there is none.
pub fn sending(guard: &HookGuard, channel: Option<RawFd>, fd: RawFd) {
    let pass = || {
        let leg = match ends_of(channel.filter(|_| !table::is_udp(fd) && !is_vfork_child())?)? {
            [own, 0] => Leg::From(own),
            [_, peer] => Leg::To(peer),
        };
        let mut socket = socket::in_use(fd)?;
        travel::pass(&mut socket, leg).then_some(())?;
        socket::settle(
            socket,
            Release::for_now(Reason::HandedOver, Unread::HandOver),
        )
    };
    if pass().is_none() {
        descriptors::hand_over(guard, fd, Reason::HandedOver, "SCM_RIGHTS");
    }
}

/// Called when that send has failed.
pub fn not_sent(_: &HookGuard, channel: RawFd, fd: RawFd) {
    if let Some([own, peer]) = ends_of(channel)
        && let Some(mut socket) = SOCKET_AT.lock(fd)
    {
        travel::take_pass(&mut socket, &[Leg::From(own), Leg::To(peer)]);
    }
}

/// Called after `fd` has come from `channel`, or from a peek if there is none.
pub fn received(guard: &HookGuard, channel: Option<RawFd>, fd: RawFd) {
    descriptors::given_out(guard, fd);
    let Some(found @ (inode, _)) = socket_at(guard, fd) else {
        return;
    };
    let legs = channel.map(legs_to).unwrap_or_default();
    let adoption = lock(ADOPTION.get());
    let Some(twin) = find_twin(inode) else {
        let mut socket = adopt(fd, found, Arrival::Received(&legs));
        socket.list();
        drop(adoption);
        if descriptors::is_standard(fd) {
            drop(socket);
            descriptors::hand_over(guard, fd, Reason::Stdio, travel::STANDARD);
        }
        return;
    };
    drop(adoption);
    descriptors::add_duplicate(twin, fd);
    let Some(mut socket) = SOCKET_AT.lock(fd) else {
        return;
    };
    travel::take_pass(&mut socket, &legs);
}

/// Called at start-up.
pub fn adopt_inherited(guard: &HookGuard) {
    inherited::each_socket(|fd| adopt_one(guard, fd));
}

#[cold]
#[inline(never)]
fn adopt_one(guard: &HookGuard, fd: RawFd) {
    // These are often a journal's Unix socket, which is no reason to try a filter out.
    if table::is_known(fd) || descriptors::is_standard(fd) && seccomp::shows_filter() != Some(false)
    {
        return;
    }
    let Some(found @ (inode, _)) = socket_at(guard, fd) else {
        return;
    };
    if let Some(twin) = find_twin(inode) {
        return descriptors::add_duplicate(twin, fd);
    }
    match (0..=libc::STDERR_FILENO).any(|it| KernelSocket(it).socket_inode() == Some(inode)) {
        // No hook may ever see it used.
        true => adopt(fd, found, Arrival::Standard).list(),
        false => drop(adopt(fd, found, Arrival::Inherited)),
    }
}

/// The inode of a TCP connection or a UDP socket that may be tracked. A listener is at its first accept.
fn socket_at(guard: &HookGuard, fd: RawFd) -> Option<(u32, Protocol)> {
    let kernel = KernelSocket(fd);
    let inode = kernel.socket_inode().filter(|_| guest::may_ask(guard))?;
    let option = |name| kernel.option::<c_int>((libc::SOL_SOCKET, name)).ok();
    let protocol = lifecycle::protocol_of(
        option(libc::SO_DOMAIN)?,
        option(libc::SO_TYPE)?,
        option(libc::SO_PROTOCOL)?,
    )?;
    let may_track = (protocol == Protocol::Udp || kernel.peer_address().is_some())
        && table::can_hold(fd)
        && !config::is_too_early()
        && guest::arrive(guard);
    may_track.then_some((inode, protocol))
}

/// The socket as this process has it already. Its locks are one for all its descriptors.
fn find_twin(inode: u32) -> Option<Locked<Socket>> {
    let mut possible = table::known_within(0..=RawFd::MAX)
        .filter(|&fd| table::inode(fd).is_none_or(|known| known == inode));
    possible.find_map(|fd| {
        let socket = SOCKET_AT.lock(fd)?;
        let found = KernelSocket(fd).socket_inode()?;
        table::note_inode(fd, found);
        (found == inode).then_some(socket)
    })
}

fn adopt(fd: RawFd, (inode, protocol): (u32, Protocol), arrival: Arrival<'_>) -> Locked<Socket> {
    let mut socket = travel::adopt(fd, protocol, arrival);
    table::note_inode(fd, inode);
    let role = match &*socket {
        Socket::Stream(stream) if stream.origin == Origin::Connected => Role::TcpClient,
        Socket::Stream(_) => Role::TcpServer,
        _ => return socket,
    };
    let local = socket.base().local();
    lifecycle::apply_rules(&mut socket, role, local);
    socket
}
