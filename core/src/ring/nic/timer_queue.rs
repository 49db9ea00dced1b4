//! What a ring's TCP connections are waiting for.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::Connection;
use crate::proto::tcp::Micros;
use crate::sys::lock;

/// Connections that wait for something. Whether there are any can be asked without the lock.
#[derive(Default)]
pub(super) struct Pending(Mutex<Vec<Arc<Connection>>>, AtomicBool);

impl Pending {
    #[inline]
    pub fn push(&self, connection: &Arc<Connection>) {
        let mut all = lock(&self.0);
        all.push(Arc::clone(connection));
        self.1.store(true, Release);
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.1.load(Acquire)
    }

    #[inline]
    pub fn pop(&self) -> Option<Arc<Connection>> {
        let mut all = self.has_any().then(|| lock(&self.0))?;
        self.1.store(all.len() > 1, Release);
        all.pop()
    }
}

/// No other lock is taken while one of these is held.
#[derive(Default)]
pub(super) struct TimerQueue {
    /// Those that the present batch has had segments for. The ring is locked meanwhile.
    pub ready: Pending,
    /// Every running connection, by its time and its address.
    alarms: Mutex<BTreeMap<(Micros, usize), Arc<Connection>>>,
    pub endings: Pending,
}

impl TimerQueue {
    pub fn move_alarm(&self, old: Option<Micros>, new: Micros, connection: &Arc<Connection>) {
        old.inspect(|&old| self.cancel(old, connection));
        let key = (new, Arc::as_ptr(connection).addr());
        lock(&self.alarms).insert(key, Arc::clone(connection));
    }

    pub fn cancel(&self, alarm: Micros, connection: &Arc<Connection>) {
        lock(&self.alarms).remove(&(alarm, Arc::as_ptr(connection).addr()));
    }

    pub fn due_by(&self, time: Micros) -> Vec<Arc<Connection>> {
        let alarms = lock(&self.alarms);
        let due = alarms.range(..=(time, usize::MAX));
        due.map(|(_, connection)| Arc::clone(connection)).collect()
    }

    pub fn first(&self) -> Option<Arc<Connection>> {
        lock(&self.alarms).values().next().cloned()
    }

    pub fn has_connections(&self) -> bool {
        !lock(&self.alarms).is_empty()
    }
}
