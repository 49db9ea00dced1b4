//! Putting a dead partner's bytes into our kernel socket, for a reader that knows only that.
//!
//! Only the peer's socket could send them, and that is closed. So ours is connected anew, to a
//! stand-in that sends them and ends the stream as the peer did. Every holder shares the change.

use super::route::Egress;
use super::stand_in::{Ending, StandIn};
use crate::handover::Refill;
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
pub(super) fn refill(base: &mut Base, key: &FlowKey, queue: &Half, unread: &mut Vec<u8>) -> Refill {
    let (kernel, cursors) = (base.kernel(), queue.cursors());
    let ending = match ending_of(kernel, key, cursors) {
        Ok(ending) => ending,
        Err(outcome) => return outcome,
    };
    let is_peer_here = key.local().ip().is_loopback() || Egress::leads_to_this_host(base);
    let beside_peer = base
        .peer()
        .filter(|_| is_peer_here)
        .and_then(StandIn::beside);
    let ending = match (&beside_peer, ending) {
        (None, Ending::Closed) => Ending::Detached,
        _ => ending,
    };
    let elsewhere = || {
        let local = base.local()?;
        StandIn::beside(local).or_else(|| StandIn::on_loopback(local))
    };
    let Some(stand_in) = beside_peer.or_else(elsewhere) else {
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
        false => stand_in.deliver(base, unread, ending),
    };
    match outcome {
        Ok(()) => unread.clear(),
        // Before any other holder is told that the take-back is over.
        Err(_) => kernel.reset(),
    }
    seized.inspect(|seized| cursors.finish_take_back(seized.end));
    outcome.map_or(Refill::Impossible, |()| Refill::Done)
}

fn ending_of(kernel: KernelSocket, key: &FlowKey, queue: &Cursors) -> Result<Ending, Refill> {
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
    match (has(libc::POLLERR), has(libc::POLLHUP)) {
        _ if events == 0 || info.is_established() || is_held() => Err(Refill::NotYet),
        _ if !is_whole => Err(Refill::Impossible),
        (true, _) => Ok(Ending::Reset),
        (_, true) => Ok(Ending::BothClosed),
        _ => Ok(Ending::Closed),
    }
}
