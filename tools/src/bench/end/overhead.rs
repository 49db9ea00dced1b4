//! What the library costs where it has nothing to speed up.

use std::io::{self, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};

use super::measure::{self, Measurement, counting_segments};
use super::{Server, Timing};
use crate::bench::plan::{Extra, MESSAGE_BYTES, Unit};
use crate::bench::status::cpu_time;
use crate::bench::summary::median;

const CALLS_PER_SAMPLE: u32 = 1000;

/// The share of a core that the busier end uses, with a round trip after each `gap`.
pub fn cpu_share(
    link: &mut (impl Read + Write),
    server: Server,
    timing: Timing,
    gap: Duration,
) -> Result<Measurement> {
    let mut exchange = |request: &[u8], response: &mut [u8]| {
        link.write_all(request)?;
        link.read_exact(response)
    };
    let warm_up = Timing {
        duration: Duration::ZERO,
        ..timing
    };
    measure::round_trips(Unit::Microseconds, (server, warm_up), 1, &mut exchange)?;
    let used = || anyhow::Ok([cpu_time(server.pid)?, cpu_time(std::process::id())?]);
    let round_trips = timing.duration.div_duration_f64(gap).ceil();
    let (before, start) = (used()?, Instant::now());
    let ((), segments) = counting_segments(|| {
        for _ in 0..round_trips as u32 {
            thread::sleep(gap);
            exchange(&[1; MESSAGE_BYTES], &mut [0; MESSAGE_BYTES])?;
        }
        Ok(())
    })?;
    let after = used()?;
    let busier = (after[0] - before[0]).max(after[1] - before[1]);
    Ok(Measurement {
        value: 100.0 * busier.div_duration_f64(start.elapsed()),
        segments_per_message: Some(segments / (2.0 * round_trips)),
        ..Measurement::default()
    })
}

/// Reads through libc, in turns with the raw system call, which no hook sees.
pub fn pipe_read(duration: Duration) -> Result<Measurement> {
    let (reader, _writer) = io::pipe()?;
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    let nanoseconds = |call: &dyn Fn()| {
        let start = Instant::now();
        (0..CALLS_PER_SAMPLE).for_each(|_| call());
        start.elapsed().as_nanos() as f64 / f64::from(CALLS_PER_SAMPLE)
    };
    let (mut samples, deadline) = (Vec::new(), Instant::now() + duration);
    while samples.is_empty() || Instant::now() < deadline {
        let hooked = nanoseconds(&|| _ = (&reader).read(&mut [0]));
        let raw = nanoseconds(&|| _ = rustix::io::read(&reader, &mut [0]));
        samples.push((hooked, hooked - raw));
    }
    let excess = median(samples.iter().map(|sample| sample.1));
    Ok(Measurement {
        value: median(samples.iter().map(|sample| sample.0)),
        extras: [(Extra::NanosecondsAboveRawCall, excess)].into(),
        ..Measurement::default()
    })
}
