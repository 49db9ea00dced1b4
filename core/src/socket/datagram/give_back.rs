//! Feeds coming and going.
//!
//! A local sender takes its unread datagrams back and sends them through the kernel. Those from a
//! NIC stay in the closed feed, which is read to its end before the kernel socket.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::feed::{Feed, Feeds, Supply};
use crate::proto::{Framing, HeaderTemplate};
use crate::ring::ReaderPhase;
use crate::ring::datagram::Queued;
use crate::ring::nic::NicRing;
use crate::socket::give_back::TAKE_BACK_TIME;
use crate::socket::link::Link;
use crate::socket::state::Socket;
use crate::stats::{Reason, SocketCounter};
use crate::sys::await_condition;

/// Every receive looks at each feed.
pub const MOST_FEEDS: usize = 64;

impl Socket {
    pub(super) fn add_feed(&mut self, feed: Arc<Feed>) -> Result<(), Reason> {
        if self.feeds().len() >= MOST_FEEDS {
            return Err(Reason::OutOfResources);
        }
        self.set_feeds(self.feeds().iter().cloned().chain([feed]).collect());
        // A second user looks for the driver's lock after taking its own, so ours comes first too.
        let allowed = self.lock_as_driver().and_then(|()| self.check_holders());
        match allowed {
            Ok(()) => self.lift_registrations(false),
            Err(reason) => self.give_back(reason),
        }
        allowed
    }

    fn set_feeds(&mut self, feeds: Vec<Arc<Feed>>) {
        let sink = Arc::clone(&self.datagrams().sink);
        let link = (!feeds.is_empty()).then(|| Arc::new(Link::new(Feeds(feeds), sink)));
        match &link {
            Some(link) => self.relink_registrations(link.clone()),
            None => {
                self.restore_registrations();
                self.unlock_as_driver();
            }
        }
        if let Some(old) = std::mem::replace(&mut self.datagrams().link, link) {
            old.revise();
        }
    }

    pub(in crate::socket) fn give_datagrams_back(&mut self, reason: Reason) {
        let state = self.datagrams();
        state.revision += 1;
        state.courtships.clear();
        state.outlets.clear();
        self.close_feeds(|_| Some(reason));
        self.datagrams().options = None;
        self.show_path_or(reason);
    }

    /// Closes the feeds whose claim or partner has ended.
    pub(in crate::socket) fn review_feeds(&mut self) {
        self.close_feeds(Feed::ending);
    }

    pub(super) fn close_feeds(&mut self, ending: impl Fn(&Feed) -> Option<Reason>) {
        let mut last_reason = None;
        for feed in self.feeds().iter().filter(|feed| !feed.is_closed()) {
            if let Some(reason) = ending(feed) {
                self.close_feed(feed, reason);
                last_reason = Some(reason);
            }
        }
        self.drop_feeds(|feed| feed.is_closed() && feed.unread() == 0);
        if let Some(reason) = last_reason {
            self.schedule.put_off(reason);
            self.show_path_or(reason);
        }
    }

    fn close_feed(&self, feed: &Feed, reason: Reason) {
        feed.is_closed.store(true, Relaxed);
        feed.claim.end(reason);
        let Some(channel) = feed.channel() else {
            return;
        };
        // Sent to a socket that is gone, they would draw errors that Linux had no cause for.
        let is_wanted = channel.partner_reading() != ReaderPhase::Discarding
            && !channel.ring().is_partner_gone();
        if let Some(peer) = channel.key().remote().filter(|_| is_wanted) {
            channel.take_back_datagrams(|queued| {
                _ = self.kernel().send_datagram(queued.payload, peer)
            });
        }
        channel.close(if reason == Reason::Closing {
            ReaderPhase::Discarding
        } else {
            ReaderPhase::Stopped
        });
    }

    /// Drops closed feeds, with whatever they hold.
    pub(super) fn drop_feeds(&mut self, is_spent: impl Fn(&Feed) -> bool) {
        if !self.feeds().iter().any(|feed| is_spent(feed)) {
            return;
        }
        let (spent, kept): (Vec<_>, _) = self
            .feeds()
            .iter()
            .cloned()
            .partition(|feed| is_spent(feed));
        for feed in spent {
            await_condition(TAKE_BACK_TIME, || !feed.is_being_taken_back());
            self.count(SocketCounter::DroppedQueueFull, feed.take_drops());
            feed.channel().inspect(|channel| channel.detach());
        }
        self.set_feeds(kept);
    }

    /// Puts what NIC feeds still hold where another process can read it. A group's datagrams
    /// cannot be, since every member would get them again: `may_drop` says what becomes of those.
    pub(in crate::socket) fn surrender_datagrams(&mut self, may_drop: bool) {
        for feed in self.feeds() {
            let is_orphan = feed
                .channel()
                .is_none_or(|channel| channel.ring().is_partner_gone());
            while let Ok(Some(queued)) = feed.front().map(|front| front.filter(|_| is_orphan)) {
                let is_passed_on =
                    matches!(&feed.supply, Supply::Nic(ring, _) if pass_to_kernel(ring, &queued));
                if !is_passed_on && !may_drop || feed.pop(&queued).is_err() {
                    break;
                }
                self.count(SocketCounter::DroppedUnread, (!is_passed_on).into());
            }
        }
        self.review_feeds();
    }

    /// Whether a live local sender has datagrams to take back.
    pub(in crate::socket) fn take_back_is_due(&self) -> impl Fn() -> bool + use<> {
        let feeds = self.feeds().to_vec();
        move || {
            feeds.iter().any(|feed| match &feed.supply {
                Supply::Local(channel) => channel.unread() > 0 && !channel.ring().is_partner_gone(),
                Supply::Nic(..) => false,
            })
        }
    }

    pub(in crate::socket) fn discard_datagrams(&mut self, reason: Reason) {
        if self.datagrams.is_some() {
            self.give_datagrams_back(reason);
            self.drop_feeds(|_| true);
        }
    }
}

/// Puts a unicast datagram into our kernel socket, as if it came from its source.
fn pass_to_kernel(ring: &NicRing, Queued { envelope, payload }: &Queued) -> bool {
    const ETHERNET_HEADER: usize = 14;
    let (source, destination) = (envelope.source.address(), envelope.destination.address());
    let framing = Framing {
        vlan: None,
        ..ring.framing
    };
    let mut template = HeaderTemplate::new(
        &framing,
        framing.mac,
        source,
        destination,
        envelope.ttl(),
        envelope.tos(),
        false,
    );
    let mut frame = vec![0; template.len() + payload.len()];
    // SAFETY: the payload is still in its queue, and the frame has room for it.
    unsafe {
        frame[template.len()..]
            .as_mut_ptr()
            .copy_from(payload.cast(), payload.len())
    };
    template.finish(&mut frame, false);
    !destination.ip().is_multicast() && ring.inject(&frame[ETHERNET_HEADER..])
}
