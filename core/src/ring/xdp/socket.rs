//! An AF_XDP socket, and the system calls on it.

use std::time::Duration;

use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags, XdpDesc, XdpOptionsFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use super::cursor::{Consumer, Cursor, Producer};
use super::umem::{FEWEST_BUFFERS, Shape, Umem};
use crate::guardian::QueueFiles;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, await_condition};

/// The kernel frees a closed socket's queue and locked memory only after a while.
const RELEASE_DELAY: Duration = Duration::from_millis(500);
/// The first socket sends from one in so many of its buffers.
const SENDING_SHARE: usize = 8;

/// Repeats `attempt` for as long as a predecessor's leftovers can explain the error `held`.
pub fn await_release<T>(held: Errno, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut outcome = Err(held);
    await_condition(RELEASE_DELAY, || {
        outcome = attempt();
        outcome.as_ref().err() != Some(&held)
    });
    outcome
}

pub struct Socket {
    pub fd: PrivateFd,
    pub umem: Umem,
    /// The interface's receive queue that it is for.
    pub queue: u32,
    /// Fixed before the queues are made.
    pub may_be_zero_copy: bool,
    pub is_zero_copy: bool,
}

/// A socket's queues. Those of `u64` hold buffers' addresses.
pub struct Queues {
    pub fill: Producer<u64>,
    pub received: Consumer<XdpDesc>,
    pub outgoing: Producer<XdpDesc>,
    pub sent: Consumer<u64>,
}

impl Socket {
    /// Settles for fewer buffers than `wanted` if RLIMIT_MEMLOCK demands it. Also returns the file
    /// that holds them.
    pub fn open(wanted: Shape, queue: u32) -> Result<(Self, PrivateFd)> {
        let fd = PrivateFd::socket(AddressFamily::XDP, SocketType::RAW, None)?;
        let (umem, memory) = await_release(Errno::NOBUFS, || {
            let mut shape = wanted;
            loop {
                match Umem::register(&fd, shape) {
                    Err(Errno::NOBUFS) if shape.buffers > FEWEST_BUFFERS => shape = shape.halved(),
                    outcome => return outcome,
                }
            }
        })?;
        Ok((Self::new(fd, umem, queue), memory))
    }

    /// Takes over a socket that the guardian has bound.
    pub fn adopt(files: QueueFiles, queue: u32) -> Result<Self> {
        let umem = Umem::map(&files.memory, files.buffer_len as usize)?;
        Ok(Self::new(files.socket, umem, queue))
    }

    fn new(fd: PrivateFd, umem: Umem, queue: u32) -> Self {
        Self {
            fd,
            umem,
            queue,
            may_be_zero_copy: false,
            is_zero_copy: false,
        }
    }

    pub fn buffers_for_sending(&self) -> usize {
        match self.queue {
            0 => self.umem.shape.buffers / SENDING_SHARE,
            _ => 0,
        }
    }

    /// Of the queue of free buffers, that of received frames, and the two for sending.
    fn queue_lengths(&self) -> [u32; 3] {
        let buffers = self.umem.shape.buffers;
        let inward = buffers.next_power_of_two() as u32;
        // Unread frames must not use up a zero-copy driver's buffers: a stopped process would cut
        // off all of the queue's traffic. A frame that finds no entry gives its buffer back.
        let unread = if self.may_be_zero_copy {
            1 << (buffers / 2).ilog2()
        } else {
            inward
        };
        let outward = self.buffers_for_sending().next_power_of_two() as u32;
        [inward, unread, outward]
    }

    pub fn make_queues(&self) -> Result<()> {
        let [inward, unread, outward] = self.queue_lengths();
        self.fd.with(|fd| {
            sockopt::set_xdp_umem_fill_ring_size(fd, inward)?;
            sockopt::set_xdp_rx_ring_size(fd, unread)?;
            sockopt::set_xdp_tx_ring_size(fd, outward)?;
            sockopt::set_xdp_umem_completion_ring_size(fd, outward)
        })
    }

    /// Called once. After the socket has been bound, it takes Linux 6.4.
    pub fn map_queues(&self) -> Result<Queues> {
        let [inward, unread, outward] = self.queue_lengths();
        self.fd.with(|fd| {
            let at = sockopt::xdp_mmap_offsets(fd)?;
            let fill = xdp::XDP_UMEM_PGOFF_FILL_RING;
            let completion = xdp::XDP_UMEM_PGOFF_COMPLETION_RING;
            // SAFETY: the queues were made with these lengths and have not been used, and the
            // kernel gave their layouts.
            unsafe {
                Ok(Queues {
                    fill: Producer(Cursor::map(fd, fill, at.fr, inward)?),
                    received: Consumer(Cursor::map(fd, xdp::XDP_PGOFF_RX_RING, at.rx, unread)?),
                    outgoing: Producer(Cursor::map(fd, xdp::XDP_PGOFF_TX_RING, at.tx, outward)?),
                    sent: Consumer(Cursor::map(fd, completion, at.cr, outward)?),
                })
            }
        })
    }

    /// Unless `copy_only`, the kernel chooses zero-copy if the socket may and the driver has it.
    pub fn bind(&mut self, interface: u32, copy_only: bool) -> Result<()> {
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        if copy_only || !self.may_be_zero_copy {
            flags |= SocketAddrXdpFlags::XDP_COPY;
        }
        let address = SocketAddrXdp::new(flags, interface, self.queue);
        await_release(Errno::BUSY, || {
            self.fd.with(|fd| rustix::net::bind(fd, &address))
        })?;
        let options = self.fd.with(|fd| sockopt::xdp_options(fd))?;
        self.is_zero_copy = options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
        Ok(())
    }

    #[inline]
    pub fn kick_sending(&self) -> Result<usize> {
        self.fd
            .with(|fd| rustix::net::send(fd, &[], SendFlags::DONTWAIT))
    }

    pub fn kick_receiving(&self) {
        let nothing: &mut [u8] = &mut [];
        // A lasting failure shows in the health check.
        let _ = self
            .fd
            .with(|fd| rustix::net::recv(fd, nothing, RecvFlags::DONTWAIT));
    }

    /// How many steered frames have found no room so far.
    pub fn dropped_frames(&self) -> Result<u64> {
        let counts = self.fd.with(|fd| sockopt::xdp_statistics(fd))?;
        Ok(counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }

    /// Fails once the kernel has unbound the socket, as it does when the interface goes away.
    pub fn check(&self) -> Result<()> {
        self.fd.with(|fd| sockopt::socket_error(fd))?
    }
}
