//! What a ring's TCP connections are waiting for.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::Connection;
use crate::proto::tcp::Micros;
use crate::sys::lock;

/// No other lock is taken while one of these is held.
#[derive(Default)]
pub(super) struct TimerQueue {
    /// Those that the present batch has had segments for.
    ready: Mutex<Vec<Arc<Connection>>>,
    has_ready: AtomicBool,
    /// Every running connection, by its time and its address.
    alarms: Mutex<BTreeMap<(Micros, usize), Arc<Connection>>>,
    endings: Mutex<Vec<Arc<Connection>>>,
    has_endings: AtomicBool,
}

impl TimerQueue {
    /// The ring is locked from here until they have all been taken.
    #[inline]
    pub fn mark_ready(&self, connection: &Arc<Connection>) {
        lock(&self.ready).push(Arc::clone(connection));
        self.has_ready.store(true, Relaxed);
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        self.has_ready.load(Relaxed)
    }

    #[inline]
    pub fn take_ready(&self) -> Option<Arc<Connection>> {
        let mut ready = self.has_ready().then(|| lock(&self.ready))?;
        self.has_ready.store(ready.len() > 1, Relaxed);
        ready.pop()
    }

    pub fn move_alarm(&self, old: Option<Micros>, new: Micros, connection: &Arc<Connection>) {
        old.inspect(|&old| self.cancel(old, connection));
        lock(&self.alarms).insert(
            (new, Arc::as_ptr(connection).addr()),
            Arc::clone(connection),
        );
    }

    pub fn cancel(&self, alarm: Micros, connection: &Arc<Connection>) {
        lock(&self.alarms).remove(&(alarm, Arc::as_ptr(connection).addr()));
    }

    pub fn due_by(&self, time: Micros) -> Vec<Arc<Connection>> {
        let alarms = lock(&self.alarms);
        let due = alarms.range(..=(time, usize::MAX));
        due.map(|(_, connection)| Arc::clone(connection)).collect()
    }

    pub fn has_connections(&self) -> bool {
        !lock(&self.alarms).is_empty()
    }

    pub fn note_ending(&self, connection: Arc<Connection>) {
        let mut endings = lock(&self.endings);
        endings.push(connection);
        self.has_endings.store(true, Release);
    }

    #[inline]
    pub fn has_endings(&self) -> bool {
        self.has_endings.load(Acquire)
    }

    pub fn take_ending(&self) -> Option<Arc<Connection>> {
        let mut endings = lock(&self.endings);
        self.has_endings.store(endings.len() > 1, Release);
        endings.pop()
    }
}
