//! epoll_wait over a set's borrowed members and its kernel descriptors together.

use std::os::fd::RawFd;

use super::control;
use super::inner::{self, InnerSleep, Look};
use super::set::{EpollSet, Waits};
use super::table::{self, SET_AT};
use super::token::Token;
use crate::fd::{Handle, KernelCall, Locked};
use crate::ring::AnyRing;
use crate::socket::Rings;
use crate::stats::WaitCounter;
use crate::sys::clock::Cycle;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::{self, EpollEvent, READABLE, UserEvents};
use crate::sys::{Errno, Result, panic, side_stack};
use crate::wait::{Awaited, Sleeper, Timeout, conclude, locked_spin, wait};

/// Fills `events`, which is not empty, from the set `fd`. While it has no members, `call`, the
/// program's own, does.
#[inline]
pub fn run(
    fd: RawFd,
    mut events: UserEvents,
    timeout: &mut Timeout,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let Some(guard) = HookGuard::enter() else {
        return call();
    };
    poll::pthread_testcancel();
    let Some(mut set) = SET_AT.lock(fd) else {
        drop(guard);
        return call();
    };
    if set.is_unsettled() {
        let Some(settled) = settle(&guard, set, fd) else {
            drop(guard);
            return call();
        };
        set = settled;
    }
    // Each use of the guard would look the set up again.
    let locked = &mut *set;
    locked.waits = match timeout.is_zero() {
        true => locked.waits.max(Waits::NonBlocking),
        false => Waits::Blocking,
    };
    let members_go_first = std::mem::take(&mut locked.members_go_first);
    if !locked.needs_our_wait() {
        return wait_in_kernel((guard, set), events, timeout, call);
    }
    let events = events.get();
    let only = if members_go_first {
        None
    } else {
        locked.find_only()
    };
    let Some(only) = only else {
        return wait_for_members(&guard, set, events, (members_go_first, timeout));
    };
    // The call also has to report every kernel descriptor that was ready before it.
    match locked.ask_kernel(events)? {
        0 => {
            locked.sift(&mut []);
            events[0] = locked.report_only(only);
            Ok(1)
        }
        taken => Harvest::new(set.handle(), events).run(&guard, Start::Taken(set, taken), timeout),
    }
}

#[cold]
fn settle(guard: &HookGuard, set: Locked<EpollSet>, fd: RawFd) -> Option<Locked<EpollSet>> {
    side_stack::run(guard, || control::review_users(set));
    SET_AT.lock(fd)
}

#[inline(always)]
fn wait_for_members(
    guard: &HookGuard,
    mut set: Locked<EpollSet>,
    events: &mut [EpollEvent],
    (mut members_go_first, timeout): (bool, &mut Timeout),
) -> Result<usize> {
    if !members_go_first && !timeout.is_zero() {
        match locked_spin::until_event(guard, &mut set, events) {
            Some(0) => members_go_first = true,
            Some(count) => return Ok(count),
            None => {}
        }
    }
    let harvest = Harvest::new(set.handle(), events);
    drop(set);
    let start = if members_go_first {
        Start::Members
    } else {
        Start::Kernel
    };
    harvest.run(guard, start, timeout)
}

#[inline(always)]
fn wait_in_kernel(
    (guard, mut set): (HookGuard, Locked<EpollSet>),
    mut events: UserEvents,
    timeout: &mut Timeout,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let handle = set.handle();
    let in_kernel = KernelWait(handle, set.eviction.in_kernel.begin(None));
    drop(set);
    drop(guard);
    timeout.start();
    let taken = call()?;
    let Some(guard) = HookGuard::enter() else {
        return Ok(taken);
    };
    let _waiter = panic::contain(|| (handle.lock().map(Waiter::new), drop(in_kernel)));
    // A flow may have been borrowed meanwhile. Our tokens must not get out, even after a panic.
    let mut harvest = Harvest::new(handle, events.get());
    let mut sift = || panic::contain(|| harvest.sift(taken));
    match sift().or_else(sift).ok_or(Errno::INTR)? {
        0 if taken > 0 => harvest.run(&guard, Start::Kernel, timeout),
        count => Ok(count),
    }
}

/// A thread in the kernel's epoll_wait.
struct KernelWait(Handle<EpollSet>, KernelCall);

impl Drop for KernelWait {
    fn drop(&mut self) {
        let _guard = HookGuard::enter_anywhere();
        if let Some(mut set) = self.0.lock() {
            set.eviction.in_kernel.end(self.1);
            set.end_eviction_if_over();
            table::release(set);
        }
    }
}

/// A thread that has begun to wait in ours. As on Linux, a close does not end that.
struct Waiter(Handle<EpollSet>);

impl Waiter {
    #[inline]
    fn new(mut set: Locked<EpollSet>) -> Self {
        set.descriptors.waiters += 1;
        Self(set.handle())
    }
}

impl Drop for Waiter {
    #[inline]
    fn drop(&mut self) {
        let leave = || {
            let mut set = self.0.lock()?;
            set.descriptors.waiters -= 1;
            table::release(set);
            Some(())
        };
        // The events that it has taken must not be lost to a panic.
        match std::thread::panicking() {
            true => _ = leave(),
            false => _ = panic::contain(leave),
        }
    }
}

/// What a harvest begins with.
enum Start {
    Members,
    Kernel,
    /// The kernel has just given this many events, with the set locked ever since.
    Taken(Locked<EpollSet>, usize),
}

struct Harvest<'a> {
    set: Handle<EpollSet>,
    events: &'a mut [EpollEvent],
    count: usize,
    has_members: bool,
    /// The last at its inner sets, if it has any.
    inner: Option<Look>,
    /// Whatever it finds now counts as a hit.
    is_spinning: bool,
}

impl<'a> Harvest<'a> {
    #[inline]
    fn new(set: Handle<EpollSet>, events: &'a mut [EpollEvent]) -> Self {
        Self {
            set,
            events,
            count: 0,
            has_members: true,
            inner: None,
            is_spinning: false,
        }
    }

    #[inline(never)]
    fn run(mut self, guard: &HookGuard, start: Start, timeout: &mut Timeout) -> Result<usize> {
        let fill = || {
            match start {
                Start::Members => _ = self.poll_members(),
                Start::Kernel => {}
                Start::Taken(set, taken) => _ = self.digest(set, taken, &mut 0),
            }
            if self.count > 0 {
                return Ok(self.count);
            }
            let mut waiter = None;
            while !self.ask_kernel()? && !timeout.is_zero() {
                if waiter.is_none() {
                    waiter = Some(Waiter::new(self.set.lock().ok_or(Errno::BADF)?));
                }
                self.is_spinning = true;
                wait(guard, &mut self, timeout)?;
                if self.count > 0 {
                    break;
                }
            }
            Ok(self.count)
        };
        // Edges that have been taken from the kernel will not come again.
        let outcome = side_stack::run(guard, || panic::contain(fill)).unwrap_or(match self.count {
            0 => Err(Errno::INTR),
            count => Ok(count),
        });
        conclude(guard, outcome)
    }

    fn sift(&mut self, taken: usize) -> usize {
        self.set
            .lock()
            .map_or(taken, |mut set| set.sift(&mut self.events[..taken]))
    }

    #[inline]
    fn dispatch(
        &self,
        set: Locked<EpollSet>,
        is_due: fn(&AnyRing) -> bool,
        any_left: &mut bool,
    ) -> Option<Locked<EpollSet>> {
        let due: Rings = set.rings().filter(|ring| is_due(ring)).cloned().collect();
        drop(set);
        due.iter().for_each(|ring| *any_left |= ring.dispatch());
        self.set.lock()
    }

    #[inline]
    fn poll_members(&mut self) -> bool {
        self.set.lock().and_then(|set| self.add_members(set));
        self.count > 0
    }

    /// Says whether the kernel has news of them.
    #[inline(never)]
    fn look_at_inner_sets(&mut self) -> bool {
        let sets = self.set.lock().map(|set| set.inner_sets());
        self.inner
            .insert(inner::look(&sets.unwrap_or_default()))
            .has_news
    }

    /// Makes the events of the `taken` ones of the kernel's and the ready members. Says whether the
    /// kernel has to be asked again.
    #[inline]
    fn digest(&mut self, mut set: Locked<EpollSet>, taken: usize, laps: &mut u32) -> bool {
        // Unlike a member's token, the ready flag comes round again.
        *laps += u32::from(taken > 0 && Token::of(self.events[0]) == Some(Token::READY_FLAG));
        self.count = set.sift(&mut self.events[..taken]);
        // Our tokens may have crowded the program's own events out.
        if self.count == 0
            && taken == self.events.len()
            && !set.eviction.is_under_way()
            && *laps < 2
        {
            return true;
        }
        set.members_go_first = self.count == self.events.len();
        self.add_members(set) == Some(true) && self.count == 0
    }

    /// Adds ready members to the events so far, and says whether any may have left for the kernel.
    #[inline]
    fn add_members(&mut self, mut set: Locked<EpollSet>) -> Option<bool> {
        let mut any_left = false;
        // What a device delivers is stamped as it is dispatched.
        if set.rings().any(AnyRing::is_polled) {
            set = self.dispatch(set, AnyRing::is_polled, &mut any_left)?;
        }
        self.count += match set.harvest_one(&mut self.events[self.count..]) {
            Some(count) => count,
            None => {
                let began = Cycle::before_loads();
                let has_news = |ring: &AnyRing| !ring.is_polled() && ring.has_announcements();
                if set.rings().any(has_news) {
                    set = self.dispatch(set, has_news, &mut any_left)?;
                }
                set.harvest(&mut self.events[self.count..], began)
            }
        };
        self.has_members = set.has_members();
        if self.is_spinning && self.count > 0 {
            set.count(WaitCounter::SpinHits);
        }
        Some(any_left)
    }
}

impl Awaited for Harvest<'_> {
    #[inline]
    fn is_worth_spinning(&self) -> bool {
        self.has_members || self.inner.is_some_and(|look| look.has_members)
    }

    #[inline]
    fn poll_once(&mut self) -> bool {
        self.poll_members() || self.inner.is_some() && self.look_at_inner_sets()
    }

    #[inline]
    fn ask_kernel(&mut self) -> Result<bool> {
        let mut laps = 0;
        loop {
            let mut set = self.set.lock().ok_or(Errno::BADF)?;
            if set.has_inner_sets() {
                drop(set);
                self.look_at_inner_sets();
                set = self.set.lock().ok_or(Errno::BADF)?;
            }
            let taken = set.ask_kernel(self.events)?;
            if !self.digest(set, taken, &mut laps) {
                return Ok(self.count > 0);
            }
        }
    }

    fn sleep(&mut self, sleeper: &Sleeper<'_>) -> Result<()> {
        self.is_spinning = false;
        let set = self.set.lock().ok_or(Errno::BADF)?;
        let (rings, slot): (Rings, _) = (set.rings().cloned().collect(), set.slot);
        drop(set);
        let mut enrolment = sleeper.enrol(&rings, Some(slot));
        let mut set = self.set.lock().ok_or(Errno::BADF)?;
        let doorbell = sleeper.doorbell.as_ref();
        let may_sleep = set.rings().eq(&rings)
            && doorbell.is_none_or(|doorbell| set.prepare_to_sleep(doorbell))
            && !set.has_announcements();
        if may_sleep {
            set.count(WaitCounter::Sleeps);
        }
        let mut kernel_set = [poll::entry(set.fd(), READABLE)];
        let inner = set.inner_sets();
        drop(set);
        let inner = InnerSleep::prepare(&inner, &mut enrolment);
        let may_sleep = may_sleep && inner.may_sleep;
        let slept = match may_sleep {
            true => enrolment.sleep(&mut kernel_set),
            false => Ok(()),
        };
        if let (Some(mut set), Some(doorbell)) = (self.set.lock(), doorbell) {
            set.remove_sleeper(doorbell);
        }
        drop((inner, enrolment));
        // The sleep has just asked the kernel.
        if may_sleep && slept.is_ok() && kernel_set[0].revents == 0 {
            self.poll_members();
        }
        slept
    }
}
