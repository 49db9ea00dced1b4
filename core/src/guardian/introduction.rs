//! Asking the guardian's service who has the other end of a connection, in another network namespace.
//!
//! A caller connects, and sends one [`Call`]. Once the other end has called too, it gets an
//! [`Introduction`]. After that the guardian only sends a byte when the host's rules change.

use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::net::SocketAddrUnix;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::contact::packet_socket;
use super::message;
use super::tuple::Tuple;
use crate::shm::PROTOCOL_VERSION;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result, proc};

/// The most datagram sockets that come with one introduction.
pub const MOST_DOORBELLS: u64 = 4;

/// Where the service listens for every network namespace.
pub fn path(directory: &Path) -> PathBuf {
    directory.join(format!("introductions-{PROTOCOL_VERSION}"))
}

/// An O_PATH descriptor of the socket is attached, which only a holder can open. The socket itself
/// would outlast the program's close while it was on its way, and stay in its epoll sets.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Call {
    pub tuple: Tuple,
    /// The neutral namespace in which the caller has doorbells already, and how many more it wants there.
    pub neutral_namespace: u64,
    pub doorbells: u64,
}

/// Attached are a connection to the other caller, a pair of sockets if it `offers`, and the
/// doorbells. All belong to an empty network namespace, so that no socket leads into a caller's.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    pub neutral_namespace: u64,
    /// The other caller's, as the guardian sees them.
    pub namespace: u64,
    pub uid: u32,
    pub pid: u32,
    /// Not 0 for the end that offers the memory.
    pub offers: u64,
}

/// Fails with ENOENT if there is no such directory, and with ECONNREFUSED if no service is in it.
pub fn connect(directory: &Path) -> Result<PrivateFd> {
    let status = rustix::fs::stat(directory).map_err(|_| Errno::NOENT)?;
    let (line, address) = (packet_socket()?, SocketAddrUnix::new(path(directory))?);
    match line.with(|fd| rustix::net::connect(fd, &address)) {
        Err(Errno::NOENT | Errno::ACCESS) => return Err(Errno::CONNREFUSED),
        connected => connected?,
    }
    let (_, user) = line.with_socket(KernelSocket::peer_credentials)?;
    // Whoever listens chooses our partners. In a user namespace, one uid stands for all strangers.
    let is_private = status.st_mode & (libc::S_IWGRP | libc::S_IWOTH) == 0;
    let is_trusted =
        [0, status.st_uid].contains(&user) && (is_private || proc::names_one_user(user));
    is_trusted.then_some(line).ok_or(Errno::CONNREFUSED)
}

impl Call {
    pub fn send(&self, line: &PrivateFd, socket: KernelSocket) -> Result<()> {
        let name = format!("/proc/thread-self/fd/{}", socket.0);
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let proof = PrivateFd::open(|| rustix::fs::openat(CWD, &name, flags, Mode::empty()));
        let proof = proof.map_err(|error| match error {
            Errno::NOENT | Errno::ACCESS => Errno::CONNREFUSED,
            error => error,
        })?;
        line.send_message([self.as_bytes(), &[]], &[(&proof).into()])
    }
}

impl Introduction {
    /// Fails with EAGAIN if none has come yet, and with EPIPE if none will.
    pub fn receive(line: &PrivateFd) -> Result<(Self, Vec<PrivateFd>)> {
        let (mut introduction, mut registry) = (Self::new_zeroed(), Registry::lock());
        let (len, attached) =
            message::receive(registry.borrow(line)?, introduction.as_mut_bytes())?;
        let attached = Vec::from_iter(attached.into_iter().map(|fd| registry.adopt(fd)));
        drop(registry);
        let attached = attached.into_iter().collect::<Result<_>>()?;
        (len == size_of::<Self>())
            .then_some((introduction, attached))
            .ok_or(Errno::PIPE)
    }
}
