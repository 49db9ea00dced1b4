//! A limit that threads share.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub struct Quota {
    left: AtomicUsize,
}

/// Returns to its quota when dropped.
pub struct Place<'a>(&'a Quota);

impl Quota {
    pub fn new(places: usize) -> Self {
        Self {
            left: places.into(),
        }
    }

    pub fn take(&self) -> Option<Place<'_>> {
        let taken = (self.left).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        taken.ok().map(|_| Place(self))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.left.fetch_add(1, Relaxed);
    }
}
