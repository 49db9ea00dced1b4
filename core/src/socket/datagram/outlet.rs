//! How datagrams to one destination leave, as the kernel's routes and neighbours have it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::claim;
use super::destination::Destination;
use super::options::Options;
use super::probe::Probe;
use crate::proto::{FlowKey, HeaderTemplate};
use crate::ring::local;
use crate::ring::nic::{self, NicRing};
use crate::socket::schedule::Schedule;
use crate::socket::state::Socket;
use crate::stats::{Path, Reason};
use crate::sys::clock::Moment;
use crate::sys::network::{self, RouteKind, RouteQuery};

/// A socket that sends to more destinations than this starts counting afresh.
const MOST_OUTLETS: usize = 4096;
/// A learnt path MTU, an IPsec policy and a local socket's replacement come with no notice, so we
/// ask again.
const LIFETIME: Duration = Duration::from_millis(500);
/// Asking again costs as much as this many sends save. A slower flow returns to the kernel.
const SENDS_WORTH_RENEWING: u32 = 8;

const LARGEST_IPV4_PAYLOAD: usize = 65_507;

/// After a search that has found no way, this many times its duration passes before the next.
const SEARCH_PAUSE: u32 = 50;

static BINDS: AtomicU64 = AtomicU64::new(0);

/// A socket that has just been bound may need a group's datagrams looped back.
pub fn note_bind() {
    BINDS.fetch_add(1, Release);
}

/// Through the channel of a flow.
#[derive(Clone, Copy)]
pub struct LocalWay {
    pub key: FlowKey,
    pub ttl: u8,
    pub tos: u8,
    pub largest_payload: usize,
    /// Its inode.
    receiver: u64,
}

pub enum Way {
    Kernel,
    Local(LocalWay),
    Nic {
        ring: Arc<NicRing>,
        template: HeaderTemplate,
        largest_payload: usize,
    },
}

/// What a send needs to know of a [`Way`] first. It is a copy, so the socket is free to change.
pub enum Exit {
    Kernel,
    Local(LocalWay),
    Nic,
}

impl Way {
    #[inline]
    fn exit(&self) -> Exit {
        match *self {
            Self::Kernel => Exit::Kernel,
            Self::Local(local) => Exit::Local(local),
            Self::Nic { .. } => Exit::Nic,
        }
    }
}

pub struct Outlet {
    pub way: Way,
    schedule: Schedule,
    sends: u32,
    /// Explains a route that has vanished.
    last_interface: Option<u32>,
    network_revision: u64,
    /// [`BINDS`] as it stood, if a new socket could change the way.
    binds: Option<u64>,
    /// It outlasts a way that is renewed only to look for new sockets.
    probe: Option<Probe>,
    expires: Moment,
}

/// The local way of the last plain send. The next mostly goes there too, and needs no look-up.
pub struct LastWay {
    /// As the program gave it.
    address: Option<SocketAddr>,
    pub way: LocalWay,
    network_revision: u64,
    expires: Moment,
}

impl LastWay {
    #[inline(always)]
    pub fn serves(&self, address: &Option<SocketAddr>) -> bool {
        self.address == *address
            && self.network_revision == nic::network_revision()
            && Moment::of_last_tick() < self.expires
    }
}

impl Outlet {
    /// Gives `None` unless the way is local.
    pub fn last_way(&self, address: Option<SocketAddr>) -> Option<LastWay> {
        match self.way {
            Way::Local(way) => Some(LastWay {
                address,
                way,
                network_revision: self.network_revision,
                expires: self.expires,
            }),
            _ => None,
        }
    }

    pub fn path(&self) -> Option<Path> {
        if let Way::Nic { ring, .. } = &self.way {
            Some(ring.path)
        } else {
            None
        }
    }

    /// Counts a send, and says whether the way has to be found anew first.
    #[inline]
    fn is_due(&mut self, now: Moment) -> bool {
        self.count_send();
        match self.way {
            Way::Kernel => self.schedule.is_due(),
            _ => self.is_stale(now),
        }
    }

    #[inline]
    pub fn is_stale(&self, now: Moment) -> bool {
        now >= self.expires
            || self.network_revision != nic::network_revision()
            || self.binds.is_some_and(|binds| binds != BINDS.load(Acquire))
    }

    #[inline]
    pub fn count_send(&mut self) {
        self.sends = self.sends.saturating_add(1);
    }
}

impl Socket {
    /// Counts a send to `destination`, and brings its outlet up to date.
    #[inline]
    pub(super) fn prepare_outlet(&mut self, destination: &Destination, now: Moment) -> Exit {
        if let Some(outlet) = self.datagrams().outlets.get_mut(destination)
            && !outlet.is_due(now)
        {
            return outlet.way.exit();
        }
        self.renew_outlet(destination, now);
        let renewed = self.datagrams().outlets.get(destination);
        renewed.map_or(Exit::Kernel, |outlet| outlet.way.exit())
    }

    #[inline(never)]
    fn renew_outlet(&mut self, destination: &Destination, now: Moment) {
        self.datagrams().last_way = None;
        let follows_a_busy_flow = self.channel_to(destination.address).is_some()
            || (self
                .datagrams()
                .outlets
                .get(&Destination::plain(destination.address)))
            .is_some_and(|plain| plain.path().is_some());
        let (network_revision, binds) = (nic::network_revision(), BINDS.load(Acquire));
        let (may_search, outlets) = (
            now >= self.datagrams().next_search,
            &mut self.datagrams().outlets,
        );
        // The socket's own schedule has counted the sends to its first destination.
        let is_first = outlets.is_empty();
        if outlets.len() >= MOST_OUTLETS {
            outlets
                .retain(|_, outlet| outlet.sends >= SENDS_WORTH_RENEWING && outlet.expires > now);
        }
        let mut outlet = match outlets.remove(destination) {
            Some(outlet) => outlet,
            None if outlets.len() >= MOST_OUTLETS => return,
            None => Outlet {
                way: Way::Kernel,
                schedule: Schedule::default(),
                sends: 0,
                last_interface: None,
                binds: None,
                probe: None,
                network_revision,
                expires: now,
            },
        };
        let is_worth_it = match outlet.way {
            Way::Kernel => {
                (outlet.schedule.is_due() || is_first) && may_search || follows_a_busy_flow
            }
            // Its channel would have to be given back.
            Way::Local(_) => true,
            Way::Nic { .. } => outlet.sends >= SENDS_WORTH_RENEWING,
        };
        let was_on_kernel = matches!(outlet.way, Way::Kernel);
        if was_on_kernel || outlet.network_revision != network_revision {
            outlet.probe = None;
        }
        let found = if is_worth_it {
            self.find_way(destination, &outlet.way, &mut outlet.probe, now)
        } else {
            Err(Reason::NotBusy)
        };
        if let Ok((Way::Nic { ring, .. }, _)) = &found {
            outlet.last_interface = Some(ring.interface);
        }
        let is_down =
            |index| network::interface(index).is_ok_and(|interface| !interface.is_running);
        let reason = found.as_ref().err().map(|&reason| match reason {
            Reason::NoNextHop if outlet.last_interface.is_some_and(is_down) => Reason::LinkDown,
            reason => reason,
        });
        if is_worth_it && reason.is_some_and(|reason| reason != Reason::RingStarting) {
            self.datagrams().next_search = now + LIFETIME.min(SEARCH_PAUSE * now.elapsed());
        }
        let lifetime;
        (outlet.way, lifetime) = found.unwrap_or((Way::Kernel, LIFETIME));
        (outlet.sends, outlet.network_revision, outlet.expires) =
            (0, network_revision, now + lifetime);
        outlet.binds = (lifetime < LIFETIME).then_some(binds);
        match reason {
            Some(reason) if is_worth_it && was_on_kernel => outlet.schedule.put_off(reason),
            Some(_) if !was_on_kernel => outlet.schedule = Schedule::default(),
            Some(_) if !may_search => outlet.schedule.retry_soon(),
            _ => {}
        }
        self.datagrams().outlets.insert(*destination, outlet);
        if (is_worth_it || !was_on_kernel) && self.datagrams().courtships.is_empty() {
            self.show_path_or(reason.unwrap_or(Reason::PeerNotAccelerated));
        }
    }

    /// Also gives how long the answer holds.
    fn find_way(
        &mut self,
        destination: &Destination,
        old: &Way,
        probe: &mut Option<Probe>,
        now: Moment,
    ) -> Result<(Way, Duration), Reason> {
        let options = self.check_datagrams_borrowable()?;
        let address = destination.address;
        if !options.may_send_to(address) {
            return Err(Reason::ExcludedByRule);
        }
        let (family, is_group) = (options.family_of(address.ip()), address.ip().is_multicast());
        let group_route = if address.is_ipv4() {
            self.multicast.v4_route
        } else {
            self.multicast.v6_route
        };
        let group_route = Some(group_route).filter(|_| is_group).unwrap_or_default();
        let tos = destination.tos.unwrap_or(family.tos);
        let query = RouteQuery {
            protocol: self.protocol as u8,
            source: destination
                .source
                .or(options.source())
                .or(group_route.source),
            source_port: options.local.port(),
            destination: address,
            interface: destination
                .interface
                .or(options.device)
                .or(group_route.interface),
            tos,
        };
        let route = network::route(&query).map_err(|_| Reason::NoNextHop)?;
        let usual_ttl = if is_group {
            family.multicast_ttl
        } else {
            route.hop_limit.unwrap_or(family.ttl)
        };
        let ttl = destination.ttl.unwrap_or(usual_ttl);
        let source = SocketAddr::new(route.source, options.local.port());
        let link_mtu = || route.link_mtu().map_err(|_| Reason::LinkDown);
        let lifetime = match route.kind {
            _ if route.interface == 0 => return Err(Reason::NoNextHop),
            _ if address.ip().is_unspecified() || route.source.is_unspecified() || ttl == 0 => {
                return Err(Reason::Udp);
            }
            RouteKind::Local if !is_group => {
                let receiver = self.find_local_receiver(&options, source, address, old)?;
                let headers = if address.is_ipv4() { 28 } else { 48 };
                let in_one_piece =
                    || link_mtu().map(|mtu| (route.path_mtu(mtu) as usize).saturating_sub(headers));
                let largest_payload = if family.refuses_to_fragment {
                    in_one_piece()?.min(LARGEST_IPV4_PAYLOAD)
                } else {
                    LARGEST_IPV4_PAYLOAD
                };
                return Ok((
                    Way::Local(LocalWay {
                        key: FlowKey::connected(self.protocol, source, address),
                        ttl,
                        tos,
                        largest_payload,
                        receiver,
                    }),
                    LIFETIME,
                ));
            }
            // Only the kernel can loop a datagram back, so it sends whatever might have to be.
            RouteKind::Multicast if family.multicast_loops => {
                nic::find(route.interface).map_err(|refusal| refusal.reason)?;
                let mut sockets = claim::sockets_on(address.port())?.into_iter();
                if sockets.any(|socket| socket.could_receive(address.ip(), Some(source))) {
                    return Err(Reason::SharedPort);
                }
                nic::TICK
            }
            RouteKind::Multicast | RouteKind::Unicast => LIFETIME,
            _ => return Err(Reason::Udp),
        };
        let ring = Some(nic::find(route.interface).map_err(|refusal| refusal.reason)?)
            .filter(|ring| ring.namespace == options.namespace)
            .ok_or(Reason::NoNicRing)?;
        let link_mtu = link_mtu()?;
        let mtu = route.path_mtu(link_mtu);
        let holds = |probe: &Probe| probe.covers(&route, now + lifetime);
        if !probe.as_ref().is_some_and(holds) {
            *probe = Some(Probe::make(route, link_mtu, address, now + LIFETIME)?);
        }
        let next_hop = ring
            .address_of(route.next_hop)
            .map_err(|refusal| refusal.reason)?;
        let template = HeaderTemplate::new(
            &ring.framing,
            next_hop,
            source,
            address,
            ttl,
            tos,
            family.forbids_fragments,
        );
        let room = ring.largest_frame().saturating_sub(template.len());
        let largest_payload = template.largest_payload(mtu).min(room);
        Ok((
            Way::Nic {
                ring,
                template,
                largest_payload,
            },
            lifetime,
        ))
    }

    /// Returns the inode of the one socket that the kernel would deliver to, and pairs with it.
    fn find_local_receiver(
        &mut self,
        options: &Options,
        source: SocketAddr,
        address: SocketAddr,
        old: &Way,
    ) -> Result<u64, Reason> {
        let key = FlowKey::connected(self.protocol, source, address);
        let receiver = local::peer_owner(&key).map(|owner| owner.inode);
        // A partner that has closed its socket could leave its channel open.
        if matches!(*old, Way::Local(known) if receiver != Ok(known.receiver)) {
            self.close_channel_to(address, Reason::PartnerRefused);
        }
        self.court(options, source.ip(), address)?;
        self.channel_to(address).ok_or(Reason::PeerNotAccelerated)?;
        receiver.map_err(|_| Reason::SharedPort)
    }
}
