//! The process that prints the report of `accel run --report`, and how it is started.
//!
//! `accel run` becomes the program, so the reporter is an orphan that watches it. The program's
//! processes link their stats files into the reporter's directory.

use std::ffi::{CString, OsString, c_int};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open};
use sockaccel_core::config::Settings;
use sockaccel_core::stats::directory::{self, OPEN_UNTRUSTED};
use sockaccel_core::stats::reporter::{BELL, VARIABLE};
use tempfile::TempDir;

use super::Report;
use crate::detached;
use crate::page::counted;
use crate::reading::decode::{self, Since};

/// How often the files of ended processes are summed up and removed.
const ROUND: Duration = Duration::from_millis(250);

/// The bell is standard input, and a pidfd of the program is standard output.
#[derive(clap::Args)]
pub struct Args {
    /// Where the stats files are linked. Its parent goes with it.
    directory: PathBuf,
}

/// Gives `program` a reporter. Dropping the result, as when the exec fails, calls the report off.
pub fn start(settings: &Settings, program: &mut Command) -> Result<TempDir> {
    // A link cannot leave its file system.
    let parent = (settings.stats_dir.as_deref()).unwrap_or(directory::DEFAULT_PARENT.as_ref());
    let (outer, inner) = make_directories(parent)
        .with_context(|| format!("cannot make a directory in {parent:?}"))?;
    let bell = inner.join(BELL);
    rustix::fs::mkfifoat(CWD, &bell, Mode::empty())?;
    fs::set_permissions(&bell, Permissions::from_mode(0o622))?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let bell = rustix::fs::open(&bell, flags, Mode::empty())?;
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).context("cannot open a pidfd")?;

    let mut reporter = detached::command("reporter")?;
    reporter.arg(&inner).stdout(pidfd);
    detached::start(reporter, bell)?;

    let mut value = OsString::from(format!("{}:", std::process::id()));
    value.push(&inner);
    program.env(VARIABLE, value);
    Ok(outer)
}

/// Root's program may change user. Any user can then link into the inner directory, but only the
/// program is told its name.
fn make_directories(parent: &Path) -> io::Result<(TempDir, PathBuf)> {
    let _ = DirBuilder::new().mode(0o700).create(parent);
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(0o700));
    let outer = builder.prefix("sockaccel-report-").tempdir_in(parent)?;
    fs::set_permissions(&outer, Permissions::from_mode(0o700))?;
    let mut secret = [0; 16];
    rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
    let inner = (outer.path()).join(format!("{:032x}", u128::from_ne_bytes(secret)));
    fs::create_dir(&inner)?;
    let [inner_mode, outer_mode] = match geteuid().is_root() {
        true => [0o1733, 0o711],
        false => [0o700; 2],
    };
    fs::set_permissions(&inner, Permissions::from_mode(inner_mode))?;
    fs::set_permissions(&outer, Permissions::from_mode(outer_mode))?;
    Ok((outer, inner))
}

pub fn main(args: Args) -> Result<ExitCode> {
    // Someone may be waiting for the program to close one of them.
    // SAFETY: nothing in this process owns a descriptor yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, c_int::MAX, 0) };
    detached::ignore_requests_to_end();
    let mut collector = Collector {
        directory: &args.directory,
        report: Report::default(),
        running: 0,
        unreadable: 0,
    };
    // Without its directory, the report has been called off.
    if collector.follow_program().is_ok() {
        let text = collector.finish().render(textwrap::termwidth());
        let _ = write!(io::stderr(), "\n{text}");
    }
    let _ = fs::remove_file(args.directory.join(BELL));
    let _ = fs::remove_dir(&args.directory);
    let _ = args.directory.parent().map(fs::remove_dir);
    Ok(ExitCode::SUCCESS)
}

struct Collector<'a> {
    directory: &'a Path,
    report: Report,
    /// Processes other than the program's first that had not ended in the last round.
    running: u64,
    unreadable: u64,
}

impl Collector<'_> {
    fn follow_program(&mut self) -> Result<()> {
        let (bell, program) = (io::stdin(), io::stdout());
        let mut is_last = false;
        while !is_last {
            let mut entries = [bell.as_fd(), program.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            is_last = match poll(&mut entries, Some(&ROUND.try_into()?)) {
                Err(Errno::INTR) => false,
                ready => ready? > 0,
            };
            self.round(is_last)?;
        }
        Ok(())
    }

    /// Takes in the processes that have ended, or in the last round all of them.
    fn round(&mut self, is_last: bool) -> Result<()> {
        let directory = File::open(self.directory)?;
        for entry in fs::read_dir(self.directory)? {
            let entry = entry?;
            let name = CString::new(entry.file_name().into_vec())?;
            if directory::pid_of(&name).is_none() {
                continue;
            }
            let taken = self.take(&directory, &name, is_last);
            self.unreadable += u64::from(taken.is_err());
            if is_last || taken.is_err() {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    fn take(&mut self, directory: &File, name: &std::ffi::CStr, is_last: bool) -> Result<()> {
        let file = rustix::fs::openat(directory, name, OPEN_UNTRUSTED, Mode::empty())?;
        // A process that is exiting has removed its own name for the file.
        let is_published = rustix::fs::fstat(&file)?.st_nlink > 1;
        let has_ended = directory::remove_if_abandoned(directory.as_fd(), name, file.as_fd())?;
        if has_ended || is_last {
            self.running += u64::from(!has_ended && is_published);
            if let Some(process) = decode::read(&file.into(), Since::Start)? {
                self.report.add(&process);
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Report {
        if self.running > 0 {
            let processes = counted(self.running, "process");
            let note =
                format!("Still running: {processes}. `accel stats --report` has later figures.");
            self.report.notes.push(note);
        }
        if self.unreadable > 0 {
            let files = counted(self.unreadable, "stats file");
            (self.report.notes).push(format!("{files} could not be read."));
        }
        self.report
    }
}
