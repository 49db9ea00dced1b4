//! The **inner** sets of a wait: those that it polls, and those nested in them or in its own set.
//!
//! The wait watches their rings and keeps their ready flags up to date. What it reports of them
//! comes from the kernel.

use super::control;
use super::set::{EpollSet, InnerSets, MOST_LEVELS};
use crate::fd::{Handle, Locked};
use crate::ring::AnyRing;
use crate::shm::Doorbell;
use crate::socket::Rings;
use crate::wait::Enrolment;

#[derive(Clone, Copy, Default)]
pub struct Look {
    pub has_members: bool,
    /// The kernel has to be asked again.
    pub has_news: bool,
}

/// Passes each of `sets`, and each set below them, to `visit`, which gives the lock back.
fn walk(
    sets: &[Handle<EpollSet>],
    levels: usize,
    visit: &mut impl FnMut(Locked<EpollSet>) -> Option<Locked<EpollSet>>,
) {
    for set in sets.iter().filter(|_| levels > 0) {
        let inner = set.lock().and_then(&mut *visit).map(|set| set.inner_sets());
        walk(&inner.unwrap_or_default(), levels - 1, visit);
    }
}

/// Call it with no lock held, before the kernel is asked.
#[inline(never)]
pub fn look(sets: &[Handle<EpollSet>]) -> Look {
    let mut look = Look::default();
    walk(sets, MOST_LEVELS, &mut |mut set| {
        let handle = set.handle();
        if set.is_unsettled() {
            control::review_users(set);
            set = handle.lock()?;
        }
        if set.rings().any(AnyRing::needs_dispatch) {
            let rings: Rings = set.rings().cloned().collect();
            drop(set);
            for ring in rings.iter().filter(|ring| ring.needs_dispatch()) {
                look.has_news |= ring.dispatch();
            }
            set = handle.lock()?;
        }
        look.has_members |= set.has_members();
        let has_news = set.update_flag();
        look.has_news |= has_news != Ok(false);
        if has_news.is_err() {
            control::withdraw_members(set);
            set = handle.lock()?;
        }
        Some(set)
    });
    look
}

/// A thread's place among the sleepers of its inner sets.
pub struct InnerSleep<'a> {
    sets: InnerSets,
    doorbell: Option<&'a Doorbell>,
    pub may_sleep: bool,
}

impl<'a> InnerSleep<'a> {
    /// Arms every member, ready or not: an outer set may want the next edge.
    pub fn prepare(sets: &[Handle<EpollSet>], enrolment: &mut Enrolment<'a>) -> Self {
        let mut sleep = Self {
            sets: InnerSets::new(),
            doorbell: enrolment.doorbell(),
            may_sleep: true,
        };
        let Some(doorbell) = sleep.doorbell else {
            return sleep;
        };
        walk(sets, MOST_LEVELS, &mut |set| {
            let (handle, slot) = (set.handle(), set.slot);
            let rings: Rings = set.rings().cloned().collect();
            drop(set);
            enrolment.add(&rings, slot);
            let mut set = handle.lock()?;
            sleep.sets.push(handle);
            set.add_outer_sleeper(doorbell);
            sleep.may_sleep &= set.update_flag() == Ok(false)
                && set.rings().eq(&rings)
                && !set.has_announcements();
            Some(set)
        });
        sleep
    }
}

impl Drop for InnerSleep<'_> {
    #[inline]
    fn drop(&mut self) {
        for set in &self.sets {
            if let (Some(mut set), Some(doorbell)) = (set.lock(), self.doorbell) {
                set.remove_outer_sleeper(doorbell);
            }
        }
    }
}
