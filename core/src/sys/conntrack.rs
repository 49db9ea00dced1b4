//! What connection tracking knows of a TCP flow.

use std::net::SocketAddr;

use rustix::net::netlink::NETFILTER;

use super::netlink::{Netlink, Request, family_of};
use super::{Errno, Result, proc};

/// IPCTNL_MSG_CT_GET.
const GET_ENTRY: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const ORIGINAL_TUPLE: u16 = 1;
const STATUS: u16 = 3;
/// IPS_SRC_NAT, IPS_DST_NAT and IPS_SEQ_ADJUST.
const REWRITES: u32 = 0x70;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    Untracked,
    /// Segments outside the window that it has seen are still valid.
    Liberal,
    Strict,
    /// Addresses, ports or sequence numbers are rewritten.
    Translated,
}

/// Looks in the default zone of the caller's namespace, which takes CAP_NET_ADMIN unless the table
/// is empty. The addresses are the socket's, and not mapped.
pub fn tracking_of(local: SocketAddr, peer: SocketAddr) -> Result<Tracking> {
    if is_table_empty()? {
        return Ok(Tracking::Untracked);
    }
    let mut netlink = Netlink::open(Some(NETFILTER))?;
    let status = match netlink.get::<[u8; 4]>(&request(local, peer)) {
        Ok((_, entry)) => u32::from_be_bytes(entry.value(STATUS).ok_or(Errno::PROTO)?),
        Err(Errno::NOENT) => return Ok(Tracking::Untracked),
        Err(error) => return Err(error),
    };
    Ok(if status & REWRITES != 0 {
        Tracking::Translated
    } else if is_liberal() {
        Tracking::Liberal
    } else {
        Tracking::Strict
    })
}

pub fn is_liberal() -> bool {
    proc::sysctl("net/netfilter/nf_conntrack_tcp_be_liberal") == Some(1)
}

/// Asking over netlink would make the kernel load connection tracking where it is absent.
pub fn is_table_empty() -> Result<bool> {
    const COUNT: &str = "net/netfilter/nf_conntrack_count";
    match proc::sysctl(COUNT) {
        Some(entries) => Ok(entries == 0),
        None => match rustix::fs::stat(format!("/proc/sys/{COUNT}")) {
            Err(Errno::NOENT) => rustix::fs::stat("/proc/sys/net").map(|_| true),
            found => found.map(|_| false),
        },
    }
}

/// The kernel finds an entry by the tuple of either direction, so it does not matter who connected.
fn request(source: SocketAddr, destination: SocketAddr) -> Request {
    const ADDRESSES: u16 = 1;
    const TRANSPORT: u16 = 2;
    const PROTOCOL: u16 = 1;
    const SOURCE_PORT: u16 = 2;
    const DESTINATION_PORT: u16 = 3;
    let (source_ip, destination_ip) = if source.is_ipv4() { (1, 2) } else { (3, 4) };

    let addresses = |ips: Request| {
        ips.with_ip(source_ip, source.ip())
            .with_ip(destination_ip, destination.ip())
    };
    let transport = |fields: Request| {
        (fields.with(PROTOCOL, &[libc::IPPROTO_TCP as u8]))
            .with(SOURCE_PORT, &source.port().to_be_bytes())
            .with(DESTINATION_PORT, &destination.port().to_be_bytes())
    };
    // A `struct nfgenmsg`.
    Request::new(GET_ENTRY, &[family_of(source.ip()), 0, 0, 0])
        .with_nested(ORIGINAL_TUPLE, |tuple| {
            (tuple.with_nested(ADDRESSES, addresses)).with_nested(TRANSPORT, transport)
        })
}
