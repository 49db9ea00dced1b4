//! The process's local rings: served by one task, and closed when idle.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::meetings;
use super::partner::LocalRing;
use crate::service::{self, Task};
use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::sys::robust_futex::Holder;
use crate::sys::{Errno, Result, lock};

/// A ring that no flow has used for this long is closed.
const IDLE_LIMIT: Duration = Duration::from_secs(1);

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
static IS_POLLED: PerProcess<AtomicBool> = PerProcess::new();

#[derive(Default)]
struct Registry {
    /// Each with the time when it was last seen in use. A [`Keeper`] runs while there are any.
    rings: Vec<(Arc<LocalRing>, Moment)>,
    /// Made and dropped by the service thread, whose death the partners then see.
    holder: Option<Box<Holder>>,
}

/// The ring that `matches`, or else the one that `make` gives.
pub(super) fn find_ring(
    matches: impl Fn(&LocalRing) -> bool,
    make: impl FnOnce() -> Result<LocalRing>,
) -> Result<Arc<LocalRing>> {
    let mut registry = lock(REGISTRY.get());
    let mut rings = registry.rings.iter_mut();
    if let Some((ring, used)) = rings.find(|(ring, _)| matches(ring) && !ring.is_partner_gone()) {
        // The keeper would miss a flow that comes and goes between two of its runs.
        *used = Moment::now();
        return Ok(Arc::clone(ring));
    }
    let ring = Arc::new(make()?);
    if registry.rings.is_empty() {
        service::schedule(Keeper(Vec::new()), Duration::ZERO);
    } else {
        let hold = || {
            lock(REGISTRY.get()).hold_futexes();
            None
        };
        service::schedule(hold, Duration::ZERO);
    }
    registry.rings.push((Arc::clone(&ring), Moment::now()));
    Ok(ring)
}

/// The ring, unless it has been closed or its partner is gone.
pub(super) fn keep_open(ring: &Weak<LocalRing>) -> Option<Arc<LocalRing>> {
    find_ring(|it| std::ptr::eq(it, ring.as_ptr()), || Err(Errno::PIPE)).ok()
}

/// Says whether somebody calls [`deliver_stirs`] at intervals, so that partners need send no notice.
pub fn set_polled(is_polled: bool) {
    IS_POLLED.get().store(is_polled, SeqCst);
}

/// Called while there is no service thread. A ring lasts until its last flow has gone.
pub fn close_all() {
    meetings::expire(None);
    let _closed = std::mem::take(&mut lock(REGISTRY.get()).rings);
}

pub fn deliver_stirs() {
    let rings = lock(REGISTRY.get()).rings.clone();
    for (ring, _) in rings {
        ring.deliver_stirs(!IS_POLLED.get().load(SeqCst));
    }
}

impl Registry {
    fn hold_futexes(&mut self) {
        let futexes = self.rings.iter().map(|(ring, _)| ring.robust_futex());
        match self.rings.is_empty() {
            true => self.holder = None,
            false => self.holder.get_or_insert_with(Holder::new).hold(futexes),
        }
    }
}

/// Has the descriptors that were found readable.
struct Keeper(Vec<RawFd>);

impl Task for Keeper {
    fn run(&mut self) -> Option<Duration> {
        let mut readable = std::mem::take(&mut self.0);
        let rings = lock(REGISTRY.get()).rings.clone();
        for (ring, _) in rings {
            if let Some(neutral) = &ring.neutral
                && readable
                    .extract_if(.., |fd| *fd == neutral.relay_fd())
                    .count()
                    > 0
            {
                neutral.relay();
            }
            match readable.contains(&ring.control_fd()) {
                true => ring.serve(),
                false => ring.deliver_events(),
            }
            // A notice costs a system call, so it is asked for again only if this one was in vain.
            ring.deliver_stirs(false);
            ring.deliver_stirs(!IS_POLLED.get().load(SeqCst));
        }
        meetings::expire(Some(Moment::now()));
        let (mut registry, now) = (lock(REGISTRY.get()), Moment::now());
        registry.rings.retain_mut(|(ring, last_used)| {
            if Arc::strong_count(ring) > 1 {
                *last_used = now;
            }
            !ring.is_death_reported() && now - *last_used < IDLE_LIMIT
        });
        registry.hold_futexes();
        if !registry.rings.is_empty() {
            return Some(service::PERIOD);
        }
        drop(registry);
        meetings::expire(None);
        None
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let rings = &lock(REGISTRY.get()).rings;
        let relays = (rings.iter()).filter_map(|(ring, _)| Some(ring.neutral.as_ref()?.relay_fd()));
        let controls = rings.iter().map(|(ring, _)| ring.control_fd());
        controls.chain(BTreeSet::from_iter(relays)).collect()
    }

    fn on_readable(&mut self, fd: RawFd) {
        self.0.push(fd);
    }

    /// Or the partners would take it for our death.
    fn on_thread_end(&mut self) {
        lock(REGISTRY.get()).holder = None;
    }
}
