//! The file that keeps the counts of a program's ended processes. It is a header with no records.
//!
//! Whoever removes a process's file adds it here. Only one removal succeeds, so nothing counts twice.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::fs::{FileType, OFlags, SeekFrom};
use zerocopy::IntoBytes;

use super::directory::{FileId, OPEN_UNTRUSTED};
use super::format::{self, MAX_FILE_BYTES, WORD_BYTES, header, record};
use super::sums::Sums;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::mapping::file_size_allowed;
use crate::sys::{Errno, Result, range_lock, spin_until};

pub const OPEN: OFlags = OPEN_UNTRUSTED.union(OFlags::RDWR);
/// Its holder may be stopped. The file that was to be added then stays for a later sweep.
const LOCK_WAIT: Duration = Duration::from_micros(200);
const RECORDS_AT_ONCE: usize = 32;

/// What a process that has ended leaves to its program.
pub struct FinalCounts {
    pub totals: FileId,
    pub(super) owner: u32,
    pub(super) sums: Sums,
}

impl FinalCounts {
    /// Gives `None` if the process had no totals, or if the file is damaged.
    pub fn read(file: BorrowedFd<'_>) -> Option<Self> {
        let head = read_header(file).ok()?;
        let totals = FileId::decode(&head[header::TOTALS])?;
        let mut sums = Sums::at(&head, header::SUMS);
        let mut records = vec![0; RECORDS_AT_ONCE * record::WORDS];
        let end = head[header::FILE_BYTES].min(MAX_FILE_BYTES as u64);
        for offset in (head.as_bytes().len() as u64..end).step_by(records.as_bytes().len()) {
            let len = rustix::io::pread(file, records.as_mut_bytes(), offset).ok()?;
            let read = &records[..len.min((end - offset) as usize) / WORD_BYTES];
            (read.chunks_exact(record::WORDS)).for_each(|words| sums.add_record(words, true));
        }
        let owner = rustix::fs::fstat(file).ok()?.st_uid;
        Some(Self {
            totals,
            owner,
            sums,
        })
    }

    /// Runs `remove` and adds the counts, or does neither for now. `totals` is the outcome of
    /// opening them, and stays locked until it is closed.
    pub fn settle(&self, totals: Result<BorrowedFd<'_>>, remove: impl FnOnce() -> Result<()>) {
        match totals.and_then(|file| Ok((file, self.lock(file)?))) {
            Ok((file, mut sums)) => {
                sums.add(&self.sums);
                let _ =
                    remove().and_then(|()| write(file, header::SUMS.start, sums.get(header::SUMS)));
            }
            // The program has ended too, or its totals are damaged.
            Err(Errno::NOENT | Errno::INVAL) => drop(remove()),
            _ => {}
        }
    }

    fn lock(&self, file: BorrowedFd<'_>) -> Result<Sums> {
        let status = rustix::fs::fstat(file)?;
        // Root sweeps for everyone, and one user's file may name another's totals.
        if status.st_uid != self.owner || !FileType::from_raw_mode(status.st_mode).is_file() {
            return Err(Errno::INVAL);
        }
        check_size_limit()?;
        let mut locked = Err(Errno::AGAIN);
        spin_until(LOCK_WAIT, || {
            locked = range_lock::lock_exclusively(KernelSocket(file.as_raw_fd()), 0..1);
            locked.is_ok()
        });
        locked?;
        Ok(Sums::at(&read_header(file)?, header::SUMS))
    }
}

fn read_header(file: BorrowedFd<'_>) -> Result<Vec<u64>> {
    let mut head = vec![0; header::WORDS];
    let is_whole = rustix::io::pread(file, head.as_mut_bytes(), 0)? == header::WORDS * WORD_BYTES;
    let is_ours = [head[header::MAGIC], head[header::VERSION]] == [format::MAGIC, format::VERSION];
    (is_whole && is_ours).then_some(head).ok_or(Errno::INVAL)
}

/// A write past RLIMIT_FSIZE would raise SIGXFSZ.
pub(super) fn check_size_limit() -> Result<()> {
    file_size_allowed((header::WORDS * WORD_BYTES) as u64)
        .then_some(())
        .ok_or(Errno::FBIG)
}

/// A seccomp filter has not been tried with pwrite.
pub(super) fn write(file: BorrowedFd<'_>, position: usize, words: &[u64]) -> Result<()> {
    rustix::fs::seek(file, SeekFrom::Start((position * WORD_BYTES) as u64))?;
    let is_whole = rustix::io::write(file, words.as_bytes())? == size_of_val(words);
    is_whole.then_some(()).ok_or(Errno::NOSPC)
}
