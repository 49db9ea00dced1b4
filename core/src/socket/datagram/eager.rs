//! An eager UDP socket: the service thread borrows it before any datagram has come or gone.

use std::sync::Arc;

use super::destination::Destination;
use super::driver::Datagram;
use super::dst_entry::DstEntry;
use super::source::Queue;
use super::{routing, steer};
use crate::handover::{Retry, SourcePhase};
use crate::ring::nic::{self, NicRing};
use crate::stats::Reason;
use crate::sys::clock::Moment;

/// About as long as the service thread takes over what it has been asked.
const CALLS_PER_TURN: u32 = 32;

/// The turn comes after a moment, since more options and joins tend to follow.
pub fn hurry(socket: &mut Datagram) {
    if nic::is_possible() && socket.base.local().is_some_and(|local| local.port() != 0) {
        socket.flows.has_received |= socket.base.needs_no_evidence();
        socket.flows.schedule = None;
        socket.hurry_after(Retry::Later);
    }
}

pub fn take_turn(socket: &mut Datagram) {
    let now = Moment::now();
    let Some(mut schedule) = socket.flows.schedule.filter(|it| it.due() <= Some(now)) else {
        return;
    };
    let lacks_ring = ask_for_rings(socket, now);
    schedule.put_off(CALLS_PER_TURN, now);
    socket.flows.schedule = lacks_ring.then_some(schedule);
    socket
        .base
        .wake_by(schedule.due().filter(|_| lacks_ring), now);
}

/// Says whether any was missing.
fn ask_for_rings(socket: &mut Datagram, now: Moment) -> bool {
    let options = match socket.check_borrowable() {
        Ok(options) => options,
        Err(reason) => {
            socket.show_path_or(reason);
            return reason != Reason::NotBusy;
        }
    };
    let peer = Destination::named(None, &options).filter(|it| !it.address.ip().is_loopback());
    let routes = &socket.flows.routes;
    let was_on_nic = |(it, entry): (&Destination, &DstEntry)| entry.last_interface.map(|_| *it);
    let mut wanted = Vec::from_iter(routes.iter().filter_map(was_on_nic).chain(peer));
    wanted.retain(|it| routes.get(it).is_none_or(|entry| entry.is_on_kernel()));
    wanted
        .iter()
        .for_each(|destination| routing::want(socket, destination, now));
    steer::ask_everywhere(socket, &options) || !wanted.is_empty()
}

/// Called when its sends get another TOS, and so other routes.
pub(super) fn prepare_routes(socket: &mut Datagram) {
    let Some(options) = socket
        .flows
        .options
        .clone()
        .filter(|_| socket.base.is_hurried())
    else {
        return;
    };
    let on_nic = socket
        .flows
        .routes
        .iter()
        .filter(|(_, entry)| entry.path().is_some());
    let named = on_nic.filter_map(|(known, _)| Destination::named(Some(known.address), &options));
    for destination in Vec::from_iter(named) {
        if !socket.flows.routes.contains_key(&destination) {
            routing::search_now(socket, &destination, Moment::now());
        }
    }
}

/// The NIC rings that it receives from.
pub fn rings(socket: &Datagram) -> impl Iterator<Item = &Arc<NicRing>> {
    socket
        .flows
        .sources
        .iter()
        .filter_map(|source| match &source.queue {
            Queue::Nic(ring, _) => Some(ring),
            Queue::Local(_) => None,
        })
}

/// A connected socket has to be able to send there.
pub fn is_on_ring(socket: &Datagram) -> bool {
    let flows = &socket.flows;
    let peer = (flows.options.as_ref()).and_then(|options| Destination::named(None, options));
    let has_route = |peer| (flows.routes.get(&peer)).is_some_and(|it| !it.is_on_kernel());
    socket.base.is_on_ring()
        && flows.steering_asked.is_empty()
        && flows.joins_awaited == 0
        && flows
            .sources
            .iter()
            .all(|source| source.phase != SourcePhase::Pending)
        && peer.is_none_or(has_route)
}
