//! The floor: what two processes that trust each other and never sleep can do over shared memory.

use std::cell::UnsafeCell;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use sockaccel_core::sys::copy;

use super::{Idle, Role};
use crate::bench::plan::MESSAGE_BYTES;

const QUEUE_BYTES: usize = 256 * 1024;
/// A large message is copied in pieces, so that the reader copies while the writer does.
const PIECE_BYTES: usize = 32 * 1024;
const WORDS: usize = MESSAGE_BYTES / 8;

/// Two cache lines, since CPUs prefetch lines in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

/// Valid when all zero.
#[repr(C)]
pub struct Memory {
    queue: UnsafeCell<[u8; QUEUE_BYTES]>,
    written: Apart<AtomicUsize>,
    read: Apart<AtomicUsize>,
    to_server: Apart<[AtomicU64; WORDS]>,
    to_client: Apart<[AtomicU64; WORDS]>,
    hung_up: Apart<AtomicBool>,
}

/// Makes the memory for one run. Child processes inherit the descriptor.
pub fn create() -> Result<OwnedFd> {
    let fd =
        memfd_create("accel-bench", MemfdFlags::empty()).context("cannot make shared memory")?;
    ftruncate(&fd, size_of::<Memory>() as u64)?;
    Ok(fd)
}

/// Maps the memory for the rest of the process's life.
pub fn map(fd: RawFd) -> Result<&'static Memory> {
    // SAFETY: the descriptor was inherited from `create`, and this process never closes it.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let len = size_of::<Memory>();
    ensure!(
        fstat(fd)?.st_size as usize == len,
        "the shared memory has the wrong size"
    );
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::POPULATE;
    // SAFETY: a new page-aligned mapping of a whole `Memory`, never unmapped. It starts as zeros,
    // and the other end changes it only through the types below.
    Ok(unsafe { &*mmap(ptr::null_mut(), len, access, flags, fd, 0)?.cast() })
}

/// One end's use of the memory. Dropping it hangs up.
struct Attachment {
    memory: &'static Memory,
    idle: Idle,
}

impl Attachment {
    #[inline]
    fn wait_until(&self, mut ready: impl FnMut() -> bool) -> io::Result<()> {
        while !ready() {
            if self.memory.hung_up.0.load(Relaxed) {
                return Err(ErrorKind::BrokenPipe.into());
            }
            self.idle.pause();
        }
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.memory.hung_up.0.store(true, Relaxed);
    }
}

/// Round trips in one cache line each way. There is no flag: a message has arrived when its last
/// word differs from that of the one before.
pub struct Mailbox {
    attachment: Attachment,
    inbox: &'static [AtomicU64; WORDS],
    outbox: &'static [AtomicU64; WORDS],
    last_word: u64,
}

impl Mailbox {
    pub fn new(memory: &'static Memory, role: Role, idle: Idle) -> Self {
        let (inbox, outbox) = match role {
            Role::Server => (&memory.to_server.0, &memory.to_client.0),
            _ => (&memory.to_client.0, &memory.to_server.0),
        };
        Self {
            attachment: Attachment { memory, idle },
            inbox,
            outbox,
            last_word: 0,
        }
    }
}

impl Read for Mailbox {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let last = &self.inbox[WORDS - 1];
        self.attachment
            .wait_until(|| last.load(Acquire) != self.last_word)?;
        self.last_word = last.load(Relaxed);
        let (words, _) = buffer[..MESSAGE_BYTES].as_chunks_mut();
        for (bytes, word) in words.iter_mut().zip(self.inbox) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        Ok(MESSAGE_BYTES)
    }
}

impl Write for Mailbox {
    #[inline]
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let (words, _) = message[..MESSAGE_BYTES].as_chunks();
        for (bytes, word) in words.iter().zip(self.outbox) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
        Ok(MESSAGE_BYTES)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A plain ring of bytes: one end only writes and the other only reads, with one copy each.
pub struct ByteQueue {
    attachment: Attachment,
    /// The bytes that this end has moved.
    position: usize,
    /// How far it may go before it has to look at the other end's position again.
    limit: usize,
}

impl ByteQueue {
    pub fn new(memory: &'static Memory, idle: Idle) -> Self {
        Self {
            attachment: Attachment { memory, idle },
            position: 0,
            limit: 0,
        }
    }

    /// Takes the next contiguous piece, staying at most `lead` bytes ahead of `other`.
    #[inline]
    fn claim(
        &mut self,
        wanted: usize,
        other: &AtomicUsize,
        lead: usize,
    ) -> io::Result<(*mut u8, usize)> {
        if self.position == self.limit {
            self.attachment.wait_until(|| {
                self.limit = other.load(Acquire).wrapping_add(lead);
                self.limit != self.position
            })?;
        }
        let offset = self.position % QUEUE_BYTES;
        let available = self.limit.wrapping_sub(self.position);
        let len = available
            .min(wanted)
            .min(PIECE_BYTES.min(QUEUE_BYTES - offset));
        self.position = self.position.wrapping_add(len);
        let queue = self.attachment.memory.queue.get().cast::<u8>();
        Ok((queue.wrapping_add(offset), len))
    }
}

impl Read for ByteQueue {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let memory = self.attachment.memory;
        let (piece, len) = self.claim(buffer.len(), &memory.written.0, 0)?;
        // SAFETY: the piece is inside the queue, and the writer leaves it alone until `read` moves.
        unsafe { copy::payload(piece, buffer.as_mut_ptr(), len) };
        memory.read.0.store(self.position, Release);
        Ok(len)
    }
}

impl Write for ByteQueue {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let memory = self.attachment.memory;
        let (piece, len) = self.claim(bytes.len(), &memory.read.0, QUEUE_BYTES)?;
        // SAFETY: the piece is inside the queue, and the reader leaves it alone until `written` moves.
        unsafe { copy::payload(bytes.as_ptr(), piece, len) };
        memory.written.0.store(self.position, Release);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
