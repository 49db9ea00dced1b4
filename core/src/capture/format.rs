//! What a process and `accel capture` share: some words of the stats file's header, and a buffer
//! further on in that file.
//!
//! The tool takes [`LOCK`], writes its request, and last of all a new ticket. The process makes the
//! buffer and answers with the ticket. It removes the buffer once the lock or the ticket has gone.

use std::ops::{Range, RangeInclusive};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use arrayvec::ArrayVec;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::stats::format::{BASELINE_OFFSET, MAX_FILE_BYTES, header};
use crate::sys::mapping::PAGE;
use crate::sys::{Errno, Result};

pub const VERSION: u64 = 1;
pub const BUFFER_OFFSET: u64 = BASELINE_OFFSET + MAX_FILE_BYTES as u64;
pub const BUFFER_BYTES: RangeInclusive<usize> = 1 << 20..=256 << 20;
/// The bytes of the file on which the tool holds a lock for as long as it lives.
pub const LOCK: Range<i64> = 0..1;
pub const MOST_DESCRIPTOR_RANGES: usize = 12;
/// What fits in an IPv4 packet behind a TCP header. A longer part of a stream is split.
pub const LARGEST_SEGMENT: usize = u16::MAX as usize - 40;

/// The first four keep their meaning in every version.
#[derive(Clone, Copy)]
pub(super) enum Word {
    Ticket,
    Version,
    AnsweredTicket,
    /// 0, or why the process refuses.
    Errno,
    BufferBytes,
    SnapLength,
    DescriptorRanges,
    /// A word for each range: its first descriptor, and above that its last.
    Descriptors,
    /// How many bytes the process has put in the buffer.
    Written = 7 + MOST_DESCRIPTOR_RANGES as isize,
    /// How many of those the tool is done with.
    Read,
    /// How many records have not fitted.
    Dropped,
}

pub struct Control<'a>(&'a [AtomicU64]);

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub buffer_bytes: usize,
    /// The most bytes to copy for one record.
    pub snap_length: usize,
    /// Empty for all sockets.
    pub descriptors: ArrayVec<RangeInclusive<RawFd>, MOST_DESCRIPTOR_RANGES>,
}

impl Request {
    pub fn wants(&self, fd: RawFd) -> bool {
        self.descriptors.is_empty() || self.descriptors.iter().any(|range| range.contains(&fd))
    }
}

impl<'a> Control<'a> {
    pub fn within(header: &'a [AtomicU64; header::WORDS]) -> Self {
        Self(&header[header::CAPTURE])
    }

    pub(super) fn get(&self, word: Word) -> u64 {
        self.0[word as usize].load(Acquire)
    }

    pub(super) fn set(&self, word: Word, value: u64) {
        self.0[word as usize].store(value, Release);
    }

    /// `ticket` is one that the process has not seen.
    pub fn ask(&self, ticket: u64, request: &Request) {
        self.set(Word::Version, VERSION);
        self.set(Word::BufferBytes, request.buffer_bytes as u64);
        self.set(Word::SnapLength, request.snap_length as u64);
        self.set(Word::DescriptorRanges, request.descriptors.len() as u64);
        for (word, range) in self.0[Word::Descriptors as usize..]
            .iter()
            .zip(&request.descriptors)
        {
            word.store(*range.start() as u64 | (*range.end() as u64) << 32, Relaxed);
        }
        self.set(Word::Ticket, ticket);
    }

    /// Gives `None` until the process has answered. It may refuse later on, too.
    pub fn answer_to(&self, ticket: u64) -> Option<Result<()>> {
        (self.get(Word::AnsweredTicket) == ticket).then(|| match self.get(Word::Errno) {
            0 => Ok(()),
            errno @ 1..4096 => Err(Errno::from_raw_os_error(errno as i32)),
            _ => Err(Errno::INVAL),
        })
    }

    /// Fails with EPROTO if it is of another version.
    pub(super) fn request(&self) -> Result<Request> {
        if self.get(Word::Version) != VERSION {
            return Err(Errno::PROTO);
        }
        let buffer_bytes = self.get(Word::BufferBytes) as usize;
        if !BUFFER_BYTES.contains(&buffer_bytes) || !buffer_bytes.is_multiple_of(PAGE) {
            return Err(Errno::INVAL);
        }
        let ranges = self.get(Word::DescriptorRanges) as usize;
        let words = &self.0[Word::Descriptors as usize..Word::Written as usize];
        let words = words.get(..ranges).ok_or(Errno::INVAL)?;
        let range = |word: u64| word as RawFd..=(word >> 32) as RawFd;
        Ok(Request {
            buffer_bytes,
            snap_length: self.get(Word::SnapLength) as usize,
            descriptors: words.iter().map(|word| range(word.load(Relaxed))).collect(),
        })
    }

    pub(super) fn answer(&self, ticket: u64, outcome: Result<()>) {
        let errno = outcome.err().map_or(0, Errno::raw_os_error);
        self.set(Word::Errno, errno as u64);
        self.set(Word::AnsweredTicket, ticket);
    }
}

/// What a record holds.
pub mod kind {
    /// An Ethernet frame.
    pub const FRAME: u32 = 1;
    /// One whose checksums the device has yet to fill in.
    pub const FRAME_WITHOUT_CHECKSUMS: u32 = 2;
    /// Bytes of a TCP flow that has no headers.
    pub const STREAM: u32 = 3;
    /// The payload of a UDP datagram that has no headers.
    pub const DATAGRAM: u32 = 4;
}

/// In the buffer, `captured` bytes follow it.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Record {
    pub kind: u32,
    /// 0 if the process received it.
    pub is_sent: u32,
    pub length: u32,
    pub captured: u32,
    /// Nanoseconds since the epoch.
    pub time: u64,
    /// How many records had been dropped by then.
    pub dropped: u64,
    /// As [`crate::stats::format::encode_address`] gives them. A frame has neither.
    pub local: [u64; 3],
    pub peer: [u64; 3],
    /// The rest is for a stream. This tells its socket from all others of the process.
    pub socket: u64,
    /// How many bytes the program had moved in this direction before, on any path.
    pub offset: u64,
    pub reverse_offset: u64,
}

impl Record {
    pub fn new(kind: u32, is_sent: bool) -> Self {
        Self {
            kind,
            is_sent: is_sent.into(),
            ..Self::new_zeroed()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request() -> Request {
        Request {
            buffer_bytes: 1 << 20,
            snap_length: 96,
            descriptors: [3..=3, 7..=RawFd::MAX].into_iter().collect(),
        }
    }

    #[test]
    fn a_request_and_its_answer_arrive() {
        let header = [const { AtomicU64::new(0) }; _];
        let control = Control::within(&header);
        control.ask(5, &request());
        assert_eq!(
            (control.get(Word::Ticket), control.request()),
            (5, Ok(request()))
        );
        assert_eq!(control.answer_to(5), None);
        control.answer(5, Err(Errno::NOSPC));
        assert_eq!(control.answer_to(5), Some(Err(Errno::NOSPC)));
        control.set(Word::Errno, u64::MAX);
        assert_eq!(control.answer_to(5), Some(Err(Errno::INVAL)));
    }

    #[test]
    fn a_bad_request_is_refused() {
        let header = [const { AtomicU64::new(0) }; _];
        let control = Control::within(&header);
        for (word, value, error) in [
            (Word::Version, VERSION + 1, Errno::PROTO),
            (Word::BufferBytes, 0, Errno::INVAL),
            (Word::BufferBytes, (1 << 20) + 1, Errno::INVAL),
            (Word::BufferBytes, 1 << 40, Errno::INVAL),
            (Word::DescriptorRanges, 13, Errno::INVAL),
        ] {
            control.ask(1, &request());
            control.set(word, value);
            assert_eq!(control.request(), Err(error));
        }
    }
}
