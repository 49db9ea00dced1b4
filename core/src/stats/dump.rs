//! The text that a process appends to ACCEL_STATS_FILE when it ends.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::format::{decode_address, decode_cause, decode_route, header, kind, record};
use super::store::Store;
use super::{
    Counter, Path, ProcessCounter, Reason, RingCounter, SocketCounter, Summary, WaitCounter,
};
use crate::config;
use crate::proto::Protocol;
use crate::sys::program::exec_name;

pub(super) fn write_if_wanted(store: &Store) {
    if let Some(file) = &config::current().stats_file
        && let Err(error) = config::append_to_file(file, text(store).as_bytes())
    {
        log::warn!("cannot write the counters to {file:?}: {error}");
    }
}

fn text(store: &Store) -> String {
    let head = copy(store.header());
    let mut text = format!(
        "process pid={} command={:?}{}\n",
        head[header::PID],
        String::from_utf8_lossy(exec_name()),
        counters::<ProcessCounter>(&head[header::PROCESS_COUNTERS]),
    );
    let in_use = (store.records()).filter(|words| words[record::KIND].load(Relaxed) != kind::FREE);
    text.extend(in_use.filter_map(|words| line(&copy(words))));
    if let rings @ 1.. = head[header::CLOSED_RINGS] {
        let counters = counters::<RingCounter>(&head[header::CLOSED_RING_COUNTERS]);
        text += &format!("closed_rings rings={rings}{counters}\n");
    }
    text
}

fn copy(words: &[AtomicU64]) -> Vec<u64> {
    words.iter().map(|word| word.load(Relaxed)).collect()
}

fn line(words: &[u64]) -> Option<String> {
    let values = &words[record::COUNTERS..];
    let outcome = || {
        let outcome = Summary(words).outcome();
        let cause = decode_cause(words, decode_route(outcome).1);
        let cause = cause.map_or(String::new(), |cause| format!(" cause={cause:?}"));
        route(outcome) + &cause + &counters::<SocketCounter>(values)
    };
    let line = match words[record::KIND] {
        kind::SOCKET => {
            let protocol = Protocol::from_code(words[record::SOCKET_PROTOCOL] as u16)?.name();
            let mut line = format!("socket fd={} protocol={protocol}", words[record::SOCKET_FD]);
            for (key, positions) in [
                ("local", record::SOCKET_LOCAL),
                ("peer", record::SOCKET_PEER),
            ] {
                line.extend(decode_address(&words[positions]).map(|end| format!(" {key}={end}")));
            }
            line + &outcome()
        }
        kind::TALLY => format!("closed sockets={}", words[record::TALLY_SOCKETS]) + &outcome(),
        kind::RING => {
            let route = route(words[record::ROUTE]);
            format!("ring{route}{}", counters::<RingCounter>(values))
        }
        kind::WAIT_SET => {
            let fd = words[record::WAIT_SET_FD];
            format!("epoll fd={fd}{}", counters::<WaitCounter>(values))
        }
        _ => return None,
    };
    Some(line + "\n")
}

fn route(word: u64) -> String {
    let (path, reason) = decode_route(word);
    let path = Path::from_code(path).map(|path| format!(" path={}", path.name()));
    let reason = Reason::from_code(reason).map(|reason| format!(" reason={}", reason.name()));
    path.into_iter().chain(reason).collect()
}

/// Those that are not zero.
fn counters<C: Counter>(values: &[u64]) -> String {
    let counted = C::ALL.iter().zip(values).filter(|(_, value)| **value != 0);
    counted
        .map(|(counter, value)| format!(" {}={value}", counter.name()))
        .collect()
}
