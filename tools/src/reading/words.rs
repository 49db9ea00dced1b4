//! What people are shown for a process, a ring, a flow and their troubles.

use std::net::SocketAddr;

use sockaccel_core::stats::{Counter, RingCounter};

use super::snapshot::{Counters, Process, Ring, Socket};
use crate::page::counted;

pub fn name_of(process: &Process) -> String {
    format!("{} (pid {})", process.command.escape_debug(), process.pid)
}

pub fn ring_name(ring: &Ring) -> String {
    let partner = ring.partner_pid.map(|pid| format!(" with pid {pid}"));
    let interface = (ring.interface.as_ref()).map(|name| format!(" on {}", name.escape_debug()));
    let place = partner.or(interface).unwrap_or_default();
    format!("{} ring{place}", ring.path)
}

pub fn flow(socket: &Socket) -> String {
    flow_of(socket.protocol, socket.local, socket.peer)
}

pub fn flow_of(protocol: &str, local: Option<SocketAddr>, peer: Option<SocketAddr>) -> String {
    let local = local.map(|local| format!(" {local}")).unwrap_or_default();
    match peer {
        Some(peer) => format!("{protocol}{local} to {peer}"),
        None => format!("{protocol}{local}"),
    }
}

/// Why it is on the kernel, if it is.
pub fn why(socket: &Socket) -> Option<String> {
    let reason = with_cause(socket.reason?, socket.cause.as_deref());
    Some(format!("why: {reason}"))
}

pub fn with_cause(reason: &str, cause: Option<&str>) -> String {
    cause.map_or(reason.into(), |cause| {
        format!("{reason} ({})", cause.escape_debug())
    })
}

pub fn drops<C: Counter>(counters: &Counters<C>) -> Option<String> {
    let causes: Vec<_> = (counters.drops().filter(|&(_, count)| count > 0))
        .map(|(cause, count)| format!("{count} dropped ({})", cause.replace('_', " ")))
        .collect();
    (!causes.is_empty()).then(|| causes.join(", "))
}

/// The drops, and each completion error in words.
pub fn ring_troubles(counters: &Counters<RingCounter>) -> Option<String> {
    let errors = RingCounter::ALL.iter().filter_map(|&counter| {
        let count = Some(counters.get(counter)).filter(|&count| count > 0)?;
        let words = counter.error()?;
        Some(format!("{} ({words})", counted(count, "completion error")))
    });
    let troubles: Vec<_> = drops(counters).into_iter().chain(errors).collect();
    (!troubles.is_empty()).then(|| troubles.join(", "))
}
