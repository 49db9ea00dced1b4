//! Datagrams in a byte queue: each is an envelope and its payload, in one piece.
//!
//! One that starts near the end of the queue runs on into slack behind it, and never wraps.

use std::ops::Range;
use std::ptr;

use super::queue::{Cursors, QueueError, Reader, Writer};
use crate::proto::Endpoint;
use crate::sys::span::{Span, SpanMut};

pub const LARGEST_PAYLOAD: usize = u16::MAX as usize;
/// Linux charges SO_RCVBUF for each datagram's bookkeeping. We charge a little less, so that a
/// queue of the same size holds at least as many.
const CHARGE: usize = 448;
pub(crate) const ALIGNMENT: usize = 32;
/// What a queue's memory needs beyond its capacity.
pub const SLACK: usize = (size_of::<Envelope>() + LARGEST_PAYLOAD).next_multiple_of(4096);
pub const LARGEST_CAPACITY: usize = 64 << 20;

/// In an envelope's numbers: only they and the time are stored, so a small datagram takes two cache
/// lines and not three.
const BRIEF: u64 = 1 << 32;
/// In the same: it is a segment of a send, and not the last.
const HAS_NEXT_SEGMENT: u64 = 1 << 33;
/// The rest of them counts the drops that came before it.
const DROPS_SHIFT: u32 = 34;
type Brief = [u64; 2];

/// The capacity of a queue that honours an SO_RCVBUF of `limit`.
pub fn capacity_for(limit: usize) -> usize {
    (limit + SLACK).next_power_of_two().min(LARGEST_CAPACITY)
}

/// The most datagrams that a queue holds under an SO_RCVBUF of `limit`.
pub fn most_queued(limit: usize) -> usize {
    limit / CHARGE + 1
}

/// In whole words, so that reading it does not wait for narrower stores.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Envelope {
    /// The length, the TTL and the TOS.
    numbers: u64,
    pub destination: Endpoint,
    pub source: Endpoint,
    /// Nanoseconds since the epoch, or 0 if nobody asked.
    pub time: u64,
    pub hardware_time: u64,
}

impl Envelope {
    #[inline]
    pub fn new(len: usize, ttl: u8, tos: u8) -> Self {
        Self {
            numbers: u64::from(len as u16) | u64::from(ttl) << 16 | u64::from(tos) << 24,
            destination: Endpoint::NONE,
            source: Endpoint::NONE,
            time: 0,
            hardware_time: 0,
        }
    }

    /// For a reader that knows the addresses.
    #[inline]
    pub fn abbreviate(&mut self) {
        self.numbers |= BRIEF;
    }

    #[inline]
    pub fn with_next_segment(mut self, has_next: bool) -> Self {
        self.numbers |= HAS_NEXT_SEGMENT * u64::from(has_next);
        self
    }

    pub fn has_next_segment(&self) -> bool {
        self.numbers & HAS_NEXT_SEGMENT != 0
    }

    /// How many datagrams its queue had dropped since there were `known`.
    pub fn drops_since(&self, known: u64) -> u64 {
        ((self.numbers >> DROPS_SHIFT).wrapping_sub(known) << DROPS_SHIFT) >> DROPS_SHIFT
    }

    /// For another queue.
    pub fn without_drops(mut self) -> Self {
        self.numbers &= (1 << DROPS_SHIFT) - 1;
        self
    }

    #[inline]
    fn is_brief(&self) -> bool {
        self.numbers & BRIEF != 0
    }

    #[inline]
    fn stored_len(&self) -> usize {
        match self.is_brief() {
            true => size_of::<Brief>(),
            false => size_of::<Self>(),
        }
    }

    /// How much of the queue its datagram takes.
    #[inline]
    fn stride(&self) -> usize {
        (self.stored_len() + self.payload_len() + ALIGNMENT - 1) & !(ALIGNMENT - 1)
    }

    #[inline]
    pub fn payload_len(&self) -> usize {
        (self.numbers as u16).into()
    }

    #[inline]
    pub fn ttl(&self) -> u8 {
        (self.numbers >> 16) as u8
    }

    #[inline]
    pub fn tos(&self) -> u8 {
        (self.numbers >> 24) as u8
    }
}

/// A datagram that still lies in its queue.
pub struct Queued<'a> {
    pub envelope: Envelope,
    pub payload: Span<'a>,
}

/// One direction's cursors and bytes.
#[derive(Clone, Copy)]
pub(crate) struct Queue<'a> {
    cursors: &'a Cursors,
    bytes: *mut u8,
}

impl<'a> Queue<'a> {
    /// # Safety
    /// For `'a`, `bytes` must have the capacity of the writer and reader that are used, and
    /// [`SLACK`] more.
    #[inline]
    pub unsafe fn new(cursors: &'a Cursors, bytes: *mut u8) -> Self {
        Self { cursors, bytes }
    }

    #[inline]
    fn payload_at(self, offset: usize, envelope: &Envelope) -> SpanMut<'a> {
        let start = self.bytes.wrapping_add(offset + envelope.stored_len());
        // SAFETY: the offset is below the capacity, and the slack holds the largest datagram.
        unsafe { SpanMut::new(ptr::slice_from_raw_parts_mut(start, envelope.payload_len())) }
    }

    /// Adds a datagram, whose payload `fill` puts in place. Returns false if it had to be dropped.
    /// A fence has to follow before the reader's requests are looked at.
    #[inline(always)]
    pub fn push(
        self,
        writer: &Writer,
        mut envelope: Envelope,
        fill: impl FnOnce(SpanMut<'_>),
    ) -> Result<bool, QueueError> {
        let stride = envelope.stride();
        let Some(offset) = writer.reserve_whole(self.cursors, stride, CHARGE)? else {
            self.cursors.count_drop();
            return Ok(false);
        };
        envelope.numbers |= self.cursors.drops() << DROPS_SHIFT;
        // SAFETY: the offset is below the capacity, and the slack holds the largest datagram.
        unsafe {
            let place = self.bytes.add(offset);
            match envelope.is_brief() {
                true => (place.cast::<Brief>()).write_unaligned([envelope.numbers, envelope.time]),
                false => place.cast::<Envelope>().write_unaligned(envelope),
            }
        };
        fill(self.payload_at(offset, &envelope));
        if self.cursors.wants_stamps() {
            writer.stamp(self.cursors, stride, false);
        }
        writer.advance(self.cursors, stride);
        Ok(true)
    }

    /// The length is read just once, and no length that it can hold leaves the slack.
    #[inline(always)]
    fn at(self, offset: usize) -> Queued<'a> {
        let stored = (self.bytes.wrapping_add(offset & !(ALIGNMENT - 1))).cast::<Envelope>();
        // SAFETY: as in `push`. Any bytes make an envelope, and offsets are aligned by the mask.
        let envelope = unsafe {
            let numbers = (&raw const (*stored).numbers).read_volatile();
            match numbers & BRIEF {
                0 => Envelope {
                    numbers,
                    ..stored.read()
                },
                _ => Envelope {
                    numbers,
                    time: (*stored.cast::<Brief>())[1],
                    ..Envelope::new(0, 0, 0)
                },
            }
        };
        Queued {
            envelope,
            payload: self.payload_at(offset, &envelope).into_span(),
        }
    }

    #[inline(always)]
    pub fn front(self, reader: &Reader) -> Result<Option<Queued<'a>>, QueueError> {
        let first_byte = reader.peek(self.cursors, 0, 1)?;
        Ok((!first_byte.is_empty()).then(|| self.at(first_byte.start)))
    }

    #[inline]
    pub fn pop(self, reader: &Reader, front: &Queued<'_>) -> Result<(), QueueError> {
        self.cursors.count_taken();
        reader
            .commit(self.cursors, front.envelope.stride())
            .map(drop)
    }

    /// Like [`Self::pop`], from a queue whose writer never takes anything back.
    #[inline]
    pub fn pop_unopposed(self, reader: &Reader, front: &Queued<'_>) {
        self.cursors.count_taken();
        reader.advance(self.cursors, front.envelope.stride());
    }

    /// The datagrams of a take-back, in a queue of this `capacity`.
    pub fn frozen(
        self,
        [first, wrapped]: [Range<usize>; 2],
        capacity: usize,
    ) -> impl Iterator<Item = Queued<'a>> {
        let mut taken = 0;
        std::iter::from_fn(move || {
            let is_left = taken < first.len() + wrapped.len();
            let queued = is_left.then(|| self.at((first.start + taken) % capacity))?;
            taken += queued.envelope.stride();
            Some(queued)
        })
    }
}
