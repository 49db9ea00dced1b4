//! The host's rules for packets. A ring carries only what the kernel has just carried, and that has
//! to be shown again when they change. docs/host-rules.md describes it.

mod answers;
mod examiner;
mod pass;
mod watch;

pub use answers::{expects_answers, take_answered};
pub use examiner::{Examiner, Marks, NOT_ADMITTED, PROOF_BEGUN, RULES_CHANGED};
pub use pass::{Inquiry, Pass, UNSEEN_LIFETIME, close_taps};
pub use watch::{
    Rules, changes, descriptors, follow_introducer, follow_privileges, generation, look, patience,
    rules, sight, sight_of, stop,
};
