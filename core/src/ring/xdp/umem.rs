//! One socket's buffers, which the kernel calls its UMEM, and how many of them to ask for.

use std::ops::Range;
use std::ptr;

use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::sys::mapping::{Mapping, PAGE, create_sealed};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

/// The kernel puts a received frame this far into its buffer.
const HEADROOM: usize = 256;
/// One flow lands on one queue, which has to outlast a 10 ms pause at 300,000 frames a second.
const MOST_BUFFERS: usize = 4096;
pub const FEWEST_BUFFERS: usize = 64;
/// In zero-copy mode all of a queue's traffic lives on our buffers, the host's other traffic too.
const FEWEST_FOR_ZERO_COPY: usize = 2048;
/// For all the queues of an interface together.
const MOST_BYTES: usize = 256 << 20;
/// Of RLIMIT_MEMLOCK. The rest is left to the program.
const LOCKED_EIGHTHS: usize = 7;

#[derive(Clone, Copy)]
pub struct Shape {
    pub buffers: usize,
    pub buffer_len: usize,
}

impl Shape {
    /// What each of `queues` sockets should try first.
    pub fn wanted(largest_frame: usize, queues: usize) -> Self {
        Self::within(lockable_bytes(), largest_frame, queues)
    }

    pub fn within(lockable: usize, largest_frame: usize, queues: usize) -> Self {
        let buffer_len = (HEADROOM + largest_frame).next_power_of_two();
        let buffer_len = buffer_len.clamp(PAGE / 2, PAGE);
        let affordable = lockable.min(MOST_BYTES) / queues / buffer_len;
        Self::whole_pages(affordable, buffer_len)
    }

    pub fn halved(self) -> Self {
        Self::whole_pages(self.buffers / 2, self.buffer_len)
    }

    fn whole_pages(buffers: usize, buffer_len: usize) -> Self {
        Self {
            buffers: buffers.clamp(FEWEST_BUFFERS, MOST_BUFFERS) & !1,
            buffer_len,
        }
    }

    pub fn largest_frame(self) -> usize {
        self.buffer_len - HEADROOM
    }

    /// Whether a driver can receive frames of up to `largest_frame` bytes into these buffers alone.
    pub fn suits_zero_copy(self, largest_frame: usize) -> bool {
        self.buffers >= FEWEST_FOR_ZERO_COPY && largest_frame <= self.largest_frame()
    }

    /// The addresses of the buffers with these numbers.
    pub fn addresses(self, numbers: Range<usize>) -> impl Iterator<Item = u64> {
        numbers.map(move |number| (number * self.buffer_len) as u64)
    }

    /// The RLIMIT_MEMLOCK under which each of `queues` sockets gets this shape.
    pub fn memlock_for(self, queues: usize) -> usize {
        (self.bytes() * queues).div_ceil(LOCKED_EIGHTHS) * 8
    }

    fn bytes(self) -> usize {
        self.buffers * self.buffer_len
    }
}

fn lockable_bytes() -> usize {
    let is_exempt =
        capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current {
        Some(limit) if !is_exempt => limit as usize / 8 * LOCKED_EIGHTHS,
        _ => usize::MAX,
    }
}

pub struct Umem {
    memory: Mapping,
    pub shape: Shape,
}

impl Umem {
    /// Makes buffers and gives them to `socket`, and also returns their file. ENOBUFS means that
    /// they exceed RLIMIT_MEMLOCK.
    pub fn register(socket: &PrivateFd, shape: Shape) -> Result<(Self, PrivateFd)> {
        let file = create_sealed("sockaccel-xdp", shape.bytes())?;
        let memory = Mapping::sealed(&file, shape.bytes())?;
        let region = XdpUmemReg {
            addr: memory.start().as_ptr().expose_provenance() as u64,
            len: shape.bytes() as u64,
            chunk_size: shape.buffer_len as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        socket.with(|fd| rustix::net::sockopt::set_xdp_umem_reg(fd, region))?;
        Ok((Self { memory, shape }, file))
    }

    /// Maps buffers that another process has registered.
    pub fn map(file: &PrivateFd, buffer_len: usize) -> Result<Self> {
        let bytes = file.with(|fd| rustix::fs::fstat(fd))?.st_size as usize;
        let buffers = bytes.checked_div(buffer_len).ok_or(Errno::PROTO)?;
        let shape = Shape::whole_pages(buffers, buffer_len);
        let memory = Mapping::sealed(file, shape.bytes())?;
        Ok(Self { memory, shape })
    }

    #[inline]
    pub fn bytes(&self, address: u64, len: usize) -> *mut [u8] {
        let start = self.memory.start().as_ptr().wrapping_add(address as usize);
        ptr::slice_from_raw_parts_mut(start, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_copy_needs_many_buffers_that_hold_any_frame() {
        let suits = |buffers, frame| Shape::whole_pages(buffers, PAGE).suits_zero_copy(frame);
        assert!(suits(2048, 3840));
        assert!(!suits(2046, 1514));
        assert!(!suits(4096, 3841));
    }
}
