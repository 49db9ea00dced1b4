//! Keeps the pages that a provider maps from its device, such as doorbells, from a forked child.
//!
//! A mapping holds the device open as a descriptor does, and the kernel removes a dead process's
//! steering rules only when nothing does. Only /proc tells where the mappings are.

use std::ops::Range;
use std::ptr;

use rustix::fs::{major, minor};
use rustix::mm::Advice;

use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, proc};

#[derive(PartialEq, Eq)]
struct Mapping {
    addresses: Range<usize>,
    /// The file system's major and minor numbers, and the inode.
    file: (u32, u32, u64),
}

impl Mapping {
    fn parse_shared(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let (start, end) = words.next()?.split_once('-')?;
        words.next()?.strip_suffix('s')?;
        let (major, minor) = words.nth(1)?.split_once(':')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let [major, minor] = [major, minor].map(|hex| u32::from_str_radix(hex, 16).ok());
        Some(Self {
            addresses: start?..end?,
            file: (major?, minor?, words.next()?.parse().ok()?),
        })
    }
}

/// The process's shared mappings at one moment.
pub struct Mappings(Vec<Mapping>);

impl Mappings {
    pub fn now() -> Option<Self> {
        let text = proc::read("/proc/thread-self/maps")?;
        Some(Self(
            text.lines().filter_map(Mapping::parse_shared).collect(),
        ))
    }

    /// Older mappings of `device` are the program's, or are kept from children already.
    pub fn keep_newer_from_children(&self, device: &PrivateFd) -> Result<()> {
        let status = device.with(|fd| rustix::fs::fstat(fd))?;
        let file = (major(status.st_dev), minor(status.st_dev), status.st_ino);
        let mut newer = Self::now().ok_or(Errno::NOENT)?.0;
        newer.retain(|mapping| mapping.file == file && !self.0.contains(mapping));
        newer.into_iter().try_for_each(|Mapping { addresses, .. }| {
            let start = ptr::without_provenance_mut(addresses.start);
            // SAFETY: the advice leaves the contents alone, and a child never touches our device.
            unsafe { rustix::mm::madvise(start, addresses.len(), Advice::LinuxDontFork) }
        })
    }
}
