//! Copies of a process's accelerated traffic, for `accel capture`.
//!
//! The service thread starts and ends a capture. A tap only copies into a buffer, or counts a drop:
//! it makes no system call, and never waits for the reader.

pub mod buffer;
pub mod format;
mod session;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use crate::shm::circular::Source;
use crate::sys::buffers::Buffers;
use crate::sys::flags::FLAGS;
use format::{Record, kind};
pub use session::start_if_requested;

/// Runs `tap` while a capture is on. Otherwise it costs one load, and its code is out of the way.
#[inline(always)]
pub fn if_capturing(tap: impl FnOnce()) {
    #[cold]
    #[inline(never)]
    fn run(tap: impl FnOnce()) {
        tap();
    }
    if is_capturing() {
        run(tap);
    }
}

#[inline(always)]
pub fn is_capturing() -> bool {
    FLAGS.is_capturing.load(Relaxed)
}

/// Adds the first `len` bytes of `payload`, unless none of their socket's `descriptors` is wanted.
pub fn add(record: Record, descriptors: Option<&[RawFd]>, payload: Buffers<'_>, len: usize) {
    session::with(|session| session.add(record, descriptors, Source::Buffers(payload), len));
}

fn add_frame(record: Record, frame: &[u8]) {
    session::with(|session| session.add(record, None, Source::Bytes(frame), frame.len()));
}

#[inline(always)]
pub(crate) fn frame_sent(frame: &[u8], checksums_offloaded: bool) {
    if_capturing(move || {
        let kind = match checksums_offloaded {
            true => kind::FRAME_WITHOUT_CHECKSUMS,
            false => kind::FRAME,
        };
        add_frame(Record::new(kind, true), frame);
    });
}

#[inline(always)]
pub(crate) fn frame_received(frame: &[u8]) {
    if_capturing(move || add_frame(Record::new(kind::FRAME, false), frame));
}
