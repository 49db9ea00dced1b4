//! The process's NIC rings: opened on demand by the service thread, watched, and closed when idle.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;

use super::{NicRing, Obstacle, Steering};
use crate::config::{self, Spin, Verbs};
use crate::guardian;
use crate::handover::Refusal;
use crate::proto::Framing;
use crate::ring::{verbs, xdp};
use crate::service::{self, Task};
use crate::shm::doorbell;
use crate::stats::{Path, Reason, RingStats};
use crate::sys::clock::Moment;
use crate::sys::network::{self, Interface, InterfaceKind, Monitor};
use crate::sys::per_process::PerProcess;
use crate::sys::{allocator, await_condition, hook_guard, lock, privilege, seccomp};

/// How often a ring is polled on behalf of a program that is busy elsewhere.
pub const TICK: Duration = Duration::from_millis(5);
const HEALTH_GAP: Duration = Duration::from_secs(1);
/// A ring outlives its last flow by this long.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// The same until its first, since a slow flow takes long to ask again.
const UNUSED_LIMIT: Duration = Duration::from_secs(60);
/// While a guardian starts.
const OPENING_GAP: Duration = Duration::from_millis(2);
/// Long enough for a second try at starting one.
const GUARDIAN_LIMIT: Duration = Duration::from_secs(3);
const OPENING_LIMIT: Duration = Duration::from_secs(1);

/// By interface and lane.
static RINGS: PerProcess<Mutex<BTreeMap<(u32, u8), Entry>>> = PerProcess::new();
static HAS_VERBS_DEVICES: PerProcess<OnceLock<bool>> = PerProcess::new();
/// Held while libibverbs opens or closes a device, when it has descriptors that we do not list.
static DEVICE_CHANGE: PerProcess<Mutex<()>> = PerProcess::new();
static NETWORK_REVISION: AtomicU64 = AtomicU64::new(0);

enum Entry {
    Opening,
    Open(Arc<NicRing>),
    /// Until then, nobody tries again.
    Refused(Obstacle, Moment),
}

impl Entry {
    fn refused(obstacle: Obstacle) -> Self {
        Self::Refused(obstacle, Moment::now() + obstacle.pause())
    }
}

/// Changes whenever a route, a neighbour or an interface may have, while any ring is open.
#[inline]
pub fn network_revision() -> u64 {
    NETWORK_REVISION.load(Acquire)
}

fn note_network_change() {
    NETWORK_REVISION.fetch_add(1, Release);
}

/// Fails if the interface has no ring and would get none. It opens nothing.
pub fn check_possible(interface: u32, lane: u8) -> Result<Option<Arc<NicRing>>, Refusal> {
    let rings = lock(RINGS.get());
    let mut others = rings.range((interface, 0)..=(interface, u8::MAX));
    let working = |(_, entry): (_, &Entry)| match entry {
        Entry::Open(ring) if ring.failure().is_none() => Some(Arc::clone(ring)),
        _ => None,
    };
    match rings.get(&(interface, lane)) {
        // Without a guardian, or past a limit on locked memory, a second ring cannot be had.
        Some(Entry::Refused(obstacle, _))
            if !matches!(obstacle, Obstacle::Starting | Obstacle::LinkDown)
                && let Some(ring) = others.find_map(working) =>
        {
            return Ok(Some(ring));
        }
        Some(Entry::Open(ring)) => return ring.failure().map_or(Ok(Some(Arc::clone(ring))), Err),
        Some(Entry::Opening) => return Ok(None),
        Some(&Entry::Refused(obstacle, until)) if Moment::now() < until => {
            return Err(obstacle.refusal());
        }
        _ => drop(rings),
    }
    let obstacle = (network::interface(interface).ok()).and_then(|it| choose_path(&it).err());
    let Some(obstacle) = obstacle.or(seccomp::is_restricted().then(|| Reason::Sandboxed.into()))
    else {
        return Ok(None);
    };
    enter_if_closed((interface, lane), Entry::refused(obstacle));
    Err(obstacle.refusal())
}

fn enter_if_closed(place: (u32, u8), entry: Entry) -> bool {
    let mut rings = lock(RINGS.get());
    let is_closed = matches!(rings.get(&place), None | Some(Entry::Refused(..)));
    is_closed.then(|| rings.insert(place, entry)).is_some()
}

/// The interface's ring for a lane. It never waits: the first call has the service thread open the ring.
pub fn find(interface: u32, lane: u8) -> Result<Arc<NicRing>, Refusal> {
    if let Some(ring) = check_possible(interface, lane)? {
        return Ok(ring);
    }
    service::require().map_err(|_| Reason::OutOfResources)?;
    if enter_if_closed((interface, lane), Entry::Opening) {
        let is_for_program = !hook_guard::is_service() || privilege::may_process_send_frames();
        let (is_entitled, asked) = (
            is_for_program && privilege::may_send_frames(),
            Moment::now(),
        );
        let open = move || {
            let may_wait = asked.elapsed() < GUARDIAN_LIMIT;
            // The service thread may have kept what the program has dropped.
            let opened = match !is_entitled && privilege::may_send_frames() {
                true => Err(Obstacle::NoPrivilege),
                false => Keeper::start(interface, lane, may_wait),
            };
            if matches!(opened, Err(Obstacle::Starting)) && may_wait {
                return Some(OPENING_GAP);
            }
            let entry = opened.map_or_else(Entry::refused, Entry::Open);
            lock(RINGS.get()).insert((interface, lane), entry);
            None
        };
        service::schedule(open, Duration::ZERO);
    }
    Err(Obstacle::Starting.refusal())
}

/// Call it once the flows have left. Any rule that is still there goes with its ring. Says whether
/// they have all closed.
pub fn shut_down_all(reason: Reason) -> bool {
    shut_down(reason, |_| true)
}

/// Leaves the service thread no rule to remove, in case it never gets to that.
pub fn remove_overdue_rules() {
    let open = |entry: &Entry| match entry {
        Entry::Open(ring) => Some(Arc::clone(ring)),
        _ => None,
    };
    let rings = Vec::from_iter(lock(RINGS.get()).values().filter_map(open));
    rings.iter().for_each(|ring| ring.remove_overdue_rules());
}

/// The same as [`shut_down_all`] for a process that has dropped its privileges.
pub fn shut_down_unlent() -> bool {
    shut_down(Reason::NoPrivilege, |ring| !is_lent(ring))
}

fn shut_down(reason: Reason, is_meant: fn(&NicRing) -> bool) -> bool {
    let (mut rings, mut is_any_opening) = (Vec::new(), false);
    for entry in lock(RINGS.get()).values() {
        match entry {
            Entry::Open(ring) => rings.push(Arc::clone(ring)),
            Entry::Opening => is_any_opening = true,
            Entry::Refused(..) => {}
        }
    }
    rings.retain(|ring| is_meant(ring));
    for ring in &rings {
        ring.fail(reason.into());
        Steering::of_all(ring).release(ring);
        ring.remove_overdue_rules();
    }
    rings.is_empty() && !is_any_opening
}

/// A verbs ring outlasts the privileges that opened it if the guardian will make its rules. An
/// AF_XDP ring does not, for the process holds the rules' map.
fn is_lent(ring: &NicRing) -> bool {
    ring.path == Path::Verbs && guardian::lender().is_some()
}

/// Opens the ring of each interface that is likely to have one, and waits for that.
pub fn open_verbs_rings() {
    let is_named = matches!(config::current().verbs, Verbs::Only(_));
    let mut interfaces = network::interfaces().unwrap_or_default();
    interfaces.retain(|it| {
        let is_nic = !matches!(
            it.kind,
            InterfaceKind::Loopback | InterfaceKind::Veth | InterfaceKind::Other
        );
        (is_named || is_nic) && !it.addresses.is_empty() && choose_path(it) == Ok(Path::Verbs)
    });
    interfaces.iter().for_each(|it| drop(find(it.index, 0)));
    await_condition(OPENING_LIMIT, || {
        !(lock(RINGS.get()).values()).any(|entry| matches!(entry, Entry::Opening))
    });
}

/// Keeps devices from opening and closing, for a call that closes every descriptor but ours. The wait
/// is bounded, since the library may need a lock that the caller holds.
pub fn hold_devices() -> Option<MutexGuard<'static, ()>> {
    let mut held = None;
    await_condition(OPENING_LIMIT, || {
        held = match DEVICE_CHANGE.get().try_lock() {
            Err(TryLockError::Poisoned(held)) => Some(held.into_inner()),
            attempt => attempt.ok(),
        };
        held.is_some()
    });
    held
}

pub fn are_all_closed() -> bool {
    (lock(RINGS.get()).values()).all(|entry| matches!(entry, Entry::Refused(..)))
}

/// The host's interfaces. They are read again after each change that an open ring has heard of.
pub fn interfaces() -> Arc<[Interface]> {
    type Listed = Option<(u64, Arc<[Interface]>)>;
    static LISTED: PerProcess<Mutex<Listed>> = PerProcess::new();
    let is_heard = |entry: &Entry| matches!(entry, Entry::Open(ring) if ring.obstacle().is_none());
    // A ring that fails or closes raises the revision.
    let revision = network_revision();
    let is_watched = lock(RINGS.get()).values().any(is_heard);
    let mut listed = lock(LISTED.get());
    if let Some((_, all)) = listed
        .as_ref()
        .filter(|(known, _)| is_watched && *known == revision)
    {
        return Arc::clone(all);
    }
    let all = network::interfaces().map(Arc::<[_]>::from).ok();
    *listed = all
        .clone()
        .filter(|_| is_watched)
        .map(|all| (revision, all));
    all.unwrap_or_default()
}

/// Whether the settings and the machine leave any interface a chance of a ring.
pub fn is_possible() -> bool {
    is_possible_under(config::current())
}

pub fn is_possible_under(settings: &config::Settings) -> bool {
    !settings.xdp.is_empty() || is_verbs_possible_under(settings)
}

pub fn is_verbs_possible_under(settings: &config::Settings) -> bool {
    matches!(settings.verbs, Verbs::Only(_))
        || matches!(settings.verbs, Verbs::Auto) && has_verbs_devices()
}

pub fn has_verbs_devices() -> bool {
    *HAS_VERBS_DEVICES
        .get()
        .get_or_init(|| rustix::fs::stat("/dev/infiniband").is_ok())
}

/// Cheap, so that a host with no NIC to offer never starts a thread or loads a library.
pub fn choose_path(interface: &Interface) -> Result<Path, Obstacle> {
    let settings = config::current();
    match &settings.verbs {
        _ if settings.xdp.contains(&interface.name) => Ok(Path::Xdp),
        Verbs::Auto if has_verbs_devices() => Ok(Path::Verbs),
        Verbs::Only(names) if names.contains(&interface.name) => Ok(Path::Verbs),
        _ => Err(Obstacle::NoDevice),
    }
}

fn open(interface: &Interface, may_wait: bool) -> Result<NicRing, Obstacle> {
    let (settings, path) = (config::current(), choose_path(interface)?);
    let vlan = match interface.kind {
        InterfaceKind::Loopback if path == Path::Verbs => return Err(Obstacle::NoDevice),
        InterfaceKind::Loopback | InterfaceKind::Other => return Err(Obstacle::Stacked),
        _ if !interface.is_running => return Err(Obstacle::LinkDown),
        InterfaceKind::Vlan { id, .. } if path == Path::Verbs => Some(id),
        _ => None,
    };
    let stats = RingStats::open(path, 0).on_interface(&interface.name);
    let nic = match path {
        Path::Xdp => xdp::open(interface, settings, may_wait, stats.clone()),
        _ => {
            let _change = lock(DEVICE_CHANGE.get());
            verbs::open(interface, stats.clone())
        }
    }?;
    let framing = Framing {
        mac: interface.mac,
        vlan,
        accepts_unfinished_checksum: false,
    };
    Ok(NicRing::new(interface.index, path, framing, nic, stats))
}

/// Looks after one open ring.
struct Keeper {
    ring: Arc<NicRing>,
    opened_as: Interface,
    lane: u8,
    /// Under an XDP ring.
    ports: Option<Vec<u32>>,
    monitor: Monitor,
    alarms: Option<RawFd>,
    /// Watched while the program does not poll, so that ACKs and the next segments go out at once.
    arrivals: Option<RawFd>,
    health_checked: Moment,
    /// When it counts as idle, unless it is used before.
    idle_at: Moment,
    had_privilege: bool,
}

impl Keeper {
    fn start(index: u32, lane: u8, may_wait: bool) -> Result<Arc<NicRing>, Obstacle> {
        // A child that is forked from now on needs it to ask for its flows.
        let monitor = doorbell::wake_sender().and_then(|_| Monitor::open());
        let monitor = monitor.map_err(|_| Reason::OutOfResources)?;
        let interface = network::interface(index).map_err(|_| Obstacle::LinkDown)?;
        let had_privilege = privilege::may_process_send_frames();
        let opened = open(&interface, may_wait);
        let text = opened.as_ref().map_or_else(
            |&obstacle| Reason::from(obstacle).text(),
            |ring| ring.path.name(),
        );
        if !matches!(opened, Err(Obstacle::Starting)) {
            log::info!("ring on {:?}: {text}", interface.name);
        }
        let ring = Arc::new(opened?);
        ring.link_mtu.store(interface.mtu, Release);
        let keeper = Self {
            alarms: None,
            ring: Arc::clone(&ring),
            arrivals: None,
            ports: (ring.path == Path::Xdp)
                .then(|| xdp::ports_under(&interface))
                .flatten(),
            opened_as: interface,
            lane,
            monitor,
            health_checked: Moment::now(),
            idle_at: Moment::now() + UNUSED_LIMIT,
            had_privilege,
        };
        // Opening can take longer than a change of credentials waits.
        if keeper.has_lost_privilege() && !is_lent(&ring) {
            return Err(Obstacle::NoPrivilege);
        }
        service::schedule(keeper, TICK);
        Ok(ring)
    }

    fn has_lost_privilege(&self) -> bool {
        self.had_privilege && !privilege::may_process_send_frames()
    }

    /// One that is lent could not be opened again.
    fn may_close_as_idle(&self) -> bool {
        Moment::now() > self.idle_at && !self.ring.disturbs_link && !self.has_lost_privilege()
    }

    fn check(&mut self) -> Result<(), Obstacle> {
        // A connection whose buffers cannot grow would stall.
        if allocator::is_short() {
            return Err(Reason::OutOfResources.into());
        }
        let changes = self.monitor.drain();
        let read = || network::interface(self.opened_as.index).map_err(|_| Obstacle::LinkDown);
        let now = changes.interfaces.then(read).transpose()?;
        (now.iter()).for_each(|now| self.ring.link_mtu.store(now.mtu, Release));
        if changes.interfaces || changes.next_hops {
            note_network_change();
            self.ring.tell_connections();
        }
        if let Some(now) = now {
            let then = &self.opened_as;
            // Attaching an XDP program can itself take the carrier away, which that device allows for.
            if !now.is_running && self.ring.path != Path::Xdp {
                return Err(Obstacle::LinkDown);
            }
            if self.ring.path == Path::Verbs {
                verbs::check_vlans(&now)?;
            }
            // The XDP program runs on all of a bond's ports, and the bond itself sends.
            let is_followed =
                |kind| self.ring.path == Path::Xdp && matches!(kind, InterfaceKind::Bond(_));
            let is_same_kind = now.kind == then.kind || is_followed(now.kind);
            // Opening keeps a bond's new port from stripping VLAN tags.
            let has_new_port = self.ports.as_ref().is_some_and(|known| {
                xdp::ports_under(&now).is_some_and(|all| all.iter().any(|it| !known.contains(it)))
            });
            // The buffers were sized for the old MTU.
            if now.mac != then.mac || !is_same_kind || now.mtu > then.mtu || has_new_port {
                return Err(Obstacle::Starting);
            }
        }
        // The program may have had the descriptor moved.
        self.alarms = self.ring.with_nic(|nic| nic.alarms()).flatten();
        let has_alarm = self.alarms.is_some_and(crate::sys::poll::is_readable);
        if changes.interfaces || has_alarm || self.health_checked.elapsed() >= HEALTH_GAP {
            self.health_checked = Moment::now();
            if self.has_lost_privilege() && !is_lent(&self.ring) {
                return Err(Obstacle::NoPrivilege);
            }
            if let Some(check) = self.ring.with_nic(|nic| nic.slow_check()).flatten() {
                check.run()?;
            }
            self.ring.with_nic(|nic| nic.check_health()).transpose()?;
        }
        Ok(())
    }

    /// Returns when to try again, if a sink has been attached meanwhile.
    fn close(&self, obstacle: Obstacle) -> Option<Duration> {
        self.ring.fail(obstacle);
        let change = (self.ring.path == Path::Verbs).then(|| lock(DEVICE_CHANGE.get()));
        if !self.ring.close_if_unused() {
            return Some(TICK);
        }
        drop(change);
        note_network_change();
        lock(RINGS.get()).insert((self.opened_as.index, self.lane), Entry::refused(obstacle));
        None
    }
}

impl Task for Keeper {
    fn run(&mut self) -> Option<Duration> {
        if self.ring.obstacle().is_none()
            && let Err(obstacle) = self.check()
        {
            let text = Reason::from(obstacle).text();
            log::info!("ring on {:?}: {text}", self.opened_as.name);
            self.ring.fail(obstacle);
            note_network_change();
        }
        if self.arrivals.is_some() {
            self.ring.end_watch();
        }
        let is_attended = config::current().spin == Spin::Forever && self.ring.was_polled();
        self.ring.tick();
        self.arrivals = self.ring.watch_if_neglected();
        let has_rules = self.ring.has_rules();
        if self.ring.take_has_sent() || has_rules {
            self.idle_at = Moment::now() + IDLE_LIMIT;
        }
        match self.ring.obstacle() {
            // Each tick disturbs the thread that spins on the ring, and leaves us only the timers.
            None if has_rules && is_attended => Some(service::until_beat()),
            _ if has_rules => Some(TICK),
            Some(obstacle) => self.close(obstacle),
            None if self.may_close_as_idle() => self.close(Obstacle::Starting),
            None => Some(4 * TICK),
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let all = [Some(self.monitor.fd()), self.alarms, self.arrivals];
        let is_working = |_: &RawFd| self.ring.obstacle().is_none();
        all.into_iter().flatten().filter(is_working).collect()
    }
}
