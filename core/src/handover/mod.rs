//! Borrowing and giving back, as state machines: events and `now` go in, and actions and a deadline
//! come out. Nothing here reads a clock or makes a system call.
//!
//! [`Handover`] is one end of a TCP flow, and [`SourcePhase`] one queue of a UDP socket. The socket
//! layer drives them. docs/architecture.md draws the states.

#![forbid(unsafe_code)]

mod admission;
mod backoff;
mod budget;
mod error;
mod event;
mod evidence;
mod holding;
mod inheritance;
mod neglect;
mod nic;
mod paired;
pub mod port_history;
mod release;
mod schedule;
mod select;
mod settling;
mod source;
mod stranded;
mod stream;
mod terms;
#[cfg(test)]
mod tests;

pub use admission::{Carried, Doubt, Proof, Sight};
pub use backoff::Backoff;
pub use budget::WaitBudget;
pub use error::PendingError;
pub use event::{
    Action, Actions, Count, Ending, Event, Inflow, KernelQueues, Outflow, PartnerView, Refill,
    RefillEnd, TookBack, View,
};
pub use evidence::{Evidence, Seen};
pub use holding::{Holding, JoinStep};
pub use inheritance::{Inheritance, InheritanceStep, InheritanceView};
pub use neglect::{Attention, Backlog, Neglect};
pub use release::{Refusal, Release, Retry, Unread};
pub use schedule::Schedule;
pub use select::{RingKind, Selector};
pub use source::{SourceAction, SourcePhase, SourceView};
pub use stranded::RESTART_LIMIT;
pub use stream::Handover;
