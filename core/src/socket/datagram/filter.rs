//! Our filter on the kernel socket. It diverts datagrams to a ring, and after that stays for as long
//! as the originals of delivered copies may still come.

use super::driver::Datagram;
use crate::ring::nic::{self, LateOriginals, NicRing};
use crate::stats::Reason;
use crate::sys::Errno;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::{KernelSocket, OptionName};

/// Another holder of the socket may have replaced ours. Only a classic filter can be read back.
fn may_be_ours(kernel: KernelSocket) -> bool {
    kernel.ask((libc::SOL_SOCKET, libc::SO_GET_FILTER), &mut [0u8; 0]) == Err(Errno::ACCESS)
}

pub(super) fn remove_ours(kernel: KernelSocket) {
    if may_be_ours(kernel) {
        let _ = kernel.remove_filter();
    }
}

impl Datagram {
    pub(super) fn diverts(&self) -> bool {
        (self.flows.sources.iter())
            .any(|source| !source.phase.is_closed() && source.claim.diverts())
    }

    pub fn has_our_filter(&self) -> bool {
        self.diverts() || self.flows.late_originals.is_some() && may_be_ours(self.base.kernel())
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
        let kernel = self.base.kernel();
        match &self.flows.late_originals {
            _ if !had_filter || self.diverts() => {}
            // Since the give-back, another holder may have attached an eBPF filter of its own.
            None if !was_diverting && self.base.holding().is_shared() => {}
            None => remove_ours(kernel),
            Some(late) if was_diverting && may_be_ours(kernel) => _ = late.attach_filter(kernel),
            Some(_) => {}
        }
    }

    /// Makes `call` while the socket lacks the filter that awaits late originals.
    pub fn without_late_filter<T>(&self, call: impl FnOnce() -> T) -> T {
        let kernel = self.base.kernel();
        let lifted = (self.flows.late_originals.as_ref())
            .filter(|_| !self.diverts() && may_be_ours(kernel) && kernel.remove_filter().is_ok());
        let outcome = call();
        let _ = lifted.map(|late| late.attach_filter(kernel));
        outcome
    }

    /// Called when the program has set an option. A filter of its own is not ours to remove.
    pub(super) fn yield_filter(&mut self, option: OptionName) {
        use libc::{SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_DETACH_FILTER, SOL_SOCKET};
        if let (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_DETACH_FILTER) = option {
            self.flows.late_originals = None;
        }
    }
}
