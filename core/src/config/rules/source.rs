//! Where rules come from, and how a message points into them.

use std::io;
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, Mode, OFlags};

use crate::config::ConfigError;
use crate::config::names::RULES;
use crate::sys::private_fd::PrivateFd;

const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Inline(&'a str),
    File { path: &'a Path, named_by: &'a str },
}

impl Source<'_> {
    /// The text, with one statement a line.
    pub(super) fn text(self) -> Result<String, ConfigError> {
        let text = match self {
            Self::Inline(rules) => rules.replace(';', "\n"),
            Self::File { path, .. } if path == "/dev/null" => String::new(),
            Self::File { path, named_by } => {
                let bytes = read(path).map_err(|cause| {
                    ConfigError::new(named_by, format_args!("cannot read {path:?}: {cause}"))
                })?;
                String::from_utf8_lossy(&bytes).into_owned()
            }
        };
        let text = text.trim_start_matches('\u{feff}');
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    }

    pub(super) fn place(self, line: usize) -> String {
        let position = self.position(line);
        match self {
            Self::Inline(_) => format!("{RULES}, {position}"),
            Self::File { path, .. } => format!("{path:?}, {position}"),
        }
    }

    pub(super) fn position(self, line: usize) -> String {
        match self {
            Self::Inline(_) => format!("rule {line}"),
            Self::File { .. } => format!("line {line}"),
        }
    }
}

/// Not through std, whose reads would reach our hooks before the settings that they need exist.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Merely opening a device or a FIFO has effects.
    if FileType::from_raw_mode(rustix::fs::stat(path)?.st_mode) != FileType::RegularFile {
        return Err(io::Error::other("it is not a regular file"));
    }
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = PrivateFd::open(|| rustix::fs::open(path, flags, Mode::empty()))?;
    let mut bytes = Vec::new();
    while bytes.len() <= MAX_FILE_BYTES {
        bytes.reserve(4096);
        if file.with(|file| rustix::io::read(file, spare_capacity(&mut bytes)))? == 0 {
            return Ok(bytes);
        }
    }
    Err(io::Error::other("it is larger than 1 MiB"))
}
