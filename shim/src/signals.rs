//! Installing signal handlers, with the relay in front.
//!
//! libc is given the relay in the handler's place, so that the handler is never installed bare.
//! Another library that wraps these calls may chain or call what it is given. It gets the program's
//! own handler, and the relay goes in afterwards.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves,
//! and `next` must name a function with that call's signature.

use std::ffi::{c_int, c_void};
use std::mem::transmute;

use libc::{sigaction, sighandler_t};
use sockaccel_core::sys::fault_guard;
use sockaccel_core::sys::signal::{self, ProgramHandler, SignalSet};

use crate::hook::Next;

type SetAction = unsafe extern "C-unwind" fn(c_int, *const sigaction, *mut sigaction) -> c_int;
type SetHandler = unsafe extern "C-unwind" fn(c_int, sighandler_t) -> sighandler_t;

fn is_libc(next_sigaction: &Next) -> bool {
    unsafe extern "C" {
        /// libc's other name for it.
        fn __sigaction();
    }
    next_sigaction.address() == __sigaction as *mut c_void
}

pub unsafe fn set_action(
    next: &Next,
    number: c_int,
    new: *const sigaction,
    old: *mut sigaction,
    real: impl Fn() -> c_int,
) -> c_int {
    let previous = ProgramHandler::of(number);
    // SAFETY: the program passes an action or null.
    let relayed = (unsafe { new.as_ref() }.filter(|_| is_libc(next))).and_then(|new| {
        let wants_info = new.sa_flags & libc::SA_SIGINFO != 0;
        Some(sigaction {
            sa_sigaction: signal::stand_in(number, new.sa_sigaction, wants_info)?,
            ..*new
        })
    });
    // SAFETY: this is the program's call, with another handler.
    let returned = relayed.map_or_else(real, |relayed| unsafe {
        transmute::<*mut c_void, SetAction>(next.address())(number, &relayed, old)
    });
    if returned == 0 {
        // SAFETY: libc has just written it, unless it is null.
        if let Some(old) = unsafe { old.as_mut() } {
            let relayed = (previous.disguise(old.sa_sigaction), old.sa_flags);
            (old.sa_sigaction, old.sa_flags) =
                fault_guard::disguise(number, old.sa_sigaction).unwrap_or(relayed);
        }
        if !new.is_null() {
            fault_guard::intercept(number);
        }
        if !new.is_null() && !is_libc(next) {
            signal::intercept(number);
        }
    }
    returned
}

pub unsafe fn set_handler(
    [next_sigaction, next]: [&Next; 2],
    number: c_int,
    handler: sighandler_t,
    real: impl Fn() -> sighandler_t,
) -> sighandler_t {
    let (previous, is_direct) = (ProgramHandler::of(number), is_libc(next_sigaction));
    let relay = is_direct.then(|| signal::stand_in(number, handler, false));
    // SAFETY: this is the program's call, with another handler.
    let returned = relay.flatten().map_or_else(real, |relay| unsafe {
        transmute::<*mut c_void, SetHandler>(next.address())(number, relay)
    });
    if returned != libc::SIG_ERR && !is_direct {
        signal::intercept(number);
    }
    let disguised = fault_guard::disguise(number, returned);
    fault_guard::intercept(number);
    disguised.map_or(previous.disguise(returned), |(handler, _)| handler)
}

#[inline]
pub(crate) fn blocks_faults(how: c_int, new: *const SignalSet) -> bool {
    // SAFETY: it can be read.
    let read = || fault_guard::can_read(new, 1).then(|| unsafe { new.read_unaligned() });
    fault_guard::is_blocked_by(how, read)
}

pub fn set_mask(real: impl Fn() -> c_int) -> c_int {
    let returned = real();
    fault_guard::doubt();
    returned
}
