//! What fork, exec and exit do to sockets.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::borrow::{Schedule, Stage};
use super::epoll_set::EpollSet;
use super::give_back::Stranded;
use super::holders::Holding;
use super::pool::{Locked, Slots, Tenancy};
use super::state::Socket;
use super::table::{SETS, SOCKETS};
use crate::stats::{self, Reason};
use crate::sys::critical::Critical;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::Incarnation;
use crate::sys::private_fd::Registry;
use crate::{config, sys};

static USES_IO_URING: AtomicBool = AtomicBool::new(false);
/// Calls under way, such as system or exit, during which nothing is borrowed.
static PAUSES: AtomicU32 = AtomicU32::new(0);

pub(super) fn check_borrowing_allowed() -> Result<(), Reason> {
    match (USES_IO_URING.load(SeqCst), PAUSES.load(SeqCst)) {
        (true, _) => Err(Reason::IoUring),
        (false, 0) => Ok(()),
        (false, _) => Err(Reason::ProcessChange),
    }
}

/// Reads the settings. Hooks that run earlier read them too.
pub fn start(_: &Critical) {
    stats::configure(config::current().stats_dir.clone());
}

/// io_uring reads, writes, polls and closes where we cannot see.
pub fn uses_io_uring(_: &Critical) {
    if !USES_IO_URING.swap(true, SeqCst) {
        for socket in SOCKETS.each().filter(|socket| socket.borrow().is_some()) {
            socket.hand_back(Reason::IoUring, Stranded::Reset);
        }
    }
}

fn surviving_exec() -> impl Iterator<Item = Locked<Socket>> {
    SOCKETS.each().filter(|socket| {
        let is_settled = socket.pinned.is_some() && socket.borrow().is_none();
        !is_settled && (socket.descriptors.iter()).any(|&fd| KernelSocket(fd).survives_exec())
    })
}

/// Called before another program starts with this process's descriptors.
pub fn spawning(_: &Critical) {
    surviving_exec().for_each(|socket| socket.hand_over(Reason::HandedOver));
}

/// Called before this process runs another program. If that fails, it carries on.
pub fn replacing_program(critical: &Critical) {
    spawning(critical);
    // Left in the queues, bytes would still arrive, but a later holder could not read them.
    for socket in SOCKETS.each().filter(|socket| socket.borrow().is_some()) {
        socket.hand_back(Reason::ProcessChange, Stranded::Keep);
    }
    stats::withdraw();
}

/// Keeps inheritable sockets on the kernel while a command that we wait for runs.
pub struct Subcommand(());

impl Subcommand {
    pub fn start(_: &Critical) -> Self {
        PAUSES.fetch_add(1, SeqCst);
        for mut socket in surviving_exec() {
            socket.claim();
            socket.prepare_to_share();
            socket.hand_back(Reason::ProcessChange, Stranded::Reset);
        }
        Self(())
    }
}

impl Drop for Subcommand {
    fn drop(&mut self) {
        let _ = PAUSES.fetch_update(SeqCst, SeqCst, |pauses| pauses.checked_sub(1));
    }
}

pub fn exiting(_: &Critical) {
    PAUSES.fetch_add(1, SeqCst);
    // All partners are asked first, so that they answer side by side.
    for mut socket in SOCKETS.each().filter(|socket| socket.borrow().is_some()) {
        socket.give_back(Reason::ProcessChange);
    }
    for socket in SOCKETS.each() {
        socket.prepare_to_close(Reason::ProcessChange);
    }
    stats::withdraw();
}

/// Everything that a forked child will use, locked so that it is copied in one piece.
struct Frozen {
    registry: Registry,
    sets: Vec<MutexGuard<'static, Tenancy<EpollSet>>>,
    sockets: Vec<MutexGuard<'static, Tenancy<Socket>>>,
    _pools: (
        MutexGuard<'static, Slots<Socket>>,
        MutexGuard<'static, Slots<EpollSet>>,
    ),
    publishes_stats: bool,
    _critical: Critical,
}

type FrozenHeap = MutexGuard<'static, dlmalloc::Dlmalloc>;

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<(FrozenHeap, Frozen)>>> = const { Cell::new(None) };
}

pub fn before_fork() {
    let Some(critical) = Critical::enter() else {
        return;
    };
    let pools = (SOCKETS.freeze(), SETS.freeze());
    let mut sockets = pools.0.lock_all();
    (sockets.iter_mut().filter_map(|slot| slot.tenant.as_mut())).for_each(Socket::prepare_to_share);
    let frozen = Frozen {
        sets: pools.1.lock_all(),
        sockets,
        _pools: pools,
        publishes_stats: stats::is_published(),
        registry: Registry::lock(),
        _critical: critical,
    };
    FORKING.set(Some(ManuallyDrop::new((sys::allocator::freeze(), frozen))));
}

fn thaw_heap() -> Option<Frozen> {
    let (heap, frozen) = ManuallyDrop::into_inner(FORKING.take()?);
    drop(heap);
    Some(frozen)
}

pub fn after_fork_in_parent() {
    thaw_heap();
}

pub fn after_fork_in_child() {
    let Some(mut frozen) = thaw_heap() else {
        return;
    };
    Incarnation::begin_next();
    PAUSES.store(0, SeqCst);
    frozen.registry.close_all();
    drop(frozen.registry);
    for socket in frozen
        .sockets
        .iter_mut()
        .filter_map(|slot| slot.tenant.as_mut())
    {
        socket.inherit();
    }
    for set in frozen
        .sets
        .iter_mut()
        .filter_map(|slot| slot.tenant.as_mut())
    {
        set.inherit();
    }
    // A server's worker soon drops the privilege that it needs to publish beside its parent.
    if frozen.publishes_stats && rustix::process::geteuid().is_root() {
        stats::publish();
    }
}

impl Socket {
    fn inherit(&mut self) {
        self.stats = None;
        // The parent's link is not mapped here, and dropping it would speak for the parent.
        let stage = mem::replace(&mut self.stage, Stage::OnKernel);
        if !matches!(stage, Stage::OnKernel) {
            self.explain(Some(Reason::SharedWithProcess));
        }
        mem::forget(stage);
        self.holding = Holding::Idle;
        self.schedule = Schedule::new(config::current().borrow_after);
        self.in_kernel = Default::default();
        self.blocked = 0;
    }
}
