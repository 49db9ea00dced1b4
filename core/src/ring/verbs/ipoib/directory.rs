//! The next hops of an IPoIB interface. Each has a number, which frames carry in place of a MAC
//! address, and which stays the same when its address handle is rebuilt.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::SUBNET_TIMEOUT;
use super::resolver::{Question, Resolver, Target};
use crate::handover::{Refusal, Retry};
use crate::proto::ipoib::Address;
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::NextHops;
use crate::service;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::network::subnet::SubnetPath;
use crate::sys::{self, Errno, await_condition, lock, network};

const MOST_NEXT_HOPS: usize = 1024;
/// No event tells of a change at the far end, so a path is asked for again after this long. One
/// that has not been used meanwhile is forgotten.
const LIFETIME: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const POLL_GAP: Duration = Duration::from_millis(1);

pub type Number = [u8; 6];

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Asking,
    Answered(Moment),
    Failed(Moment, Reason),
}

struct Entry {
    question: Question,
    state: State,
    /// The last answer. Flows that have the number go on using it until there is a better one.
    target: Option<Arc<Target>>,
    /// Whether that answer is fit for a new flow.
    is_current: bool,
    was_used: bool,
}

#[derive(Default)]
struct Table {
    numbers: FxHashMap<IpAddr, Number>,
    entries: FxHashMap<Number, Entry>,
    issued: u64,
    has_task: bool,
}

pub struct Directory {
    interface: u32,
    /// Never held during a call to libibverbs.
    table: Mutex<Table>,
    /// Changes whenever a sender has to look its target up again.
    revision: AtomicU64,
    /// Only the service thread locks it. It is `None` once the device is closed.
    resolver: Mutex<Option<Resolver>>,
    this: Weak<Self>,
}

impl Directory {
    pub(super) fn new(interface: u32, resolver: Resolver) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            interface,
            table: Mutex::default(),
            revision: AtomicU64::new(0),
            resolver: Mutex::new(Some(resolver)),
            this: this.clone(),
        })
    }

    /// Never waits: it asks for a retry soon while the service thread asks.
    pub fn number_of(&self, question: Question) -> Result<Number, Refusal> {
        let mut table = lock(&self.table);
        let (number, entry) = table.enter(question).ok_or(Reason::OutOfResources)?;
        entry.was_used = true;
        if entry.question != question {
            (entry.question, entry.state, entry.is_current) = (question, State::Asking, false);
        }
        match entry.state {
            _ if entry.is_current => return Ok(number),
            State::Failed(at, reason) if at.elapsed() < PAUSE_AFTER_FAILURE => {
                return Err(reason.into());
            }
            _ => entry.state = State::Asking,
        }
        drop(table);
        self.schedule_tick();
        Err(Obstacle::Starting.refusal())
    }

    /// Waits a little for the path to a group. It is for the service thread.
    pub fn await_group(&self, group: IpAddr) -> Result<SubnetPath, Reason> {
        let is_pending =
            |number: Result<_, Refusal>| number.is_err_and(|refusal| refusal.retry == Retry::Soon);
        let mut number = self.number_of((group, None));
        await_condition(SUBNET_TIMEOUT, || {
            if is_pending(number) {
                self.tick(Moment::now());
                number = self.number_of((group, None));
            }
            !is_pending(number)
        });
        let target = match number {
            _ if is_pending(number) => None,
            number => self.target(number.map_err(|refusal| refusal.reason)?),
        };
        target.map(|target| target.path).ok_or(Reason::NoSubnetPath)
    }

    #[inline]
    pub(super) fn revision(&self) -> u64 {
        self.revision.load(Acquire)
    }

    pub(super) fn target(&self, number: Number) -> Option<Arc<Target>> {
        let mut table = lock(&self.table);
        let entry = table.entries.get_mut(&number)?;
        entry.was_used = true;
        entry.target.clone()
    }

    /// Has old paths asked for again, or all of them after a change to the subnet.
    pub fn review(&self, has_subnet_changed: bool) {
        if has_subnet_changed {
            (lock(&self.table).entries.values_mut()).for_each(|entry| entry.state = State::Asking);
        }
        self.schedule_tick();
    }

    fn schedule_tick(&self) {
        if !std::mem::replace(&mut lock(&self.table).has_task, true) {
            let this = self.this.clone();
            let task = move || this.upgrade()?.tick(Moment::now()).then_some(POLL_GAP);
            service::schedule(task, Duration::ZERO);
        }
    }

    /// The service thread's round. Returns whether an answer is still awaited.
    pub fn tick(&self, now: Moment) -> bool {
        let mut resolver = lock(&self.resolver);
        let Some(resolver) = resolver.as_mut() else {
            return false;
        };
        let open = lock(&self.table).open_questions(now);
        for (number, question) in open {
            let answer = resolver.resolve(question);
            match &answer {
                Err(Errno::AGAIN) => continue,
                Err(error) => log::info!("verbs: no path to {}: {error}", question.0),
                Ok(target) => log::debug!("verbs: {} is at {:?}", question.0, target.path),
            }
            lock(&self.table).note(number, question, answer, now);
        }
        // This also has senders show which entries are in use.
        self.revision.fetch_add(1, Release);

        let mut table = lock(&self.table);
        let wanted: Vec<_> = table.entries.values().map(|entry| entry.question).collect();
        let is_asking = (table.entries.values()).any(|entry| entry.state == State::Asking);
        table.has_task = is_asking;
        drop(table);
        resolver.tidy(&wanted);
        is_asking
    }

    /// Destroys the address handles, which no sender may hold any more.
    pub(super) fn close(&self) {
        *lock(&self.table) = Table::default();
        *lock(&self.resolver) = None;
    }
}

impl NextHops for Directory {
    fn address_of(
        &self,
        next_hop: IpAddr,
        staleness: network::Staleness,
    ) -> Result<[u8; 6], Refusal> {
        let ip = next_hop.to_canonical();
        if ip.is_multicast() {
            return self.number_of((ip, None));
        }
        let neighbour = network::neighbour::<20>(self.interface, ip, staleness)
            .ok()
            .flatten();
        self.number_of((ip, Some(Address::from(neighbour.ok_or(Reason::NoNextHop)?))))
    }
}

impl Table {
    /// `None` if there is no room.
    fn enter(&mut self, question: Question) -> Option<(Number, &mut Entry)> {
        let number = match self.numbers.get(&question.0) {
            Some(&number) => number,
            None if self.numbers.len() >= MOST_NEXT_HOPS => return None,
            None => {
                self.issued += 1;
                let [_, _, number @ ..] = self.issued.to_be_bytes();
                *self.numbers.entry(question.0).or_insert(number)
            }
        };
        let entry = self.entries.entry(number).or_insert(Entry {
            question,
            state: State::Asking,
            target: None,
            is_current: false,
            was_used: false,
        });
        Some((number, entry))
    }

    fn open_questions(&mut self, now: Moment) -> Vec<(Number, Question)> {
        let mut open = Vec::new();
        self.entries.retain(|&number, entry| {
            if matches!(entry.state, State::Answered(at) | State::Failed(at, _) if now - at > LIFETIME)
            {
                if !std::mem::take(&mut entry.was_used) {
                    self.numbers.remove(&entry.question.0);
                    return false;
                }
                entry.state = State::Asking;
            }
            open.extend((entry.state == State::Asking).then_some((number, entry.question)));
            true
        });
        open
    }

    fn note(
        &mut self,
        number: Number,
        asked: Question,
        answer: sys::Result<Arc<Target>>,
        now: Moment,
    ) {
        if let Some(entry) = (self.entries.get_mut(&number)).filter(|it| it.question == asked) {
            entry.is_current = answer.is_ok();
            entry.state = match answer {
                Ok(_) => State::Answered(now),
                Err(Errno::MFILE | Errno::NOMEM) => State::Failed(now, Reason::OutOfResources),
                Err(_) => State::Failed(now, Reason::NoSubnetPath),
            };
            entry.target = answer.ok().or(entry.target.take());
        }
    }
}
