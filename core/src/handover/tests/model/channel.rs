//! The queues between the two ends, as `ring::Channel` shows them.

use std::ops::Range;

use super::remote::Remote;
use crate::handover::PartnerView;
use crate::shm::{ReaderPhase, WriterPhase};

pub const CAPACITY: u8 = 2;

#[derive(Clone, Copy, Default, Hash)]
pub struct Queue {
    pub writing: WriterPhase,
    pub reading: ReaderPhase,
    pub switch_at: Option<u8>,
    pub head: u8,
    pub tail: u8,
    pub is_frozen: bool,
    pub returned: Option<u8>,
    pub is_written_back: bool,
    pub is_kept: bool,
}

impl Queue {
    pub fn unread(&self) -> u8 {
        if self.is_frozen {
            0
        } else {
            self.tail - self.head
        }
    }

    pub fn is_writable(&self) -> bool {
        self.tail - self.head < CAPACITY
    }

    pub fn open_after(&mut self, kernel_bytes: u8) {
        self.switch_at = Some(kernel_bytes);
        self.writing = self.writing.max(WriterPhase::Open);
    }

    pub fn stop(&mut self, reading: ReaderPhase) {
        self.reading = self.reading.max(reading);
    }

    /// Stops the reader, and returns the positions that are left, unless a proxy is at them.
    pub fn take_back(&mut self) -> Option<Range<u8>> {
        self.writing = self.writing.max(WriterPhase::TakingBack);
        match std::mem::replace(&mut self.is_frozen, true) {
            true => Some(self.returned?..self.tail),
            false => Some(self.head..self.tail),
        }
    }

    pub fn finish_take_back(&mut self) {
        (self.writing, self.returned) = (WriterPhase::Closed, Some(self.tail));
    }

    pub fn is_being_taken_back(&self) -> bool {
        self.is_frozen && self.returned.is_none()
    }
}

#[derive(Clone, Hash)]
pub enum Channel {
    /// Each end writes the queue of its own index.
    Shared([Queue; 2]),
    Rdma([Remote; 2]),
}

impl Channel {
    pub fn outgoing(&mut self, side: usize) -> &mut Queue {
        match self {
            Self::Shared(queues) => &mut queues[side],
            Self::Rdma(remotes) => &mut remotes[side].outgoing,
        }
    }

    pub fn incoming(&mut self, side: usize) -> &mut Queue {
        match self {
            Self::Shared(queues) => &mut queues[1 - side],
            Self::Rdma(remotes) => &mut remotes[side].incoming,
        }
    }

    pub fn remote(&mut self, side: usize) -> Option<&mut Remote> {
        match self {
            Self::Shared(_) => None,
            Self::Rdma(remotes) => Some(&mut remotes[side]),
        }
    }

    pub fn has_message_from(&self, side: usize) -> bool {
        matches!(self, Self::Rdma(remotes) if !remotes[side].in_flight.is_empty())
    }

    pub fn view(&mut self, side: usize, is_gone: bool) -> PartnerView {
        let (outgoing, incoming) = (*self.outgoing(side), *self.incoming(side));
        let mut view = PartnerView {
            reading: outgoing.reading,
            writing: incoming.writing,
            is_gone,
            is_order_known: true,
            switch_at: incoming.switch_at.map(u64::from),
            unread: incoming.unread().into(),
            recalled: (incoming.tail - incoming.head - incoming.unread()).into(),
            delivered: (!outgoing.is_frozen).then_some(outgoing.head.into()),
            is_writable: outgoing.is_writable(),
            ..PartnerView::default()
        };
        if let Some(remote) = self.remote(side) {
            view.may_add = view.writing != WriterPhase::Closed;
            view.has_loss = remote.has_loss;
            view.owes_answer = !is_gone && remote.is_in_doubt();
        }
        view
    }
}
