//! What is measured: the workloads, and the columns that each is run in.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub const MESSAGE_BYTES: usize = 64;
/// The size of one call of the bulk stream, as in iperf3.
pub const BLOCK_BYTES: usize = 128 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// 64-byte round trips with blocking calls
    RoundTrip,
    /// 64-byte round trips through epoll
    Epoll,
    /// 64-byte messages one way
    OneWay,
    /// One bulk stream
    Bulk,
    /// One connection for each 64-byte request
    Connect,
}

impl Workload {
    pub fn title(self) -> &'static str {
        match self {
            Self::RoundTrip => "64-byte round trip, blocking calls",
            Self::Epoll => "64-byte round trip through epoll",
            Self::OneWay => "64-byte messages one way",
            Self::Bulk => "One bulk stream, 128 KiB messages",
            Self::Connect => "One connection per request",
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::RoundTrip | Self::Epoll | Self::Connect => Unit::Microseconds,
            Self::OneWay => Unit::MillionsPerSecond,
            Self::Bulk => Unit::GigabitsPerSecond,
        }
    }

    pub fn columns(self) -> &'static [Column] {
        match self {
            Self::RoundTrip | Self::Epoll => &Column::ALL,
            Self::OneWay | Self::Bulk => {
                &[Column::KernelBlocking, Column::Sockaccel, Column::Floor]
            }
            Self::Connect => &[Column::KernelBlocking, Column::Sockaccel],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Column {
    KernelBlocking,
    /// Never sleeps, which is the kernel's best case for latency.
    KernelSpinning,
    /// The very calls of `KernelBlocking`, with the library preloaded.
    Sockaccel,
    /// Bare shared memory, with no socket.
    Floor,
}

impl Column {
    pub const ALL: [Self; 4] = [
        Self::KernelBlocking,
        Self::KernelSpinning,
        Self::Sockaccel,
        Self::Floor,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::KernelBlocking => "kernel",
            Self::KernelSpinning => "kernel spin",
            Self::Sockaccel => "sockaccel",
            Self::Floor => "floor",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Unit {
    #[serde(rename = "us")]
    Microseconds,
    #[serde(rename = "M/s")]
    MillionsPerSecond,
    #[serde(rename = "Gb/s")]
    GigabitsPerSecond,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Microseconds => "µs",
            Self::MillionsPerSecond => "M/s",
            Self::GigabitsPerSecond => "Gb/s",
        }
    }

    /// How many times as fast `value` is as `baseline`.
    pub fn speedup(self, value: f64, baseline: f64) -> f64 {
        match self {
            Self::Microseconds => baseline / value,
            Self::MillionsPerSecond | Self::GigabitsPerSecond => value / baseline,
        }
    }
}
