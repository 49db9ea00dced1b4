//! Buffers of one size, in memory that is registered with the device.

use std::ffi::c_void;
use std::ptr;

use rustix::mm::{Advice, MapFlags, ProtFlags};

use super::bindings as c;
use super::context::Context;
use super::library::{Owned, explain, explain_locking};
use crate::config;
use crate::ring::nic::Obstacle;
use crate::sys::Result;
use crate::sys::fault::{self, Step};

const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

pub struct Pool {
    _region: Owned<c::ibv_mr>,
    memory: Memory,
    key: u32,
    buffer_size: usize,
}

impl Pool {
    /// # Safety
    /// `domain` must be the context's, and outlive the pool.
    pub unsafe fn new(
        context: &Context,
        domain: *mut c::ibv_pd,
        buffers: u32,
        largest_frame: usize,
    ) -> std::result::Result<Self, Obstacle> {
        let buffer_size = largest_frame.next_multiple_of(CACHE_LINE);
        let len = buffers as usize * buffer_size;
        let register = |memory: Memory| {
            let bytes = ptr::slice_from_raw_parts_mut(memory.start.cast(), memory.len);
            // SAFETY: the memory is ours, and is unmapped only after the region is gone.
            let region = unsafe { context.register(domain, bytes, c::IBV_ACCESS_LOCAL_WRITE) }?;
            Ok(Self {
                // SAFETY: the region is alive.
                key: unsafe { (*region.as_ptr()).lkey },
                _region: region,
                memory,
                buffer_size,
            })
        };
        // Huge pages that could be mapped may still exceed RLIMIT_MEMLOCK, or a cgroup's limit.
        if config::current().queues.uses_huge_pages
            && let Ok(pool) = Memory::huge(len).and_then(register)
        {
            return Ok(pool);
        }
        let memory = Memory::map(len, MapFlags::empty())
            .map_err(|error| explain("map the buffers", error))?;
        register(memory).map_err(|error| explain_locking("register the buffers", error))
    }

    #[inline]
    pub fn buffer_size(&self) -> usize {
        self.buffer_size
    }

    /// The first `len` bytes of a buffer.
    #[inline]
    pub fn bytes(&self, buffer: u32, len: usize) -> *mut [u8] {
        let offset = buffer as usize * self.buffer_size;
        debug_assert!(len <= self.buffer_size && offset + len <= self.memory.len);
        ptr::slice_from_raw_parts_mut(self.memory.start.wrapping_byte_add(offset).cast(), len)
    }

    /// The same bytes, as a work request names them.
    #[inline]
    pub fn segment(&self, buffer: u32, len: usize) -> c::ibv_sge {
        c::ibv_sge {
            addr: self.bytes(buffer, len).expose_provenance() as u64,
            length: len as u32,
            lkey: self.key,
        }
    }
}

/// Private memory that a forked child does not get.
struct Memory {
    start: *mut c_void,
    len: usize,
}

impl Memory {
    fn huge(len: usize) -> Result<Self> {
        let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        Self::map(len.next_multiple_of(HUGE_PAGE), flags)
    }

    fn map(len: usize, flags: MapFlags) -> Result<Self> {
        fault::check(Step::Mapping)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address, and the advice leaves the contents alone.
        unsafe {
            let start = rustix::mm::mmap_anonymous(
                ptr::null_mut(),
                len,
                access,
                MapFlags::PRIVATE | flags,
            )?;
            let memory = Self { start, len };
            rustix::mm::madvise(start, len, Advice::LinuxDontFork)?;
            Ok(memory)
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and pointers into it do not outlive the device.
        let _ = unsafe { rustix::mm::munmap(self.start, self.len) };
    }
}
