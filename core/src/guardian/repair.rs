//! The privileged steps of borrowing a connection, for whichever process may take them.

use std::ffi::c_int;
use std::net::SocketAddr;

use rustix::thread::CapabilitySet;

use super::Tuple;
use crate::handover::{Refusal, Retry};
use crate::proto::Protocol;
use crate::stats::Reason;
use crate::sys::fault::{self, Step};
use crate::sys::filters::ipsec;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::{self, Errno, network, privilege, proc};

/// Finding these out takes several questions to the kernel.
pub const NO_PRIVILEGE: Refusal = Refusal::new(Reason::NoPrivilege, Retry::MuchLater);
pub const REPAIR_REFUSED: Refusal = Refusal::new(Reason::RepairRefused, Retry::MuchLater);

const TCP_REPAIR: OptionName = (libc::IPPROTO_TCP, libc::TCP_REPAIR);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    On = 1,
    /// Also sends a window probe.
    Off = 0,
    OffWithoutProbe = -1,
}

impl Repair {
    pub fn apply(self, socket: KernelSocket) -> sys::Result<()> {
        socket.set_option(TCP_REPAIR, self as c_int)
    }

    pub fn is_allowed(socket: KernelSocket) -> bool {
        // The kernel checks the privilege before it finds that this is no mode.
        socket.set_option(TCP_REPAIR, c_int::MAX) == Err(Errno::INVAL)
    }
}

pub fn is_in_repair(socket: KernelSocket) -> bool {
    socket.option::<c_int>(TCP_REPAIR) == Ok(1)
}

/// The ends of a connection, as its socket names them.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Connection {
    /// Fails unless `socket` is plain TCP, established, and not in repair mode, in which it could
    /// have been given any addresses.
    pub fn of(socket: KernelSocket) -> Result<Self, Refusal> {
        let option = |name| socket.option((libc::SOL_SOCKET, name));
        let is_tcp = option(libc::SO_TYPE) == Ok(libc::SOCK_STREAM)
            && option(libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
        if !is_tcp || is_in_repair(socket) {
            return Err(REPAIR_REFUSED);
        }
        let (local, peer) =
            (socket.local_address().zip(socket.peer_address())).ok_or(Reason::NotConnected)?;
        match socket.tcp_info() {
            Ok(info) if info.is_established() => Ok(Self { local, peer }),
            _ => Err(Reason::Closing.into()),
        }
    }

    pub fn tuple(self) -> Tuple {
        Tuple::new(Protocol::Tcp, self.local, self.peer)
    }

    /// Whether the calling thread could borrow the connection and give it back.
    pub fn is_within_privilege(self, socket: KernelSocket) -> bool {
        Repair::is_allowed(socket)
            && may_bind(self.local.port())
            && socket.namespace() == network::namespace()
    }

    pub fn reconnect(self, socket: KernelSocket) -> sys::Result<()> {
        match socket.connect(self.peer) {
            Err(Errno::PERM) => ipsec::connect_past_policies(socket, self.peer),
            outcome => outcome,
        }
    }

    pub fn rebind(self, socket: KernelSocket) -> sys::Result<()> {
        fault::check(Step::Socket)?;
        let has_port = || socket.local_address().map(|now| now.port()) == Some(self.local.port());
        match socket.with(|fd| rustix::net::bind(fd, &self.local)) {
            // A port that was bound by number outlasts a disconnect.
            Err(Errno::INVAL) if has_port() => Ok(()),
            outcome => outcome,
        }
    }
}

const FIRST_UNPRIVILEGED_PORT: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";

/// Opens what the service thread needs to enrol a socket.
pub fn provide_for_enrolment() {
    if !privilege::has(CapabilitySet::NET_BIND_SERVICE) {
        proc::provide(FIRST_UNPRIVILEGED_PORT);
    }
}

fn may_bind(port: u16) -> bool {
    let first_unprivileged = || proc::provided_number(FIRST_UNPRIVILEGED_PORT).unwrap_or(1024);
    privilege::has(CapabilitySet::NET_BIND_SERVICE) || u64::from(port) >= first_unprivileged()
}
