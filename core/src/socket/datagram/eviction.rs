//! Ending the borrow of another process that does not answer, as when it is stopped. What its ring
//! holds already comes when it continues.
//!
//! Only XDP allows that. A verbs rule is its process's alone, and a NIC's copies would be delivered
//! again when that continues.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use super::driver::Datagram;
use super::{filter, group_filter};
use crate::handover::Retry;
use crate::ring::nic;
use crate::stats::Path;
use crate::sys::clock::Moment;
use crate::sys::network::{self, Interface, InterfaceKind};
use crate::{config, service};

const RETRY_GAP: Duration = Duration::from_millis(2);
/// For our own ring to open, with which we get the interface's rules.
const OPENING_LIMIT: Duration = Duration::from_secs(5);

/// This process is one of the socket's users, so nobody borrows it anew meanwhile.
pub fn evict_driver(socket: &mut Datagram) {
    let settings = config::current();
    if settings.xdp.is_empty() {
        return;
    }
    let all = nic::interfaces();
    // An eBPF filter of the program's own would have prevented the borrow.
    if !nic::is_verbs_possible_under(settings) || !may_get_copies(socket, &all) {
        filter::remove_ours(socket.base.kernel());
    }
    let on_xdp = (all.iter()).filter(|it| nic::choose_path(it) == Ok(Path::Xdp));
    if service::require().is_ok() {
        on_xdp.for_each(|interface| evict_on(socket, interface));
    }
}

/// Whether it has joined a group on an interface that is for verbs. The kernel is asked, since the
/// borrower may have made joins that we have not seen.
fn may_get_copies(socket: &mut Datagram, all: &[Interface]) -> bool {
    let kernel = socket.base.kernel();
    let is_for_verbs = |it: &&Interface| {
        it.kind != InterfaceKind::Loopback && nic::choose_path(it) == Ok(Path::Verbs)
    };
    let on_verbs = Vec::from_iter(all.iter().filter(is_for_verbs).map(|it| it.index));
    let is_member = |&(interface, group): &_| {
        on_verbs.contains(&interface)
            && matches!(
                group_filter::membership(kernel, interface, group),
                Ok(Some(_))
            )
    };
    let may_have_joined =
        |family| network::groups(family).map_or(true, |groups| groups.iter().any(is_member));
    let families = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    socket.options().namespace != network::namespace()
        || !on_verbs.is_empty() && families.into_iter().any(may_have_joined)
}

fn evict_on(socket: &mut Datagram, interface: &Interface) {
    let (index, began) = (interface.index, Moment::now());
    let life = Arc::downgrade(socket.flows.life.get_or_insert_default());
    let options = socket.options();
    let addresses = interface.addresses.iter().copied();
    let covered = addresses.filter(|&address| options.covers(address));
    let keys = Vec::from_iter(covered.map(|address| options.key_for(address)));
    if keys.is_empty() || options.namespace != network::namespace() {
        return;
    }
    let evict = move || match nic::find(index, 0) {
        // Once we have closed the socket, the rules may be those of a new borrow.
        _ if life.strong_count() == 0 => None,
        Ok(ring) => {
            nic::evict(&ring, &keys);
            None
        }
        Err(refusal) => {
            (refusal.retry == Retry::Soon && began.elapsed() < OPENING_LIMIT).then_some(RETRY_GAP)
        }
    };
    service::schedule(evict, Duration::ZERO);
}
