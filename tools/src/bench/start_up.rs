//! What preloading adds to a program that opens no socket.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::end::Measurement;
use super::plan::Extra;
use super::status::Status;
use super::summary::median;

/// Runs `cat` on its own status, again and again. `prepare` sets its environment.
pub fn measure(duration: Duration, prepare: impl FnOnce(&mut Command)) -> Result<Measurement> {
    let mut command = Command::new("/bin/cat");
    prepare(command.arg(Status::OWN));
    let (mut runs, deadline) = (Vec::new(), Instant::now() + duration);
    while runs.is_empty() || Instant::now() < deadline {
        let start = Instant::now();
        let output = command.output().context("cannot run cat")?;
        let microseconds = start.elapsed().as_secs_f64() * 1e6;
        runs.push((
            microseconds,
            Status::parse(&String::from_utf8_lossy(&output.stdout))?,
        ));
    }
    let typical = |of: fn(&Status) -> f64| median(runs.iter().map(|run| of(&run.1)));
    Ok(Measurement {
        value: median(runs.iter().map(|run| run.0)),
        extras: [
            (Extra::ResidentKib, typical(|status| status.resident_kib)),
            (Extra::PrivateKib, typical(|status| status.private_kib)),
            (Extra::Threads, typical(|status| status.threads)),
        ]
        .into(),
        ..Measurement::default()
    })
}
