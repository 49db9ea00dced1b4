//! What start-up, a panic, exec and exit do to sockets.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::duties::DUTIES;
use crate::handover::{Holding, Release, Unread};
use crate::ring::{nic, rdma};
use crate::socket::stream::await_orphans;
use crate::socket::{Loan, SOCKETS, Socket, ban, children, expect_exec, give_back_each, travel};
use crate::stats::{self, Reason};
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::panic;
use crate::{config, guardian, service};

/// Longer than the give-backs before an exec take. We do not see `execl` fail.
const EXEC_LIMIT: Duration = Duration::from_secs(5);

/// Reads the settings. Hooks that run earlier read them too.
pub fn start(_: &HookGuard) {
    panic::recover_with(recover);
    guardian::adopt_inherited();
    config::current();
    stats::reporter::adopt_inherited();
}

/// Gives every flow back, since whatever went wrong may be in a ring that they share.
fn recover() {
    for mut socket in SOCKETS.each() {
        let handle = socket.handle();
        let release = Release::for_now(Reason::InternalError, Unread::Keep);
        if !panic::survives(move || socket.give_back(release)) {
            // Locking it again distrusts it.
            drop(handle.lock());
        }
    }
    // A rule that its socket had yet to record, or had just forgotten, would take frames for good.
    nic::shut_down_all(Reason::InternalError);
}

fn is_borrowed(socket: &mut Socket) -> bool {
    socket.base().is_borrowed()
}

pub(super) fn is_on_nic(socket: &mut Socket) -> bool {
    matches!(socket, Socket::Stream(stream) if stream.is_on_nic())
}

pub(super) fn flush_borrowed() {
    give_back_each(is_borrowed, |_| {
        Release::for_now(Reason::ProcessChange, Unread::Flush)
    });
}

fn survives_exec(socket: &mut Socket) -> bool {
    let is_listener = matches!(socket, Socket::Listener(_));
    let base = socket.base();
    // A forked child does not know yet whether its parent still has the flow.
    let may_be_borrowed =
        !base.is_kernel_only() || base.is_borrowed() || base.holding() == Holding::Idle;
    may_be_borrowed
        && !is_listener
        && (base.descriptors.iter()).any(|&fd| KernelSocket(fd).survives_exec())
}

/// Most programs never look at the sockets that they inherit by oversight, and soon end. Says
/// whether there were any.
fn lend_inheritable(loan: Loan, call: &'static str) -> bool {
    let has_lent = Cell::new(false);
    give_back_each(survives_exec, |socket| {
        has_lent.set(true);
        travel::lend(socket, loan, call);
        // On a NIC ring they differ only for a stranded flow, which is not worth a reset here.
        let unread = match is_on_nic(socket) && matches!(loan, Loan::Spawn) {
            true => Unread::Keep,
            false => Unread::HandOver,
        };
        Release::for_now(Reason::HandedOver, unread)
    });
    has_lent.get()
}

/// Called before a child is made that we will know nothing of.
pub fn spawning_unseen(_: &HookGuard) {
    give_back_each(survives_exec, |socket| {
        socket.prepare_to_pass_on();
        socket.base().status.blame(Reason::HandedOver, "clone");
        Release::for_good(Reason::HandedOver, Unread::HandOver)
    });
}

/// Called before this process runs another program. If that fails, it carries on.
pub fn replacing_program(guard: &HookGuard) {
    expect_exec(EXEC_LIMIT);
    lend_inheritable(Loan::Exec, "exec");
    vanishing(guard);
    stats::withdraw();
}

pub fn exec_failed(_: &HookGuard) {
    expect_exec(Duration::ZERO);
}

/// Called before a call that ends this program without [`exiting`], unless it fails.
pub fn vanishing(_: &HookGuard) {
    await_orphans();
    // Left in the queues, bytes would still arrive, but a later holder could not read them.
    flush_borrowed();
    end_probes();
    rdma::drain_on_exit();
}

/// Another holder would keep the options that they have changed.
fn end_probes() {
    for mut socket in SOCKETS.each() {
        if let Socket::Stream(stream) = &mut *socket {
            stream.end_probe();
        }
    }
}

/// Called before posix_spawn, system or popen. [`children::settled`] has to follow.
pub fn spawning(_: &HookGuard) {
    children::starting();
    lend_inheritable(Loan::Spawn, "posix_spawn, popen or system");
}

/// Called before a vfork. A child that never calls [`children::name_vfork_child`] runs for ever.
pub fn vforking(guard: &HookGuard) {
    children::starting();
    match lend_inheritable(Loan::Spawn, "vfork") {
        true => children::vforking(guard),
        false => children::settled(guard, None),
    }
    // A flow can outlast the thread, with a dead partner's bytes. The child cannot start another.
    if SOCKETS.each().any(|mut socket| is_borrowed(&mut socket)) {
        let _ = service::require();
        service::start_if_wanted(guard, &DUTIES);
    }
    guard.expect_vfork();
}

/// Destructors and other threads may go on using sockets, so nothing is discarded.
pub fn exiting(_: &HookGuard) {
    ban::IS_EXITING.store(true, SeqCst);
    give_back_each(is_borrowed, |socket| {
        let unread = match (socket.base().holding().is_shared(), &socket) {
            (true, Socket::Datagram(_)) => Unread::HandOver,
            _ => Unread::Leave,
        };
        Release::for_now(Reason::ProcessChange, unread)
    });
    await_orphans();
    end_probes();
    rdma::drain_on_exit();
    stats::withdraw();
    stats::reporter::await_report();
}
