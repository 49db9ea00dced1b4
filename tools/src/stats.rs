//! `accel stats`: what each accelerated process says of its sockets and rings.

mod details;
mod json;
mod prometheus;
mod view;
pub mod vma;

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use log::LevelFilter;

use crate::reading::decode::Since;
use crate::reading::scan::{self, Search};
use crate::reading::selection::Selection;
use crate::reading::snapshot::Process;
use crate::reading::{
    changes, chosen_directory, complain, control, parse_seconds, programs, words,
};
use view::View;

const USUAL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args, Default)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// What to show
    #[arg(short, long, value_enum, default_value_t, group = "format")]
    view: View,
    /// Print every counter, as JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print each program's sums, in Prometheus's text format
    #[arg(long, group = "format", conflicts_with = "changes")]
    prometheus: bool,
    /// Add series for each socket, ring, epoll set and group to that
    #[arg(long, requires = "prometheus")]
    detailed: bool,
    /// Sum up what has been accelerated, what has not, and what would change that
    #[arg(long, group = "format", conflicts_with_all = ["changes", "descriptors"])]
    report: bool,
    /// Show each interval's change per second, in place of totals
    #[arg(short, long, group = "changes", conflicts_with = "json")]
    rates: bool,
    /// Show each interval's change, in place of totals
    #[arg(short, long, group = "changes")]
    deltas: bool,
    /// Print again every so many seconds
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_seconds)]
    interval: Option<Duration>,
    /// Print this many times; 0 is for ever [default: 1, or 0 with --interval]
    #[arg(short, long)]
    count: Option<u64>,
    /// Start the selected processes' counts again from zero
    #[arg(short, long, conflicts_with = "descriptors")]
    zero: bool,
    /// Set the selected processes' log level: off, error, warn, info, debug or trace
    #[arg(short, long, value_name = "LEVEL", value_parser = parse_level)]
    log_level: Option<LevelFilter>,
    #[arg(skip)]
    directory: Option<PathBuf>,
}

fn parse_level(text: &str) -> Result<LevelFilter, &'static str> {
    (text.parse()).map_err(|_| "expected off, error, warn, info, debug or trace")
}

pub fn main(mut args: Args) -> Result<ExitCode> {
    args.directory = args.directory.or_else(chosen_directory);
    if args.zero || args.log_level.is_some() {
        args.change_processes()?;
        if !args.asks_for_output() {
            return Ok(ExitCode::SUCCESS);
        }
    }
    match args.print_readings() {
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => {}
        printed => printed?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn search(&self) -> Search<'_> {
        Search::new(self.directory.as_deref(), &self.selection)
    }

    fn asks_for_output(&self) -> bool {
        let repeats = self.interval.is_some() || self.count.is_some() || self.rates || self.deltas;
        repeats || self.json || self.prometheus || self.report || self.view != View::default()
    }

    fn change_processes(&self) -> Result<()> {
        let found = scan::scan(&Search {
            since: Since::Start,
            visitor: Some(&|process, file| {
                let name = words::name_of(process);
                if self.zero {
                    control::zero(file)?;
                    eprintln!("{name}: counts zeroed");
                }
                if let Some(level) = self.log_level {
                    control::set_log_level(file, level)?;
                    eprintln!("{name}: log level {}", level.as_str().to_lowercase());
                }
                Ok(())
            }),
            ..self.search()
        })?;
        let complaints = complain(&found, &self.selection);
        ensure!(!found.processes.is_empty(), "no process was changed");
        ensure!(complaints == 0, "not every process was changed");
        Ok(())
    }

    fn print_readings(&self) -> Result<()> {
        let count = self.count.unwrap_or(self.interval.is_none().into());
        let mut search = self.search();
        if self.report {
            search.since = Since::Start;
        }
        let read = || collect(&search).map(|processes| (processes, Instant::now()));
        let mut earlier = (self.rates || self.deltas).then(read).transpose()?;
        for printed in (0..).take_while(|&printed| count == 0 || printed < count) {
            if printed > 0 || earlier.is_some() {
                thread::sleep(self.interval.unwrap_or(USUAL_INTERVAL));
            }
            let text = match &mut earlier {
                None if self.prometheus => self.metrics()?,
                None => self.render(read()?.0, None)?,
                Some((before, then)) => {
                    let (processes, now) = read()?;
                    let text = self.render(changes(&processes, before), Some(now - *then))?;
                    (*before, *then) = (processes, now);
                    text
                }
            };
            let gap = if printed > 0 && !self.json { "\n" } else { "" };
            write!(io::stdout(), "{gap}{text}").context("cannot write to standard output")?;
        }
        Ok(())
    }

    fn metrics(&self) -> Result<String> {
        let mut programs = programs::read(self.directory.as_deref(), &self.selection)?;
        let processes = programs
            .iter_mut()
            .flat_map(|program| &mut program.processes);
        processes.for_each(|process| self.selection.narrow(process));
        // Descriptors select nothing else.
        let is_detailed = self.detailed || !self.selection.descriptors.is_empty();
        Ok(prometheus::render(&programs, is_detailed))
    }

    /// With a `span`, the counters are changes over that long.
    fn render(&self, mut processes: Vec<Process>, span: Option<Duration>) -> Result<String> {
        let (seconds, width) = (span.map(|span| span.as_secs_f64()), textwrap::termwidth());
        (processes.iter_mut()).for_each(|process| self.selection.narrow(process));
        let heading = match seconds {
            _ if self.json => return Ok(json::render(&processes, seconds)?),
            _ if self.report && !processes.is_empty() => {
                return Ok(crate::report::render(&processes, width));
            }
            Some(seconds) if self.rates => {
                (processes.iter_mut()).for_each(|process| process.per_second(seconds));
                format!("Per second, over the last {seconds:.2} s:\n")
            }
            Some(seconds) => format!("In the last {seconds:.2} s:\n"),
            None => String::new(),
        };
        Ok(heading + &view::render(&processes, self.view, width))
    }
}

/// The human view of `pids`, as published in `dir`.
pub fn report(dir: &Path, pids: Vec<u32>) -> Result<String> {
    let selection = Selection {
        pids,
        ..Selection::default()
    };
    let (search, width) = (Search::new(Some(dir), &selection), textwrap::termwidth());
    Ok(view::render(&collect(&search)?, View::Summary, width))
}

/// What cannot be shown gets a line on stderr, and does not hide the rest.
fn collect(search: &Search<'_>) -> Result<Vec<Process>> {
    let found = scan::scan(search)?;
    complain(&found, search.selection);
    Ok(found.processes)
}
