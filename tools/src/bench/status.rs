//! What a process uses.

use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

pub struct Status {
    pub resident_kib: f64,
    pub private_kib: f64,
    pub threads: f64,
}

impl Status {
    pub const OWN: &str = "/proc/self/status";

    pub fn own() -> Result<Self> {
        Self::parse(&fs::read_to_string(Self::OWN)?)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let field = |name: &str| {
            let rest = text.lines().find_map(|line| line.strip_prefix(name));
            rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok())
                .with_context(|| format!("{} has no {name}", Self::OWN))
        };
        Ok(Self {
            resident_kib: field("VmRSS:")?,
            private_kib: field("RssAnon:")?,
            threads: field("Threads:")?,
        })
    }
}

/// Of all its threads.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: each call writes only the value that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as _, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, "no CPU time: {}", io::Error::last_os_error());
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
