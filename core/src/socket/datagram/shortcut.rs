//! Single datagrams with no control messages, on a socket that has nothing else to see to.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::ancillary;
use super::destination::Destination;
use super::outlet::Way;
use crate::socket::holders::Holding;
use crate::socket::state::{Direction, Socket};
use crate::socket::transfer::Shortcut;
use crate::stats::SocketCounter;
use crate::sys::buffers::Buffers;
use crate::sys::clock::Moment;
use crate::sys::copy;

impl Socket {
    #[inline(always)]
    pub fn send_datagram_at_once(
        &mut self,
        payload: Buffers<'_>,
        address: Option<SocketAddr>,
    ) -> Option<usize> {
        if self.holding == Holding::Idle || self.pinned.is_some() || !self.are_datagrams_steady() {
            return None;
        }
        let state = (self.datagrams.as_deref()).filter(|state| !state.is_unfinished)?;
        match &state.last_way {
            Some(last) if last.serves(&address) => self.write_channel(&{ last.way }, payload),
            _ => self.send_through_outlet(payload, address),
        }
    }

    #[inline(never)]
    fn send_through_outlet(
        &mut self,
        payload: Buffers<'_>,
        address: Option<SocketAddr>,
    ) -> Option<usize> {
        let (state, now) = (self.datagrams(), Moment::now());
        let destination = Destination::named(address, state.options.as_deref()?)?;
        let outlet = (state.outlets.get_mut(&destination))
            .filter(|outlet| !matches!(outlet.way, Way::Kernel) && !outlet.is_stale(now))?;
        outlet.count_send();
        state.lookout.note_call(now);
        if let Some(last) = outlet.last_way(address) {
            let way = state.last_way.insert(last).way;
            return self.write_channel(&way, payload);
        }
        let (mut unsent, len) = (Some(payload), payload.remaining());
        let sent = self.write_nic(&destination, now, |_, _| unsent.take());
        (sent > 0).then_some(len)
    }

    /// Serves a socket with one feed. `report` gets the source of a datagram.
    ///
    /// # Safety
    /// `buffer` must be writable.
    #[inline(always)]
    pub unsafe fn receive_datagram_at_once(
        &mut self,
        buffer: *mut [u8],
        report: Option<impl FnOnce(SocketAddr)>,
    ) -> Shortcut {
        let Some(state) = self.datagrams.as_deref() else {
            return Shortcut::Closed;
        };
        let (Some(link), Some(options), Some(feed)) =
            (&state.link, &state.options, self.sole_feed())
        else {
            return Shortcut::Closed;
        };
        let is_kernels_turn = link.has_kernel_news()
            || state.lookout.is_kernels_turn()
            || feed.older_on_kernel.load(Relaxed) > 0;
        let is_unusual = self.holding == Holding::Idle
            || self.kept_error.is_some()
            || state.peeked.is_some()
            || !state.courtships.is_empty()
            || !feed.is_steady();
        if is_kernels_turn || is_unusual {
            return Shortcut::Closed;
        }
        feed.prefetch();
        if feed.unread() == 0 {
            feed.poll();
        }
        let front = match feed.front() {
            Ok(Some(front)) => front,
            Ok(None) => return Shortcut::Empty,
            Err(_) => return Shortcut::Closed,
        };
        let len = front.payload.len().min(buffer.len());
        // SAFETY: the payload stays in its queue until it is popped, and the caller vouches for
        // the buffer.
        unsafe { copy::payload(front.payload.cast::<u8>(), buffer.cast(), len) };
        if feed.pop(&front).is_err() {
            return Shortcut::Closed;
        }
        if let Some(report) = report {
            report(ancillary::source(&front.envelope, options, feed));
        }
        self.count_datagrams_on_ring(Direction::Receive, 1, front.payload.len());
        self.count(SocketCounter::DroppedQueueFull, feed.take_drops());
        self.datagrams().lookout.note_datagram(Moment::now);
        Shortcut::Moved(len)
    }
}
