//! Pairing a UDP socket with the local sockets that it exchanges many datagrams with.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::claim::{Claimant, PortClaim};
use super::driver::{Datagram, Flows, MOST_SOURCES, first_backoff};
use super::options::Options;
use super::senders::{Senders, flow_between};
use super::source::{Queue, RxSource};
use crate::config;
use crate::fd::Direction;
use crate::handover::{Backoff, Refusal, Retry, Sight, SourcePhase};
use crate::proto::as_ipv6;
use crate::proto::{FlowKey, Protocol};
use crate::ring::local::{LocalChannel, Pairing, Progress};
use crate::shm::datagram;
use crate::stats::Reason;
use crate::sys::network;

const MOST_PAIRINGS: usize = 8;

/// Called at the start of every send and receive on the slow path.
#[inline(always)]
pub fn begin_call(socket: &mut Datagram) {
    if !socket.flows.is_steady() {
        advance(socket);
        socket.look();
        invite_senders(socket);
    }
}

/// Starts to pair the flow between our address `local` and `peer`, unless that is under way.
pub fn start(
    socket: &mut Datagram,
    options: &Options,
    local: IpAddr,
    peer: SocketAddr,
) -> Result<(), Refusal> {
    let key = FlowKey::connected(Protocol::Udp, (local, options.local.port()).into(), peer);
    let Datagram { base, flows, .. } = socket;
    if !config::current().local {
        return Err(Reason::LocalRingOff.into());
    }
    if key.local() == peer {
        return Err(Reason::Udp.into());
    }
    if flows.sources.len() >= MOST_SOURCES || flows.pairings.len() >= MOST_PAIRINGS {
        return Err(Reason::OutOfResources.into());
    }
    let mut channels = flows.sources.iter().filter_map(RxSource::channel);
    let mut pairings = flows.pairings.iter();
    if !channels.any(|channel| channel.key().remote() == key.remote())
        && !pairings.any(|(pairing, _)| *pairing.key() == key)
    {
        let capacity = datagram::capacity_for(options.receive_buffer);
        let pairing = Pairing::start(base.kernel(), (key, capacity), base.sink(), false, || false)?;
        flows.pairings.push((pairing, Backoff::after(0)));
    }
    Ok(())
}

fn advance(socket: &mut Datagram) {
    let revision = socket.flows.revision;
    for (mut pairing, mut backoff) in std::mem::take(&mut socket.flows.pairings) {
        if socket.flows.revision != revision {
            return;
        }
        let reason = match backoff.count_call().then(|| pairing.advance()) {
            None => {
                socket.flows.pairings.push((pairing, backoff));
                continue;
            }
            Some(Ok(Progress::Waiting(reason))) => {
                backoff.pace(pairing.looks());
                socket.flows.pairings.push((pairing, backoff));
                reason
            }
            Some(Ok(Progress::Paired(channel))) => {
                adopt(socket, channel).map_or_else(|refusal| refusal.reason, |()| Reason::Pairing)
            }
            Some(Err(refusal)) => refusal.reason,
        };
        socket.show_path_or(reason);
    }
}

fn adopt(socket: &mut Datagram, channel: LocalChannel) -> Result<(), Refusal> {
    let options = socket.check_borrowable()?;
    let claimant = Claimant {
        socket: socket.base.handle,
        inode: (socket.base.kernel().inode()).map_err(|_| Reason::OutOfResources)?,
    };
    socket.host_rules();
    let key = *channel.key();
    let claim = PortClaim::new(vec![key], claimant, options.is_shareable, None);
    // Linux reports the interface that has the address, not the one that looped the datagram.
    let is_scoped = as_ipv6(key.local().ip()).is_unicast_link_local();
    let interfaces = ((options.reports_anything || is_scoped).then(network::interfaces))
        .and_then(Result::ok)
        .unwrap_or_default();
    let owner =
        (interfaces.iter()).find(|interface| interface.addresses.contains(&key.local().ip()));
    let interface = owner.map_or(network::LOOPBACK_INDEX, |interface| interface.index);
    let flows = &mut socket.flows;
    // Other senders may be waiting for their turn.
    flows.receive_backoff = first_backoff();
    flows.last_output = None;
    (flows.routes).retain(|destination, _| Some(destination.address) != key.remote());
    let queue = Queue::Local(Arc::new(channel));
    let source = RxSource::new(queue, claim, interface, Ipv4Addr::UNSPECIFIED);
    socket.add_source(source)
}

/// Gets every thread that waits to receive to notice a datagram on a ring, and says whether it would.
pub fn prepare_waiters(socket: &mut Datagram) -> bool {
    let Datagram { base, flows, .. } = socket;
    if !flows.has_received {
        return false;
    }
    if !base.registrations.are_lifted() && flows.receive_backoff.count_call() {
        flows.receive_backoff.put_off(Retry::Soon);
        if let Err(refusal) = base.lift_registrations(true) {
            socket.give_back(refusal.into());
            return false;
        }
    }
    !base.in_kernel.any_in(Direction::Receive)
        && base.registrations.are_lifted()
        && base.check_waits().is_ok()
}

/// Opens the new local sources, and lets each sender use its queue once the kernel has admitted it.
pub fn invite_senders(socket: &mut Datagram) {
    let is_new =
        |source: &RxSource| source.channel().is_some() && source.phase == SourcePhase::Pending;
    let is_admitted = |senders: &Senders, key: &FlowKey| {
        key.remote().is_some_and(|sender| {
            senders
                .admitted
                .contains_key(&flow_between(key.local(), sender))
        })
    };
    let is_due = |source: &RxSource| {
        is_new(source)
            || !source.is_invited()
                && source
                    .open_channel()
                    .is_some_and(|it| is_admitted(&socket.flows.senders, it.key()))
    };
    if socket.flows.sources.iter().any(is_due) && prepare_waiters(socket) {
        let (options, is_open) = (
            Arc::clone(socket.options()),
            socket.host_rules().sight == Sight::Open,
        );
        let Flows {
            sources, senders, ..
        } = &mut socket.flows;
        for source in sources.iter_mut().filter(|source| !source.is_invited()) {
            let Some(key) = source.open_channel().map(|channel| *channel.key()) else {
                continue;
            };
            if options.may_receive(&key) && (is_open || is_admitted(senders, &key)) {
                source.invite(options.receive_buffer, options.timestamps.are_wanted());
            }
            source.phase.open();
        }
    }
}
