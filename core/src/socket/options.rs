//! The socket options that bear on a borrowed flow.

use std::ffi::c_int;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::net;
use rustix::fs::OFlags;

use super::option_names::name_of;
use super::timestamps::Timestamps;
use crate::fd::{Direction, EachWay};
use crate::handover::RingKind;
use crate::proto::tcp;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::proc;

pub const RECEIVE_BUFFER: OptionName = (SOL_SOCKET, libc::SO_RCVBUF);
pub const SEND_BUFFER: OptionName = (SOL_SOCKET, libc::SO_SNDBUF);
pub const BUFFER_LOCKS: OptionName = (SOL_SOCKET, net::SO_BUF_LOCK as c_int);
/// TCP_INQ, which is also the name of the control message that it asks for.
pub const REPORT_UNREAD: OptionName = (IPPROTO_TCP, libc::TCP_INQ);

/// What a call does to a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Whether and how long calls wait.
    Blocking,
    /// How bytes are delivered, in a way that the ring may not follow.
    Delivery,
    /// Whether a receive says how much is left to read.
    Reporting,
    /// How much may be queued.
    Buffers,
    /// When segments are sent.
    Segmenting,
    /// TCP_QUICKACK.
    Acknowledging,
    /// When a silent peer is probed or given up.
    Patience,
    /// The TOS or the traffic class.
    Marking,
    /// IPsec's policies for this socket alone, which cannot be read back.
    Policies,
    /// Anything else, which only a NIC ring has to care about.
    Other,
}

/// Options that change delivery, each with the value under which it does not.
const DELIVERY: [(OptionName, c_int); 11] = [
    ((SOL_SOCKET, libc::SO_RCVLOWAT), 1),
    ((SOL_SOCKET, libc::SO_PEEK_OFF), -1),
    ((SOL_SOCKET, libc::SO_MAX_PACING_RATE), -1),
    ((SOL_SOCKET, libc::SO_TIMESTAMP), 0),
    ((SOL_SOCKET, libc::SO_TIMESTAMPNS), 0),
    ((SOL_SOCKET, libc::SO_TIMESTAMPING), 0),
    ((SOL_SOCKET, net::SO_TIMESTAMP_NEW as c_int), 0),
    ((SOL_SOCKET, net::SO_TIMESTAMPNS_NEW as c_int), 0),
    ((SOL_SOCKET, net::SO_TIMESTAMPING_NEW as c_int), 0),
    ((IPPROTO_TCP, libc::TCP_ULP), 0),
    ((IPPROTO_TCP, libc::TCP_REPAIR), 0),
];

/// Options that a NIC ring's segments would not follow. Each is 0 until it is set.
const SEGMENTS: [OptionName; 12] = [
    (SOL_SOCKET, libc::SO_MARK),
    (SOL_SOCKET, libc::SO_DONTROUTE),
    (SOL_SOCKET, net::SO_ZEROCOPY as c_int),
    (IPPROTO_IP, libc::IP_OPTIONS),
    (IPPROTO_IP, libc::IP_MINTTL),
    (IPPROTO_IP, libc::IP_TRANSPARENT),
    (IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT),
    (IPPROTO_IPV6, libc::IPV6_HOPOPTS),
    (IPPROTO_IPV6, libc::IPV6_DSTOPTS),
    (IPPROTO_IPV6, libc::IPV6_RTHDR),
    (IPPROTO_IPV6, libc::IPV6_RTHDRDSTOPTS),
    (IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT),
];

/// Names one of them that is set.
pub fn unserved_on_nic(socket: KernelSocket) -> Option<&'static str> {
    let is_set = |&option: &OptionName| socket.option::<c_int>(option).unwrap_or(0) != 0;
    SEGMENTS.into_iter().find(is_set).map(name_of)
}

/// Options that have the kernel sign segments.
pub const SIGNATURES: [OptionName; 3] = [
    (IPPROTO_TCP, libc::TCP_MD5SIG),
    (IPPROTO_TCP, libc::TCP_MD5SIG_EXT),
    (IPPROTO_TCP, net::TCP_AO_ADD_KEY as c_int),
];

/// These tune the kernel's queues and its polling of the driver, which a ring does not use.
pub fn concerns_kernel_alone((level, name): OptionName) -> bool {
    let names = [
        net::SO_PRIORITY,
        net::SO_BUSY_POLL,
        net::SO_PREFER_BUSY_POLL,
        net::SO_BUSY_POLL_BUDGET,
    ];
    level == SOL_SOCKET && names.contains(&(name as u32))
}

pub fn segmenting(socket: KernelSocket) -> tcp::Options {
    let is_on = |name| socket.option::<c_int>((IPPROTO_TCP, name)).unwrap_or(0) != 0;
    tcp::Options {
        no_delay: is_on(libc::TCP_NODELAY),
        cork: is_on(libc::TCP_CORK),
    }
}

pub fn unsent_limit(socket: KernelSocket) -> usize {
    match socket.option::<u32>((IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT)) {
        Ok(limit @ 1..) => limit as usize,
        _ => proc::sysctl("net/ipv4/tcp_notsent_lowat")
            .filter(|&limit| limit < u32::MAX.into())
            .map_or(usize::MAX, |limit| limit as usize),
    }
}

pub fn acknowledges_at_once(socket: KernelSocket) -> bool {
    socket.option::<c_int>((IPPROTO_TCP, libc::TCP_QUICKACK)) == Ok(1)
}

pub fn reports_unread(socket: KernelSocket) -> bool {
    socket.option::<c_int>(REPORT_UNREAD) == Ok(1)
}

pub fn changes_delivery(option: OptionName) -> bool {
    let filters = [libc::SO_ATTACH_FILTER, libc::SO_ATTACH_BPF];
    option.0 == SOL_SOCKET && filters.contains(&option.1)
        || DELIVERY.iter().any(|(listed, _)| *listed == option)
}

/// Of those, the ones that change only when bytes move, and not which.
pub fn may_take_effect_late(option: OptionName) -> bool {
    matches!(
        option,
        (SOL_SOCKET, libc::SO_RCVLOWAT | libc::SO_MAX_PACING_RATE)
    ) || Timestamps::OPTIONS.contains(&option)
}

/// The calls whose time limit the option sets.
pub fn limited_by((level, name): OptionName) -> Option<Direction> {
    match name as u32 {
        _ if level != SOL_SOCKET => None,
        net::SO_RCVTIMEO_OLD | net::SO_RCVTIMEO_NEW => Some(Direction::Receive),
        net::SO_SNDTIMEO_OLD | net::SO_SNDTIMEO_NEW => Some(Direction::Send),
        _ => None,
    }
}

/// Names what makes the socket deliver bytes otherwise than `ring` does. A kernel that lacks an
/// option cannot have it set.
pub fn unserved_delivery(socket: KernelSocket, ring: RingKind) -> Option<&'static str> {
    let is_served = |option| {
        ring == RingKind::Nic
            && Timestamps::OPTIONS.contains(&option)
            && Timestamps::of(socket).are_served()
    };
    let is_set = |&(option, plain): &_| {
        socket.option::<c_int>(option).unwrap_or(plain) != plain && !is_served(option)
    };
    (DELIVERY
        .into_iter()
        .find(is_set)
        .map(|(option, _)| name_of(option)))
    .or_else(|| socket.has_filter().then_some("SO_ATTACH_FILTER"))
    .or_else(|| (!is_without_sigio(socket)).then_some("O_ASYNC"))
}

pub fn is_without_sigio(socket: KernelSocket) -> bool {
    (socket.status_flags()).is_ok_and(|flags| !flags.contains(OFlags::ASYNC))
}

pub fn never_blocks(socket: KernelSocket) -> bool {
    (socket.status_flags()).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

/// How calls on the socket wait.
pub struct Blocking {
    pub never: bool,
    pub timeouts: EachWay<Option<Duration>>,
}

impl Blocking {
    pub fn of(socket: KernelSocket) -> Self {
        let mut timeouts = EachWay::default();
        timeouts[Direction::Receive] = socket.timeout(libc::SO_RCVTIMEO);
        timeouts[Direction::Send] = socket.timeout(libc::SO_SNDTIMEO);
        Self {
            never: never_blocks(socket),
            timeouts,
        }
    }
}
