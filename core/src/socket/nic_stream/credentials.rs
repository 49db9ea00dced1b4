//! A process that changes its credentials, and so may lose what a give-back takes.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::guardian;
use crate::socket::table::SOCKETS;
use crate::stats::Reason;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};
use crate::sys::per_process::PerProcess;

static CREDENTIAL_CHANGES: PerProcess<AtomicUsize> = PerProcess::new();

pub(super) fn are_credentials_changing() -> bool {
    CREDENTIAL_CHANGES.get().load(SeqCst) > 0
}

/// Called before the process may lose the privileges that a give-back takes.
pub fn begin_credential_change(_: &HookGuard) {
    CREDENTIAL_CHANGES.get().fetch_add(1, SeqCst);
    let parked = || {
        SOCKETS
            .each()
            .filter(|socket| socket.connection().is_some())
    };
    if !is_vfork_child() && parked().count() > 0 && !guardian::is_present() {
        parked().for_each(|mut socket| socket.give_back(Reason::NoPrivilege));
    }
}

pub fn end_credential_change(_: &HookGuard) {
    // A handler may have forked, and the child counts afresh.
    let _ = (CREDENTIAL_CHANGES.get()).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}
