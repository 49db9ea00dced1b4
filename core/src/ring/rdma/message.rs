//! The messages between two processes, and the one table that says how each is checked and handled.
//!
//! A header is an opcode, a spare byte, returned credits and a flow tag, and then up to four
//! 64-bit words. All are little-endian.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::flow::Flow;
use crate::stats::RingCounter;

/// Of these messages, and of the memory that the guardian reads. Every proof covers it.
pub const VERSION: u32 = 4;

const COMMON_HEADER: usize = 8;
const WORD: usize = 8;
const MOST_WORDS: usize = 4;
pub const LONGEST_HEADER: usize = COMMON_HEADER + MOST_WORDS * WORD;
/// The size of a receive buffer.
pub const LONGEST_SEND: usize = 256;
pub const LONGEST_EAGER: usize = LONGEST_SEND - Opcode::Eager.kind().header_len;
pub const LONGEST_RESCUE: usize = 32 << 10;

/// In the last word of a `Close` or a `Died`: bytes have gone to the kernel socket behind the ring's back.
pub const HAS_UNSEEN_BYTES: u64 = 1;
/// In that of a `Died`: nobody can vouch that none have.
pub const IS_UNCOUNTED: u64 = 2;

/// Names a flow at both ends of one ring. It is never used again.
pub type Tag = u32;
pub type Header = ArrayVec<u8, LONGEST_HEADER>;

/// Memory that the partner has registered for our writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub address: u64,
    pub key: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    QueuePair,
    /// The TCP connection between the two processes, which outlives the queue pair.
    Control,
}

/// The flow's state, or a number in the message, rules it out.
#[derive(Debug)]
pub struct WrongState;

pub type Handled = Result<(), WrongState>;

#[derive(Clone, Copy)]
pub enum Handler {
    Flow(fn(&mut Flow, &Message<'_>) -> Handled),
    /// The common header says it all.
    Nothing,
    FailRing,
}

pub struct Kind {
    pub carrier: Carrier,
    pub header_len: usize,
    pub has_payload: bool,
    pub counter: RingCounter,
    pub handler: Handler,
}

impl Kind {
    pub fn word_count(&self) -> usize {
        (self.header_len - COMMON_HEADER) / WORD
    }
}

macro_rules! opcodes {
    ($($(#[$doc:meta])* $name:ident $carrier:ident $words:literal $payload:literal $counter:ident $handler:expr,)*) => {
        /// Its position is its number on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Opcode {
            $($(#[$doc])* $name,)*
        }

        const TABLE: &[Kind] = &[$(Kind {
            carrier: Carrier::$carrier,
            header_len: COMMON_HEADER + $words * WORD,
            has_payload: $payload,
            counter: RingCounter::$counter,
            handler: $handler,
        },)*];
    };
}

// The columns are the carrier, the number of words, whether bytes follow, the counter and the handler.
opcodes! {
    /// The sender's window, and its proof of the key.
    Join Control 4 false OpJoin Handler::Flow(Flow::on_join),
    /// The receiver may switch its sending.
    Invite QueuePair 0 false OpInvite Handler::Flow(Flow::on_invite),
    /// After this many bytes from the kernel, read the ring.
    Open QueuePair 1 false OpOpen Handler::Flow(Flow::on_open),
    Opened QueuePair 0 false OpOpened Handler::Flow(Flow::on_opened),
    /// Where the bytes that follow start, and how much the sender has read.
    Eager QueuePair 2 true OpEager Handler::Flow(Flow::on_eager),
    /// The same for bytes that were just written to the window, and then where they end.
    Placed QueuePair 3 false OpPlaced Handler::Flow(Flow::on_placed),
    /// How much the sender has read.
    Consumed QueuePair 1 false OpConsumed Handler::Flow(Flow::on_consumed),
    Credit QueuePair 0 false OpCredit Handler::Nothing,
    /// Stop reading, and say how far you got.
    Freeze Control 0 false OpFreeze Handler::Flow(Flow::on_freeze),
    Frozen Control 1 false OpFrozen Handler::Flow(Flow::on_frozen),
    /// Where the bytes that follow start. The queue pair may or may not have delivered them.
    Rescue Control 1 true OpRescue Handler::Flow(Flow::on_rescue),
    /// After this many bytes of the ring, read the kernel; how much the sender has read; and whether
    /// its program has written to the kernel socket behind its back.
    Close Control 3 false OpClose Handler::Flow(Flow::on_close),
    /// The sender will not write to the window again.
    Detach QueuePair 0 false OpDetach Handler::Flow(Flow::on_detach),
    /// The queue pair has failed.
    Failure Control 0 false OpFailure Handler::FailRing,
    /// From the guardian of a dead process: its `Open`, which may or may not have arrived.
    Reopen Control 1 false OpOpen Handler::Flow(Flow::on_reopen),
    /// From the same: the words of its `Close`. They count once the control connection has ended.
    Died Control 3 false OpClose Handler::Flow(Flow::on_died),
}

impl Opcode {
    pub const fn kind(self) -> &'static Kind {
        &TABLE[self as usize]
    }

    #[inline]
    pub fn header(self, credits: u16, tag: Tag, words: &[u64]) -> Header {
        let mut header = Header::new();
        header.extend([self as u8, 0]);
        header.extend(credits.to_le_bytes());
        header.extend(tag.to_le_bytes());
        header.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        debug_assert_eq!(header.len(), self.kind().header_len);
        header
    }

    /// Adds a message for the control connection, after its length.
    pub fn append(self, outbox: &mut VecDeque<u8>, tag: Tag, words: &[u64], payload: &[u8]) {
        let header = self.header(0, tag, words);
        outbox.extend(((header.len() + payload.len()) as u32).to_le_bytes());
        outbox.extend(header);
        outbox.extend(payload);
    }
}

pub struct Message<'a> {
    pub kind: &'static Kind,
    pub credits: u16,
    pub tag: Tag,
    pub words: [u64; MOST_WORDS],
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// Fails with the counter of its fault.
    #[inline]
    pub fn parse(carrier: Carrier, bytes: &'a [u8]) -> Result<Self, RingCounter> {
        let &[opcode, _, c0, c1, t0, t1, t2, t3] =
            bytes.first_chunk().ok_or(RingCounter::DroppedMalformed)?;
        let kind = (TABLE.get(usize::from(opcode)))
            .filter(|kind| kind.carrier == carrier)
            .ok_or(RingCounter::DroppedUnknownOpcode)?;
        let (header, payload) = (bytes.split_at_checked(kind.header_len))
            .filter(|(_, payload)| payload.is_empty() != kind.has_payload)
            .ok_or(RingCounter::DroppedMalformed)?;
        let mut words = [0; MOST_WORDS];
        for (word, bytes) in words.iter_mut().zip(header[COMMON_HEADER..].as_chunks().0) {
            *word = u64::from_le_bytes(*bytes);
        }
        Ok(Self {
            kind,
            credits: u16::from_le_bytes([c0, c1]),
            tag: Tag::from_le_bytes([t0, t1, t2, t3]),
            words,
            payload,
        })
    }
}
