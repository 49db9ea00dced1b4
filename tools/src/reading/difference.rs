//! What has changed between two readings of a process.

use std::collections::HashMap;

use sockaccel_core::stats::Counter;

use super::snapshot::{Counters, Process};

/// A process that is new since `earlier` counts from its start.
pub fn changes(later: &[Process], earlier: &[Process]) -> Vec<Process> {
    let key = |process: &Process| (process.pid, process.file);
    let earlier: HashMap<_, _> = earlier.iter().map(|old| (key(old), old)).collect();
    let mut changes = later.to_vec();
    for process in &mut changes {
        if let Some(old) = earlier.get(&key(process)) {
            process.subtract(old);
        }
    }
    changes
}

/// What has closed since has taken its earlier counts into `closed`, so they come out of that.
fn subtract_each<'a, C: Counter>(
    later: impl Iterator<Item = (u64, &'a mut Counters<C>)>,
    earlier: impl Iterator<Item = (u64, &'a Counters<C>)>,
    closed: &mut Counters<C>,
) {
    let mut open: HashMap<_, _> = later.collect();
    for (id, old) in earlier {
        open.remove(&id).unwrap_or(closed).subtract(old);
    }
}

impl Process {
    pub(super) fn subtract(&mut self, old: &Self) {
        self.counters.subtract(&old.counters);
        self.closed.sockets = self.closed.sockets.saturating_sub(old.closed.sockets);
        self.closed.counters.subtract(&old.closed.counters);
        self.closed_rings.rings = (self.closed_rings.rings).saturating_sub(old.closed_rings.rings);
        (self.closed_rings.counters).subtract(&old.closed_rings.counters);
        subtract_each(
            (self.sockets.iter_mut()).map(|socket| (socket.id, &mut socket.counters)),
            (old.sockets.iter()).map(|socket| (socket.id, &socket.counters)),
            &mut self.closed.counters,
        );
        subtract_each(
            (self.rings.iter_mut()).map(|ring| (ring.id, &mut ring.counters)),
            old.rings.iter().map(|ring| (ring.id, &ring.counters)),
            &mut self.closed_rings.counters,
        );
        subtract_each(
            (self.wait_sets.iter_mut()).map(|set| (set.id, &mut set.counters)),
            old.wait_sets.iter().map(|set| (set.id, &set.counters)),
            &mut Counters::default(),
        );
    }

    /// Turns changes over `seconds` into rates. One that is not zero stays so, or a rare drop
    /// would be hidden.
    pub fn per_second(&mut self, seconds: f64) {
        let rate = |count: u64| ((count as f64 / seconds).round() as u64).max(count.min(1));
        self.counters.change_each(rate);
        self.closed.sockets = rate(self.closed.sockets);
        self.closed.counters.change_each(rate);
        self.closed_rings.rings = rate(self.closed_rings.rings);
        self.closed_rings.counters.change_each(rate);
        (self.sockets.iter_mut()).for_each(|socket| socket.counters.change_each(rate));
        (self.rings.iter_mut()).for_each(|ring| ring.counters.change_each(rate));
        (self.wait_sets.iter_mut()).for_each(|set| set.counters.change_each(rate));
    }
}

#[cfg(test)]
mod tests {
    use sockaccel_core::stats::ProcessCounter::{Sleeps, SpinHits};

    use super::*;

    #[test]
    fn a_rate_is_rounded_but_never_to_zero() {
        let mut process = Process {
            counters: Counters::new(&[1004, 1]),
            ..Process::default()
        };
        process.per_second(10.0);
        assert_eq!(
            [SpinHits, Sleeps].map(|counter| process.counters.get(counter)),
            [100, 1]
        );
        assert_eq!(process.closed.sockets, 0);
    }
}
