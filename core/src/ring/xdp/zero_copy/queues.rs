//! Receiving and sending on the sockets.

use std::ptr;

use rustix::net::xdp::{self, XdpDesc, XdpDescOptions};
use rustix::net::{RecvFlags, SendFlags, sockopt};

use super::cursor::{Consumer, Cursor, Producer};
use super::socket::{BUFFER_LEN, SENDING, UNREAD, map_fill_queue, sending_on};
use crate::ring::BATCH;
use crate::ring::bpf::clock_offset::ClockOffset;
use crate::ring::nic::Stamp;
use crate::ring::nic::device::{Frame, Frames};
use crate::sys::mapping::Mapping;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

/// [`Frame::buffer`] has the queue's number above this bit, and the buffer's address below.
const QUEUE_SHIFT: u32 = 32;

struct Receiver {
    socket: PrivateFd,
    memory: Mapping,
    fill: Producer<u64>,
    received: Consumer<XdpDesc>,
    /// How many buffers the fill queue began with. Each later one answers a received frame.
    receiving: u32,
    clock_offset: ClockOffset,
}

impl Receiver {
    /// Mapping the queues of a bound socket takes Linux 6.4.
    fn adopt([socket, memory]: [PrivateFd; 2], queue: u32) -> Result<Self> {
        let bytes = memory.with(|fd| rustix::fs::fstat(fd))?.st_size as usize;
        let receiving = ((bytes / BUFFER_LEN) as u32).checked_sub(sending_on(queue));
        let receiving = receiving.ok_or(Errno::PROTO)?;
        let (fill, received) = socket.with(|fd| {
            let layout = sockopt::xdp_mmap_offsets(fd)?.rx;
            // SAFETY: it was made with that length, and the kernel has given its layout.
            let received = unsafe { Cursor::map(fd, xdp::XDP_PGOFF_RX_RING, layout, UNREAD) };
            Ok((map_fill_queue(fd, receiving)?, received?))
        })?;
        let mut receiver = Self {
            socket,
            memory: Mapping::sealed(&memory, bytes)?,
            received: Consumer::new(received, fill.position().wrapping_sub(receiving)),
            fill,
            receiving,
            clock_offset: ClockOffset::read(),
        };
        // They were for an earlier process.
        let mut stale = Vec::new();
        (receiver.received).take(usize::MAX, |entry| stale.push(entry.addr));
        receiver.refill(&stale);
        Ok(receiver)
    }

    #[inline]
    fn bytes(&self, address: u64, len: usize) -> *mut [u8] {
        let start = self.memory.start().as_ptr().wrapping_add(address as usize);
        ptr::slice_from_raw_parts_mut(start, len)
    }

    #[inline]
    fn receive(&mut self, queue: usize, frames: &mut Frames) {
        let start = self.memory.start().as_ptr();
        self.received.take(frames.remaining_capacity(), |entry| {
            let frame = start.wrapping_add(entry.addr as usize);
            // SAFETY: the kernel keeps headroom before each frame, and the buffer is ours for now.
            // Where the program could put no time there, it is refused as implausible.
            let kernel = unsafe { frame.cast::<u64>().sub(1).read_unaligned() };
            frames.push(Frame {
                bytes: ptr::slice_from_raw_parts(frame, entry.len as usize),
                buffer: (queue as u64) << QUEUE_SHIFT | entry.addr,
                tag: None,
                socket: 0,
                segment_size: 0,
                has_verified_checksums: false,
                stamp: Stamp {
                    kernel: self.clock_offset.apply(kernel),
                    hardware: 0,
                },
            });
        });
    }

    fn refill(&mut self, buffers: &[u64]) {
        for buffer in buffers {
            (self.fill).push((buffer % (1 << QUEUE_SHIFT)) & !(BUFFER_LEN as u64 - 1));
        }
        self.fill.publish();
        (self.received).release(self.fill.position().wrapping_sub(self.receiving));
    }
}

pub struct Queues {
    /// In the order of their queues. All frames leave through the first, which keeps them in order.
    receivers: Vec<Receiver>,
    next: usize,
    /// A frame's position picks its buffer.
    outgoing: Producer<XdpDesc>,
    sent: Consumer<u64>,
    /// An empty poll runs the driver itself, and so waits for no interrupt.
    polls_driver: bool,
    counted_drops: u64,
}

impl Queues {
    /// Takes each queue's socket and memory.
    pub fn adopt(files: Vec<[PrivateFd; 2]>, polls_driver: bool) -> Result<Self> {
        let adopt = |(queue, files)| Receiver::adopt(files, queue);
        let receivers = (0..).zip(files).map(adopt).collect::<Result<Vec<_>>>()?;
        let (outgoing, sent) = receivers.first().ok_or(Errno::INVAL)?.socket.with(|fd| {
            let at = sockopt::xdp_mmap_offsets(fd)?;
            // SAFETY: they were made with that length, and the kernel has given their layouts.
            unsafe {
                Ok((
                    Cursor::map(fd, xdp::XDP_PGOFF_TX_RING, at.tx, SENDING)?,
                    Cursor::map(fd, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, at.cr, SENDING)?,
                ))
            }
        })?;
        let mut queues = Self {
            receivers,
            next: 0,
            outgoing: Producer::new(outgoing),
            sent: Consumer::new(sent, 0),
            polls_driver,
            counted_drops: 0,
        };
        queues.set_busy_polling()?;
        queues.take_drops().map(|_| queues)
    }

    /// An earlier process may have wanted otherwise. With `SO_PREFER_BUSY_POLL` a send would only
    /// poll the receive queue, and never leave a device that has another interrupt for sending.
    fn set_busy_polling(&self) -> Result<()> {
        let options = [
            (libc::SO_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL_BUDGET, BATCH as i32),
        ];
        let set = |socket: &PrivateFd, (name, value): (i32, i32)| {
            let value = value * i32::from(self.polls_driver);
            socket.with_socket(|socket| socket.set_option((libc::SOL_SOCKET, name), value))
        };
        (self.sockets()).try_for_each(|socket| options.iter().try_for_each(|&it| set(socket, it)))
    }

    pub fn sockets(&self) -> impl Iterator<Item = &PrivateFd> {
        self.receivers.iter().map(|receiver| &receiver.socket)
    }

    #[inline]
    pub fn receive(&mut self, frames: &mut Frames) {
        // The queue that fills a batch goes last in the next one.
        for _ in 0..self.receivers.len() {
            let queue = self.advance();
            self.receivers[queue].receive(queue, frames);
            if frames.is_full() {
                return;
            }
        }
        if self.polls_driver && frames.is_empty() {
            let (queue, nothing): (_, &mut [u8]) = (self.advance(), &mut []);
            // A lasting failure shows in the health check.
            let _ = (self.receivers[queue].socket)
                .with(|fd| rustix::net::recv(fd, nothing, RecvFlags::DONTWAIT));
        }
    }

    #[inline]
    fn advance(&mut self) -> usize {
        let following = Some(self.next + 1).filter(|&next| next < self.receivers.len());
        std::mem::replace(&mut self.next, following.unwrap_or(0))
    }

    /// Buffers that are not a queue's are skipped.
    pub fn refill(&mut self, buffers: &[u64]) {
        for run in buffers.chunk_by(|a, b| a >> QUEUE_SHIFT == b >> QUEUE_SHIFT) {
            if let Some(receiver) = self.receivers.get_mut((run[0] >> QUEUE_SHIFT) as usize) {
                receiver.refill(run);
            }
        }
    }

    pub fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let (position, sent) = (self.outgoing.position(), self.sent.written());
        self.sent.release(sent);
        if len == 0 || len > BUFFER_LEN || position.wrapping_sub(sent) >= SENDING {
            return false;
        }
        let addr = u64::from(position % SENDING) * BUFFER_LEN as u64;
        // SAFETY: the device has sent what the buffer held, and it has room for `len` bytes.
        write(unsafe { &mut *self.receivers[0].bytes(addr, len) });
        self.outgoing.push(XdpDesc {
            addr,
            len: len as u32,
            options: XdpDescOptions::empty(),
        });
        true
    }

    pub fn flush(&mut self) {
        if self.outgoing.position() != self.sent.written() {
            self.outgoing.publish();
            // With no carrier the frames wait for the next flush.
            let _ = (self.receivers[0].socket)
                .with(|fd| rustix::net::send(fd, &[], SendFlags::DONTWAIT));
        }
    }

    /// How many frames have found no room since the last call. It fails once the kernel has unbound
    /// a socket, as it does when the device goes away.
    pub fn take_drops(&mut self) -> Result<u64> {
        let mut total = 0;
        for socket in self.sockets() {
            socket.with(|fd| sockopt::socket_error(fd))??;
            let counts = socket.with(|fd| sockopt::xdp_statistics(fd))?;
            total += counts.rx_dropped + counts.rx_ring_full.unwrap_or(0);
        }
        Ok(total - std::mem::replace(&mut self.counted_drops, total))
    }
}
