//! Our own view of the requests that a program has queued on an io_uring.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

pub use linux_raw_sys::io_uring::io_uring_params as Parameters;
use linux_raw_sys::io_uring::{
    IORING_OFF_SQ_RING, IORING_OFF_SQES, IORING_SETUP_NO_SQARRAY, io_uring_op, io_uring_sqe,
};

use super::kernel_socket::KernelSocket;
use super::mapping::Mapping;
use super::{Errno, Result};

/// `struct io_uring_sqe`, with the names that its unions have for IORING_OP_EPOLL_CTL.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub opcode: u8,
    pub flags: u8,
    pub priority: u16,
    pub set: RawFd,
    pub target: u64,
    event: u64,
    pub operation: u32,
    pub opcode_flags: u32,
    pub user_data: u64,
    pub rest: [u64; 3],
}

const _: () = assert!(size_of::<Request>() == size_of::<io_uring_sqe>());

impl Request {
    pub const EPOLL_CTL: u8 = io_uring_op::IORING_OP_EPOLL_CTL as u8;

    /// That of an epoll_ctl which adds or modifies.
    pub fn epoll_event(&self) -> Option<libc::epoll_event> {
        let has_one = self.opcode == Self::EPOLL_CTL && self.event != 0;
        // SAFETY: the program passes an event, which has to last until it is submitted.
        has_one.then(|| unsafe { (self.event as *const libc::epoll_event).read_unaligned() })
    }

    /// Makes it one that just succeeds.
    pub fn clear(&mut self) {
        *self = Self {
            opcode: io_uring_op::IORING_OP_NOP as u8,
            user_data: self.user_data,
            ..Self::default()
        };
    }
}

/// While it exists, so does the io_uring.
pub struct SubmissionQueue {
    parameters: Parameters,
    cursors: Mapping,
    requests: Mapping,
}

impl SubmissionQueue {
    /// Refuses the kinds of io_uring that have another layout, or take requests without a call.
    pub fn map(fd: RawFd, parameters: Parameters) -> Result<Self> {
        if parameters.flags & !IORING_SETUP_NO_SQARRAY != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let entries = parameters.sq_entries as usize;
        let last_field =
            (parameters.sq_off.array).max(parameters.sq_off.head.max(parameters.sq_off.tail));
        let cursors_len = last_field as usize + entries * size_of::<u32>();
        KernelSocket(fd).with(|fd| {
            Ok(Self {
                parameters,
                cursors: Mapping::new(fd, IORING_OFF_SQ_RING.into(), cursors_len)?,
                requests: Mapping::new(fd, IORING_OFF_SQES.into(), entries * size_of::<Request>())?,
            })
        })
    }

    fn word_at(&self, offset: u32) -> u32 {
        // SAFETY: the kernel chose the offsets, which are aligned, and the mapping covers them.
        let word = unsafe {
            let address = self.cursors.start().add(offset as usize);
            address.cast::<AtomicU32>().as_ref()
        };
        word.load(Acquire)
    }

    /// How many requests the kernel has taken. Like the tail, it wraps.
    pub fn head(&self) -> u32 {
        self.word_at(self.parameters.sq_off.head)
    }

    /// How many the program has queued.
    pub fn tail(&self) -> u32 {
        self.word_at(self.parameters.sq_off.tail)
    }

    pub fn capacity(&self) -> u32 {
        self.parameters.sq_entries
    }

    /// Lets `edit` change the request at `position`, which lies between the head and the tail.
    pub fn edit(&self, position: u32, edit: impl FnOnce(&mut Request) -> Result<()>) -> Result<()> {
        let mut slot = position % self.capacity();
        if self.parameters.flags & IORING_SETUP_NO_SQARRAY == 0 {
            slot = self.word_at(self.parameters.sq_off.array + slot * size_of::<u32>() as u32);
        }
        if slot >= self.capacity() {
            return Err(Errno::INVAL);
        }
        // SAFETY: the slot is within the mapping, and any bytes make a request. The program leaves
        // it alone until the kernel has taken it.
        edit(unsafe { (self.requests.start().cast().add(slot as usize)).as_mut() })
    }
}
