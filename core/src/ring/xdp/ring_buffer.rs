//! Reading the BPF ring buffer that a process's frames are copied to.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::bpf::layout::{IS_POLLING, LONGEST_FRAME, RING_BUFFER_BYTES, Record};
use crate::ring::nic::device::{Frame, Frames};
use crate::stats::{RingCounter, RingStats};
use crate::sys::Result;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::PrivateFd;

/// [`Frame::buffer`] of each of its frames.
pub const IN_RING_BUFFER: u64 = u64::MAX;

/// The kernel's own header: a length with two flags, and a word that is not for us.
const HEADER: usize = 8;
const IS_BEING_WRITTEN: u32 = 1 << 31;
const IS_DISCARDED: u32 = 1 << 30;

pub struct RingBuffer {
    pub map: PrivateFd,
    read_position: Mapping,
    /// A page with the write position, and the records. The kernel shows their first bytes again
    /// after the last, so none is in two parts.
    written: Mapping,
    next: u64,
    /// [`IS_POLLING`], or 0.
    mode: u64,
    /// How often a frame has not come this way.
    pub overflows: Arc<AtomicU64>,
}

impl RingBuffer {
    pub fn new(map: PrivateFd) -> Result<Self> {
        let overhang = (HEADER + size_of::<Record>() + LONGEST_FRAME).next_multiple_of(PAGE);
        let (read_position, written) = map.with(|fd| {
            let written = Mapping::read_only(fd, PAGE as u64, PAGE + RING_BUFFER_BYTES + overhang);
            Ok((Mapping::new(fd, 0, PAGE)?, written?))
        })?;
        let buffer = Self {
            map,
            read_position,
            written,
            next: 0,
            mode: IS_POLLING,
            overflows: Arc::default(),
        };
        buffer.release();
        Ok(buffer)
    }

    /// The frames last until [`Self::release`].
    #[inline]
    pub fn receive(&mut self, frames: &mut Frames, stats: &RingStats) {
        let (end, first) = (self.written.words()[0].load(Acquire), self.next);
        let had = frames.len();
        while self.next < end && !frames.is_full() && self.take(frames, stats) {}
        if self.next != first && frames.len() == had {
            self.release();
        }
    }

    /// Says whether the next record is finished.
    #[inline]
    fn take(&mut self, frames: &mut Frames, stats: &RingStats) -> bool {
        let offset = PAGE + self.next as usize % RING_BUFFER_BYTES;
        // SAFETY: the kernel has put a header there, which is aligned and which it changes atomically.
        let (start, header) = unsafe {
            let start = self.written.start().add(offset);
            (
                start.add(HEADER),
                start.cast::<AtomicU32>().as_ref().load(Acquire),
            )
        };
        if header & IS_BEING_WRITTEN != 0 {
            return false;
        }
        self.next += (HEADER + (header & !IS_DISCARDED) as usize).next_multiple_of(8) as u64;
        if header & IS_DISCARDED != 0 {
            return true;
        }
        // SAFETY: our programs begin each record with one.
        let record = unsafe { start.cast::<Record>().read() };
        if record.len == 0 {
            self.overflows.fetch_add(1, Release);
            stats.add(RingCounter::DroppedByDevice, record.is_lost.into());
            return true;
        }
        let frame = start.as_ptr().wrapping_add(size_of::<Record>());
        frames.push(Frame {
            bytes: ptr::slice_from_raw_parts(frame, record.len as usize),
            buffer: IN_RING_BUFFER,
            tag: None,
            socket: record.cookie,
            has_verified_checksums: record.cookie != 0,
            hardware_time: 0,
        });
        true
    }

    /// Lets the kernel reuse all that has been received.
    #[inline]
    pub fn release(&self) {
        self.read_position.words()[0].store(self.next | self.mode, Release);
    }

    /// While it does not want wake-ups, its descriptor is always readable. No frame may be held.
    pub fn want_wake_ups(&mut self, wants: bool) {
        self.mode = if wants { 0 } else { IS_POLLING };
        self.release();
        fence(SeqCst);
    }

    pub fn arrivals(&self) -> RawFd {
        self.map.number()
    }
}
