//! Noticing that a partner has stopped reading from a full queue.

use std::sync::Arc;
use std::time::Duration;

use super::link::FlowSink;
use super::state::Socket;
use crate::service;
use crate::stats::Reason;

/// A reader that takes nothing from a full queue for this long has stalled.
const STALL_TICK: Duration = Duration::from_millis(10);
/// The same across a network, where a lost packet must not look like a stall.
const REMOTE_STALL_TICK: Duration = Duration::from_millis(250);

impl Socket {
    /// Called after a send that found or left the queue too full. The kernel's buffers are larger,
    /// and a program may count on them, so a reader that stalls ends the borrow.
    pub(super) fn note_congestion(&mut self) {
        let handle = self.handle;
        if let Some(borrow) = self.borrow_mut() {
            borrow.link.note_congestion();
            if borrow.delivered_at_tick.is_none() {
                borrow.delivered_at_tick = Some(u64::MAX);
                let sink = Arc::clone(&borrow.link.sink);
                let is_remote = borrow.link.channel.remote().is_some();
                let tick = if is_remote {
                    REMOTE_STALL_TICK
                } else {
                    STALL_TICK
                };
                service::schedule(
                    move || handle.lock()?.check_for_stall(&sink).then_some(tick),
                    tick,
                );
            }
        }
    }

    /// Looking for it takes the reader's cursor from its core, on every send of a stream.
    #[inline]
    pub(super) fn would_heed_congestion(&self) -> bool {
        !self.registrations.is_empty()
            || self
                .borrow()
                .is_some_and(|borrow| borrow.delivered_at_tick.is_none())
    }

    /// Returns whether to look again at the next tick.
    fn check_for_stall(&mut self, watched: &FlowSink) -> bool {
        let Some(borrow) = self
            .borrow_mut()
            .filter(|borrow| std::ptr::eq(&*borrow.link.sink, watched))
        else {
            return false;
        };
        let (before, now) = (
            borrow.delivered_at_tick.take(),
            borrow.link.channel.delivered().ok(),
        );
        if borrow.draining.is_some() || borrow.link.channel.is_writable() {
            return false;
        }
        if now.is_none() || now == before {
            self.give_back(Reason::SlowReader);
            return false;
        }
        borrow.delivered_at_tick = now;
        true
    }
}
