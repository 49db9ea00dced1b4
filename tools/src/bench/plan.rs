//! What is measured: the workloads, and the columns that each is run in.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

pub const MESSAGE_BYTES: usize = 64;
/// The size of one call of the bulk stream, as in iperf3.
pub const BLOCK_BYTES: usize = 128 * 1024;
pub const CROWD_PAIRS: usize = 16;
/// How many connections have a request under way at once, however many are open.
pub const ACTIVE_CONNECTIONS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// 64-byte round trips with blocking calls
    RoundTrip,
    /// The same through epoll
    Epoll,
    /// 64-byte messages one way
    OneWay,
    /// One bulk stream
    Bulk,
    /// One connection for each 64-byte request
    Connect,
    /// Round trips over UDP
    Udp,
    /// Round trips through epoll, with idle connections in the set
    EpollIdle,
    /// Requests on 100 of many connections
    Scale,
    /// Round trips with only the server preloaded
    LonePeer,
    /// Round trips with both ends on one CPU
    OneCore,
    /// Round trips of 16 pairs on two CPUs
    Crowd,
    /// The same through epoll
    EpollCrowd,
    /// Round trips beside a CPU-bound job
    BesideJob,
    /// The CPU time of an idle flow
    Idle,
    /// The CPU time of a flow with a message every 10 ms
    Trickle,
    /// A read from a pipe
    Pipe,
    /// Starting a program that opens no socket
    StartUp,
    /// The CPU time of a connection of 1, 5, 12 and 40 round trips, on one CPU
    Requests,
    /// The same for 12, with a server that forks for each
    Forking,
    /// The CPU time of a receiver of 1,000 to 20,000 paced messages a second
    Paced,
    /// The CPU time of 800 threads with 40 round trips each
    Threads,
    /// The CPU time of 700 threads that are blocked on silent flows
    SilentThreads,
    /// The CPU time of a fork with 1,000 flows
    Fork,
    /// One order over veth after a silence of --seconds, under the latency profile. It needs root
    Order,
}

impl Workload {
    pub fn unit(self) -> Unit {
        match self {
            Self::RoundTrip | Self::Epoll | Self::Connect | Self::Udp => Unit::Microseconds,
            Self::EpollIdle | Self::StartUp | Self::Order => Unit::Microseconds,
            Self::OneWay => Unit::MillionsPerSecond,
            Self::Bulk => Unit::GigabitsPerSecond,
            Self::Scale | Self::LonePeer | Self::OneCore => Unit::ThousandsPerSecond,
            Self::Crowd | Self::EpollCrowd | Self::BesideJob => Unit::ThousandsPerSecond,
            Self::Idle | Self::Trickle => Unit::PercentOfCore,
            Self::Pipe => Unit::Nanoseconds,
            Self::Requests | Self::Forking | Self::Paced => Unit::Microseconds,
            Self::Threads | Self::Fork => Unit::Microseconds,
            Self::SilentThreads => Unit::PercentOfCore,
        }
    }

    pub fn columns(self) -> &'static [Column] {
        use Column::{Floor, KernelBlocking, KernelSpinning, Sockaccel, Unix, Warmed};
        match self {
            Self::RoundTrip | Self::Epoll => {
                &[KernelBlocking, KernelSpinning, Unix, Sockaccel, Floor]
            }
            Self::Order => &[KernelBlocking, KernelSpinning, Sockaccel, Warmed],
            Self::Udp => &[KernelBlocking, KernelSpinning, Sockaccel, Floor],
            Self::OneWay | Self::Bulk => &[KernelBlocking, Unix, Sockaccel, Floor],
            _ => &[KernelBlocking, Sockaccel],
        }
    }

    pub fn pairs(self) -> usize {
        match self {
            Self::Crowd | Self::EpollCrowd => CROWD_PAIRS,
            _ => 1,
        }
    }

    /// Round trips, messages a second, threads or flows, for the workloads that measure a cost.
    pub fn loads(self) -> Option<&'static [usize]> {
        match self {
            Self::Requests => Some(&[1, 5, 12, 40]),
            Self::Forking => Some(&[12]),
            Self::Paced => Some(&[1000, 5000, 10_000, 20_000]),
            Self::Threads => Some(&[800]),
            Self::SilentThreads => Some(&[700]),
            Self::Fork => Some(&[1000]),
            _ => None,
        }
    }

    pub fn has_many_connections(self) -> bool {
        matches!(self, Self::EpollIdle | Self::Scale)
    }
}

/// A workload at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Case {
    pub workload: Workload,
    pub connections: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<usize>,
}

impl From<Workload> for Case {
    fn from(workload: Workload) -> Self {
        Self {
            workload,
            connections: 1,
            load: None,
        }
    }
}

impl Case {
    pub fn title(self) -> String {
        let (open, load) = (self.connections, self.load.unwrap_or(0));
        match self.workload {
            Workload::RoundTrip => "64-byte round trip, blocking calls".into(),
            Workload::Epoll => "64-byte round trip through epoll".into(),
            Workload::OneWay => "64-byte messages one way".into(),
            Workload::Bulk => "One bulk stream, 128 KiB messages".into(),
            Workload::Connect => "One connection per request".into(),
            Workload::Udp => "64-byte round trip, UDP".into(),
            Workload::EpollIdle => {
                format!("Round trip through epoll, {open} connections in the set")
            }
            Workload::Scale => format!("Requests on {ACTIVE_CONNECTIONS} of {open} connections"),
            Workload::LonePeer => {
                "Round trips on one CPU, with a client that is not preloaded".into()
            }
            Workload::OneCore => "Round trips on one CPU".into(),
            Workload::Crowd => format!("Round trips of {CROWD_PAIRS} pairs"),
            Workload::EpollCrowd => format!("Round trips of {CROWD_PAIRS} pairs through epoll"),
            Workload::BesideJob => "Round trips beside a CPU-bound job".into(),
            Workload::Idle => "The busier end of an idle flow".into(),
            Workload::Trickle => "The busier end of a flow with a message every 10 ms".into(),
            Workload::Pipe => "A read from an empty pipe".into(),
            Workload::StartUp => "Running a program that opens no socket".into(),
            Workload::Requests => {
                format!("CPU time of both ends, for a connection with round trips: {load}")
            }
            Workload::Forking => format!("The same for {load}, with a server that forks"),
            Workload::Paced => {
                format!("The receiver's CPU time for each of {load} messages a second")
            }
            Workload::Threads => format!("CPU time of both ends, for each of {load} busy threads"),
            Workload::SilentThreads => format!("A server with {load} threads on silent flows"),
            Workload::Fork => format!("The parent's CPU time for a fork with {load} flows"),
            Workload::Order => "An order's one-way time over veth, after a silence".into(),
        }
    }
}

/// It is displayed as its heading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Column {
    #[strum(to_string = "kernel")]
    KernelBlocking,
    /// Never sleeps, which is the kernel's best case for latency.
    #[strum(to_string = "kernel spin")]
    KernelSpinning,
    /// The calls of `KernelBlocking` on a Unix socket.
    Unix,
    /// The very calls of `KernelBlocking`, with the library preloaded.
    #[strum(to_string = "sockaccel")]
    Sockaccel,
    /// The same with dummy sends, which Linux does not have.
    #[strum(to_string = "warmed")]
    Warmed,
    /// Bare shared memory, with no socket.
    #[strum(to_string = "floor")]
    Floor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
pub enum Unit {
    #[serde(rename = "ns")]
    #[strum(to_string = "ns")]
    Nanoseconds,
    #[serde(rename = "us")]
    #[strum(to_string = "µs")]
    Microseconds,
    #[serde(rename = "%")]
    #[strum(to_string = "% of a core")]
    PercentOfCore,
    #[serde(rename = "k/s")]
    #[strum(to_string = "k/s")]
    ThousandsPerSecond,
    #[serde(rename = "M/s")]
    #[strum(to_string = "M/s")]
    MillionsPerSecond,
    #[serde(rename = "Gb/s")]
    #[strum(to_string = "Gb/s")]
    GigabitsPerSecond,
}

impl Unit {
    /// How many times as fast `value` is as `baseline`.
    pub fn speedup(self, value: f64, baseline: f64) -> f64 {
        match self {
            Self::Nanoseconds | Self::Microseconds | Self::PercentOfCore => baseline / value,
            _ => value / baseline,
        }
    }
}

/// What some workloads measure beside their main figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum Extra {
    /// Of both ends.
    #[strum(to_string = "CPU µs per message")]
    CpuPerMessage,
    #[strum(to_string = "resident KiB each")]
    KibPerConnection,
    #[strum(to_string = "other descriptors")]
    OtherDescriptors,
    #[strum(to_string = "% of them on the kernel")]
    PercentOnKernel,
    #[strum(to_string = "ns above the raw call")]
    NanosecondsAboveRawCall,
    #[strum(to_string = "resident KiB")]
    ResidentKib,
    #[strum(to_string = "of which private")]
    PrivateKib,
    #[strum(to_string = "threads")]
    Threads,
}
