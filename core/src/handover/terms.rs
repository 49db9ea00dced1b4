//! How long a flow with a partner waits for what.

use std::time::Duration;

/// How long bytes that are being taken back are waited for, so that they never seem to vanish.
pub(super) const RECALL_LIMIT: Duration = Duration::from_millis(50);
/// How long a caller waits for a partner to take its bytes back.
pub(super) const FLUSH_LIMIT: Duration = Duration::from_millis(250);
pub(super) const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);
/// Only a kernel that is short of memory refuses bytes that are taken back.
pub(super) const RETURN_LIMIT: Duration = Duration::from_secs(1);
/// How often a state that nothing announces the end of is looked at.
pub(super) const POLL_GAP: Duration = Duration::from_millis(1);

/// How the ways to a partner differ.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Terms {
    /// A reader that takes little from a full queue for this long has stalled. The kernel's
    /// buffers are larger, and a program may count on them.
    pub stall: Duration,
    /// For the answer to a freeze.
    pub freeze: Duration,
    /// For bytes that were taken back to leave the writer's socket, or else to reach the reader's.
    pub departure: Duration,
    pub arrival: Duration,
    pub flush: Duration,
    /// For the kernel's bytes that come before the ring's, during a give-back.
    pub gap: Duration,
    /// A writer whose freeze goes unanswered leaves its bytes with the reader. So one that is late
    /// cannot be counted on to put them where another reader finds them.
    pub may_leave_bytes: bool,
}

impl Terms {
    pub const SHARED_MEMORY: Self = Self {
        stall: Duration::from_millis(10),
        freeze: Duration::ZERO,
        departure: RECALL_LIMIT,
        arrival: Duration::ZERO,
        flush: FLUSH_LIMIT,
        gap: HAND_OVER_LIMIT,
        may_leave_bytes: false,
    };

    /// Between network namespaces the kernel's path may be slow, lossy or cut.
    pub const BRIDGE: Self = Self {
        arrival: FLUSH_LIMIT,
        ..Self::SHARED_MEMORY
    };

    /// A lost packet must not look like a stall, and the partner has to answer every give-back.
    pub const NETWORK: Self = Self {
        stall: Duration::from_millis(250),
        freeze: Duration::from_millis(500),
        departure: Duration::ZERO,
        arrival: RECALL_LIMIT,
        flush: HAND_OVER_LIMIT,
        gap: Duration::MAX,
        may_leave_bytes: true,
    };
}
