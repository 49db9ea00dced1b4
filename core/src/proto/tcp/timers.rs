//! A connection's deadlines.

use super::Micros;

const NEVER: Micros = Micros::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) enum Timer {
    DelayedAck,
    Reordering,
    TailProbe,
    Retransmission,
    Persist,
    Cork,
    Keepalive,
    Idle,
}

#[derive(Debug)]
pub(super) struct Timers([Micros; Timer::Idle as usize + 1]);

impl Timers {
    pub fn new() -> Self {
        Self([NEVER; _])
    }

    #[inline(always)]
    pub fn start(&mut self, timer: Timer, now: Micros, delay: Micros) {
        self.0[timer as usize] = now.saturating_add(delay);
    }

    #[inline(always)]
    pub fn start_unless_running(&mut self, timer: Timer, now: Micros, delay: Micros) {
        if self.0[timer as usize] == NEVER {
            self.start(timer, now, delay);
        }
    }

    #[inline(always)]
    pub fn stop(&mut self, timer: Timer) {
        self.0[timer as usize] = NEVER;
    }

    pub fn is_running(&self, timer: Timer) -> bool {
        self.0[timer as usize] != NEVER
    }

    #[inline(always)]
    pub fn remaining(&self, timer: Timer, now: Micros) -> Micros {
        self.0[timer as usize].saturating_sub(now)
    }

    /// Stops the timer if its time has come.
    pub fn take_expired(&mut self, timer: Timer, now: Micros) -> bool {
        let deadline = self.0[timer as usize];
        let has_expired = deadline <= now && deadline != NEVER;
        if has_expired {
            self.stop(timer);
        }
        has_expired
    }

    #[inline(always)]
    pub fn earliest(&self) -> Option<Micros> {
        // An iterator's minimum is vectorised, at five times the cost.
        let [a, b, c, d, e, f, g, h] = self.0;
        Some(a.min(b).min(c).min(d).min(e).min(f).min(g).min(h)).filter(|&it| it != NEVER)
    }
}
