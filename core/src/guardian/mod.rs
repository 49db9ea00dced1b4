//! The guardian: a process that finishes the streams of those that die, watches the host's rules,
//! and lends privileges where the operator has said so. docs/guardian.md describes it. This is the
//! program's side, and what both sides share; the other is part of `accel`.

mod blocking;
mod channel;
pub mod contact;
pub mod door;
mod guarded_socket;
pub mod introduction;
mod lease;
mod line;
pub mod message;
mod repair;
mod tuple;

pub use blocking::{ask_once, block_on};
pub use guarded_socket::{GuardedSocket, check_means, inject};
pub use lease::{Lease, find_lender, is_of_our_namespace, lender};
pub use line::{
    AWAITING_GUARDIAN, Contact, GuardianId, NO_GUARDIAN, could_start, descriptor, patience,
    present, reach, reach_any, responsive,
};
pub use repair::{
    Connection, NO_PRIVILEGE, REPAIR_REFUSED, Repair, is_in_repair, provide_for_enrolment,
};
pub use tuple::Tuple;

/// Takes up what `accel run` has left for this process.
pub fn adopt_inherited() {
    door::adopt_inherited();
    contact::adopt_named_program();
}
