//! An interface's AF_XDP sockets and steering rules, as a [`Nic`].

use std::os::fd::RawFd;
use std::time::Duration;

use super::attachment::Attachment;
use super::netdev::Netdev;
use super::receiver::{Receiver, queue_of};
use super::sender::Sender;
use crate::guardian::Lease;
use crate::proto::FlowKey;
use crate::ring::FlowTag;
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::{Frames, Nic};
use crate::stats::{Reason, RingCounter, RingStats};
use crate::sys::Errno;
use crate::sys::clock::Moment;
use crate::sys::private_fd::{Passed, PrivateFd};

/// Attaching a program makes many drivers drop the carrier. Giving up over that would detach the
/// program and drop the carrier again.
const CARRIER_GRACE: Duration = Duration::from_secs(10);

/// Our XDP program and its rules, which this process holds or the guardian does.
pub enum Program {
    Own(Attachment),
    /// Our copy of its link keeps a dead guardian's rules in force while the flows are given back.
    Leased(Lease, PrivateFd),
}

pub struct XdpNic {
    /// First, so that frames go to the kernel again before their sockets close.
    pub program: Program,
    /// Sends through the first receiver's socket.
    pub sender: Sender,
    /// One for each queue, in order.
    pub receivers: Vec<Receiver>,
    pub next_receiver: usize,
    /// An epoll set of the sockets, if there are several.
    pub socket_set: Option<PrivateFd>,
    pub largest_frame: usize,
    pub netdev: Netdev,
    pub attached_at: Moment,
    pub counted_drops: u64,
    pub stats: RingStats,
}

impl XdpNic {
    fn count_drops(&mut self) -> Result<(), Errno> {
        let mut total = 0;
        for receiver in &self.receivers {
            total += receiver.socket.dropped_frames()?;
        }
        let dropped = total - self.counted_drops;
        self.stats.add(RingCounter::DroppedByDevice, dropped);
        self.counted_drops = total;
        Ok(())
    }

    fn has_link(&mut self) -> Result<bool, Errno> {
        if matches!(&self.program, Program::Leased(lease, _) if lease.has_lapsed()) {
            return Err(Errno::PIPE);
        }
        self.count_drops()?;
        for receiver in &self.receivers {
            receiver.socket.check()?;
        }
        let needed = match self.attached_at.elapsed() < CARRIER_GRACE {
            true => libc::IFF_UP,
            false => libc::IFF_RUNNING,
        };
        Ok(self.netdev.flags()? & needed != 0)
    }

    /// Kicks whatever has stopped and would not start again by itself.
    #[inline]
    fn keep_moving(&mut self) {
        self.sender.resume(&self.receivers[0].socket);
        self.receivers.iter().for_each(Receiver::wake_driver);
    }
}

// SAFETY: a received buffer goes back to the device only in `refill`, and lives as long as it.
unsafe impl Nic for XdpNic {
    fn install(&mut self, key: &FlowKey, _: FlowTag) -> Result<(), Reason> {
        match &self.program {
            Program::Own(attachment) => attachment.rules.install(key).map_err(|error| {
                log::debug!("no steering rule for {key:?}: {error}");
                Reason::RuleRefused
            }),
            Program::Leased(lease, _) => lease.install(key).map_err(|refusal| refusal.reason),
        }
    }

    fn remove(&mut self, key: FlowKey) {
        let removed = match &self.program {
            Program::Own(attachment) => attachment.rules.remove(&key),
            Program::Leased(lease, _) => lease.remove(&key),
        };
        if let Err(error) = removed {
            log::warn!("a steering rule could not be removed: {error}");
        }
    }

    fn anchor(&self) -> Passed {
        match &self.program {
            Program::Own(Attachment { link, .. }) | Program::Leased(_, link) => link.into(),
        }
    }

    fn receive(&mut self, frames: &mut Frames) {
        // The queue that fills a batch goes last in the next one.
        for _ in 0..self.receivers.len() {
            self.receivers[self.next_receiver].receive(frames);
            self.next_receiver += 1;
            if self.next_receiver == self.receivers.len() {
                self.next_receiver = 0;
            }
            if frames.is_full() {
                return;
            }
        }
        if frames.is_empty() {
            self.keep_moving();
        }
    }

    fn refill(&mut self, buffers: &[u64]) {
        for run in buffers.chunk_by(|&a, &b| queue_of(a) == queue_of(b)) {
            self.receivers[queue_of(run[0])].refill(run.iter().copied());
        }
    }

    fn largest_frame(&self) -> usize {
        self.largest_frame
    }

    fn offloads_checksums(&self) -> bool {
        false
    }

    fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        self.sender.queue(&self.receivers[0].socket, len, write)
    }

    fn flush(&mut self) {
        self.sender.flush(&self.receivers[0].socket);
    }

    /// A socket is readable for just as long as it holds frames.
    fn arm(&mut self) {}

    fn arrivals(&self) -> RawFd {
        let only_socket = &self.receivers[0].socket.fd;
        self.socket_set.as_ref().unwrap_or(only_socket).number()
    }

    fn acknowledge(&mut self) {}

    fn alarms(&self) -> Option<RawFd> {
        None
    }

    fn check_health(&mut self) -> Result<(), Obstacle> {
        self.keep_moving();
        match self.has_link() {
            Ok(true) => Ok(()),
            Ok(false) => Err(Obstacle::LinkDown),
            Err(_) => Err(Reason::DeviceFailed.into()),
        }
    }
}

impl Drop for XdpNic {
    fn drop(&mut self) {
        self.keep_moving();
        let _ = self.count_drops();
    }
}
