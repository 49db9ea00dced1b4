//! Reads one stats file. Its process is writing it, and nothing in it is trusted.
//!
//! The file is copied, not mapped: its owner could shorten it, and a mapping would then fault.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Result, bail, ensure};
use sockaccel_core::stats::format::{self, WORD_BYTES, header, kind, record};
use sockaccel_core::stats::{Path, Protocol, Reason};
use zerocopy::IntoBytes;

use super::snapshot::{ClosedRings, ClosedSockets, Counters, Process, Ring, Socket};

/// Stands for a code that a newer library added.
const UNKNOWN: &str = "unknown";
const UNKNOWN_REASON: &str = "a reason that this version of accel does not know";

/// A socket that closes during a copy can be in neither the totals nor the list, so the copy is
/// made again, this many times at most.
const RETRIES: usize = 3;

/// Gives `None` while the process is still making the file.
pub fn read(file: &File) -> Result<Option<Process>> {
    let metadata = file.metadata()?;
    if metadata.len() == 0 {
        return Ok(None);
    }
    let start = read_words(file, header::VERSION + 1)?;
    match start[header::MAGIC] {
        0 => return Ok(None),
        format::MAGIC => check_version(start[header::VERSION])?,
        _ => bail!("not a stats file"),
    }
    let layout = Layout::of(&read_words(file, header::WORDS)?)?;
    let words = copy(file, &layout)?;
    let (head, records) = words.split_at(layout.header_words);
    let records = records.chunks_exact(layout.record_words);
    let of_kind = |kind| (records.clone()).filter(move |words| words[record::KIND] == kind);
    let mut sockets: Vec<_> = of_kind(kind::SOCKET).map(socket).collect();
    sockets.sort_by_key(|socket| socket.fd);
    Ok(Some(Process {
        pid: head[header::PID] as u32,
        uid: metadata.uid(),
        command: command(head[header::COMMAND].as_bytes()),
        counters: Counters::new(&head[header::PROCESS_COUNTERS]),
        unlisted: head[header::UNLISTED],
        closed: ClosedSockets {
            sockets: head[header::CLOSED_SOCKETS],
            counters: Counters::new(&head[header::CLOSED_SOCKET_COUNTERS]),
        },
        closed_rings: ClosedRings {
            rings: head[header::CLOSED_RINGS],
            counters: Counters::new(&head[header::CLOSED_RING_COUNTERS]),
        },
        sockets,
        rings: of_kind(kind::RING).map(ring).collect(),
    }))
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

fn copy(file: &File, layout: &Layout) -> Result<Vec<u64>> {
    let totals = header::CLOSED_SOCKET_COUNTERS;
    let mut words = read_words(file, layout.file_words)?;
    for _ in 0..RETRIES {
        if read_words(file, header::WORDS)?[totals.clone()] == words[totals.clone()] {
            break;
        }
        words = read_words(file, layout.file_words)?;
    }
    Ok(words)
}

fn read_words(file: &File, count: usize) -> Result<Vec<u64>> {
    let mut words = vec![0u64; count];
    match file.read_exact_at(words.as_mut_bytes(), 0) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("damaged: it is cut short"),
        result => result?,
    }
    Ok(words)
}

fn command(padded: &[u8]) -> String {
    let name = padded.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

fn socket(words: &[u64]) -> Socket {
    let (path, reason) = format::decode_route(words[record::ROUTE]);
    let reason = (reason != 0).then(|| Reason::from_code(reason));
    let protocol = Protocol::from_code(words[record::SOCKET_PROTOCOL] as u16);
    Socket {
        fd: words[record::SOCKET_FD] as i32,
        protocol: protocol.map_or(UNKNOWN, Protocol::name),
        local: format::decode_address(&words[record::SOCKET_LOCAL]),
        peer: format::decode_address(&words[record::SOCKET_PEER]),
        path: path_name(path),
        reason: reason.map(|known| known.map_or(UNKNOWN_REASON, Reason::text)),
        reason_code: reason.map(|known| known.map_or(UNKNOWN, Reason::name)),
        counters: Counters::new(&words[record::COUNTERS..]),
    }
}

fn ring(words: &[u64]) -> Ring {
    let (path, _) = format::decode_route(words[record::ROUTE]);
    Ring {
        path: path_name(path),
        partner_pid: Some(words[record::RING_PARTNER_PID] as u32).filter(|&pid| pid != 0),
        counters: Counters::new(&words[record::COUNTERS..]),
    }
}

fn path_name(code: u16) -> &'static str {
    Path::from_code(code).map_or(UNKNOWN, Path::name)
}
