//! The service thread: an executor of timed tasks, which works while the program is busy elsewhere.
//! It exists only while there are tasks, or pairings about to make one.

mod starvation;

use std::mem;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

pub use starvation::relieve_if_starved;

use crate::config::{self, Spin};
use crate::shm::doorbell::{self, Bell, Doorbell, ProcessToken};
use crate::sys::clock::Moment;
use crate::sys::flags::FLAGS;
use crate::sys::hook_guard::HookGuard;
use crate::sys::per_process::PerProcess;
use crate::sys::poll::{self, PollFd};
use crate::sys::thread::Thread;
use crate::sys::{
    self, Errno, Result, await_condition, lock, panic, side_stack, signal, spare, thread,
};

/// The longest sleep. What takes two periods to notice is done within two seconds.
pub const PERIOD: Duration = Duration::from_millis(900);
/// How long the thread stays for a pairing.
const IDLE_LIMIT: Duration = Duration::from_secs(1);
/// How often everything is looked at while poll refuses to work.
const BLIND_GAP: Duration = Duration::from_millis(10);
/// The task that has panicked runs again, and may do so every time.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(100);
/// Longer than any task runs.
const ENDING_LIMIT: Duration = Duration::from_secs(10);
const STACK_BYTES: usize = 512 << 10;

static SERVICE: PerProcess<Mutex<Service>> = PerProcess::new();
/// The steady clock's nanoseconds from which the running tasks' delays count.
static WOKEN_AT: AtomicU64 = AtomicU64::new(0);
static IS_WANTED: &AtomicBool = &FLAGS.wants_service;

/// What the thread does besides its tasks. Unlike those, they do not keep it alive.
pub struct Duties {
    /// Runs on the thread that starts it.
    pub prepare: fn(),
    /// Answers a [`request`]. Anyone can make one, so it is only a hint.
    pub on_request: fn(usize),
    /// Runs there too, and again after each pause that it returns.
    pub scan: fn() -> Duration,
    /// Runs when the thread starts, and whenever it has woken.
    pub on_wake: fn(),
    pub each_period: fn(),
    /// A task that each thread has of its own, and that never ends.
    pub standing: fn() -> Box<dyn Task>,
    /// Runs when the thread ends with no task left.
    pub on_idle: fn(),
}

/// Work for the service thread. It runs with no lock held.
pub trait Task: Send {
    /// Returns when to run again, or `None` if it is done.
    fn run(&mut self) -> Option<Duration>;

    /// It also runs whenever one of these is readable.
    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    /// Says which of them is, just before it runs.
    fn on_readable(&mut self, _: RawFd) {}

    /// Another thread will run it next, if any does.
    fn on_thread_end(&mut self) {}
}

impl<F: FnMut() -> Option<Duration> + Send> Task for F {
    fn run(&mut self) -> Option<Duration> {
        self()
    }
}

/// A task and when it is due.
type Scheduled = (Box<dyn Task>, Moment);

#[derive(Default)]
struct Service {
    /// Those that the thread has yet to take up, or has left for the next.
    new_tasks: Vec<Scheduled>,
    state: State,
    /// Threads that are about to end, and until when each is waited for.
    ending: Vec<(Thread, Moment)>,
    /// When a pairing last needed the thread.
    last_wanted: Option<Moment>,
    failure: Option<Errno>,
    pauses: u32,
    paused_until: Moment,
}

#[derive(Default)]
enum State {
    #[default]
    Absent,
    Preparing,
    /// It looks at the new tasks once it has a core.
    Spawned,
    Running(Arc<Bell>),
    Ending,
}

impl Service {
    fn is_paused(&self) -> bool {
        self.pauses > 0 || Moment::now() < self.paused_until
    }

    fn forget_ended(&mut self) {
        (self.ending).retain(|(thread, limit)| Moment::now() < *limit && thread.exists());
    }

    fn expect_end(&mut self, thread: Thread, within: Duration) {
        self.forget_ended();
        self.ending.push((thread, Moment::now() + within));
    }
}

/// While it lasts there is no service thread, and the tasks wait for the next.
#[must_use]
pub struct Pause(());

impl Pause {
    pub fn extend(self, time: Duration) {
        lock(SERVICE.get()).paused_until = Moment::now() + time;
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let mut service = lock(SERVICE.get());
        service.pauses -= 1;
        IS_WANTED.fetch_or(!service.new_tasks.is_empty(), Relaxed);
    }
}

/// Ends the thread, and waits until the kernel has released all of ours. No lock may be held.
pub fn pause() -> Pause {
    let mut service = lock(SERVICE.get());
    service.pauses += 1;
    if let State::Running(bell) = &service.state {
        bell.ring_itself();
    }
    drop(service);
    await_condition(ENDING_LIMIT, || !is_alive());
    Pause(())
}

pub fn is_alive() -> bool {
    let mut service = lock(SERVICE.get());
    service.forget_ended();
    !matches!(service.state, State::Absent) || !service.ending.is_empty()
}

/// Whether there is no thread, and none can be started.
pub fn is_forbidden() -> bool {
    let is_absent = matches!(lock(SERVICE.get()).state, State::Absent);
    is_absent && thread::is_forbidden()
}

/// Has a [`pause`] wait for a thread that a task has started, unless that proves stuck.
pub fn expect_end(thread: Thread, within: Duration) {
    lock(SERVICE.get()).expect_end(thread, within);
}

/// Whether the last attempt to start the thread has.
pub fn has_failed() -> bool {
    lock(SERVICE.get()).failure.is_some()
}

pub fn schedule(task: impl Task + 'static, delay: Duration) {
    let mut service = lock(SERVICE.get());
    service
        .new_tasks
        .push((Box::new(task), Moment::now() + delay));
    match &service.state {
        State::Running(bell) if service.new_tasks.len() == 1 => {
            bell.ring_itself();
            starvation::note_work();
        }
        State::Preparing | State::Spawned | State::Running(_) | State::Ending => {}
        State::Absent => IS_WANTED.store(true, Relaxed),
    }
}

/// The period of a task's rounds, in milliseconds. All that keep a beat share their wake-ups.
#[derive(Clone, Copy)]
pub enum Beat {
    Quick = 14,
    Slow = 42,
}

impl Beat {
    /// For the task to return.
    pub fn until_next(self) -> Duration {
        let (period, now) = (self as u64 * 1_000_000, WOKEN_AT.load(Relaxed));
        let least = Self::Quick as u64 * 1_000_000 / 4;
        Duration::from_nanos((now + least).next_multiple_of(period) - now)
    }
}

/// The usual beat. Under the latency profile, each wake-up can delay a message.
pub fn until_beat() -> Duration {
    match config::current().is_eager {
        true => Beat::Slow.until_next(),
        false => Beat::Quick.until_next(),
    }
}

/// Has a process's service thread look at its socket with this number. Says whether it has one.
pub fn request(process: ProcessToken, socket: usize) -> bool {
    process.ring_from_anywhere(doorbell::SERVICE, socket.as_bytes()) != Err(Errno::CONNREFUSED)
}

/// Asks for the thread, and leaves a failure to start it for [`require`] to report.
pub fn want() {
    let mut service = lock(SERVICE.get());
    service.last_wanted = Some(Moment::now());
    let is_needed = matches!(service.state, State::Absent) && service.failure.is_none();
    IS_WANTED.fetch_or(is_needed, Relaxed);
}

/// Says whether the thread runs, or needs only a core to. If not, it is asked for, unless starting it has just failed.
pub fn require() -> Result<bool> {
    let mut service = lock(SERVICE.get());
    service.last_wanted = Some(Moment::now());
    if let Some(error) = service.failure.take() {
        return Err(error);
    }
    IS_WANTED.store(matches!(service.state, State::Absent), Relaxed);
    Ok(matches!(service.state, State::Spawned | State::Running(_)))
}

/// Call it with no lock held: making a thread enters the program's allocator, whose own lock a
/// forking thread may hold while it waits for ours.
#[inline]
pub fn start_if_wanted(guard: &HookGuard, duties: &'static Duties) {
    if IS_WANTED.load(Relaxed) {
        start(guard, duties);
    }
}

#[cold]
fn start(guard: &HookGuard, duties: &'static Duties) {
    let attempt = || {
        let mut service = lock(SERVICE.get());
        if signal::is_in_handler() || service.is_paused() || !IS_WANTED.swap(false, Relaxed) {
            return;
        }
        if matches!(service.state, State::Absent) {
            (service.state, service.failure) = (State::Preparing, None);
            drop(service);
            let spawn = || {
                let bell = Arc::new(Bell::open(doorbell::SERVICE)?);
                (duties.prepare)();
                let scan_due = Moment::now() + (duties.scan)();
                (FLAGS.spins_for_ever).store(config::current().spin == Spin::Forever, Relaxed);
                starvation::note_start(None);
                thread::spawn(
                    c"sockaccel",
                    STACK_BYTES,
                    &starvation::choose_cpus(),
                    move || run(bell, duties, scan_due),
                )
            };
            let spawned = panic::contain(spawn).unwrap_or(Err(Errno::IO));
            // No panic may come between, so this takes the lock by itself.
            let mut service = SERVICE.get().lock().unwrap_or_else(PoisonError::into_inner);
            if let Err(error) = spawned {
                (service.state, service.failure) = (State::Absent, Some(error));
                drop(service);
                starvation::note_end();
                spare::close_all();
            } else if matches!(service.state, State::Preparing) {
                service.state = State::Spawned;
            }
        }
    };
    side_stack::run(guard, || panic::contain(attempt));
}

fn run(bell: Arc<Bell>, duties: &Duties, scan_due: Moment) {
    let Some(guard) = HookGuard::enter() else {
        return;
    };
    guard.become_service();
    let (mut bell, mut tasks) = (Some(bell), vec![((duties.standing)(), Moment::now())]);
    while panic::contain(|| work(&guard, &mut bell, (duties, scan_due), &mut tasks)).is_none() {
        sys::pause(PAUSE_AFTER_PANIC);
    }
}

/// Takes the bell when the thread is no longer needed.
fn work(
    guard: &HookGuard,
    own_bell: &mut Option<Arc<Bell>>,
    (duties, mut scan_due): (&Duties, Moment),
    tasks: &mut Vec<Scheduled>,
) {
    starvation::note_start(Some(rustix::thread::gettid()));
    let Some(bell) = own_bell.clone() else {
        return;
    };
    (duties.on_wake)();
    lock(SERVICE.get()).state = State::Running(Arc::clone(&bell));
    let mut threads_counted = Moment::now();
    loop {
        let mut service = lock(SERVICE.get());
        tasks.append(&mut service.new_tasks);
        let is_wanted = service
            .last_wanted
            .is_some_and(|wanted| wanted.elapsed() <= IDLE_LIMIT);
        if tasks.len() == 1 && !is_wanted || service.is_paused() {
            // These take locks whose holders may call us.
            service.state = State::Ending;
            drop(service);
            tasks.iter_mut().for_each(|(task, _)| task.on_thread_end());
            if tasks.len() == 1 {
                (duties.on_idle)();
            }
            Doorbell::close_idle();
            spare::close_all();
            starvation::note_end();
            // The next thread needs the doorbell's name.
            let mut service = lock(SERVICE.get());
            service.expect_end(Thread::current(), ENDING_LIMIT);
            drop((bell, own_bell.take()));
            service.new_tasks.extend(tasks.drain(1..));
            service.state = State::Absent;
            IS_WANTED.fetch_or(!service.new_tasks.is_empty(), Relaxed);
            return;
        }
        drop(service);
        serve(
            guard,
            &bell,
            duties,
            tasks,
            PERIOD.saturating_sub(threads_counted.elapsed()),
        );
        (duties.on_wake)();
        if Moment::now() >= scan_due {
            let pause = (duties.scan)();
            scan_due = Moment::now() + pause;
        }
        if threads_counted.elapsed() >= PERIOD {
            // Once the program's threads have all ended, the process ends with ours.
            if thread::is_last() {
                return mem::forget(mem::take(tasks));
            }
            threads_counted = Moment::now();
            (duties.each_period)();
        }
    }
}

/// Sleeps until something is due, and does it.
fn serve(
    guard: &HookGuard,
    bell: &Bell,
    duties: &Duties,
    tasks: &mut Vec<Scheduled>,
    longest: Duration,
) {
    let mut entries: Vec<PollFd> = vec![bell.poll_entry()];
    let mut watchers = Vec::new();
    for (index, (task, _)) in tasks.iter().enumerate() {
        for fd in task.descriptors() {
            entries.push(poll::entry(fd, poll::READABLE));
            watchers.push(index);
        }
    }
    let now = Moment::now();
    let limit = tasks
        .iter()
        .map(|(_, due)| *due - now)
        .fold(longest, Duration::min);
    // A task may have come since the last look, and counts on being overdue.
    let service = lock(SERVICE.get());
    starvation::note_sleep(now + limit * u32::from(service.new_tasks.is_empty()));
    drop(service);
    if poll::sleep(guard, &mut entries, limit).is_err_and(|error| error != Errno::INTR) {
        // The program has lowered RLIMIT_NOFILE below the number of entries.
        sys::pause(limit.min(BLIND_GAP));
        entries
            .iter_mut()
            .for_each(|entry| entry.revents = entry.events);
    }

    let mut socket = usize::new_zeroed();
    if entries[0].revents != 0 && bell.answer(socket.as_mut_bytes()) == Ok(size_of_val(&socket)) {
        (duties.on_request)(socket);
    }
    let now = Moment::now();
    for (index, entry) in watchers.into_iter().zip(&entries[1..]) {
        if entry.revents != 0 {
            tasks[index].0.on_readable(entry.fd);
            tasks[index].1 = now;
        }
    }
    // Counted from one moment, tasks of one period keep sharing a wake-up.
    WOKEN_AT.store(now.nanoseconds(), Relaxed);
    tasks.retain_mut(|(task, due)| {
        *due > now || task.run().map(|delay| *due = now + delay).is_some()
    });
}
