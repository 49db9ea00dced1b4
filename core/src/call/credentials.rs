//! A process that changes its credentials, and so may give up what a NIC ring amounts to.

use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::CapabilitySet;

use super::process::is_on_nic;
use super::{duties, guest};
use crate::handover::{Release, Unread};
use crate::ring::nic;
use crate::socket::ban::CREDENTIAL_CHANGES;
use crate::socket::{self, Socket};
use crate::stats::Reason;
use crate::sys::hook_guard::{HookGuard, is_vfork_child};
use crate::sys::{await_condition, privilege};
use crate::{config, guardian, host, service};

const RELEASE: Release = Release::for_now(Reason::NoPrivilege, Unread::Keep);

/// The capabilities that the calling thread had, of those that rings take.
pub struct Change(CapabilitySet);

/// A give-back from a NIC ring takes privileges, and nobody can tell whether the call will keep them.
pub fn begin_change(_: &HookGuard) -> Change {
    CREDENTIAL_CHANGES.get().fetch_add(1, SeqCst);
    if is_vfork_child() || nic::are_all_closed() && !service::is_alive() {
        return Change(CapabilitySet::empty());
    }
    let held = privilege::for_rings();
    socket::give_back_each(|socket| !held.is_empty() && is_on_nic(socket), |_| RELEASE);
    Change(held)
}

/// Called before a chroot, which hides /proc and /dev.
pub fn changing_root(guard: &HookGuard) {
    if !is_vfork_child() {
        socket::pid_namespace();
    }
    provide_queue_pairs(guard);
}

/// A guardian can make a trusted process's rules later, but not its queue pairs. This precedes the
/// loss of its privileges, or of its sight of the device.
pub fn provide_queue_pairs(guard: &HookGuard) {
    if !is_vfork_child()
        && nic::is_verbs_possible_under(config::current())
        && guest::arrive(guard)
        && privilege::has(CapabilitySet::NET_RAW)
        && guardian::find_lender().is_some()
        && service::require().is_ok()
    {
        service::start_if_wanted(guard, &duties::DUTIES);
        service::is_alive().then(nic::open_verbs_rings);
    }
}

/// A ring of the process's own would let it send any frame and take any flow.
pub fn end_change(_: &HookGuard, Change(held): Change) {
    if !held.is_empty() && !privilege::for_rings().contains(held) {
        // A stream with a partner is probed from now on, and datagrams have to be admitted anew.
        let has_ring =
            |socket: &mut Socket| matches!(socket, Socket::Datagram(it) if it.is_on_any_ring());
        socket::give_back_each(has_ring, |_| RELEASE);
        await_condition(guest::CLOSING_LIMIT, nic::shut_down_unlent);
        host::close_taps(false);
        host::follow_privileges();
    }
    // A handler may have forked, and the child counts afresh.
    let _ = (CREDENTIAL_CHANGES.get()).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}
