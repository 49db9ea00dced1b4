//! select's three sets, as a list to poll.

use std::os::fd::RawFd;
use std::ptr::NonNull;

use super::poll::Question;
use crate::socket::table;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::{self, Events, PollFd};
use crate::sys::{Errno, Result, private_fd};

const WORD_BITS: usize = u64::BITS as usize;

/// For reading, writing and exceptions: what is asked for, and what else makes it ready.
const MEANINGS: [(i16, i16); 3] = [
    (
        libc::POLLIN | libc::POLLRDNORM | libc::POLLRDBAND,
        libc::POLLHUP | libc::POLLERR,
    ),
    (
        libc::POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND,
        libc::POLLERR,
    ),
    (libc::POLLPRI, 0),
];

/// Whether `count` reaches past an ordinary `fd_set` although the program has no descriptors there.
///
/// Linux stops at the end of the descriptor table, so `select(getdtablesize(), ..)` works until
/// our high descriptors enlarge the table.
pub fn overstates(count: RawFd) -> bool {
    const ORDINARY: RawFd = libc::FD_SETSIZE as RawFd;
    let is_beyond = count > ORDINARY && table::highest_known() < ORDINARY && private_fd::any_ever();
    let Some(_guard) = is_beyond.then(HookGuard::enter).flatten() else {
        return false;
    };
    // Numbers are given out from the bottom, and a true count is one past an open descriptor.
    let mut probes: [PollFd; 32] = std::array::from_fn(|n| poll::entry(ORDINARY + n as RawFd, 0));
    probes[31].fd = count - 1;
    let is_unused =
        |probe: &PollFd| probe.revents == libc::POLLNVAL || private_fd::is_private(probe.fd);
    poll::check(&mut probes).is_ok() && probes.iter().all(is_unused)
}

pub struct Selection {
    count: usize,
    sets: [*mut u64; 3],
    /// Descriptors that have hung up, which ends a poll but not every select.
    hung_up: Vec<RawFd>,
}

impl Selection {
    /// # Safety
    /// Each set must be null or have `count` bits, rounded up to whole words.
    pub unsafe fn new(count: usize, sets: [*mut u64; 3]) -> Self {
        Self {
            count,
            sets,
            hung_up: Vec::new(),
        }
    }

    fn word(&self, set: usize, index: usize) -> u64 {
        assert!(index < self.count.div_ceil(WORD_BITS));
        // SAFETY: the caller of `new` vouched for that many words.
        NonNull::new(self.sets[set]).map_or(0, |set| unsafe { set.add(index).read() })
    }

    fn descriptors(&self, below: usize) -> impl Iterator<Item = usize> {
        let named = move |index: usize| {
            let any = self.word(0, index) | self.word(1, index) | self.word(2, index);
            let without_lowest = |word: &u64| Some(word & word.wrapping_sub(1));
            let rest =
                std::iter::successors(Some(any), without_lowest).take_while(|&word| word != 0);
            rest.map(move |word| index * WORD_BITS + word.trailing_zeros() as usize)
        };
        (0..below.div_ceil(WORD_BITS))
            .flat_map(named)
            .take_while(move |&fd| fd < below)
    }

    fn sets_with(&self, fd: usize) -> impl Iterator<Item = usize> {
        (0..3).filter(move |&set| self.word(set, fd / WORD_BITS) >> (fd % WORD_BITS) & 1 != 0)
    }

    /// Leaves in the sets only the given pairs of set and descriptor.
    fn keep_only(&mut self, ready: &[(usize, usize)]) {
        for set in self.sets.into_iter().filter(|set| !set.is_null()) {
            // SAFETY: the caller of `new` vouched for this many words.
            unsafe { set.write_bytes(0, self.count.div_ceil(WORD_BITS)) };
        }
        for &(set, fd) in ready {
            // SAFETY: `fd` was found in this set.
            unsafe { *self.sets[set].add(fd / WORD_BITS) |= 1 << (fd % WORD_BITS) };
        }
    }
}

impl Question for Selection {
    fn names_known_descriptor(&self) -> bool {
        let below = self.count.min((table::highest_known() + 1) as usize);
        self.descriptors(below)
            .any(|fd| table::is_known(fd as RawFd))
    }

    fn entries(&self) -> impl Iterator<Item = PollFd> {
        let watched =
            (self.descriptors(self.count)).filter(|&fd| !self.hung_up.contains(&(fd as RawFd)));
        watched.map(|fd| {
            let events = self
                .sets_with(fd)
                .fold(0, |events, set| events | MEANINGS[set].0);
            poll::entry(fd as RawFd, events as Events)
        })
    }

    fn answer(&mut self, results: &[PollFd]) -> Result<usize> {
        let mut ready = smallvec::SmallVec::<[_; 16]>::new();
        let eventful = || results.iter().filter(|result| result.revents != 0);
        for result in eventful() {
            if result.revents & libc::POLLNVAL != 0 {
                return Err(Errno::BADF);
            }
            let is_ready = |&set: &usize| result.revents & (MEANINGS[set].0 | MEANINGS[set].1) != 0;
            let fd = result.fd as usize;
            ready.extend(self.sets_with(fd).filter(is_ready).map(|set| (set, fd)));
        }
        if ready.is_empty() {
            self.hung_up.extend(eventful().map(|result| result.fd));
        } else {
            self.keep_only(&ready);
        }
        Ok(ready.len())
    }

    fn finish(&mut self, timed_out: bool) {
        self.hung_up = Vec::new();
        if timed_out {
            self.keep_only(&[]);
        }
    }
}
