//! What preloading adds to a program that opens no socket.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::end::Measurement;
use super::plan::Extra;
use super::status;
use super::summary::median;

/// Runs `cat` on its own status, again and again. `prepare` sets its environment.
pub fn measure(duration: Duration, prepare: impl FnOnce(&mut Command)) -> Result<Measurement> {
    let mut command = Command::new("/bin/cat");
    prepare(command.arg(status::OWN));
    let (mut runs, deadline) = (Vec::new(), Instant::now() + duration);
    while runs.is_empty() || Instant::now() < deadline {
        let start = Instant::now();
        let output = command.output().context("cannot run cat")?;
        let microseconds = start.elapsed().as_secs_f64() * 1e6;
        let status = String::from_utf8_lossy(&output.stdout).into_owned();
        runs.push((microseconds, status));
    }
    let typical = |name| -> Result<f64> {
        let all: Result<Vec<_>> = runs.iter().map(|run| status::field(&run.1, name)).collect();
        Ok(median(all?))
    };
    Ok(Measurement {
        value: median(runs.iter().map(|run| run.0)),
        extras: [
            (Extra::ResidentKib, typical(status::RESIDENT_KIB)?),
            (Extra::PrivateKib, typical("RssAnon:")?),
            (Extra::Threads, typical("Threads:")?),
        ]
        .into(),
        ..Measurement::default()
    })
}
