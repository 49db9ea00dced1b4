//! A process's stats file: creating, locking, mapping and growing it.

use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::fs::{FallocateFlags, FlockOperation};

use super::directory::{Directory, file_name};
use super::format::{self, MAX_FILE_BYTES, header, record};
use super::reporter;
use crate::sys::mapping::{Mapping, file_size_allowed};
use crate::sys::private_fd::PrivateFd;
use crate::sys::program::exec_name;
use crate::sys::{Errno, Result, fault_guard};

/// The file doubles from the first size, in steps of at most the second. Both are whole pages on
/// every architecture.
pub const FIRST_CHUNK_BYTES: usize = 64 << 10;
const LARGEST_CHUNK_BYTES: usize = 1 << 20;
const CREATE_ATTEMPTS: u64 = 8;

pub type Header = [AtomicU64; header::WORDS];

pub type Record = [AtomicU64; record::WORDS];

const HEADER_RECORDS: usize = header::WORDS / record::WORDS;

/// The file stays mapped until the process ends, but not in a forked child: whoever keeps one of
/// these `'static` references has to check the incarnation after a fork.
pub struct StatsFile {
    pub header: &'static Header,
    path: CString,
    pub fd: PrivateFd,
}

impl StatsFile {
    /// Returns the file and its first records.
    pub(super) fn create(directory: &Directory) -> Result<(Self, &'static [Record])> {
        let pid = rustix::process::getpid().as_raw_pid() as u32;
        let nonce = crate::sys::clock::since_epoch();
        directory.sweep(nonce as usize / 1000);
        for attempt in 0..CREATE_ATTEMPTS {
            let name = file_name(pid, nonce.wrapping_add(attempt));
            match Self::create_named(directory, &name, pid) {
                Err(Errno::EXIST) => continue,
                Err(Errno::WOULDBLOCK) => directory.remove(&name),
                done => return done.inspect_err(|_| directory.remove(&name)),
            }
        }
        Err(Errno::WOULDBLOCK)
    }

    /// Fails with EWOULDBLOCK if someone took the new file for an abandoned one.
    fn create_named(
        directory: &Directory,
        name: &str,
        pid: u32,
    ) -> Result<(Self, &'static [Record])> {
        let path = directory.path.join(name).into_os_string().into_vec();
        let path = CString::new(path).map_err(|_| Errno::INVAL)?;
        let fd = directory.create(name)?;
        fd.with(|fd| {
            rustix::fs::flock(fd, FlockOperation::NonBlockingLockExclusive)?;
            match rustix::fs::fstat(fd)?.st_nlink {
                0 => Err(Errno::WOULDBLOCK),
                _ => Ok(()),
            }
        })?;
        let chunk = map_chunk(&fd, 0, FIRST_CHUNK_BYTES)?;
        let header = chunk.as_flattened().first_chunk().ok_or(Errno::INVAL)?;
        write_header(header, pid);
        reporter::share(&path, name);
        Ok((Self { header, path, fd }, &chunk[HEADER_RECORDS..]))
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

    /// Takes no lock and allocates nothing. After a change of user or of root this may fail, and
    /// the file is then cleaned up as after a crash.
    pub fn unlink(&self) {
        let _ = rustix::fs::unlink(self.path.as_c_str());
    }
}

fn map_chunk(file: &PrivateFd, offset: usize, len: usize) -> Result<&'static [Record]> {
    let mapping = file.with(|fd| allocate_and_map(fd, offset as u64, len))?;
    fault_guard::make_expendable(&mapping);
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

fn write_header(words: &Header, pid: u32) {
    for (position, value) in [
        (header::VERSION, format::VERSION),
        (header::HEADER_BYTES, size_of::<Header>() as u64),
        (header::RECORD_BYTES, size_of::<Record>() as u64),
        (header::FILE_BYTES, FIRST_CHUNK_BYTES as u64),
        (header::PID, pid.into()),
    ] {
        words[position].store(value, Relaxed);
    }
    for (word, piece) in (words[header::COMMAND].iter()).zip(format::encode_text(exec_name())) {
        word.store(piece, Relaxed);
    }
    words[header::MAGIC].store(format::MAGIC, Release);
}
