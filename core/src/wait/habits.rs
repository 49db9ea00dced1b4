//! What a thread has learnt from its waits.

use std::mem::MaybeUninit;

use super::courtesy::Courtesy;
use super::pace::Pace;
use crate::config::Spin;
use crate::sys::thread_variable::thread_variable;

pub struct Habits {
    pub pace: Pace,
    pub courtesy: Courtesy,
}

// The flag says whether they have been set.
thread_variable!(sockaccel_habits: (bool, MaybeUninit<Habits>));

impl Habits {
    #[inline]
    pub fn of_thread() -> &'static Self {
        let variable = sockaccel_habits();
        // SAFETY: only this thread uses it, inside a guard section, and its cells keep the
        // reference here. It is written only before the first reference is made.
        unsafe {
            if !(*variable).0 {
                let (pace, courtesy) = (Pace::new(), Courtesy::new());
                variable.write((true, MaybeUninit::new(Self { pace, courtesy })));
            }
            (*variable).1.assume_init_ref()
        }
    }

    /// Whether a wait may begin with a spin that never offers its core.
    #[inline]
    pub fn may_linger(&self, spin: Spin) -> bool {
        !self.pace.spin_limit(spin).is_zero() && !self.courtesy.is_crowded()
    }
}
