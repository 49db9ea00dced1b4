//! The receive queue: frames out, buffers back in.

use super::bindings as c;
use super::chain::Chain;
use super::completions::{Completion, Poll};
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
    refill_batch: usize,
    /// How many buffers the device has.
    posted: u32,
    /// The completions of the last poll, and of those before it that have not emptied the queue.
    unbroken: usize,
    was_emptied: bool,
    /// Rises after each poll before which the device may have run out of buffers.
    pub gaps: u64,
    pub wants_time: bool,
    own_mac: [u8; 6],
    stats: RingStats,
}

impl Receiver {
    pub fn start(pair: &QueuePair, own_mac: [u8; 6], stats: RingStats) -> Result<Self> {
        let mut receiver = Self {
            spare: Chain::with_capacity(pair.depths.receive),
            refill_batch: config::current().queues.refill_batch as usize,
            posted: 0,
            unbroken: 0,
            was_emptied: true,
            gaps: 0,
            wants_time: false,
            own_mac,
            stats,
        };
        (0..pair.depths.receive).for_each(|buffer| receiver.recycle(pair, buffer.into()));
        receiver.replenish(pair).map(|()| receiver)
    }

    /// Gives `None` if nothing has arrived. Otherwise [`Self::receive`] has to follow.
    #[inline(always)]
    pub fn begin_poll(&mut self, pair: &QueuePair) -> Result<Option<Poll>> {
        if self.unbroken > 0 {
            // The device always has half of the buffers, less a batch.
            let fewest = (pair.depths.receive as usize / 2).saturating_sub(BATCH);
            self.gaps += u64::from(self.unbroken > fewest);
            self.unbroken *= usize::from(!self.was_emptied);
        }
        let poll = pair.received.begin_poll()?;
        if poll.is_none() {
            self.was_emptied = true;
            self.replenish(pair)?;
        }
        Ok(poll)
    }

    /// An error means that the queue has stopped. The frames before it are good. `to_frame` gives
    /// the frame that is in a buffer.
    #[inline(always)]
    pub fn receive(
        &mut self,
        (pair, poll): (&QueuePair, Poll),
        frames: &mut Frames,
        to_frame: impl for<'a> Fn(&'a mut [u8], &Completion) -> &'a mut [u8],
    ) -> Result<()> {
        let first = frames.len();
        let polled = self.take((pair, poll), frames, &to_frame);
        match &frames[first..] {
            [] => polled.and_then(|()| self.replenish(pair)),
            [only] if !self.is_echo(only) => polled,
            _ => self.look_past_echoes(pair, (frames, first), polled, &to_frame),
        }
    }

    /// A caller that gets no frame takes the queue for empty, and may sleep.
    #[inline(never)]
    fn look_past_echoes(
        &mut self,
        pair: &QueuePair,
        (frames, first): (&mut Frames, usize),
        mut polled: Result<()>,
        to_frame: &impl for<'a> Fn(&'a mut [u8], &Completion) -> &'a mut [u8],
    ) -> Result<()> {
        // Nothing is posted in this loop, so it ends.
        while frames[first..].iter().any(|frame| self.is_echo(frame)) {
            self.discard_echoes(pair, frames, first);
            if polled.is_ok()
                && frames.len() == first
                && let Some(next) = self.begin_poll(pair)?
            {
                polled = self.take((pair, next), frames, to_frame);
            }
        }
        polled.and_then(|()| self.replenish(pair))
    }

    #[inline(always)]
    fn take(
        &mut self,
        (pair, poll): (&QueuePair, Poll),
        frames: &mut Frames,
        to_frame: &impl for<'a> Fn(&'a mut [u8], &Completion) -> &'a mut [u8],
    ) -> Result<()> {
        let room = frames.remaining_capacity();
        let mut outcome = Ok(());
        let limits = (room, self.wants_time);
        let take = |done: Completion| {
            self.posted = self.posted.saturating_sub(1);
            let len = done.len as usize;
            let is_ours = done.id < pair.depths.receive.into() && len <= pair.pool.buffer_size();
            if done.status != c::IBV_WC_SUCCESS || !is_ours {
                self.count_failure(done.status);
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
        };
        // SAFETY: the poll is from `begin_poll`, and a receiver has one pair.
        unsafe { (pair.received).finish_poll(poll, &pair.context, limits, take) }?;
        self.unbroken += room - frames.remaining_capacity();
        self.was_emptied = !frames.is_full();
        outcome
    }

    #[cold]
    fn count_failure(&self, status: u32) {
        // A flushed request held no frame.
        if status != c::IBV_WC_WR_FLUSH_ERR {
            log::info!("verbs: a receive ended with status {status}");
            self.stats.add(RingCounter::DroppedByDevice, 1);
        }
    }

    /// A NIC may loop back the multicast that this host sends, from any queue. Not every one can be
    /// told not to, and the kernel has made the copies that are wanted.
    #[inline(always)]
    fn is_echo(&self, frame: &Frame) -> bool {
        // SAFETY: the device has finished with the buffer.
        unsafe { &*frame.bytes }.get(SOURCE_MAC) == Some(&self.own_mac)
    }

    #[cold]
    fn discard_echoes(&mut self, pair: &QueuePair, frames: &mut Frames, first: usize) {
        let mut kept = first;
        for index in first..frames.len() {
            let frame = frames[index];
            if self.is_echo(&frame) {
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
        let (request, segment) = self.spare.next();
        request.wr_id = buffer;
        *segment = pair.pool.segment(buffer as u32, pair.pool.buffer_size());
        self.spare.push();
    }

    /// Posts the spare buffers once they make a batch, or the device runs low. What it refuses is
    /// offered again at the next call, unless it is left with nothing to receive into.
    #[inline(always)]
    pub fn replenish(&mut self, pair: &QueuePair) -> Result<()> {
        let is_low = self.posted <= pair.depths.receive / 2;
        match self.spare.len() >= self.refill_batch || is_low && self.spare.len() > 0 {
            true => self.post_spare(pair),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn post_spare(&mut self, pair: &QueuePair) -> Result<()> {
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
