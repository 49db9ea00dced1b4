//! Asks the kernel about the sockets in this network namespace.

mod tcp;
mod udp;
mod unix;

use std::net::{IpAddr, SocketAddr};

use rustix::net::netlink::SOCK_DIAG;

use super::kernel_socket::KernelSocket;
use super::netlink::{Netlink, Request, family_of};
use super::plain::Plain;
use super::tcp_info::{ESTABLISHED, TcpInfo};
use super::{Errno, Result, address};

pub use tcp::{TcpSocket, is_half_open, tcp_socket, tcp_sockets_to};
pub use udp::{UdpSocket, udp_sockets_on};
pub use unix::unix_peer;

const BY_FAMILY: u16 = 20;

/// The local end, then the remote one.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

impl SocketId {
    fn of(local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            ports: [local, remote].map(|end| end.port().to_be_bytes()),
            addresses: [local, remote].map(|end| address::padded(end.ip())),
            interface: address::scope(local),
            cookie: [u32::MAX; 2],
        }
    }
}

/// `struct inet_diag_req_v2`
#[derive(Clone, Copy)]
#[repr(C)]
struct Query {
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

impl Query {
    fn new(family: u8, protocol: i32, id: SocketId) -> Self {
        Self {
            family,
            protocol: protocol as u8,
            extensions: [0; 2],
            states: u32::MAX,
            id,
        }
    }
}

/// `struct inet_diag_msg`
#[derive(Clone, Copy)]
#[repr(C)]
struct Reply {
    family: u8,
    state: u8,
    timers: [u8; 2],
    id: SocketId,
    expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

// SAFETY: their fields leave no gaps.
unsafe impl Plain for Query {}
// SAFETY: as above.
unsafe impl Plain for Reply {}

impl Reply {
    fn ends(&self) -> [SocketAddr; 2] {
        [0, 1].map(|end| {
            let octets @ [a, b, c, d, ..] = self.id.addresses[end];
            let ip = match self.family.into() {
                libc::AF_INET => IpAddr::from([a, b, c, d]),
                _ => IpAddr::from(octets).to_canonical(),
            };
            SocketAddr::new(ip, u16::from_be_bytes(self.id.ports[end]))
        })
    }

    fn owner(&self) -> SocketOwner {
        SocketOwner {
            uid: self.uid,
            inode: self.inode.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketOwner {
    pub uid: u32,
    /// 0 until the socket is accepted.
    pub inode: u64,
}

/// The owner of the established TCP socket with exactly these addresses.
pub fn owner(local: SocketAddr, remote: SocketAddr) -> Result<Option<SocketOwner>> {
    ask_owner(&mut Netlink::open(Some(SOCK_DIAG))?, local, remote)
}

/// For asking that often.
pub struct Inquirer {
    netlink: Netlink,
    namespace: u64,
}

impl Inquirer {
    pub fn open() -> Result<Self> {
        let netlink = Netlink::open_apart(Some(SOCK_DIAG))?;
        let namespace = netlink.namespace().ok_or(Errno::OPNOTSUPP)?;
        Ok(Self { netlink, namespace })
    }

    pub fn shares_namespace_with(&self, socket: KernelSocket) -> bool {
        socket.namespace() == Some(self.namespace)
    }

    pub fn owner(&mut self, local: SocketAddr, remote: SocketAddr) -> Result<Option<SocketOwner>> {
        ask_owner(&mut self.netlink, local, remote)
    }
}

fn ask_owner(
    netlink: &mut Netlink,
    local: SocketAddr,
    remote: SocketAddr,
) -> Result<Option<SocketOwner>> {
    let id = SocketId::of(local, remote);
    let request = request(family_of(local.ip()), libc::IPPROTO_TCP, id);
    match netlink.get::<Reply>(&request) {
        // For an absent flow the kernel answers with the listener.
        Ok((reply, _)) if reply.state == ESTABLISHED && reply.id.ports == id.ports => {
            Ok(Some(reply.owner()))
        }
        Ok(_) | Err(Errno::NOENT) => Ok(None),
        Err(_) => Err(Errno::OPNOTSUPP),
    }
}

/// How many bytes have ever been written to that socket, plus one for the SYN on the connecting side.
/// The kernel forgets this once the socket is closed and its FIN has been acknowledged.
pub fn total_written(local: SocketAddr, remote: SocketAddr) -> Option<u64> {
    const MOST_LOOKS: usize = 8;
    let id = SocketId::of(local, remote);
    let request = request_with_info(family_of(local.ip()), id);
    let mut netlink = Netlink::open(Some(SOCK_DIAG)).ok()?;
    let mut look = || {
        let (reply, attributes) = netlink.get::<Reply>(&request).ok()?;
        let info = TcpInfo::from_prefix(attributes.bytes(tcp::INFO)?);
        let [.., queued] = reply.expiry_and_queues;
        (reply.id.ports == id.ports).then_some((info.bytes_acked, queued, info.may_send()))
    };
    // A segment or the close can come between the parts of one answer.
    let mut before = look()?;
    for _ in 0..MOST_LOOKS {
        let after @ (acked, queued, may_send) = look()?;
        if std::mem::replace(&mut before, after) == after {
            return (acked + u64::from(queued)).checked_sub((!may_send).into());
        }
    }
    None
}

/// Fails if the kernel cannot tell of this protocol's sockets, which [`owner`] takes for no socket.
pub fn check_support(protocol: u8) -> Result<()> {
    // Only so that the answer is short.
    let id = SocketId {
        ports: [[0xff; 2]; 2],
        ..SocketId::default()
    };
    let request = request(libc::AF_INET as u8, protocol.into(), id);
    Netlink::open(Some(SOCK_DIAG))?.dump(&request, |_: Reply, _| {})
}

fn request(family: u8, protocol: i32, id: SocketId) -> Request {
    Request::new(BY_FAMILY, &Query::new(family, protocol, id))
}

fn request_with_info(family: u8, id: SocketId) -> Request {
    let query = Query {
        extensions: [1 << (tcp::INFO - 1), 0],
        ..Query::new(family, libc::IPPROTO_TCP, id)
    };
    Request::new(BY_FAMILY, &query)
}

/// Called before the service thread is given questions to ask.
pub fn provide() {
    super::netlink::provide(Some(SOCK_DIAG));
}
