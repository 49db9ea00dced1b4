//! Borrowing a UDP socket's receiving. Steering rules can be slow to install, so the service thread
//! does that.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::claim::{NicClaim, PortClaim};
use super::driver::{Datagram, first_backoff};
use super::options::Options;
use super::plan::{Plan, unless_given_back, with_socket};
use super::source::{KernelBacklog, Queue, RxSource};
use super::{group_filter, pairing};
use crate::fd::AnyHandle;
use crate::handover::{Refusal, Retry, Sight};
use crate::host::NOT_ADMITTED;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::{self, Arbiter, Diversion, Inbox, NicRing, Subscription};
use crate::service::{self, Task};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::filters::reverse_path;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::{self, Route, RouteKind, RouteQuery};

const RETRY_GAP: Duration = Duration::from_millis(1);
/// How long a ring's opening, or a thread's return from the kernel socket, is waited for.
const STEERING_LIMIT: Duration = Duration::from_secs(1);

/// Called when enough datagrams have come through the kernel, the last from `sender`. Its whole flow
/// is known if it was a `sample`.
pub fn consider_receiving(socket: &mut Datagram, sender: SocketAddr, sample: Option<FlowKey>) {
    if socket.flows.senders.is_listening {
        return;
    }
    if network::RtnlWait::is_any_stuck() {
        return socket.flows.receive_backoff.put_off(Retry::Soon);
    }
    socket.flows.receive_backoff.put_off(Retry::Later);
    if !socket.base.wishes.is_eager {
        return try_receiving(socket, sender, sample);
    }
    let (handle, revision) = (socket.base.handle, socket.flows.revision);
    let consider = move || {
        unless_given_back(handle, revision, |socket| {
            try_receiving(socket, sender, sample)
        });
        None
    };
    service::schedule(consider, Duration::ZERO);
}

fn try_receiving(socket: &mut Datagram, sender: SocketAddr, sample: Option<FlowKey>) {
    let refusal = start_receiving(socket, sender, sample)
        .err()
        .unwrap_or(Refusal::STARTING);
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
        user: options.owner,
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
    interfaces.retain(
        |&interface| match nic::find(interface, socket.base.lane()) {
            Err(obstacle) if obstacle.retry != Retry::Soon => {
                refusal = obstacle;
                false
            }
            _ => true,
        },
    );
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
    if socket.multicast.groups.is_empty() {
        return Vec::new();
    }
    let interfaces = network::interfaces().unwrap_or_default();
    let indices = interfaces.iter().map(|interface| interface.index);
    indices.filter(|&index| has_joined(socket, index)).collect()
}

fn has_joined(socket: &Datagram, interface: u32) -> bool {
    let membership = |group| group_filter::membership(socket.base.kernel(), interface, group);
    (socket.multicast.groups.iter()).any(|&group| matches!(membership(group), Ok(Some(_))))
}

/// Asks for steering on each interface with a ring through which the socket could receive. Says
/// whether any lacks it.
pub(super) fn ask_everywhere(socket: &mut Datagram, options: &Options) -> bool {
    let all = nic::interfaces();
    let mut interfaces = Vec::from_iter(all.iter());
    interfaces.retain(|it| {
        let is_addressed = || {
            it.addresses
                .iter()
                .any(|&address| !address.is_loopback() && options.covers(address))
        };
        socket.flows.has_received
            && options.device.is_none_or(|device| device == it.index)
            && source_on(socket, it.index).is_none()
            && nic::choose_path(it).is_ok()
            && (is_addressed() || has_joined(socket, it.index))
    });
    for interface in &interfaces {
        // No datagram has started the watch, without which no sender is admitted.
        socket.host_rules();
        ask_for_steering(socket, interface.index);
    }
    !interfaces.is_empty()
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
        socket: socket.base.handle,
        interface,
        started: Moment::now(),
        prepared: None,
    };
    service::schedule(job, Duration::ZERO);
}

/// The socket has its source, so that its calls and waits go through us, but nothing is steered yet.
struct Prepared {
    claim: Arc<PortClaim>,
    subscriptions: Vec<Subscription>,
    backlog: Arc<KernelBacklog>,
    kernel: KernelSocket,
}

struct SteeringJob {
    socket: AnyHandle,
    interface: u32,
    started: Moment,
    prepared: Option<Prepared>,
}

impl SteeringJob {
    /// Fails with [`Retry::Soon`] while there is something to wait for.
    fn step(&mut self) -> Result<(), Refusal> {
        if self.prepared.is_none() {
            let ring = nic::find(
                self.interface,
                with_socket(self.socket, |it| it.base.lane())?,
            )?;
            let interface = network::interface(self.interface).map_err(|_| Reason::LinkDown)?;
            let plan = Plan::make(self.socket, &interface, || {
                nic::diverter_of(&ring).map(drop)
            })?;
            let prepare = |socket: &mut _| Prepared::new(socket, plan, &ring, interface.addresses);
            self.prepared = Some(with_socket(self.socket, prepare)??);
        }
        let Some(Prepared {
            claim,
            subscriptions,
            backlog,
            kernel,
        }) = &mut self.prepared
        else {
            return Ok(());
        };
        if !with_socket(self.socket, pairing::prepare_waiters)? {
            return Err(Refusal::STARTING);
        }
        // The subscriptions are used up, so even a passing refusal ends this job.
        let steered = claim.steer(std::mem::take(subscriptions), || backlog.count(*kernel));
        steered.inspect_err(|&refusal| claim.end(refusal))?;
        Ok(with_socket(self.socket, |socket| {
            let mut sources = socket.flows.sources.iter_mut();
            if let Some(source) = sources.find(|source| Arc::ptr_eq(&source.claim, claim)) {
                source.phase.open();
            }
            socket.show_path_or(Reason::RingStarting);
        })?)
    }
}

impl Prepared {
    fn new(
        socket: &mut Datagram,
        plan: Plan,
        ring: &Arc<NicRing>,
        addresses: Vec<IpAddr>,
    ) -> Result<Self, Refusal> {
        // It has been given back since the plan was made.
        if socket.flows.revision != plan.revision {
            return Err(Refusal::STARTING);
        }
        if let Some(superseded) = source_on(socket, ring.interface) {
            superseded.claim.end(Refusal::STARTING);
            socket.look();
        }
        let (options, kernel) = (&plan.options, socket.base.kernel());
        if !plan.diverted.is_empty() {
            socket.check_filter()?;
        }
        let sink = socket.base.sink();
        let inbox = ring.new_inbox(
            options.receive_buffer,
            options.timestamps.are_wanted(),
            sink,
        );
        let inbox = Arc::new(inbox.map_err(|_| Reason::OutOfResources)?);
        let reply_address = addresses.iter().find_map(|ip| match ip {
            IpAddr::V4(v4) => Some(*v4),
            IpAddr::V6(_) => None,
        });
        let keys = Vec::from_iter(plan.steered.iter().map(|(key, _)| *key));
        let is_contestable = !keys.is_empty() && options.is_shareable;
        let nic = NicClaim {
            overflows: ring.overflows(),
            ring: Arc::clone(ring),
            addresses,
            diverted: plan.diverted.clone().into(),
        };
        let claim = PortClaim::new(keys, plan.claimant, is_contestable, Some(nic));
        let source = RxSource::new(
            Queue::Nic(Arc::clone(ring), Arc::clone(&inbox)),
            Arc::clone(&claim),
            ring.interface,
            reply_address.unwrap_or(Ipv4Addr::UNSPECIFIED),
        );
        let backlog = Arc::clone(&source.backlog);
        let subscriptions = socket
            .add_source(source)
            .and_then(|()| subscribe(socket, plan, ring, &inbox));
        let subscriptions = subscriptions.inspect_err(|&refusal| {
            claim.end(refusal);
            socket.look();
        })?;
        socket.flows.senders.note_plan(Moment::now());
        Ok(Self {
            claim,
            subscriptions,
            backlog,
            kernel,
        })
    }
}

/// Gives the socket its filter, if it needs one.
fn subscribe(
    socket: &mut Datagram,
    plan: Plan,
    ring: &NicRing,
    inbox: &Arc<Inbox>,
) -> Result<Vec<Subscription>, Refusal> {
    let subscription = |(key, heard)| Subscription {
        key,
        inbox: Arc::clone(inbox),
        heard,
        diversion: None,
    };
    let mut all = Vec::from_iter(plan.steered.into_iter().map(subscription));
    if !plan.diverted.is_empty() {
        socket.attach_filter(ring)?;
        for key in plan.diverted {
            all.push(diverted(socket, key, (ring, inbox), plan.sight)?);
        }
    }
    Ok(all)
}

/// The subscription to a flow that the socket's filter moves.
pub(super) fn diverted(
    socket: &mut Datagram,
    key: FlowKey,
    (ring, inbox): (&NicRing, &Arc<Inbox>),
    sight: Sight,
) -> Result<Subscription, Reason> {
    let cookie = (socket.base.kernel())
        .option((libc::SOL_SOCKET, libc::SO_COOKIE))
        .map_err(|_| Reason::SocketOption)?;
    // A frame that matched a 3-tuple's rule and a 5-tuple's would be copied twice.
    // A coalesced original could not be matched with its copies.
    let gets_copies = ring.has_copies()
        && key.is_multicast()
        && !key.is_connected()
        && !socket.options().coalesces;
    let diversion = Diversion {
        socket: cookie,
        count: Arc::clone(socket.drops.diverted.get_or_insert_default()),
        arbiter: gets_copies.then(|| RefCell::new(Arbiter::new(cookie, sight != Sight::Unseen))),
    };
    Ok(Subscription {
        key,
        inbox: Arc::clone(inbox),
        heard: None,
        diversion: Some(diversion),
    })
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
        let _ = with_socket(self.socket, |socket| {
            (socket.flows.steering_asked).retain(|&asked| asked != self.interface);
            refusal.inspect(|refusal| socket.show_path_or(refusal.reason));
        });
        None
    }
}
