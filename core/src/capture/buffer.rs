//! The circular buffer of records. Each side keeps its own cursor, and checks the other's.

use zerocopy::{FromZeros, IntoBytes};

use super::format::{Control, Record, Word};
use crate::shm::circular::{Circular, Source};

const RECORD: usize = size_of::<Record>();

pub(super) struct Writer {
    buffer: Circular,
    written: u64,
    dropped: u64,
}

impl Writer {
    pub fn new(buffer: Circular, control: &Control) -> Self {
        for word in [Word::Written, Word::Read, Word::Dropped] {
            control.set(word, 0);
        }
        Self {
            buffer,
            written: 0,
            dropped: 0,
        }
    }

    /// Adds `record` and its `captured` bytes of `payload`, or counts a drop. A reader's cursor that
    /// cannot be right leaves no room.
    pub fn push(&mut self, control: &Control, mut record: Record, payload: Source<'_>) {
        let len = RECORD + record.captured as usize;
        let unread = self.written.wrapping_sub(control.get(Word::Read));
        if unread.saturating_add(len as u64) > self.buffer.capacity() as u64 {
            self.dropped += 1;
            return control.set(Word::Dropped, self.dropped);
        }
        record.dropped = self.dropped;
        self.buffer
            .write(self.written, RECORD, Source::Bytes(record.as_bytes()));
        (self.buffer).write(self.written + RECORD as u64, len - RECORD, payload);
        self.written += len as u64;
        control.set(Word::Written, self.written);
    }
}

/// The process has written a cursor or a length that cannot be right.
#[derive(Debug, PartialEq)]
pub struct Damaged;

pub struct Reader {
    buffer: Circular,
    read: u64,
}

impl Reader {
    pub fn new(buffer: Circular) -> Self {
        Self { buffer, read: 0 }
    }

    /// Passes on a copy of each record that is there now, and returns the number of drops so far.
    pub fn drain(
        &mut self,
        control: &Control,
        mut each: impl FnMut(Record, Vec<u8>),
    ) -> Result<u64, Damaged> {
        let mut unread = control.get(Word::Written).wrapping_sub(self.read) as usize;
        if unread > self.buffer.capacity() {
            return Err(Damaged);
        }
        while unread > 0 {
            let mut record = Record::new_zeroed();
            self.buffer.read(self.read, record.as_mut_bytes());
            let len = RECORD + record.captured as usize;
            if len > unread || record.captured > record.length {
                return Err(Damaged);
            }
            let mut bytes = vec![0; len - RECORD];
            self.buffer.read(self.read + RECORD as u64, &mut bytes);
            self.read += len as u64;
            unread -= len;
            control.set(Word::Read, self.read);
            each(record, bytes);
        }
        Ok(control.get(Word::Dropped))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::os::fd::AsFd;
    use std::sync::atomic::AtomicU64;

    use super::*;
    use crate::sys::mapping::Mapping;

    const CAPACITY: usize = 4096;

    fn pair() -> (Control<'static>, Writer, Reader) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(CAPACITY as u64).unwrap();
        let map = || Circular(Mapping::new(file.as_fd(), 0, CAPACITY).unwrap());
        let control = Control::within(Box::leak(Box::new([const { AtomicU64::new(0) }; _])));
        let writer = Writer::new(map(), &control);
        (control, writer, Reader::new(map()))
    }

    fn push(writer: &mut Writer, control: &Control, bytes: &[u8]) {
        let mut record = Record::new_zeroed();
        (record.length, record.captured) = (bytes.len() as u32, bytes.len() as u32);
        writer.push(control, record, Source::Bytes(bytes));
    }

    #[test]
    fn each_record_arrives_whole_or_is_counted() {
        let (control, mut writer, mut reader) = pair();
        let mut random = fastrand::Rng::with_seed(1);
        let (mut expected, mut dropped) = (VecDeque::new(), 0);
        for _ in 0..2000 {
            let mut room = CAPACITY;
            for _ in 0..random.usize(..8) {
                let bytes: Vec<_> = (0..random.usize(..1500)).map(|_| random.u8(..)).collect();
                push(&mut writer, &control, &bytes);
                match room.checked_sub(RECORD + bytes.len()) {
                    Some(left) => {
                        room = left;
                        expected.push_back((dropped, bytes));
                    }
                    None => dropped += 1,
                }
            }
            let check = |record: Record, bytes| {
                assert_eq!(expected.pop_front(), Some((record.dropped, bytes)));
            };
            assert_eq!(reader.drain(&control, check), Ok(dropped));
            assert!(expected.is_empty());
        }
        assert!(dropped > 0);
    }

    #[test]
    fn a_wrong_cursor_of_the_reader_causes_drops() {
        let (control, mut writer, _) = pair();
        for wrong in [1, 1 << 40, u64::MAX - CAPACITY as u64] {
            control.set(Word::Read, wrong);
            push(&mut writer, &control, b"bytes");
        }
        assert_eq!((writer.written, writer.dropped), (0, 3));
    }

    #[test]
    fn a_wrong_cursor_or_length_of_the_writer_is_noticed() {
        let whole = RECORD as u64 + 5;
        for (written, length, captured) in [
            (1, 5, 5),
            (whole - 1, 5, 5),
            (CAPACITY as u64 + 1, 5, 5),
            (u64::MAX, 5, 5),
            (whole, 4, 5),
            (whole, u32::MAX, u32::MAX),
        ] {
            let (control, writer, mut reader) = pair();
            let mut record = Record::new_zeroed();
            (record.length, record.captured) = (length, captured);
            writer
                .buffer
                .write(0, RECORD, Source::Bytes(record.as_bytes()));
            control.set(Word::Written, written);
            assert_eq!(reader.drain(&control, |_, _| panic!()), Err(Damaged));
        }
    }
}
