//! How the two ends of a flow find each other and come to share a channel.
//!
//! The first end listens on an abstract Unix socket named after the flow, and the second connects.
//! Through a redirect the client is always the first, and between network namespaces the guardian
//! connects the two. The second then says hello, the first offers memory, and the second joins it. No
//! step blocks.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::net::{SocketFlags, SocketType};

use super::channel::LocalChannel;
use super::foreign::Foreign;
use super::handshake::{Handshake, OtherEnd};
use super::introduction::Caller;
use super::meetings::{self, PortRole};
use super::message::Message;
use super::turns::{TURN, Turns};
use crate::handover::{Refusal, Retry};
use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowOwner;
use crate::service;
use crate::shm::arena::MOST_SLOTS;
use crate::shm::doorbell::{allow_descriptors, unix_socket};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result, lock, poll};

/// A pairing ends after its turn only if it has been looked at this often.
const FEWEST_LOOKS: u32 = 16;
/// The same where the addresses do not mirror each other, or a give-back may have put the two ends out
/// of step. It takes some 4,000 calls, so that their attempts overlap even when they pause for long.
const FEWEST_PATIENT_LOOKS: u32 = 256;
const BRIEF_TURN: Duration = Duration::from_millis(20);
/// From the hello to the join.
const JOINING_LIMIT: Duration = Duration::from_secs(10);

static NEARBY: PerProcess<Turns<Step>> = PerProcess::new();
/// Flows whose other ends may well be on other hosts must not crowd those out.
static DOUBTFUL: PerProcess<Turns<Step>> = PerProcess::new();

/// How long a connection seeks its other end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Patience {
    /// Its network namespace does not show that, and another ring could carry it.
    Brief,
    Usual,
    /// It has been paired before.
    Lasting,
}

#[derive(Default)]
#[expect(
    clippy::large_enum_variant,
    reason = "it lives only while a flow pairs"
)]
enum Step {
    Listening(PrivateFd),
    /// For the target of a redirect, and for the guardian's answer. The error is why it has no caller.
    Seeking(Option<PrivateFd>, Result<Caller>),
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
    /// When the other end's user was checked, once it has been.
    heard: Moment,
    looks: u32,
    patience: Patience,
    service: Option<PortRole>,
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
        (key, capacity): (FlowKey, usize),
        owner: Arc<dyn FlowOwner>,
        has_had_partner: bool,
        has_other_ring: impl FnOnce() -> bool,
    ) -> Result<Self, Refusal> {
        let mut pairing = Self {
            handshake: Handshake::new(socket, key, capacity, owner).map_err(refusal)?,
            step: Arc::default(),
            started: Moment::now(),
            heard: Moment::now(),
            looks: 0,
            service: None,
            patience: if has_had_partner {
                Patience::Lasting
            } else {
                Patience::Usual
            },
        };
        let first = match pairing.handshake.find_other_end(socket) {
            Err(Errno::NOTCONN) if key.protocol() == Protocol::Tcp => {
                if !has_had_partner && has_other_ring() {
                    pairing.patience = Patience::Brief;
                }
                pairing
                    .seek(socket)
                    .map_err(|error| pairing.refusal(error))?
            }
            found => found.and_then(|()| pairing.meet()).map_err(refusal)?,
        };
        *lock(&pairing.step) = first;
        Ok(pairing)
    }

    fn meet(&self) -> Result<Step> {
        let is_redirected = matches!(self.handshake.other_end, OtherEnd::Redirected(_));
        match (!is_redirected).then(|| self.listen()) {
            None | Some(Err(Errno::ADDRINUSE)) => {}
            Some(listener) => {
                let listening = Step::Listening(listener?);
                return NEARBY
                    .get()
                    .take(&self.step)
                    .then_some(listening)
                    .ok_or(Errno::AGAIN);
            }
        }
        let (socket, name) = (unix_socket(SocketType::SEQPACKET)?, self.handshake.name()?);
        allow_descriptors(&socket, false);
        match socket.with(|fd| rustix::net::connect(fd, &name)) {
            Err(Errno::CONNREFUSED) if is_redirected => Err(Errno::TIMEDOUT),
            connected => {
                connected?;
                say_hello(&self.handshake, Foreign::connection(socket), &self.step)
            }
        }
    }

    fn listen(&self) -> Result<PrivateFd> {
        let (socket, name) = (unix_socket(SocketType::SEQPACKET)?, self.handshake.name()?);
        socket.with(|fd| rustix::net::bind(fd, &name))?;
        allow_descriptors(&socket, false);
        socket
            .with(|fd| rustix::net::listen(fd, 1))
            .map(|()| socket)
    }

    fn seek(&self, socket: KernelSocket) -> Result<Step> {
        let turns = if self.patience == Patience::Lasting {
            &NEARBY
        } else {
            &DOUBTFUL
        };
        turns
            .get()
            .take(&self.step)
            .then_some(())
            .ok_or(Errno::AGAIN)?;
        match (
            self.may_be_redirected().then(|| self.listen()),
            Caller::new(socket, self.key()),
        ) {
            (None | Some(Err(_)), Err(error)) => Err(error),
            (listener, caller) => Ok(Step::Seeking(listener.and_then(Result::ok), caller)),
        }
    }

    fn may_be_redirected(&self) -> bool {
        matches!(
            self.handshake.other_end,
            OtherEnd::Unknown { is_tracked: true }
        )
    }

    /// Lets later connections of this `service` be offered to its partner. With `is_busy`, it asks
    /// for room for several.
    pub fn serve(&mut self, service: PortRole, is_busy: bool) {
        if matches!(self.handshake.other_end, OtherEnd::Mirror) {
            self.service = Some(service);
            self.handshake.slots = if is_busy { MOST_SLOTS } else { 1 };
        }
    }

    pub fn is_redirected(&self) -> bool {
        matches!(
            self.handshake.other_end,
            OtherEnd::Redirected(_) | OtherEnd::RedirectTarget
        )
    }

    pub fn key(&self) -> &FlowKey {
        &self.handshake.key
    }

    pub fn looks(&self) -> u32 {
        self.looks
    }

    fn refusal(&self, error: Errno) -> Refusal {
        let reason = match error {
            _ if !matches!(self.handshake.other_end, OtherEnd::Unknown { .. }) => {
                return refusal(error);
            }
            Errno::NOENT | Errno::CONNREFUSED => Reason::PeerNotLocal,
            Errno::TIMEDOUT | Errno::AGAIN | Errno::PIPE | Errno::CONNRESET | Errno::ADDRINUSE => {
                Reason::NotIntroduced
            }
            _ => Reason::OutOfResources,
        };
        let retry = match (self.patience, error) {
            (Patience::Lasting, _) => Retry::Later,
            // The target of a redirect may have made too few calls so far.
            (Patience::Usual, _) if self.may_be_redirected() => Retry::MuchLater,
            // With no directory, no service will ever be in it.
            (Patience::Brief, _) | (_, Errno::NOENT) => Retry::NextRing,
            (Patience::Usual, _) => Retry::MuchLater,
        };
        Refusal::new(reason, retry)
    }

    /// Why it has to end, if it has waited for long enough.
    fn expiry(&self) -> Option<Errno> {
        let absence = match &*lock(&self.step) {
            Step::Seeking(_, caller) => caller.as_ref().err().copied(),
            _ => None,
        };
        let (turn, looks) = match (&self.handshake.other_end, self.patience) {
            (OtherEnd::Mirror, Patience::Usual) => (TURN, FEWEST_LOOKS),
            (OtherEnd::Unknown { .. }, Patience::Brief) => (BRIEF_TURN, FEWEST_LOOKS),
            (OtherEnd::Unknown { .. }, Patience::Usual) if absence.is_some() => {
                (TURN, FEWEST_LOOKS)
            }
            _ => (TURN, FEWEST_PATIENT_LOOKS),
        };
        (self.looks > looks && self.started.elapsed() > turn)
            .then(|| absence.unwrap_or(Errno::TIMEDOUT))
    }

    /// Goes as far as it can without waiting.
    pub fn advance(&mut self) -> Result<Progress, Refusal> {
        self.looks += 1;
        if !matches!(*lock(&self.step), Step::AwaitingJoin(..)) {
            self.heard = Moment::now();
        }
        let progress = match self.take_steps() {
            Err(Errno::AGAIN) => Progress::Waiting(Reason::Pairing),
            progress => progress.map_err(|error| self.refusal(error))?,
        };
        if let (Progress::Paired(channel), Some(service)) = (&progress, self.service) {
            meetings::remember(service, channel, self.handshake.capacity, self.heard);
        }
        match matches!(progress, Progress::Waiting(_))
            .then(|| self.expiry())
            .flatten()
        {
            Some(error) => Err(self.refusal(error)),
            None => Ok(progress),
        }
    }

    /// Fails with EAGAIN while the other end is at work.
    fn take_steps(&mut self) -> Result<Progress> {
        let (handshake, mut step) = (&mut self.handshake, lock(&self.step));
        loop {
            *step = match &*step {
                Step::AwaitingHello(_) | Step::AwaitingOffer(_)
                    if !service::require().map_err(|_| Errno::NOMEM)? =>
                {
                    return Err(Errno::AGAIN);
                }
                Step::Listening(listener) => match accept(listener) {
                    Err(Errno::AGAIN) => return Ok(Progress::Waiting(Reason::PeerNotAccelerated)),
                    accepted => Step::AwaitingHello(Foreign::connection(accepted?)),
                },
                Step::Seeking(_, Ok(caller)) if caller.has_answer() => {
                    match std::mem::take(&mut *step) {
                        Step::Seeking(_, Ok(caller)) => {
                            self.looks = 0;
                            greet(handshake, caller, &self.step)?
                        }
                        _ => Step::Over,
                    }
                }
                Step::Seeking(listener, caller) => match listener.as_ref().map(accept) {
                    None | Some(Err(Errno::AGAIN)) if caller.is_ok() => {
                        return Ok(Progress::Waiting(Reason::NotIntroduced));
                    }
                    None | Some(Err(Errno::AGAIN)) => {
                        return Ok(Progress::Waiting(Reason::PeerNotLocal));
                    }
                    Some(accepted) => {
                        (handshake.other_end, self.looks) = (OtherEnd::RedirectTarget, 0);
                        Step::AwaitingHello(Foreign::connection(accepted?))
                    }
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

fn greet(handshake: &mut Handshake, caller: Caller, step: &Arc<Mutex<Step>>) -> Result<Step> {
    let (introduced, connection) = caller.take_answer()?;
    let offers = introduced.control.is_some();
    handshake.other_end = OtherEnd::Introduced(introduced);
    if offers {
        allow_descriptors(&connection, false);
        return Ok(Step::AwaitingHello(connection));
    }
    say_hello(handshake, connection, step)
}

/// The flow may fall silent next. Linux counts the descriptors of an unread offer against its sender's
/// user, whose own SCM_RIGHTS would come to fail, so the service thread ends such a pairing.
fn say_hello(handshake: &Handshake, connection: Foreign, step: &Arc<Mutex<Step>>) -> Result<Step> {
    let connection = handshake.say_hello(connection)?;
    let (step, limit) = (Arc::downgrade(step), Moment::now() + JOINING_LIMIT);
    let is_wanted = |it: &Foreign| KernelSocket(it.number()).events(poll::PEER_SHUT_DOWN) == 0;
    let watch = move || {
        let step = step.upgrade()?;
        let mut step = lock(&step);
        if let Step::AwaitingOffer(connection) = &*step {
            if is_wanted(connection) && Moment::now() < limit {
                return Some(TURN);
            }
            // Closing it with the offer in its queue would take a thread.
            let _ = Message::receive(connection);
        }
        *step = Step::Over;
        None
    };
    service::schedule(watch, TURN);
    Ok(Step::AwaitingOffer(connection))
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
