//! Where stats files are, what they are called, and when one may be removed.
//!
//! A process holds an exclusive flock on its file for as long as it lives, as a program does on its
//! totals. Whoever gets a shared lock on a file removes it, and keeps the lock until it has. A
//! creator that loses its new file that way notices when it locks it, and makes another.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, FlockOperation, Mode, OFlags, RawDir};

use super::totals::{self, FinalCounts};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result};

/// Holds each user's default directory.
pub const DEFAULT_PARENT: &str = "/dev/shm";
const PREFIX: &str = "sockaccel-";
const STATS: &str = ".stats";
const TOTALS: &str = ".totals";
const CREATE_ATTEMPTS: u64 = 8;

/// How to open a default directory, which anyone could have made first.
pub const OPEN_DEFAULT: OFlags = OPEN_CHOSEN.union(OFlags::NOFOLLOW);
/// How to open a directory that the user chose.
pub const OPEN_CHOSEN: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
/// How to open a file that may turn out to be a link, a pipe or a device.
pub const OPEN_UNTRUSTED: OFlags = OFlags::NOFOLLOW
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

/// A new process lists this many bytes of names, some hundreds, and checks a few of those files.
/// It can leave only two behind itself, so abandoned files stay a small share.
const SWEEP_LISTING_BYTES: usize = 32 << 10;
const SWEEP_FILES: usize = 8;

pub fn default_for(uid: u32) -> PathBuf {
    format!("{DEFAULT_PARENT}/{PREFIX}{uid}").into()
}

/// The user whose default directory has this name.
pub fn user_of(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.parse().ok()
}

/// What a file is named by. Pids repeat across exec and across pid namespaces, hence the nonce.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    pub pid: u32,
    pub nonce: u64,
}

impl FileId {
    pub fn stats_name(self) -> String {
        format!("{PREFIX}{}-{:016x}{STATS}", self.pid, self.nonce)
    }

    pub fn totals_name(self) -> String {
        format!("{PREFIX}{}-{:016x}{TOTALS}", self.pid, self.nonce)
    }

    pub(super) fn encode(self) -> [u64; 2] {
        [self.pid.into(), self.nonce]
    }

    pub fn decode(words: &[u64]) -> Option<Self> {
        match *words {
            [pid, nonce] if pid != 0 => Some(Self {
                pid: pid as u32,
                nonce,
            }),
            _ => None,
        }
    }
}

/// The pid in the name of a process's file, or `None` for any other name.
pub fn pid_of(name: &CStr) -> Option<u32> {
    parse_name(name, STATS)
}

/// Whether it is the name of a program's totals.
pub fn is_totals(name: &CStr) -> bool {
    parse_name(name, TOTALS).is_some()
}

fn parse_name(name: &CStr, suffix: &str) -> Option<u32> {
    let stem = name.to_str().ok()?.strip_prefix(PREFIX)?;
    let (pid, nonce) = stem.strip_suffix(suffix)?.split_once('-')?;
    let is_nonce = nonce.len() == 16 && nonce.bytes().all(|byte| byte.is_ascii_hexdigit());
    pid.parse().ok().filter(|_| is_nonce)
}

/// Fails with EINVAL if it is not a regular file.
fn is_abandoned(file: BorrowedFd<'_>) -> Result<bool> {
    if !FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_file() {
        return Err(Errno::INVAL);
    }
    match rustix::fs::flock(file, FlockOperation::NonBlockingLockShared) {
        Err(Errno::WOULDBLOCK) => Ok(false),
        locked => locked.map(|()| true),
    }
}

/// For the tools. Says whether those who kept `file` are gone, and if so removes it where that is
/// allowed. Fails with EINVAL if it is not a regular file.
pub fn remove_if_abandoned(dir: BorrowedFd<'_>, name: &CStr, file: BorrowedFd<'_>) -> Result<bool> {
    let remove = || rustix::fs::unlinkat(dir, name, AtFlags::empty());
    if !is_abandoned(file)? {
        return Ok(false);
    }
    match FinalCounts::read(file) {
        Some(legacy) => {
            let totals = rustix::fs::openat(
                dir,
                legacy.totals.totals_name(),
                totals::OPEN,
                Mode::empty(),
            );
            legacy.settle(
                totals.as_ref().map(AsFd::as_fd).map_err(|&error| error),
                remove,
            );
        }
        None => drop(remove()),
    }
    Ok(true)
}

/// The directory that this process publishes in.
pub(super) struct Directory {
    pub path: PathBuf,
    fd: PrivateFd,
}

impl Directory {
    /// Opens `chosen` or else the user's default directory, making it if it is missing.
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        match chosen {
            Some(path) => Self::make(path.to_owned(), OPEN_CHOSEN),
            None => Self::open_private(default_for(uid), uid),
        }
    }

    fn open_private(path: PathBuf, uid: u32) -> Result<Self> {
        let directory = Self::make(path, OPEN_DEFAULT)?;
        directory.fd.with(|fd| {
            if rustix::fs::fstat(fd)?.st_uid != uid {
                return Err(Errno::PERM);
            }
            rustix::fs::fchmod(fd, Mode::RWXU)
        })?;
        Ok(directory)
    }

    fn make(path: PathBuf, flags: OFlags) -> Result<Self> {
        if rustix::fs::mkdir(&path, Mode::RWXU).is_ok() {
            // The program's umask may have taken away bits that we need.
            rustix::fs::chmod(&path, Mode::RWXU)?;
        }
        let fd = PrivateFd::open(|| rustix::fs::open(&path, flags, Mode::empty()))?;
        Ok(Self { path, fd })
    }

    /// Opens one that has been made before.
    pub fn reopen(path: PathBuf) -> Result<Self> {
        let fd = PrivateFd::open(|| rustix::fs::open(&path, OPEN_CHOSEN, Mode::empty()))?;
        Ok(Self { path, fd })
    }

    /// A new, empty file that counts as this process's.
    pub fn create_locked(&self, name_of: fn(FileId) -> String) -> Result<(FileId, PrivateFd)> {
        let pid = rustix::process::getpid().as_raw_pid() as u32;
        let now = crate::sys::clock::since_epoch();
        // It fails with EWOULDBLOCK if someone took the new file for an abandoned one.
        let lock = |fd: BorrowedFd<'_>| {
            rustix::fs::flock(fd, FlockOperation::NonBlockingLockExclusive)?;
            (rustix::fs::fstat(fd)?.st_nlink > 0)
                .then_some(())
                .ok_or(Errno::WOULDBLOCK)
        };
        for attempt in 0..CREATE_ATTEMPTS {
            let id = FileId {
                pid,
                nonce: now.wrapping_add(attempt),
            };
            let name = name_of(id);
            match self
                .create(&name)
                .and_then(|file| file.with(lock).map(|()| (id, file)))
            {
                Err(Errno::EXIST) => continue,
                Err(Errno::WOULDBLOCK) => self.remove(&name),
                done => return done.inspect_err(|_| self.remove(&name)),
            }
        }
        Err(Errno::WOULDBLOCK)
    }

    fn create(&self, name: &str) -> Result<PrivateFd> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = Mode::RUSR | Mode::WUSR;
        let mut registry = Registry::lock();
        let file = rustix::fs::openat(registry.borrow(&self.fd)?, name, flags, mode)?;
        let _ = rustix::fs::fchmod(&file, mode);
        registry.adopt(file)
    }

    pub fn remove(&self, name: &str) {
        let _ = (self.fd).with(|fd| rustix::fs::unlinkat(fd, name, AtFlags::empty()));
    }

    /// Removes some abandoned files. `start` varies which are checked, so that those of
    /// long-lived processes cannot hide the rest.
    pub fn sweep(&self, start: usize) {
        let mut names = self.some_names().unwrap_or_default();
        let first = start.checked_rem(names.len()).unwrap_or(0);
        names.rotate_left(first);
        for name in names.iter().take(SWEEP_FILES) {
            let _ = self.remove_if_abandoned(&name.to_string_lossy());
        }
    }

    fn some_names(&self) -> Result<Vec<CString>> {
        let mut buffer = Vec::<u8>::with_capacity(SWEEP_LISTING_BYTES);
        self.fd.with(|fd| {
            let mut entries = RawDir::new(fd, buffer.spare_capacity_mut());
            let mut names = Vec::new();
            while let Some(entry) = entries.next().transpose()? {
                if pid_of(entry.file_name()).is_some() || is_totals(entry.file_name()) {
                    names.push(entry.file_name().to_owned());
                }
                if entries.is_buffer_empty() {
                    break;
                }
            }
            Ok(names)
        })
    }

    fn open_file(&self, name: &str, flags: OFlags) -> Result<PrivateFd> {
        let mut registry = Registry::lock();
        let file = rustix::fs::openat(registry.borrow(&self.fd)?, name, flags, Mode::empty())?;
        registry.adopt(file)
    }

    /// [`remove_if_abandoned`], with descriptors that are out of the program's way.
    pub fn remove_if_abandoned(&self, name: &str) -> Result<()> {
        let file = self.open_file(name, OPEN_UNTRUSTED)?;
        if file.with(is_abandoned)? {
            match file.with(|file| Ok(FinalCounts::read(file)))? {
                Some(legacy) => self.settle(name, &legacy),
                None => self.remove(name),
            }
        }
        Ok(())
    }

    /// Removes a process's file, and adds its counts to its program's.
    pub fn settle(&self, name: &str, legacy: &FinalCounts) {
        let totals = self.open_file(&legacy.totals.totals_name(), totals::OPEN);
        let registry = Registry::lock();
        let totals = totals
            .as_ref()
            .map_err(|&error| error)
            .and_then(|it| registry.borrow(it));
        legacy.settle(totals, || {
            rustix::fs::unlinkat(registry.borrow(&self.fd)?, name, AtFlags::empty())
        });
    }
}
