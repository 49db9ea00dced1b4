//! Following a join, a leave or a new SO_RCVBUF while the socket stays on its NIC rings.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::driver::Datagram;
use super::options::{Options, queue_limit};
use super::plan::unless_given_back;
use super::source::{Queue, RxSource};
use super::{group_filter, reinjection, steer};
use crate::handover::{Refusal, SourcePhase};
use crate::ring::nic::{self, NicRing};
use crate::stats::Reason;
use crate::{host, service};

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

/// A member whose port can be shared is better off with another plan, which needs no watch for
/// rivals. It gets that if its ring has had nothing for it yet.
pub(super) fn can_follow_join(socket: &Datagram) -> bool {
    let most = socket.multicast.count() + MOST_LEFT;
    let may_stay = |source: &RxSource| {
        source.claim.diverted_count() < most
            && (!source.claim.is_contestable || source.queue.arrivals() > 0)
    };
    is_at_rest(socket)
        && (socket.flows.sources.iter().filter(|it| is_open_on_nic(it))).all(may_stay)
}

/// Called after a join or a leave. The socket has been locked since before it. Says whether no
/// other interface can be concerned.
pub(super) fn follow_membership(
    socket: &mut Datagram,
    group: IpAddr,
    has_joined: bool,
) -> Result<bool, Refusal> {
    let Some(options) = socket.flows.options.clone().filter(|it| it.covers(group)) else {
        return Ok(false);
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
    let mut is_joined_here = false;
    for (ring, inbox, claim) in open {
        let membership = group_filter::membership(kernel, ring.interface, group);
        if !has_joined {
            claim.stop_copies(&key);
        } else if membership.map_err(|_| Reason::SocketOption)?.is_some()
            && options.may_receive(&key)
        {
            is_joined_here = true;
            reinjection::stage_for(&options, group).ok_or(Reason::SocketOption)?;
            if !claim.diverts() && !ring.has_diverter() {
                follow_first_join(socket, group, ring);
                continue;
            }
            let sight = host::sight(options.namespace);
            let subscription = steer::diverted(socket, key, (&ring, &inbox), sight)?;
            if !claim.diverts() {
                socket.check_filter()?;
                socket.attach_filter(&ring)?;
            }
            let is_new = claim.divert(subscription).inspect_err(|_| {
                if !socket.has_our_filter() {
                    let _ = kernel.remove_filter();
                }
            })?;
            // The group's first datagrams may have got to the kernel socket.
            let source = socket
                .flows
                .sources
                .iter()
                .find(|it| is_new && Arc::ptr_eq(&it.claim, &claim));
            source.inspect(|source| source.recount_backlog(kernel));
        }
    }
    Ok(!has_joined || is_joined_here && socket.multicast.count_of(group) == 1)
}

/// Only the service thread can make the ring's diverter. The group takes the kernel meanwhile.
fn follow_first_join(socket: &mut Datagram, group: IpAddr, ring: Arc<NicRing>) {
    let (handle, revision) = (socket.base.handle, socket.flows.revision);
    socket.flows.joins_awaited += 1;
    let follow = move || {
        let made = nic::diverter_of(&ring).map_err(Refusal::from);
        unless_given_back(handle, revision, |socket| {
            socket.flows.joins_awaited -= 1;
            if let Err(refusal) = made.and_then(|_| follow_membership(socket, group, true)) {
                socket.give_back(refusal.into());
            }
        });
        None
    };
    service::schedule(follow, Duration::ZERO);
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
            source.count_drops(&socket.base.status);
            socket.drops.add(source.take_unreported_drops());
            source.move_to(Queue::Nic(ring, new));
            socket.relink();
        }
    }
    Ok(())
}
