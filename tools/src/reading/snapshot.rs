//! What one process has published. The fields are those of the JSON output: only add to them.

use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};

use serde::{Serialize, Serializer};
use serde_json::Value;
use sockaccel_core::stats::SocketCounter::{self, *};
use sockaccel_core::stats::directory::FileId;
use sockaccel_core::stats::{Counter, Path, ProcessCounter, Reason, RingCounter, WaitCounter};

#[derive(Clone, Default, Serialize)]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    pub command: String,
    pub hostname: String,
    #[serde(flatten)]
    pub counters: Counters<ProcessCounter>,
    pub unlisted: u64,
    pub closed: ClosedSockets,
    pub closed_rings: ClosedRings,
    pub sockets: Vec<Socket>,
    pub rings: Vec<Ring>,
    pub wait_sets: Vec<WaitSet>,
    pub groups: Vec<Group>,
    pub log_level: Option<String>,
    pub zeroed: bool,
    /// The device and inode of its file. A pid can be used again, and survives an exec.
    #[serde(skip)]
    pub file: (u64, u64),
    #[serde(skip)]
    pub nonce: u64,
    #[serde(skip)]
    pub program: FileId,
    /// The closed sockets, by outcome. Zeroing leaves these alone.
    #[serde(skip)]
    pub tallies: Vec<(u64, Socket)>,
}

impl Process {
    /// The sums over its open and closed sockets.
    pub fn socket_totals(&self) -> Counters<SocketCounter> {
        let mut totals = self.closed.counters.clone();
        (self.sockets.iter()).for_each(|socket| totals.add(&socket.counters));
        totals
    }

    /// The same for rings.
    pub fn ring_totals(&self) -> Counters<RingCounter> {
        let mut totals = self.closed_rings.counters.clone();
        (self.rings.iter()).for_each(|ring| totals.add(&ring.counters));
        totals
    }
}

/// The sums over any number of processes.
#[derive(Default)]
pub struct Totals {
    pub sockets: Counters<SocketCounter>,
    pub rings: Counters<RingCounter>,
    pub waits: Counters<ProcessCounter>,
}

impl Totals {
    pub fn add(&mut self, process: &Process) {
        self.sockets.add(&process.socket_totals());
        self.rings.add(&process.ring_totals());
        self.waits.add(&process.counters);
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Socket {
    pub id: u64,
    pub fd: i32,
    pub protocol: &'static str,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub path: &'static str,
    pub reason: Option<&'static str>,
    pub reason_code: Option<&'static str>,
    pub cause: Option<String>,
    pub receive_queue: u64,
    pub send_queue: u64,
    #[serde(flatten)]
    pub counters: Counters<SocketCounter>,
    #[serde(skip)]
    pub advice: Option<&'static str>,
    #[serde(skip)]
    pub outcome: Outcome,
}

impl Socket {
    pub fn is_on_ring(&self) -> bool {
        self.path != Path::Kernel.name()
    }
}

/// What sums up a socket's life so far.
#[derive(Clone, Default, PartialEq)]
pub struct Outcome {
    /// The last ring that carried it.
    pub ring: Option<&'static str>,
    /// Why it left that ring, or never had one. Its closing does not count.
    pub reason: Option<Reason>,
    pub cause: Option<String>,
}

#[derive(Clone, Default, Serialize)]
pub struct Ring {
    pub id: u64,
    pub path: &'static str,
    pub partner_pid: Option<u32>,
    pub interface: Option<String>,
    #[serde(flatten)]
    pub counters: Counters<RingCounter>,
    pub steering_rules: Vec<SteeringRule>,
}

#[derive(Clone, Serialize)]
pub struct SteeringRule {
    pub tag: u64,
    pub protocol: &'static str,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub sinks: Vec<Sink>,
}

#[derive(Clone, Serialize)]
pub struct Sink {
    pub fd: Option<i32>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

#[derive(Clone, Serialize)]
pub struct WaitSet {
    pub id: u64,
    pub fd: i32,
    pub members: u64,
    #[serde(flatten)]
    pub counters: Counters<WaitCounter>,
}

#[derive(Clone, Serialize)]
pub struct Group {
    pub group: IpAddr,
    pub members: Vec<Member>,
}

#[derive(Clone, Serialize)]
pub struct Member {
    pub fd: i32,
    pub source: Option<IpAddr>,
}

#[derive(Clone, Default, Serialize)]
pub struct ClosedSockets {
    pub sockets: u64,
    #[serde(flatten)]
    pub counters: Counters<SocketCounter>,
}

#[derive(Clone, Default, Serialize)]
pub struct ClosedRings {
    pub rings: u64,
    #[serde(flatten)]
    pub counters: Counters<RingCounter>,
}

/// A value for each counter of a set.
#[derive(Clone)]
pub struct Counters<C>(Box<[u64]>, PhantomData<C>);

impl<C: Counter> Counters<C> {
    /// An older library has fewer counters than we know, and a newer one more.
    pub fn new(words: &[u64]) -> Self {
        let values = (0..C::ALL.len()).map(|index| words.get(index).copied().unwrap_or(0));
        Self(values.collect(), PhantomData)
    }

    pub fn get(&self, counter: C) -> u64 {
        self.0[counter.index()]
    }

    pub fn sum(&self, counters: impl IntoIterator<Item = C>) -> u64 {
        let values = counters.into_iter().map(|counter| self.get(counter));
        values.fold(0, u64::saturating_add)
    }

    /// Each counter's name and value.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
        (C::ALL.iter()).map(|&counter| (counter.name(), self.get(counter)))
    }

    /// Each cause of drops, and its count.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        (self.named()).filter_map(|(name, count)| Some((name.strip_prefix("drops.")?, count)))
    }

    pub fn dropped(&self) -> u64 {
        (self.drops().map(|(_, count)| count)).fold(0, u64::saturating_add)
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        for (value, &other) in self.0.iter_mut().zip(&other.0) {
            *value = operation(*value, other);
        }
    }

    pub fn change_each(&mut self, change: impl Fn(u64) -> u64) {
        self.0.iter_mut().for_each(|value| *value = change(*value));
    }
}

impl Counters<SocketCounter> {
    /// Both ways together.
    pub fn ring_bytes(&self) -> u64 {
        self.sum([RingBytesSent, RingBytesReceived])
    }

    pub fn kernel_bytes(&self) -> u64 {
        self.sum([KernelBytesSent, KernelBytesReceived])
    }
}

impl<C: Counter> Default for Counters<C> {
    fn default() -> Self {
        Self::new(&[])
    }
}

impl<C: Counter> Serialize for Counters<C> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = Value::Null;
        for &counter in C::ALL {
            let keys = counter.name().split('.');
            *keys.fold(&mut object, |parent, key| &mut parent[key]) = self.get(counter).into();
        }
        object.serialize(serializer)
    }
}
