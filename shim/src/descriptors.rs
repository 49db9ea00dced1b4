//! Duplicating, closing and handing over descriptors, with our own kept out of the way.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_long, c_uint};

use sockaccel_core::call::control::Change;
use sockaccel_core::call::descriptors;
use sockaccel_core::fd::table;
use sockaccel_core::ring::nic;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::hook_guard::{HookGuard, errno, is_vfork_child};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::poll::pthread_testcancel;
use sockaccel_core::sys::private_fd::{self, Registry};
use sockaccel_core::sys::{Errno, Result, side_stack};

use crate::abi::read;
use crate::abi::{from_c, note, then_note, to_c};
use crate::guest::{with_descriptor, with_room};
use crate::sockets;

/// To the program, our descriptors are not open.
#[inline]
fn is_private(fd: c_int) -> bool {
    private_fd::may_be_private(fd) && note(|_| private_fd::is_private(fd)) == Some(true)
}

/// Whether it is a socket or epoll set that we know, or could be one of our own. Takes no lock.
#[inline]
pub fn may_be_ours(fd: c_int) -> bool {
    table::is_known(fd) || private_fd::may_be_private(fd)
}

pub fn hand_over<R>(fd: c_int, reason: Reason, cause: &'static str, real: impl Fn() -> R) -> R {
    if let Some(guard) = table::is_known(fd)
        .then(HookGuard::enter_anywhere)
        .flatten()
    {
        side_stack::run(&guard, || descriptors::hand_over(&guard, fd, reason, cause));
    }
    real()
}

pub fn use_through_stdio<R>(fd: c_int, name: &'static str, real: impl Fn() -> R) -> R {
    hand_over(fd, Reason::Stdio, name, real)
}

/// libc's AIO threads call the kernel directly.
pub unsafe fn use_through_aio(
    requests: *const *mut libc::aiocb,
    count: c_int,
    real: impl Fn() -> c_int,
) -> c_int {
    for index in 0..count {
        // SAFETY: the program passes `count` pointers, each to a request or null.
        if let Some(request) = unsafe { (*requests.offset(index as isize)).as_ref() } {
            hand_over(request.aio_fildes, Reason::UnservedCall, "POSIX AIO", || ());
        }
    }
    real()
}

/// libaio submits through `syscall`. The kernel then reads, writes or polls by itself.
pub unsafe fn use_through_kernel_aio(
    requests: *const *const libc::iocb,
    count: c_long,
    real: impl Fn() -> c_long,
) -> c_long {
    // SAFETY: the program passes `count` pointers, each to a request.
    let request = |index| unsafe { read(read(requests.wrapping_offset(index))??)? };
    for request in (0..count as isize).map_while(request) {
        hand_over(
            request.aio_fildes as c_int,
            Reason::IoUring,
            "io_submit",
            || (),
        );
    }
    real()
}

pub fn pass_to_program<R>(fd: c_int, way: &'static str, real: impl Fn() -> R) -> R {
    hand_over(fd, Reason::HandedOver, way, real)
}

/// The child of a vfork keeps no books, so what it prepares for its exec is handed over at once.
pub fn keep_across_exec(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    if let Some(guard) = (table::is_known(fd) && is_vfork_child())
        .then(HookGuard::enter_anywhere)
        .flatten()
    {
        side_stack::run(&guard, || descriptors::keeping_after_vfork(&guard, fd));
    }
    real()
}

pub fn fcntl(fd: c_int, command: c_int, argument: c_long, real: impl Fn() -> c_int) -> c_int {
    let has = |flag: c_int| argument as c_int & flag != 0;
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, || with_descriptor(&real)),
        _ if is_private(fd) => to_c(Err(Errno::BADF)),
        _ if !table::is_known(fd) => real(),
        libc::F_SETFL if has(libc::O_ASYNC) => {
            sockets::change(fd, (Change::Delivery, "O_ASYNC"), real)
        }
        libc::F_SETFL => sockets::change(fd, (Change::Blocking, "O_NONBLOCK"), real),
        libc::F_SETFD if !has(libc::FD_CLOEXEC) => keep_across_exec(fd, real),
        _ => real(),
    }
}

/// A call that gives out a number, which may be that of a socket closed behind our back.
pub fn open(real: impl Fn() -> c_int) -> c_int {
    let fd = with_descriptor(real);
    note_opened(fd);
    fd
}

pub fn note_opened(fd: c_int) {
    if table::is_known(fd) || private_fd::may_be_in_the_way(fd) {
        note(|guard| descriptors::given_out(guard, fd));
    }
}

pub unsafe fn open_pair(ends: *const [c_int; 2], real: impl Fn() -> c_int) -> c_int {
    let returned = with_descriptor(real);
    if returned == 0 {
        // SAFETY: the kernel has just written them.
        unsafe { ends.read_unaligned() }
            .into_iter()
            .for_each(note_opened);
    }
    returned
}

pub fn open_stream(real: impl Fn() -> *mut libc::FILE) -> *mut libc::FILE {
    let stream = with_room(real, |stream| stream.is_null() && errno() == libc::EMFILE);
    // SAFETY: it is called only for a stream that libc has just opened.
    let descriptor = |_: &_| unsafe { libc::fileno(stream) };
    if !stream.is_null()
        && let Some(fd) = note(descriptor)
    {
        note_opened(fd);
    }
    stream
}

pub fn duplicate(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    if is_private(fd) {
        return to_c(Err(Errno::BADF));
    }
    if is_vfork_child() {
        return pass_to_program(fd, "vfork", real);
    }
    then_note(real(), |guard, copy| {
        descriptors::duplicated(guard, fd, copy)
    })
}

pub fn duplicate_onto(fd: c_int, copy: c_int, flags: c_int, real: impl Fn() -> c_int) -> c_int {
    let concerns_us = may_be_ours(copy);
    if is_private(fd) {
        return to_c(Err(Errno::BADF));
    }
    if fd == copy || flags & !libc::O_CLOEXEC != 0 || concerns_us && !KernelSocket(fd).is_open() {
        return real();
    }
    let Some(guard) = concerns_us.then(HookGuard::enter).flatten() else {
        return duplicate(fd, real);
    };
    // Closing a socket can linger, and we cannot take a number that is open.
    let is_programs =
        table::is_known(copy) && !private_fd::is_private(copy) && KernelSocket(copy).is_open();
    let survivor = side_stack::run(&guard, || descriptors::closing(&guard, copy));
    // Held until the number is the program's, so that we do not take it again.
    let mut registry = (!is_programs).then(Registry::lock);
    registry
        .iter_mut()
        .for_each(|registry| registry.vacate(copy));
    let result = from_c(real());
    drop(registry);
    side_stack::run(&guard, || {
        if let Some(survivor) = survivor {
            survivor.closed(&guard);
        }
        if result.is_ok() {
            descriptors::duplicated(&guard, fd, copy);
        }
    });
    drop(guard);
    to_c(result)
}

#[inline]
pub fn close(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    if !table::is_known(fd) {
        return if is_private(fd) {
            to_c(Err(Errno::BADF))
        } else {
            real()
        };
    }
    let survivor = note(|guard| {
        // A cancellation in the real call would leave the socket open and forgotten.
        pthread_testcancel();
        descriptors::closing(guard, fd)
    })
    .flatten();
    let returned = real();
    if let Some(survivor) = survivor {
        note(|guard| survivor.closed(guard));
    }
    returned
}

pub unsafe fn close_stream(stream: *mut libc::FILE, real: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program passes an open stream. One without a descriptor sets errno.
    let fd = (table::highest_known() >= 0).then(|| note(|_| unsafe { libc::fileno(stream) }));
    match fd.flatten().filter(|&fd| table::is_known(fd)) {
        Some(fd) => close(fd, real),
        None => real(),
    }
}

pub fn close_range(first: c_uint, last: c_uint, flags: c_int, real: impl Fn() -> c_int) -> c_int {
    let closes_now = first <= last && flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0;
    // Our thread would keep the old table, and with it every descriptor. An empty range unshares.
    if first <= last && flags as c_uint & libc::CLOSE_RANGE_UNSHARE != 0 {
        // SAFETY: it closes nothing.
        let unshare =
            || unsafe { libc::syscall(libc::SYS_close_range, c_int::MAX, c_int::MAX, flags) };
        note(|guard| sockaccel_core::call::guest::without_thread(guard, unshare));
    }
    let flags = if closes_now { 0 } else { flags };
    let close = |first: c_int, last: c_int| {
        // SAFETY: the program asked for these to be closed.
        from_c(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
    };
    let [first, last] = [first, last].map(|fd| c_int::try_from(fd).unwrap_or(c_int::MAX));
    let closed = closes_now.then(|| note(|guard| close_around_ours(guard, first, last, close)));
    closed.flatten().map_or_else(
        || private_fd::sparing_inherited(real),
        |closed| to_c(closed.map(|()| 0)),
    )
}

pub fn close_from(first: c_int, real: impl Fn()) {
    let close = |first: c_int, last: c_int| {
        // SAFETY: the program asked for these to be closed.
        unsafe {
            if last == c_int::MAX {
                crate::table::closefrom(first);
            } else if libc::syscall(libc::SYS_close_range, first, last, 0) != 0 {
                // Kernels before 5.9 close one at a time.
                (first..=last).for_each(|fd| _ = libc::syscall(libc::SYS_close, fd));
            }
        }
        Ok(())
    };
    if note(|guard| close_around_ours(guard, first.max(0), c_int::MAX, close)).is_none() {
        real();
    }
}

/// Passes each stretch between our own descriptors to `close`.
fn close_around_ours(
    guard: &HookGuard,
    first: c_int,
    last: c_int,
    close: impl Fn(c_int, c_int) -> Result<()>,
) -> Result<()> {
    // An empty stretch shows whether the kernel has the call, before the books say "closed".
    close(c_int::MAX - 1, c_int::MAX - 1)?;
    let known =
        Vec::from_iter(table::known_within(first..=last).filter(|&fd| !private_fd::is_private(fd)));
    let survivors = Vec::from_iter(
        known
            .iter()
            .filter_map(|&fd| descriptors::closing(guard, fd)),
    );
    // These can linger, so no lock is held.
    known.iter().try_for_each(|&fd| close(fd, fd))?;
    let devices = nic::hold_devices();
    let registry = Registry::lock();
    let mut from = first;
    // Another thread may have been given those numbers since.
    for spared in BTreeSet::from_iter(registry.within(first..=last).chain(known)) {
        if from < spared {
            close(from, spared - 1)?;
        }
        from = spared + 1;
    }
    if from <= last {
        close(from, last)?;
    }
    drop((registry, devices));
    survivors
        .into_iter()
        .for_each(|survivor| survivor.closed(guard));
    Ok(())
}

/// The mkstemp family. A second try needs the template that the first has filled in.
pub unsafe fn open_temporary(
    name: *mut libc::c_char,
    suffix: c_int,
    real: impl Fn() -> c_int,
) -> c_int {
    const PLACES: usize = 6;
    let has_tried = std::cell::Cell::new(false);
    open(|| {
        if has_tried.replace(true) {
            // SAFETY: libc has checked the template before it failed with EMFILE.
            unsafe {
                name.add(libc::strlen(name) - suffix as usize - PLACES)
                    .write_bytes(b'X', PLACES)
            };
        }
        real()
    })
}
