//! Whether a NIC ring can have a connection, and whether its segments then arrive there.

use std::sync::Arc;

use super::NicPath;
use crate::guardian;
use crate::handover::{Refusal, Retry, RingKind, Sight};
use crate::host::{Inquiry, Pass};
use crate::proto::ETHERNET_HEADER;
use crate::ring::nic::{self, Connection};
use crate::socket::base::Base;
use crate::socket::link::Link;
use crate::socket::stream::admission::Admission;
use crate::socket::stream::attempt::check_borrowable;
use crate::socket::stream::custody::Custody;
use crate::socket::stream::meter::Meter;
use crate::socket::stream::path::StreamPath;
use crate::socket::stream::route::Egress;
use crate::socket::stream::traffic::SegmentsPerCall;
use crate::socket::stream::transit::established;
use crate::socket::timestamps::Timestamps;
use crate::socket::{ban, options, send_stamps};
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network;

/// One segment may have passed the NIC just before its rule.
const DROPS_OF_A_DETOUR: u32 = 2;

impl NicPath {
    /// The kernel still carries the flow afterwards.
    pub fn prepare(
        base: &mut Base,
        meter: &mut Meter,
        admission: &mut Admission,
    ) -> Result<Box<Self>, Refusal> {
        let (kernel, info) = (base.kernel(), established(base.kernel())?);
        ban::check()?;
        if (meter.traffic).end_sample((&info).into(), info.mss as u16, SegmentsPerCall::ToBorrow) {
            return Err(Reason::Bulk.into());
        }
        let network_revision = nic::network_revision();
        let egress = Egress::to_peer(base)?;
        nic::check_possible(egress.route.interface, base.lane())?;
        let link_mtu = egress.route.link_mtu().map_err(|_| Reason::LinkDown)?;
        // Room that the route does not explain is for headers that we would leave out, as IPsec's.
        if info.path_mtu < egress.route.path_mtu(link_mtu) {
            return Err(Reason::Encapsulated.into());
        }
        check_borrowable(base, RingKind::Nic)?;
        base.refuse_for(
            base.modes
                .signed_by
                .or_else(|| options::unserved_on_nic(kernel)),
        )?;
        let timestamps = Timestamps::of(kernel);
        send_stamps::check(base, timestamps)?;
        if timestamps.owe_reports(kernel) {
            base.status.blame(Reason::SocketOption, "SO_TIMESTAMPING");
            return Err(Refusal::new(Reason::SocketOption, Retry::Soon));
        }
        guardian::check_means(kernel)?;
        let rules = admission.check(kernel, RingKind::Nic)?;
        let inquiry = Inquiry::Leaving(egress.route.interface, egress.marks()?);
        let mut pass = Pass::obtain(&egress.key, inquiry, rules)?;
        if rules.sight == Sight::Unseen {
            pass.backdate(info.silence());
        }
        // Opening it can bounce the link, so all that needs no ring has come first.
        let ring = nic::find(egress.route.interface, base.lane())?;
        if ring.namespace != kernel.namespace() || ring.namespace != network::namespace() {
            return Err(Refusal::new(Reason::NoNicRing, Retry::NextRing));
        }
        // A longer frame would go to the parked socket.
        if ETHERNET_HEADER + link_mtu.max(ring.link_mtu()) as usize > ring.largest_frame() {
            return Err(Reason::InterfaceUnsuitable.into());
        }
        let (template, limit) = (egress.template(&ring)?, options::unsent_limit(kernel));
        let connection = Connection::new(ring, egress.key, template, limit, base.sink());
        if timestamps.are_wanted() {
            connection.log_arrivals();
        }
        (timestamps.of_sends()).inspect(|&wanted| connection.log_departures(wanted));
        let link = Link::new(connection, base.sink());
        Ok(Box::new(Self {
            custody: Custody::new(Arc::clone(&link)),
            link,
            network_revision,
            heading: egress.heading().into(),
            retransmissions_counted: 0,
            pass,
            stop_cause: None,
            is_barred: false,
            doubt: None,
            is_filtered: rules.sight != Sight::Open,
            outgrown_at: usize::MAX,
            timestamps,
        }))
    }

    /// Segments that arrive somewhere else than ours leave miss the rule, and the parked socket
    /// drops them.
    pub(super) fn is_symmetric(&self, kernel: KernelSocket) -> Option<bool> {
        let drops = self.custody.drops_since_parking(kernel);
        self.gather();
        let connection = &self.link.channel;
        let received = connection.inspect(|engine| engine.totals().segments_received);
        match (received, drops) {
            (Some(0), Some(DROPS_OF_A_DETOUR..)) => Some(false),
            (Some(0), Some(_)) => None,
            _ => Some(true),
        }
    }
}
