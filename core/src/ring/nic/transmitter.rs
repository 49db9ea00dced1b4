//! Sending a run of frames with one doorbell.

use std::ops::DerefMut;
use std::time::Duration;

use super::device::Nic;
use super::ring::{Device, Inner};
use crate::capture;
use crate::proto::HeaderTemplate;
use crate::proto::tcp::{SegmentTemplate, Transmit};
use crate::ring::BATCH;
use crate::stats::{RingCounter, RingStats};
use crate::sys::clock::Moment;

/// How long a full send queue is waited for. The kernel would let a datagram overtake it.
const FULL_QUEUE_TIMEOUT: Duration = Duration::from_millis(1);

/// Of a payload. No header is longer.
pub const LONGEST_REHEARSAL: usize = 256;

/// Queues frames on a locked ring, and rings the doorbell when it is dropped.
pub struct Transmitter<R: DerefMut<Target = Inner>> {
    inner: R,
    queued: usize,
    queued_bytes: usize,
}

impl<R: DerefMut<Target = Inner>> Transmitter<R> {
    #[inline]
    pub(super) fn new(inner: R) -> Self {
        Self {
            inner,
            queued: 0,
            queued_bytes: 0,
        }
    }

    /// Queues a datagram of `len` bytes, which `fill` puts in place. Returns false if there is no
    /// room.
    #[inline(always)]
    pub fn queue(
        &mut self,
        template: &mut HeaderTemplate,
        len: usize,
        fill: impl FnMut(&mut [u8]),
    ) -> bool {
        self.queue_frame(template.len() + len, datagram_writer(template, fill))
    }

    #[inline]
    pub(super) fn queue_segment(
        &mut self,
        template: &mut SegmentTemplate,
        segment: &Transmit<'_>,
    ) -> bool {
        self.queue_frame(template.frame_len(segment), move |frame, offloaded| {
            template.write(segment, frame, offloaded);
        })
    }

    /// Has `write` make a frame that is never sent, to bring what a send uses into the caches.
    pub fn rehearse(&mut self, len: usize, write: impl FnOnce(&mut [u8], bool)) {
        let mut frame = [0; 2 * LONGEST_REHEARSAL];
        if let Some(ring) = self.inner.as_mut() {
            write(
                std::hint::black_box(&mut frame[..len]),
                ring.port.offloads_checksums,
            );
            ring.port.nic.rehearse();
        }
    }

    #[inline(always)]
    fn queue_frame(&mut self, len: usize, write: impl FnMut(&mut [u8], bool)) -> bool {
        let Some(ring) = self.inner.as_mut() else {
            return false;
        };
        let nic = &mut *ring.port.nic;
        let write = &mut tapped(ring.port.offloads_checksums, write);
        if !nic.queue(len, write) && !queue_after_room(nic, len, write) {
            return false;
        }
        self.queued += 1;
        self.queued_bytes += len;
        if self.queued.is_multiple_of(2 * BATCH) {
            nic.flush();
        }
        true
    }
}

/// As [`Transmitter::queue`], for a datagram that leaves alone and at once.
#[inline(always)]
pub(super) fn send_datagram(
    ring: &mut Device,
    template: &mut HeaderTemplate,
    len: usize,
    fill: impl FnMut(&mut [u8]),
) -> bool {
    let (nic, len) = (&mut *ring.port.nic, template.len() + len);
    let write = &mut tapped(
        ring.port.offloads_checksums,
        datagram_writer(template, fill),
    );
    if !nic.send(len, write) {
        if !queue_after_room(nic, len, write) {
            return false;
        }
        nic.flush();
    }
    count_doorbell(&ring.table.stats, 1, len);
    true
}

#[inline(always)]
fn datagram_writer(
    template: &mut HeaderTemplate,
    mut fill: impl FnMut(&mut [u8]),
) -> impl FnMut(&mut [u8], bool) {
    move |frame, offloaded| {
        fill(&mut frame[template.len()..]);
        template.finish(frame, offloaded);
    }
}

#[inline(always)]
fn tapped(offloaded: bool, mut write: impl FnMut(&mut [u8], bool)) -> impl FnMut(&mut [u8]) {
    move |frame| {
        write(frame, offloaded);
        capture::frame_sent(frame, offloaded);
    }
}

#[inline(always)]
fn count_doorbell(stats: &RingStats, frames: usize, bytes: usize) {
    stats.add_alone(RingCounter::FramesSent, frames as u64);
    stats.add_alone(RingCounter::FrameBytesSent, bytes as u64);
    stats.add_alone(RingCounter::DoorbellsRung, 1);
}

#[cold]
fn queue_after_room(nic: &mut dyn Nic, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
    let mut full_since = None;
    loop {
        nic.flush();
        if full_since.get_or_insert_with(Moment::now).elapsed() > FULL_QUEUE_TIMEOUT {
            return false;
        }
        if nic.queue(len, write) {
            return true;
        }
    }
}

impl<R: DerefMut<Target = Inner>> Drop for Transmitter<R> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(ring) = self.inner.as_mut().filter(|_| self.queued > 0) {
            ring.port.nic.flush();
            count_doorbell(&ring.table.stats, self.queued, self.queued_bytes);
        }
    }
}
