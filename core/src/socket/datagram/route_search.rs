//! Asking the kernel how datagrams to one destination leave. The socket need not be locked meanwhile.

use std::net::SocketAddr;
use std::sync::Arc;

use super::destination::Destination;
use super::driver::Datagram;
use super::dst_entry::{LocalOutput, NicOutput, Output};
use super::memberships::GroupRoute;
use super::options::Options;
use super::segments::LARGEST_PAYLOAD;
use crate::handover::{Refusal, Retry, Sight};
use crate::host::{self, Inquiry, Marks, Pass};
use crate::proto::{FlowKey, HeaderTemplate, Protocol};
use crate::ring::{local, nic};
use crate::socket::send_stamps;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::network::{self, Route, RouteKind, RouteQuery, Staleness};

pub const PROOF_TOO_OLD: Refusal = Refusal::new(Reason::RulesChanged, Retry::Soon);

pub struct Search {
    pub destination: Destination,
    pub began: Moment,
    pub network_revision: u64,
    /// With the flow and the interface that it is for.
    pub pass: Option<((FlowKey, u32), Pass)>,
    /// That of the host's rules, once it has asked for them.
    pub generation: Option<u64>,
    options: Result<Arc<Options>, Reason>,
    group_route: GroupRoute,
    own_mtu: Option<u32>,
    staleness: Staleness,
    lane: u8,
    /// An eager flow that is idle lets its tracking entry expire, as it would on the kernel.
    is_busy: bool,
    refused_at: Option<Moment>,
}

impl Search {
    pub fn new(socket: &mut Datagram, destination: Destination, now: Moment) -> Self {
        let (address, entry) = (destination.address, socket.flows.routes.get(&destination));
        let on_ring = entry.filter(|entry| !entry.is_on_kernel());
        Self {
            destination,
            began: now,
            network_revision: nic::network_revision(),
            pass: on_ring.and_then(|entry| entry.pass),
            generation: None,
            refused_at: entry.and_then(|entry| entry.refused_at),
            is_busy: !socket.base.wishes.is_eager || on_ring.is_some_and(|it| it.has_sent),
            lane: socket.base.lane(),
            options: socket.check_borrowable().and_then(|options| {
                send_stamps::check(&mut socket.base, options.timestamps)?;
                Ok(options)
            }),
            group_route: match address {
                _ if !address.ip().is_multicast() => GroupRoute::default(),
                SocketAddr::V4(_) => socket.multicast.v4_route,
                SocketAddr::V6(_) => socket.multicast.v6_route,
            },
            own_mtu: socket.v6_mtu.filter(|_| address.is_ipv6()),
            staleness: match socket.base.wishes.is_eager {
                true => Staleness::Refreshed,
                false => Staleness::Withheld,
            },
        }
    }

    /// A local output has yet to be paired.
    pub fn run(&mut self) -> Result<Output, Refusal> {
        let (options, destination) = (self.options.clone()?, self.destination);
        let (address, is_group) = (destination.address, destination.address.ip().is_multicast());
        let family = options.family_of(address.ip());
        let tos = destination.tos.unwrap_or(family.tos);
        let mut query = RouteQuery {
            protocol: Protocol::Udp as u8,
            source: (destination.source.or(options.source()))
                .filter(|source| !source.is_unspecified())
                .or(self.group_route.source),
            source_port: options.local.port(),
            destination: address,
            interface: (destination.interface.or(options.device)).or(self.group_route.interface),
            tos,
            user: options.owner,
        };
        let look_up = |query: &RouteQuery| network::route(query).map_err(|_| Reason::NoNextHop);
        // An address that was given to IP_MULTICAST_IF names its interface, whatever the source is.
        if let (None, source @ Some(_)) = (query.interface, self.group_route.source)
            && source != query.source
        {
            let named = look_up(&RouteQuery { source, ..query })?.interface;
            query.interface = Some((named != 0).then_some(named).ok_or(Reason::NoNextHop)?);
        }
        let route = look_up(&query)?;
        let usual_ttl = match is_group {
            true => family.multicast_ttl,
            false => (route.with_link_hop_limit().ttl_for(family.ttl))
                .map_err(|_| Reason::OutOfResources)?,
        };
        let ttl = destination.ttl.unwrap_or(usual_ttl);
        let source = SocketAddr::new(route.source, options.local.port());
        match route.kind {
            _ if !options.may_send(source, address) => Err(Reason::ExcludedByRule.into()),
            _ if route.interface == 0 => Err(Reason::NoNextHop.into()),
            _ if address.ip().is_unspecified()
                || route.source.is_unspecified()
                || is_internal_group(address)
                || ttl == 0 =>
            {
                Err(Reason::Udp.into())
            }
            RouteKind::Local if !is_group => self
                .find_local(&options, &route, source, (ttl, tos))
                .map(Output::Local),
            _ if query
                .interface
                .is_some_and(|named| named != route.interface) =>
            {
                Err(Reason::InterfaceUnsuitable.into())
            }
            RouteKind::Multicast | RouteKind::Unicast => self
                .find_nic(&options, &route, source, (ttl, tos))
                .map(Output::Nic),
            _ => Err(Reason::Udp.into()),
        }
    }

    fn mtu(&self, route: &Route, of_link: u32) -> u32 {
        route.path_mtu(of_link).min(self.own_mtu.unwrap_or(of_link))
    }

    fn find_local(
        &self,
        options: &Options,
        route: &Route,
        source: SocketAddr,
        (ttl, tos): (u8, u8),
    ) -> Result<LocalOutput, Refusal> {
        if options.timestamps.of_sends().is_some() {
            return Err(Reason::SocketOption.into());
        }
        let address = self.destination.address;
        let key = FlowKey::connected(Protocol::Udp, source, address);
        let link_mtu = route.link_mtu().map_err(|_| Reason::LinkDown)?;
        let headers = if address.is_ipv4() { 28 } else { 48 };
        let in_one_piece =
            ((self.mtu(route, link_mtu) as usize).saturating_sub(headers)).min(LARGEST_PAYLOAD);
        Ok(LocalOutput {
            key,
            ttl,
            tos,
            largest_payload: match options.family_of(address.ip()).refuses_to_fragment {
                true => in_one_piece,
                false => LARGEST_PAYLOAD,
            },
            largest_segment: in_one_piece as u16,
            receiver: local::peer_owner(&key).map_or(0, |owner| owner.inode),
        })
    }

    fn find_nic(
        &mut self,
        options: &Options,
        route: &Route,
        source: SocketAddr,
        (ttl, tos): (u8, u8),
    ) -> Result<NicOutput, Refusal> {
        let address = self.destination.address;
        let (family, ring) = (
            options.family_of(address.ip()),
            nic::find(route.interface, self.lane)?,
        );
        (ring.namespace == options.namespace)
            .then_some(())
            .ok_or(Reason::NoNicRing)?;
        let loops = route.kind == RouteKind::Multicast && family.multicast_loops;
        let unheard = (loops.then(|| ring.listeners.rule_out(address.ip()))).transpose()?;
        let link_mtu = match address {
            SocketAddr::V4(_) => ring.link_mtu(),
            SocketAddr::V6(_) => route.link_mtu().map_err(|_| Reason::LinkDown)?,
        };
        let (mtu, rules) = (self.mtu(route, link_mtu), host::rules(options.namespace));
        self.generation = Some(rules.generation);
        let way = (
            FlowKey::connected(Protocol::Udp, source, address),
            route.interface,
        );
        match &mut self.pass {
            _ if rules.sight == Sight::Open => {}
            Some((known, pass)) if *known == way => pass.renew(self.is_busy, self.began)?,
            pass => {
                let inquiry = Inquiry::Leaving(way.1, Marks::new(ttl, tos, route));
                let (_, new) = pass.insert((way, Pass::obtain(&way.0, inquiry, rules)?));
                // The datagram that proves it may have left just after the last refusal.
                if let (Sight::Unseen, Some(refused)) = (rules.sight, self.refused_at) {
                    new.backdate(self.began - refused);
                    (!new.is_due(self.began))
                        .then_some(())
                        .ok_or(PROOF_TOO_OLD)?;
                }
            }
        }
        let next_hop = ring.address_of(route.next_hop, self.staleness)?;
        let template = HeaderTemplate::new(
            &ring.framing,
            next_hop,
            source,
            address,
            ttl,
            tos,
            family.forbids_fragments && (family.refuses_to_fragment || !route.is_mtu_locked),
        );
        let room = ring.largest_frame().saturating_sub(template.len());
        let largest_payload = template.largest_payload(mtu).min(room);
        Ok(NicOutput {
            ring,
            template,
            source,
            largest_payload,
            unheard,
        })
    }
}

/// Its scope is less than a link, so it never leaves the host.
fn is_internal_group(address: SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(v6) if v6.ip().segments()[0] & 0xff0e == 0xff00)
}
