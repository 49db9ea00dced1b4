//! Keeping a main thread from waiting in the close of a client's descriptor.
//!
//! The last close of a TCP socket lingers for as long as its SO_LINGER says, unless a signal is
//! pending. That close can hide in a receive, or in the close of a socket in whose queue it lies.

use std::{io, ptr};

const PERIOD_MICROSECONDS: libc::suseconds_t = 10_000;

/// While it lasts, SIGALRM keeps coming. Linux gives it to the main thread if it can.
pub struct Alarm(());

impl Alarm {
    pub fn install_handler() -> io::Result<()> {
        // SAFETY: the handler does nothing.
        unsafe { signal_hook::low_level::register(libc::SIGALRM, || {}) }.map(drop)
    }

    pub fn start() -> Self {
        set_period(PERIOD_MICROSECONDS);
        Self(())
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        set_period(0);
    }
}

fn set_period(tv_usec: libc::suseconds_t) {
    let period = libc::timeval { tv_sec: 0, tv_usec };
    let timer = libc::itimerval {
        it_interval: period,
        it_value: period,
    };
    // SAFETY: the old value is not asked for.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut()) };
}
