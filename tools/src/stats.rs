//! `accel stats`: what each accelerated process says of its sockets and rings.

mod decode;
mod json;
mod scan;
mod snapshot;
mod view;

use std::env;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

use snapshot::Process;

#[derive(clap::Args)]
pub struct Args {
    /// Print every counter, as JSON
    #[arg(long)]
    json: bool,
    /// Show only this process; may be repeated
    #[arg(long = "pid", value_name = "PID")]
    pids: Vec<u32>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let chosen = env::var_os("ACCEL_STATS_DIR").filter(|dir| !dir.is_empty());
    let chosen = chosen.map(PathBuf::from);
    let text = if args.json {
        json::render(&collect(chosen.as_deref(), &args.pids)?)?
    } else {
        report(chosen.as_deref(), &args.pids)?
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        written => written.context("cannot write to standard output")?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The human view of `pids`, or of every process if there are none, as published in `dir` or else
/// in the default directories.
pub fn report(dir: Option<&Path>, pids: &[u32]) -> Result<String> {
    Ok(view::render(&collect(dir, pids)?, textwrap::termwidth()))
}

/// What cannot be shown gets a line on stderr, and does not hide the rest.
fn collect(dir: Option<&Path>, pids: &[u32]) -> Result<Vec<Process>> {
    let found = scan::scan(dir, pids)?;
    for problem in &found.problems {
        eprintln!("accel: {problem:#}");
    }
    for &pid in pids {
        if !found.processes.iter().any(|process| process.pid == pid) {
            eprintln!("accel: no stats for pid {pid}");
        }
    }
    Ok(found.processes)
}
