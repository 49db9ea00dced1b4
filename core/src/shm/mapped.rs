//! Structures of atomics that lie in mappings of their own.

use std::marker::PhantomData;
use std::ops::Deref;

use super::mailbox::Mailbox;
use crate::sys::Result;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::PrivateFd;
use crate::sys::robust_futex::RobustFutexes;

/// What the two processes of a local ring share, indexed by side.
#[repr(C)]
pub struct RingMemory {
    pub futexes: RobustFutexes,
    pub mailboxes: [Mailbox; 2],
}

/// It is made only for a `T` that is all atomics.
pub struct Mapped<T>(Mapping, PhantomData<T>);

impl RingMemory {
    pub fn map(file: &PrivateFd) -> Result<Mapped<Self>> {
        let memory = Mapping::sealed(file, Mapped::<Self>::BYTES)?;
        memory.make_first_page_private()?;
        Ok(Mapped(memory, PhantomData))
    }
}

impl Mapped<Mailbox> {
    pub fn private() -> Result<Self> {
        Ok(Self(Mapping::private(Self::BYTES)?, PhantomData))
    }
}

impl<T> Mapped<T> {
    pub const BYTES: usize = size_of::<T>().next_multiple_of(PAGE);
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is large enough and lives as long as we, and any bits make atomics.
        unsafe { self.0.start().cast().as_ref() }
    }
}
