//! An `Option<&'static T>` that threads share without a lock.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub struct AtomicRef<T: 'static>(AtomicPtr<T>, PhantomData<&'static T>);

impl<T> AtomicRef<T> {
    pub const fn none() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: only such references are stored.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn set(&self, value: Option<&'static T>) {
        let pointer = value.map_or(ptr::null(), ptr::from_ref);
        self.0.store(pointer.cast_mut(), Release);
    }

    /// Stores `value` for good, unless there is one already.
    pub fn fill(&self, value: Box<T>) {
        let fresh = Box::into_raw(value);
        let stored = (self.0).compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire);
        if stored.is_err() {
            // SAFETY: it came from `Box::into_raw`, and nobody else has seen it.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}
