//! Sharing the core while spinning.
//!
//! Where the partner waits for this very core, a yield reaches it at a fraction of the cost of
//! sleeping and being woken. But a thread that has yielded to a CPU-bound job cannot be woken.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::config::Spin;
use crate::sys::thread;

/// How often a spin offers its core, while nobody has been taking it.
const OFFER_GAP: Duration = Duration::from_micros(16);
/// While others do take it, that is checked after this many yields.
const YIELDS_PER_CHECK: u64 = 16;
/// Whoever keeps the core for this long is not waiting for anything.
const LONGEST_TURN: Duration = Duration::from_micros(500);
/// This many times the loss then passes before the next offer.
const GRUDGE: u32 = 64;

#[derive(Clone, Copy)]
struct Courtesy {
    is_crowded: bool,
    /// Since `switches` was read.
    yields: u64,
    switches: u64,
    withheld_until: Option<Instant>,
}

thread_local! {
    static COURTESY: Cell<Courtesy> = const {
        Cell::new(Courtesy { is_crowded: false, yields: 0, switches: 0, withheld_until: None })
    };
}

/// Whether other threads have been taking the core when offered, so that a spin would hold them up.
#[inline]
pub fn is_crowded() -> bool {
    COURTESY.get().is_crowded
}

/// How long a spin runs before it next offers the core.
#[inline]
pub fn gap(spin: Spin) -> Duration {
    match spin {
        Spin::Adaptive(_) if is_crowded() => Duration::ZERO,
        Spin::Adaptive(_) => OFFER_GAP,
        _ => Duration::MAX,
    }
}

/// Returns the time afterwards.
pub fn offer_core(now: Instant) -> Instant {
    let mut state = COURTESY.get();
    if state.withheld_until.is_some_and(|until| now < until) {
        return now;
    }
    rustix::thread::sched_yield();
    let after = Instant::now();
    state.yields += 1;
    if after - now > LONGEST_TURN {
        state.withheld_until = Some(after + GRUDGE * (after - now).min(8 * LONGEST_TURN));
        state.is_crowded = false;
    } else if !state.is_crowded || state.yields >= YIELDS_PER_CHECK {
        let switches = thread::involuntary_switches();
        state.is_crowded = 2 * switches.saturating_sub(state.switches) >= state.yields;
        (state.yields, state.switches) = (0, switches);
    }
    COURTESY.set(state);
    after
}
