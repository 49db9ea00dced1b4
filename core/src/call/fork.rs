//! fork. It gives nothing back: a flow stays with its borrower until another process uses it.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;

use crate::epoll::{EpollSet, SETS};
use crate::fd::{Slots, Tenancy};
use crate::ring::local::meetings;
use crate::shm::arena;
use crate::socket::{SOCKETS, Socket};
use crate::sys::fork_guard;
use crate::sys::hook_guard::{HookGuard, errno, set_errno};
use crate::sys::per_process::Incarnation;
use crate::sys::private_fd::Registry;
use crate::{stats, sys};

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
    guard: HookGuard,
}

type FrozenHeap = MutexGuard<'static, sys::allocator::Heap>;

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<(FrozenHeap, Frozen)>>> = const { Cell::new(None) };
}

fn tenants<'a, T>(slots: &'a mut [MutexGuard<'_, Tenancy<T>>]) -> impl Iterator<Item = &'a mut T> {
    slots
        .iter_mut()
        .filter_map(|slot| slot.tenant.as_deref_mut())
}

pub fn before_fork() {
    let Some(guard) = HookGuard::enter() else {
        return;
    };
    meetings::forget_all();
    let pools = (SOCKETS.freeze(), SETS.freeze());
    let mut sockets = pools.0.lock_all();
    arena::note_fork();
    tenants(&mut sockets).for_each(Socket::prepare_to_fork);
    let mut sets = pools.1.lock_all();
    tenants(&mut sets).for_each(EpollSet::prepare_to_share);
    stats::prepare_to_fork();
    let frozen = Frozen {
        sets,
        sockets,
        _pools: pools,
        publishes_stats: stats::is_published(),
        registry: Registry::lock(),
        guard,
    };
    FORKING.set(Some(ManuallyDrop::new((sys::allocator::freeze(), frozen))));
}

fn thaw_heap() -> Option<Frozen> {
    let (heap, frozen) = ManuallyDrop::into_inner(FORKING.take()?);
    drop(heap);
    Some(frozen)
}

pub fn after_fork_in_parent() {
    // The guard would restore the errno from before the fork, which may have failed.
    let error = errno();
    thaw_heap();
    set_errno(error);
}

pub fn after_fork_in_child() {
    let Some(mut frozen) = thaw_heap() else {
        return;
    };
    frozen.guard.forget_vfork();
    Incarnation::begin_next();
    fork_guard::accept_fork();
    sys::fault_guard::resume();
    let wake_socket = crate::shm::inherited_wake_socket();
    frozen.registry.close_in_child(wake_socket);
    drop(frozen.registry);
    tenants(&mut frozen.sockets).for_each(Socket::inherit);
    tenants(&mut frozen.sets).for_each(EpollSet::inherit);
    // A server's worker soon drops the privilege that it needs to publish beside its parent.
    if frozen.publishes_stats && rustix::process::geteuid().is_root() {
        stats::publish();
    }
}
