//! What a process uses.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

pub const OWN: &str = "/proc/self/status";
pub const RESIDENT_KIB: &str = "VmRSS:";

pub fn own_resident_kib() -> Result<f64> {
    field(&fs::read_to_string(OWN)?, RESIDENT_KIB)
}

pub fn field(status: &str, name: &str) -> Result<f64> {
    let rest = status.lines().find_map(|line| line.strip_prefix(name));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok())
        .with_context(|| format!("{OWN} has no {name}"))
}

/// Of all its threads.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let time = clock_getcpuclockid(Pid::from_raw(pid as _)).and_then(|clock| clock.now());
    Ok(time.context("no CPU time")?.into())
}
