//! Why a pairing fails, and when it is tried again.

use super::proof::Role;
use crate::handover::{Refusal, Retry};
use crate::stats::Reason;
use crate::sys::Errno;

/// Another flow's pairing is in the way.
pub const BUSY: Refusal = Refusal::new(Reason::Pairing, Retry::Soon);

/// An attempt can cost a queue pair.
pub fn failure(reason: Reason) -> Refusal {
    Refusal::new(reason, Retry::MuchLater)
}

/// The peer was silent or had another key. Listening is cheap, and has to go on for calls to meet
/// it.
pub fn peer_failure(role: Role, reason: Reason) -> Refusal {
    match role {
        Role::Listener => Refusal::new(reason, Retry::Later),
        Role::Caller => failure(reason),
    }
}

pub fn failed(step: &'static str) -> impl Fn(Errno) -> Refusal {
    move |error| {
        log::info!("rdma: cannot {step}: {error}");
        match error {
            Errno::NODEV | Errno::ADDRNOTAVAIL | Errno::NOENT => failure(Reason::NoRdmaDevice),
            Errno::NOMEM | Errno::MFILE | Errno::NFILE => failure(Reason::OutOfResources),
            // Another flow from the same port is being paired.
            Errno::ADDRINUSE => BUSY,
            _ => failure(Reason::RdmaFailed),
        }
    }
}
