//! The process's rings, and the thread that serves them while the program is busy elsewhere.
//!
//! The thread exists only while there are rings, or pairings about to make one.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use zerocopy::{FromZeros, IntoBytes};

use super::channel::Ticket;
use super::doorbell::{self, Bell, Doorbell, ProcessToken};
use super::partner::{FlowOwner, LocalRing};
use crate::sys::critical::Critical;
use crate::sys::per_process::PerProcess;
use crate::sys::signal::{self, SignalSet};
use crate::sys::{Errno, Result, lifeline, lock, poll, proc};

/// A reader that takes nothing from a full queue for this long has stalled.
const STALL_TICK: Duration = Duration::from_millis(10);
/// A ring that no flow has used for this long is closed.
const IDLE_LIMIT: Duration = Duration::from_secs(1);
const STACK_BYTES: usize = 256 << 10;

static SERVICE: PerProcess<Mutex<Service>> = PerProcess::new();
static IS_WANTED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Service {
    /// Each with the time when it was last seen in use.
    rings: Vec<(Arc<LocalRing>, Instant)>,
    congested: Vec<Arc<dyn FlowOwner>>,
    /// Present while the thread runs.
    bell: Option<Arc<Bell>>,
    /// When a pairing last needed the thread.
    last_wanted: Option<Instant>,
    failure: Option<Errno>,
}

/// The ring that `matches`, or else the one that `make` gives.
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

/// Has [`FlowOwner::on_stall_tick`] called at intervals.
pub fn watch_for_stall(owner: Arc<dyn FlowOwner>) {
    let mut service = lock(SERVICE.get());
    service.congested.push(owner);
    if let (1, Some(bell)) = (service.congested.len(), &service.bell) {
        bell.ring_itself();
    }
}

/// Has another process's service thread attend to a flow.
pub fn summon(process: ProcessToken, flow: Ticket) {
    process.ring_from_anywhere(doorbell::SERVICE, flow.0.as_bytes());
}

/// Whether the thread runs. If not, it is asked for, unless starting it has just failed.
pub(super) fn is_running() -> Result<bool> {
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
pub fn start_service_if_wanted(_: &Critical) {
    if IS_WANTED.load(Relaxed) && !signal::is_in_handler() && IS_WANTED.swap(false, Relaxed) {
        // Only one thread can have the doorbell's name.
        match start() {
            Ok(()) | Err(Errno::ADDRINUSE) => {}
            Err(error) => lock(SERVICE.get()).failure = Some(error),
        }
    }
}

#[cold]
fn start() -> Result<()> {
    let bell = Arc::new(Bell::open(doorbell::SERVICE)?);
    let its_bell = Arc::clone(&bell);
    let usual_mask = signal::change_mask(libc::SIG_BLOCK, SignalSet::MAX);
    let thread = std::thread::Builder::new()
        .name("sockaccel".into())
        .stack_size(STACK_BYTES)
        .spawn(move || run(its_bell));
    signal::change_mask(libc::SIG_SETMASK, usual_mask);
    thread.map_err(|_| Errno::NOMEM)?;
    let mut service = lock(SERVICE.get());
    // A thread that has ended already has dropped its reference.
    service.bell = (Arc::strong_count(&bell) > 1).then_some(bell);
    Ok(())
}

fn run(bell: Arc<Bell>) {
    let Some(critical) = Critical::enter() else {
        return;
    };
    let lifelines = lifeline::Holder::new();
    let mut next_tick = None;
    loop {
        let mut service = lock(SERVICE.get());
        let rings = service.rings_in_use();
        lifelines.hold(rings.iter().map(|ring| ring.lifeline()));
        if rings.is_empty()
            && service
                .last_wanted
                .is_none_or(|wanted| wanted.elapsed() > IDLE_LIMIT)
        {
            // The next thread needs the doorbell's name.
            drop(bell);
            *service = Service::default();
            return Doorbell::close_idle();
        }
        if next_tick.is_none() && !service.congested.is_empty() {
            next_tick = Some(Instant::now() + STALL_TICK);
        }
        drop(service);

        let mut entries: Vec<_> = rings.iter().map(|ring| ring.poll_entry()).collect();
        entries.push(bell.poll_entry());
        let limit = next_tick.map_or(IDLE_LIMIT, |tick| tick - Instant::now());
        let slept = poll::sleep(&critical, &mut entries, limit);
        if slept == Ok(0) && next_tick.is_none() && proc::is_last_thread() {
            // The program's threads have all ended, and the process ends with ours.
            return;
        }
        if slept.is_err_and(|error| error != Errno::INTR) {
            // The program has lowered RLIMIT_NOFILE below the number of entries.
            std::thread::sleep(STALL_TICK);
            entries
                .iter_mut()
                .for_each(|entry| entry.revents = entry.events);
        }
        for (ring, _) in rings
            .iter()
            .zip(&entries)
            .filter(|(_, entry)| entry.revents != 0)
        {
            ring.serve();
        }
        answer_summons(&bell, &rings);
        if next_tick.take_if(|tick| *tick <= Instant::now()).is_some() {
            let mut congested = mem::take(&mut lock(SERVICE.get()).congested);
            congested.retain(|owner| owner.on_stall_tick());
            lock(SERVICE.get()).congested.append(&mut congested);
        }
    }
}

/// Anyone can send a ticket, so it is only a hint to look at the flow.
fn answer_summons(bell: &Bell, rings: &[Arc<LocalRing>]) {
    let mut ticket = u64::new_zeroed();
    if bell.answer(ticket.as_mut_bytes()) == Ok(size_of_val(&ticket)) {
        for ring in rings {
            if let Some(index) = Ticket(ticket).index_on(ring) {
                ring.attend(index);
            }
        }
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
