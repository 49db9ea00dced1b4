//! One wait: spin, then sleep.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::thread_state::ThreadWaitState;
use crate::config::{self, Spin};
use crate::ring::AnyRing;
use crate::service;
use crate::shm::doorbell::Bell;
use crate::shm::{Doorbell, WaiterSlot};
use crate::stats::{self, ProcessCounter};
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::{self, PollFd};
use crate::sys::signal::SignalSet;
use crate::sys::{Errno, Result};

/// How often a spin looks at kernel descriptors.
const KERNEL_GAP: Duration = Duration::from_micros(4);
const POLLS_PER_CLOCK_READING: u32 = 16;
/// A sleep ends after this long, which heals a lost doorbell.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// It bounds how late a thread in a futex wait notices its kernel socket. A shorter one would come before
/// the kernel's next tick, and setting that timer costs more than the futex wait saves.
pub(super) const LONGEST_FUTEX_WAIT: Duration = Duration::from_millis(8);
/// The same while the service thread watches that socket.
pub(super) const LONGEST_PROXIED_WAIT: Duration = Duration::from_secs(10);
/// Without a doorbell, a thread can only look again at intervals.
const SLEEP_WITHOUT_DOORBELL: Duration = Duration::from_millis(1);

/// How long a call may wait, and under which signal mask.
#[derive(Clone, Copy)]
pub struct Timeout {
    limit: Option<Duration>,
    mask: Option<SignalSet>,
    /// Reading the clock is put off until the call has to wait.
    started: Option<Moment>,
    is_of_transfer: bool,
}

impl Timeout {
    #[inline]
    pub fn new(limit: Option<Duration>, mask: Option<SignalSet>) -> Self {
        Self {
            limit,
            mask,
            started: None,
            is_of_transfer: false,
        }
    }

    #[inline]
    pub fn of_transfer(limit: Option<Duration>) -> Self {
        Self {
            is_of_transfer: true,
            ..Self::new(limit, None)
        }
    }

    #[inline]
    pub fn is_zero(&self) -> bool {
        self.limit == Some(Duration::ZERO)
    }

    pub fn mask(&self) -> Option<SignalSet> {
        self.mask
    }

    pub fn is_finite(&self) -> bool {
        self.limit.is_some()
    }

    pub fn start(&mut self) {
        if self.is_finite() && !self.is_zero() {
            self.started.get_or_insert_with(Moment::now);
        }
    }

    /// What is left of a finite limit.
    pub fn remaining(&self) -> Option<Duration> {
        let elapsed = self.started.map_or(Duration::ZERO, |at| at.elapsed());
        self.limit.map(|limit| limit.saturating_sub(elapsed))
    }

    #[inline]
    fn remaining_at(&mut self, now: Moment) -> Duration {
        let Some(limit) = self.limit else {
            return Duration::MAX;
        };
        limit.saturating_sub(now - *self.started.get_or_insert(now))
    }
}

/// What a thread waits for. Each look says whether the caller has something to act on.
pub trait Awaited {
    /// Whether any of it is on a ring.
    fn is_worth_spinning(&self) -> bool;

    /// Looks at memory only.
    fn poll_once(&mut self) -> bool;

    fn ask_kernel(&mut self) -> Result<bool>;

    /// Arms the rings, looks once more, and unless that finds something sleeps through `sleeper`.
    fn sleep(&mut self, sleeper: &Sleeper<'_>) -> Result<()>;

    /// Sleeps on the ring alone, if it can, and says whether the caller should look again.
    fn futex_wait(&mut self, _: &HookGuard, _limit: Duration) -> Result<bool> {
        Ok(false)
    }

    /// Whether it serves poll or select.
    fn is_poll(&self) -> bool {
        false
    }
}

pub struct Sleeper<'a> {
    guard: &'a HookGuard,
    pub doorbell: Option<Doorbell>,
    limit: Duration,
}

impl Sleeper<'_> {
    /// Enters the thread as a sleeper on `rings`, until the result is dropped.
    pub fn enrol(&self, rings: &[AnyRing], slot: Option<WaiterSlot>) -> Enrolment<'_> {
        let number = self.doorbell.as_ref().map_or(0, Doorbell::number);
        let slot = slot.unwrap_or(WaiterSlot::of(number));
        let mut enrolment = Enrolment {
            sleeper: self,
            places: SmallVec::new(),
            slot,
            descriptors: self.doorbell.iter().map(Doorbell::poll_entry).collect(),
            twins: SmallVec::new(),
        };
        enrolment.add(rings, slot);
        enrolment
    }
}

pub struct Enrolment<'a> {
    sleeper: &'a Sleeper<'a>,
    places: SmallVec<[(AnyRing, WaiterSlot); 2]>,
    pub slot: WaiterSlot,
    /// The doorbell's first.
    descriptors: SmallVec<[PollFd; 4]>,
    /// Those of the doorbell in neutral namespaces, each with its place among the descriptors.
    twins: SmallVec<[(Arc<Bell>, usize); 1]>,
}

impl<'a> Enrolment<'a> {
    pub fn doorbell(&self) -> Option<&'a Doorbell> {
        self.sleeper.doorbell.as_ref()
    }

    /// Also sleeps on `rings`, for flows that are armed for `slot`.
    pub fn add(&mut self, rings: &[AnyRing], slot: WaiterSlot) {
        let Some(doorbell) = self.doorbell() else {
            return;
        };
        for ring in rings {
            self.places.push((ring.clone(), slot));
            if let Some(twin) = ring.neutral_doorbells().and_then(|it| it.twin_of(doorbell))
                && !self
                    .twins
                    .iter()
                    .any(|(known, _)| Arc::ptr_eq(known, &twin))
            {
                self.descriptors.push(twin.poll_entry());
                self.twins.push((twin, self.descriptors.len() - 1));
            }
            let device = ring.add_sleeper(slot, doorbell);
            (self.descriptors).extend(device.map(|fd| poll::entry(fd, poll::READABLE)));
        }
    }

    /// Sleeps on the rings and on `entries`, and fills those in.
    pub fn sleep(&self, entries: &mut [PollFd]) -> Result<()> {
        // A padded list may be as long as poll allows already.
        let is_used = |entry: &&mut PollFd| entry.fd >= 0;
        let used = entries.iter_mut().filter(is_used).map(|entry| *entry);
        let mut all: SmallVec<[PollFd; 16]> =
            self.descriptors.iter().copied().chain(used).collect();
        stats::count(ProcessCounter::Sleeps, 1);
        poll::sleep(self.sleeper.guard, &mut all, self.sleeper.limit)?;
        if let Some(doorbell) = &self.sleeper.doorbell
            && all[0].revents != 0
        {
            doorbell.answer();
        }
        for (twin, _) in self.twins.iter().filter(|(_, at)| all[*at].revents != 0) {
            let _ = twin.answer(&mut []);
        }
        let results = &all[self.descriptors.len()..];
        for (entry, result) in entries.iter_mut().filter(is_used).zip(results) {
            *entry = *result;
        }
        Ok(())
    }
}

impl Drop for Enrolment<'_> {
    fn drop(&mut self) {
        if let Some(doorbell) = &self.sleeper.doorbell {
            for (ring, slot) in &self.places {
                ring.remove_sleeper(*slot, doorbell);
            }
        }
    }
}

/// Returns when the caller should look again. Fails with ETIMEDOUT when the time is up, and with
/// EINTR for a signal.
#[inline]
pub fn wait(guard: &HookGuard, awaited: &mut impl Awaited, timeout: &mut Timeout) -> Result<()> {
    if let Some(mask) = timeout.mask {
        guard.wait_under(mask);
    }
    if guard.is_interrupted() {
        return Err(Errno::INTR);
    }
    let started = Moment::now();
    let remaining = timeout.remaining_at(started);
    if remaining.is_zero() {
        return Err(Errno::TIMEDOUT);
    }
    let budget = &ThreadWaitState::of(guard).budget;
    if !awaited.is_worth_spinning() {
        budget.end_run_of_hits();
        return sleep(guard, awaited, remaining);
    }
    let policy = match timeout.is_of_transfer {
        true => config::current().receive_spin,
        false => config::current().spin,
    };
    if let Some(spun) = spin(guard, awaited, policy, started, remaining)? {
        // Among threads that yield, one that tried sleeping would gain only at the others' cost.
        let is_crowded = ThreadWaitState::of(guard).yielding.is_crowded();
        let burnt = if is_crowded { Duration::ZERO } else { spun };
        budget.record_hit(policy, [spun, burnt], awaited.is_poll());
        return Ok(());
    }
    budget.end_run_of_hits();
    let waited = match timeout.remaining_at(Moment::now()) {
        limit if limit > LONGEST_FUTEX_WAIT => awaited.futex_wait(guard, limit),
        _ => Ok(false),
    };
    let slept = match waited {
        Ok(false) => sleep(guard, awaited, timeout.remaining_at(Moment::now())),
        _ => waited.map(drop),
    };
    budget.record_sleep(policy, started.elapsed());
    slept
}

/// Gives roughly how long it has spun, if something happened.
#[inline]
fn spin(
    guard: &HookGuard,
    awaited: &mut impl Awaited,
    policy: Spin,
    started: Moment,
    remaining: Duration,
) -> Result<Option<Duration>> {
    let ThreadWaitState { budget, yielding } = ThreadWaitState::of(guard);
    if budget.is_busy_but_asleep() && yielding.resume_offers(started) {
        budget.try_spinning();
    }
    let limit = budget.spin_limit(policy);
    let (mut waited, mut given_away) = (Duration::ZERO, Duration::ZERO);
    let (mut kernel_due, mut offer_due) = (KERNEL_GAP, yielding.gap(policy));
    while waited.saturating_sub(given_away) < limit {
        let has_any = if waited >= offer_due {
            given_away += yielding.offer_core(started + waited);
            waited = started.elapsed();
            offer_due = waited + yielding.gap(policy);
            awaited.poll_once()
        } else {
            poll_awhile(awaited)
        };
        let spun = Some(waited.saturating_sub(given_away));
        if has_any {
            return Ok(spun);
        }
        if guard.is_interrupted() {
            return Err(Errno::INTR);
        }
        if waited >= kernel_due {
            if awaited.ask_kernel()? {
                return Ok(spun);
            }
            poll::pthread_testcancel();
            service::relieve_if_starved();
            kernel_due = waited + KERNEL_GAP;
        }
        waited = started.elapsed();
        if waited >= remaining {
            // The thread may have been off its core for most of the time.
            let has_any = awaited.poll_once() || awaited.ask_kernel()?;
            return has_any.then_some(spun).ok_or(Errno::TIMEDOUT);
        }
    }
    Ok(None)
}

#[inline]
fn poll_awhile(awaited: &mut impl Awaited) -> bool {
    (0..POLLS_PER_CLOCK_READING).any(|_| {
        let has_any = awaited.poll_once();
        if !has_any {
            std::hint::spin_loop();
        }
        has_any
    })
}

#[inline(never)]
fn sleep(guard: &HookGuard, awaited: &mut impl Awaited, limit: Duration) -> Result<()> {
    let doorbell = Doorbell::take().ok();
    let longest = match doorbell {
        Some(_) => LONGEST_SLEEP,
        None => SLEEP_WITHOUT_DOORBELL,
    };
    awaited.sleep(&Sleeper {
        guard,
        doorbell,
        limit: limit.min(longest),
    })
}

/// Ends a call of the poll family, to which a timeout is no error.
#[inline]
pub fn conclude(guard: &HookGuard, outcome: Result<usize>) -> Result<usize> {
    if outcome != Err(Errno::INTR) {
        guard.restore_mask();
    }
    match outcome {
        Ok(0) | Err(Errno::TIMEDOUT) => {
            service::relieve_if_starved();
            Ok(0)
        }
        _ => outcome,
    }
}
