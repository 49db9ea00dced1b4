//! Borrowing a UDP socket's receiving. Steering rules can be slow to install, so the service thread
//! does that.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claim::Claim;
use super::feed::{Feed, Supply};
use super::{group_filter, plan};
use crate::proto::FlowKey;
use crate::ring::nic::{self, NicRing, Subscription};
use crate::service::{self, Task};
use crate::socket::pool::Handle;
use crate::socket::state::Socket;
use crate::stats::Reason;
use crate::sys::network::{self, RouteKind, RouteQuery};

const RETRY_GAP: Duration = Duration::from_millis(1);
/// How long a ring's opening, or a thread's return from the kernel socket, is waited for.
const PATIENCE: Duration = Duration::from_secs(1);

impl Socket {
    /// Called when enough datagrams have come through the kernel, the last from `source`.
    pub(super) fn consider_receiving(&mut self, source: SocketAddr) {
        self.schedule.back_off();
        let reason = self
            .start_receiving(source)
            .err()
            .unwrap_or(Reason::RingStarting);
        if self.datagrams().courtships.is_empty() {
            self.show_path_or(reason);
        }
    }

    fn start_receiving(&mut self, source: SocketAddr) -> Result<(), Reason> {
        let options = self.check_datagrams_borrowable()?;
        self.check_waits()?;
        let mut interfaces = self.joined_interfaces();
        let back_to_source = network::route(&RouteQuery {
            protocol: self.protocol as u8,
            source: options.source(),
            source_port: options.local.port(),
            destination: source,
            interface: options.device,
            tos: 0,
        });
        match back_to_source {
            Ok(route) if route.kind == RouteKind::Unicast => interfaces.push(route.interface),
            Ok(route) if route.kind == RouteKind::Local && interfaces.is_empty() => {
                let local = SocketAddr::new(route.source, options.local.port());
                if !options.may_receive(&FlowKey::bound(self.protocol, local)) {
                    return Err(Reason::ExcludedByRule);
                }
                return self.court(&options, route.source, source);
            }
            _ => {}
        }
        let asked = interfaces
            .into_iter()
            .map(|interface| self.ask_for_steering(interface));
        asked.reduce(Result::or).unwrap_or(Err(Reason::NoNextHop))
    }

    fn joined_interfaces(&self) -> Vec<u32> {
        let groups = &self.multicast.groups;
        let interfaces = if groups.is_empty() {
            Vec::new()
        } else {
            network::interfaces().unwrap_or_default()
        };
        let is_joined = |&index: &u32| {
            groups.iter().any(|&group| {
                matches!(
                    group_filter::membership(self.kernel(), index, group),
                    Ok(Some(_))
                )
            })
        };
        interfaces
            .iter()
            .map(|interface| interface.index)
            .filter(is_joined)
            .collect()
    }

    fn feed_on(&self, interface: u32) -> Option<&Arc<Feed>> {
        (self.feeds().iter()).find(|feed| {
            feed.channel().is_none() && feed.interface == interface && !feed.is_closed()
        })
    }

    fn ask_for_steering(&mut self, interface: u32) -> Result<(), Reason> {
        if self.feed_on(interface).is_some() || self.datagrams().steering_asked.contains(&interface)
        {
            return Ok(());
        }
        if let Some(reason) = nic::find(interface)
            .map_err(|refusal| refusal.reason)
            .err()
            .filter(|&reason| reason != Reason::RingStarting)
        {
            return Err(reason);
        }
        self.datagrams().steering_asked.push(interface);
        let job = SteeringJob {
            initiator: self.handle,
            interface,
            started: Instant::now(),
            prepared: None,
        };
        service::schedule(job, Duration::ZERO);
        Ok(())
    }
}

/// Each socket has its feed, so that its calls and waits go through us, but nothing is steered yet.
struct Prepared {
    claim: Arc<Claim>,
    feeds: Vec<(Handle<Socket>, Arc<Feed>)>,
    subscriptions: Vec<Subscription>,
}

struct SteeringJob {
    initiator: Handle<Socket>,
    interface: u32,
    started: Instant,
    prepared: Option<Prepared>,
}

impl SteeringJob {
    fn prepare(&mut self, ring: Arc<NicRing>) -> Result<(), Reason> {
        let interface = network::interface(self.interface).map_err(|_| Reason::LinkDown)?;
        let candidates = plan::make(self.initiator, &interface)?;
        let keys = candidates
            .iter()
            .flat_map(|candidate| &candidate.flows)
            .map(|(key, _)| *key)
            .collect();
        let claimants = candidates
            .iter()
            .map(|candidate| candidate.claimant)
            .collect();
        let is_contestable = candidates
            .iter()
            .any(|candidate| candidate.options.is_shareable);
        let v4 = |address: &IpAddr| {
            if let IpAddr::V4(v4) = address {
                Some(*v4)
            } else {
                None
            }
        };
        let reply_address = interface
            .addresses
            .iter()
            .find_map(v4)
            .unwrap_or(Ipv4Addr::UNSPECIFIED);
        let prepared = self.prepared.insert(Prepared {
            claim: Claim::new(
                keys,
                claimants,
                is_contestable,
                Some((Arc::clone(&ring), interface.addresses)),
            ),
            feeds: Vec::new(),
            subscriptions: Vec::new(),
        });
        for candidate in candidates {
            let mut socket = candidate.claimant.socket.lock().ok_or(Reason::Closing)?;
            if socket.datagrams().revision != candidate.revision {
                return Err(Reason::SocketOption);
            }
            if let Some(superseded) = socket.feed_on(self.interface) {
                superseded.claim.end(Reason::RingStarting);
                socket.review_feeds();
            }
            let (options, sink) = (&candidate.options, Arc::clone(&socket.datagrams().sink));
            let inbox = ring.new_inbox(options.receive_buffer, options.wants_time(), sink);
            let inbox = Arc::new(inbox.map_err(|_| Reason::OutOfResources)?);
            let supply = Supply::Nic(Arc::clone(&ring), Arc::clone(&inbox));
            let feed = Feed::new(
                supply,
                Arc::clone(&prepared.claim),
                self.interface,
                reply_address,
            );
            socket.add_feed(Arc::clone(&feed))?;
            prepared.feeds.push((socket.handle, feed));
            prepared
                .subscriptions
                .extend(
                    candidate
                        .flows
                        .into_iter()
                        .map(|(key, sources)| Subscription {
                            key,
                            sources,
                            inbox: Arc::clone(&inbox),
                        }),
                );
        }
        Ok(())
    }

    /// Fails with [`Reason::RingStarting`] while there is something to wait for.
    fn step(&mut self) -> Result<(), Reason> {
        if self.prepared.is_none() {
            // A sibling's job may have done it.
            if self
                .initiator
                .lock()
                .ok_or(Reason::Closing)?
                .feed_on(self.interface)
                .is_some()
            {
                return Ok(());
            }
            self.prepare(nic::find(self.interface).map_err(|refusal| refusal.reason)?)?;
        }
        let Some(prepared) = &mut self.prepared else {
            return Ok(());
        };
        for (socket, _) in &prepared.feeds {
            if !socket.lock().ok_or(Reason::Closing)?.is_ready_for_feeds() {
                return Err(Reason::RingStarting);
            }
        }
        prepared
            .claim
            .steer(std::mem::take(&mut prepared.subscriptions))
            // The subscriptions are used up, so even a passing refusal ends this job.
            .inspect_err(|&reason| prepared.claim.end(reason))?;
        for (socket, feed) in &prepared.feeds {
            if let Some(mut socket) = socket.lock() {
                feed.note_steered(socket.kernel());
                socket.show_path_or(Reason::RingStarting);
            }
        }
        Ok(())
    }
}

impl Task for SteeringJob {
    fn run(&mut self) -> Option<Duration> {
        let outcome = self.step();
        let has_ended = self
            .prepared
            .as_ref()
            .is_some_and(|prepared| prepared.claim.ending().is_some());
        if outcome == Err(Reason::RingStarting) && !has_ended && self.started.elapsed() < PATIENCE {
            return Some(RETRY_GAP);
        }
        if let (Err(reason), Some(prepared)) = (outcome, &self.prepared) {
            prepared.claim.end_and_tell(reason);
        }
        let mut socket = self.initiator.lock()?;
        socket
            .datagrams()
            .steering_asked
            .retain(|&asked| asked != self.interface);
        if let Err(reason) = outcome {
            socket.show_path_or(reason);
        }
        None
    }
}
