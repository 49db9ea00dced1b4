//! Both ends of a queue run on memory that is scribbled over between their calls. Neither may
//! leave that memory, and until the first scribble the queue has to be exact.

use std::collections::VecDeque;
use std::ops::Range;

use super::Input;
use crate::shm::datagram::{ALIGNMENT, Envelope, Queue, Queued, SLACK};
use crate::shm::queue::{Cursors, Reader, Writer};
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::span::SpanMut;

struct Ends {
    memory: Mapping,
    capacity: usize,
    writer: Writer,
    reader: Reader,
    is_honest: bool,
}

impl Ends {
    fn new(input: &mut Input<'_>) -> Self {
        let capacity = PAGE << (input.byte() % 5);
        Self {
            memory: Mapping::private(PAGE + capacity + SLACK).unwrap(),
            capacity,
            writer: Writer::new(capacity),
            reader: Reader::new(capacity),
            is_honest: true,
        }
    }

    fn cursors(&self) -> &Cursors {
        // SAFETY: the first page is zeroed, and cursors are all atomics.
        unsafe { self.memory.start().cast().as_ref() }
    }

    fn bytes(&self) -> *mut u8 {
        self.memory.start().as_ptr().wrapping_add(PAGE)
    }

    fn scribble(&mut self, input: &mut Input<'_>) {
        // Each group of cursors has sixteen words, of which the first five are used.
        let word = input.byte() % 3 * 16 + input.byte() % 5;
        // SAFETY: as above.
        unsafe { input.scribble(self.memory.start().as_ptr().cast::<Cursors>(), word) };
        self.is_honest = false;
    }

    fn ask_questions(&self) {
        let cursors = self.cursors();
        assert!(self.reader.unread(cursors) <= self.capacity);
        assert!(self.reader.next_offset() < self.capacity);
        let is_writable = self.writer.is_writable(cursors);
        assert!(self.writer.has_room(cursors) == is_writable || !self.is_honest);
        assert!(cursors.kernel_bytes().is_none() || !self.is_honest);
    }

    fn check_payload(&self, payload: *const [u8]) {
        let offset = (payload.cast::<u8>() as usize).wrapping_sub(self.bytes() as usize);
        assert!(offset < self.capacity + SLACK && payload.len() <= self.capacity + SLACK - offset);
    }
}

pub fn drive_byte_queue(input: &[u8]) {
    let mut input = Input(input);
    let mut ends = Ends::new(&mut input);
    // In place of each byte, its position in the stream.
    let mut positions = vec![0; ends.capacity];
    let is_stream_from = |positions: &[u64], span: Range<usize>, first: u64| {
        (positions[span].iter().zip(first..)).all(|(&found, expected)| found == expected)
    };
    while !input.is_spent() {
        let (cursors, writer, reader) = (ends.cursors(), &ends.writer, &ends.reader);
        let (kind, wanted) = (input.byte() % 32, input.pair() >> (input.byte() % 12));
        match kind {
            0..=13 => match writer.reserve(cursors, wanted) {
                Ok(span) => {
                    assert!(span.len() <= wanted);
                    let slots = positions[span.clone()].iter_mut();
                    (slots.zip(writer.written()..)).for_each(|(slot, position)| *slot = position);
                    writer.publish(cursors, span.len());
                }
                Err(_) => assert!(!ends.is_honest),
            },
            14..=29 => {
                let skip = if kind < 18 { input.byte() } else { 0 };
                let Ok(span) = reader.peek(cursors, skip, wanted) else {
                    assert!(!ends.is_honest);
                    continue;
                };
                assert!(span.len() <= wanted);
                let first = reader.consumed() + skip as u64;
                assert!(is_stream_from(&positions, span.clone(), first) || !ends.is_honest);
                if skip == 0 {
                    reader.commit(cursors, span.len()).unwrap();
                }
            }
            _ => ends.scribble(&mut input),
        }
        ends.ask_questions();
    }
    let Ok([first, wrapped]) = ends.writer.freeze(ends.cursors()) else {
        return assert!(!ends.is_honest);
    };
    let (start, middle) = (ends.reader.consumed(), first.len() as u64);
    let is_exact = (start + middle + wrapped.len() as u64 == ends.writer.written())
        & is_stream_from(&positions, first, start)
        & is_stream_from(&positions, wrapped, start + middle);
    assert!(is_exact || !ends.is_honest);
}

pub fn drive_datagram_queue(input: &[u8]) {
    let mut input = Input(input);
    let mut ends = Ends::new(&mut input);
    ends.cursors().set_terms(input.pair() * 2, false);
    let mut lengths = VecDeque::new();
    let check = |ends: &Ends, queued: &Queued, expected: Option<usize>| {
        ends.check_payload(queued.payload.as_ptr());
        assert!(expected == Some(queued.payload.len()) || !ends.is_honest);
    };
    // SAFETY: the memory has the capacity and the slack.
    let queue: fn(&Ends) -> Queue<'_> = |ends| unsafe { Queue::new(ends.cursors(), ends.bytes()) };
    while !input.is_spent() {
        let (kind, len) = (input.byte() % 32, input.pair() >> (input.byte() % 12));
        match kind {
            0..=13 => {
                let fill = |payload: SpanMut<'_>| ends.check_payload(payload.as_span().as_ptr());
                let mut envelope = Envelope::new(len, 0, 0);
                if kind % 2 == 0 {
                    envelope.abbreviate();
                }
                match queue(&ends).push(&ends.writer, envelope, fill) {
                    Ok(fits) => lengths.extend(fits.then_some(len)),
                    Err(_) => assert!(!ends.is_honest),
                }
            }
            14..=29 => match queue(&ends).front(&ends.reader) {
                Ok(Some(front)) => {
                    check(&ends, &front, lengths.pop_front());
                    queue(&ends).pop(&ends.reader, &front).unwrap();
                }
                outcome => assert!(outcome.is_ok() && lengths.is_empty() || !ends.is_honest),
            },
            30 => {
                let next = ends.reader.next_offset();
                // SAFETY: the offset is below the capacity, and the slack follows.
                unsafe { (ends.bytes().add(next).cast::<u16>()).write_unaligned(len as u16) };
                ends.is_honest = false;
            }
            _ => ends.scribble(&mut input),
        }
        ends.ask_questions();
    }
    let mut count = 0;
    let ranges = ends.writer.freeze(ends.cursors()).unwrap_or_default();
    (queue(&ends).frozen(ranges, ends.writer.capacity())).for_each(|queued| {
        check(&ends, &queued, lengths.pop_front());
        count += 1;
        assert!(count <= ends.capacity / ALIGNMENT + 1);
    });
    assert!(lengths.is_empty() || !ends.is_honest);
}
