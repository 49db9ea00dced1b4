//! A forked child that ends its parent's borrow, and the refill, after `socket::stream`.

use super::channel::Queue;
use super::driver::{Driver, End, Process};
use crate::handover::{InheritanceStep, InheritanceView, Refill, RefillEnd};
use crate::shm::{ReaderPhase, WriterPhase};

impl Driver<'_> {
    /// Says whether the child may use the kernel socket.
    pub fn take_back_inherited(&mut self) -> bool {
        let (end, side) = (&mut *self.end, self.side);
        if end.heir.is_none() || end.has_left {
            return !end.is_driver();
        }
        self.channel.incoming(side).stop(ReaderPhase::Stopped);
        self.partner.has_event = self.partner.has_path;
        let queue = self.channel.outgoing(side);
        queue.stop(ReaderPhase::Stopped);
        if queue.writing == WriterPhase::Closed || queue.is_frozen {
            return queue.writing == WriterPhase::Closed || !queue.is_being_taken_back();
        }
        let unread = queue.take_back().unwrap();
        if queue.reading != ReaderPhase::Discarding && !end.kernel.is_reset {
            unread.for_each(|position| end.kernel.send(end.first_on_ring + position));
        }
        queue.finish_take_back();
        true
    }

    pub fn follow_inheritance(&mut self) {
        let mut refilled = None;
        while let Some(inheritance) = &mut self.end.heir {
            let queue = self.channel.incoming(self.side);
            let view = InheritanceView {
                has_ended: self.end.kernel.queues().has_ended
                    || self.partner.process == Process::Dead,
                has_unread: queue.unread() > 0 && queue.reading != ReaderPhase::Discarding,
                is_being_taken_back: queue.is_being_taken_back(),
                is_written_back: queue.is_written_back,
                is_kept_by_parent: queue.is_kept,
                refilled,
            };
            match inheritance.look(&view, self.now) {
                InheritanceStep::Wait => break,
                InheritanceStep::Refill(last) => {
                    let outcome = refill(self.end, self.partner, queue, &mut Vec::new(), last);
                    refilled = Some((last, outcome));
                }
                InheritanceStep::Reset => {
                    self.end.kernel.reset();
                    self.end.heir = None;
                }
                InheritanceStep::Settled => self.end.heir = None,
            }
        }
    }
}

pub fn refill(
    end: &mut End,
    partner: &mut End,
    queue: &mut Queue,
    unread: &mut Vec<u8>,
    last: RefillEnd,
) -> Refill {
    let (kernel, switch_at) = (&mut end.kernel, queue.switch_at.unwrap_or(0));
    let is_held = !partner.kernel.is_closed && !partner.kernel.is_reset;
    let is_open = !kernel.queues().has_ended || is_held;
    match kernel.received {
        received if received > switch_at => return Refill::Impossible,
        _ if is_open && last == RefillEnd::AsPeer => return Refill::NotYet,
        received if received < switch_at && queue.head == 0 => return Refill::Impossible,
        _ if queue.is_being_taken_back() => return Refill::NotYet,
        _ => {}
    }
    if !queue.is_frozen {
        let positions = queue.take_back().unwrap();
        unread.extend(positions.map(|position| partner.first_on_ring + position));
        queue.finish_take_back();
    }
    kernel.unread.append(unread);
    (kernel.in_flight, partner.kernel.in_flight) = Default::default();
    kernel.is_reset |= is_open;
    kernel.has_fin = !kernel.is_reset;
    end.is_kernel_only = true;
    Refill::Done
}
