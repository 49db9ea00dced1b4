//! Reading the BPF ring buffer that a process's frames are copied to.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::mm::ProtFlags;

use super::clock_offset::ClockOffset;
use super::layout::{IS_POLLING, LONGEST_FRAME, RECORD_HEADER, RING_BUFFER_BYTES, Record};
use crate::ring::nic::Stamp;
use crate::ring::nic::device::{Frame, Frames};
use crate::stats::{RingCounter, RingStats};
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::PrivateFd;

/// [`Frame::buffer`] of each of its frames.
pub const IN_RING_BUFFER: u64 = u64::MAX;

const IS_BEING_WRITTEN: u32 = 1 << 31;
const IS_DISCARDED: u32 = 1 << 30;
/// A copy takes well under a microsecond, unless a hypervisor takes its processor away.
const WRITING_LIMIT: Duration = Duration::from_millis(10);

pub struct RingBuffer {
    pub map: PrivateFd,
    read_position: Mapping,
    /// A page with the write position, and the records. The kernel shows their first bytes again
    /// after the last, so none is in two parts.
    written: Mapping,
    next: u64,
    /// [`IS_POLLING`], or 0.
    mode: u64,
    clock_offset: ClockOffset,
    /// How often a frame has not come this way.
    pub overflows: Arc<AtomicU64>,
}

impl RingBuffer {
    pub fn new(map: PrivateFd) -> Result<Self> {
        let overhang = (RECORD_HEADER + size_of::<Record>() + LONGEST_FRAME).next_multiple_of(PAGE);
        let (read_position, written) = map.with(|fd| {
            let len = PAGE + RING_BUFFER_BYTES + overhang;
            Ok((
                Mapping::of_map(fd, 0, PAGE, ProtFlags::READ | ProtFlags::WRITE)?,
                Mapping::of_map(fd, PAGE as u64, len, ProtFlags::READ)?,
            ))
        })?;
        let buffer = Self {
            map,
            read_position,
            written,
            next: 0,
            mode: IS_POLLING,
            clock_offset: ClockOffset::read(),
            overflows: Arc::default(),
        };
        buffer.release();
        Ok(buffer)
    }

    /// How many bytes have ever been written.
    #[inline]
    pub fn end(&self) -> u64 {
        self.written.words()[0].load(Acquire)
    }

    #[inline]
    pub fn is_half_full(&self) -> bool {
        self.end() - self.next > RING_BUFFER_BYTES as u64 / 2
    }

    /// Takes the frames before an [`Self::end`]. They last until [`Self::release`].
    #[inline]
    pub fn receive(&mut self, end: u64, frames: &mut Frames, stats: &RingStats) {
        let first = self.next;
        let (had, mut waiting_since) = (frames.len(), None);
        while self.next < end && !frames.is_full() {
            // Whoever finds nothing may go to sleep, or take a sink away.
            let mut is_late =
                || waiting_since.get_or_insert_with(Moment::now).elapsed() > WRITING_LIMIT;
            if !self.take(frames, stats) && (!frames.is_empty() || is_late()) {
                break;
            }
        }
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
                start.add(RECORD_HEADER),
                start.cast::<AtomicU32>().as_ref().load(Acquire),
            )
        };
        if header & IS_BEING_WRITTEN != 0 {
            return false;
        }
        self.next += (RECORD_HEADER + (header & !IS_DISCARDED) as usize).next_multiple_of(8) as u64;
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
            segment_size: record.segment_size * u16::from(record.cookie != 0),
            has_verified_checksums: record.cookie != 0,
            stamp: Stamp {
                kernel: self.clock_offset.apply(record.time),
                hardware: 0,
            },
        });
        true
    }

    /// Lets the kernel reuse all that has been received.
    #[inline]
    pub fn release(&self) {
        self.read_position.words()[0].store(self.next | self.mode, Release);
        // Either the next look finds a record, or its writer finds this position and wakes us.
        if self.mode != IS_POLLING {
            fence(SeqCst);
        }
    }

    /// While it does not want wake-ups, its descriptor is always readable. No frame may be held.
    pub fn want_wake_ups(&mut self, wants: bool) {
        self.mode = if wants { 0 } else { IS_POLLING };
        self.release();
    }

    pub fn arrivals(&self) -> RawFd {
        self.map.number()
    }
}
