//! A borrowed connection's bytes and sequence numbers, in a file that the guardian holds too.
//!
//! The process can die at any instruction, so each store leaves a state from which the kernel can
//! go on. Each direction is a circle whose capacity doubles as needed. A capacity has a place of its
//! own in the file, so the old circle stays whole while the new is filled, and a light flow touches
//! one page.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use rustix::fs::MemfdFlags;
use zerocopy::IntoBytes;

use crate::proto::tcp::{Snapshot, Standing, Window, Wrapped};
use crate::sys::mapping::{Mapping, file_size_allowed};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

const SMALLEST_CIRCLE: usize = 1024;
/// It bounds what a process can make the guardian read.
pub const LARGEST_CIRCLE: usize = 64 << 20;

// The header's words.
const PHASE: usize = 0;
const MSS_CLAMP: usize = 1;
const SEND_NEXT: usize = 2;
const SEND_WINDOW: usize = 3;
const RECEIVE_WINDOW_END: usize = 4;
/// For each circle, its first and last sequence numbers and then its capacity.
const CIRCLES: usize = 5;
const WORDS: usize = CIRCLES + 4;

/// Who has the truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The kernel socket, though it may be half parked.
    Kernel,
    Ledger,
    /// The kernel socket, which was rebuilt from the ledger and may lack its last outgoing bytes.
    Rebuilt,
}

#[derive(Clone, Copy)]
enum Circle {
    Outgoing,
    Unread,
}

impl Circle {
    fn word(self) -> usize {
        CIRCLES + 2 * self as usize
    }

    /// Where `len` bytes from `sequence` on lie in the file, and how many at each place.
    #[inline(always)]
    fn pieces(self, capacity: usize, sequence: u32, len: usize) -> [(usize, usize); 2] {
        let (start, at) = (
            (2 + self as usize) * capacity,
            sequence as usize & (capacity - 1),
        );
        let first = len.min(capacity - at);
        [(start + at, first), (start, len - first)]
    }
}

#[inline(always)]
fn pack(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn unpack(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

/// An empty file, which stands for [`Phase::Kernel`].
pub fn create() -> Result<PrivateFd> {
    PrivateFd::open(|| rustix::fs::memfd_create("sockaccel-ledger", MemfdFlags::CLOEXEC))
}

/// The writing end.
pub struct Ledger(Mapping);

#[derive(Clone, Copy)]
struct Header<'a>(&'a [AtomicU64; WORDS]);

impl Header<'_> {
    #[inline(always)]
    fn get(self, index: usize) -> u64 {
        self.0[index].load(Relaxed)
    }

    /// Only a death comes between us and the reader, so the compiler's order is all that counts.
    #[inline(always)]
    fn set(self, index: usize, value: u64) {
        self.0[index].store(value, Release);
        compiler_fence(SeqCst);
    }
}

impl Ledger {
    /// Fails with ENOBUFS if either of the `capacities` is too large.
    pub fn open(
        file: &PrivateFd,
        capacities: [usize; 2],
        mss_clamp: u32,
        first: &Standing<'_>,
    ) -> Result<Self> {
        let largest = capacities
            .into_iter()
            .fold(SMALLEST_CIRCLE, usize::max)
            .next_power_of_two();
        match 4 * largest {
            _ if largest > LARGEST_CIRCLE => Err(Errno::NOBUFS),
            len if !file_size_allowed(len as u64) => Err(Errno::NOMEM),
            len => file.with(|fd| {
                rustix::fs::ftruncate(fd, len as u64).and_then(|()| Mapping::new(fd, 0, len))
            }),
        }
        .map(Self)
        .inspect(|ledger| {
            let (header, first_unread) = (ledger.header(), first_unread(first));
            for (circle, start) in [
                (Circle::Outgoing, first.send_unacknowledged),
                (Circle::Unread, first_unread),
            ] {
                header.set(circle.word(), pack(start, start));
                header.set(circle.word() + 1, SMALLEST_CIRCLE as u64);
            }
            header.set(MSS_CLAMP, mss_clamp.into());
            ledger.follow(first);
        })
    }

    #[inline(always)]
    fn header(&self) -> Header<'_> {
        Header(self.0.words().first_chunk().expect("a page at least"))
    }

    pub fn set_phase(&self, phase: Phase) {
        self.header().set(PHASE, phase as u64);
    }

    /// Call it before any segment leaves that tells of what has changed, and before a send returns.
    #[inline(always)]
    pub fn follow(&self, now: &Standing<'_>) {
        let (header, window) = (self.header(), now.window);
        let outgoing = (now.send_unacknowledged, now.outgoing);
        self.mirror(header, Circle::Outgoing, outgoing);
        self.mirror(header, Circle::Unread, (first_unread(now), now.unread));
        header.set(SEND_NEXT, now.send_next.into());
        header.set(SEND_WINDOW, pack(window.snd_wnd, window.max_window));
        let window_end = window.rcv_wup.wrapping_add(window.rcv_wnd);
        header.set(RECEIVE_WINDOW_END, window_end.into());
    }

    /// Call it before a segment leaves that ends there. The kernel would ignore its ACK otherwise.
    #[inline(always)]
    pub fn note_sending(&self, end: u32) {
        let header = self.header();
        if end.wrapping_sub(header.get(SEND_NEXT) as u32) as i32 > 0 {
            header.set(SEND_NEXT, end.into());
        }
    }

    #[inline(always)]
    fn mirror(&self, header: Header<'_>, circle: Circle, (start, bytes): (u32, Wrapped<'_>)) {
        let (word, len) = (circle.word(), bytes.len());
        if len > 0 {
            let kept = (unpack(header.get(word))[1].wrapping_sub(start) as i32).max(0) as usize;
            if kept < len {
                // What has been let go of is about to be overwritten.
                header.set(word, pack(start, start.wrapping_add(kept as u32)));
                self.append(header, circle, (start, bytes), kept);
            }
        }
        header.set(word, pack(start, start.wrapping_add(len as u32)));
    }

    /// Copies all but the first `kept` bytes, or all of them into a larger circle.
    #[inline(always)]
    fn append(
        &self,
        header: Header<'_>,
        circle: Circle,
        (start, bytes): (u32, Wrapped<'_>),
        kept: usize,
    ) {
        let (capacity, len) = (header.get(circle.word() + 1) as usize, bytes.len());
        if len <= capacity {
            let new = bytes.slices(kept, len - kept);
            return self.write(circle, capacity, start.wrapping_add(kept as u32), new);
        }
        let capacity = len.next_power_of_two();
        self.write_pieces(circle, capacity, start, bytes.slices(0, len));
        header.set(circle.word() + 1, capacity as u64);
    }

    #[inline(always)]
    fn write(&self, circle: Circle, capacity: usize, sequence: u32, bytes: [&[u8]; 2]) {
        match circle.pieces(capacity, sequence, bytes[0].len()) {
            [(offset, _), (_, 0)] if bytes[1].is_empty() => self.copy(bytes[0], offset),
            _ => self.write_pieces(circle, capacity, sequence, bytes),
        }
    }

    #[inline(never)]
    fn write_pieces(&self, circle: Circle, capacity: usize, mut sequence: u32, bytes: [&[u8]; 2]) {
        for part in bytes {
            let [(offset, len), (wrapped, _)] = circle.pieces(capacity, sequence, part.len());
            self.copy(&part[..len], offset);
            self.copy(&part[len..], wrapped);
            sequence = sequence.wrapping_add(part.len() as u32);
        }
    }

    #[inline(always)]
    fn copy(&self, bytes: &[u8], offset: usize) {
        assert!(offset <= self.0.size() && bytes.len() <= self.0.size() - offset);
        // SAFETY: the range is within the mapping, which no slice of bytes covers.
        unsafe {
            let target = self.0.start().as_ptr().add(offset);
            ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len());
        }
    }
}

#[inline(always)]
fn first_unread(now: &Standing<'_>) -> u32 {
    now.receive_next.wrapping_sub(now.unread.len() as u32)
}

/// What a dead process has left, with no timestamp.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub phase: Phase,
    pub mss_clamp: u32,
    pub state: Snapshot,
}

/// Nothing in the file is trusted.
pub fn read(file: BorrowedFd<'_>) -> Result<Entry> {
    // Holes would cost us memory that the writer has not paid for.
    let filled = rustix::fs::fstat(file)?.st_blocks as usize * 512;
    let mut header = [0u64; WORDS];
    rustix::io::pread(file, header.as_mut_bytes(), 0)?;
    let phases = [Phase::Kernel, Phase::Ledger, Phase::Rebuilt];
    let phase = *phases.get(header[PHASE] as usize).ok_or(Errno::PROTO)?;
    let bytes_of = |circle: Circle| {
        let ([start, end], capacity) = (
            unpack(header[circle.word()]),
            header[circle.word() + 1] as usize,
        );
        let len = end.wrapping_sub(start) as usize;
        if len > filled
            || !capacity.is_power_of_two()
            || !(len..=LARGEST_CIRCLE).contains(&capacity)
        {
            return Err(Errno::PROTO);
        }
        let (mut bytes, mut done) = (vec![0; len], 0);
        for (offset, len) in circle.pieces(capacity, start, len) {
            done += rustix::io::pread(file, &mut bytes[done..done + len], offset as u64)?;
        }
        (done == len)
            .then_some((start, bytes, end))
            .ok_or(Errno::PROTO)
    };
    let mut state = Snapshot::default();
    if phase != Phase::Kernel {
        (state.send_unacknowledged, state.outgoing, _) = bytes_of(Circle::Outgoing)?;
        (_, state.unread, state.receive_next) = bytes_of(Circle::Unread)?;
        let ahead =
            |word: usize, of: u32| ((header[word] as u32).wrapping_sub(of) as i32).max(0) as u32;
        state.sent =
            (ahead(SEND_NEXT, state.send_unacknowledged) as usize).min(state.outgoing.len());
        let [snd_wnd, max_window] = unpack(header[SEND_WINDOW]);
        state.window = Window {
            snd_wl1: state.receive_next,
            snd_wnd,
            max_window,
            rcv_wnd: ahead(RECEIVE_WINDOW_END, state.receive_next),
            rcv_wup: state.receive_next,
        };
    }
    let mss_clamp = header[MSS_CLAMP] as u32;
    Ok(Entry {
        phase,
        mss_clamp,
        state,
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn stream(start: u32, len: usize) -> Vec<u8> {
        let byte = |offset| (start.wrapping_add(offset).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        (0..len as u32).map(byte).collect()
    }

    #[test]
    fn it_reads_back_as_the_circles_wrap_grow_and_skip_ahead() {
        let (mut random, file) = (fastrand::Rng::with_seed(1), create().unwrap());
        let mut state = Snapshot {
            send_unacknowledged: u32::MAX - 9000,
            receive_next: u32::MAX - 70_000,
            ..Snapshot::default()
        };
        let ledger = Ledger::open(&file, [60_000; 2], 1460, &state.standing()).unwrap();
        assert_eq!(file.with(read).unwrap().phase, Phase::Kernel);
        ledger.set_phase(Phase::Ledger);
        for round in 0..2000 {
            let mut step = |start: u32, len: usize| {
                let grown = len + random.usize(..=(round * 10).min(60_000 - len));
                let gone = if random.bool() {
                    grown
                } else {
                    random.usize(..=grown)
                };
                let start = start.wrapping_add(gone as u32);
                (start, stream(start, grown - gone))
            };
            (state.send_unacknowledged, state.outgoing) =
                step(state.send_unacknowledged, state.outgoing.len());
            let (first, unread) = step(
                state.receive_next.wrapping_sub(state.unread.len() as u32),
                state.unread.len(),
            );
            (state.receive_next, state.unread) = (first.wrapping_add(unread.len() as u32), unread);
            state.sent = random.usize(..=state.outgoing.len());
            (state.window.snd_wl1, state.window.rcv_wup) = (state.receive_next, state.receive_next);
            let (mut buffer, len) = (state.outgoing.clone(), state.outgoing.len());
            let head = random.usize(..=len);
            buffer.rotate_right(head);
            let outgoing = Wrapped::new(&buffer, head, len);
            ledger.follow(&Standing {
                outgoing,
                ..state.standing()
            });
            assert!(file.with(read).unwrap().state == state, "round {round}");
        }
    }

    #[test]
    fn a_header_that_cannot_be_right_is_refused() {
        let file = create().unwrap();
        let ledger = Ledger::open(&file, [0; 2], 0, &Snapshot::default().standing()).unwrap();
        ledger.set_phase(Phase::Ledger);
        for (word, value) in [
            (PHASE, 3),
            (CIRCLES, pack(0, 1025)),
            (CIRCLES + 1, 0),
            (CIRCLES + 1, 1 << 40),
        ] {
            let usual = ledger.header().0[word].swap(value, Relaxed);
            assert_eq!(file.with(read), Err(Errno::PROTO));
            ledger.header().set(word, usual);
        }
    }
}
