//! The protocol between two processes: flows, credits and what to send next. It does no I/O.

use std::collections::VecDeque;
use std::mem;

use rustc_hash::FxHashMap;

use super::flow::{Flow, JoinProof, Verdict};
use super::message::{Carrier, Handler, Header, LONGEST_RESCUE, Message, Opcode, Tag, Window};
use crate::shm::QueueError;
use crate::stats::{RingCounter, RingStats};

/// Each end posts this many, and so starts with as many credits.
pub const RECEIVE_BUFFERS: usize = 128;

/// Bytes of a flow's queue, with the key of their region.
#[derive(Clone, Copy)]
pub struct Body {
    pub bytes: *const [u8],
    pub key: u32,
    /// Where to write them before the header is sent. Without it they follow the header.
    pub target: Option<Window>,
}

/// One message for the queue pair.
pub struct Work {
    pub header: Header,
    pub body: Option<Body>,
    pub wants_completion: bool,
}

/// News of the flow with this index, for its waiters or its socket.
pub enum Notice {
    Activity(usize, u64),
    Event(usize),
}

/// A message that the partner's device has not been seen to take.
struct Unconfirmed {
    tag: Tag,
    sent: u64,
    is_detach: bool,
}

pub struct Session {
    flows: FxHashMap<Tag, Flow>,
    /// Flows that may have something to send, in turn.
    ready: VecDeque<Tag>,
    credits: usize,
    credits_owed: usize,
    unconfirmed: VecDeque<Unconfirmed>,
    confirmed: u64,
    has_failed: bool,
    is_partner_gone: bool,
    /// Messages for the control connection, each after its length.
    pub outbox: VecDeque<u8>,
    pub notices: Vec<Notice>,
    stats: RingStats,
}

#[inline]
pub fn count_copy(stats: &RingStats, len: usize) {
    stats.add_alone(RingCounter::Copies, (len > 0).into());
    stats.add_alone(RingCounter::CopiedBytes, len as u64);
}

impl Session {
    pub fn new(stats: RingStats) -> Self {
        Self {
            flows: FxHashMap::default(),
            ready: VecDeque::new(),
            credits: RECEIVE_BUFFERS,
            credits_owed: 0,
            unconfirmed: VecDeque::new(),
            confirmed: 0,
            has_failed: false,
            is_partner_gone: false,
            outbox: VecDeque::new(),
            notices: Vec::new(),
            stats,
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn is_partner_gone(&self) -> bool {
        self.is_partner_gone
    }

    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    pub fn flow(&mut self, tag: Tag) -> Option<&mut Flow> {
        self.flows.get_mut(&tag)
    }

    /// The tag must not be in use.
    pub fn add(&mut self, tag: Tag, mut flow: Flow) {
        if self.has_failed {
            flow.stop();
        }
        self.flows.insert(tag, flow);
    }

    pub fn join(&mut self, tag: Tag, JoinProof { window, proof }: JoinProof) {
        let words = [window.address, window.key, proof[0], proof[1]];
        self.tell(Opcode::Join, tag, &words, &[]);
    }

    fn tell(&mut self, opcode: Opcode, tag: Tag, words: &[u64], payload: &[u8]) {
        if !self.is_partner_gone {
            opcode.append(&mut self.outbox, tag, words, payload);
        }
    }

    /// Called after the channel has changed a cursor or a phase.
    #[inline]
    pub fn mark_ready(&mut self, tag: Tag) {
        if let Some(flow) = self.flows.get_mut(&tag)
            && !mem::replace(&mut flow.is_queued, true)
        {
            self.ready.push_back(tag);
        }
    }

    #[inline]
    pub fn next_work(&mut self) -> Option<Work> {
        if self.has_failed {
            return None;
        }
        // The last credit is kept for returning credits, or both ends could run out.
        while self.credits > 1
            && let Some(tag) = self.ready.pop_front()
        {
            let Some(flow) = self.flows.get_mut(&tag) else {
                continue;
            };
            let Some((opcode, words, body)) = flow.next_message() else {
                flow.is_queued = false;
                continue;
            };
            let sent = flow.sent();
            self.ready.push_back(tag);
            return Some(self.spend_credit(opcode, tag, &words, body, sent));
        }
        (self.credits > 0 && self.credits_owed >= RECEIVE_BUFFERS / 2)
            .then(|| self.spend_credit(Opcode::Credit, 0, &[], None, 0))
    }

    #[inline]
    fn spend_credit(
        &mut self,
        opcode: Opcode,
        tag: Tag,
        words: &[u64],
        body: Option<Body>,
        sent: u64,
    ) -> Work {
        let is_detach = opcode == Opcode::Detach;
        self.credits -= 1;
        self.unconfirmed.push_back(Unconfirmed {
            tag,
            sent,
            is_detach,
        });
        let credits = mem::take(&mut self.credits_owed) as u16;
        Work {
            header: opcode.header(credits, tag, &words[..opcode.kind().word_count()]),
            body,
            wants_completion: is_detach,
        }
    }

    /// The first `count` messages are in the partner's memory.
    pub fn confirm(&mut self, count: u64) {
        while self.confirmed < count
            && let Some(done) = self.unconfirmed.pop_front()
        {
            self.confirmed += 1;
            if let Some(flow) = self.flows.get_mut(&done.tag) {
                flow.delivered = flow.delivered.max(done.sent);
                if done.is_detach {
                    flow.confirm_detach();
                }
            }
        }
    }

    /// Before a message of the control connection, the queue pair has to be drained.
    #[inline]
    pub fn receive(&mut self, carrier: Carrier, bytes: &[u8]) {
        self.credits_owed += usize::from(carrier == Carrier::QueuePair);
        let (Ok(counter) | Err(counter)) = self.handle(carrier, bytes);
        self.stats.add_alone(counter, 1);
    }

    #[inline]
    fn handle(&mut self, carrier: Carrier, bytes: &[u8]) -> Result<RingCounter, RingCounter> {
        let message = Message::parse(carrier, bytes)?;
        let credits = self.credits + usize::from(message.credits);
        if credits > RECEIVE_BUFFERS {
            return Err(RingCounter::DroppedWrongState);
        }
        self.credits = credits;
        match message.kind.handler {
            Handler::Nothing => {}
            Handler::FailRing => _ = self.fail(),
            Handler::Flow(handle) => {
                let flow = self.flow(message.tag).ok_or(RingCounter::DroppedStaleTag)?;
                let handled = handle(flow, &message);
                self.follow_up(message.tag);
                handled.map_err(|_| RingCounter::DroppedWrongState)?;
            }
        }
        Ok(message.kind.counter)
    }

    #[inline]
    fn follow_up(&mut self, tag: Tag) {
        let Some(flow) = self.flows.get_mut(&tag) else {
            return;
        };
        let effects = mem::take(&mut flow.effects);
        count_copy(&self.stats, effects.copied);
        if effects.slots != 0 {
            (self.notices).push(Notice::Activity(flow.index, effects.slots));
        }
        if effects.events {
            self.notices.push(Notice::Event(flow.index));
            if effects.answer_freeze {
                let consumed = flow.freeze();
                self.tell(Opcode::Frozen, tag, &[consumed], &[]);
            } else if flow.can_close_unaided() {
                self.close(tag);
            }
        }
        self.mark_ready(tag);
    }

    fn change_all(&mut self, change: fn(&mut Flow)) {
        self.flows.values_mut().for_each(change);
        let tags: Vec<_> = self.flows.keys().copied().collect();
        tags.into_iter().for_each(|tag| self.follow_up(tag));
    }

    /// Ends the use of the queue pair, and says whether that is news.
    #[cold]
    pub fn fail(&mut self) -> bool {
        let is_news = !mem::replace(&mut self.has_failed, true);
        if is_news {
            self.tell(Opcode::Failure, 0, &[], &[]);
            self.change_all(Flow::stop);
        }
        is_news
    }

    /// Has every flow given back, to be borrowed again under a new guardian.
    pub fn on_guardian_change(&mut self) {
        self.change_all(Flow::on_guardian_change);
    }

    /// Called when the control connection has ended.
    pub fn on_peer_death(&mut self) {
        (self.is_partner_gone, self.has_failed) = (true, true);
        self.outbox.clear();
        self.change_all(Flow::on_peer_death);
    }

    /// The first step of a take-back. The second waits while [`Self::awaits_frozen`].
    pub fn freeze(&mut self, tag: Tag) {
        if self.flow(tag).is_some_and(Flow::begin_freeze) {
            self.tell(Opcode::Freeze, tag, &[], &[]);
        }
    }

    pub fn awaits_frozen(&mut self, tag: Tag) -> bool {
        !self.is_partner_gone && self.flow(tag).is_some_and(|flow| flow.is_in_doubt())
    }

    /// After this, the queue holds just the bytes that the kernel socket has to carry.
    pub fn decide(&mut self, tag: Tag) -> Result<(), QueueError> {
        let is_partner_gone = self.is_partner_gone;
        let rest = match self.flow(tag).map(|flow| flow.decide(is_partner_gone)) {
            Some(Verdict::Resend) => return Ok(()),
            Some(Verdict::Leave(unconfirmed)) => unconfirmed,
            Some(Verdict::Unknown) | None => return Err(QueueError::Corrupt),
        };
        self.rescue(tag, rest);
        Ok(())
    }

    fn rescue(&mut self, tag: Tag, mut rest: std::ops::Range<u64>) {
        while !rest.is_empty() {
            let end = rest.end.min(rest.start + LONGEST_RESCUE as u64);
            let bytes = &self.flows[&tag].copy_of(rest.start, end);
            self.tell(Opcode::Rescue, tag, &[rest.start], bytes);
            count_copy(&self.stats, bytes.len());
            rest.start += bytes.len() as u64;
        }
    }

    /// Leaves the bytes that have been sent on the ring, in place of a take-back.
    pub fn leave(&mut self, tag: Tag) {
        if !self.is_partner_gone {
            let _ = self.decide(tag);
        }
    }

    /// Called once the kernel socket has what was taken back.
    pub fn close(&mut self, tag: Tag) {
        if self.decide(tag).is_ok()
            && let Some(rest) = self.flow(tag).and_then(Flow::leave_rest)
        {
            self.rescue(tag, rest);
        }
        if let Some(words) = self.flow(tag).and_then(Flow::close) {
            self.tell(Opcode::Close, tag, &words, &[]);
        }
    }

    /// Closes the flows that have never sent, which their sockets may not even know of yet.
    pub fn close_unopened(&mut self) {
        let unopened = self.flows.iter().filter(|(_, flow)| flow.is_unopened());
        for tag in unopened.map(|(&tag, _)| tag).collect::<Vec<_>>() {
            self.flow(tag).map(Flow::stop);
            self.close(tag);
            self.follow_up(tag);
        }
    }

    /// Called when the socket has done with the flow.
    pub fn release(&mut self, tag: Tag) {
        self.close(tag);
        if let Some(flow) = self.flow(tag)
            && flow.release()
            && !flow.is_settled()
        {
            // This process may be gone by the time that the partner would ask.
            let consumed = flow.freeze();
            self.tell(Opcode::Frozen, tag, &[consumed], &[]);
        }
        self.mark_ready(tag);
    }

    /// Forgets the flows whose memory can be deregistered.
    pub fn reap(&mut self) -> Vec<Tag> {
        let has_queue_pair = !self.has_failed;
        let is_over = |_: &Tag, flow: &mut Flow| flow.is_over(has_queue_pair);
        self.flows.extract_if(is_over).map(|(tag, _)| tag).collect()
    }
}
