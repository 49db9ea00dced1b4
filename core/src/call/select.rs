//! select's three sets, as a list to poll.

use std::os::fd::RawFd;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLRDBAND, POLLRDNORM, POLLWRBAND, POLLWRNORM,
};

use super::poll::Question;
use crate::fd::table;
use crate::sys::fd_sets::{self, FdSets};
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::{self, Events, PollFd};
use crate::sys::{Errno, Result, private_fd};

/// For reading, writing and exceptions: what is asked for, and what else makes it ready.
const MEANINGS: [(i16, i16); 3] = [
    (
        POLLIN | POLLRDNORM | POLLRDBAND,
        POLLHUP | POLLERR | POLLNVAL,
    ),
    (POLLOUT | POLLWRNORM | POLLWRBAND, POLLERR | POLLNVAL),
    (libc::POLLPRI, POLLNVAL),
];

/// Whether `count` reaches past an ordinary `fd_set` although the program has no descriptors there.
///
/// Linux stops at the end of the descriptor table, so `select(getdtablesize(), ..)` works until
/// our high descriptors enlarge the table. It keeps its size through fork and exec.
pub fn overstates(count: RawFd, sets: [*mut libc::fd_set; 3]) -> bool {
    const ORDINARY: RawFd = libc::FD_SETSIZE as RawFd;
    let is_beyond = count > ORDINARY && table::highest_known() < ORDINARY;
    let Some(_guard) = is_beyond
        .then(HookGuard::enter)
        .flatten()
        .filter(super::guest::arrive)
    else {
        return false;
    };
    // Numbers are given out from the bottom, a true count is one past an open descriptor, and a
    // true set names only open ones.
    let mut probes: [PollFd; 32] = std::array::from_fn(|n| poll::entry(ORDINARY + n as RawFd, 0));
    probes[31].fd = count - 1;
    for (probe, set) in probes[28..].iter_mut().zip(sets) {
        let named = fd_sets::first_within(set.cast(), libc::FD_SETSIZE..count as usize);
        probe.fd = named.map_or(probe.fd, |fd| fd as RawFd);
    }
    let is_unused = |probe: &PollFd| probe.revents == POLLNVAL || private_fd::is_private(probe.fd);
    poll::check(&mut probes).is_ok() && probes.iter().all(is_unused)
}

pub struct Selection {
    sets: FdSets,
    /// Descriptors that have hung up, which ends a poll but not every select.
    hung_up: Vec<RawFd>,
    /// From then on, a descriptor that is not open has been closed by another thread.
    has_begun: bool,
}

impl Selection {
    pub fn new(sets: FdSets) -> Self {
        Self {
            sets,
            hung_up: Vec::new(),
            has_begun: false,
        }
    }
}

impl Question for Selection {
    fn names_known_descriptor(&self) -> bool {
        let below = (table::highest_known() + 1) as usize;
        let mut named = self.sets.descriptors(below);
        named.any(|fd| table::is_known(fd as RawFd))
    }

    fn entries(&self) -> impl Iterator<Item = PollFd> {
        let watched = (self.sets.descriptors(usize::MAX))
            .filter(|&fd| !self.hung_up.contains(&(fd as RawFd)));
        watched.map(|fd| {
            let sets = self.sets.sets_with(fd);
            let events = sets.fold(0, |events, set| events | MEANINGS[set].0);
            poll::entry(fd as RawFd, events as Events)
        })
    }

    fn answer(&mut self, results: &[PollFd]) -> Result<usize> {
        let mut ready = smallvec::SmallVec::<[_; 16]>::new();
        let eventful = || results.iter().filter(|result| result.revents != 0);
        for result in eventful() {
            if result.revents & POLLNVAL != 0 && !self.has_begun {
                return Err(Errno::BADF);
            }
            let is_ready = |&set: &usize| result.revents & (MEANINGS[set].0 | MEANINGS[set].1) != 0;
            let fd = result.fd as usize;
            let sets = self.sets.sets_with(fd);
            ready.extend(sets.filter(is_ready).map(|set| (set, fd)));
        }
        self.has_begun = true;
        if ready.is_empty() {
            self.hung_up.extend(eventful().map(|result| result.fd));
        } else {
            self.sets.keep_only(&ready);
        }
        Ok(ready.len())
    }

    fn finish(&mut self, timed_out: bool) {
        self.hung_up = Vec::new();
        if timed_out {
            self.sets.keep_only(&[]);
        }
    }
}
