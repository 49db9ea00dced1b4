//! Feeds coming and going.
//!
//! A local sender takes its unread datagrams back and sends them through the kernel. Those from a
//! NIC stay in the closed feed, which is read to its end before the kernel socket.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_IP, IPPROTO_IPV6};

use super::feed::{Feed, Feeds, Supply};
use super::receive::Source;
use crate::proto::{ETHERNET_HEADER, FlowKey, Framing, HeaderTemplate};
use crate::ring::nic::NicRing;
use crate::shm::ReaderPhase;
use crate::shm::datagram::Queued;
use crate::socket::give_back::TAKE_BACK_TIME;
use crate::socket::link::Link;
use crate::socket::state::Socket;
use crate::stats::{Reason, SocketCounter};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{Errno, await_condition, message};

/// Every receive looks at each feed.
pub const MOST_FEEDS: usize = 64;

impl Socket {
    pub(super) fn add_feed(&mut self, feed: Arc<Feed>) -> Result<(), Reason> {
        if self.feeds().len() >= MOST_FEEDS {
            return Err(Reason::OutOfResources);
        }
        self.set_feeds(self.feeds().iter().cloned().chain([feed]).collect());
        self.begin_driving(Self::check_holders)
    }

    fn set_feeds(&mut self, feeds: Vec<Arc<Feed>>) {
        // Positions change. A datagram that was peeked at is still its feed's first.
        self.datagrams()
            .peeked
            .take_if(|peeked| *peeked != Source::Kernel);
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
        if !state.outlets.is_empty() {
            state.send_schedule.back_off();
        }
        state.outlets.clear();
        state.last_way = None;
        self.close_feeds(|_| Some(reason));
        self.datagrams().options = None;
        self.show_path_or(reason);
    }

    /// Closes the feeds whose claim or partner has ended.
    pub(in crate::socket) fn review_feeds(&mut self) {
        self.close_feeds(Feed::ending);
    }

    pub(super) fn close_feeds(&mut self, ending: impl Fn(&Feed) -> Option<Reason>) {
        let (mut last_reason, mut met_error) = (None, None);
        for feed in self.feeds().iter().filter(|feed| !feed.is_closed()) {
            if let Some(reason) = ending(feed) {
                met_error = self.close_feed(feed, reason).or(met_error);
                last_reason = Some(reason);
            }
        }
        self.kept_error = self.kept_error.or(met_error);
        self.drop_feeds(|feed| feed.is_closed() && feed.unread() == 0);
        if let Some(reason) = last_reason {
            self.schedule.put_off(reason);
            self.show_path_or(reason);
        }
    }

    /// Returns the socket's pending error, if taking datagrams back has used it up.
    fn close_feed(&self, feed: &Feed, reason: Reason) -> Option<Errno> {
        // First, so that the recovery from a panic in it tries again.
        (feed.claim).end_after(reason, || feed.note_steered(self.kernel()));
        feed.is_closed.store(true, Relaxed);
        let (channel, mut met_error) = (feed.channel()?, None);
        // Sent to a socket that is gone, they would draw errors that Linux had no cause for.
        let is_wanted = channel.partner_reading() != ReaderPhase::Discarding
            && !channel.ring().is_partner_gone();
        // They would be joined to an unfinished datagram. The reader can still have them from the ring.
        if is_wanted
            && self
                .datagrams
                .as_ref()
                .is_some_and(|state| !state.is_unfinished)
        {
            channel.take_back_datagrams(|queued| {
                let send = || resend(self.kernel(), channel.key(), &queued);
                if let Err(error) = send() {
                    met_error = send()
                        .is_ok()
                        .then_some(error)
                        .filter(|&error| error != Errno::AGAIN)
                        .or(met_error);
                }
            });
        }
        channel.close(if reason == Reason::Closing {
            ReaderPhase::Discarding
        } else {
            ReaderPhase::Stopped
        });
        met_error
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

/// Sends a datagram of the local flow `key` through the kernel, with the headers that it had.
fn resend(
    socket: KernelSocket,
    key: &FlowKey,
    Queued { envelope, payload }: &Queued,
) -> Result<usize, Errno> {
    let [ttl, tos] = [envelope.ttl(), envelope.tos()].map(|byte| i32::from(byte).to_ne_bytes());
    let (level, names, source) = match key.local().ip() {
        IpAddr::V4(v4) => (
            IPPROTO_IP,
            [libc::IP_PKTINFO, libc::IP_TTL, libc::IP_TOS],
            [[0; 4], v4.octets(), [0; 4]].concat(),
        ),
        IpAddr::V6(v6) => (
            IPPROTO_IPV6,
            [libc::IPV6_PKTINFO, libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS],
            [&v6.octets()[..], &[0; 4]].concat(),
        ),
    };
    let controls = [
        ((level, names[0]), &source[..]),
        ((level, names[1]), &ttl),
        ((level, names[2]), &tos),
    ];
    message::send_datagram(
        socket,
        *payload,
        key.remote().ok_or(Errno::NOTCONN)?,
        &controls,
    )
}

/// Puts a unicast datagram into our kernel socket, as if it came from its source.
fn pass_to_kernel(ring: &NicRing, Queued { envelope, payload }: &Queued) -> bool {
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
