//! The options of a TCP header, to and from the wire.

use super::{Header, SackBlock, Segment, Timestamps};
use crate::proto::ip_packet::field;

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MSS: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK_PERMITTED: u8 = 4;
const SACK: u8 = 5;
const TIMESTAMPS: u8 = 8;

const LONGEST_OPTIONS: usize = 40;
const TIMESTAMPS_START: [u8; 4] = [NO_OPERATION, NO_OPERATION, TIMESTAMPS, 10];
pub(super) const TIMESTAMPS_LEN: usize = 12;
const SACK_START_LEN: usize = 4;
const SACK_BLOCK_LEN: usize = 8;

#[inline(always)]
pub(super) fn read(options: &[u8], segment: &mut Segment<'_>) {
    if options.len() == TIMESTAMPS_LEN && options[..4] == TIMESTAMPS_START {
        segment.header.timestamps = Some(read_timestamps(&options[4..]));
    } else if !options.is_empty() {
        read_any(options, segment);
    }
}

/// As in Linux, a broken length ends the list, and an option of the wrong size is ignored.
fn read_any(mut options: &[u8], segment: &mut Segment<'_>) {
    loop {
        let len = match *options {
            [NO_OPERATION, ..] => 1,
            [kind, len @ 2..=u8::MAX, ..] if kind != END => len.into(),
            _ => return,
        };
        let Some((option, rest)) = options.split_at_checked(len) else {
            return;
        };
        match option {
            [TIMESTAMPS, 10, body @ ..] => segment.header.timestamps = Some(read_timestamps(body)),
            [SACK, _, body @ ..] if body.len() % SACK_BLOCK_LEN == 0 => {
                let blocks = body.chunks_exact(SACK_BLOCK_LEN).map(read_pair);
                let blocks = blocks.map(|[start, end]| SackBlock { start, end });
                segment.header.sacks = blocks.take(segment.header.sacks.capacity()).collect();
            }
            [
                NO_OPERATION | MSS | WINDOW_SCALE | SACK_PERMITTED | SACK | TIMESTAMPS,
                ..,
            ] => {}
            _ => segment.has_unknown_option = true,
        }
        options = rest;
    }
}

#[inline(always)]
fn read_timestamps(body: &[u8]) -> Timestamps {
    let [value, echo] = read_pair(body);
    Timestamps { value, echo }
}

#[inline(always)]
fn read_pair(bytes: &[u8]) -> [u32; 2] {
    [
        u32::from_be_bytes(field(bytes, 0)),
        u32::from_be_bytes(field(bytes, 4)),
    ]
}

/// How many SACK blocks a header can hold, if they may take `spare` bytes.
#[inline(always)]
pub(super) fn room_for_sacks(has_timestamps: bool, spare: usize) -> usize {
    let room = LONGEST_OPTIONS - usize::from(has_timestamps) * TIMESTAMPS_LEN;
    room.min(spare).saturating_sub(SACK_START_LEN) / SACK_BLOCK_LEN
}

#[inline(always)]
pub(super) fn len(header: &Header) -> usize {
    let has_timestamps = header.timestamps.is_some();
    let sacks_len = match header.sacks.len() {
        0 => 0,
        blocks => {
            let room = room_for_sacks(has_timestamps, LONGEST_OPTIONS);
            SACK_START_LEN + blocks.min(room) * SACK_BLOCK_LEN
        }
    };
    usize::from(has_timestamps) * TIMESTAMPS_LEN + sacks_len
}

/// Fills `options`, which has the length that [`len`] gives.
#[inline(always)]
pub(super) fn write(header: &Header, mut options: &mut [u8]) {
    if let Some(Timestamps { value, echo }) = header.timestamps {
        options[..4].copy_from_slice(&TIMESTAMPS_START);
        write_pair([value, echo], &mut options[4..]);
        options = &mut options[TIMESTAMPS_LEN..];
    }
    if let Some((start, blocks)) = options.split_first_chunk_mut::<SACK_START_LEN>() {
        *start = [NO_OPERATION, NO_OPERATION, SACK, 2 + blocks.len() as u8];
        for (bytes, block) in blocks.chunks_exact_mut(SACK_BLOCK_LEN).zip(&header.sacks) {
            write_pair([block.start, block.end], bytes);
        }
    }
}

#[inline(always)]
pub(super) fn write_pair([first, second]: [u32; 2], bytes: &mut [u8]) {
    bytes[..4].copy_from_slice(&first.to_be_bytes());
    bytes[4..8].copy_from_slice(&second.to_be_bytes());
}
