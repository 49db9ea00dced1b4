//! The made-up TCP segments of flows that have none.
//!
//! Sequence numbers count a stream's bytes from its start, so whatever was dropped or went through
//! the kernel shows as a gap.

use std::collections::HashMap;
use std::net::SocketAddr;

use sockaccel_core::capture::format::Record;

/// The table starts afresh at this size.
const MOST_CONNECTIONS: usize = 1 << 17;
/// Wireshark tells connections with the same addresses apart by their first sequence numbers.
const ORIGIN_STEP: u32 = 0x1000_0001;

#[derive(Debug, PartialEq)]
pub struct Segment {
    pub is_sent: bool,
    pub is_syn: bool,
    pub sequence: u32,
    pub acknowledgement: Option<u32>,
    /// Whether it carries the record's bytes.
    pub has_payload: bool,
}

struct Connection {
    /// The source and the socket at each end, once seen.
    sockets: [Option<(usize, u64)>; 2],
    /// The end whose records are used. The other's, if it is captured too, hold the same bytes.
    witness: usize,
    /// The sequence number of each direction's first byte.
    origin: u32,
    /// The offset after the last record that the witness received, and sent.
    next: [Option<u64>; 2],
}

#[derive(Default)]
pub struct Streams {
    /// By the lower address and then the higher.
    connections: HashMap<[SocketAddr; 2], Connection>,
}

impl Streams {
    /// `ends` are the record's local address and its peer's.
    pub fn segments_of(
        &mut self,
        source: usize,
        mut ends: [SocketAddr; 2],
        record: &Record,
    ) -> Vec<Segment> {
        if self.connections.len() > MOST_CONNECTIONS {
            self.connections.clear();
        }
        let (end, socket) = (usize::from(ends[0] > ends[1]), (source, record.socket));
        ends.sort();
        let starting_at = |origin| Connection {
            sockets: [None; 2],
            witness: end,
            origin,
            next: [None; 2],
        };
        let connection = self.connections.entry(ends).or_insert(starting_at(1));
        let is_reopened = connection.sockets[end].is_some_and(|known| known != socket);
        if is_reopened {
            *connection = starting_at(connection.origin.wrapping_add(ORIGIN_STEP));
        }
        connection.sockets[end] = Some(socket);
        match connection.witness == end {
            true => connection.segments_of(record, is_reopened),
            false => Vec::new(),
        }
    }
}

impl Connection {
    fn segments_of(&mut self, record: &Record, is_reopened: bool) -> Vec<Segment> {
        let is_sent = record.is_sent != 0;
        let [forward, reverse] = [record.offset, record.reverse_offset]
            .map(|offset| self.origin.wrapping_add(offset as u32));
        let empty = |is_sent, is_syn, sequence: u32, acknowledgement| Segment {
            is_sent,
            is_syn,
            sequence: sequence.wrapping_sub(u32::from(is_syn)),
            acknowledgement,
            has_payload: false,
        };
        let mut segments = Vec::new();
        if is_reopened {
            segments.push(empty(is_sent, true, forward, None));
            segments.push(empty(!is_sent, true, reverse, Some(forward)));
        }
        segments.push(Segment {
            has_payload: true,
            ..empty(is_sent, false, forward, Some(reverse))
        });
        let after = record.offset.wrapping_add(record.length.into());
        let expected = self.next[usize::from(is_sent)].replace(after);
        // Wireshark follows a stream past a gap only once that has been acknowledged.
        if expected.is_some_and(|expected| expected != record.offset) {
            let all = forward.wrapping_add(record.length);
            segments.push(empty(!is_sent, false, reverse, Some(all)));
        }
        segments
    }
}
