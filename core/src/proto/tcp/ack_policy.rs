//! When to acknowledge: late where a reply will carry the ACK, and never later than Linux.

use super::Micros;
use super::rtt::SHORTEST_TIMEOUT;
use super::time::MILLISECOND;
use super::timers::{Timer, Timers};

const DELAY: Micros = 40 * MILLISECOND;
/// How many segments get an ACK each while the peer's congestion window may be small.
const QUICK_ACKS: u8 = 16;

/// What a segment's size says about the sender.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    /// Short or pushed: the sender may be waiting for the ACK.
    Tail,
    Full,
    /// Several segments' worth.
    Merged,
}

#[derive(Debug)]
pub(super) struct AckPolicy {
    is_due: bool,
    is_delayed: bool,
    /// The program answers what it receives.
    is_ping_pong: bool,
    quick_acks: u8,
    data_arrived_at: Option<Micros>,
}

impl AckPolicy {
    pub fn new(is_due: bool) -> Self {
        Self {
            is_due,
            is_delayed: false,
            is_ping_pong: false,
            quick_acks: QUICK_ACKS,
            data_arrived_at: None,
        }
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    #[inline(always)]
    pub fn demand(&mut self) {
        self.is_due = true;
    }

    /// Makes a delayed ACK due.
    pub fn hasten(&mut self) {
        self.is_due |= self.is_delayed;
    }

    /// Delaying has not paid, or the peer is repairing a loss.
    pub fn stop_delaying(&mut self) {
        self.hasten();
        (self.is_ping_pong, self.quick_acks) = (false, QUICK_ACKS);
    }

    #[inline(always)]
    pub fn on_data_in_order(&mut self, load: Load, timers: &mut Timers, now: Micros) {
        if !self.has_data_arrived_within(SHORTEST_TIMEOUT, now) {
            self.quick_acks = QUICK_ACKS;
        }
        self.data_arrived_at = Some(now);
        let is_awaited = !self.is_ping_pong && (load == Load::Tail || self.quick_acks > 0);
        if is_awaited || self.is_delayed || load == Load::Merged {
            self.quick_acks = self.quick_acks.saturating_sub(1);
            self.is_due = true;
        } else {
            self.is_delayed = true;
            timers.start(Timer::DelayedAck, now, DELAY);
        }
    }

    #[inline(always)]
    pub fn on_data_sent(&mut self, now: Micros) {
        self.is_ping_pong |= self.has_data_arrived_within(DELAY, now);
    }

    #[inline(always)]
    pub fn on_ack_sent(&mut self, timers: &mut Timers) {
        (self.is_due, self.is_delayed) = (false, false);
        timers.stop(Timer::DelayedAck);
    }

    #[inline(always)]
    fn has_data_arrived_within(&self, time: Micros, now: Micros) -> bool {
        (self.data_arrived_at).is_some_and(|at| now.saturating_sub(at) < time)
    }
}
