//! A forked child's first use of a stream that its parent had on the local ring.
//!
//! If the parent does not give the flow back, being stopped or dead, the child does.

use std::time::Duration;

use super::refill::refill;
use super::take_back;
use crate::handover::{Inheritance, InheritanceStep, InheritanceView};
use crate::ring::Responsiveness;
use crate::ring::local::InheritedChannel;
use crate::shm::{QueueError, ReaderPhase, WriterPhase};
use crate::socket::base::Base;
use crate::sys::Errno;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::PEER_SHUT_DOWN;

pub(super) struct Heir {
    pub channel: InheritedChannel,
    inheritance: Inheritance,
    partner: Responsiveness,
}

impl Heir {
    pub fn new(channel: InheritedChannel) -> Box<Self> {
        Box::new(Self {
            partner: channel.responsiveness(),
            inheritance: Inheritance::default(),
            channel,
        })
    }

    /// In a child of this process.
    pub fn inherit(&self) -> Option<Box<Self>> {
        self.channel.inherit().map(Self::new)
    }

    /// Ends the borrow, and says whether the kernel socket has all that the parent sent.
    pub fn take_back(&self, kernel: KernelSocket) -> bool {
        let queue = self.channel.outgoing();
        let cursors = queue.cursors();
        self.channel.stop();
        if cursors.writer_phase() == WriterPhase::Closed {
            return true;
        }
        let seized = match cursors.seize(queue.capacity()) {
            Ok(seized) => seized,
            Err(QueueError::TakenBack) => return !cursors.is_being_taken_back(),
            Err(QueueError::Corrupt) => return false,
        };
        let is_wanted = cursors.reader_phase() != ReaderPhase::Discarding;
        let is_whole = seized
            .ranges
            .into_iter()
            .filter(|_| is_wanted)
            .all(|range| {
                let written = take_back::write(kernel, queue.span(range.clone()).into_span());
                written == Ok(range.len()) || written == Err(Errno::PIPE)
            });
        if !is_whole {
            kernel.reset();
        }
        cursors.finish_take_back(seized.end);
        self.channel.wake_partner();
        true
    }

    /// Follows the partner's unread bytes, and says whether the kernel socket has them all.
    pub fn look(&mut self, base: &mut Base) -> bool {
        let (queue, mut refilled) = (self.channel.incoming(), None);
        loop {
            let cursors = queue.cursors();
            let view = InheritanceView {
                has_ended: base.kernel().events(PEER_SHUT_DOWN) != 0
                    || !self.channel.wake_partner(),
                has_unread: cursors.has_unread()
                    && cursors.reader_phase() != ReaderPhase::Discarding,
                is_being_taken_back: cursors.is_being_taken_back(),
                is_written_back: cursors.is_written_back(),
                is_kept_by_parent: cursors.is_kept(),
                refilled,
            };
            match self.inheritance.look(&view, Moment::now()) {
                InheritanceStep::Wait => return false,
                InheritanceStep::Refill(end) => {
                    let key = &self.channel.key;
                    refilled = Some((end, refill(base, key, &queue, &mut Vec::new(), end)));
                }
                InheritanceStep::Reset => {
                    base.kernel().reset();
                    base.report_reset();
                    return true;
                }
                InheritanceStep::Settled => return true,
            }
        }
    }

    /// Whether a take-back or a refill of the partner's bytes has begun.
    pub fn is_input_frozen(&self) -> bool {
        self.channel.incoming().cursors().is_frozen()
    }

    pub fn grace_pause(&self) -> Option<Duration> {
        self.partner.book_pause(Inheritance::GRACE)
    }
}
