//! `accel bench`: plain socket workloads with and without the library, beside the floor.

mod cable;
mod cpus;
mod end;
mod network;
mod pair;
mod plan;
mod start_up;
mod status;
mod summary;
pub mod table;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Subcommand, ValueEnum, value_parser};
use serde_json::json;

pub use pair::Testbed;
pub use plan::{Case, Column, Workload};
pub use summary::{Rounds, Summary};

#[derive(clap::Args)]
#[command(disable_help_subcommand = true, args_conflicts_with_subcommands = true)]
pub struct Args {
    /// The workloads to run [default: those up to start-up]
    #[arg(value_name = "WORKLOAD", value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// How often each workload runs in each column (1 to 1000)
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// How long each of those runs is timed (0.001 to 600)
    #[arg(long, default_value = "0.2", value_parser = parse_seconds)]
    seconds: Duration,
    /// The sizes of epoll-idle and scale (1 to 25000)
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "100,1000,10000", value_parser = value_parser!(u16).range(1..=25_000))]
    connections: Vec<u16>,
    /// Put both ends on one CPU
    #[arg(long)]
    one_cpu: bool,
    /// Print JSON, with the value of every round
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    end: Option<End>,
}

#[derive(Subcommand)]
enum End {
    /// One end of a workload. The name is for whoever reads a list of processes.
    #[command(hide = true, aliases = ["client", "job"])]
    Server,
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.end {
        Some(_) => end::Job::from_environment()?.run()?,
        None => bench(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn bench(args: &Args) -> Result<()> {
    let testbed = Testbed::enter(args.one_cpu)?;
    let (rounds, seconds) = (args.rounds, args.seconds.as_secs_f64());
    let mut out = io::stdout();
    if !args.json {
        let plan = format!("Medians over interleaved rounds: {rounds} of {seconds} s each.");
        writeln!(out, "{}\n{plan}\n", testbed.describe())?;
    }
    let summaries = measure(&testbed, &args.cases(), args)?;
    if args.json {
        let report = json!({
            "network": testbed.network,
            "cpus": testbed.cpus,
            "rounds": rounds,
            "seconds": seconds,
            "workloads": summaries,
        });
        writeln!(out, "{report:#}")?;
    } else {
        write!(out, "{}", table::render(&summaries))?;
    }
    Ok(())
}

impl Args {
    fn cases(&self) -> Vec<Case> {
        let is_wanted = |workload: &&Workload| match self.workloads.is_empty() {
            true => **workload != Workload::Order && workload.loads().is_none(),
            false => self.workloads.contains(workload),
        };
        let cases = |&workload: &Workload| -> Vec<Case> {
            let case = Case::from(workload);
            let with_load = |&load| Case {
                load: Some(load),
                ..case
            };
            let with_size = |&size: &u16| Case {
                connections: size.into(),
                ..case
            };
            match workload.loads() {
                Some(loads) => loads.iter().map(with_load).collect(),
                None if workload.has_many_connections() => {
                    self.connections.iter().map(with_size).collect()
                }
                None => vec![case],
            }
        };
        (Workload::value_variants().iter().filter(is_wanted))
            .flat_map(cases)
            .collect()
    }
}

/// Each round runs every case, so that cases can be compared as well as columns.
fn measure(testbed: &Testbed, cases: &[Case], args: &Args) -> Result<Vec<Summary>> {
    let mut results = vec![Rounds::new(); cases.len()];
    for round in 0..args.rounds.into() {
        for (&case, rounds) in cases.iter().zip(&mut results) {
            let columns = case.workload.columns();
            // No column is always first.
            for &column in columns.iter().cycle().skip(round).take(columns.len()) {
                let measurement = (testbed.measure(case, column, args.seconds))
                    .with_context(|| format!("{} ({column})", case.title()))?;
                rounds.entry(column).or_default().push(measurement);
            }
        }
    }
    let summarise = |(&case, rounds)| Summary::new(case, rounds);
    Ok(cases.iter().zip(&results).map(summarise).collect())
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.001..=600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number from 0.001 to 600"),
    }
}
