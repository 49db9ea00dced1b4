//! The rdma ring: TCP flows between two accelerated processes on different hosts, over a
//! reliable-connected queue pair.
//!
//! A channel's queues are shared only with the guardian, and `flow` stands in for the partner.
//! `message`, `flow`, `session`, `last_words` and `proof` do no I/O.

#[allow(unsafe_code)]
mod bindings;
mod control;
#[allow(unsafe_code)]
mod endpoint;
mod enrolled_queues;
mod enrolment;
mod exit;
mod flow;
mod joining;
mod keeper;
mod last_words;
mod ledger;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod manager;
mod message;
mod pairing;
pub(crate) mod probe;
mod proof;
mod refusal;
mod remote;
mod rendezvous;
mod ring;
mod session;
#[cfg(all(test, not(loom)))]
#[allow(unsafe_code)]
mod tests;
#[allow(unsafe_code)]
mod wire;

pub use enrolled_queues::EnrolledQueues;
pub use exit::drain_on_exit;
pub use ledger::ControlLedger;
pub use pairing::{Pairing, is_on};
pub use remote::{RdmaChannel, Remote};
pub use ring::RdmaRing;
