//! The socket through which a program of `accel run` reaches its guardian, even from a chroot. It
//! stands for what the operator has granted that program.

use std::os::fd::OwnedFd;

use rustix::io::FdFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::config;
use crate::sys::Result;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::{self, PrivateFd, Registry};

/// Holds `NUMBER:INODE`, since the program may have reused the number.
pub const VARIABLE: &str = "SOCKACCEL_GUARDIAN";

/// The program's end of a new door.
pub struct Door(PrivateFd);

impl Door {
    /// Also returns the guardian's end.
    pub fn new() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = socket_pair()?;
        Ok((Self(Registry::lock().adopt(ours)?), theirs))
    }

    /// Leaves the door open for the next program, in place of any that this process was given.
    /// Returns the value for [`VARIABLE`].
    pub fn keep_on_exec(self) -> Result<String> {
        let number = self.0.number();
        let value = format!("{number}:{}", KernelSocket(number).inode()?);
        (self.0).with(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()))?;
        std::mem::forget(self);
        if let Some(older) = named() {
            let _ = older.with(|fd| rustix::io::fcntl_setfd(fd, FdFlags::CLOEXEC));
        }
        Ok(value)
    }
}

pub fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)
}

/// Whether it could have come from [`socket_pair`].
pub fn is_packet_socket(socket: KernelSocket) -> bool {
    let option = |name| socket.option((libc::SOL_SOCKET, name));
    option(libc::SO_DOMAIN) == Ok(libc::AF_UNIX)
        && option(libc::SO_TYPE) == Ok(libc::SOCK_SEQPACKET)
}

fn named() -> Option<KernelSocket> {
    // Whoever starts a setuid program must not be sent its connections.
    let value = config::trusted_variable(VARIABLE)?.into_string().ok()?;
    let (number, inode) = value.split_once(':')?;
    let socket = KernelSocket(number.parse().ok()?);
    let is_door = socket.inode() == Ok(inode.parse().ok()?) && is_packet_socket(socket);
    is_door.then_some(socket)
}

/// Takes up the door that this process was started with, if any.
pub(super) fn adopt_inherited() {
    if private_fd::inherited().is_none()
        && let Some(door) = named()
    {
        private_fd::inherit(door);
    }
}
