//! Turns the words of a stats file into a process. Any word may hold any value.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::ops::Range;
use std::slice::ChunksExact;

use sockaccel_core::proto::Protocol;
use sockaccel_core::stats::directory::FileId;
use sockaccel_core::stats::format::{self, header, kind, record};
use sockaccel_core::stats::{Path, Reason, Summary};

use super::snapshot::{
    ClosedRings, ClosedSockets, Counters, Group, Member, Outcome, Process, Ring, Sink, Socket,
    SteeringRule, WaitSet,
};

/// Stands for a code that a newer library added.
const UNKNOWN: &str = "unknown";
pub const UNKNOWN_REASON: &str = "a reason that this version of accel does not know";

/// Each socket's descriptor, by the number that sinks and memberships name it by.
type Descriptors = HashMap<u64, i32>;

/// Each record has at least the words before its counters.
pub fn process(head: &[u64], records: ChunksExact<'_, u64>) -> Process {
    let of_kind = |kind| (records.clone()).filter(move |words| words[record::KIND] == kind);
    let numbered = |it: &[u64]| (it[record::SOCKET_NUMBER], it[record::SOCKET_FD] as i32);
    let descriptors = of_kind(kind::SOCKET).map(numbered).collect();
    let mut sockets: Vec<_> = of_kind(kind::SOCKET).map(socket).collect();
    sockets.sort_by_key(|socket| socket.fd);
    let mut rules = rules_by_ring(of_kind(kind::SINK), &descriptors);
    let log_level = format::decode_log_level(head[header::LOG_LEVEL]);
    Process {
        pid: head[header::PID] as u32,
        command: format::decode_text(&head[header::COMMAND]),
        hostname: format::decode_text(&head[header::HOSTNAME]),
        program: FileId::decode(&head[header::PROGRAM]).unwrap_or_default(),
        nonce: head[header::NONCE],
        counters: Counters::new(&head[header::PROCESS_COUNTERS]),
        unlisted: head[header::UNLISTED],
        closed: ClosedSockets {
            sockets: head[header::CLOSED_SOCKETS],
            counters: Counters::new(&head[header::CLOSED_SOCKET_COUNTERS]),
        },
        closed_rings: ClosedRings {
            rings: head[header::CLOSED_RINGS],
            counters: Counters::new(&head[header::CLOSED_RING_COUNTERS]),
        },
        sockets,
        rings: (of_kind(kind::RING))
            .map(|words| ring(words, rules.remove(&words[record::SERIAL])))
            .collect(),
        wait_sets: of_kind(kind::WAIT_SET).map(wait_set).collect(),
        groups: groups(of_kind(kind::MEMBERSHIP), &descriptors),
        log_level: log_level.map(|level| level.as_str().to_lowercase()),
        tallies: (of_kind(kind::TALLY))
            .map(|words| (words[record::TALLY_SOCKETS], socket(words)))
            .collect(),
        ..Process::default()
    }
}

fn address(words: &[u64], positions: Range<usize>) -> Option<SocketAddr> {
    format::decode_address(words.get(positions)?)
}

fn path_name(code: u16) -> &'static str {
    Path::from_code(code).map_or(UNKNOWN, Path::name)
}

fn protocol_name(word: u64) -> &'static str {
    Protocol::from_code(word as u16).map_or(UNKNOWN, Protocol::name)
}

fn socket(words: &[u64]) -> Socket {
    let (path, reason) = format::decode_route(Summary(words).route());
    let cause = format::decode_cause(words, reason);
    let reason = (reason != 0).then(|| Reason::from_code(reason));
    let (last_path, last_reason) = format::decode_route(Summary(words).outcome());
    Socket {
        id: words[record::SERIAL],
        fd: words[record::SOCKET_FD] as i32,
        protocol: protocol_name(words[record::SOCKET_PROTOCOL]),
        local: address(words, record::SOCKET_LOCAL),
        peer: address(words, record::SOCKET_PEER),
        path: path_name(path),
        reason: reason.map(|known| known.map_or(UNKNOWN_REASON, Reason::text)),
        reason_code: reason.map(|known| known.map_or(UNKNOWN, Reason::name)),
        cause,
        receive_queue: words[record::SOCKET_RECEIVE_QUEUE],
        send_queue: words[record::SOCKET_SEND_QUEUE],
        counters: Counters::new(&words[record::COUNTERS..]),
        advice: reason.flatten().and_then(Reason::advice),
        outcome: Outcome {
            ring: (last_path != Path::Kernel as u16).then(|| path_name(last_path)),
            reason: Reason::from_code(last_reason),
            cause: format::decode_cause(words, last_reason),
        },
    }
}

fn ring(words: &[u64], rules: Option<BTreeMap<u64, SteeringRule>>) -> Ring {
    let (path, _) = format::decode_route(words[record::ROUTE]);
    Ring {
        id: words[record::SERIAL],
        path: path_name(path),
        partner_pid: Some(words[record::RING_PARTNER_PID] as u32).filter(|&pid| pid != 0),
        interface: Some(format::decode_text(&words[record::RING_INTERFACE]))
            .filter(|name| !name.is_empty()),
        counters: Counters::new(&words[record::COUNTERS..]),
        steering_rules: rules.unwrap_or_default().into_values().collect(),
    }
}

fn wait_set(words: &[u64]) -> WaitSet {
    WaitSet {
        id: words[record::SERIAL],
        fd: words[record::WAIT_SET_FD] as i32,
        members: words[record::WAIT_SET_MEMBERS],
        counters: Counters::new(&words[record::COUNTERS..]),
    }
}

/// By the ring's serial, and then by tag.
fn rules_by_ring<'a>(
    sinks: impl Iterator<Item = &'a [u64]>,
    descriptors: &Descriptors,
) -> HashMap<u64, BTreeMap<u64, SteeringRule>> {
    let mut rings: HashMap<_, BTreeMap<_, _>> = HashMap::new();
    for words in sinks {
        let rules = rings.entry(words[record::SINK_RING]).or_default();
        let tag = words[record::SINK_TAG];
        let rule = rules.entry(tag).or_insert(SteeringRule {
            tag,
            protocol: protocol_name(words[record::SINK_PROTOCOL]),
            local: address(words, record::SINK_LOCAL),
            peer: address(words, record::SINK_REMOTE),
            sinks: Vec::new(),
        });
        rule.sinks.push(Sink {
            fd: descriptors.get(&words[record::OWNER]).copied(),
            local: address(words, record::SINK_LOCAL),
            peer: address(words, record::SINK_REMOTE),
        });
    }
    rings
}

fn groups<'a>(
    memberships: impl Iterator<Item = &'a [u64]>,
    descriptors: &Descriptors,
) -> Vec<Group> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for words in memberships {
        if let Some(group) = address(words, record::MEMBERSHIP_GROUP)
            && let Some(&fd) = descriptors.get(&words[record::OWNER])
        {
            let source = address(words, record::MEMBERSHIP_SOURCE).map(|source| source.ip());
            (groups.entry(group.ip()).or_default()).push(Member { fd, source });
        }
    }
    let sorted = |(group, mut members): (_, Vec<Member>)| {
        members.sort_by_key(|member| (member.fd, member.source));
        Group { group, members }
    };
    groups.into_iter().map(sorted).collect()
}
