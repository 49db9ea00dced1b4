//! When a segment counts as lost: a later one has arrived, and enough time has passed (RFC 8985).

use super::Micros;
use super::rtt::Rtt;

const MOST_QUARTERS: Micros = 16;

/// One sending of a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sending {
    /// Orders the sendings, of which many share a time.
    pub serial: u64,
    pub at: Micros,
}

#[derive(Debug, Default)]
pub(super) struct Rack {
    /// The latest sending that is known to have arrived, and how long its ACK took.
    serial: u64,
    rtt: Micros,
    /// The allowance for reordering, in quarters of a round trip. Zero until some is seen.
    quarters: Micros,
}

impl Rack {
    #[inline(always)]
    pub fn on_arrival(&mut self, sending: Sending, now: Micros) {
        if sending.serial > self.serial {
            (self.serial, self.rtt) = (sending.serial, now.saturating_sub(sending.at));
        }
    }

    pub fn on_reordering(&mut self) {
        self.quarters = self.quarters.max(1);
    }

    pub fn on_needless_retransmission(&mut self) {
        self.quarters = (self.quarters + 1).min(MOST_QUARTERS);
    }

    /// A path that has never reordered gets no allowance once loss is evident.
    pub fn allowance(&self, rtt: &Rtt, is_loss_evident: bool) -> Micros {
        let quarters = self.quarters.max((!is_loss_evident).into());
        (rtt.least() * quarters / 4).min(rtt.smoothed())
    }

    /// How much longer an overtaken sending may take. `None` if nothing has overtaken it.
    pub fn time_until_lost(
        &self,
        sending: Sending,
        allowance: Micros,
        now: Micros,
    ) -> Option<Micros> {
        let waited = now.saturating_sub(sending.at);
        let granted = self.rtt.saturating_add(allowance);
        (sending.serial < self.serial).then(|| granted.saturating_sub(waited))
    }
}
