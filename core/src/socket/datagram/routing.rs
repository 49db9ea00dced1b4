//! A socket's route cache. The service thread finds its entries and renews them just before they
//! expire, so a send does that only if the thread is late.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Release as Publish};
use std::time::Duration;

use super::destination::Destination;
use super::driver::{Datagram, first_backoff};
use super::dst_entry::{DstEntry, LocalOutput, NicOutput, Output, OutputKind, SETTLED_REVISION};
use super::pairing;
use super::plan::{unless_given_back, with_socket};
use super::route_search::{PROOF_TOO_OLD, Search};
use super::source::RxSource;
use crate::fd::{AnyHandle, Locked};
use crate::handover::{Refusal, Release, Retry, Sight, Unread};
use crate::host::{PROOF_BEGUN, Pass};
use crate::ring::local::LocalChannel;
use crate::ring::nic;
use crate::service;
use crate::socket::kinds::{SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::{address, hook_guard, netlink, network, sock_diag};

/// A socket that sends to more destinations than this starts counting afresh.
const MOST_ENTRIES: usize = 4096;
/// An eager socket with no more than this keeps them all, however seldom it sends.
const MOST_KEPT: usize = 256;
/// A learnt path MTU and a local socket's replacement come with no notice, so we ask again.
const LIFETIME: Duration = Duration::from_millis(500);
/// How long before an entry expires the service thread asks.
const HEAD_START: Duration = Duration::from_millis(50);
/// Asking again costs as much as this many sends save. A slower flow returns to the kernel.
const SENDS_WORTH_RENEWING: u32 = 8;

/// After a search that has found no output, this many times its duration passes before the next.
const SEARCH_PAUSE: u32 = 50;

/// One begins it and one ends it, and a guardian answers each only at the next.
const SEARCHES_PER_PROOF: u8 = 4;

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
    // The socket's own backoff has counted the sends to its first destination.
    let (may_search, is_first) = (
        now >= socket.flows.next_search,
        socket.flows.routes.is_empty(),
    );
    let (keeps_all, is_eager) = (keeps_all(socket), socket.base.wishes.is_eager);
    let Some(entry) = entry_for(socket, destination, now) else {
        return;
    };
    // Most joins are of other groups, and need no search.
    if let Output::Nic(output) = &mut entry.output
        && output.may_have_listener()
        && output.ring.namespace == network::namespace()
        && let Ok(unheard) = output.ring.listeners.rule_out(destination.address.ip())
    {
        output.unheard = Some(unheard);
        if !entry.is_stale(now) {
            return;
        }
    }
    // A search would wait for the RTNL lock too. The expired entry serves this send, and each later
    // one comes here again, until the service thread is free to renew it.
    if matches!(&entry.output, Output::Nic(output) if !output.may_have_listener())
        && entry.network_revision >= SETTLED_REVISION.load(Acquire)
        && network::RtnlWait::is_any_stuck()
    {
        return;
    }
    let (is_on_kernel, may_search) = (
        entry.is_on_kernel(),
        may_search || entry.prompt_searches > 0,
    );
    let is_due = is_on_kernel && (entry.backoff.count_call() || is_first) && may_search;
    let is_local = entry.is_local || destination.address.ip().is_loopback();
    match entry.output {
        Output::Kernel if is_due && !follows_a_busy_flow && nic::is_possible() => {
            match is_eager || !is_local && is_unfiltered(socket) {
                true => want(socket, destination, now),
                false => search_now(socket, destination, now),
            }
        }
        Output::Kernel if !is_due && !follows_a_busy_flow => {
            (entry.sends, entry.expires) = (0, now + LIFETIME);
            if !may_search {
                entry.backoff.put_off(Retry::Soon);
            }
        }
        Output::Nic(_) if !keeps_all && !is_busy(entry, now) => {
            (entry.output, entry.backoff) = (Output::Kernel, first_backoff());
            show(socket, Reason::NotBusy);
        }
        _ => search_now(socket, destination, now),
    }
}

/// Pairing and the proof that filters call for open descriptors, which the service thread does only
/// for an eager socket.
fn is_unfiltered(socket: &mut Datagram) -> bool {
    socket.check_borrowable().is_ok() && socket.host_rules().sight == Sight::Open
}

pub(super) fn search_now(socket: &mut Datagram, destination: &Destination, now: Moment) {
    if entry_for(socket, destination, now).is_some() {
        let mut search = Search::new(socket, *destination, now);
        let found = search.run();
        conclude(socket, search, found);
    }
}

/// Has the service thread search for an output.
pub(super) fn want(socket: &mut Datagram, destination: &Destination, now: Moment) {
    if let Some(entry) = entry_for(socket, destination, now) {
        entry.backoff.put_off(Retry::Soon);
        entry.is_wanted = true;
        if !hook_guard::is_service() && !destination.address.ip().is_multicast() {
            network::provide_default_ttl(address::family(destination.address.ip()));
        }
        come_by(socket, now, now);
    }
}

fn entry_for<'a>(
    socket: &'a mut Datagram,
    destination: &Destination,
    now: Moment,
) -> Option<&'a mut DstEntry> {
    let routes = &mut socket.flows.routes;
    if routes.len() >= MOST_ENTRIES && !routes.contains_key(destination) {
        routes.retain(|_, entry| entry.sends >= SENDS_WORTH_RENEWING && entry.expires > now);
        (routes.len() < MOST_ENTRIES).then_some(())?;
    }
    let new = || DstEntry {
        backoff: first_backoff(),
        expires: now,
        ..DstEntry::default()
    };
    Some(routes.entry(*destination).or_insert_with(new))
}

fn keeps_all(socket: &Datagram) -> bool {
    socket.base.wishes.is_eager && socket.flows.routes.len() <= MOST_KEPT
}

/// A change of the network has cut its time short, so its sends show nothing yet.
fn is_early(entry: &DstEntry, now: Moment) -> bool {
    matches!(entry.output, Output::Nic(_)) && now + HEAD_START < entry.expires
}

fn is_busy(entry: &DstEntry, now: Moment) -> bool {
    match entry.output {
        Output::Kernel => false,
        Output::Local(_) => entry.sends > 0,
        Output::Nic(_) => is_early(entry, now) || entry.sends >= SENDS_WORTH_RENEWING,
    }
}

fn conclude(socket: &mut Datagram, search: Search, found: Result<Output, Refusal>) {
    let (destination, now) = (search.destination, search.began);
    socket.flows.generation = socket.flows.generation.or(search.generation);
    let is_local = matches!(found, Ok(Output::Local(_)));
    let found = found.and_then(|output| match output {
        Output::Local(local) => pair(socket, &destination, local).map(|()| output),
        _ => Ok(output),
    });
    let (refusal, flows) = (found.as_ref().err().copied(), &mut socket.flows);
    if refusal.is_some_and(|refusal| refusal.retry != Retry::Soon || refusal == PROOF_BEGUN) {
        flows.next_search = now + LIFETIME.min(SEARCH_PAUSE * now.elapsed());
    }
    flows.last_output = None;
    let Some(entry) = flows.routes.get_mut(&destination) else {
        return;
    };
    let was_on_kernel = entry.is_on_kernel();
    if !is_early(entry, now) || refusal.is_some() {
        // A flow on a NIC that has just been busy is forgiven one pause.
        let busy = SENDS_WORTH_RENEWING * u32::from(matches!(found, Ok(Output::Nic(_))));
        entry.sends = busy * u32::from(was_on_kernel || entry.sends >= 2 * busy);
        entry.expires = now + LIFETIME;
    }
    let is_due = |pass: Option<(_, Pass)>| pass.is_none_or(|(_, pass)| pass.is_due(now));
    entry.has_sent &= !is_due(entry.pass) || is_due(search.pass);
    (entry.output, entry.pass) = (found.unwrap_or_default(), search.pass);
    entry.refused_at = refusal.map(|_| now);
    (entry.network_revision, entry.is_wanted) = (search.network_revision, false);
    if let Output::Nic(NicOutput { ring, .. }) = &entry.output {
        entry.last_interface = Some(ring.interface);
    }
    let is_newly_local = !std::mem::replace(&mut entry.is_local, is_local) && is_local;
    entry.prompt_searches = match refusal {
        Some(PROOF_TOO_OLD) => SEARCHES_PER_PROOF,
        _ => entry.prompt_searches.saturating_sub(1),
    };
    match refusal {
        Some(_) if entry.prompt_searches > 0 => entry.backoff.wait(0),
        Some(_) if is_newly_local && hook_guard::is_service() => entry.backoff.wait(0),
        Some(refusal) if was_on_kernel => entry.backoff.put_off(refusal.retry),
        Some(_) => entry.backoff = first_backoff(),
        None => {}
    }
    let is_down = |index| network::interface(index).is_ok_and(|interface| !interface.is_running);
    let reason = refusal.map(|refusal| match refusal.reason {
        Reason::NoNextHop if entry.last_interface.is_some_and(is_down) => Reason::LinkDown,
        reason => reason,
    });
    match renewal_due(entry) {
        Some(due) => come_by(socket, due, now),
        None => socket.hurry_after(Retry::Later),
    }
    show(socket, reason.unwrap_or(Reason::PeerNotAccelerated));
}

fn show(socket: &mut Datagram, reason: Reason) {
    if socket.flows.pairings.is_empty() {
        socket.show_path_or(reason);
    }
}

/// Fails until there is a channel to the one socket that the kernel would deliver to.
fn pair(
    socket: &mut Datagram,
    destination: &Destination,
    found: LocalOutput,
) -> Result<(), Refusal> {
    let (address, old) = (destination.address, socket.flows.routes.get(destination));
    // A partner that has closed its socket could leave its channel open.
    if old
        .is_some_and(|old| matches!(old.output, Output::Local(it) if it.receiver != found.receiver))
    {
        close_channel_to(socket, address, Reason::PartnerRefused);
    }
    // Pairing opens a descriptor, which on our thread could take a number that the program counts on.
    if socket.base.wishes.is_eager || !hook_guard::is_service() {
        let options = socket.options().clone();
        pairing::start(socket, &options, found.key.local().ip(), address)?;
    }
    channel_to(socket, address).ok_or(Reason::PeerNotAccelerated)?;
    (found.receiver != 0)
        .then_some(())
        .ok_or(Reason::SharedPort.into())
}

fn renewal_due(entry: &DstEntry) -> Option<Moment> {
    (!entry.is_on_kernel()).then(|| entry.expires.earlier_by(HEAD_START))
}

/// Has the service thread [`tend`] the socket by the time `due`.
fn come_by(socket: &mut Datagram, due: Moment, now: Moment) {
    if socket.flows.tending.is_some_and(|planned| planned <= due) {
        return;
    }
    if socket.flows.tending.replace(due).is_none() && !hook_guard::is_service() {
        netlink::provide(None);
        network::provide_witness();
        sock_diag::provide();
    }
    let handle = socket.base.handle;
    let visit = move || {
        let is_planned =
            |socket: &mut Datagram| socket.flows.tending.take_if(|planned| *planned == due);
        with_socket(handle, is_planned)
            .ok()?
            .inspect(|_| tend(handle));
        None
    };
    service::schedule(visit, due - now);
}

/// Renews what is due and worth it, with the socket unlocked while the kernel is asked.
fn tend(handle: AnyHandle) {
    let Ok((revision, searches)) = with_socket(handle, gather_due) else {
        return;
    };
    for mut search in searches {
        let found = search.run();
        unless_given_back(handle, revision, |socket| conclude(socket, search, found));
    }
}

/// Gives the socket's revision, and the searches.
fn gather_due(socket: &mut Datagram) -> (u64, Vec<Search>) {
    let (mut due, mut next) = (Vec::new(), Vec::new());
    let (now, keeps_all, revision) = (Moment::now(), keeps_all(socket), nic::network_revision());
    // Routes are those of the namespace of the thread that asks.
    let is_ours =
        (socket.flows.options.as_ref()).is_some_and(|it| it.namespace == network::namespace());
    for (destination, entry) in socket.flows.routes.iter().filter(|_| is_ours) {
        let is_kept = keeps_all && entry.path().is_some() || is_busy(entry, now);
        let is_stale = now + HEAD_START >= entry.expires || entry.network_revision != revision;
        if entry.is_wanted || is_kept && is_stale {
            due.push(*destination);
        } else if !is_stale {
            next.extend(renewal_due(entry));
        }
    }
    next.into_iter()
        .min()
        .inspect(|&due| come_by(socket, due, now));
    let searches = Vec::from_iter(due.into_iter().map(|it| Search::new(socket, it, now)));
    (socket.flows.revision, searches)
}

/// The service thread calls it whenever it may have heard of a change. Sends hear of that only
/// once the entries that matter have followed it.
pub fn follow_network() {
    let revision = nic::network_revision();
    if revision != SETTLED_REVISION.load(Acquire) {
        let tended = |socket: Locked<Socket>| match &*socket {
            Socket::Datagram(it) => it.flows.tending.map(|_| it.base.handle),
            _ => None,
        };
        Vec::from_iter(SOCKETS.each().filter_map(tended))
            .into_iter()
            .for_each(tend);
        SETTLED_REVISION.store(revision, Publish);
    }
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
