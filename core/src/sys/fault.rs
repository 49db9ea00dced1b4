//! The steps that a test can make fail. Without the `faults` feature, nothing is left of this.

use super::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Allocation,
    Mapping,
    Rule,
    Doorbell,
    Descriptor,
    Thread,
    /// A call on the program's kernel socket.
    Socket,
    /// It cannot fail, but the process can panic or die there.
    Other,
}

#[cfg(feature = "faults")]
pub use super::fault_switch::{before_recovery, check};

/// Called just before a step, which is not taken if this fails.
#[cfg(not(feature = "faults"))]
#[inline(always)]
pub fn check(_: Step) -> Result<()> {
    Ok(())
}

/// Called between a panic's unwinding and its recovery.
#[cfg(not(feature = "faults"))]
pub fn before_recovery() {}

/// Marks a moment at which state is halfway changed.
#[inline(always)]
pub fn pass() {
    let _: Result<()> = check(Step::Other);
}
