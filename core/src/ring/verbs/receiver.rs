//! The receive queue: frames out, buffers back in.

use zerocopy::FromZeros;

use super::bindings as c;
use super::chain::Chain;
use super::completions::Completion;
use super::queue_pair::QueuePair;
use crate::config;
use crate::ring::nic::Stamp;
use crate::ring::nic::device::{Frame, Frames};
use crate::ring::{BATCH, FlowTag};
use crate::stats::{RingCounter, RingStats};
use crate::sys::{Errno, Result, prefetch};

const SOURCE_MAC: std::ops::Range<usize> = 6..12;

pub struct Receiver {
    /// Free buffers that the device does not have yet.
    spare: Chain<c::ibv_recv_wr>,
    /// How many buffers the device has.
    posted: u32,
    /// The completions of the last poll, and of those before it that have not emptied the queue.
    unbroken: usize,
    was_emptied: bool,
    /// Rises after each poll before which the device may have run out of buffers.
    pub gaps: u64,
    own_mac: [u8; 6],
    stats: RingStats,
}

impl Receiver {
    pub fn start(pair: &QueuePair, own_mac: [u8; 6], stats: RingStats) -> Result<Self> {
        let mut receiver = Self {
            spare: Chain::with_capacity(pair.depths.receive),
            posted: 0,
            unbroken: 0,
            was_emptied: true,
            gaps: 0,
            own_mac,
            stats,
        };
        (0..pair.depths.receive).for_each(|buffer| receiver.recycle(pair, buffer.into()));
        receiver.replenish(pair).map(|()| receiver)
    }

    /// An error means that the queue has stopped. The frames before it are good. `to_frame` gives
    /// the frame that is in a buffer.
    #[inline]
    pub fn receive(
        &mut self,
        pair: &QueuePair,
        frames: &mut Frames,
        to_frame: impl for<'a> Fn(&'a mut [u8], &Completion) -> &'a mut [u8],
    ) -> Result<()> {
        let first = frames.len();
        // A caller that gets no frame takes the queue for empty, and may sleep. Nothing is posted
        // in this loop, so it ends.
        while !frames.is_full() && frames.len() == first {
            let polled = self.poll(pair, frames, &to_frame);
            let was_empty = frames.len() == first;
            self.discard_echoes(pair, frames, first);
            polled?;
            if was_empty {
                break;
            }
        }
        self.replenish(pair)
    }

    #[inline]
    fn poll(
        &mut self,
        pair: &QueuePair,
        frames: &mut Frames,
        to_frame: &impl for<'a> Fn(&'a mut [u8], &Completion) -> &'a mut [u8],
    ) -> Result<()> {
        let room = frames.remaining_capacity();
        let mut outcome = Ok(());
        // The device always has half of the buffers, less a batch.
        self.gaps +=
            u64::from(self.unbroken > (pair.depths.receive as usize / 2).saturating_sub(BATCH));
        self.unbroken *= usize::from(!self.was_emptied);
        pair.received.poll(&pair.context, room, |done| {
            self.posted = self.posted.saturating_sub(1);
            let len = done.len as usize;
            let is_ours = done.id < pair.depths.receive.into() && len <= pair.pool.buffer_size();
            if done.status != c::IBV_WC_SUCCESS || !is_ours {
                // A flushed request held no frame.
                if done.status != c::IBV_WC_WR_FLUSH_ERR {
                    log::info!("verbs: a receive ended with status {}", done.status);
                    self.stats.add(RingCounter::DroppedByDevice, 1);
                }
                outcome = Err(Errno::IO);
                return;
            }
            // SAFETY: the device has finished with the buffer.
            let bytes: *const [u8] =
                to_frame(unsafe { &mut *pair.pool.bytes(done.id as u32, len) }, &done);
            prefetch::to_read(bytes.cast());
            frames.push(Frame {
                socket: 0,
                segment_size: 0,
                bytes,
                buffer: done.id,
                tag: FlowTag::from_bits(done.tag),
                has_verified_checksums: done.flags & c::IBV_WC_IP_CSUM_OK != 0,
                stamp: Stamp {
                    kernel: 0,
                    hardware: done.nanoseconds,
                },
            });
        })?;
        self.unbroken += room - frames.remaining_capacity();
        self.was_emptied = !frames.is_full();
        outcome
    }

    /// A NIC may loop back the multicast that this host sends, from any queue. Not every one can be
    /// told not to, and the kernel has made the copies that are wanted.
    #[inline]
    fn discard_echoes(&mut self, pair: &QueuePair, frames: &mut Frames, first: usize) {
        let mut kept = first;
        for index in first..frames.len() {
            let frame = frames[index];
            // SAFETY: the device has finished with the buffer.
            if unsafe { &*frame.bytes }.get(SOURCE_MAC) == Some(&self.own_mac) {
                self.recycle(pair, frame.buffer);
            } else {
                frames[kept] = frame;
                kept += 1;
            }
        }
        frames.truncate(kept);
    }

    #[inline]
    pub fn recycle(&mut self, pair: &QueuePair, buffer: u64) {
        let request = c::ibv_recv_wr {
            wr_id: buffer,
            ..FromZeros::new_zeroed()
        };
        let segment = pair.pool.segment(buffer as u32, pair.pool.buffer_size());
        self.spare.push(request, segment);
    }

    /// Posts the spare buffers once they make a batch, or the device runs low. What it refuses is
    /// offered again at the next call, unless it is left with nothing to receive into.
    #[inline]
    pub fn replenish(&mut self, pair: &QueuePair) -> Result<()> {
        let is_low = self.posted <= pair.depths.receive / 2;
        let fewest = match is_low {
            true => 1,
            false => config::current().queues.refill_batch as usize,
        };
        if self.spare.len() < fewest {
            return Ok(());
        }
        // SAFETY: spare buffers are neither with the device nor in a frame.
        self.posted += unsafe { self.spare.post(pair, pair.context.operations().post_recv) } as u32;
        (self.posted > 0).then_some(()).ok_or(Errno::NOBUFS)
    }

    /// Discards completions of a queue in error, and says whether there can be no more.
    pub fn drain(&mut self, pair: &QueuePair) -> bool {
        loop {
            let before = self.posted;
            let polled = (pair.received).poll(&pair.context, BATCH, |_| {
                self.posted = self.posted.saturating_sub(1)
            });
            if polled.is_err() || self.posted == before {
                return polled.is_err() || self.posted == 0;
            }
        }
    }
}
