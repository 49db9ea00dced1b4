//! Sending. All frames leave through one socket, which keeps them in order.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use rustix::net::xdp::{XdpDesc, XdpDescOptions};

use super::cursor::{Consumer, Producer};
use super::socket::Socket;
use crate::stats::{RingCounter, RingStats};
use crate::sys::Errno;
use crate::sys::clock::Moment;

/// How long a flush keeps kicking a device that takes nothing.
const STALL_LIMIT: Duration = Duration::from_millis(10);

pub struct Sender {
    outgoing: Producer<XdpDesc>,
    sent: Consumer<u64>,
    /// A stack, so that the next buffer is likely to be in the cache.
    free: Vec<u64>,
    is_stalled: bool,
    stats: RingStats,
}

impl Sender {
    pub fn new(
        outgoing: Producer<XdpDesc>,
        sent: Consumer<u64>,
        free: Vec<u64>,
        stats: RingStats,
    ) -> Self {
        Self {
            outgoing,
            sent,
            free,
            is_stalled: false,
            stats,
        }
    }

    pub fn queue(&mut self, socket: &Socket, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        if len == 0 || len > socket.umem.shape.buffer_len {
            return false;
        }
        if self.free.is_empty() {
            self.flush(socket);
        }
        let Some(addr) = self.free.pop() else {
            return false;
        };
        // SAFETY: the buffer is free, so nothing else refers to it, and it holds `len` bytes.
        write(unsafe { &mut *socket.umem.bytes(addr, len) });
        self.outgoing.push(XdpDesc {
            addr,
            len: len as u32,
            options: XdpDescOptions::empty(),
        });
        true
    }

    pub fn flush(&mut self, socket: &Socket) {
        self.outgoing.publish();
        if socket.is_zero_copy {
            // The driver sets its flag and then looks at the queue once more; we do the reverse.
            fence(SeqCst);
            self.is_stalled = self.outgoing.needs_wakeup() && socket.kick_sending().is_err();
        } else {
            self.is_stalled = !self.kick_until_taken(socket);
        }
        // After the kick, where it delays no frame.
        self.sent.take(usize::MAX, |buffer| self.free.push(buffer));
    }

    /// Tries again to send what a flush had to leave behind.
    #[inline]
    pub fn resume(&mut self, socket: &Socket) {
        if self.is_stalled {
            self.flush(socket);
        }
    }

    /// In copy mode only a kick sends, and no more than a small batch. Says whether all is sent.
    fn kick_until_taken(&self, socket: &Socket) -> bool {
        let mut backlog = self.outgoing.backlog();
        let mut stuck_since = None;
        while backlog > 0 {
            match socket.kick_sending() {
                Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS) => {}
                // The device took one frame and dropped it.
                Err(Errno::BUSY) => self.stats.add(RingCounter::SendFailures, 1),
                Err(_) => return false,
            }
            let left = self.outgoing.backlog();
            if left < backlog {
                (backlog, stuck_since) = (left, None);
            } else if self.is_stalled
                || stuck_since.get_or_insert_with(Moment::now).elapsed() > STALL_LIMIT
            {
                return false;
            }
        }
        true
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let unsent = self.outgoing.backlog().into();
        self.stats.add(RingCounter::SendFailures, unsent);
    }
}
