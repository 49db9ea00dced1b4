//! Sharing the core while spinning.
//!
//! Where the partner waits for this very core, a yield reaches it at a fraction of the cost of
//! sleeping and being woken. But a thread that has yielded to a CPU-bound job cannot be woken.

use std::cell::Cell;
use std::time::Duration;

use crate::config::Spin;
use crate::sys::clock::Moment;
use crate::sys::thread;

/// How often a spin offers its core, while nobody has been taking it.
const OFFER_GAP: Duration = Duration::from_micros(16);
/// While others do take it, that is checked after this many yields.
const YIELDS_PER_CHECK: u64 = 16;
/// Of the time that a yield takes, this much counts as spinning.
const OWN_SHARE: Duration = Duration::from_micros(4);
/// Whoever keeps the core for this long is not waiting for anything.
const LONGEST_TURN: Duration = Duration::from_micros(500);
/// Offers then pause until the clock shows a multiple of this and the backoff. Linux lets a thread
/// that yields wait for all who sleep instead, so a crowd has to take up yielding at one moment.
const SHORTEST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_BACKOFF: u32 = 32;

#[derive(Clone, Copy)]
struct State {
    is_crowded: bool,
    /// Since `switches` was read.
    yields: u64,
    switches: u64,
    backoff: u32,
    withheld_until: Option<Moment>,
}

pub struct YieldPolicy(Cell<State>);

impl YieldPolicy {
    pub const fn new() -> Self {
        Self(Cell::new(State {
            is_crowded: false,
            yields: 0,
            switches: 0,
            backoff: 1,
            withheld_until: None,
        }))
    }

    /// Whether other threads have been taking the core when offered, so that a spin would hold them up.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.0.get().is_crowded
    }

    /// How long a spin runs before it next offers the core.
    #[inline]
    pub fn gap(&self, spin: Spin) -> Duration {
        match spin {
            Spin::Adaptive(_) if self.is_crowded() => Duration::ZERO,
            Spin::Adaptive(_) => OFFER_GAP,
            _ => Duration::MAX,
        }
    }

    /// Says whether a pause in the offers has just ended. If so, the next comes at once.
    #[inline]
    pub fn resume_offers(&self, now: Moment) -> bool {
        let mut state = self.0.get();
        let ended = state.withheld_until.take_if(|until| now >= *until);
        if ended.is_some() {
            (state.is_crowded, state.yields) = (true, 0);
            state.switches = thread::involuntary_switches();
            self.0.set(state);
        }
        ended.is_some()
    }

    /// Returns the time that went to other threads which also take short turns.
    pub fn offer_core(&self, now: Moment) -> Duration {
        let mut state = self.0.get();
        state.withheld_until.take_if(|until| now >= *until);
        if state.withheld_until.is_some() {
            return Duration::ZERO;
        }
        rustix::thread::sched_yield();
        let away = now.elapsed();
        state.yields += 1;
        if away > LONGEST_TURN {
            state.withheld_until =
                Some((now + away).next_multiple_of(state.backoff * SHORTEST_PAUSE));
            (state.is_crowded, state.backoff) = (false, LONGEST_BACKOFF.min(2 * state.backoff));
        } else if !state.is_crowded || state.yields >= YIELDS_PER_CHECK {
            if state.is_crowded {
                state.backoff = state.backoff.div_ceil(2);
            }
            let switches = thread::involuntary_switches();
            state.is_crowded = 2 * switches.saturating_sub(state.switches) >= state.yields;
            (state.yields, state.switches) = (0, switches);
        }
        self.0.set(state);
        match state.is_crowded {
            true => away.saturating_sub(OWN_SHARE),
            false => Duration::ZERO,
        }
    }
}
