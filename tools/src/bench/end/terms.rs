//! What an end is told: its role, its link and its timing.

use std::os::fd::RawFd;
use std::time::{Duration, SystemTime};
use std::{hint, thread};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Link {
    Blocking,
    Spinning(Idle),
    /// It spins, and makes dummy sends.
    Warming,
    Unix,
    /// An inherited descriptor from `floor::create`.
    Memory(RawFd, Idle),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Role {
    Server,
    Client(Server, Timing),
    /// Computes until it is killed.
    Hog,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Server {
    pub pid: u32,
    pub port: u16,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    /// Clients that run together warm up until then.
    pub earliest_start: SystemTime,
    pub duration: Duration,
}

/// What an end that never sleeps does between two looks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Idle {
    Spin,
    /// The other end needs this CPU.
    Yield,
}

impl Idle {
    pub(super) fn pause(self) {
        match self {
            Self::Spin => hint::spin_loop(),
            Self::Yield => thread::yield_now(),
        }
    }
}
