//! One end of a kernel TCP connection. A byte is its own offset in the program's stream.

use crate::handover::{Event, KernelQueues};
use crate::stats::Reason;

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Segment {
    Byte(u8),
    Fin,
    Rst,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Received {
    Byte(u8),
    Nothing,
    EndOfFile,
    Reset,
}

#[derive(Clone, Default, Hash)]
pub struct Kernel {
    /// What has yet to reach the peer. It counts as unsent, so a reset drops it.
    pub in_flight: Vec<Segment>,
    pub unread: Vec<u8>,
    pub written: u8,
    pub read: u8,
    /// As TCP_INFO counts, which a reset of our own clears.
    pub received: u8,
    pub has_sent_fin: bool,
    pub has_fin: bool,
    pub is_reset: bool,
    pub is_closed: bool,
    pub resets_on_close: bool,
}

impl Kernel {
    pub fn send(&mut self, byte: u8) {
        self.in_flight.push(Segment::Byte(byte));
        self.written += 1;
    }

    pub fn has_unacknowledged(&self) -> bool {
        matches!(self.in_flight.first(), Some(Segment::Byte(_)))
    }

    /// As on Linux, a reset that follows a FIN reads as a clean end.
    pub fn receive(&mut self) -> Received {
        match self.unread.is_empty() {
            false => {
                self.read += 1;
                Received::Byte(self.unread.remove(0))
            }
            true if self.has_fin => Received::EndOfFile,
            true if self.is_reset => Received::Reset,
            true => Received::Nothing,
        }
    }

    pub fn arrive(&mut self, segment: Segment) {
        match segment {
            _ if self.is_reset => {}
            Segment::Byte(_) if self.is_closed => self.reset(),
            Segment::Byte(byte) => {
                self.unread.push(byte);
                self.received += 1;
            }
            Segment::Fin => self.has_fin = true,
            Segment::Rst => (self.is_reset, self.in_flight) = (true, Vec::new()),
        }
    }

    pub fn shut_down(&mut self) {
        if !self.has_sent_fin && !self.is_reset {
            self.in_flight.push(Segment::Fin);
        }
        self.has_sent_fin = true;
    }

    pub fn reset(&mut self) {
        if !self.is_reset {
            self.in_flight = vec![Segment::Rst];
        }
        (self.is_reset, self.has_fin, self.unread) = (true, false, Vec::new());
        self.received = 0;
    }

    pub fn close(&mut self) {
        match self.resets_on_close || !self.unread.is_empty() {
            _ if self.is_closed => {}
            true => self.reset(),
            false => self.shut_down(),
        }
        self.is_closed = true;
    }

    pub fn news(&self) -> Option<Event> {
        match self.has_fin || self.is_reset {
            true => Some(Event::KernelTrouble(Reason::Closing)),
            false => (!self.unread.is_empty()).then_some(Event::KernelReadable),
        }
    }

    pub fn queues(&self) -> KernelQueues {
        KernelQueues {
            unread: self.unread.len() as u64,
            room: u64::MAX,
            has_error: self.is_reset,
            has_ended: self.has_fin || self.is_reset,
        }
    }
}
