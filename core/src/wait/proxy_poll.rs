//! The service thread polls the kernel sockets of threads that are in long futex waits.
//!
//! A doorbell is a descriptor, and shares its waiter slot with others. So in a process with many
//! sleeping threads, those that wait for one flow do without.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use slab::Slab;

use crate::service;
use crate::socket::AnyLink;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;
use crate::sys::poll::{self, Events, PollFd};

const SHORTEST_GAP: Duration = Duration::from_millis(50);
/// It keeps the rounds under about a fifth of a percent of a core.
const GAP_FOR_EACH: Duration = Duration::from_micros(300);
/// poll refuses more entries than RLIMIT_NOFILE, which the program may have lowered.
const ENTRIES_AT_ONCE: usize = 64;

static SLEEPERS: PerProcess<Mutex<Sleepers>> = PerProcess::new();

#[derive(Default)]
struct Sleepers {
    all: Slab<(PollFd, Arc<AnyLink>)>,
    is_polled: bool,
}

/// While it lasts, events of the kernel socket revise the link.
pub(super) struct ProxyPoll(usize);

impl ProxyPoll {
    pub fn new(entry: PollFd, link: Arc<AnyLink>) -> Self {
        let mut sleepers = lock(SLEEPERS.get());
        if !sleepers.is_polled {
            service::schedule(make_round, SHORTEST_GAP);
            sleepers.is_polled = true;
        }
        Self(sleepers.all.insert((entry, link)))
    }
}

impl Drop for ProxyPoll {
    fn drop(&mut self) {
        let _sleeper = lock(SLEEPERS.get()).all.try_remove(self.0);
    }
}

fn make_round() -> Option<Duration> {
    let mut sleepers = lock(SLEEPERS.get());
    let (keys, mut entries): (Vec<usize>, Vec<PollFd>) =
        (sleepers.all.iter().map(|(key, it)| (key, it.0))).unzip();
    if keys.is_empty() {
        sleepers.is_polled = false;
        return None;
    }
    drop(sleepers);
    for part in entries.chunks_mut(ENTRIES_AT_ONCE) {
        if poll::check(part).is_err() {
            part.iter_mut().for_each(|it| it.revents = it.events);
        }
    }
    // If another has taken a sleeper's place, it only looks at its socket in vain.
    for (&key, entry) in keys.iter().zip(entries).filter(|(_, it)| it.revents != 0) {
        let link = lock(SLEEPERS.get()).all.get(key).map(|it| it.1.clone());
        if let Some(link) = link {
            link.note_kernel_events(entry.revents as Events);
            link.revise();
        }
    }
    Some(SHORTEST_GAP.max(GAP_FOR_EACH * keys.len() as u32))
}
