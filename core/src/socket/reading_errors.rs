//! A receive with MSG_ERRQUEUE, on a socket of either kind. It never waits.

use std::ffi::c_int;

use super::kinds::Socket;
use super::send_stamps;
use super::transfer::{Attempt, Transfer};
use crate::fd::Direction;
use crate::sys::message::Batch;

pub struct ReadingErrors<'a> {
    batch: Batch<'a>,
    flags: c_int,
}

impl<'a> ReadingErrors<'a> {
    pub fn new(batch: Batch<'a>, flags: c_int) -> Self {
        Self { batch, flags }
    }
}

impl Transfer for ReadingErrors<'_> {
    const DIRECTION: Direction = Direction::Receive;

    fn flags(&self) -> c_int {
        self.flags
    }

    fn attempt(&mut self, socket: &mut Socket, _: bool) -> Attempt {
        if let Socket::Stream(stream) = socket
            && stream.is_on_nic()
        {
            stream.look();
        }
        let (kernel, base) = (socket.base().kernel(), socket.base());
        let Some(queue) = (base.error_queue.as_mut()).filter(|it| !it.is_kernels_alone()) else {
            return Attempt::Delegate;
        };
        let mut outcome = Ok(0);
        while let (Ok(_), Some(mut message)) = (outcome, self.batch.current()) {
            outcome = match queue.read((kernel, self.flags), &mut message) {
                Ok(len) => {
                    self.batch.complete(len);
                    Ok(self.batch.done())
                }
                Err(error) => Err(error),
            };
        }
        send_stamps::announce(base);
        Attempt::Finished(outcome.or_else(|error| self.give_up(error)))
    }

    fn progress(&self) -> usize {
        self.batch.done()
    }
}
