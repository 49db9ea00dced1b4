//! Which of the processes that a fork has given something to have come to use it.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};

use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Pid, getpid, test_kill_process};

use super::mapping::PAGE;
use super::{Errno, Result};

#[repr(C)]
struct Page {
    arrivals: AtomicU32,
    /// Users that count for good, such as those that found no free place.
    unlisted: AtomicU32,
    pids: [AtomicI32; PAGE / 4 - 2],
}

/// Made before a fork. The child shares its page, and calls [`Self::inherit`].
pub struct Users {
    page: NonNull<Page>,
    has_joined: bool,
    /// The arrivals that this process has dealt with.
    seen: Option<u32>,
}

// SAFETY: the page holds only atomics, and any thread may unmap it.
unsafe impl Send for Users {}

pub fn is_alive(pid: Pid) -> bool {
    test_kill_process(pid) != Err(Errno::SRCH)
}

/// Frees the place of a process that has ended, and gives the pid that is left in it.
fn living(place: &AtomicI32) -> Option<Pid> {
    let raw = place.load(SeqCst);
    let pid = Pid::from_raw(raw.max(0))?;
    if is_alive(pid) {
        return Some(pid);
    }
    Pid::from_raw(place.compare_exchange(raw, 0, SeqCst, SeqCst).err()?.max(0))
}

impl Users {
    pub fn new() -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let page =
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), PAGE, access, MapFlags::SHARED) }?;
        Ok(Self {
            page: NonNull::new(page.cast()).ok_or(Errno::NOMEM)?,
            has_joined: false,
            seen: None,
        })
    }

    #[inline]
    fn page(&self) -> &Page {
        // SAFETY: it is mapped until `self` is dropped, and any bytes are a valid `Page`.
        unsafe { self.page.as_ref() }
    }

    pub fn inherit(&mut self) {
        (self.has_joined, self.seen) = (false, None);
    }

    pub fn join(&mut self) {
        if std::mem::replace(&mut self.has_joined, true) {
            return;
        }
        let (page, own) = (self.page(), getpid().as_raw_pid());
        let take = |place: &AtomicI32| {
            living(place).is_none() && place.compare_exchange(0, own, SeqCst, SeqCst).is_ok()
        };
        if !page.pids.iter().any(take) {
            page.unlisted.store(1, SeqCst);
        }
        page.arrivals.fetch_add(1, SeqCst);
    }

    /// Nobody is alone after that.
    pub fn join_for_good(&mut self) {
        self.page().unlisted.store(1, SeqCst);
        self.page().arrivals.fetch_add(1, SeqCst);
    }

    /// Whether a user has arrived, or this process is new, since [`Self::take_news`].
    #[inline]
    pub fn has_news(&self) -> bool {
        self.seen != Some(self.page().arrivals.load(SeqCst))
    }

    /// Says whether this process is new, and others have come before it.
    pub fn take_news(&mut self) -> bool {
        self.join();
        let arrivals = self.page().arrivals.load(SeqCst);
        self.seen.replace(arrivals).is_none() && arrivals > 1
    }

    /// Joins, and says whether no other living process has.
    pub fn join_alone(&mut self) -> bool {
        self.join();
        let (page, own) = (self.page(), getpid());
        page.unlisted.load(SeqCst) == 0 && page.pids.iter().filter_map(living).all(|pid| pid == own)
    }
}

impl Drop for Users {
    fn drop(&mut self) {
        let own = getpid().as_raw_pid();
        if let Some(place) = (self.page().pids.iter()).find(|place| place.load(SeqCst) == own) {
            place.store(0, SeqCst);
        }
        // SAFETY: the page is ours, and no reference to it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.page.as_ptr().cast(), PAGE) };
    }
}
