//! Keeps a running engine in step with the program's options, the route and the traffic.

use std::mem;

use super::NicPath;
use crate::handover::{Event, Refusal, Retry};
use crate::proto::tcp;
use crate::ring::nic;
use crate::socket::base::Base;
use crate::socket::options;
use crate::socket::stream::meter::Meter;
use crate::socket::stream::parked::Parked;
use crate::socket::stream::route::Egress;
use crate::socket::stream::traffic::SegmentsPerCall;
use crate::socket::stream::{take_back, timeouts};
use crate::stats::{Reason, SocketCounter};
use crate::sys::kernel_socket::KernelSocket;

impl NicPath {
    pub fn with_keepalive<T>(&mut self, kernel: KernelSocket, call: impl FnOnce() -> T) -> T {
        match self.custody.parked_mut() {
            Some(parked) => parked.blueprint.with_keepalive(kernel, call),
            None => call(),
        }
    }

    pub fn follow_patience(&self, base: &Base) {
        if let Some(parked) = self.custody.parked() {
            let keeps_alive = parked.blueprint.keeps_alive();
            (self.link.channel).set_patience(timeouts::patience(
                base.kernel(),
                keeps_alive,
                base.wishes.is_eager,
            ));
        }
    }

    /// Says whether it could.
    pub fn follow_tos(&self, base: &Base) -> bool {
        !self.is_filtered && self.follow_route(base).is_some()
    }

    /// A size that is set is at most the largest, which still has to take all that the engine holds.
    pub fn can_follow_buffers(&self) -> bool {
        let fits = |name, held| take_back::largest_buffer(name).is_ok_and(|it| held <= it / 3);
        self.custody.parked().is_some_and(|Parked { terms, .. }| {
            fits(options::SEND_BUFFER, terms.send_buffer)
                && fits(options::RECEIVE_BUFFER, terms.receive_buffer)
        })
    }

    /// For a flow that cannot leave, whatever the program has made of its buffers.
    pub fn keep_buffers(&mut self) {
        self.outgrown_at = usize::MAX;
    }

    pub fn follow_buffers(&mut self, kernel: KernelSocket) {
        if let Some(Parked { terms, .. }) = self.custody.parked() {
            let payload = |name| kernel.option::<u32>(name).unwrap_or(0) as usize / 2;
            let chosen = payload(options::SEND_BUFFER).min(payload(options::RECEIVE_BUFFER));
            self.outgrown_at = chosen.min(terms.send_buffer).min(terms.receive_buffer) / 2;
        }
    }

    #[inline(never)]
    pub(super) fn reconsider(&mut self, base: &Base, meter: &mut Meter) -> Option<Event> {
        let (mss, revision) = (self.custody.parked()?.terms.mss, nic::network_revision());
        let has_network_changed = mem::replace(&mut self.network_revision, revision) != revision;
        let has_kernel_news = self.link.has_kernel_news();
        if has_kernel_news {
            self.link.clear_kernel_news();
        }
        let ending = if has_kernel_news && Parked::is_broken(base.kernel()) {
            Reason::KernelBytes.into()
        } else if let Some(ending) = self.link.channel.ending() {
            ending
        } else if self.link.channel.unread() > self.outgrown_at {
            Reason::SocketOption.into()
        } else if has_network_changed && self.follow_route(base).is_none() {
            Reason::PathTrouble.into()
        } else {
            let traffic = Some(&mut meter.traffic).filter(|traffic| traffic.has_sample())?;
            let (totals, had_paid_off) =
                (self.count_retransmissions(base)?, traffic.has_paid_off());
            if !traffic.end_sample(totals.into(), mss, SegmentsPerCall::ToKeep) {
                return (traffic.has_paid_off() && !had_paid_off).then_some(Event::PaidOff);
            }
            Refusal::new(Reason::Bulk, Retry::MuchLater)
        };
        Some(Event::RingEnded(ending))
    }

    /// Gives `None` if the ring can no longer carry the flow.
    pub(super) fn follow_route(&self, base: &Base) -> Option<()> {
        let (egress, ring) = (Egress::to_peer(base).ok()?, self.link.channel.ring());
        let mtu = egress.route.path_mtu(ring.link_mtu());
        // ACKs show that a neighbour which the kernel has let go stale is still right.
        match egress.template(ring) {
            Ok(template) => self.link.channel.set_template(template),
            Err(_) if egress.heading() == self.heading.get() => {}
            // Only the kernel resolves a new gateway.
            Err(_) => return None,
        }
        self.heading.set(egress.heading());
        let needed = self.custody.parked()?.info.path_mtu;
        (egress.route.interface == ring.interface && mtu >= needed).then_some(())
    }

    pub(super) fn count_retransmissions(&mut self, base: &Base) -> Option<tcp::Totals> {
        let totals = self.link.channel.inspect(|engine| engine.totals())?;
        let counted = mem::replace(&mut self.retransmissions_counted, totals.retransmissions);
        let new = totals.retransmissions - counted;
        base.status.count(SocketCounter::Retransmissions, new);
        Some(totals)
    }
}
