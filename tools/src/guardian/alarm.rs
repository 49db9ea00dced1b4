//! Keeping a thread that serves everyone from waiting in the close of a client's descriptor.
//!
//! The last close of a TCP socket lingers for as long as its SO_LINGER says, unless a signal is
//! pending. That close can hide in a receive, or in the close of a socket in whose queue it lies.

use std::io;
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

const PERIOD: Duration = Duration::from_millis(10);

/// While it lasts, SIGALRM keeps coming to the thread that started it.
pub struct Alarm {
    _timer: Timer,
}

impl Alarm {
    pub fn install_handler() -> io::Result<()> {
        // SAFETY: the handler does nothing.
        unsafe { signal_hook::low_level::register(libc::SIGALRM, || {}) }.map(drop)
    }

    pub fn start() -> Option<Self> {
        let event = SigEvent::new(SigevNotify::SigevThreadId {
            signal: Signal::SIGALRM,
            thread_id: rustix::thread::gettid().as_raw_pid(),
            si_value: 0,
        });
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).ok()?;
        (timer.set(
            Expiration::Interval(PERIOD.into()),
            TimerSetTimeFlags::empty(),
        ))
        .ok()?;
        Some(Self { _timer: timer })
    }
}
