//! How the two ends of a flow find each other through the connection manager, on the service thread.
//!
//! One listens on its TCP address and port, and the other calls. The listener accepts the
//! connection if the two have no ring yet, and otherwise names that ring in a rejection. Then each
//! sends a `Join` on the ring's control connection.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::control::Control;
use super::endpoint::Endpoint;
use super::joining::{Joining, Wish};
use super::library::Library;
use super::manager::{Event, Id};
use super::proof::{self, Answer, Call, Role, Transcript, WRONG_KEY};
use super::refusal::{BUSY, failed, failure, peer_failure};
use super::remote::RdmaChannel;
use super::ring::RdmaRing;
use super::{enrolment, keeper, wire};
use crate::config;
use crate::handover::Refusal;
use crate::ring::channel::fitting_capacity;
use crate::service::Task;
use crate::shm::doorbell::{self, ProcessToken};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// How long the ends look for each other, and then how long they take to join.
const STAGE_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after the first call that finds nobody. It triples.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const JOINING_TICK: Duration = Duration::from_millis(1);
/// How soon it is noticed that the socket has lost interest.
const WAITING_TICK: Duration = Duration::from_millis(100);

/// Each holds a descriptor, and a caller's also a queue pair.
const MOST_AT_ONCE: usize = 64;

static UNDER_WAY: PerProcess<AtomicUsize> = PerProcess::new();

type Result<T> = std::result::Result<T, Refusal>;

pub type Outcome = Mutex<Option<Result<RdmaChannel>>>;

/// A place among the pairings that are under way.
pub struct Turn(());

impl Turn {
    pub fn take() -> Result<Self> {
        let (earlier, turn) = (UNDER_WAY.get().fetch_add(1, Relaxed), Self(()));
        (earlier < MOST_AT_ONCE).then_some(turn).ok_or(BUSY)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        UNDER_WAY.get().fetch_sub(1, Relaxed);
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "it lives only while a flow pairs"
)]
enum Step {
    /// Nothing happens before then.
    Resting(Moment),
    Listening(Id),
    Resolving(Id),
    Calling(Arc<Endpoint>, Transcript),
    /// The answer has named a ring that another flow's call is still bringing.
    AwaitingRing(Answer, Transcript),
    Joining(Joining),
}

pub struct Rendezvous {
    wish: Wish,
    transcript: Transcript,
    step: Step,
    deadline: Option<Moment>,
    pause: Duration,
    /// What to say if the time runs out.
    excuse: Refusal,
    outcome: Weak<Outcome>,
    _turn: Turn,
}

pub fn open_endpoint(id: Id) -> Result<Arc<Endpoint>> {
    let endpoint = Endpoint::new(id).map_err(failure)?;
    wire::prime(&endpoint).map_err(failed("post receive buffers"))?;
    Ok(endpoint)
}

fn open_ring(
    name: (u64, u8),
    partner: u64,
    endpoint: Arc<Endpoint>,
    control: Control,
) -> Result<Arc<RdmaRing>> {
    doorbell::wake_sender()
        .and_then(|_| endpoint.id.keep_device_from_children())
        .and_then(|()| RdmaRing::new(name, ProcessToken(partner), Arc::clone(&endpoint), control))
        .map(|ring| keeper::keep(ring, endpoint))
        .map_err(failed("open a ring"))
}

fn find_ring(matches: impl Fn(&RdmaRing) -> bool) -> Option<Arc<RdmaRing>> {
    (keeper::rings().into_iter()).find(|ring| matches(ring) && !ring.has_failed())
}

impl Rendezvous {
    pub fn new(wish: Wish, outcome: Weak<Outcome>, turn: Turn) -> Result<Self> {
        let (listener, caller) = match wish.role {
            Role::Listener => (wish.key.local(), wish.remote),
            Role::Caller => (wish.remote, wish.key.local()),
        };
        let key = config::current().rdma_key.as_ref();
        let transcript = key.and_then(|key| Transcript::new(key.bytes(), listener, caller));
        Ok(Self {
            excuse: peer_failure(wish.role, Reason::RdmaUnanswered),
            wish,
            transcript: transcript.ok_or(failure(Reason::BadSettings))?,
            step: Step::Resting(Moment::now()),
            deadline: None,
            pause: FIRST_PAUSE,
            outcome,
            _turn: turn,
        })
    }

    fn id(&self) -> Option<&Id> {
        match &self.step {
            Step::Listening(id) | Step::Resolving(id) => Some(id),
            Step::Calling(endpoint, _) => Some(&endpoint.id),
            _ => None,
        }
    }

    fn begin(&self) -> Result<Step> {
        let local = self.wish.key.local();
        match self.wish.role {
            Role::Listener => Id::listen(local)
                .map(Step::Listening)
                .map_err(failed("listen")),
            Role::Caller => (Id::resolve(local, self.wish.remote).map(Step::Resolving))
                .map_err(failed("resolve the peer's address")),
        }
    }

    fn rest(&mut self) -> Step {
        let until = Moment::now() + self.pause;
        self.pause *= 3;
        Step::Resting(until)
    }

    fn on_event(&mut self, event: Event) -> Result<Step> {
        let step = std::mem::replace(&mut self.step, Step::Resting(Moment::now()));
        Ok(match (step, event) {
            (listening @ Step::Listening(_), Event::Request(id, call)) => {
                let [_, source] = id.addresses().map_err(failed("read a call's address"))?;
                match self.transcript.with_address(source).open(&call) {
                    Some((transcript, call)) => {
                        let answered = self.answer(id, &call, &transcript);
                        // No sooner, for irdma resets a listener's unanswered calls as it goes. No
                        // later, or its events would reach the ring.
                        drop(listening);
                        answered?
                    }
                    // Anyone can call, so the right caller may yet come.
                    None => {
                        id.reject(WRONG_KEY);
                        self.excuse = peer_failure(self.wish.role, Reason::RdmaKeyMismatch);
                        listening
                    }
                }
            }
            (Step::Resolving(id), Event::AddressResolved) => {
                (id.context().and_then(|_| id.resolve_route()))
                    .map_err(failed("resolve a route"))?;
                Step::Resolving(id)
            }
            (Step::Resolving(id), Event::RouteResolved) => self.call(id)?,
            (Step::Calling(endpoint, transcript), Event::Established(answer)) => {
                let (transcript, answer) = transcript
                    .open::<Answer>(&answer)
                    .ok_or(failure(Reason::RdmaKeyMismatch))?;
                let mut partner = self.wish.remote;
                partner.set_port(answer.port.get());
                let control =
                    Control::connect(self.wish.key.local(), partner).map_err(failed("connect"))?;
                let name = (answer.ring.get(), answer.side);
                let ring = open_ring(name, answer.token.get(), endpoint, control)?;
                self.join(ring, &answer, transcript)?
            }
            (Step::Calling(_, transcript), Event::Rejected(answer)) => {
                match transcript.open(&answer) {
                    Some((transcript, answer)) => Step::AwaitingRing(answer, transcript),
                    None if answer.starts_with(WRONG_KEY) => {
                        return Err(failure(Reason::RdmaKeyMismatch));
                    }
                    None => self.rest(),
                }
            }
            (step, event) => {
                if let Event::Ended(name) = event {
                    log::info!("rdma: pairing ended with {name:?}");
                }
                return Err(failure(match step {
                    Step::Calling(..) => Reason::RdmaUnanswered,
                    _ => Reason::NoRdmaDevice,
                }));
            }
        })
    }

    fn call(&self, id: Id) -> Result<Step> {
        let [source, _] = id.addresses().map_err(failed("read a call's address"))?;
        let endpoint = open_endpoint(id)?;
        let (transcript, call) = self.transcript.with_address(source).seal(&Call {
            nonce: proof::nonce().map_err(failed("make a nonce"))?,
            token: ProcessToken::own().0.into(),
            capacity: (self.wish.capacity as u32).into(),
        });
        endpoint.id.connect(&call).map_err(failed("call"))?;
        Ok(Step::Calling(endpoint, transcript))
    }

    fn answer(&mut self, id: Id, call: &Call, transcript: &Transcript) -> Result<Step> {
        let capacity = self.wish.capacity.min(call.capacity.get() as usize);
        let seal = |ring: &RdmaRing, port: u16| {
            let nonce = proof::nonce().map_err(failed("make a nonce"))?;
            let tag = ring.next_tag().ok_or(failure(Reason::OutOfResources))?;
            let answer = Answer {
                nonce,
                token: ProcessToken::own().0.into(),
                capacity: (fitting_capacity(self.wish.key.protocol(), capacity) as u32).into(),
                ring: ring.id.into(),
                side: 1 - ring.side,
                tag: tag.into(),
                port: port.into(),
            };
            Result::Ok((answer, transcript.seal(&answer)))
        };
        if let Some(ring) = find_ring(|ring| ring.partner.0 == call.token.get()) {
            let (answer, (transcript, sealed)) = seal(&ring, 0)?;
            let joining = self.join(ring, &answer, transcript)?;
            id.reject(&sealed);
            return Ok(joining);
        }
        let endpoint = open_endpoint(id)?;
        let (control, port) = Control::listen(self.wish.key.local(), self.wish.remote.ip())
            .map_err(failed("listen"))?;
        let name = (doorbell::random(), 0);
        let ring = open_ring(name, call.token.get(), Arc::clone(&endpoint), control)?;
        let (answer, (transcript, sealed)) = seal(&ring, port)?;
        let joining = self.join(Arc::clone(&ring), &answer, transcript)?;
        (endpoint.id.accept(&sealed))
            .inspect_err(|_| _ = ring.change(|state| state.session.fail()))
            .map_err(failed("accept"))?;
        Ok(joining)
    }

    fn join(
        &mut self,
        ring: Arc<RdmaRing>,
        answer: &Answer,
        transcript: Transcript,
    ) -> Result<Step> {
        self.deadline = Some(Moment::now() + STAGE_TIMEOUT);
        self.excuse = failure(Reason::RdmaNoControl);
        Joining::start(ring, &self.wish, answer, transcript).map(Step::Joining)
    }

    fn advance(&mut self) -> Result<Option<RdmaChannel>> {
        // Loading can take a while, which does not count.
        Library::get().map_err(failure)?;
        // Nor does a guardian's start, which has a limit of its own.
        if self.deadline.is_none() && enrolment::await_guardian() {
            self.step = Step::Resting(Moment::now() + JOINING_TICK);
            return Ok(None);
        }
        self.deadline.get_or_insert(Moment::now() + STAGE_TIMEOUT);
        if matches!(self.step, Step::Resting(until) if until <= Moment::now()) {
            self.step = self.begin()?;
        }
        while let Some(event) = self.id().and_then(Id::next_event) {
            self.step = self.on_event(event)?;
        }
        if let Step::AwaitingRing(answer, transcript) = &self.step
            && let Some(ring) =
                find_ring(|ring| (ring.id, ring.side) == (answer.ring.get(), answer.side))
        {
            self.step = self.join(ring, &{ *answer }, transcript.clone())?;
        }
        if let Step::Joining(joining) = &mut self.step
            && let Some(channel) = joining.advance()?
        {
            return Ok(Some(channel));
        }
        match self.deadline {
            Some(deadline) if deadline < Moment::now() => Err(self.excuse),
            _ => Ok(None),
        }
    }
}

impl Task for Rendezvous {
    fn run(&mut self) -> Option<Duration> {
        let outcome = self.outcome.upgrade()?;
        if let Some(result) = self.advance().transpose() {
            *lock(&outcome) = Some(result);
            return None;
        }
        Some(match self.step {
            Step::Resting(until) => WAITING_TICK.min(until - Moment::now()),
            Step::AwaitingRing(..) | Step::Joining(_) => JOINING_TICK,
            _ => WAITING_TICK,
        })
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.id().map(Id::fd).into_iter().collect()
    }
}
