//! What the operator allows the processes that come one way to the guardian.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use sockaccel_core::config::Settings;
use sockaccel_core::guardian::message::{Failure, Order, Request};
use sockaccel_core::guardian::{Repair, Tuple, ask_once, is_in_repair};
use sockaccel_core::sys::kernel_socket::{KernelSocket, OptionName};
use sockaccel_core::sys::private_fd::PrivateFd;
use sockaccel_core::sys::{Errno, Result, network};

const TRANSPARENT: OptionName = (libc::IPPROTO_IP, libc::IP_TRANSPARENT);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grant {
    /// Nothing that a process could not do itself.
    #[default]
    Nothing,
    /// Repair mode, and a seat on these interfaces. Its packet socket can send on any.
    Rings(Vec<String>),
    RingsEverywhere,
}

impl Grant {
    pub fn of_program(settings: &Settings) -> Self {
        match settings.trusts_unprivileged {
            true => Self::Rings(settings.xdp.clone()),
            false => Self::Nothing,
        }
    }

    pub fn of_service(settings: &Settings) -> Self {
        match Self::of_program(settings) {
            Self::Rings(interfaces) if interfaces.is_empty() => Self::RingsEverywhere,
            grant => grant,
        }
    }

    pub fn lends(&self) -> bool {
        *self != Self::Nothing
    }

    pub fn allows(&self, interface: &String) -> bool {
        *self == Self::RingsEverywhere
            || matches!(self, Self::Rings(all) if all.contains(interface))
    }

    /// Has the guardian at `channel` give this grant to whoever comes through `door`.
    pub fn add_door(&self, channel: PrivateFd, door: BorrowedFd<'_>) -> Result<(), Failure> {
        let (proof, grant) = (Self::proof_of_privilege()?, serde_json::to_vec(self));
        let attached = [door.as_raw_fd(), proof.as_raw_fd()].map(|fd| KernelSocket(fd).into());
        let request = Request::new(Order::AddDoor, Tuple::default());
        ask_once(
            channel,
            request,
            &grant.map_err(|_| Errno::INVAL)?,
            &attached,
        )
        .map(drop)
    }

    /// A socket that shows its maker to have CAP_NET_ADMIN here. A guardian lends repair mode, but
    /// never to a transparent socket.
    pub fn proof_of_privilege() -> Result<OwnedFd> {
        let fd = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let socket = KernelSocket(fd.as_raw_fd());
        socket.set_option(TRANSPARENT, 1)?;
        Repair::On.apply(socket).map(|()| fd)
    }

    pub fn is_proof(fd: BorrowedFd<'_>) -> bool {
        let socket = KernelSocket(fd.as_raw_fd());
        is_in_repair(socket) && is_transparent(socket) && is_here(socket)
    }
}

pub fn is_transparent(socket: KernelSocket) -> bool {
    socket.option(TRANSPARENT) == Ok(1)
}

/// Whether a socket is of our network namespace. Before Linux 5.14 nobody can tell.
pub fn is_here(socket: KernelSocket) -> bool {
    socket
        .namespace()
        .is_some_and(|namespace| Some(namespace) == network::namespace())
}
