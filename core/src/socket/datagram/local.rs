//! Pairing a UDP socket with the local sockets that it exchanges many datagrams with.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::{Claim, Claimant};
use super::feed::{Feed, Supply};
use super::give_back::MOST_FEEDS;
use super::options::Options;
use crate::config;
use crate::proto::{FlowKey, Protocol};
use crate::ring::Channel;
use crate::shm::datagram;
use crate::socket::courtship::Courtship;
use crate::socket::state::{Direction, Socket};
use crate::stats::Reason;
use crate::sys::network;

const LOOPBACK: u32 = 1;
const MOST_COURTSHIPS: usize = 8;

impl Socket {
    /// Starts to pair the flow between our address `local` and `peer`, unless that is under way.
    pub(super) fn court(
        &mut self,
        options: &Options,
        local: IpAddr,
        peer: SocketAddr,
    ) -> Result<(), Reason> {
        let key = FlowKey::connected(
            Protocol::Udp,
            SocketAddr::new(local, options.local.port()),
            peer,
        );
        let (kernel, feeds) = (self.kernel(), self.feeds().len());
        let is_paired = self
            .feeds()
            .iter()
            .filter_map(|feed| feed.channel())
            .any(|channel| channel.key().remote() == key.remote());
        let state = self.datagrams();
        if !config::current().local {
            return Err(Reason::LocalRingOff);
        }
        if key.local() == peer {
            return Err(Reason::Udp);
        }
        if feeds >= MOST_FEEDS || state.courtships.len() >= MOST_COURTSHIPS {
            return Err(Reason::OutOfResources);
        }
        if !is_paired
            && state
                .courtships
                .iter()
                .all(|courtship| courtship.key != key)
        {
            let capacity = datagram::capacity_for(options.receive_buffer);
            state.courtships.push(Courtship::start(
                kernel,
                key,
                capacity,
                Arc::clone(&state.sink),
            )?);
        }
        Ok(())
    }

    pub(super) fn advance_courtships(&mut self) {
        let revision = self.datagrams().revision;
        for mut courtship in std::mem::take(&mut self.datagrams().courtships) {
            let reason = match courtship.advance() {
                _ if self.datagrams().revision != revision => return,
                Ok(Some(channel)) => self.adopt_channel(channel).err().unwrap_or(Reason::Pairing),
                Ok(None) => {
                    let reason = courtship.reason;
                    self.datagrams().courtships.push(courtship);
                    reason
                }
                Err(reason) => reason,
            };
            self.show_path_or(reason);
        }
    }

    fn adopt_channel(&mut self, channel: Channel) -> Result<(), Reason> {
        let options = self.check_datagrams_borrowable()?;
        let claimant = Claimant {
            socket: self.handle,
            inode: self.kernel().inode().map_err(|_| Reason::OutOfResources)?,
        };
        let key = *channel.key();
        let claim = Claim::new(vec![key], vec![claimant], options.is_shareable, None);
        // Linux reports the interface that has the address, not the one that looped the datagram.
        let interfaces = options
            .reports_anything
            .then(network::interfaces)
            .and_then(Result::ok)
            .unwrap_or_default();
        let owner = interfaces
            .iter()
            .find(|interface| interface.addresses.contains(&key.local().ip()));
        let interface = owner.map_or(LOOPBACK, |interface| interface.index);
        // Other senders may be waiting for their turn.
        self.schedule = Default::default();
        self.datagrams().last_way = None;
        self.datagrams()
            .outlets
            .retain(|destination, _| Some(destination.address) != key.remote());
        self.add_feed(Feed::new(
            Supply::Local(Box::new(channel)),
            claim,
            interface,
            Ipv4Addr::UNSPECIFIED,
        ))
    }

    /// Whether every thread that waits to receive would notice a datagram on a feed.
    pub(super) fn is_ready_for_feeds(&mut self) -> bool {
        if self.datagrams().has_received
            && !self.are_registrations_lifted()
            && self.schedule.is_due()
        {
            self.schedule.retry_soon();
            self.lift_registrations(true);
        }
        self.datagrams().has_received
            && !self.in_kernel.any_in(Direction::Receive)
            && self.are_registrations_lifted()
            && self.check_waits().is_ok()
    }

    pub(super) fn invite_senders(&mut self) {
        let is_uninvited = |feed: &Arc<Feed>| {
            feed.channel().is_some() && !feed.is_open.load(Relaxed) && !feed.is_closed()
        };
        if self.feeds().iter().any(is_uninvited) && self.is_ready_for_feeds() {
            let options = Arc::clone(self.options());
            for feed in self.feeds().iter().filter(|feed| is_uninvited(feed)) {
                if (feed.channel()).is_some_and(|channel| options.may_receive(channel.key())) {
                    feed.invite(options.receive_buffer, options.wants_time());
                }
                feed.is_open.store(true, Relaxed);
            }
        }
    }
}
