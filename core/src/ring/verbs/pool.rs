//! Buffers of one size, in memory that is registered with the device.

use std::ptr;

use rustix::mm::MapFlags;

use super::bindings as c;
use super::context::Context;
use super::library::{Owned, explain, explain_locking};
use crate::config;
use crate::ring::nic::Obstacle;
use crate::sys::mapping::Mapping;

const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

pub struct Pool {
    _region: Owned<c::ibv_mr>,
    memory: Mapping,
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
    ) -> Result<Self, Obstacle> {
        let buffer_size = largest_frame.next_multiple_of(CACHE_LINE);
        let len = buffers as usize * buffer_size;
        let register = |memory: Mapping| {
            let bytes = ptr::slice_from_raw_parts_mut(memory.start().as_ptr(), memory.size());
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
        let huge_len = len.next_multiple_of(HUGE_PAGE);
        let huge = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        // Huge pages that could be mapped may still exceed RLIMIT_MEMLOCK, or a cgroup's limit.
        if config::current().queues.uses_huge_pages
            && let Ok(pool) = Mapping::anonymous(huge_len, huge).and_then(register)
        {
            return Ok(pool);
        }
        let memory =
            Mapping::anonymous(len, MapFlags::empty()).map_err(explain("map the buffers"))?;
        register(memory).map_err(explain_locking("register the buffers"))
    }

    #[inline]
    pub fn buffer_size(&self) -> usize {
        self.buffer_size
    }

    /// The first `len` bytes of a buffer.
    #[inline]
    pub fn bytes(&self, buffer: u32, len: usize) -> *mut [u8] {
        let offset = buffer as usize * self.buffer_size;
        debug_assert!(len <= self.buffer_size && offset + len <= self.memory.size());
        ptr::slice_from_raw_parts_mut(self.memory.start().as_ptr().wrapping_add(offset), len)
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
