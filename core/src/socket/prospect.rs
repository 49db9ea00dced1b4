//! The notice that a socket has got a link, for threads that wait on its kernel socket alone.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::shm::Doorbell;
use crate::sys::lock;

#[derive(Default)]
pub struct Prospect {
    has_come: AtomicBool,
    /// Their doorbells.
    sleepers: Mutex<Vec<usize>>,
}

impl Prospect {
    #[inline]
    pub fn has_come(&self) -> bool {
        self.has_come.load(SeqCst)
    }

    /// [`Self::has_come`] has to be asked afterwards.
    pub fn add_sleeper(&self, doorbell: &Doorbell) {
        let mut sleepers = lock(&self.sleepers);
        if !sleepers.contains(&doorbell.number()) {
            sleepers.push(doorbell.number());
        }
    }

    pub(super) fn announce(&self) {
        self.has_come.store(true, SeqCst);
        lock(&self.sleepers).drain(..).for_each(Doorbell::ring_own);
    }
}
