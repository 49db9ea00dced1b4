//! Borrowing a UDP socket's receiving. Steering rules can be slow to install, so the service thread
//! does that.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::claim::{OnNic, PortClaim};
use super::driver::{Datagram, first_backoff};
use super::plan::{self, Candidate, with_socket};
use super::source::{Backlog, Queue, RxSource};
use super::{group_filter, pairing};
use crate::fd::AnyHandle;
use crate::handover::{Refusal, Retry, Sight};
use crate::host::NOT_ADMITTED;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::{self, Diversion, NicRing, SourceFilter, Subscription};
use crate::service::{self, Task};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::filters::reverse_path;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::{self, Route, RouteKind, RouteQuery};

const RETRY_GAP: Duration = Duration::from_millis(1);
/// How long a ring's opening, or a thread's return from the kernel socket, is waited for.
const STEERING_LIMIT: Duration = Duration::from_secs(1);
const NOT_YET: Refusal = Refusal::new(Reason::RingStarting, Retry::Soon);

/// Called when enough datagrams have come through the kernel, the last from `sender`. Its whole flow
/// is known if it was a `sample`.
pub fn consider_receiving(socket: &mut Datagram, sender: SocketAddr, sample: Option<FlowKey>) {
    if socket.flows.senders.is_listening {
        return;
    }
    socket.flows.receive_backoff.put_off(Retry::Later);
    let refusal = start_receiving(socket, sender, sample)
        .err()
        .unwrap_or(NOT_YET);
    if socket.flows.pairings.is_empty() {
        socket.show_path_or(refusal.reason);
    }
}

/// Where the host filters, it fails until a sample shows which flow the kernel has let in.
fn admit(
    socket: &mut Datagram,
    sample: Option<FlowKey>,
    back: Option<&Route>,
    checks_sources: bool,
) -> Result<(), Refusal> {
    let (rules, flows) = (socket.host_rules(), &mut socket.flows);
    let has_rule = sample.is_some_and(|key| flows.sources.iter().any(|it| it.claim.has(&key)));
    match sample {
        _ if rules.sight == Sight::Open && !checks_sources => {}
        Some(key) if flows.senders.admit(key, has_rule, back, rules)? => {
            flows.receive_backoff = first_backoff()
        }
        Some(_) => {}
        None => {
            flows.senders.is_listening = true;
            flows.receive_backoff.wait(0);
            return Err(NOT_ADMITTED);
        }
    }
    Ok(())
}

fn start_receiving(
    socket: &mut Datagram,
    sender: SocketAddr,
    sample: Option<FlowKey>,
) -> Result<(), Refusal> {
    let options = socket.check_borrowable()?;
    socket.base.check_waits()?;
    let mut interfaces = joined_interfaces(socket);
    let back_to_sender = network::route(&RouteQuery {
        protocol: Protocol::Udp as u8,
        source: options.source(),
        source_port: options.local.port(),
        destination: sender,
        interface: options.device,
        tos: 0,
    });
    match back_to_sender {
        Ok(route) if route.kind == RouteKind::Unicast => interfaces.push(route.interface),
        Ok(route) if route.kind == RouteKind::Local && interfaces.is_empty() => {
            let local = SocketAddr::new(route.source, options.local.port());
            if !options.may_receive(&FlowKey::bound(Protocol::Udp, local)) {
                return Err(Reason::ExcludedByRule.into());
            }
            pairing::start(socket, &options, route.source, sender)?;
            admit(socket, sample, Some(&route), false)?;
            pairing::invite_senders(socket);
            return Ok(());
        }
        _ => {}
    }
    let mut refusal = Reason::NoNextHop.into();
    interfaces.retain(|&interface| match nic::find(interface) {
        Err(obstacle) if obstacle.retry != Retry::Soon => {
            refusal = obstacle;
            false
        }
        _ => true,
    });
    if interfaces.is_empty() {
        return Err(refusal);
    }
    let checks_sources =
        sender.is_ipv4() && interfaces.iter().copied().any(reverse_path::is_filtered);
    let back = back_to_sender
        .ok()
        .filter(|route| route.kind == RouteKind::Unicast);
    let admitted = admit(socket, sample, back.as_ref(), checks_sources);
    if admitted.is_ok() || !socket.flows.senders.admitted.is_empty() {
        interfaces
            .into_iter()
            .for_each(|interface| ask_for_steering(socket, interface));
    }
    admitted
}

fn joined_interfaces(socket: &Datagram) -> Vec<u32> {
    let groups = &socket.multicast.groups;
    if groups.is_empty() {
        return Vec::new();
    }
    let interfaces = network::interfaces().unwrap_or_default();
    let is_joined = |&index: &u32| {
        let membership = |group| group_filter::membership(socket.base.kernel(), index, group);
        (groups.iter()).any(|&group| matches!(membership(group), Ok(Some(_))))
    };
    let indices = interfaces.iter().map(|interface| interface.index);
    indices.filter(is_joined).collect()
}

fn source_on(socket: &Datagram, interface: u32) -> Option<&RxSource> {
    (socket.flows.sources.iter()).find(|source| {
        source.channel().is_none() && source.interface == interface && !source.phase.is_closed()
    })
}

fn is_steered(socket: &Datagram, interface: u32) -> bool {
    source_on(socket, interface).is_some() && !socket.flows.senders.is_plan_due(Moment::now())
}

fn ask_for_steering(socket: &mut Datagram, interface: u32) {
    if is_steered(socket, interface) || socket.flows.steering_asked.contains(&interface) {
        return;
    }
    socket.flows.steering_asked.push(interface);
    let job = SteeringJob {
        initiator: socket.base.handle,
        interface,
        started: Moment::now(),
        prepared: None,
    };
    service::schedule(job, Duration::ZERO);
}

/// Each socket has its source, so that its calls and waits go through us, but nothing is steered yet.
struct Prepared {
    claim: Arc<PortClaim>,
    sockets: Vec<AnyHandle>,
    subscriptions: Vec<Subscription>,
    backlogs: Vec<(Arc<Backlog>, KernelSocket)>,
}

struct SteeringJob {
    initiator: AnyHandle,
    interface: u32,
    started: Moment,
    prepared: Option<Prepared>,
}

impl SteeringJob {
    fn prepare(&mut self, ring: Arc<NicRing>) -> Result<(), Refusal> {
        let interface = network::interface(self.interface).map_err(|_| Reason::LinkDown)?;
        let candidates = plan::make(self.initiator, &interface, || ring.diverter().is_some())?;
        let flows = candidates.iter().flat_map(|candidate| &candidate.flows);
        let keys = Vec::from_iter(flows.map(|(key, _)| *key));
        let claimants = candidates.iter().map(|it| it.claimant).collect();
        let is_contestable =
            !keys.is_empty() && candidates.iter().any(|it| it.options.is_shareable);
        let v4 = interface.addresses.iter().find_map(|ip| match ip {
            IpAddr::V4(v4) => Some(*v4),
            IpAddr::V6(_) => None,
        });
        let nic = Some(OnNic {
            overflows: ring.overflows(),
            ring: Arc::clone(&ring),
            addresses: interface.addresses,
            diverted: candidates[0].diverted.clone(),
        });
        let prepared = self.prepared.insert(Prepared {
            claim: PortClaim::new(keys, claimants, is_contestable, nic),
            sockets: Vec::new(),
            subscriptions: Vec::new(),
            backlogs: Vec::new(),
        });
        let reply_address = v4.unwrap_or(Ipv4Addr::UNSPECIFIED);
        let added = candidates.into_iter().try_for_each(|candidate| {
            with_socket(candidate.claimant.socket, |socket| {
                prepared.add(socket, candidate, &ring, reply_address)
            })?
        });
        // Rules for only some of a group's sockets would rob the others.
        added.inspect_err(|&refusal| prepared.claim.end(refusal))
    }

    /// Fails with [`Retry::Soon`] while there is something to wait for.
    fn step(&mut self) -> Result<(), Refusal> {
        if self.prepared.is_none() {
            // A sibling's job may have done it.
            if with_socket(self.initiator, |socket| is_steered(socket, self.interface))? {
                return Ok(());
            }
            self.prepare(nic::find(self.interface)?)?;
        }
        let Some(prepared) = &mut self.prepared else {
            return Ok(());
        };
        let claim = &prepared.claim;
        for &socket in &prepared.sockets {
            if !with_socket(socket, pairing::prepare_waiters)? {
                return Err(NOT_YET);
            }
        }
        // The subscriptions are used up, so even a passing refusal ends this job.
        let steered = claim.steer(std::mem::take(&mut prepared.subscriptions), || {
            (prepared.backlogs.iter()).for_each(|(backlog, kernel)| backlog.count(*kernel));
        });
        steered.inspect_err(|&refusal| claim.end(refusal))?;
        for &socket in &prepared.sockets {
            let _ = with_socket(socket, |socket| {
                let mut sources = socket.flows.sources.iter_mut();
                if let Some(source) = sources.find(|source| Arc::ptr_eq(&source.claim, claim)) {
                    source.phase.open();
                }
                socket.show_path_or(Reason::RingStarting);
            });
        }
        Ok(())
    }
}

impl Prepared {
    fn add(
        &mut self,
        socket: &mut Datagram,
        candidate: Candidate,
        ring: &Arc<NicRing>,
        reply_address: Ipv4Addr,
    ) -> Result<(), Refusal> {
        let (options, flows) = (candidate.options, candidate.flows);
        // It has been given back since the plan was made.
        if socket.flows.revision != candidate.revision {
            return Err(NOT_YET);
        }
        if let Some(superseded) = source_on(socket, ring.interface) {
            superseded.claim.end(NOT_YET);
            socket.look();
        }
        // One that we have not seen attached must not be replaced.
        let has_own_filter = || !socket.has_our_filter() && socket.base.kernel().has_filter();
        if !candidate.diverted.is_empty() && has_own_filter() {
            return Err(Reason::SocketOption.into());
        }
        let sink = socket.base.sink();
        let inbox = ring.new_inbox(options.receive_buffer, options.wants_time(), sink);
        let inbox = Arc::new(inbox.map_err(|_| Reason::OutOfResources)?);
        let queue = Queue::Nic(Arc::clone(ring), Arc::clone(&inbox));
        let claim = Arc::clone(&self.claim);
        let source = RxSource::new(queue, claim, ring.interface, reply_address);
        (self.backlogs).push((Arc::clone(&source.backlog), socket.base.kernel()));
        socket.add_source(source)?;
        socket.flows.senders.note_plan(Moment::now());
        self.sockets.push(socket.base.handle);
        self.subscriptions
            .extend(flows.into_iter().map(|(key, sources)| Subscription {
                key,
                sources,
                inbox: Arc::clone(&inbox),
                heard: candidate.heard.get(&key).cloned(),
                diversion: None,
            }));
        if !candidate.diverted.is_empty() {
            let attached = ring.diverter().map(|it| it.attach(socket.base.kernel()));
            let diversion = Diversion {
                socket: attached.and_then(Result::ok).ok_or(Reason::SocketOption)?,
                count: Arc::clone(socket.diverted.get_or_insert_default()),
            };
            let subscribe = |key| Subscription {
                key,
                sources: SourceFilter::ALL,
                inbox: Arc::clone(&inbox),
                heard: None,
                diversion: Some(diversion.clone()),
            };
            (self.subscriptions).extend(candidate.diverted.into_iter().map(subscribe));
        }
        Ok(())
    }
}

impl Task for SteeringJob {
    fn run(&mut self) -> Option<Duration> {
        let refusal = self.step().err();
        let claim = self.prepared.as_ref().map(|prepared| &prepared.claim);
        if refusal.is_some_and(|refusal| refusal.retry == Retry::Soon)
            && claim.is_none_or(|claim| claim.ending().is_none())
            && self.started.elapsed() < STEERING_LIMIT
        {
            return Some(RETRY_GAP);
        }
        if let Some((claim, refusal)) = claim.zip(refusal) {
            claim.end_and_tell(refusal);
        }
        let _ = with_socket(self.initiator, |socket| {
            (socket.flows.steering_asked).retain(|&asked| asked != self.interface);
            refusal.inspect(|refusal| socket.show_path_or(refusal.reason));
        });
        None
    }
}
