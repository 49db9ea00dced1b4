//! The time of day, and a steady clock. Both are libc's own: the program may have replaced the one
//! that std would call, and rustix's crash under valgrind.

use std::ffi::{c_int, c_void};
use std::ops::{Add, Sub};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

type ReadClock = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int;

static READ_CLOCK: AtomicPtr<c_void> = AtomicPtr::new(libc::clock_gettime as *mut c_void);

/// # Safety
/// `own` must be libc's clock_gettime.
pub unsafe fn read_by(own: *mut c_void) {
    READ_CLOCK.store(own, Relaxed);
}

/// In nanoseconds.
#[inline]
pub fn since_epoch() -> u64 {
    Moment::read(libc::CLOCK_REALTIME).nanoseconds
}

/// In microseconds, from some moment in the past.
#[inline]
pub fn monotonic() -> u64 {
    Moment::now().nanoseconds / 1000
}

/// The time that has passed since [`monotonic`] gave `reading`.
pub fn since(reading: u64) -> Duration {
    Duration::from_micros(monotonic().saturating_sub(reading))
}

/// A reading of the steady clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Moment {
    nanoseconds: u64,
}

impl Moment {
    #[inline]
    fn read(clock: libc::clockid_t) -> Self {
        let mut now = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: it is a clock_gettime, which writes one timespec.
        unsafe {
            std::mem::transmute::<*mut c_void, ReadClock>(READ_CLOCK.load(Relaxed))(clock, &mut now)
        };
        Self {
            nanoseconds: now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64,
        }
    }

    #[inline]
    pub fn now() -> Self {
        Self::read(libc::CLOCK_MONOTONIC)
    }

    /// That of the kernel's last tick, up to 10 ms ago. It is several times faster to read.
    #[inline]
    pub fn of_last_tick() -> Self {
        Self::read(libc::CLOCK_MONOTONIC_COARSE)
    }

    pub fn earlier_by(self, duration: Duration) -> Self {
        let nanoseconds = self.nanoseconds.saturating_sub(duration.as_nanos() as u64);
        Self { nanoseconds }
    }

    pub fn nanoseconds(self) -> u64 {
        self.nanoseconds
    }

    /// Every process that asks within the same `period` gets the same moment.
    pub fn next_multiple_of(self, period: Duration) -> Self {
        Self {
            nanoseconds: (self.nanoseconds).next_multiple_of(period.as_nanos() as u64),
        }
    }

    #[inline]
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        let later = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        Self {
            nanoseconds: self.nanoseconds.saturating_add(later),
        }
    }
}

impl Sub for Moment {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanoseconds.saturating_sub(earlier.nanoseconds))
    }
}

/// A reading of the processor's counter, which only puts events in order. The clock's would wait for
/// every cache miss before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cycle(pub u64);

impl Cycle {
    #[inline]
    pub fn now() -> Self {
        // SAFETY: it has no precondition.
        Self(unsafe { std::arch::x86_64::_rdtsc() })
    }

    /// No later load is made before it.
    #[inline]
    pub fn before_loads() -> Self {
        let now = Self::now();
        // SAFETY: it has no precondition.
        unsafe { std::arch::x86_64::_mm_lfence() };
        now
    }
}
