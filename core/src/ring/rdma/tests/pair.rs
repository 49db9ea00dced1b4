//! Two sessions with one flow, joined by a queue pair and a control connection that are queues in
//! memory. Each end uses its cursors as a channel and its socket do.

use std::collections::VecDeque;

use crate::ring::rdma::control::split_messages;
use crate::ring::rdma::flow::Flow;
use crate::ring::rdma::last_words::write_last_words;
use crate::ring::rdma::message::{Carrier, Tag, Window};
use crate::ring::rdma::session::{Body, RECEIVE_BUFFERS, Session, Work};
use crate::shm::queue::{Cursors, Reader, ReaderPhase, Writer, WriterPhase};
use crate::shm::queues::Queues;
use crate::stats::RingStats;

pub const TAG: Tag = 2;
pub const CAPACITY: usize = 4096;

pub fn byte_at(position: u64) -> u8 {
    (position.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sending {
    NotYet,
    Open,
    Freezing,
    Closed,
}

pub struct End {
    pub session: Session,
    pub stats: RingStats,
    pub queues: Queues,
    writer: Writer,
    reader: Reader,
    pub sending: Sending,
    pub has_invited: bool,
    pub is_released: bool,
    /// The position from which our bytes went to the kernel socket.
    pub resent_from: Option<u64>,
    pub has_reset: bool,
    /// Posted, and not yet in the other's memory.
    pub in_flight: VecDeque<Work>,
    delivered: u64,
    /// In our memory, and not yet polled.
    arrived: VecDeque<Vec<u8>>,
    control: Vec<u8>,
}

impl End {
    fn new(queues: Queues, partners: &Queues) -> Self {
        let stats = RingStats::unpublished();
        let (mut session, mut writer) = (Session::new(stats.clone()), Writer::new(CAPACITY));
        let mut flow = Flow::new(queues.clone(), 0, 0);
        flow.window = Some(Window {
            address: partners.bytes(1, 0..0).expose_provenance() as u64,
            key: 0,
        });
        session.add(TAG, flow);
        writer.never_start_over();
        Self {
            session,
            stats,
            queues,
            writer,
            reader: Reader::new(CAPACITY),
            sending: Sending::NotYet,
            has_invited: false,
            is_released: false,
            resent_from: None,
            has_reset: false,
            in_flight: VecDeque::new(),
            delivered: 0,
            arrived: VecDeque::new(),
            control: Vec::new(),
        }
    }

    pub fn pair() -> [Self; 2] {
        let [a, b] = [(); 2].map(|()| Queues::private(CAPACITY).unwrap());
        [Self::new(a.clone(), &b), Self::new(b, &a)]
    }

    fn outgoing(&self) -> &Cursors {
        self.queues.cursors(0)
    }

    fn incoming(&self) -> &Cursors {
        self.queues.cursors(1)
    }

    pub fn written(&self) -> u64 {
        self.writer.written()
    }

    pub fn consumed(&self) -> u64 {
        self.reader.consumed()
    }

    pub fn is_asked_to_stop(&self) -> bool {
        self.outgoing().reader_phase() == ReaderPhase::Stopped
    }

    pub fn invite(&mut self) {
        if !self.has_invited && self.sending != Sending::Closed {
            self.has_invited = true;
            self.incoming().set_reader_phase(ReaderPhase::Inviting);
            self.session.mark_ready(TAG);
        }
    }

    pub fn write(&mut self, wanted: usize) {
        if self.sending == Sending::NotYet
            && self.outgoing().reader_phase() == ReaderPhase::Inviting
        {
            self.outgoing().open_after(7);
            self.sending = Sending::Open;
        }
        if self.sending == Sending::Open {
            let span = self.writer.reserve(self.outgoing(), wanted).unwrap();
            // SAFETY: the span is the writer's until it is published.
            let target = unsafe { &mut *self.queues.bytes(0, span) };
            (target.iter_mut().zip(self.written()..)).for_each(|(byte, at)| *byte = byte_at(at));
            self.writer.publish(self.outgoing(), target.len());
            self.session.mark_ready(TAG);
        }
    }

    pub fn read(&mut self, wanted: usize) {
        if let Ok(span) = self.reader.peek(self.incoming(), 0, wanted)
            && !self.is_released
        {
            // SAFETY: nothing else runs meanwhile.
            let bytes = unsafe { &*self.queues.bytes(1, span) };
            assert!((bytes.iter().zip(self.consumed()..)).all(|(&byte, at)| byte == byte_at(at)));
            self.reader.commit(self.incoming(), bytes.len()).unwrap();
            self.session.mark_ready(TAG);
        }
    }

    /// Takes one step of a give-back. An impatient end does not wait for the partner's answer.
    pub fn give_back(&mut self, is_patient: bool) {
        match self.sending {
            Sending::Closed => return,
            Sending::Open => {
                self.session.freeze(TAG);
                return self.sending = Sending::Freezing;
            }
            Sending::Freezing if is_patient && self.session.awaits_frozen(TAG) => return,
            Sending::Freezing => self.has_reset |= self.session.decide(TAG).is_err(),
            Sending::NotYet => {}
        }
        let unread: usize = self
            .writer
            .freeze(self.outgoing())
            .unwrap()
            .iter()
            .map(|span| span.len())
            .sum();
        self.resent_from = Some(self.written() - unread as u64);
        self.outgoing().finish_take_back(self.written());
        self.incoming().set_reader_phase(ReaderPhase::Stopped);
        self.session.close(TAG);
        self.sending = Sending::Closed;
    }

    /// Stops the reader as a take-back does, before the kernel socket has any of the bytes.
    pub fn begin_take_back(&mut self) {
        self.session.freeze(TAG);
        self.session.decide(TAG).unwrap();
        self.writer.freeze(self.outgoing()).unwrap();
    }

    /// Whether it has every message that `other` has queued for the control connection.
    pub fn has_heard(&self, other: &Self) -> bool {
        self.control.is_empty() && other.session.outbox.is_empty()
    }

    /// `dead` takes its unwritten messages with it. As on a real connection, its guardian speaks
    /// only if the last that it did write was whole. Says whether it was.
    pub fn outlive(&mut self, dead: &mut Self) -> bool {
        let is_at_boundary = self.control.is_empty();
        dead.session.outbox.clear();
        if is_at_boundary {
            write_last_words(&dead.queues, TAG, Some(7), &mut dead.session.outbox);
        }
        self.hear(dead, usize::MAX);
        self.session.on_peer_death();
        for _ in 0..3 {
            self.give_back(true);
            self.read(CAPACITY);
        }
        self.finish();
        is_at_boundary
    }

    /// Gives back with no socket to take bytes back to.
    pub fn lose_socket(&mut self) {
        self.incoming().set_reader_phase(ReaderPhase::Stopped);
        self.session.close(TAG);
        self.sending = Sending::Closed;
    }

    /// Goes back to the kernel socket, if a socket would.
    pub fn finish(&mut self) {
        let is_drained = self.incoming().writer_phase() == WriterPhase::Closed
            && self.reader.unread(self.incoming()) == 0;
        if self.sending == Sending::Closed && !self.is_released && (is_drained || !self.has_invited)
        {
            self.has_reset |= self.session.flow(TAG).unwrap().has_loss;
            self.is_released = true;
            self.session.release(TAG);
        }
    }

    pub fn post(&mut self) {
        self.in_flight
            .extend(std::iter::from_fn(|| self.session.next_work()));
    }

    /// The device reads the source only now, as a real one may.
    pub fn deliver_to(&mut self, other: &mut Self) {
        let Some(Work { header, body, .. }) = self.in_flight.pop_front() else {
            return;
        };
        let mut message = header.to_vec();
        if let Some(Body { bytes, target, .. }) = body {
            // SAFETY: the bytes are of our queue, and nothing else runs meanwhile.
            let bytes = unsafe { &*bytes };
            match target {
                None => message.extend(bytes),
                Some(Window { address, .. }) => {
                    assert!(
                        other.session.flow(TAG).is_some(),
                        "a write to a deregistered window"
                    );
                    let start = address as usize - other.queues.bytes(1, 0..0).addr();
                    // SAFETY: `bytes` checks the range.
                    unsafe { &mut *other.queues.bytes(1, start..start + bytes.len()) }
                        .copy_from_slice(bytes);
                }
            }
        }
        other.arrived.push_back(message);
        assert!(
            other.arrived.len() <= RECEIVE_BUFFERS,
            "a send without a credit"
        );
        self.delivered += 1;
    }

    pub fn confirm(&mut self) {
        self.session.confirm(self.delivered);
    }

    pub fn poll(&mut self, most: usize) {
        for message in self.arrived.drain(..most.min(self.arrived.len())) {
            self.session.receive(Carrier::QueuePair, &message);
        }
    }

    pub fn hear(&mut self, other: &mut Self, most: usize) {
        let outbox = &mut other.session.outbox;
        self.control.extend(outbox.drain(..most.min(outbox.len())));
        self.poll(usize::MAX);
        let receive = |message: &[u8]| self.session.receive(Carrier::Control, message);
        let used = split_messages(&self.control, receive).unwrap();
        self.control.drain(..used);
    }
}

/// Delivers everything, both ways.
pub fn settle([a, b]: &mut [End; 2]) {
    let pass = |from: &mut End, to: &mut End| {
        from.post();
        while !from.in_flight.is_empty() {
            from.deliver_to(to);
        }
        from.confirm();
        to.hear(from, usize::MAX);
    };
    for _ in 0..4 {
        pass(a, b);
        pass(b, a);
    }
}

/// Both directions are on the ring.
pub fn open_pair() -> [End; 2] {
    let mut ends = End::pair();
    ends.iter_mut().for_each(End::invite);
    settle(&mut ends);
    ends.iter_mut().for_each(|end| end.write(0));
    settle(&mut ends);
    ends
}
