//! How a partner has been answering, over all of its flows.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crate::handover::WaitBudget;
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// With this much debt, it is waited for only briefly, unless a reset would follow.
const OVERDRAWN: Duration = Duration::from_millis(400);
/// One process can pose as any number of partners, so all of a user's get this many budgets.
const BUDGETS_PER_USER: u32 = 2;

static BY_USER: PerProcess<Mutex<BTreeMap<Option<u32>, WaitBudget>>> = PerProcess::new();

pub struct Responsiveness {
    /// `None` on another host.
    user: Option<u32>,
    is_silent: AtomicBool,
    budget: Mutex<WaitBudget>,
}

impl Responsiveness {
    pub fn new(user: Option<u32>) -> Self {
        Self {
            user,
            is_silent: AtomicBool::new(false),
            budget: Mutex::default(),
        }
    }

    /// Whether it has let a request time out, and said nothing since.
    pub fn is_silent(&self) -> bool {
        self.is_silent.load(Acquire)
    }

    pub fn set_silent(&self, is_silent: bool) {
        self.is_silent.store(is_silent, Release);
    }

    pub fn is_overdrawn(&self) -> bool {
        let (now, shared) = (Moment::now(), lock(BY_USER.get()).get(&self.user).copied());
        let share = shared.unwrap_or_default().debt(now) / BUDGETS_PER_USER;
        lock(&self.budget).debt(now).max(share) >= OVERDRAWN
    }

    /// See [`WaitBudget::spend`].
    pub fn book_pause(&self, limit: Duration) -> Option<Duration> {
        let (now, mut by_user) = (Moment::now(), lock(BY_USER.get()));
        by_user.retain(|_, budget| !budget.debt(now).is_zero());
        let shared = by_user.entry(self.user).or_default();
        let is_allowed = shared.debt(now) / BUDGETS_PER_USER < limit;
        let pause = is_allowed.then(|| lock(&self.budget).spend(limit, now))??;
        shared.charge(pause, now);
        Some(pause)
    }
}
