//! A socket that swallows a connection's segments while the real one is rebuilt.
//!
//! A rebuild disconnects the socket for a moment. If a death takes the steering rule away, the kernel
//! would answer a segment that came just then with a reset. Two sockets can have the same ends only if
//! the older is bound to an interface, so they swap that role. The kernel finds the newer first.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{SocketFlags, SocketType};
use sockaccel_core::guardian::{Connection, Repair};
use sockaccel_core::proto::Protocol;
use sockaccel_core::sys::kernel_socket::{KernelSocket, OptionName};
use sockaccel_core::sys::network::{self, RouteQuery};
use sockaccel_core::sys::{Errno, Result, address};

const INTERFACE: OptionName = (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);

/// It is in repair mode, so closing it sends nothing.
pub struct Placeholder(#[expect(dead_code, reason = "it only has to stay open")] OwnedFd);

impl Placeholder {
    /// Fails for a socket that is bound to an interface already, as a link-local one is.
    pub fn beside(socket: KernelSocket, connection: Connection) -> Result<Self> {
        if socket.option::<u32>(INTERFACE)? != 0 {
            return Err(Errno::INVAL);
        }
        let route = network::route(&RouteQuery {
            protocol: Protocol::Tcp as u8,
            source: Some(connection.local.ip()),
            source_port: connection.local.port(),
            destination: connection.peer,
            interface: None,
            tos: 0,
        })?;
        if route.interface == 0 {
            return Err(Errno::NETUNREACH);
        }
        let [local, peer] = connection.tuple().ends();
        let family = address::family(local.ip());
        let fd = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let (own, ends) = (KernelSocket(fd.as_raw_fd()), Connection { local, peer });
        Repair::On.apply(own)?;
        own.drop_all_input()?;
        let connect = || match ends.reconnect_from_picked_port(own) {
            true => Ok(()),
            false => (own.disconnect())
                .and_then(|()| ends.rebind(own))
                .and_then(|()| ends.reconnect(own)),
        };
        socket.set_option(INTERFACE, route.interface)?;
        let placed = connect().and_then(|()| own.set_option(INTERFACE, route.interface));
        socket.set_option(INTERFACE, 0)?;
        placed.map(|()| Self(fd))
    }
}
