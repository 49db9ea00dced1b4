//! The memory of one flow: cursors, and a byte queue each way.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::arena::{DIRECTORY_OFFSET, Slot};
use super::atomic::AtomicU64;
use super::datagram;
use super::queue::{self, Cursors};
use crate::proto::Protocol;
use crate::sys::Result;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::PrivateFd;
use crate::sys::span::SpanMut;

const HEADER_BYTES: usize = PAGE;

/// Indexed by the side of the ring that writes.
#[repr(C)]
struct Header {
    queues: [Cursors; 2],
    /// One more than the index of that side's flow tag, once it has joined.
    tags: [AtomicU64; 2],
    /// What names that side's socket to its service thread.
    sockets: [AtomicU64; 2],
    /// Not 0 once the process that joined on that side has let go of the flow.
    departures: [AtomicU64; 2],
}

const _: () = assert!(size_of::<Header>() <= DIRECTORY_OFFSET);

/// Clones share the memory.
#[derive(Clone)]
pub struct Queues {
    start: NonNull<u8>,
    capacity: usize,
    queue_bytes: usize,
    memory: Arc<Slot>,
}

// SAFETY: `start` is the mapping's, which any thread may use.
unsafe impl Send for Queues {}
// SAFETY: as above.
unsafe impl Sync for Queues {}

/// The bytes of one direction.
fn queue_bytes(protocol: Protocol, capacity: usize) -> usize {
    match protocol {
        Protocol::Tcp => capacity,
        Protocol::Udp => capacity + datagram::SLACK,
    }
}

impl Queues {
    pub fn memory_bytes(protocol: Protocol, capacity: usize) -> usize {
        HEADER_BYTES + 2 * queue_bytes(protocol, capacity)
    }

    /// In memory that the guardian shares.
    pub fn shared(file: &PrivateFd, protocol: Protocol, capacity: usize) -> Result<Self> {
        let memory = Mapping::sealed(file, Self::memory_bytes(protocol, capacity))?;
        Ok(Self::new(Slot::alone(memory), protocol, capacity))
    }

    /// For a TCP flow whose partner is on another host, in a process that has no guardian.
    pub fn private(capacity: usize) -> Result<Self> {
        let memory = Mapping::private(Self::memory_bytes(Protocol::Tcp, capacity))?;
        Ok(Self::new(Slot::alone(memory), Protocol::Tcp, capacity))
    }

    /// For a TCP flow, in a slot that another may have used.
    pub fn renewed(memory: Slot, capacity: usize) -> Self {
        memory.clear(size_of::<Header>());
        Self::new(memory, Protocol::Tcp, capacity)
    }

    pub fn new(memory: Slot, protocol: Protocol, capacity: usize) -> Self {
        assert!(Self::memory_bytes(protocol, capacity) <= memory.size());
        Self {
            start: memory.start(),
            capacity,
            queue_bytes: queue_bytes(protocol, capacity),
            memory: Arc::new(memory),
        }
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn slot(&self) -> &Slot {
        &self.memory
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, which is all atomics, and lives as long as we.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    pub fn cursors(&self, writer: usize) -> &Cursors {
        &self.header().queues[writer & 1]
    }

    /// Frees all but the first page of a shared queue that is empty.
    pub fn shrink(&self, writer: usize) {
        let start = HEADER_BYTES + (writer & 1) * self.queue_bytes;
        self.memory.punch(start + PAGE..start + self.queue_bytes);
    }

    /// Lets forked children keep the memory.
    pub fn keep_on_fork(&self) {
        self.memory.keep_on_fork();
    }

    /// In a forked child, once.
    pub fn inherit(&self) -> Option<Self> {
        let memory = Arc::new(self.memory.inherit()?);
        Some(Self { memory, ..*self })
    }

    pub fn set_socket_number(&self, side: usize, number: usize) {
        self.header().sockets[side & 1].store(number as u64, Release);
    }

    pub fn socket_number(&self, side: usize) -> usize {
        self.header().sockets[side & 1].load(Acquire) as usize
    }

    pub fn leave(&self, side: usize) {
        self.header().departures[side & 1].store(1, Release);
    }

    pub fn has_left(&self, side: usize) -> bool {
        self.header().departures[side & 1].load(Acquire) != 0
    }

    #[inline]
    pub fn tag(&self, side: usize) -> &AtomicU64 {
        &self.header().tags[side & 1]
    }

    pub fn half(&self, writer: usize) -> Half {
        Half {
            cursors: self.cursors(writer),
            bytes: self.bytes(writer, 0..self.capacity),
            has_slack: self.queue_bytes > self.capacity,
            _memory: Arc::clone(&self.memory),
        }
    }

    /// At most `len` bytes from `position`, in a queue that never starts over.
    #[inline]
    pub fn span(&self, position: u64, len: usize) -> Range<usize> {
        queue::span(position, 0, len, self.capacity)
    }

    /// Copies as much of `bytes` to `position` as fits before the end of the queue, and returns the
    /// rest.
    #[inline]
    pub fn write<'a>(&self, writer: usize, position: u64, bytes: &'a [u8]) -> &'a [u8] {
        let target = self.bytes(writer, self.span(position, bytes.len()));
        let (part, rest) = bytes.split_at(target.len());
        // SAFETY: the target is within the queue, and as long as `part`.
        unsafe { ptr::copy_nonoverlapping(part.as_ptr(), target.cast(), part.len()) };
        rest
    }

    /// At most `len` bytes from `position`.
    pub fn to_vec(&self, writer: usize, position: u64, len: usize) -> Vec<u8> {
        let source = self.bytes(writer, self.span(position, len));
        let mut copy = vec![0; source.len()];
        // SAFETY: the source is within the queue, and as long as the copy.
        unsafe { ptr::copy_nonoverlapping(source.cast(), copy.as_mut_ptr(), copy.len()) };
        copy
    }

    /// Never a reference: the partner could change the bytes under it.
    #[inline]
    pub fn bytes(&self, writer: usize, span: Range<usize>) -> *mut [u8] {
        let offset = HEADER_BYTES + (writer & 1) * self.queue_bytes;
        let start = self.start.as_ptr().wrapping_add(offset);
        part(ptr::slice_from_raw_parts_mut(start, self.capacity), span)
    }
}

#[inline]
fn part(bytes: *mut [u8], span: Range<usize>) -> *mut [u8] {
    assert!(span.end <= bytes.len());
    ptr::slice_from_raw_parts_mut(bytes.cast::<u8>().wrapping_add(span.start), span.len())
}

/// One direction of [`Queues`], with its addresses worked out for the data path.
pub struct Half {
    cursors: *const Cursors,
    bytes: *mut [u8],
    has_slack: bool,
    _memory: Arc<Slot>,
}

// SAFETY: the pointers are into the mapping, which any thread may use.
unsafe impl Send for Half {}
// SAFETY: as above.
unsafe impl Sync for Half {}

impl Half {
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn cursors(&self) -> &Cursors {
        // SAFETY: they are in the mapping, which lives as long as we.
        unsafe { &*self.cursors }
    }

    #[inline]
    pub fn bytes(&self, span: Range<usize>) -> *mut [u8] {
        part(self.bytes, span)
    }

    #[inline]
    pub fn span(&self, range: Range<usize>) -> SpanMut<'_> {
        // SAFETY: it is within the mapping, which lives as long as we.
        unsafe { SpanMut::new(self.bytes(range)) }
    }

    /// The datagrams that a take-back has found in `ranges`.
    pub fn frozen_datagrams(
        &self,
        ranges: [Range<usize>; 2],
    ) -> impl Iterator<Item = datagram::Queued<'_>> {
        self.datagrams().frozen(ranges, self.capacity())
    }

    /// Of a UDP flow.
    #[inline]
    pub(crate) fn datagrams(&self) -> datagram::Queue<'_> {
        assert!(self.has_slack);
        // SAFETY: the queue has its slack, as just checked.
        unsafe { datagram::Queue::new(self.cursors(), self.bytes.cast()) }
    }
}
