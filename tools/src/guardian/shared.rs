//! What the steward's sessions share.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use dashmap::{DashMap, DashSet};
use parking_lot::Mutex;
use rustix::event::EventfdFlags;
use rustix::process::{Resource, getrlimit};
use sockaccel_core::handover::Sight;
use sockaccel_core::host::{Examiner, Rules};
use sockaccel_core::sys::Result;

use super::attachments::Attachments;
use super::quota::Quota;

const MOST_PROCESSES: usize = 4096;
const MOST_SOCKETS: usize = 65_536;

/// What every session has to tell its process.
#[derive(Clone, Copy)]
pub struct News {
    pub rules: Rules,
    pub is_leaving: bool,
}

pub struct Shared {
    pub processes: Quota,
    pub sockets: Quota,
    /// Those who wait for an introduction, or have had one.
    pub callers: Quota,
    /// The devices and inodes of every session's guarded sockets and ledgers.
    pub in_custody: DashSet<[u64; 2]>,
    pub attachments: Attachments,
    pub examiner: Mutex<Examiner>,
    news: Mutex<News>,
    bells: DashMap<u64, Arc<OwnedFd>>,
    last_bell: AtomicU64,
}

/// Readable when there is news.
pub struct Subscription<'a> {
    shared: &'a Shared,
    number: u64,
    pub event: Arc<OwnedFd>,
}

impl Shared {
    pub fn new(sight: Sight) -> Self {
        // A process takes two, a socket three and a caller one, so no one kind can take them all.
        let descriptors =
            (getrlimit(Resource::Nofile).current).map_or(usize::MAX, |all| all as usize);
        Self {
            processes: Quota::new(MOST_PROCESSES.min(descriptors / 16)),
            sockets: Quota::new(MOST_SOCKETS.min(descriptors / 4)),
            callers: Quota::new(MOST_SOCKETS.min(descriptors / 4)),
            in_custody: DashSet::new(),
            attachments: Attachments::default(),
            examiner: Mutex::default(),
            news: Mutex::new(News {
                rules: Rules {
                    generation: 0,
                    sight,
                },
                is_leaving: false,
            }),
            bells: DashMap::new(),
            last_bell: AtomicU64::new(0),
        }
    }

    pub fn news(&self) -> News {
        *self.news.lock()
    }

    pub fn announce(&self, change: impl FnOnce(&mut News)) {
        change(&mut self.news.lock());
        for bell in &self.bells {
            let _ = rustix::io::write(bell.value(), &1u64.to_ne_bytes());
        }
    }

    pub fn bell(&self) -> Result<Subscription<'_>> {
        let event = Arc::new(rustix::event::eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?);
        let number = self.last_bell.fetch_add(1, Relaxed);
        self.bells.insert(number, Arc::clone(&event));
        Ok(Subscription {
            shared: self,
            number,
            event,
        })
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.shared.bells.remove(&self.number);
    }
}
