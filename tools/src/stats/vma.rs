//! The flags of libvma's vma_stats, which this program takes when it is called by that name.

use std::env;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, value_parser};
use log::LevelFilter;
use sockaccel_core::config::libvma;

use super::Args;
use super::view::View;
use crate::reading::parse_seconds;
use crate::reading::selection::{Selection, parse_descriptors};

const NAME: &str = "vma_stats";
const VIEWS: [View; 5] = [
    View::Summary,
    View::Calls,
    View::Full,
    View::Groups,
    View::Netstat,
];

/// Show the sockets of processes that sockaccel accelerates; `accel stats` does more
#[derive(Parser)]
#[command(name = NAME, version)]
struct Flags {
    /// Select this process
    #[arg(short, long)]
    pid: Option<u32>,
    /// Select processes with this file name
    #[arg(short, long)]
    name: Option<String>,
    /// Where the counters are published
    #[arg(short = 'k', long)]
    directory: Option<PathBuf>,
    /// Seconds between readings
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
    /// Print this many times; 0 is for ever [default: 0, or 1 with views 4 and 5]
    #[arg(short, long, value_name = "COUNT")]
    cycles: Option<u64>,
    /// 1 basic, 2 more, 3 full, 4 multicast groups, 5 as netstat
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=5))]
    view: u8,
    /// 1 totals, 2 deltas
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=2))]
    details: u8,
    /// Show only the sockets with these descriptors, as in 3,7-9
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', value_parser = parse_descriptors)]
    sockets: Vec<RangeInclusive<i32>>,
    /// Start the counts again from zero
    #[arg(short, long)]
    zero: bool,
    /// Set the log level: none, panic, error, warn, info, details, debug, or 0 to 5 and up
    #[arg(short, long = "log_level", value_name = "LEVEL")]
    #[arg(allow_negative_numbers = true, value_parser = parse_level)]
    log_level: Option<LevelFilter>,
}

fn parse_level(text: &str) -> Result<LevelFilter, &'static str> {
    (libvma::log_level(text).and_then(|level| level.parse().ok()))
        .ok_or("expected none, panic, error, warn, info, details, debug or a number from 0")
}

pub fn parse_if_called() -> Option<Args> {
    let called_as = env::args_os().next()?;
    (Path::new(&called_as).file_name()? == NAME).then(|| Flags::parse().into())
}

impl From<Flags> for Args {
    fn from(flags: Flags) -> Self {
        let view = VIEWS[usize::from(flags.view) - 1];
        let is_a_list = matches!(view, View::Groups | View::Netstat);
        Self {
            selection: Selection {
                pids: flags.pid.into_iter().collect(),
                names: flags.name.into_iter().collect(),
                descriptors: flags.sockets,
            },
            view,
            deltas: flags.details == 2 && !is_a_list,
            interval: Some(flags.interval),
            count: flags.cycles.or(is_a_list.then_some(1)),
            zero: flags.zero,
            log_level: flags.log_level,
            directory: flags.directory,
            ..Self::default()
        }
    }
}
