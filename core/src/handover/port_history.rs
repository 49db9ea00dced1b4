//! When a connection within one host is worth pairing, judged by the earlier ones of its port.
//!
//! A handshake costs what about [`BREAK_EVEN`] calls on the ring save. An offer to a partner that
//! has had one costs [`OFFER_COST`]. So a short connection shakes hands only for those to come.

use std::time::Duration;

use crate::sys::clock::Moment;

/// In calls, as are the next two.
const BREAK_EVEN: u32 = 64;
pub const OFFER_COST: u32 = 32;
/// A connection that has made so many is busy, and may last through a handshake.
pub const BUSY: u32 = 16;
/// Moving this many bytes costs the kernel as much as a call does.
const BYTES_PER_CALL: u64 = 16 << 10;
/// One long connection must not hide many short ones.
const LONGEST_COUNTED: u32 = 2 * OFFER_COST;
/// A port is busy while so many busy connections come within the term of a meeting.
const BUSY_CONNECTIONS: u32 = 16;
const PERIOD: Duration = Duration::from_secs(1);
const GREATEST_RARITY: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct PortHistory {
    /// Four times the mean number of calls, weighted towards the latest connections.
    length: u32,
    /// The busy connections of the last period, and of the one that began at `since`.
    busy: [u32; 2],
    since: Moment,
    /// One short connection in two to this power may shake hands.
    rarity: u32,
}

impl Default for PortHistory {
    fn default() -> Self {
        Self {
            length: 4 * OFFER_COST,
            busy: [0; 2],
            since: Moment::default(),
            rarity: 0,
        }
    }
}

impl PortHistory {
    pub fn note_end(&mut self, calls: u32) {
        self.length = self.length - self.length / 4 + calls.min(LONGEST_COUNTED);
    }

    /// Whether a new connection is likely to repay an offer.
    pub fn expects_long(&self) -> bool {
        self.length >= 4 * OFFER_COST
    }

    pub fn note_busy(&mut self, now: Moment) {
        if now - self.since >= PERIOD {
            let last = self.busy[1] * u32::from(now - self.since < 2 * PERIOD);
            (self.busy, self.since) = ([last, 0], now);
        }
        self.busy[1] += 1;
    }

    pub fn is_busy(&self) -> bool {
        self.busy.iter().any(|&count| count >= BUSY_CONNECTIONS)
    }

    /// Says whether a busy connection that has moved so many `bytes` is to shake hands now. On a
    /// busy port it waits longer, since an offer may yet come.
    pub fn begin_handshake(&mut self, calls: u32, bytes: u64, client_port: u16) -> bool {
        let enough = BREAK_EVEN << u32::from(self.is_busy());
        u64::from(calls) + bytes / BYTES_PER_CALL >= enough.into()
            || self.draw_handshake(client_port)
    }

    /// For one that would not repay it. Until an offer is joined, each halves the next one's chance.
    /// Both ends draw by the client's port, so that they choose the same connections.
    fn draw_handshake(&mut self, client_port: u16) -> bool {
        let lot = u32::from(client_port)
            .wrapping_mul(0x9e37_79b1)
            .leading_zeros();
        let has_won = self.is_busy() && self.expects_long() && lot >= self.rarity;
        self.rarity = GREATEST_RARITY.min(self.rarity + u32::from(has_won));
        has_won
    }

    pub fn note_join(&mut self) {
        self.rarity = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ports that shake hands, of `count` busy connections that come `gap` milliseconds apart.
    fn handshakes(history: &mut PortHistory, count: u16, gap: u64) -> Vec<u16> {
        let shakes_hands = |&number: &u16| {
            history.note_busy(Moment::default() + Duration::from_millis(gap * u64::from(number)));
            history.draw_handshake(32768 + 2 * number)
        };
        (0..count).filter(shakes_hands).collect()
    }

    #[test]
    fn a_lone_connection_shakes_hands_once_it_has_cost_as_much() {
        let mut history = PortHistory::default();
        assert!(!history.begin_handshake(63, 1000, 1) && history.begin_handshake(64, 0, 1));
        assert!(history.begin_handshake(16, 1 << 20, 1));
    }

    #[test]
    fn occasional_short_connections_never_shake_hands() {
        assert_eq!(handshakes(&mut PortHistory::default(), 1000, 100), []);
    }

    #[test]
    fn connections_that_would_not_repay_an_offer_never_shake_hands() {
        let mut history = PortHistory::default();
        history.note_end(24);
        assert_eq!(handshakes(&mut history, 1000, 1), []);
    }

    #[test]
    fn handshakes_that_lead_to_no_offer_become_rare() {
        let mut history = PortHistory::default();
        let chosen = handshakes(&mut history, 10_000, 1);
        assert_eq!(chosen[0], 15);
        assert!((10..30).contains(&chosen.len()), "{chosen:?}");
        history.note_join();
        assert!(history.draw_handshake(40_001));
    }

    #[test]
    fn the_forecast_follows_the_latest_connections() {
        let mut history = PortHistory::default();
        let mut expects_long_after = |lengths: &[u32]| {
            lengths.iter().for_each(|&calls| history.note_end(calls));
            history.expects_long()
        };
        assert!(expects_long_after(&[40; 10]));
        assert!(!expects_long_after(&[10; 4]));
        assert!(!expects_long_after(&[2, 2, 2, 2, 2, 2, 1_000_000]));
        assert!(expects_long_after(&[64; 3]));
    }
}
