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
        let text = proc::mappings();
        let shared = |line: &[u8]| Mapping::parse_shared(&String::from_utf8_lossy(line));
        let lines = text.split(|&byte| byte == b'\n');
        (!text.is_empty()).then(|| Self(lines.filter_map(shared).collect()))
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

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::sys::mapping::{self, PAGE};

    #[test]
    fn a_mapped_file_may_have_any_name() {
        let directory = tempfile::tempdir().unwrap();
        let file = File::create_new(directory.path().join(OsStr::from_bytes(b"caf\xe9"))).unwrap();
        let memory = mapping::Mapping::new(file.as_fd(), 0, PAGE).unwrap();
        let start = memory.start().addr().get();
        let Mappings(all) = Mappings::now().unwrap();
        assert!(
            all.iter()
                .any(|found| found.addresses == (start..start + PAGE))
        );
    }
}
