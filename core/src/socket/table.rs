//! The descriptor table: which numbers are sockets and epoll sets that we know. Reading it takes
//! no lock. An entry changes only while what it names is locked.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use super::epoll_set::EpollSet;
use super::pool::{Handle, Locked, Pool, Slot};
use super::state::Socket;
use crate::sys::allocator;

const CHUNK: usize = 1024;
/// Descriptors from 4,194,304 up stay on the kernel.
const CHUNKS: usize = 4096;
/// The low bit of an entry says what its slot holds, and the next two describe a socket.
const SOCKET: usize = 0;
const EPOLL_SET: usize = 1;
const UDP: usize = 2;
const ON_RING: usize = 4;
const MARKS: usize = 7;

type Chunk = [AtomicPtr<()>; CHUNK];

static TABLE: [AtomicPtr<Chunk>; CHUNKS] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
/// Most programs' descriptors, which take one load to find. The table leaves their place empty.
static FIRST_CHUNK: Chunk = [const { AtomicPtr::new(ptr::null_mut()) }; _];
static HIGHEST_EVER: AtomicI32 = AtomicI32::new(-1);

pub(super) static SOCKETS: Pool<Socket> = Pool::new(Socket::distrust);
/// After a panic a set loses its members anyway, as their flows are given back.
pub(super) static SETS: Pool<EpollSet> = Pool::new(|_| ());

#[inline]
fn entry(fd: RawFd) -> Option<&'static AtomicPtr<()>> {
    FIRST_CHUNK.get(fd as usize).or_else(|| {
        let chunk = TABLE.get(fd as usize / CHUNK)?.load(Acquire);
        // SAFETY: a published chunk is never freed.
        Some(&unsafe { chunk.as_ref() }?[fd as usize % CHUNK])
    })
}

#[inline]
pub fn is_known(fd: RawFd) -> bool {
    entry(fd).is_some_and(|entry| !entry.load(Relaxed).is_null())
}

#[inline]
pub fn is_udp(fd: RawFd) -> bool {
    entry(fd).is_some_and(|entry| entry.load(Relaxed).addr() & UDP != 0)
}

/// Only a hint, since the socket is not locked.
#[inline]
pub fn is_on_ring(fd: RawFd) -> bool {
    entry(fd).is_some_and(|entry| entry.load(Relaxed).addr() & ON_RING != 0)
}

/// Only a hint, as above.
#[inline]
pub fn is_stream_on_kernel(fd: RawFd) -> bool {
    let is_plain_socket = |found: *mut ()| !found.is_null() && found.addr() & MARKS == SOCKET;
    entry(fd).is_some_and(|entry| is_plain_socket(entry.load(Relaxed)))
}

/// No known descriptor is higher.
#[inline]
pub fn highest_known() -> RawFd {
    HIGHEST_EVER.load(Relaxed)
}

pub fn known_within(range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    (*range.start()..=highest_known().min(*range.end())).filter(|&fd| is_known(fd))
}

/// # Safety
/// Entries of this `kind` must point to slots of `T`.
#[inline(always)]
unsafe fn find<T>(fd: RawFd, kind: usize) -> Option<Locked<T>> {
    let entry = entry(fd)?;
    loop {
        let found = entry.load(Acquire);
        if found.is_null() || found.addr() & 1 != kind {
            return None;
        }
        // SAFETY: the caller vouches for the type, and slots are never freed.
        let locked =
            unsafe { &*found.map_addr(|address| address & !MARKS).cast::<Slot<T>>() }.lock();
        if entry.load(Acquire) == found {
            return locked;
        }
    }
}

#[inline(always)]
pub fn socket(fd: RawFd) -> Option<Locked<Socket>> {
    // SAFETY: only `enter_socket` makes entries of this kind.
    unsafe { find(fd, SOCKET) }
}

#[inline(always)]
pub fn epoll_set(fd: RawFd) -> Option<Locked<EpollSet>> {
    // SAFETY: only `enter_set` makes entries of this kind.
    unsafe { find(fd, EPOLL_SET) }
}

pub(super) fn can_hold(fd: RawFd) -> bool {
    (fd as usize) < CHUNK * CHUNKS && !allocator::is_short()
}

pub(super) fn enter_socket(fd: RawFd, socket: &Socket) {
    let protocol = if socket.is_stream() { 0 } else { UDP };
    let path = if socket.is_on_ring() { ON_RING } else { 0 };
    let slot = ptr::from_ref(socket.handle.slot());
    enter(fd, slot.cast(), SOCKET | protocol | path);
}

/// Called when a socket has moved between the kernel and a ring.
pub(super) fn note_path(socket: &Socket) {
    let descriptors = socket.descriptors.iter().copied();
    (descriptors.filter(|&fd| names(fd, socket.handle))).for_each(|fd| enter_socket(fd, socket));
}

pub(super) fn enter_set(fd: RawFd, set: Handle<EpollSet>) {
    enter(fd, ptr::from_ref(set.slot()).cast(), EPOLL_SET);
}

fn enter(fd: RawFd, slot: *const (), kind: usize) {
    if entry(fd).is_none()
        && let Some(chunk) = TABLE.get(fd as usize / CHUNK)
    {
        let fresh = Box::into_raw(Box::new([const { AtomicPtr::new(ptr::null_mut()) }; _]));
        if (chunk.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire)).is_err() {
            // SAFETY: `fresh` came from `Box::into_raw` and nobody else has seen it.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    if let Some(entry) = entry(fd) {
        HIGHEST_EVER.fetch_max(fd, Relaxed);
        entry.store(slot.wrapping_byte_add(kind).cast_mut(), Release);
    }
}

pub(super) fn clear(fd: RawFd) {
    if let Some(entry) = entry(fd) {
        entry.store(ptr::null_mut(), Release);
    }
}

pub(super) fn names(fd: RawFd, socket: Handle<Socket>) -> bool {
    entry(fd).is_some_and(|entry| {
        entry.load(Relaxed).addr() & !MARKS == ptr::from_ref(socket.slot()).addr()
    })
}
