//! The timestamp option's clock and echo, and protection against wrapped sequences (RFC 7323).

use super::time::MILLISECOND;
use super::{Header, Micros, Timestamps};

/// A clock of milliseconds passes half of its range soon after this.
const ECHO_LIFETIME: Micros = 24 * 24 * 3600 * 1000 * MILLISECOND;

#[derive(Debug)]
pub(super) struct TimestampClock {
    /// What the clock read at `started_at`, or `None` if timestamps are off.
    origin: Option<u32>,
    started_at: Micros,
    /// The peer's value that we echo. The kernel does not tell it, so it is unknown at first.
    recent: Option<u32>,
    learnt_at: Micros,
}

impl TimestampClock {
    pub fn new(origin: Option<u32>, now: Micros) -> Self {
        Self {
            origin,
            started_at: now,
            recent: None,
            learnt_at: now,
        }
    }

    #[inline(always)]
    pub fn read(&self, now: Micros) -> Option<u32> {
        let ticks = now.saturating_sub(self.started_at) / MILLISECOND;
        Some(self.origin?.wrapping_add(ticks as u32))
    }

    #[inline(always)]
    pub fn stamp(&self, now: Micros) -> Option<Timestamps> {
        let echo = self.recent.unwrap_or(0);
        self.read(now).map(|value| Timestamps { value, echo })
    }

    /// Like Linux, this forgives one tick.
    #[inline(always)]
    pub fn is_stale(&self, header: &Header) -> bool {
        self.age(header) > 1
    }

    #[inline(always)]
    pub fn has_echo(&self) -> bool {
        self.recent.is_some()
    }

    #[inline(always)]
    pub fn learn(&mut self, header: &Header, now: Micros) {
        if let Some(timestamps) = header.timestamps
            && self.origin.is_some()
            && self.age(header) <= 0
        {
            (self.recent, self.learnt_at) = (Some(timestamps.value), now);
        }
    }

    pub fn forget_outdated_echo(&mut self, now: Micros) {
        (self.recent).take_if(|_| now.saturating_sub(self.learnt_at) >= ECHO_LIFETIME);
    }

    /// The time since we sent the value that the header echoes, to the next tick.
    pub fn round_trip(&self, header: &Header, now: Micros) -> Option<Micros> {
        let echo = header.timestamps?.echo;
        let elapsed = Micros::from(self.read(now)?.wrapping_sub(echo)) * MILLISECOND;
        let is_ours = echo != 0 && elapsed <= now.saturating_sub(self.started_at);
        is_ours.then_some(elapsed.max(MILLISECOND))
    }

    #[inline(always)]
    fn age(&self, header: &Header) -> i32 {
        match (self.recent, header.timestamps) {
            (Some(recent), Some(timestamps)) => recent.wrapping_sub(timestamps.value) as i32,
            _ => 0,
        }
    }
}
