//! The send queue. Sends are numbered, and a number picks the buffer.

use std::time::Duration;

use super::bindings as c;
use super::chain::Chain;
use super::queue_pair::{PairKind, QueuePair};
use crate::config;
use crate::ring::BATCH;
use crate::stats::{RingCounter, RingStats};
use crate::sys::{Errno, Result, await_condition};

/// The device copies an inline frame when it is posted, so the first of each post needs no buffer
/// of its own, which would have left the caches since its last turn.
#[repr(align(64))]
struct Scratch([u8; 512]);

pub struct Sender {
    scratch: Box<Scratch>,
    queued: Chain<c::ibv_send_wr>,
    /// How many sends the device has taken, and how many of them are known to have finished.
    posted: u64,
    finished: u64,
    signal_interval: u64,
    /// The number of the last send that asked for a completion, plus one.
    signalled: u64,
    flags: u32,
    stats: RingStats,
}

impl Sender {
    pub fn new(pair: &QueuePair, device: &c::ibv_device_attr_ex, stats: RingStats) -> Self {
        let has = |capability| device.orig_attr.device_cap_flags & capability != 0;
        let offloads = match pair.transport {
            PairKind::RawPacket => {
                has(c::IBV_DEVICE_RAW_IP_CSUM)
                    || device.raw_packet_caps & c::IBV_RAW_PACKET_CAP_IP_CSUM != 0
            }
            PairKind::InPlaceOf { .. } => has(c::IBV_DEVICE_UD_IP_CSUM),
            // mlx5 has the capability, and ignores the flag here.
            PairKind::Datagram { .. } => false,
        };
        Self {
            scratch: Box::new(Scratch([0; _])),
            queued: Chain::with_capacity(pair.depths.send),
            posted: 0,
            finished: 0,
            signalled: 0,
            signal_interval: (pair.depths.send / 4)
                .clamp(1, config::current().queues.signal_interval)
                .into(),
            flags: if offloads { c::IBV_SEND_IP_CSUM } else { 0 },
            stats,
        }
    }

    pub fn offloads_checksums(&self) -> bool {
        self.flags & c::IBV_SEND_IP_CSUM != 0
    }

    #[inline]
    fn next_number(&self) -> u64 {
        self.posted + self.queued.len() as u64
    }

    #[inline]
    pub fn is_full(&self, pair: &QueuePair) -> bool {
        self.next_number() - self.finished >= pair.depths.send.into()
    }

    /// Returns false if the queue is full, or the frame fits no buffer. `address` gets the place
    /// in the queue, and says where in the frame the send starts. Without that, the frame is dropped.
    #[inline(always)]
    pub fn queue(
        &mut self,
        pair: &QueuePair,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
        address: impl FnOnce(usize, &mut [u8], &mut c::ibv_send_wr) -> Option<usize>,
    ) -> bool {
        if self.is_full(pair) || len > pair.pool.buffer_size() {
            return false;
        }
        let number = self.next_number();
        let place = number as u32 & (pair.depths.send - 1);
        let buffer = pair.depths.receive + place;
        let is_inline = len <= pair.largest_inline;
        let frame = match self.scratch.0.get_mut(..len) {
            Some(scratch) if is_inline && self.queued.len() == 0 => scratch,
            // SAFETY: the queue is not full, so the last send from this buffer has finished.
            _ => unsafe { &mut *pair.pool.bytes(buffer, len) },
        };
        write(frame);

        let mut send_flags = self.flags;
        if is_inline {
            send_flags |= c::IBV_SEND_INLINE;
        }
        let is_signalled = number + 1 - self.signalled >= self.signal_interval;
        if is_signalled {
            send_flags |= c::IBV_SEND_SIGNALED;
        }
        let (request, segment) = self.queued.next();
        (request.wr_id, request.opcode, request.send_flags) = (number, c::IBV_WR_SEND, send_flags);
        let Some(start) = address(place as usize, frame, request) else {
            self.stats.add(RingCounter::SendFailures, 1);
            return true;
        };
        *segment = pair.pool.segment(buffer, len - start);
        segment.addr = frame[start..].as_ptr().expose_provenance() as u64;
        self.queued.push();
        if is_signalled {
            self.signalled = number + 1;
        }
        true
    }

    /// Frames that the device refuses are dropped, and their numbers are used again.
    #[inline(always)]
    pub fn flush(&mut self, pair: &QueuePair) -> Result<()> {
        if self.queued.len() == 0 {
            return Ok(());
        }
        // SAFETY: each queued send has a buffer to itself.
        self.posted +=
            unsafe { self.queued.post(pair, pair.context.operations().post_send) } as u64;
        if self.queued.len() > 0 {
            self.drop_refused();
        }
        // After the doorbell this delays no frame. Until a send asks for a completion only a failure
        // has one, which the service thread looks for.
        match self.finished < self.signalled {
            true => self.reclaim(pair),
            false => Ok(()),
        }
    }

    #[cold]
    fn drop_refused(&mut self) {
        (self.stats).add(RingCounter::SendFailures, self.queued.len() as u64);
        self.queued.clear();
        self.signalled = self.posted - self.posted % self.signal_interval;
    }

    /// An error means that the queue has stopped.
    #[inline(never)]
    pub fn reclaim(&mut self, pair: &QueuePair) -> Result<()> {
        let mut failures = 0;
        loop {
            let mut seen = 0;
            pair.sent.poll(&pair.context, BATCH, |done| {
                seen += 1;
                failures += u64::from(done.status != c::IBV_WC_SUCCESS);
                self.finished = done.id.saturating_add(1).clamp(self.finished, self.posted);
            })?;
            if seen < BATCH {
                break;
            }
        }
        if failures == 0 {
            return Ok(());
        }
        self.stats.add(RingCounter::SendFailures, failures);
        Err(Errno::IO)
    }

    /// Gives the frames that the device still has a moment to leave.
    pub fn drain(&mut self, pair: &QueuePair, limit: Duration) {
        /// The last sends report nothing. This is the time that 64 jumbo frames take at 10 Gb/s, twice over.
        const UNSIGNALLED: Duration = Duration::from_millis(1);
        await_condition(limit, || {
            self.reclaim(pair).is_err() || self.posted - self.finished < self.signal_interval
        });
        await_condition(UNSIGNALLED, || self.finished == self.posted);
    }
}
