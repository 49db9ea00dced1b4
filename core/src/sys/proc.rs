//! The few facts that only /proc or /sys has. Either may be absent.

use std::os::fd::RawFd;

use rustc_hash::FxHashMap;
use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use smallvec::SmallVec;

use super::hook_guard::is_service;
use super::poll::{EpollEvent, Events};
use super::private_fd::PrivateFd;
use super::spare::{self, Kind};
use super::{Errno, Result};

const MAPPINGS: &str = "/proc/self/maps";

pub fn read(path: &str) -> Option<String> {
    String::from_utf8(read_bytes(path)?).ok()
}

pub(super) fn open(path: &str) -> Result<PrivateFd> {
    PrivateFd::open(|| rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()))
}

fn read_bytes(path: &str) -> Option<Vec<u8>> {
    read_whole(&open(path).ok()?)
}

pub(super) fn read_whole(file: &PrivateFd) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    loop {
        text.reserve(4096);
        let offset = text.len() as u64;
        let read = file.with(|fd| rustix::io::pread(fd, spare_capacity(&mut text), offset));
        if read.ok()? == 0 {
            return Some(text);
        }
    }
}

/// A sysctl that is one number, by its path under /proc/sys.
pub fn sysctl(name: &str) -> Option<u64> {
    read(&format!("/proc/sys/{name}"))?.trim().parse().ok()
}

/// The same by its whole path, for one that the service thread reads too.
pub fn provided_number(path: &'static str) -> Option<u64> {
    let file = spare::take(Kind::File(path), || open(path)).ok()?;
    let text = read_whole(&file);
    spare::put_back(Kind::File(path), file);
    str::from_utf8(&text?).ok()?.trim().parse().ok()
}

pub fn provide(path: &'static str) {
    spare::provide(Kind::File(path), || open(path));
}

/// Whether `uid` stands for one user. In a user namespace, the overflow uid stands for everyone
/// who is not mapped.
pub fn names_one_user(uid: u32) -> bool {
    u64::from(uid) != sysctl("kernel/overflowuid").unwrap_or(65_534) || maps_every_user()
}

/// It does in the host's user namespace.
pub fn maps_every_user() -> bool {
    let map = read("/proc/self/uid_map").unwrap_or_default();
    map.split_whitespace().last().map(str::parse) == Some(Ok(u32::MAX))
}

/// What the kernel has in the epoll set `set`, by each registration's descriptor and inode. A one-shot
/// that has fired has no events left.
pub fn registrations_in(set: RawFd) -> Option<FxHashMap<(RawFd, u64), EpollEvent>> {
    let parse = |line: &str| {
        let words: SmallVec<[_; 9]> = line.split_whitespace().collect();
        let ["tfd:", fd, "events:", events, "data:", data, ref rest @ ..] = words[..] else {
            return None;
        };
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let inode = hex(rest.iter().find_map(|word| word.strip_prefix("ino:"))?)?;
        let (events, u64) = (hex(events)? as Events, hex(data)?);
        Some(((fd.parse().ok()?, inode), EpollEvent { events, u64 }))
    };
    let info = read(&format!("/proc/thread-self/fdinfo/{set}"))?;
    Some(info.lines().filter_map(parse).collect())
}

/// The list of this process's mappings, in which paths need not be UTF-8.
pub fn mappings() -> Vec<u8> {
    if !is_service() {
        return read_bytes("/proc/thread-self/maps").unwrap_or_default();
    }
    let Ok(file) = spare::take(Kind::File(MAPPINGS), || Err(Errno::NOENT)) else {
        return Vec::new();
    };
    let text = read_whole(&file);
    spare::put_back(Kind::File(MAPPINGS), file);
    text.unwrap_or_default()
}

pub fn provide_mappings() {
    provide(MAPPINGS);
}

/// The process that a pidfd stands for, unless it has been waited for.
pub fn pid_of(pidfd: RawFd) -> Option<i32> {
    let info = read(&format!("/proc/thread-self/fdinfo/{pidfd}"))?;
    let pid = info.lines().find_map(|line| line.strip_prefix("Pid:"))?;
    pid.trim().parse().ok().filter(|&pid| pid > 0)
}

/// Whether the calling thread is the only one left, beside a main thread that has ended.
pub fn is_last_thread() -> bool {
    read("/proc/self/status")
        .is_some_and(|status| status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n"))
}
