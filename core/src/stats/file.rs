//! A process's stats file: creating, locking, mapping and growing it.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::fs::FallocateFlags;

use super::directory::{Directory, FileId};
use super::format::{self, MAX_FILE_BYTES, header, record};
use super::program::{self, Program};
use super::reporter;
use super::sums::Sums;
use super::totals::FinalCounts;
use crate::sys::atomic_ref::AtomicRef;
use crate::sys::mapping::{Mapping, file_size_allowed};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, fault_guard};

/// The file doubles from the first size, in steps of at most the second. Every page costs a worker
/// that serves one connection.
pub const FIRST_CHUNK_BYTES: usize = 16 << 10;
const LARGEST_CHUNK_BYTES: usize = 1 << 20;
/// A sweep checks twice as many files as so many forked workers can leave behind.
const WORKERS_PER_SWEEP: usize = 4;

pub type Header = [AtomicU64; header::WORDS];

pub type Record = [AtomicU64; record::WORDS];

const HEADER_RECORDS: usize = header::WORDS / record::WORDS;

/// The file stays mapped until the process ends, but not in a forked child: whoever keeps one of
/// these `'static` references has to check the incarnation after a fork.
pub struct StatsFile {
    pub header: &'static Header,
    directory: PathBuf,
    id: FileId,
    pub(super) program: Program,
    /// With their owner. The header's copy is open to other processes.
    totals: AtomicRef<(FileId, u32)>,
    pub fd: PrivateFd,
}

impl StatsFile {
    /// Returns the file and its first records.
    pub(super) fn create(directory: &Directory) -> Result<(Self, &'static [Record])> {
        let (lot, program) = (
            crate::sys::clock::since_epoch() as usize / 1000,
            Program::inherited(),
        );
        if program.is_none() || lot.is_multiple_of(WORKERS_PER_SWEEP) {
            directory.sweep(lot / WORKERS_PER_SWEEP);
        }
        let (id, fd) = directory.create_locked(FileId::stats_name)?;
        let name = id.stats_name();
        let chunk =
            map_chunk(&fd, 0, FIRST_CHUNK_BYTES).inspect_err(|_| directory.remove(&name))?;
        let file = Self {
            header: chunk.as_flattened().first_chunk().ok_or(Errno::INVAL)?,
            directory: directory.path.clone(),
            id,
            program: program.unwrap_or_else(|| Program::new(id)),
            totals: AtomicRef::none(),
            fd,
        };
        for (word, value) in file
            .header
            .iter()
            .zip(file.program.header(id, FIRST_CHUNK_BYTES))
        {
            word.store(value, Relaxed);
        }
        program::current_totals().inspect(|&totals| file.leave_to(totals));
        file.header[header::MAGIC].store(format::MAGIC, Release);
        reporter::share(&directory.path.join(&name), &name);
        Ok((file, &chunk[HEADER_RECORDS..]))
    }

    /// Names the totals that take its counts in the end, unless it has some already.
    pub(super) fn leave_to(&self, totals: FileId) {
        if self.totals.get().is_none() {
            self.totals
                .fill(Box::new((totals, rustix::process::geteuid().as_raw())));
            for (word, value) in self.header[header::TOTALS]
                .iter()
                .zip(totals.encode())
                .rev()
            {
                word.store(value, Release);
            }
        }
    }

    /// Returns more records. `length` is the file's length so far, kept by the caller because
    /// the header's copy is open to other processes.
    pub fn grow(&self, length: &mut usize) -> Result<&'static [Record]> {
        if *length >= MAX_FILE_BYTES {
            return Err(Errno::FBIG);
        }
        let more = LARGEST_CHUNK_BYTES.min(*length);
        let chunk = map_chunk(&self.fd, *length, more)?;
        *length += more;
        self.header[header::FILE_BYTES].store(*length as u64, Release);
        Ok(chunk)
    }

    /// After a change of user or of root this may fail, and the file is then cleaned up as after
    /// a crash.
    pub(super) fn remove(&self, sums: impl FnOnce() -> Sums) {
        let name = self.id.stats_name();
        let Some(&(totals, owner)) = self.totals.get() else {
            let _ = rustix::fs::unlink(self.directory.join(name));
            return;
        };
        if let Ok(directory) = Directory::reopen(self.directory.clone()) {
            directory.settle(
                &name,
                &FinalCounts {
                    totals,
                    owner,
                    sums: sums(),
                },
            );
            program::leave();
            let _ = directory.remove_if_abandoned(&totals.totals_name());
        }
    }
}

fn map_chunk(file: &PrivateFd, offset: usize, len: usize) -> Result<&'static [Record]> {
    let mapping = file.with(|fd| allocate_and_map(fd, offset as u64, len))?;
    fault_guard::Expendable::enter(&mapping);
    Ok(mapping.leak_words().as_chunks().0)
}

pub fn allocate_and_map(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Mapping> {
    if !file_size_allowed(offset + len as u64) {
        return Err(Errno::FBIG);
    }
    // Touching a page that a full file system cannot supply would raise SIGBUS.
    rustix::fs::fallocate(file, FallocateFlags::empty(), offset, len as u64)?;
    Mapping::new(file, offset, len)
}
