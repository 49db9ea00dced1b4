//! The thread that serves rings while the program is busy elsewhere. It exists only while there
//! are local rings, pairings about to make one, or chores.

use std::mem;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use zerocopy::{FromZeros, IntoBytes};

use super::doorbell::{self, Bell, Doorbell, ProcessToken};
use super::flags::FLAGS;
use super::local::LocalRing;
use super::{capture, foreign};
use crate::config;
use crate::sys::critical::Critical;
use crate::sys::per_process::PerProcess;
use crate::sys::poll::{self, PollFd};
use crate::sys::{Errno, Result, lifeline, lock, panic, proc, signal, thread};

/// A local ring that no flow has used for this long is closed.
const IDLE_LIMIT: Duration = Duration::from_secs(1);
/// How often everything is looked at while poll refuses to work.
const BLIND_GAP: Duration = Duration::from_millis(10);
/// The chore that has panicked runs again, and may do so every time.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(100);
const STACK_BYTES: usize = 512 << 10;

static SERVICE: PerProcess<Mutex<Service>> = PerProcess::new();
static IS_WANTED: &AtomicBool = &FLAGS.wants_service;
static EACH_SECOND: OnceLock<fn()> = OnceLock::new();
static ON_SUMMONS: OnceLock<fn(usize)> = OnceLock::new();
static PATROL: OnceLock<fn() -> Duration> = OnceLock::new();

/// Work for the service thread. It runs with no lock held.
pub trait Chore: Send {
    /// Returns when to run again, or `None` if it is done.
    fn run(&mut self) -> Option<Duration>;

    /// It also runs whenever one of these is readable.
    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

impl<F: FnMut() -> Option<Duration> + Send> Chore for F {
    fn run(&mut self) -> Option<Duration> {
        self()
    }
}

/// A chore and when it is due.
type Appointment = (Box<dyn Chore>, Instant);

#[derive(Default)]
struct Service {
    /// Each with the time when it was last seen in use.
    rings: Vec<(Arc<LocalRing>, Instant)>,
    new_chores: Vec<Appointment>,
    /// Present while the thread runs.
    bell: Option<Arc<Bell>>,
    /// When a pairing last needed the thread.
    last_wanted: Option<Instant>,
    failure: Option<Errno>,
}

/// The local ring that `matches`, or else the one that `make` gives.
pub(super) fn find_ring(
    matches: impl Fn(&LocalRing) -> bool,
    make: impl FnOnce() -> Result<LocalRing>,
) -> Result<Arc<LocalRing>> {
    let mut service = lock(SERVICE.get());
    let mut rings = service.rings.iter().map(|(ring, _)| ring);
    if let Some(ring) = rings.find(|ring| matches(ring) && !ring.is_partner_gone()) {
        return Ok(Arc::clone(ring));
    }
    let bell = service.bell.as_ref().ok_or(Errno::TIMEDOUT)?;
    let ring = Arc::new(make()?);
    bell.ring_itself();
    service.rings.push((Arc::clone(&ring), Instant::now()));
    Ok(ring)
}

pub fn schedule(chore: impl Chore + 'static, delay: Duration) {
    let mut service = lock(SERVICE.get());
    service
        .new_chores
        .push((Box::new(chore), Instant::now() + delay));
    match &service.bell {
        Some(bell) if service.new_chores.len() == 1 => bell.ring_itself(),
        Some(_) => {}
        None => IS_WANTED.store(true, Relaxed),
    }
}

/// Wakes or asks for the thread. It takes no lock of the service.
pub(super) fn wake() {
    if ProcessToken::own().ring(doorbell::SERVICE, &[]) == Err(Errno::CONNREFUSED) {
        IS_WANTED.store(true, Relaxed);
    }
}

/// Sets what the thread does when it is summoned. Anyone can summon it, so that is only a hint.
pub fn on_summons(attend: fn(usize)) {
    let _ = ON_SUMMONS.set(attend);
}

/// Sets what the thread does before it serves anything, and again after each pause that this
/// returns. Unlike a chore, it does not keep the thread alive.
pub fn on_patrol(patrol: fn() -> Duration) {
    let _ = PATROL.set(patrol);
}

/// Returns when the next one is due.
fn patrol() -> Instant {
    Instant::now() + PATROL.get().map_or(IDLE_LIMIT, |patrol| patrol())
}

/// Sets what the thread does about once a second, for as long as it runs anyway.
pub fn each_second(work: fn()) {
    let _ = EACH_SECOND.set(work);
}

/// Has a process's service thread attend to its socket with this number.
pub fn summon(process: ProcessToken, socket: usize) {
    process.ring_from_anywhere(doorbell::SERVICE, socket.as_bytes());
}

/// Whether the thread runs. If not, it is asked for, unless starting it has just failed.
pub fn is_running() -> Result<bool> {
    let mut service = lock(SERVICE.get());
    service.last_wanted = Some(Instant::now());
    if let Some(error) = service.failure.take() {
        return Err(error);
    }
    IS_WANTED.store(service.bell.is_none(), Relaxed);
    Ok(service.bell.is_some())
}

/// Call it with no lock held: making a thread enters the program's allocator, whose own lock a
/// forking thread may hold while it waits for ours.
#[inline]
pub fn start_if_wanted(_: &Critical) {
    if IS_WANTED.load(Relaxed) && !signal::is_in_handler() && IS_WANTED.swap(false, Relaxed) {
        // Only one thread can have the doorbell's name.
        panic::contain(|| match start() {
            Ok(()) | Err(Errno::ADDRINUSE) => {}
            Err(error) => lock(SERVICE.get()).failure = Some(error),
        });
    }
}

#[cold]
fn start() -> Result<()> {
    let bell = Arc::new(Bell::open(doorbell::SERVICE)?);
    thread::spawn(c"sockaccel", STACK_BYTES, move || run(bell))
}

fn run(bell: Arc<Bell>) {
    let Some(critical) = Critical::enter() else {
        return;
    };
    move_to_own_cpus();
    let lifelines = lifeline::Holder::new();
    let (mut bell, mut chores) = (Some(bell), Vec::new());
    while panic::contain(|| work(&critical, &mut bell, &lifelines, &mut chores)).is_none() {
        std::thread::sleep(PAUSE_AFTER_PANIC);
    }
}

/// Takes the bell when the thread is no longer needed.
fn work(
    critical: &Critical,
    own_bell: &mut Option<Arc<Bell>>,
    lifelines: &lifeline::Holder,
    chores: &mut Vec<Appointment>,
) {
    let Some(bell) = own_bell.clone() else {
        return;
    };
    let mut patrol_due = patrol();
    capture::start_if_requested();
    lock(SERVICE.get()).bell = Some(Arc::clone(&bell));
    let mut threads_counted = Instant::now();
    loop {
        let mut service = lock(SERVICE.get());
        let rings = service.rings_in_use();
        lifelines.hold(rings.iter().map(|ring| ring.lifeline()));
        chores.append(&mut service.new_chores);
        let is_wanted = service
            .last_wanted
            .is_some_and(|wanted| wanted.elapsed() <= IDLE_LIMIT);
        if rings.is_empty() && chores.is_empty() && !is_wanted {
            // The next thread needs the doorbell's name.
            drop((bell, own_bell.take()));
            *service = Service::default();
            Doorbell::close_idle();
            drop(service);
            return foreign::close_discarded();
        }
        drop(service);
        foreign::close_discarded();
        serve(critical, &bell, &rings, chores);
        capture::start_if_requested();
        if Instant::now() >= patrol_due {
            patrol_due = patrol();
        }
        if threads_counted.elapsed() >= IDLE_LIMIT {
            // Once the program's threads have all ended, the process ends with ours.
            if proc::is_last_thread() {
                return mem::forget(mem::take(chores));
            }
            threads_counted = Instant::now();
            EACH_SECOND.get().inspect(|work| work());
        }
    }
}

fn move_to_own_cpus() {
    let (wanted, mut cpus) = (&config::current().service_cpus, CpuSet::new());
    wanted.iter().for_each(|&cpu| cpus.set(cpu));
    if !wanted.is_empty()
        && let Err(error) = sched_setaffinity(None, &cpus)
    {
        log::warn!("the service thread cannot run on CPUs {wanted:?}: {error}");
    }
}

/// Sleeps until something is due, and does it.
fn serve(
    critical: &Critical,
    bell: &Bell,
    rings: &[Arc<LocalRing>],
    chores: &mut Vec<Appointment>,
) {
    let mut entries: Vec<PollFd> = vec![bell.poll_entry()];
    entries.extend(rings.iter().map(|ring| ring.poll_entry()));
    let mut watchers = Vec::new();
    for (index, (chore, _)) in chores.iter().enumerate() {
        for fd in chore.descriptors() {
            entries.push(poll::entry(fd, poll::READABLE));
            watchers.push(index);
        }
    }
    let now = Instant::now();
    let limit = chores
        .iter()
        .map(|(_, due)| *due - now)
        .fold(IDLE_LIMIT, Duration::min);
    if poll::sleep(critical, &mut entries, limit).is_err_and(|error| error != Errno::INTR) {
        // The program has lowered RLIMIT_NOFILE below the number of entries.
        std::thread::sleep(limit.min(BLIND_GAP));
        entries
            .iter_mut()
            .for_each(|entry| entry.revents = entry.events);
    }

    let mut are_ready = entries.iter().map(|entry| entry.revents != 0);
    if are_ready.next() == Some(true) {
        answer_summons(bell);
    }
    for (ring, is_ready) in rings.iter().zip(&mut are_ready) {
        match is_ready {
            true => ring.serve(),
            false => ring.attend_to_requests(),
        }
    }
    let now = Instant::now();
    for (index, _) in watchers
        .into_iter()
        .zip(are_ready)
        .filter(|(_, is_ready)| *is_ready)
    {
        chores[index].1 = now;
    }
    // Counted from one moment, chores of one period keep sharing a wake-up.
    chores.retain_mut(|(chore, due)| {
        *due > now || chore.run().map(|delay| *due = now + delay).is_some()
    });
}

fn answer_summons(bell: &Bell) {
    let mut socket = usize::new_zeroed();
    if bell.answer(socket.as_mut_bytes()) == Ok(size_of_val(&socket))
        && let Some(attend) = ON_SUMMONS.get()
    {
        attend(socket);
    }
}

impl Service {
    fn rings_in_use(&mut self) -> Vec<Arc<LocalRing>> {
        let now = Instant::now();
        self.rings.retain_mut(|(ring, last_used)| {
            if Arc::strong_count(ring) > 1 {
                *last_used = now;
            }
            !ring.is_mourned() && now - *last_used <= IDLE_LIMIT
        });
        self.rings
            .iter()
            .map(|(ring, _)| Arc::clone(ring))
            .collect()
    }
}
