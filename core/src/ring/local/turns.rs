//! A pairing holds a descriptor, so only a few wait for their peers at once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::sys::clock::Moment;
use crate::sys::lock;

const MOST_WAITING: usize = 64;
/// After this long a pairing makes way for a newer one.
pub(super) const TURN: Duration = Duration::from_secs(1);

/// Oldest first, each with the time when it started. One is ended by setting it to its default.
#[derive(Default)]
pub(super) struct Turns<T>(Mutex<VecDeque<(Moment, Weak<Mutex<T>>)>>);

impl<T: Default> Turns<T> {
    /// Enters a pairing, if there is room or an old one can be ended.
    pub fn take(&self, step: &Arc<Mutex<T>>) -> bool {
        let mut waiting = lock(&self.0);
        waiting.retain(|(_, step)| step.strong_count() > 0);
        if waiting.len() >= MOST_WAITING {
            if waiting[0].0.elapsed() < TURN {
                return false;
            }
            if let Some(oldest) = waiting.pop_front().and_then(|(_, step)| step.upgrade()) {
                *lock(&oldest) = T::default();
            }
        }
        waiting.push_back((Moment::now(), Arc::downgrade(step)));
        true
    }
}
