//! Where the service thread runs, and what a real-time thread does that keeps it from running.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::config::{self, Spin};
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::per_process::PerProcess;
use crate::sys::{self, fork_guard, lock, panic, placement, seccomp, side_stack};

const LATENESS: Duration = Duration::from_millis(10);
const PAUSE: Duration = Duration::from_micros(50);
const MOST_PAUSES: u32 = 64;
const NEVER: u64 = u64::MAX;

/// The steady clock's nanoseconds at which the thread counts as starved.
static OVERDUE: AtomicU64 = AtomicU64::new(NEVER);
static THREAD: PerProcess<Mutex<ThreadState>> = PerProcess::new();

#[derive(Clone, Copy, Default)]
enum ThreadState {
    #[default]
    Absent,
    Starting,
    Running(Pid),
}

/// The CPUs for a thread that the caller is about to start, the best first. With none it inherits.
pub(super) fn choose_cpus() -> Vec<CpuSet> {
    let settings = config::current();
    if seccomp::is_restricted() {
        return Vec::new();
    }
    if !settings.service_cpus.is_empty() {
        let mut cpus = CpuSet::new();
        settings.service_cpus.iter().for_each(|&cpu| cpus.set(cpu));
        return vec![cpus];
    }
    let spins = [settings.spin, settings.receive_spin].contains(&Spin::Forever)
        || placement::is_real_time();
    let pinned = spins
        .then(|| sched_getaffinity(None).ok())
        .flatten()
        .filter(|own| own.count() == 1);
    pinned.into_iter().flat_map(placement::elsewhere).collect()
}

/// Called before the thread is made, and by the thread once it runs.
pub(super) fn note_start(id: Option<Pid>) {
    *lock(THREAD.get()) = id.map_or(ThreadState::Starting, ThreadState::Running);
    note_work();
}

pub(super) fn note_end() {
    *lock(THREAD.get()) = ThreadState::Absent;
    OVERDUE.store(NEVER, Relaxed);
}

/// The thread is going to sleep until then.
pub(super) fn note_sleep(until: Moment) {
    OVERDUE.store((until + LATENESS).nanoseconds(), Relaxed);
}

pub(super) fn note_work() {
    OVERDUE.fetch_min((Moment::now() + LATENESS).nanoseconds(), Relaxed);
}

/// Called, with no lock held, by a thread that has found nothing to do and may be spinning.
#[inline]
pub fn relieve_if_starved() {
    let overdue = OVERDUE.load(Relaxed);
    if overdue != NEVER && Moment::of_last_tick().nanoseconds() > overdue {
        panic::contain(relieve);
    }
}

#[cold]
#[inline(never)]
fn relieve() {
    let guard = HookGuard::enter_anywhere();
    if guard.is_none() && fork_guard::must_pass_through() {
        return;
    }
    let postponed = (Moment::now() + LATENESS).nanoseconds();
    OVERDUE.store(postponed, Relaxed);
    if placement::is_real_time() && !side_stack::run_inside(move_off_own_cpu) {
        for _ in (0..MOST_PAUSES).take_while(|_| OVERDUE.load(Relaxed) == postponed) {
            sys::pause(PAUSE);
        }
    }
}

/// Moves the thread off the caller's CPU, and says whether the settings and the cgroup have allowed that.
fn move_off_own_cpu() -> bool {
    // While this is held, its id cannot go to another thread.
    let thread = lock(THREAD.get());
    let id = match *thread {
        ThreadState::Absent => {
            OVERDUE.store(NEVER, Relaxed);
            return true;
        }
        ThreadState::Starting => return false,
        ThreadState::Running(id) => id,
    };
    let present = sched_getaffinity(Some(id)).unwrap_or_default();
    let may_leave = present.count() > 1 || config::current().service_cpus.is_empty();
    !present.is_set(sched_getcpu())
        || may_leave
            && placement::elsewhere(present).any(|cpus| sched_setaffinity(Some(id), &cpus).is_ok())
}
