//! What fork, exec and exit do to sockets.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::borrow::Stage;
use super::epoll_set::EpollSet;
use super::give_back::Stranded;
use super::holders::Holding;
use super::pool::{Locked, Slots, Tenancy};
use super::schedule::Schedule;
use super::state::{Origin, Socket};
use super::table::{SETS, SOCKETS};
use super::{children, io_uring, take_back};
use crate::stats::{self, Reason};
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::Incarnation;
use crate::sys::private_fd::Registry;
use crate::sys::{await_condition, fork_guard};
use crate::{config, sys};
use crate::{ring, service};

static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub static DUTIES: service::Duties = service::Duties {
    on_request: |number| {
        SOCKETS
            .by_number(number)
            .into_iter()
            .for_each(|mut socket| socket.attend())
    },
    scan: io_uring::look_for_unseen_use,
    on_wake: crate::capture::start_if_requested,
    each_second: super::queue_depths::publish,
};

pub(super) fn check_borrowing_allowed() -> Result<(), Reason> {
    match (io_uring::is_in_use(), IS_EXITING.load(SeqCst)) {
        _ if sys::panic::has_happened() => Err(Reason::InternalError),
        _ if sys::allocator::is_short() => Err(Reason::OutOfResources),
        (true, _) => Err(Reason::IoUring),
        (_, true) => Err(Reason::ProcessChange),
        _ => Ok(()),
    }
}

/// Reads the settings. Hooks that run earlier read them too.
pub fn start(_: &HookGuard) {
    sys::panic::recover_with(super::recovery::give_all_back);
    fork_guard::arm();
    crate::guardian::adopt_inherited();
    config::current();
    stats::reporter::adopt_inherited();
}

fn surviving_exec() -> impl Iterator<Item = Locked<Socket>> {
    SOCKETS.each().filter(|socket| {
        // A forked child does not know yet whether its parent still has the flow.
        let may_be_borrowed = socket.pinned.is_none()
            || socket.is_borrowed()
            || socket.holding == Holding::Idle && socket.origin != Origin::Listener;
        may_be_borrowed && (socket.descriptors.iter()).any(|&fd| KernelSocket(fd).survives_exec())
    })
}

/// Most programs never look at the sockets that they inherit by oversight, and soon end.
fn lend_inheritable() {
    for mut socket in surviving_exec() {
        socket.lend();
        socket.hand_back(Reason::HandedOver, Stranded::Reset);
    }
}

/// Called before a child is made that we will know nothing of.
pub fn spawning_unseen(_: &HookGuard) {
    surviving_exec().for_each(|socket| socket.hand_over(Reason::HandedOver));
}

/// Called before this process runs another program. If that fails, it carries on.
pub fn replacing_program(guard: &HookGuard) {
    lend_inheritable();
    vanishing(guard);
    stats::withdraw();
}

/// Called before a call that ends this program without [`exiting`], unless it fails.
pub fn vanishing(_: &HookGuard) {
    // Left in the queues, bytes would still arrive, but a later holder could not read them.
    for socket in SOCKETS.each().filter(|socket| socket.is_borrowed()) {
        socket.hand_back(Reason::ProcessChange, Stranded::Keep);
    }
    ring::rdma::drain_on_exit();
}

/// Called before posix_spawn, system or popen. [`children::settled`] has to follow.
pub fn spawning(_: &HookGuard) {
    children::starting();
    lend_inheritable();
}

/// Destructors and other threads may go on using sockets, so nothing is discarded.
pub fn exiting(_: &HookGuard) {
    IS_EXITING.store(true, SeqCst);
    let borrowed = || SOCKETS.each().filter(|socket| socket.is_borrowed());
    borrowed().for_each(|mut socket| socket.give_back_to_close(Reason::ProcessChange));
    await_condition(Stranded::Keep.patience(), || {
        borrowed().all(|mut socket| {
            socket.finish_draining();
            socket
                .link()
                .is_none_or(|link| link.channel.ring().is_partner_gone())
        })
    });
    for mut socket in borrowed() {
        match socket.holding {
            Holding::Alone if !socket.is_stream() || socket.only_awaits_partner() => {}
            _ if !socket.is_stream() => {
                drop(socket.hand_back(Reason::ProcessChange, Stranded::Reset))
            }
            Holding::Alone => take_back::reset_on_close(socket.kernel()),
            _ if socket.only_awaits_partner() => (socket
                .hand_back(Reason::ProcessChange, Stranded::Keep))
            .filter(|socket| socket.is_borrowed())
            .into_iter()
            .for_each(|mut socket| socket.abort(Reason::ProcessChange)),
            _ => socket.abort(Reason::ProcessChange),
        }
    }
    ring::rdma::drain_on_exit();
    stats::withdraw();
    stats::reporter::await_report();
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
    _guard: HookGuard,
}

type FrozenHeap = MutexGuard<'static, sys::allocator::Heap>;

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<(FrozenHeap, Frozen)>>> = const { Cell::new(None) };
}

pub fn before_fork() {
    let Some(guard) = HookGuard::enter() else {
        return;
    };
    let pools = (SOCKETS.freeze(), SETS.freeze());
    let mut sockets = pools.0.lock_all();
    (sockets.iter_mut().filter_map(|slot| slot.tenant.as_mut())).for_each(Socket::prepare_to_share);
    let mut sets = pools.1.lock_all();
    (sets.iter_mut().filter_map(|slot| slot.tenant.as_mut())).for_each(EpollSet::prepare_to_share);
    let frozen = Frozen {
        sets,
        sockets,
        _pools: pools,
        publishes_stats: stats::is_published(),
        registry: Registry::lock(),
        _guard: guard,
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
    fork_guard::accept_fork();
    frozen
        .registry
        .close_all_but(crate::shm::inherited_wake_socket());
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
        mem::forget(self.datagrams.take());
        if !matches!(stage, Stage::OnKernel) || self.is_on_ring() {
            self.explain(Reason::SharedWithProcess);
        }
        mem::forget(stage);
        self.holding = Holding::Idle;
        self.has_marked_edit = false;
        self.schedule = Schedule::default();
        self.in_kernel = Default::default();
        self.blocked = 0;
    }
}
