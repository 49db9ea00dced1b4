//! We are a guest: the program's sandbox, threads, descriptors and memory are its own.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::Duration;

use super::duties::DUTIES;
use crate::handover::{Release, Unread};
use crate::ring::{local, nic, rdma};
use crate::socket::{self, SOCKETS, Socket, ban};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::private_fd::{self, Registry};
use crate::sys::seccomp::{self, Allowance};
use crate::sys::{allocator, await_condition, fault_guard, fork_guard, mapping, side_stack};
use crate::{config, epoll, service};

/// After letting go, nothing is borrowed for this long.
const ABSENCE: Duration = Duration::from_secs(10);
/// The service thread closes a NIC ring within a few of its ticks.
pub(super) const CLOSING_LIMIT: Duration = Duration::from_millis(500);

/// How long a call waits for the service thread to start, or to run a task.
const ANSWER_LIMIT: Duration = Duration::from_millis(500);

static HAS_ARRIVED: AtomicBool = AtomicBool::new(false);

/// Called before a socket or an epoll set is tracked, and says whether it may be. Until the first,
/// we have made only such system calls as the loader does.
#[inline]
pub(super) fn arrive(_: &HookGuard) -> bool {
    HAS_ARRIVED.load(Acquire) || arrive_first()
}

/// Called before a question to a socket that may be none of ours, and says whether that is allowed.
pub(super) fn may_ask(guard: &HookGuard) -> bool {
    HAS_ARRIVED.load(Acquire) || !seccomp::is_filtered() || arrive(guard)
}

/// Two threads may both run it, which does no harm.
#[cold]
fn arrive_first() -> bool {
    if seccomp::is_filtered() && !accept(seccomp::try_out(wanted(), || true)) {
        fork_guard::stand_down();
        return false;
    }
    fork_guard::arm();
    fault_guard::arm();
    side_stack::enable();
    allocator::map_reserve();
    HAS_ARRIVED.store(true, SeqCst);
    // Another thread may have withdrawn meanwhile.
    let is_sandboxed = ban::IS_SANDBOXED.load(SeqCst);
    is_sandboxed.then(fork_guard::stand_down).is_none()
}

/// Asking whether there are verbs devices is a system call, so only the settings count.
fn wanted() -> Allowance {
    let settings = config::current();
    let has_no_nic = settings.xdp.is_empty() && matches!(settings.verbs, config::Verbs::Off);
    match has_no_nic && !rdma::is_on() && settings.service_cpus.is_empty() {
        true => Allowance::Local,
        false => Allowance::Everything,
    }
}

/// Says whether anything may still be borrowed.
fn accept(allowance: Option<Allowance>) -> bool {
    if allowance == Some(Allowance::Local) {
        seccomp::restrict();
    }
    allowance != Some(Allowance::Nothing)
}

fn is_ours(socket: &mut Socket) -> bool {
    !matches!(socket, Socket::Listener(_)) && socket.base().holding().has_joined()
}

fn give_all_back(reason: Reason) {
    socket::give_back_each(is_ours, |_| Release::for_now(reason, Unread::Flush));
}

/// Their flows have left. It also catches a ring that is just being opened.
fn close_nic_rings(reason: Reason) {
    await_condition(CLOSING_LIMIT, || nic::shut_down_all(reason));
}

/// Leaves no ring, no thread and no descriptor of ours, until the result is dropped.
fn leave(reason: Reason) -> service::Pause {
    close_nic_rings(reason);
    let pause = service::pause();
    local::close_all();
    pause
}

/// Called before a seccomp filter is installed. `install` does that, unless it cannot be tried.
pub fn filtering(guard: &HookGuard, install: Option<&dyn Fn() -> bool>) {
    let allowance = match install {
        Some(_) if !arrive(guard) => return,
        Some(install) => seccomp::try_out(wanted(), install),
        None => Some(Allowance::Nothing),
    };
    let is_allowed = accept(allowance);
    if allowance == Some(Allowance::Local) && wanted() == Allowance::Everything {
        let has_device =
            |socket: &mut Socket| socket.base().is_borrowed() && socket.local_channel().is_none();
        socket::give_back_each(has_device, |_| {
            Release::for_now(Reason::Sandboxed, Unread::Flush)
        });
        close_nic_rings(Reason::Sandboxed);
    } else if !is_allowed {
        withdraw_for_good(Reason::Sandboxed);
    }
}

/// Every later call passes through, and we make no system call again.
fn withdraw_for_good(reason: Reason) {
    ban::IS_SANDBOXED.store(true, SeqCst);
    if HAS_ARRIVED.load(SeqCst) {
        // What a forked child has yet to use is its parent's too, who must not borrow it again.
        let carries_data = |socket: &mut Socket| !matches!(socket, Socket::Listener(_));
        socket::give_back_each(carries_data, |_| {
            Release::for_good(reason, Unread::HandOver)
        });
        epoll::control::expose_all();
        for mut socket in SOCKETS.each() {
            // From now on the program is to us as another holder, to which a late partner's bytes go.
            if socket.base().link().is_some() {
                socket.prepare_to_share();
                socket::settle(socket, Release::for_good(reason, Unread::Close));
            }
        }
        std::mem::forget(leave(reason));
        Registry::lock().close_all_but_pinned();
    }
    fork_guard::stand_down();
}

/// Frees our thread and our descriptors for a while, and says whether there were any.
pub fn let_go(_: &HookGuard) -> bool {
    if !private_fd::any_open() {
        return false;
    }
    ban::hold_back(ABSENCE);
    give_all_back(Reason::OutOfResources);
    leave(Reason::OutOfResources).extend(ABSENCE);
    Registry::lock().close_all_but_pinned();
    true
}

/// Called when the program has been given the lowest free number.
#[inline]
pub(super) fn note_number(guard: &HookGuard, fd: RawFd) {
    if private_fd::is_in_the_way(fd) {
        let_go(guard);
    }
}

/// Makes a call that fails in a process with a second thread, or would leave that behind.
pub fn without_thread<T>(guard: &HookGuard, call: impl FnOnce() -> T) -> T {
    if !service::is_alive() {
        return call();
    }
    let _ban = ban::Interlude::begin();
    give_all_back(Reason::ProcessChange);
    let pause = leave(Reason::ProcessChange);
    let outcome = call();
    drop(pause);
    service::start_if_wanted(guard, &DUTIES);
    outcome
}

/// Called after the calling thread alone has changed its credentials or its sandbox. Ours must
/// not keep more, and libc aborts if the next setuid succeeds in one thread and fails in another.
pub fn renew_thread(guard: &HookGuard) {
    if service::is_alive() {
        drop(service::pause());
        service::start_if_wanted(guard, &DUTIES);
        if service::has_failed() {
            give_all_back(Reason::OutOfResources);
        }
    }
}

/// Called after the calling thread has set no_new_privs. Ours does the same: another thread of the
/// program may be forbidding the start of a new one.
pub fn follow_no_new_privs(_: &HookGuard) {
    if service::is_alive() {
        let is_done = Arc::new(AtomicBool::new(false));
        let done = Arc::clone(&is_done);
        let follow = move || {
            let _ = rustix::thread::set_no_new_privs(true);
            done.store(true, SeqCst);
            None
        };
        service::schedule(follow, Duration::ZERO);
        await_condition(ANSWER_LIMIT, || {
            is_done.load(SeqCst) || !service::is_alive()
        });
    }
}

/// Called before the program forbids itself new threads, as HAProxy does. Ours then has to stay.
pub fn forbidding_threads(guard: &HookGuard) {
    if HAS_ARRIVED.load(Acquire) && !rustix::process::geteuid().is_root() {
        service::schedule(|| Some(service::PERIOD), Duration::ZERO);
        // Another thread may be halfway through starting it.
        await_condition(ANSWER_LIMIT, || {
            service::start_if_wanted(guard, &DUTIES);
            service::require() != Ok(false)
        });
    }
}

/// Makes an mlockall. It would fill and lock the queues that are mapped, and every later one.
pub fn locking_memory<T>(_: &HookGuard, call: impl FnOnce() -> T) -> T {
    let _ban = ban::Interlude::begin();
    mapping::note_locking(config::current().is_eager);
    if service::is_alive() {
        super::process::flush_borrowed();
        local::meetings::forget_all();
    }
    allocator::without_reserve(call)
}
