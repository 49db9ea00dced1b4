//! Which CPU each end runs on.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::Serialize;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cpus {
    pub server: usize,
    pub client: usize,
}

impl Cpus {
    /// The first two CPUs that we may use, so that `taskset` chooses the placement.
    pub fn choose(one_cpu: bool) -> Result<Self> {
        let set = sched_getaffinity(None).context("cannot read the allowed CPUs")?;
        let mut allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu));
        let server = allowed.next().context("no CPU is allowed")?;
        let client = allowed.next().filter(|_| !one_cpu).unwrap_or(server);
        Ok(Self { server, client })
    }

    pub fn are_one(self) -> bool {
        self.server == self.client
    }

    pub fn describe(self) -> String {
        let Self { server, client } = self;
        if self.are_one() {
            format!("Both ends share one CPU (CPU {server}), so they take turns.")
        } else {
            format!("The server is on CPU {server} and the client on CPU {client}.")
        }
    }
}
