//! What a thread has learnt from its waits. It is one variable, since finding one takes a call.

use std::ptr;

use super::courtesy::Courtesy;
use super::pace::Pace;
use crate::config::Spin;

pub struct Habits {
    pub pace: Pace,
    pub courtesy: Courtesy,
}

impl Habits {
    #[inline]
    pub fn of_thread() -> &'static Self {
        thread_local! {
            static HABITS: Habits = const { Habits { pace: Pace::new(), courtesy: Courtesy::new() } };
        }
        // SAFETY: it has no destructor, and its cells keep the reference on this thread.
        unsafe { &*HABITS.with(ptr::from_ref) }
    }

    /// Whether a wait may begin with a spin that never offers its core.
    #[inline]
    pub fn may_linger(&self, spin: Spin) -> bool {
        !self.pace.spin_limit(spin).is_zero() && !self.courtesy.is_crowded()
    }
}
