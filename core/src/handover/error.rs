//! The error that a socket owes the program, and that the kernel socket does not have.

use crate::sys::Errno;

/// Sends, receives, waits and SO_ERROR all see it, and the first to report it clears it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PendingError {
    #[default]
    None,
    /// A call of ours has used it up, or we have ended the connection.
    Held(Errno),
    /// The same, but a fork has copied it, and the other process may have reported it.
    Shared(Errno),
    /// The peer died with bytes unread, which Linux answers with a reset. Ours reached its socket
    /// only after the FIN, so the kernel will report that reset as EPIPE, and as a clean end.
    LateReset,
}

impl PendingError {
    #[inline]
    pub fn is_none(self) -> bool {
        matches!(self, Self::None)
    }

    pub fn held(self) -> Option<Errno> {
        match self {
            Self::Held(error) | Self::Shared(error) => Some(error),
            Self::None | Self::LateReset => None,
        }
    }
}
