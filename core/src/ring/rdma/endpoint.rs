//! A reliable-connected queue pair and the memory that is registered with it. Making, changing
//! and dropping one is for the service thread.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use zerocopy::FromZeros;

use super::library::succeeded;
use super::manager::Id;
use super::message::{LONGEST_HEADER, LONGEST_SEND, Tag, Window};
use super::session::RECEIVE_BUFFERS;
use crate::ring::verbs::bindings as c;
use crate::ring::verbs::channel::Channel;
use crate::ring::verbs::completions::CompletionQueue;
use crate::ring::verbs::context::Context;
use crate::ring::verbs::library::{Owned, explain, explain_locking};
use crate::shm::queues::Queues;
use crate::stats::Reason;
use crate::sys::hook_guard::set_errno;
use crate::sys::mapping::Mapping;
use crate::sys::{Result, lock};

pub const SEND_DEPTH: usize = 256;
const HEADERS_START: usize = RECEIVE_BUFFERS * LONGEST_SEND;
const BUFFER_BYTES: usize = HEADERS_START + SEND_DEPTH * LONGEST_HEADER;

/// A flow's two queues. The fields are in the order in which they have to be destroyed.
struct Regions {
    _regions: [Owned<c::ibv_mr>; 2],
    _queues: Queues,
}

/// The fields are in the order in which they have to be destroyed.
pub struct Endpoint {
    flows: Mutex<FxHashMap<Tag, Regions>>,
    region: Owned<c::ibv_mr>,
    buffers: Mapping,
    pub completions: CompletionQueue,
    pub channel: Channel,
    /// Its own, so that a key which one partner has learnt is of no use to another.
    domain: Owned<c::ibv_pd>,
    pub id: Id,
    pub context: &'static Context,
    pub largest_inline: usize,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for Endpoint {}
// SAFETY: the ring's lock covers the data path, and only the service thread does the rest.
unsafe impl Sync for Endpoint {}

impl Endpoint {
    pub fn new(id: Id) -> Result<Arc<Self>, Reason> {
        let context = id.context().map_err(|_| Reason::NoRdmaDevice)?;
        let domain = context.create_domain()?;
        let channel = Channel::new(context).map_err(explain("make a completion channel"))?;
        let depth = (RECEIVE_BUFFERS + SEND_DEPTH) as u32;
        let completions = CompletionQueue::plain(context, depth, Some(&channel))
            .map_err(explain_locking("make a completion queue"))?;
        let buffers = Mapping::private(BUFFER_BYTES).map_err(|_| Reason::OutOfResources)?;
        let all = std::ptr::slice_from_raw_parts_mut(buffers.start().as_ptr(), BUFFER_BYTES);
        let mut endpoint = Self {
            flows: Mutex::default(),
            // SAFETY: the buffers are unmapped after the region is gone.
            region: unsafe { register(context, &domain, all, c::IBV_ACCESS_LOCAL_WRITE) }?,
            buffers,
            completions,
            channel,
            domain,
            id,
            context,
            largest_inline: 0,
        };
        endpoint.largest_inline =
            (endpoint.create_pair()).map_err(explain_locking("make a queue pair"))?;
        Ok(Arc::new(endpoint))
    }

    /// No query tells the largest inline size, so ever smaller ones are tried. Nor does errno tell
    /// why one failed: bnxt_re sets none, and librdmacm 32 and older say ENOMEM for everything.
    fn create_pair(&self) -> Result<usize> {
        let create = |inline| {
            let mut wanted = c::ibv_qp_init_attr {
                send_cq: self.completions.as_ptr(),
                recv_cq: self.completions.as_ptr(),
                qp_type: c::IBV_QPT_RC,
                cap: c::ibv_qp_cap {
                    max_send_wr: SEND_DEPTH as u32,
                    max_recv_wr: RECEIVE_BUFFERS as u32,
                    max_send_sge: 2,
                    max_recv_sge: 1,
                    max_inline_data: inline,
                },
                ..FromZeros::new_zeroed()
            };
            let create = self.id.functions().rdma_create_qp;
            set_errno(libc::EINVAL);
            // SAFETY: the domain and the completion queue are of the identifier's device.
            succeeded(unsafe { create(self.id.as_ptr(), self.domain.as_ptr(), &mut wanted) })
                .map(|()| wanted.cap.max_inline_data as usize)
        };
        [96, 48, 0]
            .into_iter()
            .fold(create(LONGEST_SEND as u32), |made, less| {
                made.or_else(|_| create(less))
            })
    }

    #[inline]
    pub fn pair(&self) -> *mut c::ibv_qp {
        // SAFETY: the identifier is alive.
        unsafe { (*self.id.as_ptr()).qp }
    }

    #[inline]
    pub fn buffer_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.region.as_ptr()).lkey }
    }

    /// It has room for [`LONGEST_SEND`] bytes.
    #[inline]
    pub fn receive_buffer(&self, index: usize) -> *mut u8 {
        (self.buffers.start().as_ptr()).wrapping_add(index % RECEIVE_BUFFERS * LONGEST_SEND)
    }

    /// The place for the header of the send with this number.
    #[inline]
    pub fn header_buffer(&self, number: u64) -> *mut u8 {
        let offset = HEADERS_START + number as usize % SEND_DEPTH * LONGEST_HEADER;
        self.buffers.start().as_ptr().wrapping_add(offset)
    }

    /// Gives the key for sending from the outgoing queue, and the incoming queue as the only
    /// memory that the partner may write.
    pub fn register(&self, tag: Tag, queues: &Queues) -> Result<(u32, Window), Reason> {
        let [outgoing, incoming] = [0, 1].map(|writer| queues.bytes(writer, 0..queues.capacity()));
        let writable = c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: the queues are kept until the regions are gone.
        let (regions, key, remote_key) = unsafe {
            let source = register(self.context, &self.domain, outgoing, 0)?;
            let target = register(self.context, &self.domain, incoming, writable)?;
            let keys = ((*source.as_ptr()).lkey, (*target.as_ptr()).rkey);
            ([source, target], keys.0, keys.1)
        };
        let regions = Regions {
            _regions: regions,
            _queues: queues.clone(),
        };
        lock(&self.flows).insert(tag, regions);
        let window = Window {
            address: incoming.expose_provenance() as u64,
            key: remote_key.into(),
        };
        Ok((key, window))
    }

    pub fn deregister(&self, tag: Tag) {
        self.context.follow_descriptors();
        lock(&self.flows).remove(&tag);
    }
}

/// # Safety
/// As for [`Context::register`].
unsafe fn register(
    context: &Context,
    domain: &Owned<c::ibv_pd>,
    bytes: *mut [u8],
    access: u32,
) -> Result<Owned<c::ibv_mr>, Reason> {
    // SAFETY: the caller vouches for the arguments.
    unsafe { context.register(domain.as_ptr(), bytes, access) }
        .map_err(|error| explain_locking("register memory")(error).into())
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let destroy = self.id.functions().rdma_destroy_qp;
        if !self.pair().is_null() {
            // SAFETY: the queue pair is ours, and is not used again.
            unsafe { destroy(self.id.as_ptr()) };
        }
    }
}
