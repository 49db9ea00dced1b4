//! The log. A line is built on the stack and leaves in one write, and nothing stays open, so
//! threads and forked children need no coordination.
//!
//! A log file is opened as a [`PrivateFd`]: do not log while using another one, or their registry.

use std::ffi::CStr;
use std::fmt;
use std::io::{Cursor, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use log::{LevelFilter, Log, Metadata, Record};
use rustix::fs::{Mode, OFlags};
use rustix::process::getpid;

use crate::stats;
use crate::sys::mapping::file_size_allowed;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

/// Longer lines are cut.
const LINE_BYTES: usize = 1024;

static FILE: OnceLock<Option<PathBuf>> = OnceLock::new();

static LEVEL: OnceLock<LevelFilter> = OnceLock::new();

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let level = stats::requested_log_level().or(LEVEL.get().copied());
        level.is_some_and(|level| metadata.level() <= level)
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let (level, pid) = (record.level(), getpid().as_raw_nonzero());
            write_line(format_args!("{level} (pid {pid}): {}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub(super) fn install(level: LevelFilter, file: Option<PathBuf>) {
    FILE.get_or_init(|| file);
    LEVEL.get_or_init(|| level);
    if log::set_logger(&Logger).is_ok() {
        // `accel stats` can raise the level at any time, so each message is judged when it comes.
        log::set_max_level(LevelFilter::Trace);
    }
}

/// Writes a line, whatever the log level.
pub(super) fn write_line(message: fmt::Arguments<'_>) {
    let line = Line::new(message);
    if let Some(Some(file)) = FILE.get()
        && append(file, line.as_bytes()).is_ok()
    {
        return;
    }
    // SAFETY: the number serves one write, which fails harmlessly if the program has closed it.
    let stderr = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
    let _ = rustix::io::write(stderr, line.as_bytes());
}

/// Adds to the file that `template` names for this process, in one write.
pub(crate) fn append(template: &Path, line: &[u8]) -> Result<usize> {
    let mut buffer = [0; libc::PATH_MAX as usize];
    let path = with_pid(template, &mut buffer).ok_or(Errno::NAMETOOLONG)?;
    // Without NONBLOCK, a FIFO that nobody reads would hang the program.
    let flags = OFlags::WRONLY
        | OFlags::APPEND
        | OFlags::CREATE
        | OFlags::CLOEXEC
        | OFlags::NOCTTY
        | OFlags::NONBLOCK;
    PrivateFd::open(|| rustix::fs::open(path, flags, Mode::from_raw_mode(0o644)))?.with(|file| {
        match rustix::fs::fstat(file)?.st_size as u64 {
            size if file_size_allowed(size + line.len() as u64) => rustix::io::write(file, line),
            _ => Err(Errno::FBIG),
        }
    })
}

/// `template` with the pid for each `%d`, if that fits in the zeroed `buffer`.
fn with_pid<'a>(template: &Path, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let mut path = Cursor::new(&mut *buffer);
    let mut rest = template.as_os_str().as_bytes();
    while let Some(at) = rest.windows(2).position(|pair| pair == b"%d") {
        path.write_all(&rest[..at]).ok()?;
        write!(path, "{}", getpid().as_raw_nonzero()).ok()?;
        rest = &rest[at + 2..];
    }
    path.write_all(rest).ok()?;
    CStr::from_bytes_until_nul(buffer).ok()
}

/// A message with our name before it, its control characters escaped, and a newline after it.
struct Line {
    bytes: [u8; LINE_BYTES],
    length: usize,
}

impl Line {
    fn new(message: fmt::Arguments<'_>) -> Self {
        let mut line = Self {
            bytes: [b'\n'; LINE_BYTES],
            length: 0,
        };
        let _ = fmt::write(&mut line, format_args!("sockaccel: {message}"));
        line
    }

    fn push(&mut self, character: char) -> fmt::Result {
        let end = self.length + character.len_utf8();
        if end >= LINE_BYTES {
            return Err(fmt::Error);
        }
        character.encode_utf8(&mut self.bytes[self.length..end]);
        self.length = end;
        Ok(())
    }

    fn as_bytes(&self) -> &[u8] {
        &self.bytes[..=self.length]
    }
}

impl fmt::Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| {
            if character.is_control() {
                character.escape_debug().try_for_each(|c| self.push(c))
            } else {
                self.push(character)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_one_line() {
        let line = Line::new(format_args!("a\nb\x1b[2J µ"));
        assert_eq!(line.as_bytes(), "sockaccel: a\\nb\\u{1b}[2J µ\n".as_bytes());
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let line = Line::new(format_args!("x{}", "µ".repeat(LINE_BYTES)));
        assert_eq!(line.as_bytes().len(), LINE_BYTES - 1);
        assert!(str::from_utf8(line.as_bytes()).unwrap().ends_with("µ\n"));
    }

    #[test]
    fn lines_are_appended_to_the_file_named_for_the_pid() {
        let directory = tempfile::tempdir().unwrap();
        let template = directory.path().join("%d-%d.log");
        append(&template, b"one\n").unwrap();
        append(&template, b"two\n").unwrap();
        let pid = std::process::id();
        let file = directory.path().join(format!("{pid}-{pid}.log"));
        assert_eq!(std::fs::read(file).unwrap(), b"one\ntwo\n");
    }

    #[test]
    fn an_overlong_name_is_refused() {
        let template = PathBuf::from("%d".repeat(5000));
        assert_eq!(append(&template, b"line\n"), Err(Errno::NAMETOOLONG));
    }
}
