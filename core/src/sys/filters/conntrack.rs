//! Keeping connection tracking content with a flow that it does not see.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::net::netlink::NETFILTER;

use crate::sys::netlink::{self, Attributes, Netlink, Request, family_of};
use crate::sys::{Errno, Result, proc};

const CHANGE_ENTRY: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const GET_ENTRY: u16 = CHANGE_ENTRY | 1;
const DELETE_ENTRY: u16 = CHANGE_ENTRY | 2;
const ORIGINAL_TUPLE: u16 = 1;
const REPLY_TUPLE: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_STATE: u16 = 4;
const HELPER: u16 = 5;
const TIMEOUT: u16 = 7;
/// The parts of a tuple.
const ADDRESSES: u16 = 1;
const TRANSPORT: u16 = 2;
const PROTOCOL: u16 = 1;
const PORTS: [u16; 2] = [2, 3];
const SEEN_REPLY: u32 = 0x2;
/// IPS_SRC_NAT, IPS_DST_NAT and IPS_SEQ_ADJUST.
const REWRITES: u32 = 0x70;

/// An entry that the operator deletes is missed for this long at most.
const LONGEST_GAP: Duration = Duration::from_secs(1);
const COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
const TCP_TIMEOUT: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";
const UDP_TIMEOUT: &str = "/proc/sys/net/netfilter/nf_conntrack_udp_timeout";
const ANSWERED_UDP_TIMEOUT: &str = "/proc/sys/net/netfilter/nf_conntrack_udp_timeout_stream";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    Untracked,
    Kept(Entry),
    /// Addresses, ports or sequence numbers are rewritten.
    Translated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// It outlasts this much silence.
    pub timeout: Duration,
    /// The first answer makes the flow `established`, which rules may treat differently.
    pub is_answered: bool,
    /// A packet from the local end has made it.
    pub is_ours: bool,
}

impl Entry {
    /// How often that of a busy flow has to be kept.
    pub fn gap(self) -> Duration {
        LONGEST_GAP.min(self.timeout / 3)
    }

    /// For the guardian's reply, in which 0 means none.
    pub fn encode(self) -> u32 {
        (self.timeout.as_secs() as u32) << 2
            | u32::from(self.is_ours) << 1
            | u32::from(self.is_answered)
    }

    pub fn decode(value: u32) -> Option<Self> {
        (value > 3).then(|| Self {
            timeout: Duration::from_secs((value >> 2).into()),
            is_answered: value & 1 != 0,
            is_ours: value & 2 != 0,
        })
    }
}

/// Renews the flow's entry in the default zone, as a packet would, and has it accept segments
/// outside the window that it has seen. The addresses are the socket's, and not mapped.
pub fn keep(protocol: u8, ends: [SocketAddr; 2]) -> Result<Tracking> {
    if is_table_empty() == Ok(true) {
        return Ok(Tracking::Untracked);
    }
    let mut netlink = Netlink::open(Some(NETFILTER))?;
    let ((status, left), is_ours) =
        match netlink.get::<[u8; 4]>(&request(GET_ENTRY, protocol, ends)) {
            // A helper, such as FTP's, has to read every packet.
            Ok((_, entry)) if entry.has(HELPER) => return Err(Errno::BUSY),
            Ok((_, entry)) => {
                let number = |name| entry.value(name).map(u32::from_be_bytes);
                let numbers = number(STATUS).zip(number(TIMEOUT)).ok_or(Errno::PROTO)?;
                (numbers, leads(entry.nested(ORIGINAL_TUPLE), protocol, ends))
            }
            Err(Errno::NOENT) => return Ok(Tracking::Untracked),
            Err(error) => return Err(error),
        };
    if status & REWRITES != 0 {
        return Ok(Tracking::Translated);
    }
    let is_tcp = i32::from(protocol) == libc::IPPROTO_TCP;
    let is_answered = status & SEEN_REPLY != 0;
    let setting = match is_answered {
        _ if is_tcp => TCP_TIMEOUT,
        false => UDP_TIMEOUT,
        true => ANSWERED_UDP_TIMEOUT,
    };
    let timeout = Duration::from_secs(proc::provided_number(setting).ok_or(Errno::NOENT)?.max(1));
    let entry = Entry {
        timeout,
        is_answered,
        is_ours,
    };
    // The flow's last packet may come just before the next call.
    let seconds = left.max((timeout + entry.gap()).as_secs() as u32 + 1);
    let change = request(CHANGE_ENTRY, protocol, ends).with(TIMEOUT, &seconds.to_be_bytes());
    netlink.order(&if is_tcp { liberal(change) } else { change })?;
    Ok(Tracking::Kept(entry))
}

pub fn delete(protocol: u8, ends: [SocketAddr; 2]) -> Result<()> {
    Netlink::open(Some(NETFILTER))?.order(&request(DELETE_ENTRY, protocol, ends))
}

/// For a flow that [`keep`] has found an entry of.
pub fn is_answered(protocol: u8, ends: [SocketAddr; 2]) -> Result<bool> {
    let mut netlink = Netlink::open(Some(NETFILTER))?;
    let (_, entry) = netlink.get::<[u8; 4]>(&request(GET_ENTRY, protocol, ends))?;
    let status = entry.value(STATUS).ok_or(Errno::PROTO)?;
    Ok(u32::from_be_bytes(status) & SEEN_REPLY != 0)
}

/// Whether the flow has an entry that [`keep`] would miss. The kernel walks its whole table, twice.
pub fn is_in_another_zone(protocol: u8, ends: [SocketAddr; 2]) -> Result<bool> {
    const ZONE: u16 = 18;
    const ZONE_OF_TUPLE: u16 = 3;
    const FILTER: u16 = 25;
    /// Some kernels compare IPv6 addresses the wrong way round, and older ones ignore the filter.
    const BY_PROTOCOL_AND_PORTS: u32 = 0b111 << 3;
    if is_table_empty() == Ok(true) {
        return Ok(false);
    }
    let (mut netlink, mut is_found) = (Netlink::open(Some(NETFILTER))?, false);
    // The filter names its two sets of flags as the entry does its tuples.
    for direction in [ORIGINAL_TUPLE, REPLY_TUPLE] {
        let filter = |flags: Request| flags.with(direction, &BY_PROTOCOL_AND_PORTS.to_ne_bytes());
        let search = request_by(GET_ENTRY, direction, protocol, ends).with_nested(FILTER, filter);
        netlink.dump(&search, |_: [u8; 4], entry| {
            let tuple = entry.nested(direction);
            let has_zone = entry.has(ZONE) || tuple.has(ZONE_OF_TUPLE);
            is_found |= has_zone && leads(tuple, protocol, ends);
        })?;
    }
    Ok(is_found)
}

/// Opens what the service thread needs to keep entries.
pub fn provide() {
    netlink::provide(Some(NETFILTER));
    [COUNT, TCP_TIMEOUT, UDP_TIMEOUT, ANSWERED_UDP_TIMEOUT]
        .into_iter()
        .for_each(proc::provide);
}

fn liberal(change: Request) -> Request {
    const TCP: u16 = 1;
    const FLAGS_OF_EACH_END: [u16; 2] = [4, 5];
    const BE_LIBERAL: u8 = 0x08;
    /// Segments outside the window update nothing. These two would then shorten the entry's life
    /// for good, and have resets judged by an old number.
    const DATA_UNACKNOWLEDGED_AND_MAXACK_SET: u8 = 0x30;
    let mask = BE_LIBERAL | DATA_UNACKNOWLEDGED_AND_MAXACK_SET;
    let set = |state: Request, end| state.with(end, &[BE_LIBERAL, mask]);
    change.with_nested(PROTOCOL_STATE, |state| {
        state.with_nested(TCP, |tcp| FLAGS_OF_EACH_END.into_iter().fold(tcp, set))
    })
}

/// Asking over netlink would make the kernel load connection tracking where it is absent.
pub fn is_table_empty() -> Result<bool> {
    match rustix::fs::stat(COUNT) {
        Err(Errno::NOENT) => rustix::fs::stat("/proc/sys/net").map(|_| true),
        found => found.map(|_| proc::provided_number(COUNT) == Some(0)),
    }
}

/// The kernel finds an entry by the tuple of either direction, so it does not matter who connected.
fn request(kind: u16, protocol: u8, ends: [SocketAddr; 2]) -> Request {
    request_by(kind, ORIGINAL_TUPLE, protocol, ends)
}

fn request_by(kind: u16, direction: u16, protocol: u8, ends: [SocketAddr; 2]) -> Request {
    let ([source, destination], names) = (ends, address_names(ends));
    let addresses = |ips: Request| {
        ips.with_ip(names[0], source.ip())
            .with_ip(names[1], destination.ip())
    };
    let transport = |fields: Request| {
        (fields.with(PROTOCOL, &[protocol]))
            .with(PORTS[0], &source.port().to_be_bytes())
            .with(PORTS[1], &destination.port().to_be_bytes())
    };
    // A `struct nfgenmsg`.
    Request::new(kind, &[family_of(source.ip()), 0, 0, 0]).with_nested(direction, |tuple| {
        (tuple.with_nested(ADDRESSES, addresses)).with_nested(TRANSPORT, transport)
    })
}

fn address_names([source, _]: [SocketAddr; 2]) -> [u16; 2] {
    if source.is_ipv4() { [1, 2] } else { [3, 4] }
}

/// Whether an entry's tuple is of packets from the first end to the second.
fn leads(tuple: Attributes<'_>, protocol: u8, ends: [SocketAddr; 2]) -> bool {
    let (addresses, transport) = (tuple.nested(ADDRESSES), tuple.nested(TRANSPORT));
    let has = |end: usize| {
        addresses.ip(address_names(ends)[end]) == Some(ends[end].ip())
            && transport.value(PORTS[end]) == Some(ends[end].port().to_be_bytes())
    };
    transport.value(PROTOCOL) == Some(protocol) && has(0) && has(1)
}
