//! Our filter on the kernel socket. It diverts datagrams to a ring, and after that stays for as long
//! as the originals of delivered copies may still come.

use super::driver::Datagram;
use crate::ring::nic::{self, LateOriginals, NicRing};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::OptionName;

impl Datagram {
    pub(super) fn diverts(&self) -> bool {
        (self.flows.sources.iter())
            .any(|source| !source.phase.is_closed() && source.claim.diverts())
    }

    pub fn has_our_filter(&self) -> bool {
        self.diverts() || self.flows.late_originals.is_some()
    }

    /// One that we have not seen attached must not be replaced.
    pub(super) fn check_filter(&mut self) -> Result<(), Reason> {
        let is_foreign = !self.has_our_filter() && self.base.kernel().has_filter();
        (self.base).refuse_for(is_foreign.then_some("SO_ATTACH_FILTER"))
    }

    pub(super) fn attach_filter(&self, ring: &NicRing) -> Result<(), Reason> {
        (nic::diverter_of(ring)?.attach(self.base.kernel())).map_err(|_| Reason::SocketOption)
    }

    /// Called whenever sources may have closed, with what they have left.
    pub(super) fn retire_filter(
        &mut self,
        was_diverting: bool,
        left: Option<LateOriginals>,
        now: Moment,
    ) {
        let late = &mut self.flows.late_originals;
        let had_filter = was_diverting || late.is_some();
        *late = left.or(late.take()).filter(|late| now < late.until);
        let _ = match &self.flows.late_originals {
            _ if !had_filter || self.diverts() => Ok(()),
            None => self.base.kernel().remove_filter(),
            Some(late) if was_diverting => late.attach_filter(self.base.kernel()),
            Some(_) => Ok(()),
        };
    }

    /// Called when the program has set an option. A filter of its own is not ours to remove.
    pub(super) fn yield_filter(&mut self, option: OptionName) {
        use libc::{SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_DETACH_FILTER, SOL_SOCKET};
        if let (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_DETACH_FILTER) = option {
            self.flows.late_originals = None;
        }
    }
}
