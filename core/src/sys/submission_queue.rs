//! Our own view of the requests that a program has queued on an io_uring.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

pub use linux_raw_sys::io_uring::io_uring_params as Parameters;
use linux_raw_sys::io_uring::*;

use super::kernel_socket::KernelSocket;
use super::mapping::Mapping;
use super::{Errno, Result};

/// These change nothing about where requests lie, or when the kernel takes them.
const PLAIN_SETUP: u32 = IORING_SETUP_IOPOLL
    | IORING_SETUP_CQSIZE
    | IORING_SETUP_CLAMP
    | IORING_SETUP_ATTACH_WQ
    | IORING_SETUP_R_DISABLED
    | IORING_SETUP_SUBMIT_ALL
    | IORING_SETUP_COOP_TASKRUN
    | IORING_SETUP_TASKRUN_FLAG
    | IORING_SETUP_CQE32
    | IORING_SETUP_SINGLE_ISSUER
    | IORING_SETUP_DEFER_TASKRUN
    | IORING_SETUP_NO_SQARRAY;

/// How the program hands its requests to the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interface {
    /// It moves the queue's tail, and then calls `syscall`.
    SystemCalls,
    /// liburing fills the slots in order, and moves the tail only when it is asked to submit.
    Liburing,
}

/// `struct io_uring_sqe`, with the names that its unions have for IORING_OP_EPOLL_CTL.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub opcode: u8,
    pub flags: u8,
    pub priority: u16,
    pub fd: RawFd,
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

    /// Whether the only descriptor that it can use is the one in `fd`. It makes no socket.
    pub fn is_for_one_file(&self) -> bool {
        use io_uring_op::*;
        #[rustfmt::skip]
        const OPERATIONS: [io_uring_op; 31] = [
            IORING_OP_READ, IORING_OP_WRITE, IORING_OP_READV, IORING_OP_WRITEV,
            IORING_OP_READ_FIXED, IORING_OP_WRITE_FIXED, IORING_OP_FSYNC, IORING_OP_SYNC_FILE_RANGE,
            IORING_OP_FALLOCATE, IORING_OP_FTRUNCATE, IORING_OP_FADVISE, IORING_OP_MADVISE,
            IORING_OP_OPENAT, IORING_OP_OPENAT2, IORING_OP_CLOSE, IORING_OP_STATX,
            IORING_OP_RENAMEAT, IORING_OP_UNLINKAT, IORING_OP_MKDIRAT, IORING_OP_SYMLINKAT,
            IORING_OP_LINKAT, IORING_OP_FGETXATTR, IORING_OP_FSETXATTR, IORING_OP_POLL_ADD,
            IORING_OP_POLL_REMOVE, IORING_OP_TIMEOUT, IORING_OP_TIMEOUT_REMOVE,
            IORING_OP_LINK_TIMEOUT, IORING_OP_ASYNC_CANCEL, IORING_OP_PROVIDE_BUFFERS, IORING_OP_NOP,
        ];
        OPERATIONS.iter().any(|&it| it as u8 == self.opcode)
    }

    /// Whether `fd` is an index of the registered files, and no descriptor.
    pub fn names_registered_file(&self) -> bool {
        self.flags & 1 << io_uring_sqe_flags_bit::IOSQE_FIXED_FILE_BIT as u8 != 0
    }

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
    pub fn map(fd: RawFd, mut parameters: Parameters, interface: Interface) -> Result<Self> {
        if interface == Interface::Liburing {
            parameters.flags &= !(IORING_SETUP_SQPOLL | IORING_SETUP_SQ_AFF);
            parameters.flags |= IORING_SETUP_NO_SQARRAY;
        }
        // Without that feature, liburing also submits when it waits with a time limit.
        let submits_unasked =
            interface == Interface::Liburing && parameters.features & IORING_FEAT_EXT_ARG == 0;
        if parameters.flags & !PLAIN_SETUP != 0 || submits_unasked {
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
