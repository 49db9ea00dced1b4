//! The log. A line is built on the stack and leaves in one write, and nothing stays open, so
//! threads and forked children need no coordination.
//!
//! A log file is opened as a private descriptor: do not log while using another one, or their registry.

use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use arrayvec::ArrayString;
use log::{Level, LevelFilter, Log, Metadata, Record};
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_domain;
use rustix::process::getpid;
use rustix::stdio::stderr;

use super::output_file::append;
use crate::sys::signal::write_without_signal;

/// Longer lines are cut.
const LINE_BYTES: usize = 1024;

static FILE: OnceLock<Option<PathBuf>> = OnceLock::new();

static LEVEL: OnceLock<Option<Level>> = OnceLock::new();

static REQUESTED_LEVEL: OnceLock<fn() -> Option<LevelFilter>> = OnceLock::new();

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let requested = REQUESTED_LEVEL.get().and_then(|ask| ask());
        let level = requested.map_or_else(|| *LEVEL.get()?, |level| level.to_level());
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

pub(super) fn install(level: Option<Level>, file: Option<PathBuf>) {
    FILE.get_or_init(|| file);
    LEVEL.get_or_init(|| level);
    if log::set_logger(&Logger).is_ok() {
        // `accel stats` can raise the level at any time, so each message is judged when it comes.
        log::set_max_level(LevelFilter::Trace);
    }
}

/// Whenever `requested` gives a level, that counts in place of the setting.
pub(crate) fn override_log_level(requested: fn() -> Option<LevelFilter>) {
    REQUESTED_LEVEL.get_or_init(|| requested);
}

/// Writes a line, whatever the log level.
pub(super) fn write_line(message: fmt::Arguments<'_>) {
    let line = Line::new(message);
    if let Some(Some(file)) = FILE.get()
        && append(file, line.as_bytes()).is_ok()
    {
        return;
    }
    // A server may have put its client's connection there.
    if !matches!(
        socket_domain(stderr()),
        Ok(AddressFamily::INET | AddressFamily::INET6)
    ) {
        let _ = write_without_signal(stderr(), line.as_bytes());
    }
}

/// A message with our name before it, its control characters escaped, and a newline after it.
struct Line(ArrayString<LINE_BYTES>);

impl Line {
    fn new(message: fmt::Arguments<'_>) -> Self {
        let mut line = Self(ArrayString::new());
        let _ = fmt::write(&mut line, format_args!("sockaccel: {message}"));
        line.0.push('\n');
        line
    }

    /// Leaves room for the newline.
    fn push(&mut self, character: char) -> fmt::Result {
        let fits = character.len_utf8() < self.0.remaining_capacity();
        fits.then(|| self.0.push(character)).ok_or(fmt::Error)
    }

    fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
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
}
