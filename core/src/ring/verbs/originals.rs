//! The ring buffer that socket filters write to, read beside the queue pair.
//!
//! The queue pair comes first, since only its copies of a group's datagrams have hardware timestamps.
//! But a ring buffer that is half full is emptied first, since only its end shows an overflow.

use super::queue_pair::QueuePair;
use crate::ring::bpf::ring_buffer::RingBuffer;
use crate::ring::nic::device::Frames;
use crate::stats::RingStats;
use crate::sys::Result;
use crate::sys::private_fd::PrivateFd;

pub struct Originals {
    pub buffer: RingBuffer,
    /// An epoll set of the ring buffer and the completion channel.
    pub all_arrivals: PrivateFd,
    comes_first: bool,
}

impl Originals {
    pub fn new(buffer: RingBuffer, pair: &QueuePair) -> Result<Self> {
        Ok(Self {
            all_arrivals: PrivateFd::watching([pair.channel.events(), &buffer.map])?,
            buffer,
            comes_first: false,
        })
    }

    /// Called before the queue pair is polled. Unless the ring buffer comes first, it gives what to receive after
    /// that: only originals whose copies have had their chance.
    #[inline]
    pub fn receive_before(&mut self, frames: &mut Frames, stats: &RingStats) -> Option<u64> {
        let end = self.buffer.end();
        if !self.comes_first && !self.buffer.is_half_full() {
            return Some(end);
        }
        self.buffer.receive(end, frames, stats);
        self.comes_first = frames.is_full();
        None
    }
}
