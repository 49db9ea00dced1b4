//! Putting a dead partner's bytes into our kernel socket, for a reader that knows only that.
//!
//! Only the peer's socket could send them, and that is closed. So ours is connected anew, to a
//! stand-in that sends them and ends the stream. Every holder shares the change.

use super::route::Egress;
use super::stand_in::{PeerEnding, StandIn};
use crate::handover::{Refill, RefillEnd};
use crate::proto::FlowKey;
use crate::ring::local::peer_owner;
use crate::shm::QueueError;
use crate::shm::queue::Cursors;
use crate::shm::queues::Half;
use crate::socket::base::Base;
use crate::sys::Result;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{Events, PEER_SHUT_DOWN};

/// `unread` has the bytes that come before the queue's. It gets those too, and keeps them all unless
/// they have been delivered.
pub(super) fn refill(
    base: &mut Base,
    key: &FlowKey,
    queue: &Half,
    unread: &mut Vec<u8>,
    end: RefillEnd,
) -> Refill {
    let (kernel, cursors) = (base.kernel(), queue.cursors());
    let (received, ending) = match ending_of(kernel, key, cursors, end) {
        Ok(found) => found,
        Err(outcome) => return outcome,
    };
    let is_peer_here = key.local().ip().is_loopback() || Egress::leads_to_this_host(base);
    let beside_peer = base
        .peer()
        .filter(|_| is_peer_here)
        .and_then(StandIn::beside);
    let ending = match (&beside_peer, ending) {
        (None, PeerEnding::Closed) => PeerEnding::Detached,
        _ => ending,
    };
    let Some(stand_in) = beside_peer.or_else(|| StandIn::on_this_host(base.local()?)) else {
        return Refill::Impossible;
    };
    let seized = match cursors.seize(queue.capacity()) {
        Ok(seized) => Some(seized),
        Err(QueueError::TakenBack) if cursors.is_being_taken_back() => return Refill::NotYet,
        Err(QueueError::TakenBack) => None,
        Err(QueueError::Corrupt) => return Refill::Impossible,
    };
    for range in seized.iter().flat_map(|it| it.ranges.clone()) {
        queue.span(range).into_span().append_to(unread);
    }
    let link = base.link().cloned();
    let _transit = link.as_ref().map(|link| link.begin_transit());
    let outcome = match unread.is_empty() {
        true => Ok(()),
        false => stand_in.deliver(base, received, unread, ending),
    };
    match outcome {
        Ok(()) => unread.clear(),
        // Before any other holder is told that the take-back is over.
        Err(_) => kernel.reset(),
    }
    seized.inspect(|seized| cursors.finish_take_back(seized.end));
    outcome.map_or(Refill::Impossible, |()| Refill::Done)
}

/// With the kernel socket's count of received bytes, which all come before the queue's.
fn ending_of(
    kernel: KernelSocket,
    key: &FlowKey,
    queue: &Cursors,
    end: RefillEnd,
) -> Result<(u64, PeerEnding), Refill> {
    let switch_at = queue.kernel_bytes().unwrap_or(0);
    let events = kernel.events(PEER_SHUT_DOWN);
    let info = kernel.tcp_info().map_err(|_| Refill::Impossible)?;
    let has = |event: i16| events & event as Events != 0;
    // A FIN counts as one, even if it came after `events`. A reset of ours has cleared the count.
    let received = info.bytes_received;
    let is_whole = received >= switch_at || queue.has_been_read();
    if received > switch_at + 1 {
        return Err(Refill::Impossible);
    }
    let is_held = || peer_owner(key).is_ok_and(|owner| owner.inode != 0);
    let is_open = events == 0 || info.is_established() || is_held();
    let ending = match (has(libc::POLLERR), has(libc::POLLHUP)) {
        _ if is_open && end == RefillEnd::AsPeer => return Err(Refill::NotYet),
        _ if !is_whole => return Err(Refill::Impossible),
        _ if is_open && received > switch_at + u64::from(info.received_fin()) => {
            return Err(Refill::Impossible);
        }
        _ if is_open => PeerEnding::Reset,
        (true, _) => PeerEnding::Reset,
        (_, true) => PeerEnding::BothClosed,
        _ => PeerEnding::Closed,
    };
    Ok((received, ending))
}
