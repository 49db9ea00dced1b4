//! poll, select and epoll in all their forms. A call with an invalid argument goes to the kernel,
//! which refuses it.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::Duration;
use std::{ptr, slice};

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use sockaccel_core::call::callbacks::any_ever as has_callbacks;
use sockaccel_core::call::select::Selection;
use sockaccel_core::fd::table;
use sockaccel_core::sys::Errno;
use sockaccel_core::sys::fault_guard::{can_read, can_write};
use sockaccel_core::sys::fd_sets::FdSets;
use sockaccel_core::sys::hook_guard::HookGuard;
use sockaccel_core::sys::poll::UserEvents;
use sockaccel_core::sys::signal::SignalSet;
use sockaccel_core::wait::Timeout;
use sockaccel_core::{call, epoll};

use crate::abi::{from_c, then_note, to_c};
use crate::abi::{is_bad, read};
use crate::vma;

#[inline]
pub unsafe fn in_milliseconds(milliseconds: c_int, mask: *const sigset_t) -> Option<Timeout> {
    let limit = u64::try_from(milliseconds).ok().map(Duration::from_millis);
    // SAFETY: the kernel's bits come first in a set.
    Some(Timeout::new(limit, unsafe { read(mask.cast()) }?))
}

#[inline]
pub unsafe fn in_timespec(limit: *const timespec, mask: *const sigset_t) -> Option<Timeout> {
    // SAFETY: as above.
    let (limit, mask) = unsafe { (read(limit)?, read(mask.cast())?) };
    let Some(limit) = limit else {
        return Some(Timeout::new(None, mask));
    };
    let nanoseconds = u32::try_from(limit.tv_nsec)
        .ok()
        .filter(|&n| n < 1_000_000_000)?;
    let limit = Duration::new(limit.tv_sec.try_into().ok()?, nanoseconds);
    Some(Timeout::new(Some(limit), mask))
}

/// # Safety
/// `limit` must be what `timeout` was made from.
pub unsafe fn write_remaining(timeout: &Timeout, limit: *mut timespec) {
    if let Some(left) = timeout.remaining() {
        let (tv_sec, tv_nsec) = (left.as_secs() as _, left.subsec_nanos().into());
        // SAFETY: it is the call's to write.
        unsafe { can_write(limit, 1).then(|| *limit = timespec { tv_sec, tv_nsec }) };
    }
}

/// The last argument of the pselect6 system call, and the last two of ppoll.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct SizedMask(pub *const sigset_t, pub usize);

pub unsafe fn raw_ppoll(
    entries: *mut pollfd,
    count: nfds_t,
    (limit, mask): (*mut timespec, SizedMask),
    real: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        reporting_time_left(limit, Some(mask), real, |timeout, real| {
            poll(entries, count, timeout, real)
        })
    }
}

pub unsafe fn raw_pselect(
    count: c_int,
    sets: [*mut fd_set; 3],
    (limit, mask): (*mut timespec, *const SizedMask),
    real: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        let mask = read(mask).map(Option::unwrap_or_default);
        reporting_time_left(limit, mask, real, |mut timeout, real| {
            pselect(count, sets, &mut timeout, real)
        })
    }
}

/// The system calls do that where they can, and libc's functions hide it.
unsafe fn reporting_time_left(
    limit: *mut timespec,
    mask: Option<SizedMask>,
    real: impl Fn() -> c_int,
    wait: impl FnOnce(Option<Timeout>, &dyn Fn() -> c_int) -> c_int,
) -> c_int {
    let mask = mask.filter(|mask| mask.0.is_null() || mask.1 == size_of::<SignalSet>());
    // SAFETY: the arguments are the program's, and the limit is this call's to write.
    unsafe {
        let Some(mut timeout) = mask.and_then(|mask| in_timespec(limit, mask.0)) else {
            return real();
        };
        timeout.start();
        let returned = wait(Some(timeout), &real);
        write_remaining(&timeout, limit);
        returned
    }
}

/// The check of the `_chk` forms.
pub fn fits(count: nfds_t, size: usize) -> bool {
    count as usize <= size / size_of::<pollfd>()
}

#[inline]
pub unsafe fn poll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Option<Timeout>,
    real: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        match timeout.filter(|_| has_callbacks()) {
            Some(timeout) => vma::waits::poll(entries, count, timeout, |timeout, real| {
                poll_without_callbacks(entries, count, Some(timeout), real)
            }),
            None => poll_without_callbacks(entries, count, timeout, real),
        }
    }
}

#[inline]
unsafe fn poll_without_callbacks(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Option<Timeout>,
    real: impl Fn() -> c_int,
) -> c_int {
    let offset = std::mem::offset_of!(pollfd, revents);
    let results = entries.cast::<u8>().wrapping_add(offset);
    let concerns_us = table::highest_known() >= 0
        && !entries.is_null()
        && count <= c_int::MAX as nfds_t
        && can_read(entries, count.min(1) as usize)
        // SAFETY: only the results are touched, which are the call's to write.
        && unsafe { can_write(results, (count as usize * size_of::<pollfd>()).saturating_sub(offset)) };
    let Some(mut timeout) = timeout.filter(|_| concerns_us) else {
        return real();
    };
    // SAFETY: the program passes `count` entries. Cells let the kernel's call write them too.
    let mut entries =
        unsafe { slice::from_raw_parts(entries.cast::<Cell<pollfd>>(), count as usize) };
    to_c(call::poll::run(&mut entries, &mut timeout, || {
        from_c(real())
    }))
}

#[inline]
pub unsafe fn pselect(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: &mut Option<Timeout>,
    real: impl Fn() -> c_int,
) -> c_int {
    let is_usable = || {
        (0..=libc::FD_SETSIZE as c_int).contains(&count)
            && sets.iter().all(|set| {
                set.is_null() || can_read(set.cast::<u64>(), (count as usize).div_ceil(64))
            })
    };
    // SAFETY: the arguments are the program's.
    unsafe {
        match timeout.as_mut().filter(|_| has_callbacks() && is_usable()) {
            Some(timeout) => {
                timeout.start();
                vma::waits::select(count, sets, *timeout, |timeout, real| {
                    pselect_without_callbacks(count, sets, &mut Some(timeout), real)
                })
            }
            None => pselect_without_callbacks(count, sets, timeout, real),
        }
    }
}

unsafe fn pselect_without_callbacks(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: &mut Option<Timeout>,
    real: impl Fn() -> c_int,
) -> c_int {
    let (Ok(count), Some(timeout)) = (usize::try_from(count), timeout) else {
        return real();
    };
    if sets
        .iter()
        .any(|set| count > 0 && is_bad(set.cast::<u64>()))
    {
        return real();
    }
    // SAFETY: the program passes sets of `count` bits.
    let mut selection = Selection::new(unsafe { FdSets::new(count, sets.map(<*mut _>::cast)) });
    to_c(call::poll::run(&mut selection, timeout, || from_c(real())))
}

pub unsafe fn select(
    count: c_int,
    sets: [*mut fd_set; 3],
    limit: *mut timeval,
    real: impl Fn() -> c_int,
) -> c_int {
    if is_bad(limit) {
        return real();
    }
    let duration = |limit: &timeval| {
        let seconds = Duration::from_secs(limit.tv_sec.try_into().ok()?);
        seconds.checked_add(Duration::from_micros(limit.tv_usec.try_into().ok()?))
    };
    // SAFETY: the program passes a limit or null.
    let mut timeout = match unsafe { limit.as_ref() } {
        Some(limit) => duration(limit).map(|limit| Timeout::new(Some(limit), None)),
        None => Some(Timeout::new(None, None)),
    };
    let by_kernel = Cell::new(false);
    let call = || {
        by_kernel.set(true);
        real()
    };
    // SAFETY: the arguments are the program's.
    let returned = unsafe { pselect(count, sets, &mut timeout, call) };
    if let Some(left) = timeout
        .filter(|_| !by_kernel.get())
        .and_then(|timeout| timeout.remaining())
    {
        let (tv_sec, tv_usec) = (left.as_secs() as _, left.subsec_micros().into());
        // SAFETY: it is the call's to write.
        unsafe { can_write(limit, 1).then(|| *limit = timeval { tv_sec, tv_usec }) };
    }
    returned
}

pub fn epoll_create(real: impl Fn() -> c_int) -> c_int {
    then_note(
        crate::guest::with_descriptor(real),
        call::lifecycle::set_created,
    )
}

#[inline]
pub unsafe fn epoll_control(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *const epoll_event,
    real: impl Fn() -> c_int,
) -> c_int {
    if !table::is_known(fd) {
        return real();
    }
    // SAFETY: the program passes an event or null, except that a deletion may pass anything.
    let event = (operation != libc::EPOLL_CTL_DEL && !is_bad(event))
        .then(|| unsafe { event.as_ref() }.copied())
        .flatten();
    let call = || from_c(real()).map(drop);
    let outcome = HookGuard::enter()
        .map(|guard| epoll::control::run(&guard, [set, fd], operation, event, call));
    outcome.map_or_else(real, |outcome| to_c(outcome.map(|()| 0)))
}

#[inline]
pub unsafe fn epoll_wait(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: Option<Timeout>,
    real: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        match timeout {
            Some(timeout) if has_callbacks() => {
                vma::waits::epoll_wait(set, events, count, timeout, |timeout, real| {
                    epoll_wait_without_callbacks(set, events, count, Some(timeout), real)
                })
            }
            _ => epoll_wait_without_callbacks(set, events, count, timeout, real),
        }
    }
}

// Inlined, its frame would be on the program's stack twice under a callback.
#[inline(never)]
unsafe fn epoll_wait_without_callbacks(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: Option<Timeout>,
    real: impl Fn() -> c_int,
) -> c_int {
    let is_valid =
        !events.is_null() && (1..=c_int::MAX / size_of::<epoll_event>() as c_int).contains(&count);
    let Some(mut timeout) = timeout.filter(|_| is_valid && table::is_known(set)) else {
        return real();
    };
    // SAFETY: the array is this call's to write.
    if !unsafe { can_write(events, 1) } {
        return to_c(Err(Errno::FAULT));
    }
    // SAFETY: the program passes room for `count` events.
    let events = unsafe { UserEvents::new(ptr::slice_from_raw_parts_mut(events, count as usize)) };
    to_c(epoll::wait::run(set, events, &mut timeout, || {
        from_c(real())
    }))
}
