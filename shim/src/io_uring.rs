//! io_uring, through `syscall` and through liburing.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the call that it serves.

use std::ffi::{c_int, c_uint, c_void};
use std::slice;

use linux_raw_sys::io_uring::io_uring_register_op::*;
use linux_raw_sys::io_uring::{IORING_ENTER_REGISTERED_RING, io_uring_files_update};
use sockaccel_core::call::io_uring;
use sockaccel_core::fd::table;
use sockaccel_core::socket::ban::IoUringUse;
use sockaccel_core::sys::fault_guard::can_read;
use sockaccel_core::sys::submission_queue::{Interface, Parameters};

use crate::abi::{note, then_note};
use crate::hook::LateNext;

/// The start of `struct io_uring`, as it has been since liburing 2.1. Inline functions in every
/// program that uses it fix the layout.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ring {
    _submissions: [u32; 17],
    /// How many requests have been prepared.
    tail: u32,
    _completions: [u64; 15],
    flags: u32,
    fd: c_int,
    features: u32,
}

/// Without a descriptor of ours, a fault is not caught.
fn is_readable<T>(start: *const T, count: usize) -> bool {
    table::highest_known() >= 0 && !start.is_null() && can_read(start, count)
}

unsafe fn read<T>(pointer: *const T) -> Option<T> {
    // SAFETY: it can be read, and the types here are made of integers.
    is_readable(pointer, 1).then(|| unsafe { pointer.read_unaligned() })
}

pub unsafe fn set_up(parameters: *const Parameters, real: impl Fn() -> c_int) -> c_int {
    then_note(real(), |guard, fd| {
        // SAFETY: the kernel has just written them.
        let made = || Some((fd, unsafe { parameters.read_unaligned() }));
        io_uring::setting_up(guard, Interface::SystemCalls, made)
    })
}

pub unsafe fn set_up_ring(
    next: &LateNext,
    ring: *const Ring,
    parameters: *const Parameters,
    real: impl Fn() -> c_int,
) -> c_int {
    // The loader's lock must not be taken under ours.
    next.address();
    let mut returned = 0;
    let make = || {
        returned = real();
        // SAFETY: liburing has just filled both in. An older one's ring may end sooner.
        let (parameters, ring) = (returned == 0)
            .then(|| unsafe { (parameters.read(), can_read(ring, 1).then(|| ring.read())) })?;
        let expected = (parameters.flags, parameters.features);
        let ring = ring.filter(|ring| (ring.flags, ring.features) == expected);
        Some((ring.map_or(-1, |ring| ring.fd), parameters))
    };
    match note(|guard| io_uring::setting_up(guard, Interface::Liburing, make)) {
        Some(()) => returned,
        None => real(),
    }
}

pub unsafe fn close_ring(next: &LateNext, ring: *const Ring, real: impl Fn()) {
    next.address();
    // SAFETY: the program passes its ring.
    let fd = unsafe { read(ring) }.map(|ring| ring.fd);
    (fd.and_then(|fd| note(|guard| io_uring::closing(guard, fd, &real)))).unwrap_or_else(real);
}

pub fn enter(fd: c_int, requests: u32, flags: u32, real: impl Fn() -> c_int) -> c_int {
    if requests > 0 {
        let fd = (flags & IORING_ENTER_REGISTERED_RING == 0).then_some(fd);
        note(|guard| io_uring::submitting(guard, fd, None));
    }
    real()
}

pub unsafe fn submit(ring: *const Ring, real: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program passes its ring.
    let (fd, tail) = unsafe { read(ring) }.map(|it| (it.fd, it.tail)).unzip();
    note(|guard| io_uring::submitting(guard, fd, tail));
    crate::cancellation::as_the_program_chose(&real)
}

/// For a registration after which we cannot tell what requests will do.
pub fn escape(real: impl Fn() -> c_int) -> c_int {
    note(|guard| io_uring::give_all_back(guard, IoUringUse::Registration));
    real()
}

pub unsafe fn register_files(
    files: *const c_int,
    count: c_uint,
    real: impl Fn() -> c_int,
) -> c_int {
    if !is_readable(files, count as usize) || !files.is_aligned() {
        return escape(real);
    }
    // SAFETY: the program passes `count` numbers.
    let files = unsafe { slice::from_raw_parts(files, count as usize) };
    note(|guard| io_uring::registering(guard, files));
    real()
}

pub unsafe fn register(
    operation: c_uint,
    argument: *const c_void,
    count: c_uint,
    real: impl Fn() -> c_int,
) -> c_int {
    let is = |known| operation & !(IORING_REGISTER_USE_REGISTERED_RING as u32) == known as u32;
    // SAFETY: the operation says what the argument is.
    unsafe {
        if is(IORING_REGISTER_FILES) {
            register_files(argument.cast(), count, real)
        } else if is(IORING_REGISTER_FILES_UPDATE) {
            let update = read(argument.cast::<io_uring_files_update>());
            register_files(update.map_or(0, |it| it.fds) as *const _, count, real)
        } else if is(IORING_REGISTER_FILES2)
            || is(IORING_REGISTER_FILES_UPDATE2)
            || is(IORING_REGISTER_RESIZE_RINGS)
        {
            escape(real)
        } else {
            real()
        }
    }
}
