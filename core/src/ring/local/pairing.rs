//! How the two ends of a flow find each other and come to share a channel.
//!
//! The first end listens on an abstract Unix socket named after the flow. The second connects and
//! says hello, the first offers memory, and the second joins it. No step blocks.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};

use super::channel::LocalChannel;
use super::message::Message;
use super::partner::{LocalRing, Partner};
use super::{identity, registry};
use crate::handover::{Refusal, Retry};
use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowOwner;
use crate::ring::channel::{MIN_CAPACITY, fitting_capacity, largest_capacity};
use crate::ring::local::foreign::Foreign;
use crate::service;
use crate::shm::PROTOCOL_VERSION;
use crate::shm::doorbell::{ProcessToken, allow_descriptors, unix_socket};
use crate::shm::queues::Queues;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::mapping::create_sealed;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::sock_diag::SocketOwner;
use crate::sys::{Errno, Result, lock, poll, proc};

/// A pairing holds a descriptor, so only this many wait for their peers at once.
const MOST_WAITING: usize = 64;
/// After this long a pairing makes way for a newer one, or ends if it has been looked at often.
const TURN: Duration = Duration::from_secs(1);
const FEWEST_LOOKS: u32 = 16;

/// Oldest first, each with the time when it started.
type Waiting = VecDeque<(Moment, Weak<Mutex<Step>>)>;

static WAITING: PerProcess<Mutex<Waiting>> = PerProcess::new();

#[expect(
    clippy::large_enum_variant,
    reason = "it lives only while a flow pairs"
)]
enum Step {
    Listening(PrivateFd),
    AwaitingHello(Foreign),
    AwaitingOffer(Foreign),
    /// The connection shows whether the other end has given up.
    AwaitingJoin(Foreign, LocalChannel),
    Over,
}

#[expect(
    clippy::large_enum_variant,
    reason = "it lives only while a flow pairs"
)]
pub enum Progress {
    /// With what to show meanwhile.
    Waiting(Reason),
    Paired(LocalChannel),
}

pub struct Pairing {
    flow: Flow,
    step: Arc<Mutex<Step>>,
    started: Moment,
    looks: u32,
}

struct Flow {
    key: FlowKey,
    remote: SocketAddr,
    inode: u64,
    capacity: usize,
    owner: Arc<dyn FlowOwner>,
}

fn refusal(error: Errno) -> Refusal {
    let (reason, retry) = match error {
        Errno::PROTO | Errno::PERM | Errno::INVAL => (Reason::PartnerRefused, Retry::Later),
        Errno::PIPE | Errno::CONNRESET | Errno::TIMEDOUT => {
            (Reason::PeerNotAccelerated, Retry::Later)
        }
        Errno::AGAIN | Errno::EXIST | Errno::ADDRINUSE | Errno::CONNREFUSED => {
            (Reason::Pairing, Retry::Soon)
        }
        Errno::NOTCONN => (Reason::PeerNotLocal, Retry::NextRing),
        Errno::USERS => (Reason::SharedPort, Retry::Later),
        Errno::OPNOTSUPP | Errno::PROTONOSUPPORT | Errno::AFNOSUPPORT => {
            (Reason::NoSocketDiagnostics, Retry::NextRing)
        }
        _ => (Reason::OutOfResources, Retry::Later),
    };
    Refusal::new(reason, retry)
}

impl Pairing {
    /// Starts to pair the flow `key`, with queues of at most `capacity` bytes for TCP, and at least
    /// that for UDP.
    pub fn start(
        socket: KernelSocket,
        key: FlowKey,
        capacity: usize,
        owner: Arc<dyn FlowOwner>,
    ) -> Result<Self, Refusal> {
        let flow = Flow {
            key,
            remote: key.remote().ok_or(Reason::NotConnected)?,
            inode: socket.inode().map_err(refusal)?,
            capacity: fitting_capacity(key.protocol(), capacity),
            owner,
        };
        let step = Arc::new(Mutex::new(flow.first_step().map_err(refusal)?));
        let is_listening = matches!(*lock(&step), Step::Listening(_));
        if is_listening && !take_turn(&step) {
            return Err(Refusal::new(Reason::Pairing, Retry::Soon));
        }
        Ok(Self {
            flow,
            step,
            started: Moment::now(),
            looks: 0,
        })
    }

    pub fn key(&self) -> &FlowKey {
        &self.flow.key
    }

    pub fn looks(&self) -> u32 {
        self.looks
    }

    /// Goes as far as it can without waiting.
    pub fn advance(&mut self) -> Result<Progress, Refusal> {
        self.looks += 1;
        match self.take_steps()? {
            Progress::Waiting(_) if self.looks > FEWEST_LOOKS && self.started.elapsed() > TURN => {
                Err(Reason::PeerNotAccelerated.into())
            }
            progress => Ok(progress),
        }
    }

    fn take_steps(&self) -> Result<Progress, Refusal> {
        let mut step = lock(&self.step);
        loop {
            let next = match &*step {
                Step::AwaitingHello(_) | Step::AwaitingOffer(_)
                    if !service::is_running().map_err(refusal)? =>
                {
                    Err(Errno::AGAIN)
                }
                Step::Listening(listener) => match accept(listener) {
                    Err(Errno::AGAIN) => return Ok(Progress::Waiting(Reason::PeerNotAccelerated)),
                    accepted => accepted.map(Foreign::connection).map(Step::AwaitingHello),
                },
                Step::AwaitingHello(connection) => self.flow.offer(connection).map(|channel| {
                    match std::mem::replace(&mut *step, Step::Over) {
                        Step::AwaitingHello(connection) => Step::AwaitingJoin(connection, channel),
                        _ => Step::Over,
                    }
                }),
                Step::AwaitingOffer(connection) => match self.flow.join(connection) {
                    Ok(channel) => return Ok(Progress::Paired(channel)),
                    Err(error) => Err(error),
                },
                Step::AwaitingJoin(connection, channel) => {
                    let silence = Message::receive(connection).err();
                    if channel.has_partner_joined()
                        && let Step::AwaitingJoin(_, channel) =
                            std::mem::replace(&mut *step, Step::Over)
                    {
                        return Ok(Progress::Paired(channel));
                    }
                    Err(silence.unwrap_or(Errno::PROTO))
                }
                Step::Over => Err(Errno::TIMEDOUT),
            };
            match next {
                Ok(next) => *step = next,
                Err(Errno::AGAIN) => return Ok(Progress::Waiting(Reason::Pairing)),
                Err(error) => return Err(refusal(error)),
            }
        }
    }
}

/// Enters a pairing among those that wait, if there is room or an old one can be ended.
fn take_turn(step: &Arc<Mutex<Step>>) -> bool {
    let mut waiting = lock(WAITING.get());
    waiting.retain(|(_, step)| step.strong_count() > 0);
    if waiting.len() >= MOST_WAITING {
        if waiting[0].0.elapsed() < TURN {
            return false;
        }
        if let Some(oldest) = waiting.pop_front().and_then(|(_, step)| step.upgrade()) {
            *lock(&oldest) = Step::Over;
        }
    }
    waiting.push_back((Moment::now(), Arc::downgrade(step)));
    true
}

fn accept(listener: &PrivateFd) -> Result<PrivateFd> {
    // Polling first is much cheaper than an accept that fails.
    if !poll::is_readable(listener.number()) {
        return Err(Errno::AGAIN);
    }
    let mut registry = Registry::lock();
    let accepted = rustix::net::accept_with(registry.borrow(listener)?, SocketFlags::CLOEXEC)?;
    registry.adopt(accepted)
}

impl Flow {
    fn name(&self) -> Result<SocketAddrUnix> {
        let mut ends = [self.key.local(), self.remote].map(|end| match end.ip() {
            IpAddr::V4(v4) => format!("{v4}:{}", end.port()),
            IpAddr::V6(v6) => format!("{:x}:{}", v6.to_bits(), end.port()),
        });
        ends.sort();
        let (protocol, [low, high]) = (self.key.protocol().name(), ends);
        let name = format!("sockaccel/{PROTOCOL_VERSION}/{protocol}/{low}-{high}");
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    fn first_step(&self) -> Result<Step> {
        // A socket from another network namespace could have a namesake in this one.
        let own = identity::receiver(self.key.protocol(), self.key.local(), self.remote)?;
        if own.inode != self.inode {
            return Err(Errno::NOTCONN);
        }
        identity::peer_owner(&self.key)?;
        let (socket, name) = (unix_socket(SocketType::SEQPACKET)?, self.name()?);
        allow_descriptors(&socket, false);
        match socket.with(|fd| rustix::net::bind(fd, &name)) {
            Ok(()) => {
                socket.with(|fd| rustix::net::listen(fd, 1))?;
                Ok(Step::Listening(socket))
            }
            Err(Errno::ADDRINUSE) => {
                socket.with(|fd| rustix::net::connect(fd, &name))?;
                self.check_credentials(&socket)?;
                let socket = Foreign::connection(socket);
                allow_descriptors(&socket, true);
                self.message(self.capacity, 0, 0).send(&socket, &[])?;
                Ok(Step::AwaitingOffer(socket))
            }
            Err(error) => Err(error),
        }
    }

    fn message(&self, capacity: usize, ring_id: u64, ring_side: usize) -> Message {
        Message {
            version: PROTOCOL_VERSION.into(),
            token: ProcessToken::own().0,
            inode: self.inode,
            capacity: capacity as u64,
            ring_id,
            ring_side: ring_side as u64,
        }
    }

    /// Checks that the other process runs as the user who owns the other end of the flow, and
    /// returns its pid and that socket.
    fn check_credentials(&self, connection: &PrivateFd) -> Result<(u32, SocketOwner)> {
        let credentials = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        let [pid, uid, _gid]: [u32; 3] =
            connection.with_socket(|socket| socket.option(credentials))?;
        let peer = identity::peer_owner(&self.key).map_err(|_| Errno::CONNRESET)?;
        let owns_peer = peer.inode != 0 && peer.uid == uid && proc::names_one_user(uid);
        owns_peer.then_some((pid, peer)).ok_or(Errno::PERM)
    }

    fn identify(&self, connection: &PrivateFd, message: &Message) -> Result<Partner> {
        let (pid, SocketOwner { uid, inode }) = self.check_credentials(connection)?;
        let is_sound = message.version == u64::from(PROTOCOL_VERSION)
            && message.inode == inode
            && message.capacity.is_power_of_two()
            && message.capacity >= MIN_CAPACITY as u64;
        let token = ProcessToken(message.token);
        is_sound
            .then_some(Partner { uid, pid, token })
            .ok_or(Errno::PROTO)
    }

    fn agree_on(&self, capacity: usize) -> usize {
        match self.key.protocol() {
            Protocol::Tcp => self.capacity.min(capacity),
            Protocol::Udp => largest_capacity(Protocol::Udp).min(self.capacity.max(capacity)),
        }
    }

    fn offer(&self, connection: &PrivateFd) -> Result<LocalChannel> {
        let (hello, _) = Message::receive(connection)?;
        let partner = self.identify(connection, &hello)?;
        let ring = registry::find_ring(
            |ring| ring.partner == partner,
            || LocalRing::create(partner),
        )?;
        let capacity = self.agree_on(hello.capacity as usize);
        let len = Queues::memory_bytes(self.key.protocol(), capacity);
        let memory = create_sealed("sockaccel-flow", len)?;
        let offer = self.message(capacity, ring.id, 1 - ring.side);
        let invitation = ring.invitation();
        let channel =
            LocalChannel::join(ring, &memory, capacity, self.key, Arc::clone(&self.owner))?;
        let mut attached = vec![&memory];
        attached.extend(invitation.as_deref().into_iter().flatten());
        offer.send(connection, &attached)?;
        Ok(channel)
    }

    fn join(&self, connection: &PrivateFd) -> Result<LocalChannel> {
        let (offer, mut attached) = Message::receive(connection)?;
        let partner = self.identify(connection, &offer)?;
        if attached.is_empty() || self.agree_on(offer.capacity as usize) as u64 != offer.capacity {
            return Err(Errno::PROTO);
        }
        let memory = attached.remove(0);
        let wanted = (partner, offer.ring_id, offer.ring_side as usize);
        let ring = registry::find_ring(
            |ring| (ring.partner, ring.id, ring.side) == wanted,
            // Without an invitation, the offer is for a ring that we have closed as idle.
            || {
                let invitation = attached.try_into().map_err(|_| Errno::PIPE)?;
                LocalRing::join(offer.ring_id, partner, invitation)
            },
        )?;
        let capacity = offer.capacity as usize;
        LocalChannel::join(ring, &memory, capacity, self.key, Arc::clone(&self.owner))
    }
}
