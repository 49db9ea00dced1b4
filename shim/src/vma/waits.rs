//! poll, select and epoll in a program with callbacks. Those run before the wait returns, and it
//! goes on if they have dropped all that there was.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::ffi::c_int;
use std::{ptr, slice};

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec};
use sockaccel_core::call::callbacks;
use sockaccel_core::sys::poll::READABLE;
use sockaccel_core::wait::Timeout;

use super::callbacks::stays_readable;
use super::real;
use crate::abi::note;

/// The kernel's form of a wait.
type Real<'a> = &'a dyn Fn() -> c_int;

/// `wait` gets what is left of the limit, for us and for the kernel. `strike` takes what is no
/// longer readable out of its results, and counts the rest.
fn repeat(
    mut timeout: Timeout,
    wait: impl Fn(Timeout, *const timespec, *const sigset_t) -> c_int,
    strike: impl Fn(usize) -> usize,
) -> c_int {
    timeout.start();
    loop {
        let (left, mask) = (timeout.remaining(), timeout.mask());
        let limit = left.map(|left| timespec {
            tv_sec: left.as_secs() as _,
            tv_nsec: left.subsec_nanos().into(),
        });
        let mask_address = mask
            .as_ref()
            .map_or(ptr::null(), |mask| ptr::from_ref(mask).cast());
        let found = wait(
            Timeout::new(left, mask),
            limit.as_ref().map_or(ptr::null(), ptr::from_ref),
            mask_address,
        );
        let Ok(found @ 1..) = usize::try_from(found) else {
            return found;
        };
        let ready = strike(found);
        if ready > 0 || timeout.remaining().is_some_and(|left| left.is_zero()) {
            return ready as c_int;
        }
    }
}

#[cold]
pub unsafe fn poll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Timeout,
    unsifted: impl Fn(Timeout, Real<'_>) -> c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    let wait = |timeout, limit, mask| unsafe {
        unsifted(timeout, &|| real::ppoll(entries, count, limit, mask))
    };
    repeat(timeout, wait, |_| {
        // SAFETY: they have just been filled in.
        let entries = unsafe { slice::from_raw_parts_mut(entries, count as usize) };
        let is_gone = |entry: &&mut pollfd| {
            entry.revents & READABLE as i16 != 0 && !stays_readable(entry.fd, false)
        };
        entries
            .iter_mut()
            .filter(is_gone)
            .for_each(|entry| entry.revents &= !READABLE as i16);
        entries.iter().filter(|entry| entry.revents != 0).count()
    })
}

/// The sets have to be readable or null, and `count` at most `FD_SETSIZE`.
#[cold]
pub unsafe fn select(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: Timeout,
    unsifted: impl Fn(Timeout, Real<'_>) -> c_int,
) -> c_int {
    let bytes = (count as usize).div_ceil(64) * 8;
    let copy = |from: *const fd_set, to: *mut fd_set| {
        if !from.is_null() && !to.is_null() {
            // SAFETY: the program passes sets of `count` bits.
            unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), bytes) };
        }
    };
    // SAFETY: zeros are empty sets.
    let mut asked: [fd_set; 3] = unsafe { std::mem::zeroed() };
    sets.iter()
        .zip(&mut asked)
        .for_each(|(&set, kept)| copy(set, kept));
    let wait = |timeout, limit, mask| {
        asked
            .iter()
            .zip(sets)
            .for_each(|(kept, set)| copy(kept, set));
        let [read, write, except] = sets;
        // SAFETY: the arguments are the program's.
        unsafe {
            unsifted(timeout, &|| {
                real::pselect(count, read, write, except, limit, mask)
            })
        }
    };
    let is_gone = |&fd: &c_int| {
        // SAFETY: as above.
        !sets[0].is_null() && unsafe { libc::FD_ISSET(fd, sets[0]) } && !stays_readable(fd, false)
    };
    // SAFETY: as above.
    let strike = |&fd: &c_int| unsafe { libc::FD_CLR(fd, sets[0]) };
    repeat(timeout, wait, |found| {
        found - (0..count).filter(is_gone).inspect(strike).count()
    })
}

#[cold]
pub unsafe fn epoll_wait(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: Timeout,
    unsifted: impl Fn(Timeout, Real<'_>) -> c_int,
) -> c_int {
    let wait = |timeout: Timeout, _, mask| {
        let in_milliseconds = |left: std::time::Duration| {
            left.as_micros().div_ceil(1000).min(c_int::MAX as u128) as c_int
        };
        let limit = timeout.remaining().map_or(-1, in_milliseconds);
        // SAFETY: the arguments are the program's.
        unsafe {
            unsifted(timeout, &|| {
                real::epoll_pwait(set, events, count, limit, mask)
            })
        }
    };
    repeat(timeout, wait, |found| {
        // SAFETY: they have just been filled in.
        let (events, mut kept) = (unsafe { slice::from_raw_parts_mut(events, found) }, 0);
        for index in 0..found {
            let mut event = events[index];
            let socket = || note(|guard| callbacks::reported_as(guard, set, event.u64))?;
            if event.events & READABLE != 0
                && socket().is_some_and(|(fd, is_edge)| !stays_readable(fd, is_edge))
            {
                event.events &= !READABLE;
            }
            events[kept] = event;
            kept += usize::from(event.events != 0);
        }
        kept
    })
}
