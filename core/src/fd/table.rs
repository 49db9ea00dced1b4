//! What each descriptor is, for hooks to choose their way by. Reading it takes no lock, so it is
//! only a hint. An entry changes while what it names is locked.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32};

use crate::sys::allocator;
use crate::sys::atomic_ref::AtomicRef;

const CHUNK: usize = 1024;
/// Descriptors from 4,194,304 up stay on the kernel.
const CHUNKS: usize = 4096;

/// An entry for each descriptor, in chunks that are never freed.
#[repr(C)]
pub struct FdMap<E: 'static> {
    /// Most programs' descriptors, which take one load to find.
    first: [E; CHUNK],
    chunks: [AtomicRef<[E; CHUNK]>; CHUNKS],
}

impl<E> FdMap<E> {
    pub(super) const fn new(first: [E; CHUNK]) -> Self {
        let chunks = [const { AtomicRef::none() }; _];
        Self { first, chunks }
    }

    #[inline(always)]
    pub(super) fn get(&self, fd: RawFd) -> Option<&E> {
        let later = || Some(&self.chunks.get(fd as usize / CHUNK)?.get()?[fd as usize % CHUNK]);
        self.first.get(fd as usize).or_else(later)
    }

    pub(super) fn get_or_make(&self, fd: RawFd, empty: fn() -> E) -> Option<&E> {
        if self.get(fd).is_none() {
            let fresh: Box<[E]> = std::iter::repeat_with(empty).take(CHUNK).collect();
            (self.chunks.get(fd as usize / CHUNK)?).fill(fresh.try_into().ok()?);
        }
        self.get(fd)
    }
}

/// The lowest bit says UDP, and the next that a ring carries the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Unknown = 0,
    TcpOnKernel = 4,
    UdpOnKernel = 5,
    TcpOnRing = 6,
    UdpOnRing = 7,
    EpollSet = 8,
    IoUring = 16,
}

static MARKS: FdMap<AtomicU8> = FdMap::new([const { AtomicU8::new(0) }; _]);
/// Filled in only by a process that is sent sockets, and has to know whether it has one already.
static INODES: FdMap<AtomicU32> = FdMap::new([const { AtomicU32::new(0) }; _]);
static HIGHEST_EVER: AtomicI32 = AtomicI32::new(-1);
static HAS_BORROWED: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn bits(fd: RawFd) -> u8 {
    MARKS.get(fd).map_or(0, |mark| mark.load(Relaxed))
}

#[inline]
pub fn is_known(fd: RawFd) -> bool {
    bits(fd) != 0
}

#[inline]
pub fn is_udp(fd: RawFd) -> bool {
    bits(fd) & 1 != 0
}

#[inline]
pub fn is_on_ring(fd: RawFd) -> bool {
    bits(fd) & 2 != 0
}

#[inline]
pub fn is_stream_on_kernel(fd: RawFd) -> bool {
    bits(fd) == Mark::TcpOnKernel as u8
}

#[inline]
pub fn is_io_uring(fd: RawFd) -> bool {
    bits(fd) == Mark::IoUring as u8
}

/// Whether a number that the kernel gives out anew could lead to a ring.
#[inline]
pub fn has_borrowed() -> bool {
    HAS_BORROWED.load(Relaxed)
}

/// No known descriptor is higher.
#[inline]
pub fn highest_known() -> RawFd {
    HIGHEST_EVER.load(Relaxed)
}

pub fn known_within(range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    (*range.start()..=highest_known().min(*range.end())).filter(|&fd| is_known(fd))
}

pub fn can_hold(fd: RawFd) -> bool {
    (fd as usize) < CHUNK * CHUNKS && !allocator::is_short()
}

/// What [`note_inode`] was told of the socket `fd`.
pub fn inode(fd: RawFd) -> Option<u32> {
    Some(INODES.get(fd)?.load(Relaxed)).filter(|&inode| inode != 0)
}

pub fn note_inode(fd: RawFd, inode: u32) {
    if let Some(entry) = INODES.get_or_make(fd, AtomicU32::default) {
        entry.store(inode, Relaxed);
    }
}

pub fn mark(fd: RawFd, mark: Mark) {
    if mark == Mark::Unknown && inode(fd).is_some() {
        note_inode(fd, 0);
    }
    if let Some(entry) = MARKS.get_or_make(fd, AtomicU8::default) {
        HIGHEST_EVER.fetch_max(fd, Relaxed);
        entry.store(mark as u8, Relaxed);
    }
    if matches!(mark, Mark::TcpOnRing | Mark::UdpOnRing) {
        HAS_BORROWED.store(true, Relaxed);
    }
}
