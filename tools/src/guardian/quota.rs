//! Limits that the steward's threads share: one for each user, and one for all.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use dashmap::DashMap;

/// No user but the guardian's own takes more than this share.
const SHARE: usize = 4;

pub struct Quota {
    places: usize,
    taken: AtomicUsize,
    /// By uid.
    taken_by: DashMap<u32, usize>,
    own_user: u32,
}

/// Returns to its quota when dropped.
pub struct Permit<'a>(&'a Quota, u32);

impl Quota {
    pub fn new(places: usize) -> Self {
        Self {
            places,
            taken: AtomicUsize::new(0),
            taken_by: DashMap::new(),
            own_user: rustix::process::geteuid().as_raw(),
        }
    }

    /// Other users together leave a share free too.
    pub fn take(&self, user: u32) -> Option<Permit<'_>> {
        let (all, own) = (
            self.taken.fetch_add(1, Relaxed) + 1,
            *self
                .taken_by
                .entry(user)
                .and_modify(|count| *count += 1)
                .or_insert(1),
        );
        let (place, share) = (Permit(self, user), self.places / SHARE);
        let fits = match user == self.own_user {
            true => all <= self.places,
            false => own <= share && all <= self.places - share,
        };
        fits.then_some(place)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
        self.0.taken_by.remove_if_mut(&self.1, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_a_quarter_and_other_users_three_quarters() {
        let quota = Quota::new(8);
        let take_all = |user| Vec::from_iter((0..9).map_while(|_| quota.take(user)));
        let others = [1, 2, 3, 4].map(|step| take_all(quota.own_user + step));
        assert_eq!(others.each_ref().map(Vec::len), [2, 2, 2, 0]);
        assert_eq!(take_all(quota.own_user).len(), 2);
        drop(others);
        assert_eq!(take_all(quota.own_user).len(), 8);
        assert!(quota.taken_by.is_empty());
    }
}
