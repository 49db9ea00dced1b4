//! Why a flow is refused or given back, and for how long.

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
    /// A step of the borrow has yet to finish.
    pub const STARTING: Self = Self::new(Reason::RingStarting, Retry::Soon);

    pub const fn new(reason: Reason, retry: Retry) -> Self {
        Self { reason, retry }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::new(reason, Retry::Later)
    }
}

/// What becomes of bytes that are unread on the ring. A later give-back can only move down the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Unread {
    /// Later receives find them, on the ring or on the kernel socket.
    Keep,
    /// The caller needs them on the kernel socket. If the partner is late, they are kept.
    Flush,
    /// The socket is about to take no more. If the partner is late, they are put out of its reach.
    Claim,
    /// This process is letting go of the socket, which another holder may read.
    Leave,
    /// Another reader may look for them on the kernel socket. They get there when the partner
    /// answers, however late, or by a refill if it is dead.
    HandOver,
    /// The last descriptor is closing. As on Linux, any such bytes reset the connection.
    Close,
    /// Nobody wants them, and the caller sees to the connection.
    Discard,
    /// They cannot be delivered, so the connection is reset now.
    Reset,
}

/// The argument of a give-back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Release {
    pub reason: Reason,
    pub retry: Retry,
    pub unread: Unread,
}

impl Release {
    /// Until the flow is busy again.
    pub const fn for_now(reason: Reason, unread: Unread) -> Self {
        let retry = Retry::Later;
        Self {
            reason,
            retry,
            unread,
        }
    }

    pub const fn for_good(reason: Reason, unread: Unread) -> Self {
        Self {
            retry: Retry::Never,
            ..Self::for_now(reason, unread)
        }
    }

    pub fn refusal(self) -> Refusal {
        Refusal::new(self.reason, self.retry)
    }
}

impl From<Refusal> for Release {
    fn from(Refusal { reason, retry }: Refusal) -> Self {
        Self {
            retry,
            ..Self::for_now(reason, Unread::Keep)
        }
    }
}
