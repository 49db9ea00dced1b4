//! Steering rules that are slow to change, and so never change under the ring's lock.
//!
//! A sink is attached before its rule is installed, and detached after that is removed. Where
//! nobody needs to wait for a change, the service thread makes it, one in each of its rounds.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::Obstacle;
use super::device::RuleTable;
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::ring::FlowTag;
use crate::service;
use crate::stats::Reason;
use crate::sys::{lock, program_heap};

/// While the program's allocator cannot be used.
pub const RETRY_GAP: Duration = Duration::from_millis(5);

/// What the rules need of their ring. Naming that type would close a circle of imports.
pub trait RuleOwner: Send + Sync + 'static {
    fn slow_rules(&self) -> Option<&SlowRules>;
    fn failure(&self) -> Option<Refusal>;
    fn fail(&self, obstacle: Obstacle);
    fn count_refused_rule(&self);
    fn poll_all(&self);
}

/// Installs one connection's rule.
type Errand = Arc<dyn Fn(&SlowRules) + Send + Sync>;

pub struct SlowRules {
    /// Held during a change. It is taken before any other lock of the ring's, and is `None` once
    /// the device is about to close.
    firmware: Mutex<Option<Firmware>>,
    queue: Mutex<Queue>,
}

struct Firmware {
    table: Arc<dyn RuleTable>,
    installed: FxHashSet<FlowKey>,
}

/// An entry leaves it only when it is done, in case of a panic.
#[derive(Default)]
struct Queue {
    /// Rules that have no sinks left.
    overdue: VecDeque<FlowKey>,
    wanted: VecDeque<Errand>,
    has_task: bool,
}

impl SlowRules {
    pub fn new(table: Arc<dyn RuleTable>) -> Self {
        let installed = FxHashSet::default();
        Self {
            firmware: Mutex::new(Some(Firmware { table, installed })),
            queue: Mutex::default(),
        }
    }

    pub fn has_overdue(&self) -> bool {
        !lock(&self.queue).overdue.is_empty()
    }

    pub fn is_overdue(&self, key: &FlowKey) -> bool {
        lock(&self.queue).overdue.contains(key)
    }

    /// Gives `None` if the program's allocator cannot be used just now.
    fn change<T>(&self, change: impl FnOnce(Option<&mut Firmware>) -> T) -> Option<T> {
        let _presence = program_heap::try_enter()?;
        Some(change(lock(&self.firmware).as_mut()))
    }

    /// Installs the key's rule unless it has one. Its sink is attached, and still `is_wanted`.
    pub fn install(
        &self,
        ring: &impl RuleOwner,
        (key, tag): (FlowKey, FlowTag),
        is_wanted: impl FnOnce() -> bool,
    ) -> Result<(), Refusal> {
        let install = |firmware: Option<&mut Firmware>| {
            let firmware = firmware.ok_or(Reason::DeviceFailed)?;
            if self.is_overdue(&key) {
                firmware.remove(ring, &key);
                lock(&self.queue).overdue.retain(|overdue| *overdue != key);
            }
            // Whoever ends the flow or the ring says so first, and then removes what is installed.
            ring.failure().map_or(Ok(()), Err)?;
            if is_wanted() && !firmware.installed.contains(&key) {
                let mut installed = firmware.table.install(&key, tag);
                // Overdue rules may fill the table.
                while installed.is_err() && self.remove_one_overdue(ring, firmware) {
                    installed = firmware.table.install(&key, tag);
                }
                installed.inspect_err(|_| ring.count_refused_rule())?;
                firmware.installed.insert(key);
            }
            Ok(())
        };
        self.change(install)
            .unwrap_or(Err(Obstacle::Starting.refusal()))
    }

    /// Afterwards the key's frames reach the kernel, directly or passed on by the ring.
    pub fn remove(&self, ring: &impl RuleOwner, key: FlowKey) {
        let remove = |firmware: Option<&mut Firmware>| firmware.map(|it| it.remove(ring, &key));
        if self.change(remove).is_none() {
            self.abandon(key);
        }
    }

    /// Leaves its removal to the ring's next tick.
    pub fn abandon(&self, key: FlowKey) {
        lock(&self.queue).overdue.push_back(key);
    }

    pub fn remove_later(&self, ring: &Arc<impl RuleOwner>, key: FlowKey) {
        self.abandon(key);
        self.start_task(ring);
    }

    pub fn install_later(&self, ring: &Arc<impl RuleOwner>, errand: Errand) {
        lock(&self.queue).wanted.push_back(errand);
        self.start_task(ring);
    }

    /// Removes at most that many overdue rules, and says whether it may.
    pub fn remove_overdue(&self, ring: &impl RuleOwner, most: usize) -> bool {
        let remove = |firmware: Option<&mut Firmware>| match firmware {
            Some(firmware) => _ = (0..most).all(|_| self.remove_one_overdue(ring, firmware)),
            None => lock(&self.queue).overdue.clear(),
        };
        let has_removed = self.change(remove).is_some();
        ring.poll_all();
        has_removed
    }

    fn remove_one_overdue(&self, ring: &impl RuleOwner, firmware: &mut Firmware) -> bool {
        let Some(key) = lock(&self.queue).overdue.front().copied() else {
            return false;
        };
        firmware.remove(ring, &key);
        lock(&self.queue).overdue.pop_front();
        true
    }

    pub fn start_task(&self, ring: &Arc<impl RuleOwner>) {
        let mut queue = lock(&self.queue);
        if !queue.has_task {
            let ring = Arc::clone(ring);
            service::schedule(move || ring.slow_rules()?.step(&*ring), Duration::ZERO);
            queue.has_task = true;
        }
    }

    fn step(&self, ring: &impl RuleOwner) -> Option<Duration> {
        let mut queue = lock(&self.queue);
        if !queue.overdue.is_empty() {
            drop(queue);
            return Some(if self.remove_overdue(ring, 1) {
                Duration::ZERO
            } else {
                RETRY_GAP
            });
        }
        let Some(next) = queue.wanted.front().cloned() else {
            queue.has_task = false;
            return None;
        };
        drop(queue);
        next(self);
        lock(&self.queue).wanted.pop_front();
        Some(Duration::ZERO)
    }

    /// Lets go of the device if `close` has taken it from the ring, with no change under way.
    pub fn close<T>(&self, close: impl FnOnce() -> Option<T>) -> Option<T> {
        let mut firmware = lock(&self.firmware);
        close().inspect(|_| *firmware = None)
    }
}

impl Firmware {
    fn remove(&mut self, ring: &impl RuleOwner, key: &FlowKey) {
        if self.installed.contains(key)
            && let Err(error) = self.table.remove(key)
        {
            log::info!("cannot remove a steering rule: {error}");
            ring.fail(Reason::DeviceFailed.into());
        }
        self.installed.remove(key);
    }
}
