//! What a thread has learnt from its waits.

use super::spin_budget::SpinBudget;
use super::yield_policy::YieldPolicy;
use crate::config::Spin;
use crate::sys::hook_guard::HookGuard;
use crate::sys::thread_variable::thread_state;

pub struct ThreadWaitState {
    pub budget: SpinBudget,
    pub yielding: YieldPolicy,
}

thread_state!(sockaccel_wait_state: ThreadWaitState = ThreadWaitState {
    budget: SpinBudget::new(),
    yielding: YieldPolicy::new(),
});

impl ThreadWaitState {
    #[inline]
    pub fn of(guard: &HookGuard) -> &Self {
        sockaccel_wait_state(guard)
    }

    /// Whether a wait may begin with a spin that never yields.
    #[inline]
    pub fn may_spin_locked(&self, spin: Spin) -> bool {
        !self.budget.spin_limit(spin).is_zero() && !self.yielding.is_crowded()
    }
}
