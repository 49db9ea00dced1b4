//! Reads one stats file. Its process is writing it, and nothing in it is trusted.
//!
//! The file is copied, not mapped: its owner could shorten it, and a mapping would then fault.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Result, bail, ensure};
use sockaccel_core::stats::Sums;
use sockaccel_core::stats::format::{self, BASELINE_OFFSET, WORD_BYTES, header, record};
use zerocopy::IntoBytes;

use super::records;
use super::snapshot::Process;

/// A socket that closes during a copy can be in neither the totals nor the list, so the copy is
/// made again, this many times at most.
const RETRIES: usize = 3;

/// A copy of the header and the records.
pub struct Image {
    pub words: Vec<u64>,
    layout: Layout,
}

impl Image {
    /// Gives `None` while nothing has been written at `offset`.
    pub fn read(file: &File, offset: u64) -> Result<Option<Self>> {
        if file.metadata()?.len() <= offset {
            return Ok(None);
        }
        let read = |count| read_words(file, offset, count);
        let start = read(header::VERSION + 1)?;
        match start[header::MAGIC] {
            0 => return Ok(None),
            format::MAGIC => check_version(start[header::VERSION])?,
            _ => bail!("not a stats file"),
        }
        let layout = Layout::of(&read(header::WORDS)?)?;
        let totals = header::CLOSED_SOCKET_COUNTERS;
        let mut words = read(layout.file_words)?;
        for _ in 0..RETRIES {
            if read(header::WORDS)?[totals.clone()] == words[totals.clone()] {
                break;
            }
            words = read(layout.file_words)?;
        }
        Ok(Some(Self { words, layout }))
    }

    pub fn sums(&self, has_ended: bool) -> Sums {
        let (head, rest) = self.words.split_at(self.layout.header_words);
        let mut sums = Sums::at(head, header::SUMS);
        (rest.chunks_exact(self.layout.record_words))
            .for_each(|words| sums.add_record(words, has_ended));
        sums
    }

    pub fn process(&self) -> Process {
        let (head, rest) = self.words.split_at(self.layout.header_words);
        records::process(head, rest.chunks_exact(self.layout.record_words))
    }
}

/// Where counts start.
#[derive(Clone, Copy, PartialEq)]
pub enum Since {
    Start,
    LastZeroing,
}

/// Gives `None` while the process is still making the file.
pub fn read(file: &File, since: Since) -> Result<Option<Process>> {
    let Some(mut process) = Image::read(file, 0)?.as_ref().map(Image::process) else {
        return Ok(None);
    };
    let metadata = file.metadata()?;
    (process.uid, process.file) = (metadata.uid(), (metadata.dev(), metadata.ino()));
    if since == Since::LastZeroing
        && let Some(baseline) = Image::read(file, BASELINE_OFFSET)?
    {
        process.subtract(&baseline.process());
        process.zeroed = true;
    }
    Ok(Some(process))
}

fn check_version(version: u64) -> Result<()> {
    ensure!(
        version == format::VERSION,
        "it has format version {version} and this accel reads version {}: \
         use the accel that was built with that process's library",
        format::VERSION
    );
    Ok(())
}

struct Layout {
    header_words: usize,
    record_words: usize,
    file_words: usize,
}

impl Layout {
    fn of(head: &[u64]) -> Result<Self> {
        let size = |what: &str, position: usize, least_words: usize| {
            let allowed = least_words * WORD_BYTES..=format::MAX_FILE_BYTES;
            match usize::try_from(head[position]) {
                Ok(bytes) if allowed.contains(&bytes) && bytes.is_multiple_of(WORD_BYTES) => {
                    Ok(bytes / WORD_BYTES)
                }
                _ => bail!("damaged: it claims a {what} of {} bytes", head[position]),
            }
        };
        let header_words = size("header", header::HEADER_BYTES, header::WORDS)?;
        Ok(Self {
            header_words,
            record_words: size("record", header::RECORD_BYTES, record::COUNTERS)?,
            file_words: size("length", header::FILE_BYTES, header_words)?,
        })
    }
}

fn read_words(file: &File, offset: u64, count: usize) -> Result<Vec<u64>> {
    let mut words = vec![0u64; count];
    match file.read_exact_at(words.as_mut_bytes(), offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("damaged: it is cut short"),
        result => result?,
    }
    Ok(words)
}
