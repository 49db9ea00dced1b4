//! Ending the borrow of another process that does not answer, as when it is stopped. What its ring
//! holds already comes when it continues.
//!
//! Only XDP allows that. A verbs rule is its process's alone, and a NIC's copies would be delivered
//! again when that continues.

use std::sync::Arc;
use std::time::Duration;

use super::driver::Datagram;
use crate::handover::Retry;
use crate::ring::nic;
use crate::stats::Path;
use crate::sys::clock::Moment;
use crate::sys::network::{self, Interface};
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
    // A filter of the program's own would have prevented the borrow.
    if !nic::is_verbs_possible_under(settings) {
        let _ = socket.base.kernel().remove_filter();
    }
    let all = nic::interfaces();
    let on_xdp = (all.iter()).filter(|it| nic::choose_path(it) == Ok(Path::Xdp));
    if service::is_running().is_ok() {
        on_xdp.for_each(|interface| evict_on(socket, interface));
    }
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
