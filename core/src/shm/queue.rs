//! The cursors of one direction of a flow: a byte queue with one writer and one reader.
//!
//! Positions count bytes and never wrap. Each end keeps its own cursor privately and checks the
//! other's. Callers serialise the methods that move a cursor; any thread may call the rest.

mod mirror;
mod proxy;

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64 as Private};

use super::atomic::{AtomicU64, fence};
use super::futex_wait::FutexWord;
use super::mailbox::{WaiterSlot, WaiterSlots};
use super::stamps::{Stamper, Stamps};
use crate::sys::clock::Cycle;
use crate::sys::mapping::PAGE;

/// In the head: the writer has taken back whatever was unread.
const FROZEN: u64 = 1 << 63;
/// Large transfers go in pieces, so that the reader copies while the writer does.
const PIECE: usize = 32 << 10;
/// In cycles. Reading the head for each write would slow a stream whose reader is behind.
const STAMPING_PAUSE: u64 = 6000;

/// Only ever moves forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WriterPhase {
    #[default]
    OnKernel,
    Open,
    /// Unread bytes are on their way to the kernel socket.
    TakingBack,
    Closed,
}

/// Only ever moves forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ReaderPhase {
    #[default]
    OnKernel,
    /// The writer may open the queue.
    Inviting,
    /// The writer has to take back what is unread.
    Stopped,
    /// The reader has closed its socket, and what is unread is not wanted.
    Discarding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueError {
    /// The rest of the stream is on the kernel socket.
    TakenBack,
    /// The partner wrote a cursor that cannot be.
    Corrupt,
}

/// The shared part. Each group has its own pair of cache lines.
#[derive(Default)]
#[repr(C)]
pub struct Cursors {
    written: Written,
    read: Read,
    requests: Requests,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Written {
    tail: AtomicU64,
    /// The position that lies at offset 0. It moves only while the queue is empty.
    base: AtomicU64,
    phase: AtomicU64,
    /// Datagrams that did not fit.
    drops: AtomicU64,
    stamps: Stamps,
    /// 0 until the queue opens, then one more than the bytes that come before it through the kernel.
    kernel_bytes: AtomicU64,
    /// 0 until a take-back has finished, then one more than the position that it has reached.
    returned: AtomicU64,
    /// Not 0 if the take-back has found that bytes went through the kernel meanwhile.
    has_unseen_bytes: AtomicU64,
    /// 1 if the kernel also counts the writer's SYN among its bytes.
    syn: AtomicU64,
    /// Not 0 once the writer's kernel socket has all that it froze, which may be long before it leaves.
    is_written_back: AtomicU64,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Read {
    head: AtomicU64,
    /// Datagrams that have been read.
    taken: AtomicU64,
}

/// Read after every transfer and seldom written, so both ends keep it cached.
#[derive(Default)]
#[repr(C, align(128))]
struct Requests {
    reader_phase: AtomicU64,
    /// Of a datagram queue: how full it may get, and whether datagrams are to carry a time.
    limit: AtomicU64,
    wants_time: AtomicU64,
    wants_stamps: AtomicU64,
    awaiting_bytes: WaiterSlots,
    awaiting_room: WaiterSlots,
    futex: FutexWord,
    /// Not 0 while the reader has bytes that it has moved out of the queue and not used.
    is_kept: AtomicU64,
}

impl Cursors {
    #[inline]
    pub fn writer_phase(&self) -> WriterPhase {
        match self.written.phase.load(Acquire) {
            0 => WriterPhase::OnKernel,
            1 => WriterPhase::Open,
            2 => WriterPhase::TakingBack,
            _ => WriterPhase::Closed,
        }
    }

    #[inline]
    pub fn reader_phase(&self) -> ReaderPhase {
        match self.requests.reader_phase.load(Acquire) {
            0 => ReaderPhase::OnKernel,
            1 => ReaderPhase::Inviting,
            2 => ReaderPhase::Stopped,
            _ => ReaderPhase::Discarding,
        }
    }

    pub fn set_writer_phase(&self, phase: WriterPhase) {
        self.written.phase.fetch_max(phase as u64, AcqRel);
    }

    /// After this, either the reader sees a write, or its writer sees the phase.
    pub fn set_reader_phase(&self, phase: ReaderPhase) {
        self.requests.reader_phase.fetch_max(phase as u64, AcqRel);
        fence(SeqCst);
    }

    pub fn open_after(&self, kernel_bytes: u64) {
        self.written.kernel_bytes.store(kernel_bytes + 1, Release);
        self.set_writer_phase(WriterPhase::Open);
    }

    /// How many bytes come through the kernel first, if the writer has opened the queue.
    pub fn kernel_bytes(&self) -> Option<u64> {
        self.written.kernel_bytes.load(Acquire).checked_sub(1)
    }

    pub fn note_syn(&self, has_sent_syn: bool) {
        self.written.syn.store(has_sent_syn.into(), Release);
    }

    /// The same as the writer's kernel counts them.
    pub fn kernel_total(&self) -> Option<u64> {
        Some((self.kernel_bytes()?).wrapping_add(self.written.syn.load(Acquire)))
    }

    pub fn set_terms(&self, limit: usize, wants_time: bool) {
        self.requests.limit.store(limit as u64, Relaxed);
        self.requests.wants_time.store(wants_time.into(), Relaxed);
    }

    #[inline]
    pub fn wants_time(&self) -> bool {
        self.requests.wants_time.load(Relaxed) != 0
    }

    pub fn ask_for_stamps(&self) {
        self.requests.wants_stamps.store(1, Relaxed);
    }

    #[inline]
    pub fn wants_stamps(&self) -> bool {
        self.requests.wants_stamps.load(Relaxed) != 0
    }

    #[inline]
    pub fn unread_since(&self, recently: Cycle) -> Option<Cycle> {
        (self.written.stamps).oldest(self.head()..self.tail(), recently)
    }

    #[inline]
    pub fn count_taken(&self) {
        self.read
            .taken
            .store(self.read.taken.load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub fn count_drop(&self) {
        self.written
            .drops
            .store(self.drops().wrapping_add(1), Relaxed);
    }

    #[inline]
    pub fn drops(&self) -> u64 {
        self.written.drops.load(Relaxed)
    }

    #[inline]
    pub fn futex(&self) -> &FutexWord {
        &self.requests.futex
    }

    pub fn await_bytes(&self, slot: WaiterSlot) {
        self.requests.awaiting_bytes.arm(slot);
    }

    pub fn await_room(&self, slot: WaiterSlot) {
        self.requests.awaiting_room.arm(slot);
    }

    #[inline]
    pub fn take_awaiting_bytes(&self) -> u64 {
        self.requests.awaiting_bytes.take()
    }

    /// The same for a change that is no arrival.
    pub fn take_sleepers(&self) -> u64 {
        self.requests.awaiting_bytes.take_all_but_the_watchdog()
    }

    pub fn note_unseen_bytes(&self) {
        self.written.has_unseen_bytes.store(1, Release);
    }

    pub fn has_unseen_bytes(&self) -> bool {
        self.written.has_unseen_bytes.load(Acquire) != 0
    }

    #[inline]
    pub fn take_awaiting_room(&self) -> u64 {
        self.requests.awaiting_room.take()
    }
}

/// As on Linux, a socket is writable while a third of its buffer is free.
#[inline]
fn is_roomy(used: u64, capacity: usize) -> bool {
    used <= (capacity - capacity / 3) as u64
}

/// At most `len` bytes from `position`, up to the end of the buffer.
#[inline]
pub fn span(position: u64, base: u64, len: usize, capacity: usize) -> Range<usize> {
    let start = position.wrapping_sub(base) as usize & (capacity - 1);
    start..start + len.min(capacity - start)
}

/// Where `len` bytes from `position` lie, before and after the wrap.
fn spans(position: u64, base: u64, len: usize, capacity: usize) -> [Range<usize>; 2] {
    let first = span(position, base, len, capacity);
    let wrapped = 0..len - first.len();
    [first, wrapped]
}

pub struct Writer {
    /// A power of two.
    capacity: usize,
    tail: Private,
    base: Private,
    /// Reading the head takes its cache line from the reader, so it is read only when needed.
    head_seen: Private,
    /// Datagrams that have been written, and that had been read when the head was.
    datagrams: Private,
    taken_seen: Private,
    stamper: Stamper,
    /// When the reader was last found too far behind for another stamp.
    found_behind: Private,
    starts_over: bool,
    has_frozen: AtomicBool,
    /// Pages beyond the first have been written.
    has_spread: AtomicBool,
}

impl Writer {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            tail: Private::new(0),
            base: Private::new(0),
            head_seen: Private::new(0),
            datagrams: Private::new(0),
            taken_seen: Private::new(0),
            stamper: Stamper::default(),
            found_behind: Private::new(0),
            starts_over: true,
            has_frozen: AtomicBool::new(false),
            has_spread: AtomicBool::new(false),
        }
    }

    /// For a queue that is mirrored on another host, where a position has to give the offset.
    pub fn never_start_over(&mut self) {
        self.starts_over = false;
    }

    #[inline]
    fn used(&self) -> u64 {
        (self.tail.load(Relaxed)).wrapping_sub(self.head_seen.load(Relaxed))
    }

    fn accept_head(&self, head: u64) -> Result<u64, QueueError> {
        if !(self.head_seen.load(Relaxed)..=self.tail.load(Relaxed)).contains(&head) {
            return Err(QueueError::Corrupt);
        }
        self.head_seen.store(head, Relaxed);
        Ok(head)
    }

    /// How many bytes the reader has taken.
    pub fn refresh_head(&self, cursors: &Cursors) -> Result<u64, QueueError> {
        let head = cursors.read.head.load(Acquire);
        self.taken_seen
            .store(cursors.read.taken.load(Relaxed), Relaxed);
        self.accept_head(head)
    }

    #[inline]
    pub fn is_writable(&self, cursors: &Cursors) -> bool {
        let used_now = || (self.tail.load(Relaxed)).saturating_sub(cursors.read.head.load(Acquire));
        is_roomy(self.used(), self.capacity) || is_roomy(used_now(), self.capacity)
    }

    #[inline(always)]
    pub fn has_room(&self, cursors: &Cursors) -> bool {
        let is_roomy = || is_roomy(self.used(), self.capacity);
        is_roomy() || self.refresh_head(cursors).is_ok() && is_roomy()
    }

    pub fn written(&self) -> u64 {
        self.tail.load(Relaxed)
    }

    /// As last seen. After a freeze, it is where the kernel takes over.
    pub fn delivered(&self) -> u64 {
        self.head_seen.load(Relaxed)
    }

    pub fn has_frozen(&self) -> bool {
        self.has_frozen.load(Relaxed)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Reads the head if `wanted` more bytes would pass `limit` or touch a new page.
    #[inline]
    fn prepare(&self, cursors: &Cursors, wanted: usize, limit: usize) -> Result<(), QueueError> {
        let enters_new_page = self.next(0).start % PAGE + wanted >= PAGE;
        if enters_new_page || self.used() as usize + wanted > limit {
            // Starting over whenever the queue is empty keeps a light flow within one page.
            if !self.start_over(cursors)? || wanted > PAGE {
                self.has_spread.store(true, Relaxed);
            }
        }
        Ok(())
    }

    /// Says whether it could.
    #[inline]
    fn start_over(&self, cursors: &Cursors) -> Result<bool, QueueError> {
        let tail = self.tail.load(Relaxed);
        let is_empty = self.refresh_head(cursors)? == tail && self.starts_over;
        if is_empty {
            self.base.store(tail, Relaxed);
            cursors.written.base.store(tail, Relaxed);
        }
        Ok(is_empty)
    }

    /// Says whether the pages beyond the first have been used, and now hold nothing.
    pub fn shrink(&self, cursors: &Cursors) -> bool {
        self.has_spread.load(Relaxed)
            && self.start_over(cursors) == Ok(true)
            && self.has_spread.swap(false, Relaxed)
    }

    #[inline]
    fn next(&self, len: usize) -> Range<usize> {
        let (tail, base) = (self.tail.load(Relaxed), self.base.load(Relaxed));
        span(tail, base, len, self.capacity)
    }

    /// Where the byte will go that comes `distance` after the next.
    #[inline]
    pub fn offset_ahead(&self, distance: usize) -> usize {
        (self.next(0).start + distance) & (self.capacity - 1)
    }

    /// Where to put the next of `wanted` bytes. It is empty if they have to wait: a small write
    /// goes in whole or not at all, so that writes of several threads do not interleave.
    #[inline]
    pub fn reserve(&self, cursors: &Cursors, wanted: usize) -> Result<Range<usize>, QueueError> {
        self.prepare(cursors, wanted, self.capacity)?;
        let room = self.capacity - self.used() as usize;
        let len = match wanted <= self.capacity / 4 && wanted > room {
            true => 0,
            false => wanted.min(room).min(PIECE),
        };
        Ok(self.next(len))
    }

    /// Where a datagram of `len` bytes starts, unless the queue has reached the reader's limit,
    /// against which each datagram counts `charge` more than its length.
    #[inline]
    pub fn reserve_whole(
        &self,
        cursors: &Cursors,
        len: usize,
        charge: usize,
    ) -> Result<Option<usize>, QueueError> {
        let datagrams = self.datagrams.load(Relaxed);
        let limit = || {
            let queued = datagrams.saturating_sub(self.taken_seen.load(Relaxed)) as usize;
            let limit = cursors.requests.limit.load(Relaxed) as usize;
            self.capacity
                .min(limit)
                .checked_sub(queued.saturating_mul(charge))
        };
        self.prepare(cursors, len, limit().unwrap_or(0))?;
        let used = self.used() as usize;
        let fits = limit().is_some_and(|limit| used <= limit) && used + len <= self.capacity;
        self.datagrams.store(datagrams + u64::from(fits), Relaxed);
        Ok(fits.then(|| self.next(0).start))
    }

    /// Shows the reader `len` reserved bytes. The caller then looks at the reader's requests.
    #[inline]
    pub fn publish(&self, cursors: &Cursors, len: usize) {
        self.advance(cursors, len);
        fence(SeqCst);
    }

    /// [`Self::publish`] without its fence.
    #[inline]
    pub fn advance(&self, cursors: &Cursors, len: usize) {
        let tail = self.tail.load(Relaxed) + len as u64;
        self.tail.store(tail, Relaxed);
        cursors.written.tail.store(tail, Release);
    }

    /// Called before `len` bytes are shown, if the reader wants stamps. One that `has_answered` since
    /// the last write is taken to have read the oldest, which spares a look at its head.
    #[inline(never)]
    pub fn stamp(&self, cursors: &Cursors, len: usize, has_answered: bool) {
        let (now, has_room) = (Cycle::now(), || self.stamper.has_room(self.delivered()));
        if now.0 < self.found_behind.load(Relaxed) + STAMPING_PAUSE {
            return;
        }
        match has_answered || has_room() || self.refresh_head(cursors).is_ok() && has_room() {
            true => (self.stamper).put(&cursors.written.stamps, self.written() + len as u64, now),
            false => self.found_behind.store(now.0, Relaxed),
        }
    }

    /// Stops the reader for good, and returns where the bytes lie that neither it nor a proxy has
    /// taken. Fails with [`QueueError::TakenBack`] while a proxy is at work.
    pub fn freeze(&self, cursors: &Cursors) -> Result<[Range<usize>; 2], QueueError> {
        cursors.set_writer_phase(WriterPhase::TakingBack);
        let head = match cursors.read.head.fetch_or(FROZEN, AcqRel) {
            head if head & FROZEN == 0 => Some(head),
            _ => cursors.written.returned.load(Acquire).checked_sub(1),
        };
        let head = self.accept_head(head.ok_or(QueueError::TakenBack)?)?;
        self.has_frozen.store(true, Relaxed);
        let (base, unread) = (self.base.load(Relaxed), self.used() as usize);
        Ok(spans(head, base, unread, self.capacity))
    }
}

pub struct Reader {
    /// A power of two.
    capacity: usize,
    head: Private,
    /// Reading these takes their cache line from the writer, so they are read only when needed.
    /// The base cannot move while there are unread bytes.
    tail_seen: Private,
    base_seen: Private,
}

impl Reader {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            head: Private::new(0),
            tail_seen: Private::new(0),
            base_seen: Private::new(0),
        }
    }

    /// How many bytes have ever been written. Unchecked: good only for noticing a change.
    #[inline]
    pub fn arrivals(&self, cursors: &Cursors) -> u64 {
        cursors.written.tail.load(Acquire)
    }

    /// Unchecked too: a thread that races with a read may get a stale answer.
    #[inline]
    pub fn unread(&self, cursors: &Cursors) -> usize {
        let unread = (self.arrivals(cursors)).saturating_sub(cursors.read.head.load(Acquire));
        self.capacity.min(unread as usize)
    }

    pub fn consumed(&self) -> u64 {
        self.head.load(Relaxed)
    }

    /// How many bytes were unread when [`Self::peek`] last looked.
    #[inline]
    pub fn seen_unread(&self) -> usize {
        (self.tail_seen.load(Relaxed)).wrapping_sub(self.head.load(Relaxed)) as usize
    }

    /// Where the next byte will be, unless the writer has started over.
    #[inline]
    pub fn next_offset(&self) -> usize {
        let base = self.base_seen.load(Relaxed);
        span(self.head.load(Relaxed), base, 0, self.capacity).start
    }

    /// Where the byte lies that comes `distance` after the next, if it is known to have come.
    #[inline]
    pub fn offset_ahead(&self, distance: usize) -> Option<usize> {
        let has_come = self.head.load(Relaxed) + (distance as u64) < self.tail_seen.load(Relaxed);
        has_come.then(|| (self.next_offset() + distance) & (self.capacity - 1))
    }

    /// Where at most `wanted` unread bytes lie, after the first `skip`.
    #[inline]
    pub fn peek(
        &self,
        cursors: &Cursors,
        skip: usize,
        wanted: usize,
    ) -> Result<Range<usize>, QueueError> {
        let head = self.head.load(Relaxed);
        if self.tail_seen.load(Relaxed).saturating_sub(head) < (skip + wanted).max(1) as u64 {
            self.tail_seen.store(self.arrivals(cursors), Relaxed);
            self.base_seen
                .store(cursors.written.base.load(Relaxed), Relaxed);
        }
        let unread = self.tail_seen.load(Relaxed).wrapping_sub(head);
        match cursors.read.head.load(Acquire) {
            shared if shared == head | FROZEN => return Err(QueueError::TakenBack),
            shared if shared != head || unread > self.capacity as u64 => {
                return Err(QueueError::Corrupt);
            }
            _ => {}
        }
        let len = (unread as usize)
            .saturating_sub(skip)
            .min(wanted)
            .min(PIECE);
        let base = self.base_seen.load(Relaxed);
        Ok(span(head + skip as u64, base, len, self.capacity))
    }

    /// [`Self::commit`] for a queue whose writer neither takes bytes back nor waits for room.
    #[inline]
    pub fn advance(&self, cursors: &Cursors, len: usize) {
        let next = self.head.load(Relaxed) + len as u64;
        self.head.store(next, Relaxed);
        cursors.read.head.store(next, Release);
    }

    /// Makes `len` copied bytes ours, unless the writer took them back first. Returns the waiter
    /// slots that were waiting for the room.
    #[inline]
    pub fn commit(&self, cursors: &Cursors, len: usize) -> Result<u64, QueueError> {
        let head = self.head.load(Relaxed);
        let next = head + len as u64;
        let shared = &cursors.read.head;
        (shared.compare_exchange(head, next, SeqCst, Acquire))
            .map_err(|_| QueueError::TakenBack)?;
        self.head.store(next, Relaxed);
        // On x86 the exchange above is a full barrier already.
        if cfg!(any(loom, not(target_arch = "x86_64"))) {
            fence(SeqCst);
        }
        let wakes = cursors.requests.awaiting_room.is_armed()
            && is_roomy(self.arrivals(cursors).wrapping_sub(next), self.capacity);
        Ok(if wakes {
            cursors.take_awaiting_room()
        } else {
            0
        })
    }
}
