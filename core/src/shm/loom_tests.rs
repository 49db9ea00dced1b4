//! Every interleaving of the queue's cursors and of sleeping and waking, under loom's memory model.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::atomic::AtomicU64;
use super::mailbox::{Mailbox, WaiterSlot};
use super::queue::{Cursors, QueueError, Reader, ReaderPhase, Writer};

const CAPACITY: usize = 4;
const TAG: usize = 70;
const DOORBELL: usize = 5;

/// The bytes are relaxed atomics, so only the cursors order them. Byte `n` of the stream is `n`.
struct Queue {
    cursors: Cursors,
    bytes: [AtomicU64; CAPACITY],
    writer: Writer,
    reader: Reader,
    mailbox: Mailbox,
}

impl Queue {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            cursors: Cursors::default(),
            bytes: Default::default(),
            writer: Writer::new(CAPACITY),
            reader: Reader::new(CAPACITY),
            mailbox: Mailbox::default(),
        })
    }

    fn copy(&self, span: Range<usize>) -> Vec<u64> {
        self.bytes[span]
            .iter()
            .map(|byte| byte.load(Relaxed))
            .collect()
    }

    /// Writes at most `len` bytes after the first `written`, and returns the new total.
    fn write(&self, written: u64, len: usize) -> u64 {
        let span = self.writer.reserve(&self.cursors, len).unwrap();
        for (byte, value) in self.bytes[span.clone()].iter().zip(written + 1..) {
            byte.store(value, Relaxed);
        }
        self.writer.publish(&self.cursors, span.len());
        written + span.len() as u64
    }

    /// Returns the bytes, and the waiter slots that waited for room.
    fn read(&self, len: usize) -> Result<(Vec<u64>, u64), QueueError> {
        let bytes = self.copy(self.reader.peek(&self.cursors, 0, len)?);
        let slots = self.reader.commit(&self.cursors, bytes.len())?;
        Ok((bytes, slots))
    }

    fn take_back(&self) -> Vec<u64> {
        let spans = self.writer.freeze(&self.cursors).unwrap();
        spans.into_iter().flat_map(|span| self.copy(span)).collect()
    }

    /// Returns whether the doorbell was rung.
    fn announce(&self, slots: u64) -> bool {
        let mut rung = false;
        if slots != 0 {
            self.mailbox
                .announce(TAG, slots, |doorbell| rung |= doorbell == DOORBELL);
        }
        rung
    }

    fn write_and_announce(&self) -> bool {
        self.write(0, 1);
        self.announce(self.cursors.take_awaiting_bytes())
    }

    fn spawn<T: 'static>(self: &Arc<Self>, run: fn(&Self) -> T) -> thread::JoinHandle<T> {
        let queue = Arc::clone(self);
        thread::spawn(move || run(&queue))
    }
}

fn stream(len: u64) -> Vec<u64> {
    (1..=len).collect()
}

#[test]
fn bytes_arrive_in_order_across_wraps_and_restarts() {
    loom::model(|| {
        let queue = Queue::new();
        let writer = queue.spawn(|queue| {
            [3, 3, 2]
                .into_iter()
                .fold(0, |total, len| queue.write(total, len))
        });
        let read = |len| queue.read(len).unwrap().0;
        let mut received = [read(2), read(4)].concat();
        let written = writer.join().unwrap();
        received.extend([read(4), read(4)].concat());
        assert_eq!(received, stream(written));
    });
}

#[test]
fn each_byte_is_read_or_taken_back_and_never_both() {
    loom::model(|| {
        let queue = Queue::new();
        let writer = queue.spawn(|queue| (queue.write(queue.write(0, 3), 3), queue.take_back()));
        let read = |len| match queue.read(len) {
            Err(error) => {
                assert_eq!(error, QueueError::TakenBack);
                Vec::new()
            }
            Ok((bytes, _)) => bytes,
        };
        let received = [read(2), read(2)].concat();
        let (written, taken_back) = writer.join().unwrap();
        assert_eq!([received, taken_back].concat(), stream(written));
    });
}

#[test]
fn a_reader_that_stops_sees_the_write_or_the_writer_sees_the_stop() {
    loom::model(|| {
        let queue = Queue::new();
        let writer = queue.spawn(|queue| {
            queue.write(0, 1);
            queue.cursors.reader_phase()
        });
        queue.cursors.set_reader_phase(ReaderPhase::Stopped);
        let unread = queue.reader.unread(&queue.cursors);
        assert!(writer.join().unwrap() == ReaderPhase::Stopped || unread == 1);
    });
}

#[test]
fn a_reader_that_sleeps_is_woken() {
    loom::model(|| {
        let queue = Queue::new();
        let writer = queue.spawn(Queue::write_and_announce);
        queue.mailbox.add_sleeper(WaiterSlot::of(1), DOORBELL);
        queue.cursors.await_bytes(WaiterSlot::of(1));
        let sleeps = queue.reader.unread(&queue.cursors) == 0;
        assert!(writer.join().unwrap() || !sleeps);
    });
}

#[test]
fn a_reader_that_waits_on_the_futex_is_woken() {
    loom::model(|| {
        let queue = Queue::new();
        let other_reader = queue.spawn(|queue| _ = queue.cursors.futex().arm());
        let writer = queue.spawn(|queue| {
            queue.write(0, 1);
            queue.cursors.futex().disarm()
        });
        let wait = queue.cursors.futex().arm();
        let saw_nothing = queue.reader.unread(&queue.cursors) == 0;
        let wakes = writer.join().unwrap();
        other_reader.join().unwrap();
        // The wake may come before the sleep, which the kernel then has to refuse.
        assert!(!saw_nothing || wakes && wait.is_over());
    });
}

#[test]
fn a_writer_that_sleeps_is_woken() {
    loom::model(|| {
        let queue = Queue::new();
        queue.write(0, CAPACITY);
        let reader = queue.spawn(|queue| queue.announce(queue.read(CAPACITY).unwrap().1));
        queue.mailbox.add_sleeper(WaiterSlot::of(1), DOORBELL);
        queue.cursors.await_room(WaiterSlot::of(1));
        let sleeps = !queue.writer.is_writable(&queue.cursors);
        assert!(reader.join().unwrap() || !sleeps);
    });
}

#[test]
fn an_epoll_set_that_armed_long_before_it_sleeps_is_woken() {
    loom::model(|| {
        let queue = Queue::new();
        let writer = queue.spawn(Queue::write_and_announce);
        queue.cursors.await_bytes(WaiterSlot::of(1));
        let is_cold = queue.reader.unread(&queue.cursors) == 0;
        queue.mailbox.add_sleeper(WaiterSlot::of(1), DOORBELL);
        let sleeps = is_cold && queue.mailbox.activity.is_empty();
        assert!(writer.join().unwrap() || !sleeps);
    });
}

#[test]
fn a_posted_tag_is_drained_once_and_its_bytes_are_there() {
    loom::model(|| {
        let queue = Queue::new();
        queue.mailbox.activity.post(TAG + 1);
        queue.cursors.await_bytes(WaiterSlot::of(0));
        let writer = queue.spawn(Queue::write_and_announce);
        let mut drained = Vec::new();
        queue.mailbox.activity.drain(|index| drained.push(index));
        assert!(!drained.contains(&TAG) || queue.reader.unread(&queue.cursors) == 1);
        writer.join().unwrap();
        queue.mailbox.activity.drain(|index| drained.push(index));
        drained.sort_unstable();
        assert_eq!(drained, [TAG, TAG + 1]);
    });
}
