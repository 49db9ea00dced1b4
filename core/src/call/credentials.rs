//! A process that changes its credentials, and so may lose what a give-back from a NIC ring takes.

use std::sync::atomic::Ordering::SeqCst;

use crate::guardian;
use crate::handover::{Release, Unread};
use crate::socket::ban::CREDENTIAL_CHANGES;
use crate::socket::{self, SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};

pub fn begin_change(_: &HookGuard) {
    CREDENTIAL_CHANGES.get().fetch_add(1, SeqCst);
    let is_parked = |socket: &mut Socket| {
        socket.is_in_transit() || matches!(socket, Socket::Stream(it) if it.connection().is_some())
    };
    if !is_vfork_child()
        && SOCKETS.each().any(|mut socket| is_parked(&mut socket))
        && !guardian::is_present()
    {
        socket::give_back_each(is_parked, |_| {
            Release::for_now(Reason::NoPrivilege, Unread::Keep)
        });
    }
}

pub fn end_change(_: &HookGuard) {
    // A handler may have forked, and the child counts afresh.
    let _ = (CREDENTIAL_CHANGES.get()).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}
