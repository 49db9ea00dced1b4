//! The layout of a stats file: a header, then records of one size, all in native 64-bit words.
//!
//! Unused words are zero, and the header gives both sizes, so counters and kinds of record can be
//! added within a version. The constants in [`header`] and [`record`] are word positions.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use super::{Counter, Path, ProcessCounter, Reason, RingCounter, SocketCounter};

pub const MAGIC: u64 = u64::from_ne_bytes(*b"sockaccl");
pub const VERSION: u64 = 1;
pub const WORD_BYTES: usize = size_of::<u64>();
pub const MAX_FILE_BYTES: usize = 64 << 20;

pub mod header {
    use std::ops::Range;

    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 1;
    pub const HEADER_BYTES: usize = 2;
    pub const RECORD_BYTES: usize = 3;
    /// How much of the file holds the header and records. The file is never shorter.
    pub const FILE_BYTES: usize = 4;
    pub const PID: usize = 5;
    /// Bytes, padded with zeros.
    pub const COMMAND: Range<usize> = 8..16;
    /// Open sockets and rings that have no record in the file.
    pub const UNLISTED: usize = 16;
    pub const CLOSED_SOCKETS: usize = 17;
    pub const CLOSED_RINGS: usize = 18;
    pub const PROCESS_COUNTERS: Range<usize> = 64..128;
    pub const CLOSED_SOCKET_COUNTERS: Range<usize> = 128..192;
    pub const CLOSED_RING_COUNTERS: Range<usize> = 192..256;
    pub const WORDS: usize = 256;
}

pub mod record {
    use std::ops::Range;

    /// One of [`super::kind`].
    pub const KIND: usize = 0;
    /// See [`super::encode_route`].
    pub const ROUTE: usize = 1;
    pub const SOCKET_FD: usize = 2;
    pub const SOCKET_PROTOCOL: usize = 3;
    pub const SOCKET_LOCAL: Range<usize> = 4..7;
    pub const SOCKET_PEER: Range<usize> = 7..10;
    pub const RING_PARTNER_PID: usize = 2;
    /// Counters run from here to the end of the record.
    pub const COUNTERS: usize = 16;
    pub const WORDS: usize = (COUNTERS + super::MOST_COUNTERS).next_power_of_two();
}

/// What a record describes. Readers skip kinds that they do not know.
pub mod kind {
    pub const FREE: u64 = 0;
    pub const SOCKET: u64 = 1;
    pub const RING: u64 = 2;
}

const MOST_COUNTERS: usize = {
    let (socket, ring) = (SocketCounter::ALL.len(), RingCounter::ALL.len());
    if socket > ring { socket } else { ring }
};

const _: () = {
    let room = header::PROCESS_COUNTERS.end - header::PROCESS_COUNTERS.start;
    assert!(MOST_COUNTERS <= room && ProcessCounter::ALL.len() <= room);
    assert!(header::WORDS.is_multiple_of(record::WORDS));
};

/// A path and a reason share a word, so that a reader sees both change at once.
pub fn encode_route(path: Path, reason: Option<Reason>) -> u64 {
    path as u64 | reason.map_or(0, |reason| reason as u64) << 16
}

/// The codes of the path and of the reason, which is 0 if there is none.
pub fn decode_route(word: u64) -> (u16, u16) {
    (word as u16, (word >> 16) as u16)
}

pub fn encode_address(address: Option<SocketAddr>) -> [u64; 3] {
    let (family, port, scope, ip) = match address {
        None => return [0; 3],
        Some(SocketAddr::V4(v4)) => (4, v4.port(), 0, v4.ip().to_bits().into()),
        Some(SocketAddr::V6(v6)) => (6, v6.port(), v6.scope_id(), v6.ip().to_bits()),
    };
    let first = family | u64::from(port) << 16 | u64::from(scope) << 32;
    [first, (ip >> 64) as u64, ip as u64]
}

pub fn decode_address(words: &[u64]) -> Option<SocketAddr> {
    let &[first, high, low] = words else {
        return None;
    };
    let (port, scope) = ((first >> 16) as u16, (first >> 32) as u32);
    match first as u16 {
        4 => Some((Ipv4Addr::from_bits(low as u32), port).into()),
        6 => {
            let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low));
            Some(SocketAddrV6::new(ip, port, 0, scope).into())
        }
        _ => None,
    }
}
