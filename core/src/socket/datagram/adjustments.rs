//! Following a join, a leave or a new SO_RCVBUF while the socket stays on its NIC rings.

use std::net::IpAddr;
use std::sync::Arc;

use super::driver::Datagram;
use super::options::{Options, queue_limit};
use super::source::{Queue, RxSource};
use super::{group_filter, steer};
use crate::handover::{Refusal, SourcePhase};
use crate::host;
use crate::stats::{Reason, SocketCounter};

/// Groups that have been left stay diverted, until there are this many more than it has joined.
const MOST_LEFT: usize = 256;

fn is_open_on_nic(source: &RxSource) -> bool {
    source.channel().is_none() && source.phase == SourcePhase::Open
}

/// Whether the service thread has nothing under way, which would go by the old state of things.
fn is_at_rest(socket: &Datagram) -> bool {
    socket.flows.steering_asked.is_empty()
        && socket.flows.is_steady()
        && socket.flows.options.is_some()
}

/// A first group needs a filter, and another plan for the socket's own addresses.
pub(super) fn can_follow_join(socket: &Datagram) -> bool {
    let most = socket.multicast.count() + MOST_LEFT;
    let has_room = |source: &RxSource| (1..most).contains(&source.claim.diverted_count());
    is_at_rest(socket)
        && (socket.flows.sources.iter().filter(|it| is_open_on_nic(it))).all(has_room)
}

/// Called after a join or a leave. The socket has been locked since before it.
pub(super) fn follow_membership(
    socket: &mut Datagram,
    group: IpAddr,
    has_joined: bool,
) -> Result<(), Refusal> {
    let Some(options) = socket.flows.options.clone().filter(|it| it.covers(group)) else {
        return Ok(());
    };
    let (key, kernel) = (options.key_for(group), socket.base.kernel());
    let open = Vec::from_iter((socket.flows.sources.iter()).filter_map(
        |source| match &source.queue {
            Queue::Nic(ring, inbox) if !source.phase.is_closed() => Some((
                Arc::clone(ring),
                Arc::clone(inbox),
                Arc::clone(&source.claim),
            )),
            _ => None,
        },
    ));
    for (ring, inbox, claim) in open {
        let membership = group_filter::membership(kernel, ring.interface, group);
        if !has_joined {
            claim.stop_copies(&key);
        } else if membership.map_err(|_| Reason::SocketOption)?.is_some()
            && options.may_receive(&key)
        {
            let sight = host::sight(options.namespace);
            let is_new = claim.divert(steer::diverted(socket, key, (&ring, &inbox), sight)?)?;
            // The group's first datagrams may have got to the kernel socket.
            let source = socket
                .flows
                .sources
                .iter()
                .find(|it| is_new && Arc::ptr_eq(&it.claim, &claim));
            source.inspect(|source| source.recount_backlog(kernel));
        }
    }
    Ok(())
}

/// A local sender's queue has a size that both have agreed on.
pub(super) fn can_follow_buffer(socket: &Datagram) -> bool {
    is_at_rest(socket) && socket.flows.sources.iter().all(is_open_on_nic)
}

pub(super) fn follow_buffer(socket: &mut Datagram) -> Result<(), Refusal> {
    let Some(options): Option<&mut Options> = socket.flows.options.as_mut().map(Arc::make_mut)
    else {
        return Ok(());
    };
    options.receive_buffer = queue_limit(socket.base.kernel(), options.coalesces);
    let (limit, wants_time) = (options.receive_buffer, options.timestamps.are_wanted());
    for position in 0..socket.flows.sources.len() {
        let source = &mut socket.flows.sources[position];
        let Queue::Nic(ring, old) = source.queue.clone() else {
            continue;
        };
        if !old.set_limit(limit) {
            let new = ring.new_inbox(limit, wants_time, socket.base.sink());
            let new = Arc::new(new.map_err(|_| Reason::OutOfResources)?);
            ring.replace_inbox(&old, &new);
            (socket.base.status).count(SocketCounter::DroppedQueueFull, source.take_drops());
            socket.drops.add(source.take_unreported_drops());
            source.move_to(Queue::Nic(ring, new));
            socket.relink();
        }
    }
    Ok(())
}
