//! The partner's stand-in for one flow. It does to a channel's cursors what a local partner would,
//! as the messages of the real one arrive. It does no I/O.
//!
//! The writer alone decides where the ring's part of the stream ends, and says so in `Close`. No
//! byte before that point goes to the kernel socket, so the reader never has any to discard.

use std::mem;

use super::message::{HAS_UNSEEN_BYTES, IS_UNCOUNTED, LONGEST_EAGER};
use super::message::{Handled, Message, Opcode, Window, WrongState};
use super::session::Body;
use crate::shm::queue::{Cursors, ReaderPhase, WriterPhase};
use crate::shm::queues::Queues;

/// The sides of the queues.
pub const OURS: usize = 0;
pub const THEIRS: usize = 1;

/// What a `Join` says, before it has been checked.
#[derive(Clone, Copy)]
pub struct JoinProof {
    pub window: Window,
    pub proof: [u64; 2],
}

/// Bytes are held back until the reader knows where they belong. Otherwise it could read past
/// that point on the kernel socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    Unasked,
    Asked,
    Granted,
}

/// The end of our sending.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    NotBegun,
    /// We wait to hear how far the partner has read.
    Freezing,
    /// Nothing more goes on the ring, and the head of our queue is where the kernel takes over.
    Decided,
    /// Our `Close` has gone.
    Closed,
}

/// Our answers to the partner's sending.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Invitation {
    Unsent,
    Sent,
    /// The partner has opened its queue, and waits for `Opened`.
    OwesOpened,
}

/// Our leaving of the flow.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Detach {
    InUse,
    Due,
    Sent,
    Confirmed,
}

/// What a message has left for others to do.
#[derive(Default)]
pub struct Effects {
    /// The slots of the waiters to wake.
    pub slots: u64,
    /// The socket has to give the flow back, or can finish doing so.
    pub events: bool,
    pub answer_freeze: bool,
    pub copied: usize,
}

/// How the bytes that the partner has not read reach it.
pub enum Verdict {
    /// Through the kernel socket.
    Resend,
    /// It has not said how far it has read, so it gets to read all that was sent. These may not
    /// have arrived.
    Leave(std::ops::Range<u64>),
    /// It is gone, and so it never will.
    Unknown,
}

pub struct Flow {
    queues: Queues,
    /// The index of its flow tag in this process.
    pub index: usize,
    source_key: u32,
    pub offer: Option<JoinProof>,
    /// Present once the partner has proved the key.
    pub window: Option<Window>,
    pub effects: Effects,
    pub is_queued: bool,

    opening: Opening,
    /// Positions in our queue: posted, known to be in the partner's memory, and read by it.
    sent: u64,
    pub delivered: u64,
    read_by_partner: u64,
    ending: Ending,
    is_partner_frozen: bool,

    invitation: Invitation,
    was_asked_to_freeze: bool,
    arrived: u64,
    reported: u64,
    /// Bytes may be missing, and the reader has to get a reset.
    pub has_loss: bool,
    /// Its guardian has begun to speak. The bytes that it brings are shown together with its last
    /// words, which may say that they belong elsewhere.
    is_partner_dying: bool,
    /// Those of a `Died`.
    last_words: Option<[u64; 3]>,
    /// Whatever the kernel socket gets beyond the switch may belong among the ring's bytes.
    pub is_uncounted: bool,
    pub lacks_guardian: bool,

    detach: Detach,
    has_partner_detached: bool,
}

fn require(condition: bool) -> Handled {
    condition.then_some(()).ok_or(WrongState)
}

/// Says whether `state` was `from`.
#[inline]
fn step<S: PartialEq>(state: &mut S, from: S, to: S) -> bool {
    (*state == from).then(|| *state = to).is_some()
}

impl Flow {
    pub fn new(queues: Queues, index: usize, source_key: u32) -> Self {
        Self {
            queues,
            index,
            source_key,
            offer: None,
            window: None,
            effects: Effects::default(),
            is_queued: false,
            opening: Opening::Unasked,
            sent: 0,
            delivered: 0,
            read_by_partner: 0,
            ending: Ending::NotBegun,
            is_partner_frozen: false,
            invitation: Invitation::Unsent,
            was_asked_to_freeze: false,
            arrived: 0,
            reported: 0,
            has_loss: false,
            is_partner_dying: false,
            last_words: None,
            is_uncounted: false,
            lacks_guardian: false,
            detach: Detach::InUse,
            has_partner_detached: false,
        }
    }

    #[inline]
    fn outgoing(&self) -> &Cursors {
        self.queues.cursors(OURS)
    }

    #[inline]
    fn incoming(&self) -> &Cursors {
        self.queues.cursors(THEIRS)
    }

    /// Whether the partner has had its last word on the bytes that it sends.
    pub fn is_settled(&self) -> bool {
        self.incoming().writer_phase() == WriterPhase::Closed
    }

    pub fn is_unopened(&self) -> bool {
        self.outgoing().kernel_bytes().is_none()
    }

    /// Whether we have switched our sending, and the partner may not know.
    pub fn is_switch_unheard(&self) -> bool {
        !self.is_unopened() && self.opening != Opening::Granted && self.ending != Ending::Closed
    }

    fn is_receiving(&self) -> bool {
        self.incoming().writer_phase() == WriterPhase::Open
    }

    /// Our bytes from `start`, up to `end` or the end of the buffer.
    pub fn copy_of(&self, start: u64, end: u64) -> Vec<u8> {
        self.queues.to_vec(OURS, start, (end - start) as usize)
    }

    /// The next message for the queue pair, and the bytes that go with it.
    #[inline]
    pub fn next_message(&mut self) -> Option<(Opcode, [u64; 3], Option<Body>)> {
        let consumed = self.incoming().head();
        let plain = |opcode, word| Some((opcode, [word, 0, 0], None));
        if self.detach != Detach::InUse {
            let is_due = step(&mut self.detach, Detach::Due, Detach::Sent);
            return plain(Opcode::Detach, 0).filter(|_| is_due);
        }
        let is_wanted = self.outgoing().reader_phase() == ReaderPhase::Inviting;
        if self.invitation == Invitation::Unsent
            && self.incoming().reader_phase() == ReaderPhase::Inviting
        {
            self.invitation = Invitation::Sent;
            return plain(Opcode::Invite, 0);
        }
        if self.invitation == Invitation::OwesOpened {
            self.invitation = Invitation::Sent;
            return plain(Opcode::Opened, 0);
        }
        if is_wanted && self.ending == Ending::NotBegun {
            let tail = self.outgoing().tail();
            match (self.opening, self.outgoing().kernel_bytes(), self.window) {
                (Opening::Unasked, Some(kernel_bytes), _) => {
                    self.opening = Opening::Asked;
                    return plain(Opcode::Open, kernel_bytes);
                }
                (Opening::Granted, _, Some(window)) if tail > self.sent => {
                    self.reported = consumed;
                    return Some(self.next_bytes(tail, window, consumed));
                }
                _ => {}
            }
        }
        // A writer counts as having room while a third of its queue is free.
        if self.is_receiving() && consumed - self.reported >= self.queues.capacity() as u64 / 4 {
            self.reported = consumed;
            return plain(Opcode::Consumed, consumed);
        }
        None
    }

    #[inline]
    fn next_bytes(
        &mut self,
        tail: u64,
        window: Window,
        consumed: u64,
    ) -> (Opcode, [u64; 3], Option<Body>) {
        let (start, key) = (self.sent, self.source_key);
        let bytes = (self.queues).bytes(OURS, self.queues.span(start, (tail - start) as usize));
        self.sent += bytes.len() as u64;
        let (opcode, target) = if bytes.len() <= LONGEST_EAGER {
            (Opcode::Eager, None)
        } else {
            let address = (window.address).wrapping_add(self.queues.span(start, 0).start as u64);
            (Opcode::Placed, Some(Window { address, ..window }))
        };
        let body = Body { bytes, key, target };
        (opcode, [start, consumed, self.sent], Some(body))
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Stops sending. Says whether the partner has to be asked how far it has read.
    pub fn begin_freeze(&mut self) -> bool {
        self.ending = self.ending.max(Ending::Freezing);
        self.is_in_doubt()
    }

    pub fn is_in_doubt(&self) -> bool {
        self.ending < Ending::Decided && !self.is_partner_frozen && self.read_by_partner < self.sent
    }

    /// Moves the head of our queue to where the kernel socket takes over.
    pub fn decide(&mut self, is_partner_gone: bool) -> Verdict {
        let verdict = match self.is_in_doubt() {
            false => Verdict::Resend,
            true if is_partner_gone => Verdict::Unknown,
            true => {
                let unconfirmed = self.delivered.max(self.read_by_partner)..self.sent;
                self.outgoing()
                    .mirror_head(self.sent, self.queues.capacity());
                Verdict::Leave(unconfirmed)
            }
        };
        self.ending = self.ending.max(Ending::Decided);
        verdict
    }

    /// Leaves the partner what nobody has taken back, as when the socket was closed behind our back.
    pub fn leave_rest(&mut self) -> Option<std::ops::Range<u64>> {
        let rest = self.outgoing().head()..self.outgoing().tail();
        (self.ending == Ending::Decided && !self.outgoing().is_frozen()).then(|| {
            self.outgoing()
                .mirror_head(rest.end, self.queues.capacity());
            self.sent = rest.end;
            rest
        })
    }

    /// The words of our `Close`, unless it has gone already. [`Self::decide`] comes first.
    pub fn close(&mut self) -> Option<[u64; 3]> {
        let has_unseen_bytes = self.outgoing().has_unseen_bytes().into();
        let words = [
            self.outgoing().head(),
            self.incoming().head(),
            has_unseen_bytes,
        ];
        step(&mut self.ending, Ending::Decided, Ending::Closed).then_some(words)
    }

    /// Whether the partner waits for a `Close` that needs nothing of the socket, which may never
    /// look at this flow. Once it has sent, only it can tell whether bytes have gone round the ring.
    pub fn can_close_unaided(&self) -> bool {
        self.is_settled() && self.outgoing().tail() == 0
    }

    /// Stops our reader, and gives its position.
    pub fn freeze(&self) -> u64 {
        self.incoming().freeze()
    }

    /// Has the socket give the flow back.
    pub fn stop(&mut self) {
        self.outgoing().set_reader_phase(ReaderPhase::Stopped);
        self.effects.events = true;
    }

    pub fn on_guardian_change(&mut self) {
        self.lacks_guardian = true;
        self.stop();
    }

    /// A partner that is gone without a `Close` or a `Died` may have taken bytes with it.
    pub fn on_peer_death(&mut self) {
        if mem::take(&mut self.is_partner_dying) && !self.is_settled() {
            self.effects.slots |= self.incoming().mirror_tail(self.arrived);
        }
        if let Some(words @ [_, consumed, unseen]) = self.last_words.take() {
            // Bytes that we have left on the ring cannot draw a reset from its kernel any more.
            let has_left_unread = consumed < self.outgoing().head();
            self.is_partner_frozen |= self.note_read(consumed).is_ok();
            if !self.is_settled() {
                self.is_uncounted = unseen & IS_UNCOUNTED != 0;
                let _ = self.end_receiving(words, has_left_unread);
            }
        } else if !self.is_settled() {
            self.settle(true, self.invitation != Invitation::Unsent);
        }
    }

    /// Follows the words of a `Close`.
    fn end_receiving(&mut self, [end, _, unseen]: [u64; 3], must_reset: bool) -> Handled {
        let consumed = self.freeze();
        let is_sound = end == consumed || end == self.arrived;
        if unseen & HAS_UNSEEN_BYTES != 0 {
            self.incoming().note_unseen_bytes();
        }
        self.settle(end != consumed, must_reset || !is_sound);
        require(is_sound)
    }

    fn settle(&mut self, may_read_on: bool, has_loss: bool) {
        if may_read_on {
            self.effects.slots |= self.incoming().thaw();
        }
        self.has_loss = has_loss;
        self.incoming().set_writer_phase(WriterPhase::Closed);
        self.stop();
    }

    /// Called when the socket has done with the flow. Says whether that is news.
    pub fn release(&mut self) -> bool {
        step(&mut self.detach, Detach::InUse, Detach::Due)
    }

    pub fn confirm_detach(&mut self) {
        self.detach = Detach::Confirmed;
    }

    /// Whether neither device will touch its memory again, and no message is expected.
    pub fn is_over(&self, has_queue_pair: bool) -> bool {
        let is_partner_done = self.is_settled() && (self.has_partner_detached || !has_queue_pair);
        // A partner that was never invited writes nothing, and may not even know the flow.
        (self.detach == Detach::Confirmed || self.detach != Detach::InUse && !has_queue_pair)
            && (is_partner_done || self.window.is_none())
    }

    #[inline]
    fn note_read(&mut self, position: u64) -> Handled {
        require(position <= self.sent)?;
        // The two carriers overtake each other.
        if position > self.read_by_partner && self.ending < Ending::Decided {
            self.read_by_partner = position;
            let capacity = self.queues.capacity();
            self.effects.slots |= self.outgoing().mirror_head(position, capacity);
        }
        Ok(())
    }

    /// Shows the reader the bytes up to `end`, of which `payload` has the last.
    #[inline]
    fn arrive(&mut self, end: u64, payload: &[u8]) -> Handled {
        // The other carrier has brought them already, or they have been taken back.
        if self.is_settled() || self.is_receiving() && end <= self.arrived {
            return Ok(());
        }
        let capacity = self.queues.capacity() as u64;
        require(self.is_receiving() && end - self.incoming().head() <= capacity)?;
        if !payload.is_empty() {
            let start = payload.len().checked_sub((end - self.arrived) as usize);
            let mut rest = &payload[start.ok_or(WrongState)?..];
            self.effects.copied += rest.len();
            while !rest.is_empty() {
                rest = self.queues.write(THEIRS, end - rest.len() as u64, rest);
            }
        }
        self.arrived = end;
        if !self.is_partner_dying {
            self.effects.slots |= self.incoming().mirror_tail(end);
        }
        Ok(())
    }
}

/// The handlers.
impl Flow {
    pub fn on_join(&mut self, message: &Message<'_>) -> Handled {
        let [address, key, proof @ ..] = message.words;
        require(self.offer.is_none())?;
        let window = Window { address, key };
        self.offer = Some(JoinProof { window, proof });
        Ok(())
    }

    pub fn on_invite(&mut self, _: &Message<'_>) -> Handled {
        let phase = self.outgoing().reader_phase();
        if phase == ReaderPhase::OnKernel {
            self.outgoing().set_reader_phase(ReaderPhase::Inviting);
        }
        require(phase != ReaderPhase::Inviting)
    }

    pub fn on_open(&mut self, message: &Message<'_>) -> Handled {
        require(
            self.invitation != Invitation::Unsent
                && !self.is_receiving()
                && message.words[0] < u64::MAX,
        )?;
        if !self.is_settled() {
            self.incoming().open_after(message.words[0]);
            self.invitation = Invitation::OwesOpened;
        }
        Ok(())
    }

    pub fn on_opened(&mut self, _: &Message<'_>) -> Handled {
        require(step(&mut self.opening, Opening::Asked, Opening::Granted))
    }

    #[inline]
    pub fn on_eager(&mut self, message: &Message<'_>) -> Handled {
        self.note_read(message.words[1])?;
        self.on_rescue(message)
    }

    pub fn on_placed(&mut self, message: &Message<'_>) -> Handled {
        self.note_read(message.words[1])?;
        // After a message that was dropped, the window holds bytes of an earlier lap.
        require(message.words[0] <= self.arrived || self.is_settled())?;
        self.arrive(message.words[2], &[])
    }

    pub fn on_consumed(&mut self, message: &Message<'_>) -> Handled {
        self.note_read(message.words[0])
    }

    pub fn on_freeze(&mut self, _: &Message<'_>) -> Handled {
        require(self.is_receiving() && !mem::replace(&mut self.was_asked_to_freeze, true))?;
        self.effects.answer_freeze = true;
        self.stop();
        Ok(())
    }

    pub fn on_frozen(&mut self, message: &Message<'_>) -> Handled {
        self.note_read(message.words[0])?;
        self.is_partner_frozen = true;
        self.stop();
        Ok(())
    }

    #[inline]
    pub fn on_rescue(&mut self, message: &Message<'_>) -> Handled {
        let end = message.words[0].checked_add(message.payload.len() as u64);
        self.arrive(end.ok_or(WrongState)?, message.payload)
    }

    pub fn on_close(&mut self, message: &Message<'_>) -> Handled {
        require(!self.is_settled() && !self.is_partner_dying)?;
        let [words @ .., _] = message.words;
        let ended = self.end_receiving(words, false);
        self.note_read(message.words[1]).and(ended)
    }

    pub fn on_reopen(&mut self, message: &Message<'_>) -> Handled {
        match self.incoming().kernel_bytes() {
            Some(known) => require(known == message.words[0])?,
            None => self.on_open(message)?,
        }
        self.is_partner_dying = true;
        Ok(())
    }

    /// The socket has to find the partner gone when it hears this, or it would take the bytes that
    /// died unread back to a closed socket, and show end of file before the reset.
    pub fn on_died(&mut self, message: &Message<'_>) -> Handled {
        let [words @ .., _] = message.words;
        require(self.last_words.is_none() && words[1] <= self.sent)?;
        self.last_words = Some(words);
        Ok(())
    }

    pub fn on_detach(&mut self, _: &Message<'_>) -> Handled {
        require(!mem::replace(&mut self.has_partner_detached, true))
    }
}
