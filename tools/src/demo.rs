//! `accel demo`: one ordinary socket program, run on the kernel and then accelerated.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::bench::{Column, Rounds, Summary, Testbed, Workload, table};
use crate::stats;

const WORKLOAD: Workload = Workload::RoundTrip;
const RUN_TIME: Duration = Duration::from_millis(1300);
const INTRODUCTION: &str =
    "An ordinary client and echo server run twice: on the kernel, then accelerated.";
const NOT_ACCELERATED: &str = "\
    The flow was NOT accelerated: the kernel carried it in both runs.\n\
    Look for a reason in the stats above, and check your ACCEL_ settings.";
const NEXT_STEPS: &str = "\
    For your own programs, start both ends with `accel run PROGRAM` or ./run_with_accel.sh.\n\
    While they run, `accel stats` shows which flows are accelerated.";

/// Fails when the flow was not accelerated.
pub fn main() -> Result<ExitCode> {
    let mut testbed = Testbed::enter(false)?;
    let stats_dir = tempfile::tempdir().context("cannot make a directory for the stats")?;
    testbed.stats_dir = Some(stats_dir.path().to_owned());

    let mut out = io::stdout();
    writeln!(out, "{INTRODUCTION}\n{}\n", testbed.describe())?;

    let kernel = testbed.measure(WORKLOAD.into(), Column::KernelBlocking, RUN_TIME)?;
    let live = testbed.run(WORKLOAD.into(), Column::Sockaccel, RUN_TIME)?;
    let stats = stats::report(stats_dir.path(), live.pids())?;
    let rounds = Rounds::from([
        (Column::KernelBlocking, vec![kernel]),
        (Column::Sockaccel, vec![live.finish()?]),
    ]);
    let summary = Summary::new(WORKLOAD.into(), &rounds);

    writeln!(out, "{}", table::render(std::slice::from_ref(&summary)))?;
    writeln!(out, "What `accel stats` showed during the second run:\n")?;
    writeln!(out, "{}\n", stats.trim_end())?;
    if !summary.accelerated {
        writeln!(out, "{NOT_ACCELERATED}")?;
        return Ok(ExitCode::FAILURE);
    }
    let speedup = table::number(summary.columns[&Column::KernelBlocking].speedup);
    let gain = format!("The flow left the kernel, and a round trip was {speedup} times as fast.");
    writeln!(out, "{gain}\n{NEXT_STEPS}")?;
    Ok(ExitCode::SUCCESS)
}
