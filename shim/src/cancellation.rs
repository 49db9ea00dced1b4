//! Threads that can be cancelled at any instruction, which no frame of ours would survive.
//!
//! A hook defers their cancellation to its own cancellation points and to its return. The functions
//! here run while it can still strike, so they must have nothing to drop.

use std::ffi::{c_int, c_void};

use sockaccel_core::sys::hook_guard;

use crate::hook::Next;

const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;

pub static SET_TYPE: Next = Next::new("pthread_setcanceltype\0");

/// # Safety
/// `previous` must be null or writable.
#[inline(always)]
unsafe fn set_type(kind: c_int, previous: *mut c_int) -> c_int {
    type Real = unsafe extern "C-unwind" fn(c_int, *mut c_int) -> c_int;
    // SAFETY: this is libc's signature, and the caller vouches for `previous`.
    unsafe { std::mem::transmute::<*mut c_void, Real>(SET_TYPE.address())(kind, previous) }
}

/// The one hook outside the table, since the table's hooks depend on it.
///
/// # Safety
/// `previous` must be null or writable.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_setcanceltype(kind: c_int, previous: *mut c_int) -> c_int {
    hook_guard::note_cancel_type(kind == ASYNCHRONOUS);
    // SAFETY: the argument is the program's.
    unsafe { set_type(kind, previous) }
}

#[inline(never)]
fn under_type<R: Copy>(kind: c_int, call: impl Fn() -> R + Copy) -> R {
    let mut previous = DEFERRED;
    // SAFETY: `previous` is writable.
    unsafe { set_type(kind, &mut previous) };
    let result = in_own_frame(call);
    // SAFETY: as above.
    unsafe { set_type(previous, &mut previous) };
    result
}

#[inline(never)]
fn in_own_frame<R>(call: impl Fn() -> R + Copy) -> R {
    call()
}

/// Runs a hook's handler.
#[inline(always)]
pub fn deferred<R: Copy>(handler: impl Fn() -> R + Copy) -> R {
    match hook_guard::is_cancelled_asynchronously() {
        true => under_type(DEFERRED, handler),
        false => in_own_frame(handler),
    }
}

/// Makes a real call that can block although it is no cancellation point.
pub fn as_the_program_chose<R: Copy>(real: impl Fn() -> R + Copy) -> R {
    match hook_guard::is_cancelled_asynchronously() && !hook_guard::is_inside() {
        true => under_type(ASYNCHRONOUS, real),
        false => real(),
    }
}
