//! Readings of what processes publish, for `accel stats`, `top` and `capture`, and for the report.

pub mod control;
pub mod decode;
mod difference;
pub mod programs;
pub mod records;
pub mod scan;
pub mod selection;
pub mod snapshot;
pub mod words;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use sockaccel_core::config::SETTINGS;

pub use difference::changes;
use selection::Selection;

const SECONDS_ALLOWED: std::ops::RangeInclusive<f64> = 0.01..=86_400.0;

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|n| SECONDS_ALLOWED.contains(n));
    (seconds.map(Duration::from_secs_f64)).ok_or("expected 0.01 to 86400 seconds")
}

/// The value that a program would get for a setting, from our variable or from libvma's.
pub fn setting(name: &str, lookup: impl Fn(&str) -> Option<OsString>) -> Option<OsString> {
    let setting = SETTINGS.iter().find(|setting| setting.name() == name)?;
    Some(setting.given(lookup)?.value)
}

pub fn chosen_directory() -> Option<PathBuf> {
    setting("ACCEL_STATS_DIR", |name| env::var_os(name)).map(PathBuf::from)
}

/// Returns the number of complaints.
pub fn complain(found: &scan::Found, selection: &Selection) -> usize {
    let problems = found.problems.iter().map(|problem| format!("{problem:#}"));
    let complaints = problems.chain(selection.misses(&found.processes));
    complaints
        .inspect(|complaint| eprintln!("accel: {complaint}"))
        .count()
}
