//! A process that changes its credentials, and so may give up what a NIC ring amounts to.

use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::CapabilitySet;

use super::guest;
use crate::handover::{Release, Unread};
use crate::host;
use crate::ring::nic;
use crate::socket::ban::CREDENTIAL_CHANGES;
use crate::socket::{self, Socket};
use crate::stats::Reason;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};
use crate::sys::{await_condition, privilege};

const RELEASE: Release = Release::for_now(Reason::NoPrivilege, Unread::Keep);

/// The capabilities that the calling thread had, of those that rings take.
pub struct Change(CapabilitySet);

/// A give-back from a NIC ring takes privileges, and nobody can tell whether the call will keep them.
pub fn begin_change(_: &HookGuard) -> Change {
    CREDENTIAL_CHANGES.get().fetch_add(1, SeqCst);
    if is_vfork_child() {
        return Change(CapabilitySet::empty());
    }
    nic::open_verbs_rings_ahead();
    if nic::are_all_closed() {
        return Change(CapabilitySet::empty());
    }
    let held = privilege::for_rings();
    let is_on_nic = |socket: &mut Socket| matches!(socket, Socket::Stream(it) if it.is_on_nic());
    socket::give_back_each(|socket| !held.is_empty() && is_on_nic(socket), |_| RELEASE);
    Change(held)
}

/// A ring of the process's own would let it send any frame and take any flow.
pub fn end_change(_: &HookGuard, Change(held): Change) {
    if !held.is_empty() && !privilege::for_rings().contains(held) {
        let has_ring =
            |socket: &mut Socket| matches!(socket, Socket::Datagram(it) if it.uses_nic());
        socket::give_back_each(has_ring, |_| RELEASE);
        await_condition(guest::CLOSING_LIMIT, nic::shut_down_unlent);
        host::close_taps(false);
    }
    // A handler may have forked, and the child counts afresh.
    let _ = (CREDENTIAL_CHANGES.get()).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}
