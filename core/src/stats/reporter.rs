//! This end of `accel run --report`.
//!
//! The reporter is a process of its own, with a directory. Each process of the program links its
//! stats file into it, so that the counters outlast the process however it ends.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::fs::{Access, Mode, OFlags};

use crate::sys::await_condition;
use crate::sys::private_fd::PrivateFd;

/// Holds `PID:DIRECTORY`, where PID is the process whose end is awaited.
pub const VARIABLE: &str = "SOCKACCEL_REPORT";
/// A FIFO in the directory. Opening and closing it asks for the report, and it goes once that has
/// been printed.
pub const BELL: &str = "bell";

const LONGEST_WAIT: Duration = Duration::from_secs(2);

struct Reporter {
    awaited_pid: i32,
    directory: PathBuf,
}

static REPORTER: OnceLock<Option<Reporter>> = OnceLock::new();

fn named() -> Option<Reporter> {
    let value = crate::config::trusted_variable(VARIABLE)?;
    let mut parts = value.as_bytes().splitn(2, |&byte| byte == b':');
    Some(Reporter {
        awaited_pid: str::from_utf8(parts.next()?).ok()?.parse().ok()?,
        directory: std::ffi::OsStr::from_bytes(parts.next()?).into(),
    })
}

/// Another library's constructor may open a socket before ours has run.
fn inherited() -> Option<&'static Reporter> {
    REPORTER.get_or_init(named).as_ref()
}

/// Called at start-up, before the program can change its environment.
pub fn adopt_inherited() {
    inherited();
}

pub(super) fn share(file: &Path, name: &str) {
    if let Some(reporter) = inherited()
        && let Err(error) = rustix::fs::link(file, reporter.directory.join(name))
    {
        log::info!("this process is left out of the report: {error}");
    }
}

/// Called at exit, so that the report comes before whatever the program's parent prints next.
pub fn await_report() {
    let is_awaited =
        |reporter: &&Reporter| reporter.awaited_pid == rustix::process::getpid().as_raw_pid();
    let Some(reporter) = inherited().filter(is_awaited) else {
        return;
    };
    let bell = reporter.directory.join(BELL);
    // This fails if nobody is listening.
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    if PrivateFd::open(|| rustix::fs::open(&bell, flags, Mode::empty())).is_ok() {
        await_condition(LONGEST_WAIT, || {
            rustix::fs::access(&bell, Access::EXISTS).is_err()
        });
    }
}
