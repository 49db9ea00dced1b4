//! What stands for something of ours in the kernel's set.

use crate::sys::poll::{EpollEvent, Events};

/// A member's index, as the data of its kernel registration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Token(pub usize);

impl Token {
    pub const EVICTOR: Self = Self((1 << 24) - 1);
    /// Of a registration that is about to be lifted.
    pub const NOBODY: Self = Self((1 << 24) - 2);
    pub const READY_FLAG: Self = Self((1 << 24) - 3);
    /// The low 40 bits of every token. Programs always set the low half of their data, and this
    /// one is neither a descriptor nor an aligned pointer.
    const MARK: u64 = 0x5A_C3A5_9E71;
    const MARK_BITS: u32 = 40;

    #[inline]
    pub fn of(event: EpollEvent) -> Option<Self> {
        let is_token = event.u64 & ((1 << Self::MARK_BITS) - 1) == Self::MARK;
        is_token.then_some(Self((event.u64 >> Self::MARK_BITS) as usize))
    }

    pub fn is_of_member(self) -> bool {
        self.0 < Self::READY_FLAG.0
    }

    pub fn event(self, events: Events) -> EpollEvent {
        let u64 = (self.0 as u64) << Self::MARK_BITS | Self::MARK;
        EpollEvent { events, u64 }
    }

    /// The kernel registration of the member with this token.
    pub fn watch(self, events: Events) -> EpollEvent {
        self.event(events | libc::EPOLLET as Events)
    }
}
