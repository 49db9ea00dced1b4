//! A process's ring buffer, sockets and steering rules on one interface, as a [`Nic`].

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::link_check::LinkCheck;
use super::netdev::Netdev;
use super::packet_socket::PacketSender;
use super::rules::Rules;
use super::seat::{Seat, Token};
use super::zero_copy::Queues;
use crate::guardian::Lease;
use crate::proto::FlowKey;
use crate::ring::FlowTag;
use crate::ring::bpf::ring_buffer::{IN_RING_BUFFER, RingBuffer};
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::{Frames, Nic, SlowCheck, Traits};
use crate::stats::{Reason, RingCounter, RingStats};
use crate::sys::clock::Moment;
use crate::sys::private_fd::{Passed, PrivateFd};
use crate::sys::{self, Errno};

/// Attaching a program makes many drivers drop the carrier, which is no cause to close.
const CARRIER_GRACE: Duration = Duration::from_secs(10);

/// Who holds the program, and our seat.
pub enum Holder {
    Guardian(Lease),
    /// There is no guardian, so no other process can join us.
    Process(Seat),
}

pub struct XdpNic {
    pub ring_buffer: RingBuffer,
    pub queues: Option<Queues>,
    pub packets: PacketSender,
    /// An epoll set of the ring buffer and the queues, if there are any.
    pub all_arrivals: Option<PrivateFd>,
    /// On trust there are none of its own.
    pub rules: Option<Rules>,
    pub link_check: Arc<LinkCheck>,
    pub _token: Option<Token>,
    /// After the queues, which another process may get next.
    pub holder: Holder,
    pub largest_frame: usize,
    pub accepts_unfinished_checksum: bool,
    pub netdev: Netdev,
    pub opened_at: Moment,
    pub stats: RingStats,
}

impl XdpNic {
    fn has_link(&mut self) -> Result<bool, Errno> {
        if matches!(&self.holder, Holder::Guardian(lease) if lease.has_lapsed()) {
            return Err(Errno::PIPE);
        }
        self.tend_queues()?;
        let needed = match self.opened_at.elapsed() < CARRIER_GRACE {
            true => libc::IFF_UP,
            false => libc::IFF_RUNNING,
        };
        Ok(self.netdev.flags()? & needed != 0)
    }

    fn tend_queues(&mut self) -> sys::Result<()> {
        if let Some(queues) = &mut self.queues {
            queues.flush();
            (self.stats).add(RingCounter::DroppedByDevice, queues.take_drops()?);
        }
        Ok(())
    }
}

// SAFETY: a received frame's place goes back to the kernel only in `refill`, and is mapped as long
// as the device lives.
unsafe impl Nic for XdpNic {
    fn install(&mut self, key: &FlowKey, _: FlowTag) -> Result<(), Reason> {
        match (&self.rules, &self.holder) {
            (Some(rules), _) => rules.install(key).map_err(|error| {
                log::debug!("no steering rule for {key:?}: {error}");
                Reason::RuleRefused
            }),
            (None, Holder::Guardian(lease)) => lease.install(key).map_err(|it| it.reason),
            (None, Holder::Process(_)) => Err(Reason::NoPrivilege),
        }
    }

    fn remove(&mut self, key: FlowKey) {
        let removed = match (&self.rules, &self.holder) {
            (Some(rules), _) => rules.remove(&key),
            (None, Holder::Guardian(lease)) => lease.remove(&key),
            (None, Holder::Process(_)) => Ok(()),
        };
        if let Err(error) = removed {
            log::warn!("a steering rule could not be removed: {error}");
        }
    }

    fn evict(&mut self, keys: &[FlowKey]) {
        self.rules.as_ref().inspect(|rules| rules.evict(keys));
    }

    fn traits(&self) -> Traits {
        Traits {
            accepts_unfinished_checksum: self.accepts_unfinished_checksum,
            disturbs_link: matches!(self.holder, Holder::Process(_)),
            overflows: Arc::clone(&self.ring_buffer.overflows),
        }
    }

    fn ring_buffer(&self) -> Option<&PrivateFd> {
        Some(&self.ring_buffer.map)
    }

    fn loop_back(&self, packet: &[u8]) -> bool {
        self.packets.loop_back(packet).is_ok()
    }

    fn anchor(&self) -> Passed {
        (&self.link_check.link).into()
    }

    fn receive(&mut self, frames: &mut Frames) {
        let end = self.ring_buffer.end();
        self.ring_buffer.receive(end, frames, &self.stats);
        if let Some(queues) = self.queues.as_mut().filter(|_| !frames.is_full()) {
            queues.receive(frames);
        }
    }

    fn refill(&mut self, buffers: &[u64]) {
        if buffers.first() == Some(&IN_RING_BUFFER) {
            self.ring_buffer.release();
        }
        if let Some(queues) = &mut self.queues {
            queues.refill(buffers);
        }
    }

    fn largest_frame(&self) -> usize {
        self.largest_frame
    }

    fn offloads_checksums(&self) -> bool {
        false
    }

    fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        match &mut self.queues {
            Some(queues) => queues.queue(len, write),
            None => self.packets.queue(len, write),
        }
    }

    fn flush(&mut self) {
        match &mut self.queues {
            Some(queues) => queues.flush(),
            None => self.packets.flush(),
        }
    }

    fn rehearse(&mut self) {
        if self.queues.is_none() {
            self.packets.rehearse();
        }
    }

    fn arm(&mut self) {
        self.ring_buffer.want_wake_ups(true);
    }

    fn arrivals(&self) -> RawFd {
        (self.all_arrivals.as_ref()).map_or(self.ring_buffer.arrivals(), PrivateFd::number)
    }

    fn acknowledge(&mut self) {
        self.ring_buffer.want_wake_ups(false);
    }

    fn alarms(&self) -> Option<RawFd> {
        None
    }

    fn slow_check(&self) -> Option<Arc<dyn SlowCheck>> {
        Some(Arc::clone(&self.link_check) as _)
    }

    fn check_health(&mut self) -> Result<(), Obstacle> {
        if let Some(rules) = &mut self.rules {
            rules.follow(self.link_check.active_port());
        }
        match self.has_link() {
            Ok(true) => Ok(()),
            Ok(false) => Err(Obstacle::LinkDown),
            Err(_) => Err(Reason::DeviceFailed.into()),
        }
    }
}

impl Drop for XdpNic {
    fn drop(&mut self) {
        let _ = self.tend_queues();
    }
}
