//! The harmless steps of opening each ring, for `accel doctor`. Nothing is attached, steered, sent
//! or published. A step that fails is logged, as it is when a ring opens.

use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::guardian::Repair;
use crate::proto::Protocol;
use crate::shm::doorbell::unix_socket;
use crate::stats::{Reason, RingStats};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::mapping::{Mapping, PAGE, create_sealed};
use crate::sys::network::Interface;
use crate::sys::{Errno, proc, sock_diag};

pub use crate::ring::rdma::probe::rdma;
pub use crate::ring::xdp::probe::{XdpRing, foreign_xdp_program, xdp};

/// What pairing takes: shared memory, an abstract socket, and a way to tell who owns the peer.
pub fn local(protocol: Protocol) -> Result<(), Reason> {
    let failed = |step, reason| {
        move |error: Errno| {
            log::info!("local: cannot {step}: {error}");
            reason
        }
    };
    create_sealed("sockaccel-probe", PAGE)
        .and_then(|memory| Mapping::sealed(&memory, PAGE))
        .map_err(failed("make shared memory", Reason::OutOfResources))?;
    unix_socket(SocketType::SEQPACKET)
        .and_then(|socket| socket.with(|fd| rustix::net::bind(fd, &SocketAddrUnix::new_unnamed())))
        .map_err(failed("bind a Unix socket", Reason::OutOfResources))?;
    sock_diag::check_support(protocol as u8)
        .map_err(failed("list sockets", Reason::NoSocketDiagnostics))?;
    match proc::names_one_user(rustix::process::geteuid().as_raw()) {
        true => Ok(()),
        false => Err(Reason::PartnerRefused),
    }
}

/// Makes the ring's queue pair and buffers. With no steering rule, no frame reaches them.
pub fn verbs(interface: &Interface) -> Result<(), Reason> {
    crate::ring::verbs::open(interface, RingStats::unpublished())?;
    Ok(())
}

/// Whether a connection could be taken from the kernel, as a NIC ring does.
pub fn repair() -> Result<(), Reason> {
    let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)
        .map_err(|_| Reason::OutOfResources)?;
    match KernelSocket(socket.as_raw_fd()) {
        socket if socket.namespace().is_none() => Err(Reason::RepairRefused),
        socket if !Repair::is_allowed(socket) => Err(Reason::NoPrivilege),
        _ => Ok(()),
    }
}
