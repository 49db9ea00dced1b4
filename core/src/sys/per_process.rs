//! State that a forked child must not inherit.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// Tells a process from its ancestors, at the cost of one load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incarnation(u32);

impl Incarnation {
    #[inline]
    pub fn current() -> Self {
        Self(FORK_DEPTH.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    /// Called in the child of a fork, while it has one thread.
    pub fn begin_next() {
        FORK_DEPTH.fetch_add(1, Ordering::Relaxed);
    }
}

/// A global that starts afresh in a forked child.
///
/// The parent's value is abandoned, not dropped: threads that the child lacks may have been
/// halfway through changing it.
pub struct PerProcess<T> {
    value: AtomicPtr<(Incarnation, T)>,
    shared_between_threads: PhantomData<T>,
}

impl<T: Default + Send> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self {
            value: AtomicPtr::new(ptr::null_mut()),
            shared_between_threads: PhantomData,
        }
    }

    pub fn get(&self) -> &T {
        loop {
            let seen = self.value.load(Ordering::Acquire);
            // SAFETY: a published value is never freed.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && owner.is_current()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Incarnation::current(), T::default())));
            let published =
                self.value
                    .compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
            if published.is_err() {
                // SAFETY: `fresh` came from `Box::into_raw` and nobody else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
