//! Asks the kernel who owns a TCP socket.

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::private_fd::PrivateFd;
use super::{Errno, Result};

pub(super) const ESTABLISHED: u8 = 1;
const BY_FAMILY: u16 = 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Reply {
    header: Header,
    /// Family, state and timers; or a negative errno.
    first: [u8; 4],
    id: SocketId,
    expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketOwner {
    pub uid: u32,
    /// 0 until the socket is accepted.
    pub inode: u64,
}

/// The owner of the established socket with exactly these addresses, in this network namespace.
pub fn owner(local: SocketAddr, remote: SocketAddr) -> Result<Option<SocketOwner>> {
    let (family, interface) = match local {
        SocketAddr::V4(_) => (libc::AF_INET, 0),
        SocketAddr::V6(v6) => (libc::AF_INET6, v6.scope_id()),
    };
    let ports = [local, remote].map(|address| address.port().to_be_bytes());
    let request = Request {
        header: Header {
            len: size_of::<Request>() as u32,
            kind: BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence_and_port: [0; 2],
        },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: [0; 2],
        states: u32::MAX,
        id: SocketId {
            ports,
            addresses: [local, remote].map(|address| octets(address.ip())),
            interface,
            cookie: [u32::MAX; 2],
        },
    };
    let reply = exchange(&request)?;
    if reply.header.kind != BY_FAMILY {
        return match -i32::from_ne_bytes(reply.first) {
            libc::ENOENT => Ok(None),
            _ => Err(Errno::OPNOTSUPP),
        };
    }
    // For an absent flow the kernel answers with the listener.
    let exact = reply.first[1] == ESTABLISHED && reply.id.ports == ports;
    Ok(exact.then_some(SocketOwner {
        uid: reply.uid,
        inode: reply.inode.into(),
    }))
}

fn exchange(request: &Request) -> Result<Reply> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let open = || rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol);
    let mut reply = Reply::new_zeroed();
    PrivateFd::open(open)?.with(|fd| {
        rustix::net::send(fd, request.as_bytes(), SendFlags::DONTWAIT)?;
        rustix::net::recv(fd, reply.as_mut_bytes(), RecvFlags::DONTWAIT)
    })?;
    Ok(reply)
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(v4) => (u128::from(v4.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(v6) => v6.octets(),
    }
}
