//! Giving a connection back from a NIC ring, and finding out when to.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use super::parked::Parked;
use super::traffic::SegmentsPerCall;
use crate::guardian::Repair;
use crate::proto::tcp::{Snapshot, Totals};
use crate::ring::nic::{self, Connection};
use crate::service;
use crate::socket::borrow::Stage;
use crate::socket::state::{Direction, Socket};
use crate::socket::take_back;
use crate::stats::{Reason, SocketCounter};
use crate::sys::{Errno, Result};

/// The kernel cannot take a connection back without a route, so that is waited for, as long as
/// Linux would go on retransmitting.
const ROUTE_PATIENCE: Duration = Duration::from_secs(15 * 60);
const ROUTE_GAP: Duration = Duration::from_millis(100);

impl Socket {
    /// Polls the ring, and gives the flow back if it has to go.
    #[inline]
    pub(in crate::socket) fn review_nic(&mut self) {
        let Some(borrow) = self.nic_borrow().filter(|borrow| borrow.is_running()) else {
            return;
        };
        borrow.link.channel.ring().poll();
        if borrow.link.channel.ending().is_some()
            || borrow.link.has_kernel_news()
            || borrow.network_revision != nic::network_revision()
            || (self.traffic.as_ref()).is_some_and(|traffic| traffic.has_sample())
        {
            self.reconsider_nic();
        }
    }

    #[inline(never)]
    fn reconsider_nic(&mut self) {
        match self.reason_to_leave() {
            None => {}
            Some(_) if self.nic_borrow().is_some_and(|borrow| borrow.is_postponed) => {}
            Some(reason) if self.lacks_route() => self.postpone(reason),
            Some(reason) => self.give_back(reason),
        }
    }

    fn reason_to_leave(&mut self) -> Option<Reason> {
        let kernel = self.kernel();
        let borrow = self.nic_borrow_mut()?;
        let (link, mss) = (Arc::clone(&borrow.link), borrow.parked.as_ref()?.terms.mss);
        let revision = nic::network_revision();
        let has_network_changed = mem::replace(&mut borrow.network_revision, revision) != revision;
        if link.has_kernel_news() {
            link.clear_kernel_news();
            if Parked::is_broken(kernel) {
                return Some(Reason::KernelBytes);
            }
        }
        if let Some(reason) = link.channel.ending().map(|refusal| refusal.reason) {
            return Some(reason);
        }
        if has_network_changed && self.follow_route(&link.channel).is_none() {
            return Some(Reason::PathTrouble);
        }
        self.traffic
            .as_ref()
            .filter(|traffic| traffic.has_sample())?;
        let totals = self.count_retransmissions(&link.channel)?;
        (self.is_bulk(totals.into(), mss, SegmentsPerCall::ToKeep)).then_some(Reason::Bulk)
    }

    /// Gives `None` if the ring can no longer carry the flow.
    fn follow_route(&self, connection: &Connection) -> Option<()> {
        let (way, ring) = (self.way_to_peer().ok()?, connection.ring());
        let mtu = way.route.path_mtu(way.route.link_mtu().ok()?);
        // ACKs show that a neighbour which the kernel has let go stale is still right.
        if let Ok(template) = way.template(ring) {
            connection.set_template(template);
        }
        let needed = self.nic_borrow()?.parked.as_ref()?.path_mtu;
        (way.route.interface == ring.interface && mtu >= needed).then_some(())
    }

    fn count_retransmissions(&mut self, connection: &Connection) -> Option<Totals> {
        let totals = connection.inspect(|engine| engine.totals())?;
        let counted = &mut self.nic_borrow_mut()?.retransmissions_counted;
        let more = totals.retransmissions - mem::replace(counted, totals.retransmissions);
        self.count(SocketCounter::Retransmissions, more);
        Some(totals)
    }

    fn lacks_route(&self) -> bool {
        self.way_to_peer().err() == Some(Reason::NoNextHop)
    }

    fn postpone(&mut self, reason: Reason) {
        let (handle, since) = (self.handle, Instant::now());
        if let Some(borrow) = self.nic_borrow_mut() {
            borrow.is_postponed = true;
        }
        let retry = move || {
            let mut socket = handle.lock()?;
            socket.nic_borrow().filter(|borrow| borrow.is_postponed)?;
            if socket.lacks_route() && since.elapsed() < ROUTE_PATIENCE {
                return Some(ROUTE_GAP);
            }
            socket.give_back(reason);
            None
        };
        service::schedule(retry, ROUTE_GAP);
    }

    /// Leaves a working kernel socket, or one that has been reset at both ends.
    pub(in crate::socket) fn give_back_from_nic(&mut self, reason: Reason) {
        let Some(link) = self.nic_borrow().map(|borrow| Arc::clone(&borrow.link)) else {
            return;
        };
        let connection = &link.channel;
        self.count_retransmissions(connection);
        let transit = link.begin_transit();
        let parked = self
            .nic_borrow_mut()
            .and_then(|borrow| borrow.parked.take());
        match parked.zip(connection.stop()) {
            Some((parked, last)) => {
                if let Err(error) = self.unpark(&parked, connection, &last) {
                    let fd = self.kernel().0;
                    log::info!("descriptor {fd}: reset, since the kernel refused it: {error}");
                    self.abandon(&parked, connection, &last);
                }
                self.settle_after_borrow(reason);
            }
            None => connection.ring().inject_segments(&connection.release()),
        }
        self.restore_registrations();
        link.set_sends_on_ring(false);
        drop(transit);
        self.stage = Stage::OnKernel;
        self.unlock_as_driver();
        self.explain(reason);
    }

    fn unpark(&mut self, parked: &Parked, connection: &Connection, last: &Snapshot) -> Result<()> {
        let kernel = self.kernel();
        if Parked::is_broken(kernel) || connection.is_suspect() {
            return Err(Errno::CONNABORTED);
        }
        parked.rebuild(kernel, last)?;
        // The kernel's totals have started afresh, and nothing moves while the filter is on.
        for direction in [Direction::Receive, Direction::Send] {
            self.kernel_bytes[direction] = self.kernel_total(direction)?;
        }
        kernel.remove_filter()?;
        let held = connection.release();
        let unsent = ptr::from_ref(&last.outgoing[last.sent..]);
        // The probe's answer replaces any ACK that was lost meanwhile.
        let how = match last.outgoing.is_empty() {
            true => Repair::OffWithoutProbe,
            false => Repair::Off,
        };
        let resume = || {
            parked.leave_repair(kernel, how).map_err(|_| Errno::PERM)?;
            take_back::write(kernel, [unsent, &[]], false)
        };
        match take_back::with_death_as_reset(kernel, resume) {
            Ok(len) => self.note_kernel_bytes(Direction::Send, len),
            // The peer has reset the connection just now, and our send may have used the error up.
            Err(Errno::PIPE) if self.has_pending_error() => {}
            Err(Errno::PIPE) => self.kept_error = Some(Errno::CONNRESET),
            Err(error) => return Err(error),
        }
        connection.ring().inject_segments(&held);
        Ok(())
    }

    #[cold]
    fn abandon(&mut self, parked: &Parked, connection: &Connection, last: &Snapshot) {
        let kernel = self.kernel();
        connection.reset(last);
        connection.release();
        let _ = kernel.remove_filter();
        let _ = parked.leave_repair(kernel, Repair::OffWithoutProbe);
        kernel.reset();
        self.report_reset();
        self.pinned.get_or_insert(match connection.is_suspect() {
            true => Reason::InternalError,
            false => Reason::RepairRefused,
        });
    }

    fn settle_after_borrow(&mut self, reason: Reason) {
        if reason == Reason::TcpFeature {
            self.pinned.get_or_insert(reason);
        }
        if let Some(traffic) = &mut self.traffic {
            self.schedule.wait(match reason {
                Reason::Bulk => traffic.pause_after_setback(),
                _ => traffic.pause_after_borrow(),
            });
            traffic.start_afresh();
        }
    }
}
