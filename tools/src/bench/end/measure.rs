//! The client's timed loops.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::payload::Payload;
use super::{Server, Timing};
use crate::bench::network::segments_sent;
use crate::bench::plan::{Extra, MESSAGE_BYTES, Unit};
use crate::bench::status::cpu_time;

/// Untimed work first: caches fill, windows open and the flow is borrowed.
const WARM_UP: Duration = Duration::from_millis(50);
/// A borrow takes a number of calls, for which a busy machine needs longer.
const WARM_UP_ROUND_TRIPS: u64 = 100;
/// A stream reads the clock once for this many bytes, so that the clock costs next to nothing.
const BYTES_PER_CLOCK_READ: usize = 16 * 1024;
const LONGEST_ROUND_TRIP_NS: u64 = 60_000_000_000;

/// The result of one run, in its workload's unit.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// The median latency, or the rate.
    pub value: f64,
    /// In microseconds.
    pub p99: Option<f64>,
    /// Segments and datagrams that the kernel sent during the timed part. A round trip is two messages.
    pub segments_per_message: Option<f64>,
    pub extras: BTreeMap<Extra, f64>,
}

/// Times each call of `exchange`, which sends a request on `width` flows and receives the echoes.
pub fn round_trips(
    unit: Unit,
    (server, timing): (Server, Timing),
    width: usize,
    mut exchange: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
) -> Result<Measurement> {
    let (mut sent, mut received) = (Payload::new(MESSAGE_BYTES), Payload::new(MESSAGE_BYTES));
    let mut run_for = |duration, fewest: u64| -> Result<Histogram<u64>> {
        let mut nanoseconds = Histogram::new_with_max(LONGEST_ROUND_TRIP_NS, 3)?;
        let deadline = Instant::now() + duration;
        loop {
            let request = sent.stamp_next();
            let start = Instant::now();
            exchange(request, received.buffer())?;
            let end = Instant::now();
            received.verify_next()?;
            nanoseconds.saturating_record((end - start).as_nanos() as u64);
            if end >= deadline && nanoseconds.len() >= fewest {
                return Ok(nanoseconds);
            }
        }
    };
    let until_start = timing.earliest_start.duration_since(SystemTime::now());
    run_for(
        until_start.unwrap_or_default().max(WARM_UP),
        WARM_UP_ROUND_TRIPS,
    )?;
    let start = Instant::now();
    let timed = || counting_segments(|| run_for(timing.duration, 1));
    let ((nanoseconds, segments), cpu) = counting_cpu(server, timed)?;
    let requests = nanoseconds.len() as f64 * width as f64;
    let microseconds = |quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
    Ok(Measurement {
        value: match unit {
            Unit::ThousandsPerSecond => requests / start.elapsed().as_secs_f64() / 1e3,
            _ => microseconds(0.5),
        },
        p99: Some(microseconds(0.99)),
        segments_per_message: Some(segments / (2.0 * requests)),
        extras: [(Extra::CpuPerMessage, cpu / (2.0 * requests))].into(),
    })
}

/// Receives messages, one to a call, and gives their rate.
pub fn stream(
    link: &mut impl Read,
    message_bytes: usize,
    unit: Unit,
    (server, timing): (Server, Timing),
) -> Result<Measurement> {
    let mut payload = Payload::new(message_bytes);
    let batch = BYTES_PER_CLOCK_READ.div_ceil(message_bytes);
    let mut run_for = |duration| -> Result<(f64, Duration)> {
        let start = Instant::now();
        let mut messages = 0;
        loop {
            for _ in 0..batch {
                link.read_exact(payload.buffer())?;
                payload.verify_next()?;
            }
            messages += batch;
            let elapsed = start.elapsed();
            if elapsed >= duration {
                return Ok((messages as f64, elapsed));
            }
        }
    };
    run_for(WARM_UP)?;
    let timed = || counting_segments(|| run_for(timing.duration));
    let (((messages, elapsed), segments), cpu) = counting_cpu(server, timed)?;
    let amount = match unit {
        Unit::GigabitsPerSecond => messages * (8 * message_bytes) as f64 / 1e9,
        _ => messages / 1e6,
    };
    Ok(Measurement {
        value: amount / elapsed.as_secs_f64(),
        segments_per_message: Some(segments / messages),
        extras: [(Extra::CpuPerMessage, cpu / messages)].into(),
        ..Measurement::default()
    })
}

pub fn counting_segments<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let before = segments_sent()?;
    let result = work()?;
    Ok((result, segments_sent()?.saturating_sub(before) as f64))
}

/// With the microseconds that a process has used meanwhile.
pub fn cpu_of<T>(pid: u32, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let before = cpu_time(pid)?;
    let result = work()?;
    Ok((result, (cpu_time(pid)? - before).as_secs_f64() * 1e6))
}

/// The same for both ends.
pub fn counting_cpu<T>(server: Server, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let ((result, own), servers) = cpu_of(server.pid, || cpu_of(std::process::id(), work))?;
    Ok((result, own + servers))
}
