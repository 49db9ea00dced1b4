//! Where stats files are, what they are called, and when one may be removed.
//!
//! A process holds an exclusive flock on its file for as long as it lives. Whoever gets a shared
//! lock on a file removes it, and keeps the lock until it has. A creator that loses its new file
//! that way notices when it locks it, and makes another.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, FlockOperation, Mode, OFlags, RawDir};

use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result};

/// Holds each user's default directory.
pub const DEFAULT_PARENT: &str = "/dev/shm";
const PREFIX: &str = "sockaccel-";
const SUFFIX: &str = ".stats";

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
/// It can leave only one behind itself, so abandoned files stay a small share.
const SWEEP_LISTING_BYTES: usize = 32 << 10;
const SWEEP_FILES: usize = 8;

pub fn default_for(uid: u32) -> PathBuf {
    format!("{DEFAULT_PARENT}/{PREFIX}{uid}").into()
}

/// The user whose default directory has this name.
pub fn user_of(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.parse().ok()
}

/// Pids repeat across exec and across pid namespaces, hence the nonce.
pub fn file_name(pid: u32, nonce: u64) -> String {
    format!("{PREFIX}{pid}-{nonce:016x}{SUFFIX}")
}

/// The pid in the name of a stats file, or `None` for any other name.
pub fn pid_of(name: &CStr) -> Option<u32> {
    let stem = name.to_str().ok()?.strip_prefix(PREFIX)?;
    let (pid, nonce) = stem.strip_suffix(SUFFIX)?.split_once('-')?;
    let is_nonce = nonce.len() == 16 && nonce.bytes().all(|byte| byte.is_ascii_hexdigit());
    pid.parse().ok().filter(|_| is_nonce)
}

/// Says whether the process that made `file` is gone, and if so removes it where that is allowed.
/// Fails with EINVAL if it is not a regular file.
pub fn remove_if_abandoned(dir: BorrowedFd<'_>, name: &CStr, file: BorrowedFd<'_>) -> Result<bool> {
    if !FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_file() {
        return Err(Errno::INVAL);
    }
    match rustix::fs::flock(file, FlockOperation::NonBlockingLockShared) {
        Ok(()) => {
            let _ = rustix::fs::unlinkat(dir, name, AtFlags::empty());
            Ok(true)
        }
        Err(Errno::WOULDBLOCK) => Ok(false),
        Err(error) => Err(error),
    }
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

    pub fn open_private(path: PathBuf, uid: u32) -> Result<Self> {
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

    pub fn create(&self, name: &str) -> Result<PrivateFd> {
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
            let _ = self.check(name);
        }
    }

    fn some_names(&self) -> Result<Vec<CString>> {
        let mut buffer = Vec::<u8>::with_capacity(SWEEP_LISTING_BYTES);
        self.fd.with(|fd| {
            let mut entries = RawDir::new(fd, buffer.spare_capacity_mut());
            let mut names = Vec::new();
            while let Some(entry) = entries.next().transpose()? {
                if pid_of(entry.file_name()).is_some() {
                    names.push(entry.file_name().to_owned());
                }
                if entries.is_buffer_empty() {
                    break;
                }
            }
            Ok(names)
        })
    }

    fn check(&self, name: &CStr) -> Result<bool> {
        // Declared before the registry, because dropping it takes the registry's lock.
        let file;
        let mut registry = Registry::lock();
        let dir = registry.borrow(&self.fd)?;
        let opened = rustix::fs::openat(dir, name, OPEN_UNTRUSTED, Mode::empty())?;
        file = registry.adopt(opened)?;
        remove_if_abandoned(registry.borrow(&self.fd)?, name, registry.borrow(&file)?)
    }
}
