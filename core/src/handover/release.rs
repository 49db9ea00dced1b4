//! Why a flow is not borrowed, and for how long.

use crate::stats::Reason;

/// When a borrow is tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Retry {
    /// The obstacle passes by itself.
    Soon,
    /// After a back-off.
    Later,
    /// After a long one, since finding out was costly.
    MuchLater,
    /// Never on this ring.
    NextRing,
    Never,
}

/// The reason is only shown. What happens next is up to `retry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub reason: Reason,
    pub retry: Retry,
}

impl Refusal {
    pub const fn new(reason: Reason, retry: Retry) -> Self {
        Self { reason, retry }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::new(reason, Retry::Later)
    }
}
