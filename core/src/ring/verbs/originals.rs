//! The ring buffer that socket filters write to, read beside the queue pair.
//!
//! The queue pair comes first, since only its copies of a group's datagrams have hardware timestamps.
//! Once either may have overflowed, only the ring buffer can tell what is missing, and it does.

use super::queue_pair::QueuePair;
use crate::ring::BATCH;
use crate::ring::bpf::ring_buffer::RingBuffer;
use crate::ring::nic::device::Frames;
use crate::stats::RingStats;
use crate::sys::Result;
use crate::sys::private_fd::PrivateFd;

pub struct Originals {
    pub buffer: RingBuffer,
    /// An epoll set of the ring buffer and the completion channel.
    pub all_arrivals: PrivateFd,
    /// How many more frames can come from the queue pair, without its running empty, before one may
    /// follow a gap. At 0 the ring buffer comes first.
    lead: usize,
    /// So many buffers are always posted.
    longest_lead: usize,
    stats: RingStats,
}

impl Originals {
    pub fn new(buffer: RingBuffer, pair: &QueuePair, stats: RingStats) -> Result<Self> {
        let longest_lead = pair.depths.receive as usize / 2;
        Ok(Self {
            all_arrivals: PrivateFd::watching([pair.channel.events(), &buffer.map])?,
            buffer,
            lead: longest_lead,
            longest_lead,
            stats,
        })
    }

    /// Called before the queue pair is polled. Unless it comes first, it gives what to receive after
    /// that: only originals whose copies have had their chance.
    #[inline]
    pub fn receive_before(&mut self, frames: &mut Frames) -> Option<u64> {
        let end = self.buffer.end();
        if self.lead > 0 && !self.buffer.is_half_full() {
            return Some(end);
        }
        self.buffer.receive(end, frames, &self.stats);
        self.lead = if frames.is_full() {
            0
        } else {
            self.longest_lead
        };
        None
    }

    #[inline]
    pub fn receive_after(&mut self, end: u64, frames: &mut Frames) {
        self.lead = match frames.is_full() {
            true => self.lead.saturating_sub(BATCH),
            false => self.longest_lead,
        };
        self.buffer.receive(end, frames, &self.stats);
    }
}
