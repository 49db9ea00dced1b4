//! A program reads the host's steady clock, whichever time namespace its process is in.

use crate::sys::proc;

/// The nanoseconds by which our steady clock is ahead of the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockOffset(pub(super) i64);

impl ClockOffset {
    pub fn read() -> Self {
        let inode = |path: &str| rustix::fs::stat(path).map(|status| status.st_ino);
        // The file is about the namespace of new children, which after `unshare` is not ours.
        let is_ours = inode("/proc/self/ns/time") == inode("/proc/self/ns/time_for_children");
        let offsets = is_ours.then(|| proc::read("/proc/self/timens_offsets"));
        (offsets.flatten().as_deref().and_then(Self::parse)).unwrap_or_default()
    }

    fn parse(offsets: &str) -> Option<Self> {
        let line = offsets
            .lines()
            .find_map(|it| it.strip_prefix("monotonic"))?;
        let mut numbers = line.split_whitespace().map(|it| it.parse::<i64>().ok());
        let (seconds, nanoseconds) = (numbers.next()??, numbers.next()??);
        Some(Self(seconds * 1_000_000_000 + nanoseconds))
    }

    /// A program's reading, by our clock. 0 stands for none.
    #[inline]
    pub fn apply(self, time: u64) -> u64 {
        time.wrapping_add_signed(self.0) * u64::from(time != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_may_be_behind_the_hosts() {
        let offset = ClockOffset::parse("monotonic   -2 500000000\nboottime   7   0\n").unwrap();
        assert_eq!(
            [0, 2_000_000_000].map(|it| offset.apply(it)),
            [0, 500_000_000]
        );
    }
}
