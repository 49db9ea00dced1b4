//! Receiving from one of the interface's queues.

use rustix::net::xdp::XdpDesc;

use super::cursor::{Consumer, Producer};
use super::socket::Socket;
use crate::ring::nic::device::{Frame, Frames};

/// [`Frame::buffer`] has the queue's number above this bit, and the buffer's address below.
const QUEUE_SHIFT: u32 = 32;

pub fn queue_of(buffer: u64) -> usize {
    (buffer >> QUEUE_SHIFT) as usize
}

pub struct Receiver {
    pub socket: Socket,
    pub fill: Producer<u64>,
    pub received: Consumer<XdpDesc>,
}

impl Receiver {
    #[inline]
    pub fn receive(&mut self, frames: &mut Frames) {
        let umem = &self.socket.umem;
        let start_of_buffer = !(umem.shape.buffer_len as u64 - 1);
        let queue = u64::from(self.socket.queue) << QUEUE_SHIFT;
        self.received.take(frames.remaining_capacity(), |entry| {
            frames.push(Frame {
                bytes: umem.bytes(entry.addr, entry.len as usize),
                buffer: queue | entry.addr & start_of_buffer,
                tag: None,
                has_verified_checksums: false,
                hardware_time: 0,
            });
        });
    }

    pub fn refill(&mut self, buffers: impl Iterator<Item = u64>) {
        buffers.for_each(|buffer| self.fill.push(buffer % (1 << QUEUE_SHIFT)));
        self.fill.publish();
        self.wake_driver();
    }

    /// A zero-copy driver that has run out of buffers waits to be told of new ones. It can say so
    /// just after a refill has looked, so an idle receiver has to look too.
    #[inline]
    pub fn wake_driver(&self) {
        if self.socket.is_zero_copy && self.fill.needs_wakeup() {
            self.socket.kick_receiving();
        }
    }
}
