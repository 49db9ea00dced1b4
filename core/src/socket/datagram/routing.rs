//! Filling a socket's route cache from the kernel's routes and neighbours.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::destination::Destination;
use super::driver::{Datagram, first_backoff};
use super::dst_entry::{BINDS, DstEntry, LocalOutput, NicOutput, Output, OutputKind};
use super::memberships::GroupRoute;
use super::options::Options;
use super::segments::LARGEST_PAYLOAD;
use super::source::RxSource;
use super::{claim, pairing};
use crate::handover::{Refusal, Release, Retry, Sight, Unread};
use crate::host::{Inquiry, Marks, PROOF_BEGUN, Pass};
use crate::proto::{FlowKey, HeaderTemplate, Protocol};
use crate::ring::local::{self, LocalChannel};
use crate::ring::nic;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::network::{self, RouteKind, RouteQuery};

/// A socket that sends to more destinations than this starts counting afresh.
const MOST_ENTRIES: usize = 4096;
/// A learnt path MTU and a local socket's replacement come with no notice, so we
/// ask again.
const LIFETIME: Duration = Duration::from_millis(500);
/// Asking again costs as much as this many sends save. A slower flow returns to the kernel.
const SENDS_WORTH_RENEWING: u32 = 8;

/// After a search that has found no output, this many times its duration passes before the next.
const SEARCH_PAUSE: u32 = 50;

/// Counts a send to `destination`, and brings its entry up to date.
#[inline]
pub fn look_up(socket: &mut Datagram, destination: &Destination, now: Moment) -> OutputKind {
    if let Some(entry) = socket.flows.routes.get_mut(destination)
        && !entry.count_call(now)
    {
        return entry.output.kind();
    }
    renew(socket, destination, now);
    let renewed = socket.flows.routes.get(destination);
    renewed.map_or(OutputKind::Kernel, |entry| entry.output.kind())
}

#[inline(never)]
fn renew(socket: &mut Datagram, destination: &Destination, now: Moment) {
    socket.flows.last_output = None;
    let plain = Destination::plain(destination.address);
    let plain_path = || socket.flows.routes.get(&plain)?.path();
    let follows_a_busy_flow = channel_to(socket, plain.address).is_some() || plain_path().is_some();
    let (network_revision, binds) = (nic::network_revision(), BINDS.load(Acquire));
    let (may_search, routes) = (now >= socket.flows.next_search, &mut socket.flows.routes);
    // The socket's own backoff has counted the sends to its first destination.
    let is_first = routes.is_empty();
    if routes.len() >= MOST_ENTRIES {
        routes.retain(|_, entry| entry.sends >= SENDS_WORTH_RENEWING && entry.expires > now);
    }
    let mut entry = match routes.remove(destination) {
        Some(entry) => entry,
        None if routes.len() >= MOST_ENTRIES => return,
        None => DstEntry {
            backoff: first_backoff(),
            network_revision,
            expires: now,
            ..DstEntry::default()
        },
    };
    // A change of the network has cut its time short, so its sends show nothing yet.
    let is_early = matches!(entry.output, Output::Nic(_)) && now < entry.expires;
    let is_worth_it = match entry.output {
        Output::Kernel => {
            (entry.backoff.count_call() || is_first) && may_search || follows_a_busy_flow
        }
        // Its channel would have to be given back.
        Output::Local(_) => true,
        Output::Nic(_) => is_early || entry.sends >= SENDS_WORTH_RENEWING,
    };
    let was_on_kernel = matches!(entry.output, Output::Kernel);
    entry.pass.take_if(|_| was_on_kernel);
    let found = if is_worth_it {
        find_output(socket, destination, &entry.output, &mut entry.pass, now)
    } else {
        Err(Reason::NotBusy.into())
    };
    if let Ok((Output::Nic(NicOutput { ring, .. }), _)) = &found {
        entry.last_interface = Some(ring.interface);
    }
    let refusal = found.as_ref().err().copied();
    let was_costly = |refusal: Refusal| refusal.retry != Retry::Soon || refusal == PROOF_BEGUN;
    if is_worth_it && refusal.is_some_and(was_costly) {
        socket.flows.next_search = now + LIFETIME.min(SEARCH_PAUSE * now.elapsed());
    }
    let lifetime;
    (entry.output, lifetime) = found.unwrap_or((Output::Kernel, LIFETIME));
    entry.network_revision = network_revision;
    if !is_early || refusal.is_some() || now + lifetime < entry.expires {
        // A flow that has just been busy is forgiven one pause.
        let was_busy = was_on_kernel || entry.sends >= 2 * SENDS_WORTH_RENEWING;
        entry.sends = SENDS_WORTH_RENEWING * u32::from(was_busy && refusal.is_none());
        entry.expires = now + lifetime;
    }
    entry.binds = (lifetime < LIFETIME).then_some(binds);
    match refusal {
        Some(refusal) if is_worth_it && was_on_kernel => entry.backoff.put_off(refusal.retry),
        Some(_) if !was_on_kernel => entry.backoff = first_backoff(),
        Some(_) if !may_search => entry.backoff.put_off(Retry::Soon),
        _ => {}
    }
    let is_down = |index| network::interface(index).is_ok_and(|interface| !interface.is_running);
    let reason = refusal.map(|refusal| match refusal.reason {
        Reason::NoNextHop if entry.last_interface.is_some_and(is_down) => Reason::LinkDown,
        reason => reason,
    });
    socket.flows.routes.insert(*destination, entry);
    if (is_worth_it || !was_on_kernel) && socket.flows.pairings.is_empty() {
        socket.show_path_or(reason.unwrap_or(Reason::PeerNotAccelerated));
    }
}

/// Also gives how long the answer holds.
fn find_output(
    socket: &mut Datagram,
    destination: &Destination,
    old: &Output,
    pass: &mut Option<((FlowKey, u32), Pass)>,
    now: Moment,
) -> Result<(Output, Duration), Refusal> {
    let options = socket.check_borrowable()?;
    let address = destination.address;
    let (family, is_group) = (options.family_of(address.ip()), address.ip().is_multicast());
    let group_route = match address {
        _ if !is_group => GroupRoute::default(),
        SocketAddr::V4(_) => socket.multicast.v4_route,
        SocketAddr::V6(_) => socket.multicast.v6_route,
    };
    let tos = destination.tos.unwrap_or(family.tos);
    let chosen_source = destination.source.or(options.source());
    let chosen_interface = destination.interface.or(options.device);
    let query = RouteQuery {
        protocol: Protocol::Udp as u8,
        source: chosen_source.or(group_route.source),
        source_port: options.local.port(),
        destination: address,
        interface: chosen_interface.or(group_route.interface),
        tos,
    };
    let route = network::route(&query).map_err(|_| Reason::NoNextHop)?;
    let usual_ttl = match is_group {
        true => family.multicast_ttl,
        false => route.hop_limit.unwrap_or(family.ttl),
    };
    let ttl = destination.ttl.unwrap_or(usual_ttl);
    let source = SocketAddr::new(route.source, options.local.port());
    if !options.may_send(source, address) {
        return Err(Reason::ExcludedByRule.into());
    }
    let own_mtu = socket.v6_mtu.filter(|_| address.is_ipv6());
    let mtu = || match route.link_mtu() {
        Ok(mtu) => Ok(route.path_mtu(mtu).min(own_mtu.unwrap_or(mtu))),
        Err(_) => Err(Reason::LinkDown),
    };
    let lifetime = match route.kind {
        _ if route.interface == 0 => return Err(Reason::NoNextHop.into()),
        _ if address.ip().is_unspecified() || route.source.is_unspecified() || ttl == 0 => {
            return Err(Reason::Udp.into());
        }
        RouteKind::Local if !is_group => {
            let receiver = find_local_receiver(socket, &options, source, address, old)?;
            let headers = if address.is_ipv4() { 28 } else { 48 };
            let in_one_piece = (mtu()? as usize)
                .saturating_sub(headers)
                .min(LARGEST_PAYLOAD);
            let largest_payload = match family.refuses_to_fragment {
                true => in_one_piece,
                false => LARGEST_PAYLOAD,
            };
            let output = LocalOutput {
                key: FlowKey::connected(Protocol::Udp, source, address),
                ttl,
                tos,
                largest_payload,
                largest_segment: in_one_piece as u16,
                receiver,
            };
            return Ok((Output::Local(output), LIFETIME));
        }
        // Only the kernel can loop a datagram back, so it sends whatever might have to be.
        RouteKind::Multicast if family.multicast_loops => {
            nic::find(route.interface)?;
            let mut sockets = claim::sockets_on(address.port())?.into_iter();
            if sockets.any(|socket| socket.could_receive(address.ip(), Some(source))) {
                return Err(Reason::SharedPort.into());
            }
            nic::TICK
        }
        RouteKind::Multicast | RouteKind::Unicast => LIFETIME,
        _ => return Err(Reason::Udp.into()),
    };
    let ring = Some(nic::find(route.interface)?)
        .filter(|ring| ring.namespace == options.namespace)
        .ok_or(Reason::NoNicRing)?;
    let mtu = mtu()?;
    let (rules, way) = (
        socket.host_rules(),
        (
            FlowKey::connected(Protocol::Udp, source, address),
            route.interface,
        ),
    );
    match pass {
        _ if rules.sight == Sight::Open => {}
        Some((known, pass)) if *known == way => pass.renew(true, now)?,
        _ => {
            *pass = Some((
                way,
                Pass::obtain(&way.0, Inquiry::Leaving(way.1, Marks { ttl, tos }), rules)?,
            ))
        }
    }
    let next_hop = ring.address_of(route.next_hop, network::Staleness::Withheld)?;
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
    let output = NicOutput {
        ring,
        template,
        largest_payload,
    };
    Ok((Output::Nic(output), lifetime))
}

/// Returns the inode of the one socket that the kernel would deliver to, and pairs with it.
fn find_local_receiver(
    socket: &mut Datagram,
    options: &Options,
    source: SocketAddr,
    address: SocketAddr,
    old: &Output,
) -> Result<u64, Refusal> {
    let key = FlowKey::connected(Protocol::Udp, source, address);
    let receiver = local::peer_owner(&key).map(|owner| owner.inode);
    // A partner that has closed its socket could leave its channel open.
    if matches!(*old, Output::Local(known) if receiver != Ok(known.receiver)) {
        close_channel_to(socket, address, Reason::PartnerRefused);
    }
    pairing::start(socket, options, source.ip(), address)?;
    channel_to(socket, address).ok_or(Reason::PeerNotAccelerated)?;
    receiver.map_err(|_| Reason::SharedPort.into())
}

fn channel_of(source: &RxSource, address: SocketAddr) -> Option<&LocalChannel> {
    (source.open_channel()).filter(|channel| channel.key().remote() == Some(address))
}

pub fn channel_to(socket: &Datagram, address: SocketAddr) -> Option<&LocalChannel> {
    (socket.flows.sources.iter()).find_map(|source| channel_of(source, address))
}

pub fn close_channel_to(socket: &mut Datagram, address: SocketAddr, reason: Reason) {
    let release = Release::for_now(reason, Unread::Keep);
    socket.close_sources(|source| channel_of(source, address).map(|_| release));
}
