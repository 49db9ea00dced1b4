//! Borrowing a connection onto a NIC ring, inside one of the program's sends or receives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::parked::Parked;
use super::traffic::{SegmentsPerCall, Traffic, Wire};
use super::{NicBorrow, credentials};
use crate::config;
use crate::guardian::GuardedSocket;
use crate::proto::ETHERNET_HEADER;
use crate::proto::tcp::Engine;
use crate::ring::nic::{self, Connection};
use crate::socket::borrow::Stage;
use crate::socket::link::{FlowSink, Link};
use crate::socket::options::{self, Blocking};
use crate::socket::process;
use crate::socket::state::{Direction, Socket};
use crate::stats::Reason;
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{clock, network};

/// How long other threads are given to return from the kernel socket.
const PATIENCE: Duration = Duration::from_secs(1);

impl Socket {
    /// Called when the local ring is of no use. Returns whether a NIC ring may be, later on.
    pub(in crate::socket) fn turn_to_nic(&mut self) -> bool {
        if !nic::is_possible() || self.way_to_peer().err() == Some(Reason::PeerNotLocal) {
            return false;
        }
        self.traffic = Some(Box::default());
        self.schedule.wait(Traffic::usual_pause());
        self.explain(Reason::NotBusy);
        true
    }

    /// Takes the next step towards a borrow, if one is due.
    pub(in crate::socket) fn advance_nic(&mut self) {
        if self.nic_borrow().is_none() {
            if self.pinned.is_some() || !self.schedule.is_due() {
                return;
            }
            if let Err(reason) = self.prepare() {
                return self.refuse(reason);
            }
        } else if self.schedule.is_due() {
            self.schedule.back_off();
            self.lift_registrations(true);
        }
        let Some(borrow) = self.nic_borrow() else {
            return;
        };
        let outcome = match self.is_left_to_us() {
            true => self.take_over(),
            false if borrow.started.elapsed() > PATIENCE => Err(Reason::RingStarting),
            false => Ok(()),
        };
        if let Err(reason) = outcome {
            self.give_back(reason);
            self.refuse(reason);
        }
    }

    fn refuse(&mut self, reason: Reason) {
        if self.return_to_rdma(reason) {
            return;
        }
        match (reason, &mut self.traffic) {
            (
                Reason::NoNicRing | Reason::TcpFeature | Reason::UnseenBytes | Reason::Translated,
                _,
            ) => {
                self.pinned.get_or_insert(reason);
            }
            // Finding these out takes several questions to the kernel.
            (Reason::Tracked | Reason::NoPrivilege | Reason::RepairRefused, Some(traffic)) => {
                self.schedule.wait(traffic.pause_after_setback())
            }
            (Reason::PathTrouble, _) => self.schedule.retry_soon(),
            _ => self.schedule.put_off(reason),
        }
        self.explain(reason);
    }

    fn established(&self) -> Result<TcpInfo, Reason> {
        match self.kernel().tcp_info() {
            Ok(info) if !info.is_established() => Err(Reason::Closing),
            Ok(info) if info.has_rare_options() => Err(Reason::TcpFeature),
            Ok(info) if info.is_timing_out() => Err(Reason::PathTrouble),
            info => info.map_err(|_| Reason::Closing),
        }
    }

    /// Makes every wait on the socket go through us. The kernel still carries the flow.
    fn prepare(&mut self) -> Result<(), Reason> {
        let (kernel, info) = (self.kernel(), self.established()?);
        // Both are asked first, since opening a ring can bounce a link and slow its bulk flows.
        process::check_borrowing_allowed()?;
        if self.is_bulk((&info).into(), info.mss as u16, SegmentsPerCall::ToBorrow) {
            return Err(Reason::Bulk);
        }
        let network_revision = nic::network_revision();
        let way = self.way_to_peer()?;
        let ring = nic::find(way.route.interface).map_err(|refusal| refusal.reason)?;
        if ring.namespace != kernel.namespace() || ring.namespace != network::namespace() {
            return Err(Reason::NoNicRing);
        }
        // A longer frame would go to the parked socket.
        let link_mtu = way.route.link_mtu().map_err(|_| Reason::LinkDown)?;
        if ETHERNET_HEADER + link_mtu as usize > ring.largest_frame() {
            return Err(Reason::InterfaceUnsuitable);
        }
        // Room that the route does not explain is for headers that we would leave out, as IPsec's.
        if info.path_mtu < way.route.path_mtu(link_mtu)
            || network::may_hide_tunnel(&way.route, link_mtu)
        {
            return Err(Reason::Encapsulated);
        }
        self.check_borrowable()?;
        if !options::has_plain_segments(kernel) {
            return Err(Reason::SocketOption);
        }
        let (template, sink) = (way.template(&ring)?, FlowSink::new(self.handle));
        let connection = Connection::new(
            ring,
            way.key,
            template,
            options::unsent_limit(kernel),
            sink.clone(),
        );
        self.stage = Stage::OnNic(Box::new(NicBorrow {
            link: Arc::new(Link::new(connection, sink)),
            blocking: Blocking::of(kernel),
            parked: None,
            started: Instant::now(),
            network_revision,
            is_postponed: false,
            retransmissions_counted: 0,
        }));
        self.explain(Reason::RingStarting);
        self.schedule.retry_soon();
        let _ = self.begin_driving(Self::check_holders);
        Ok(())
    }

    pub(super) fn is_bulk(&mut self, wire: Wire, mss: u16, most: SegmentsPerCall) -> bool {
        (self.traffic.as_mut()).is_some_and(|traffic| traffic.is_bulk(wire, mss, most))
            && !config::current().borrow_bulk
    }

    /// Whether no thread could see the kernel socket change.
    fn is_left_to_us(&self) -> bool {
        self.in_kernel.is_empty() && self.are_registrations_lifted()
    }

    fn take_over(&mut self) -> Result<(), Reason> {
        if credentials::are_credentials_changing() {
            return Err(Reason::RingStarting);
        }
        if !self.reconcile(Direction::Receive) || !self.reconcile(Direction::Send) {
            return Err(self.pinned.unwrap_or(Reason::RingStarting));
        }
        let (kernel, info) = (self.kernel(), self.established()?);
        let peer = kernel.peer_address().ok_or(Reason::Closing)?;
        let link = Arc::clone(&self.nic_borrow().ok_or(Reason::Closing)?.link);
        let (connection, guarded) = (
            &link.channel,
            GuardedSocket::enrol(kernel).map_err(|refusal| refusal.reason)?,
        );
        connection.steer()?;
        let (parked, snapshot) = Parked::park(guarded, kernel, peer, &info)?;
        let transit = link.begin_transit();
        let vacated = parked.vacate(kernel, &snapshot);
        let options = options::segmenting(kernel);
        connection.start(Engine::new(
            parked.terms,
            snapshot,
            options,
            clock::monotonic(),
        ));
        link.clear_kernel_news();
        link.set_sends_on_ring(true);
        drop(transit);
        if let Some(borrow) = self.nic_borrow_mut() {
            borrow.parked = Some(parked);
        }
        self.traffic
            .iter_mut()
            .for_each(|traffic| traffic.start_afresh());
        self.show(Ok(connection.ring().path));
        self.watch_for_detour(connection);
        vacated.map_err(|_| Reason::RepairRefused)
    }
}
