//! A connection whose guardian has died halfway through a borrow. The kernel still has it, but a
//! steering rule may take its segments for as long as stranded flows keep that ring open. The ring passes
//! them on through loopback, which a strict `rp_filter` forbids.

use super::admission::Admission;
use super::keepalive::PROBE_GAP;
use crate::guardian::{self, Repair};
use crate::handover::RESTART_LIMIT;
use crate::socket::base::Base;
use crate::sys::clock::Moment;

/// One or two may be lost on any network.
const MOST_LOST_PROBES: u8 = 4;

/// The connection is reset if nothing reaches it by the time that a service would have restarted.
pub(super) struct Starvation {
    next_probe: Moment,
    lost_probes: u8,
}

impl Starvation {
    /// Called when a take-over has failed.
    pub fn suspect(base: &Base) -> Option<Box<Self>> {
        (!Repair::is_allowed(base.kernel()) && guardian::present().is_err()).then(|| {
            Box::new(Self {
                next_probe: Moment::now() + RESTART_LIMIT,
                lost_probes: 0,
            })
        })
    }

    /// Returns when to go on. Only a socket that has no other user and no ring `may_be_probed`.
    pub fn follow(
        &mut self,
        base: &Base,
        admission: &mut Admission,
        may_be_probed: bool,
    ) -> Option<Moment> {
        let (kernel, now) = (base.kernel(), Moment::now());
        if now >= self.next_probe {
            if !may_be_probed {
                admission.end_probe(kernel);
                return None;
            }
            match admission.probe(kernel, now) {
                Some(true) => return None,
                passes => self.lost_probes += u8::from(passes.is_some()),
            }
            if self.lost_probes == MOST_LOST_PROBES {
                kernel.reset();
                return None;
            }
            self.next_probe = now + PROBE_GAP;
        }
        Some(self.next_probe)
    }
}
