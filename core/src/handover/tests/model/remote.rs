//! One end of the rdma protocol, after `ring::rdma::flow`, with a single ordered carrier.

use super::channel::{CAPACITY, Queue};
use crate::shm::{ReaderPhase, WriterPhase};

#[derive(Clone, Copy, Hash)]
pub enum Message {
    Invite,
    Open(u8),
    Opened,
    Bytes { end: u8, consumed: u8 },
    Consumed(u8),
    Freeze,
    Frozen(u8),
    Close { end: u8, consumed: u8 },
}

#[derive(Clone, Copy, Default, PartialEq, Hash)]
enum Opening {
    #[default]
    Unasked,
    Asked,
    Granted,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Ending {
    #[default]
    NotBegun,
    Freezing,
    Decided,
    Closed,
}

#[derive(Clone, Default, Hash)]
pub struct Remote {
    pub outgoing: Queue,
    pub incoming: Queue,
    pub in_flight: Vec<Message>,
    pub has_loss: bool,
    opening: Opening,
    ending: Ending,
    sent: u8,
    read_by_partner: u8,
    reported: u8,
    has_invited: bool,
    is_partner_frozen: bool,
    is_partner_gone: bool,
    is_released: bool,
}

impl Remote {
    fn tell(&mut self, message: Message) {
        if !self.is_partner_gone {
            self.in_flight.push(message);
        }
    }

    /// Tells the partner what has changed in the queues.
    pub fn transmit(&mut self) {
        if self.is_released || self.is_partner_gone {
            return;
        }
        if !self.has_invited && self.incoming.reading == ReaderPhase::Inviting {
            self.has_invited = true;
            self.tell(Message::Invite);
        }
        let (end, consumed) = (self.outgoing.tail, self.incoming.head);
        match (self.opening, self.outgoing.switch_at) {
            _ if self.outgoing.reading != ReaderPhase::Inviting => {}
            _ if self.ending != Ending::NotBegun => {}
            (Opening::Unasked, Some(kernel_bytes)) => {
                self.opening = Opening::Asked;
                self.tell(Message::Open(kernel_bytes));
            }
            (Opening::Granted, _) if end > self.sent => {
                (self.sent, self.reported) = (end, consumed);
                self.tell(Message::Bytes { end, consumed });
            }
            _ => {}
        }
        if self.incoming.writing == WriterPhase::Open && consumed - self.reported >= CAPACITY {
            self.reported = consumed;
            self.tell(Message::Consumed(consumed));
        }
    }

    /// Says whether the socket has to look.
    pub fn hear(&mut self, message: Message) -> bool {
        match message {
            Message::Invite => {
                self.outgoing.reading = self.outgoing.reading.max(ReaderPhase::Inviting);
            }
            Message::Open(kernel_bytes) => {
                self.incoming.open_after(kernel_bytes);
                self.in_flight
                    .extend((!self.is_released).then_some(Message::Opened));
            }
            Message::Opened => self.opening = Opening::Granted,
            Message::Bytes { end, consumed } => {
                self.note_read(consumed);
                self.incoming.tail = end;
            }
            Message::Consumed(consumed) => self.note_read(consumed),
            Message::Freeze => self.answer_freeze(),
            Message::Frozen(consumed) => {
                self.note_read(consumed);
                self.is_partner_frozen = true;
            }
            Message::Close { end, consumed } => {
                self.note_read(consumed);
                let Queue { head, tail, .. } = self.incoming;
                self.settle(end != head, end != head && end != tail);
            }
        }
        let stops = matches!(
            message,
            Message::Freeze | Message::Frozen(_) | Message::Close { .. }
        );
        if stops {
            self.stop();
        }
        self.transmit();
        stops
    }

    pub fn on_partner_death(&mut self) {
        (self.is_partner_gone, self.in_flight) = (true, Vec::new());
        if self.incoming.writing != WriterPhase::Closed {
            self.settle(true, self.has_invited);
        }
        self.stop();
    }

    fn stop(&mut self) {
        self.outgoing.reading = ReaderPhase::Stopped;
        let is_settled = self.incoming.writing == WriterPhase::Closed;
        if is_settled && self.read_by_partner == self.outgoing.tail {
            self.close();
        }
    }

    fn settle(&mut self, may_read_on: bool, has_loss: bool) {
        (self.incoming.is_frozen, self.has_loss) = (!may_read_on, has_loss);
        self.incoming.writing = WriterPhase::Closed;
    }

    fn note_read(&mut self, position: u8) {
        if position > self.read_by_partner && self.ending < Ending::Decided {
            (self.read_by_partner, self.outgoing.head) = (position, position);
        }
    }

    fn answer_freeze(&mut self) {
        self.incoming.is_frozen = true;
        self.tell(Message::Frozen(self.incoming.head));
    }

    pub fn is_in_doubt(&self) -> bool {
        self.ending < Ending::Decided && !self.is_partner_frozen && self.read_by_partner < self.sent
    }

    pub fn freeze(&mut self, will_reset: bool) {
        if will_reset && !self.is_partner_gone {
            self.decide();
        }
        self.ending = self.ending.max(Ending::Freezing);
        if self.is_in_doubt() {
            self.tell(Message::Freeze);
        }
    }

    /// Moves the head to where the kernel takes over, and says whether that place is known.
    pub fn decide(&mut self) -> bool {
        let is_in_doubt = self.is_in_doubt();
        if is_in_doubt && !self.is_partner_gone {
            self.outgoing.head = self.sent;
        }
        self.ending = self.ending.max(Ending::Decided);
        !(is_in_doubt && self.is_partner_gone)
    }

    pub fn close(&mut self) {
        self.decide();
        if self.ending == Ending::Decided {
            self.ending = Ending::Closed;
            let (end, consumed) = (self.outgoing.head, self.incoming.head);
            self.tell(Message::Close { end, consumed });
        }
    }

    pub fn release(&mut self) {
        self.close();
        self.is_released = true;
        if self.incoming.writing != WriterPhase::Closed {
            self.answer_freeze();
        }
    }
}
