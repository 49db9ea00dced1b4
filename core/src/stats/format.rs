//! The layout of a stats file: a header, then records of one size, all in native 64-bit words.
//!
//! Unused words are zero, and the header gives both sizes, so counters and kinds of record can be
//! added within a version. The constants in [`header`] and [`record`] are word positions.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use log::LevelFilter;

use super::{Counter, Path, ProcessCounter, Reason, RingCounter, SocketCounter};

pub const MAGIC: u64 = u64::from_ne_bytes(*b"sockaccl");
pub const VERSION: u64 = 2;
pub const WORD_BYTES: usize = size_of::<u64>();
pub const MAX_FILE_BYTES: usize = 64 << 20;
/// Where `accel stats --zero` keeps a copy of the file, to subtract from later readings. The
/// process never maps this far, so zeroing cannot disturb it.
pub const BASELINE_OFFSET: u64 = MAX_FILE_BYTES as u64;

pub mod header {
    use std::ops::Range;

    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 1;
    pub const HEADER_BYTES: usize = 2;
    pub const RECORD_BYTES: usize = 3;
    /// How much of the file holds the header and records. The file is never shorter.
    pub const FILE_BYTES: usize = 4;
    pub const PID: usize = 5;
    /// The one in the file's name.
    pub const NONCE: usize = 6;
    /// Bytes, padded with zeros.
    pub const COMMAND: Range<usize> = 8..16;
    /// Open sockets and rings that have no record in the file.
    pub const UNLISTED: usize = 16;
    pub const CLOSED_SOCKETS: usize = 17;
    pub const CLOSED_RINGS: usize = 18;
    /// A reader writes it: 0, or [`super::encode_log_level`].
    pub const LOG_LEVEL: usize = 19;
    /// The pid and the nonce of the process that this one was forked from, at any remove, or its own.
    pub const PROGRAM: Range<usize> = 20..22;
    /// The pid and the nonce in the name of the totals that take its counts when it ends, or zeros.
    pub const TOTALS: Range<usize> = 22..24;
    /// Bytes, padded with zeros.
    pub const HOSTNAME: Range<usize> = 24..32;
    /// Laid out and versioned by [`crate::capture::format`].
    pub const CAPTURE: Range<usize> = 40..64;
    pub const PROCESS_COUNTERS: Range<usize> = 64..128;
    pub const CLOSED_SOCKET_COUNTERS: Range<usize> = 128..192;
    pub const CLOSED_RING_COUNTERS: Range<usize> = 192..256;
    /// By the code of the reason under which they moved. See [`super::record::SOCKET_BOOKED`].
    pub const KERNEL_BYTES_BY_REASON: Range<usize> = 256..384;
    /// By the code of their outcome's reason, or at 0.
    pub const CLOSED_BY_REASON: Range<usize> = 384..512;
    /// The words that only rise.
    pub const SUMS: Range<usize> = PROCESS_COUNTERS.start..CLOSED_BY_REASON.end;
    /// A reader writes it: the highest sums that it has printed for the whole program.
    pub const PRINTED: Range<usize> = 576..1024;
    pub const WORDS: usize = 1024;
}

pub mod record {
    use std::ops::Range;

    /// One of [`super::kind`].
    pub const KIND: usize = 0;
    /// See [`super::encode_route`].
    pub const ROUTE: usize = 1;
    /// Tells a record from all others, and from earlier users of its place.
    pub const SERIAL: usize = 10;

    pub const SOCKET_FD: usize = 2;
    pub const SOCKET_PROTOCOL: usize = 3;
    pub const SOCKET_LOCAL: Range<usize> = 4..7;
    pub const SOCKET_PEER: Range<usize> = 7..10;
    /// A route that sums up its life: the last ring that carried it, and why none does now.
    pub const SOCKET_OUTCOME: usize = 11;
    /// See [`OWNER`].
    pub const SOCKET_NUMBER: usize = 12;
    pub const SOCKET_RECEIVE_QUEUE: usize = 13;
    pub const SOCKET_SEND_QUEUE: usize = 14;
    /// A tally is laid out as the first of its sockets, with their number here.
    pub const TALLY_SOCKETS: usize = 15;

    pub const SOCKET_COUNTERS: Range<usize> = COUNTERS..48;
    /// The bytes on a ring and through the kernel that no longer count as recent.
    pub const SOCKET_OLD_BYTES: [usize; 2] = [48, 49];
    /// Its calls through the kernel before the last borrow.
    pub const SOCKET_OLD_CALLS: usize = 50;
    /// Its bytes through the kernel that the header has, under their reasons.
    pub const SOCKET_BOOKED: usize = 51;
    /// The code of the reason that [`SOCKET_CAUSE`] explains, or 0.
    pub const SOCKET_CAUSE_OF: usize = 59;
    /// The name of an option or a call: bytes, padded with zeros.
    pub const SOCKET_CAUSE: Range<usize> = 60..64;

    pub const RING_PARTNER_PID: usize = 2;
    /// Bytes, padded with zeros.
    pub const RING_INTERFACE: Range<usize> = 4..6;

    pub const WAIT_SET_FD: usize = 2;
    pub const WAIT_SET_MEMBERS: usize = 3;

    /// The [`SOCKET_NUMBER`] of the socket that a sink or a membership belongs to.
    pub const OWNER: usize = 2;
    pub const SINK_PROTOCOL: usize = 3;
    pub const SINK_LOCAL: Range<usize> = 4..7;
    pub const SINK_REMOTE: Range<usize> = 7..10;
    /// The serial of its ring.
    pub const SINK_RING: usize = 11;
    pub const SINK_TAG: usize = 12;

    pub const MEMBERSHIP_GROUP: Range<usize> = 4..7;
    pub const MEMBERSHIP_SOURCE: Range<usize> = 7..10;

    /// Where the counters of any kind start.
    pub const COUNTERS: usize = 16;
    pub const WORDS: usize = (COUNTERS + super::MOST_COUNTERS).next_power_of_two();
}

/// What a record describes. Readers skip kinds that they do not know.
pub mod kind {
    pub const FREE: u64 = 0;
    pub const SOCKET: u64 = 1;
    pub const RING: u64 = 2;
    pub const WAIT_SET: u64 = 3;
    pub const SINK: u64 = 4;
    pub const MEMBERSHIP: u64 = 5;
    /// The sum of the closed sockets that had one outcome.
    pub const TALLY: u64 = 6;
}

const MOST_COUNTERS: usize = {
    let (socket, ring) = (SocketCounter::ALL.len(), RingCounter::ALL.len());
    if socket > ring { socket } else { ring }
};

const _: () = {
    let room = header::PROCESS_COUNTERS.end - header::PROCESS_COUNTERS.start;
    assert!(MOST_COUNTERS <= room && ProcessCounter::ALL.len() <= room);
    assert!(record::COUNTERS + SocketCounter::ALL.len() <= record::SOCKET_COUNTERS.end);
    assert!(record::SOCKET_CAUSE.end <= record::WORDS);
    assert!(header::SUMS.end - header::SUMS.start == header::PRINTED.end - header::PRINTED.start);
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

pub fn encode_log_level(level: LevelFilter) -> u64 {
    level as u64 + 1
}

pub fn decode_log_level(word: u64) -> Option<LevelFilter> {
    LevelFilter::iter().find(|&level| encode_log_level(level) == word)
}

/// The words that hold `text`, the last padded with zeros.
pub fn encode_text(text: &[u8]) -> impl Iterator<Item = u64> {
    text.chunks(WORD_BYTES).map(|piece| {
        let mut bytes = [0; WORD_BYTES];
        bytes[..piece.len()].copy_from_slice(piece);
        u64::from_ne_bytes(bytes)
    })
}

pub fn decode_text(padded: &[u64]) -> String {
    let bytes = padded.iter().flat_map(|word| word.to_ne_bytes());
    String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into_owned()
}

/// The option or call that a socket's record names for the reason with this code.
pub fn decode_cause(words: &[u64], reason: u16) -> Option<String> {
    let is_meant = reason != 0 && *words.get(record::SOCKET_CAUSE_OF)? == u64::from(reason);
    Some(decode_text(
        words.get(record::SOCKET_CAUSE).filter(|_| is_meant)?,
    ))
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
