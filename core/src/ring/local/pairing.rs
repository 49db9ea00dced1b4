//! How the two ends of a flow find each other and come to share a channel.
//!
//! The first end listens on an abstract Unix socket named after the flow, and the second connects.
//! Between network namespaces the guardian connects them. The second then says hello, the first
//! offers memory, and the second joins it. No step blocks.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::net::{SocketFlags, SocketType};

use super::channel::LocalChannel;
use super::foreign::Foreign;
use super::handshake::{Handshake, OtherEnd};
use super::introduction::Caller;
use super::message::Message;
use super::turns::{TURN, Turns};
use crate::handover::{Refusal, Retry};
use crate::proto::FlowKey;
use crate::ring::FlowOwner;
use crate::service;
use crate::shm::doorbell::{allow_descriptors, unix_socket};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result, lock, poll};

/// A pairing ends after its turn only if it has been looked at this often.
const FEWEST_LOOKS: u32 = 16;
/// How long an introduction is waited for when another ring could carry the flow.
const BRIEF_TURN: Duration = Duration::from_millis(20);

static LISTENERS: PerProcess<Turns<Step>> = PerProcess::new();
/// Flows to other hosts call too, and must not crowd the others out.
static CALLERS: PerProcess<Turns<Step>> = PerProcess::new();

#[derive(Default)]
#[expect(
    clippy::large_enum_variant,
    reason = "it lives only while a flow pairs"
)]
enum Step {
    Listening(PrivateFd),
    AwaitingIntroduction(Caller),
    AwaitingHello(Foreign),
    AwaitingOffer(Foreign),
    /// The connection shows whether the other end has given up.
    AwaitingJoin(Foreign, LocalChannel),
    #[default]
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
    handshake: Handshake,
    step: Arc<Mutex<Step>>,
    started: Moment,
    looks: u32,
    /// Another ring could carry the flow.
    is_in_a_hurry: bool,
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
    /// Starts to pair the flow `key` within this network namespace, with queues of at most `capacity`
    /// bytes for TCP, and at least that for UDP.
    pub fn start(
        socket: KernelSocket,
        key: FlowKey,
        capacity: usize,
        owner: Arc<dyn FlowOwner>,
    ) -> Result<Self, Refusal> {
        let mut pairing = Self::new(Handshake::new(socket, key, capacity, owner).map_err(refusal)?);
        pairing.handshake.find_other_end(socket).map_err(refusal)?;
        let first = pairing.listen_or_connect().map_err(refusal)?;
        let is_listening = matches!(first, Step::Listening(_));
        *lock(&pairing.step) = first;
        match is_listening && !LISTENERS.get().take(&pairing.step) {
            true => Err(Refusal::new(Reason::Pairing, Retry::Soon)),
            false => Ok(pairing),
        }
    }

    /// The same for a connection whose other end is not here. `has_other_ring` says whether it
    /// gives way to that, unless the guardian knows the other end at once.
    pub fn call_guardian(
        socket: KernelSocket,
        (key, capacity): (FlowKey, usize),
        owner: Arc<dyn FlowOwner>,
        has_other_ring: impl FnOnce() -> bool,
    ) -> Result<Self, Refusal> {
        let mut pairing = Self::new(Handshake::new(socket, key, capacity, owner).map_err(refusal)?);
        let called = match CALLERS.get().take(&pairing.step) {
            true => Caller::new(socket, &key),
            false => Err(Errno::AGAIN),
        };
        if matches!(called, Err(Errno::NOENT)) {
            return Err(refusal(Errno::NOTCONN));
        }
        pairing.is_in_a_hurry = has_other_ring();
        let caller = called.map_err(|error| pairing.refusal(error))?;
        *lock(&pairing.step) = Step::AwaitingIntroduction(caller);
        Ok(pairing)
    }

    fn new(handshake: Handshake) -> Self {
        Self {
            handshake,
            step: Arc::default(),
            started: Moment::now(),
            looks: 0,
            is_in_a_hurry: false,
        }
    }

    pub fn key(&self) -> &FlowKey {
        &self.handshake.key
    }

    pub fn looks(&self) -> u32 {
        self.looks
    }

    fn awaits_guardian(&self) -> bool {
        matches!(self.handshake.other_end, OtherEnd::Unknown)
    }

    fn refusal(&self, error: Errno) -> Refusal {
        let (reason, retry) = match error {
            _ if !self.awaits_guardian() => return refusal(error),
            Errno::CONNREFUSED => (Reason::PeerNotLocal, Retry::MuchLater),
            Errno::TIMEDOUT => (Reason::NotIntroduced, Retry::MuchLater),
            Errno::AGAIN | Errno::PIPE | Errno::CONNRESET | Errno::ADDRINUSE => {
                (Reason::NotIntroduced, Retry::Later)
            }
            _ => (Reason::OutOfResources, Retry::Later),
        };
        Refusal::new(
            reason,
            if self.is_in_a_hurry {
                Retry::NextRing
            } else {
                retry
            },
        )
    }

    fn is_overdue(&self) -> bool {
        let turn = if self.is_in_a_hurry && self.awaits_guardian() {
            BRIEF_TURN
        } else {
            TURN
        };
        self.looks > FEWEST_LOOKS && self.started.elapsed() > turn
    }

    /// Goes as far as it can without waiting.
    pub fn advance(&mut self) -> Result<Progress, Refusal> {
        self.looks += 1;
        match self.take_steps() {
            Ok(Progress::Waiting(_)) if self.is_overdue() => Err(self.refusal(Errno::TIMEDOUT)),
            Err(Errno::AGAIN) if self.is_overdue() => Err(self.refusal(Errno::TIMEDOUT)),
            Err(Errno::AGAIN) => Ok(Progress::Waiting(Reason::Pairing)),
            progress => progress.map_err(|error| self.refusal(error)),
        }
    }

    fn listen_or_connect(&self) -> Result<Step> {
        let (socket, name) = (unix_socket(SocketType::SEQPACKET)?, self.handshake.name()?);
        allow_descriptors(&socket, false);
        match socket.with(|fd| rustix::net::bind(fd, &name)) {
            Ok(()) => {
                socket.with(|fd| rustix::net::listen(fd, 1))?;
                Ok(Step::Listening(socket))
            }
            Err(Errno::ADDRINUSE) => {
                socket.with(|fd| rustix::net::connect(fd, &name))?;
                self.handshake.say_hello(socket).map(Step::AwaitingOffer)
            }
            Err(error) => Err(error),
        }
    }

    /// Fails with EAGAIN while the other end is at work.
    fn take_steps(&mut self) -> Result<Progress> {
        let (handshake, mut step) = (&mut self.handshake, lock(&self.step));
        loop {
            *step = match &*step {
                Step::AwaitingHello(_) | Step::AwaitingOffer(_)
                    if !service::is_running().map_err(|_| Errno::NOMEM)? =>
                {
                    return Err(Errno::AGAIN);
                }
                Step::Listening(listener) => match accept(listener) {
                    Err(Errno::AGAIN) => return Ok(Progress::Waiting(Reason::PeerNotAccelerated)),
                    accepted => Step::AwaitingHello(Foreign::connection(accepted?)),
                },
                Step::AwaitingIntroduction(caller) if !caller.has_answer() => {
                    return Ok(Progress::Waiting(Reason::NotIntroduced));
                }
                Step::AwaitingIntroduction(_) => match std::mem::take(&mut *step) {
                    Step::AwaitingIntroduction(caller) => greet(handshake, caller)?,
                    _ => Step::Over,
                },
                Step::AwaitingHello(connection) => {
                    match (handshake.offer(connection)?, std::mem::take(&mut *step)) {
                        (channel, Step::AwaitingHello(connection)) => {
                            Step::AwaitingJoin(connection, channel)
                        }
                        _ => Step::Over,
                    }
                }
                Step::AwaitingOffer(connection) => {
                    return handshake.join(connection).map(Progress::Paired);
                }
                Step::AwaitingJoin(connection, channel) => {
                    let silence = Message::receive(connection).err();
                    if channel.has_partner_joined()
                        && let Step::AwaitingJoin(_, channel) = std::mem::take(&mut *step)
                    {
                        return Ok(Progress::Paired(channel));
                    }
                    return Err(silence.unwrap_or(Errno::PROTO));
                }
                Step::Over => return Err(Errno::TIMEDOUT),
            };
        }
    }
}

fn greet(handshake: &mut Handshake, caller: Caller) -> Result<Step> {
    let (introduced, connection) = caller.take_answer()?;
    let offers = introduced.control.is_some();
    handshake.other_end = OtherEnd::Introduced(introduced);
    if offers {
        allow_descriptors(&connection, false);
        return Ok(Step::AwaitingHello(Foreign::connection(connection)));
    }
    handshake.say_hello(connection).map(Step::AwaitingOffer)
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
