//! A raw packet queue pair, with its completion queues and buffers.

use zerocopy::FromZeros;

use super::bindings as c;
use super::channel::Channel;
use super::completions::CompletionQueue;
use super::context::Context;
use super::library::{Owned, check, explain, explain_locking, is_unsupported, undisturbed};
use super::pool::Pool;
use crate::config;
use crate::stats::Reason;
use crate::sys::{Errno, Result};

/// How many work requests each queue holds.
#[derive(Clone, Copy, Debug)]
pub struct Depths {
    pub receive: u32,
    pub send: u32,
}

impl Depths {
    const SMALLEST: Self = Self {
        receive: 128,
        send: 32,
    };

    /// As deep as the settings ask and the device allows. Depths are powers of two.
    fn largest(device: &c::ibv_device_attr) -> Self {
        let limit = 1 << device.max_qp_wr.min(device.max_cqe).max(1).ilog2();
        let (wanted, least) = (config::current().queues, Self::SMALLEST);
        let fit = |wanted: u32, least| wanted.next_power_of_two().max(least).min(limit);
        Self {
            receive: fit(wanted.receive_depth, least.receive),
            send: fit(wanted.send_depth, least.send),
        }
    }

    fn halved(self) -> Option<Self> {
        (self.receive > Self::SMALLEST.receive).then(|| Self {
            receive: self.receive / 2,
            send: (self.send / 2).max(Self::SMALLEST.send),
        })
    }
}

/// The fields are in the order in which they have to be destroyed.
pub struct QueuePair {
    raw: Owned<c::ibv_qp>,
    /// A buffer for each receive request, and then one for each send request.
    pub pool: Pool,
    pub received: CompletionQueue,
    pub sent: CompletionQueue,
    pub channel: Channel,
    _domain: Owned<c::ibv_pd>,
    pub depths: Depths,
    pub largest_inline: usize,
}

impl QueuePair {
    /// Makes the deepest queues that fit in RLIMIT_MEMLOCK, ready to send and receive.
    pub fn open(
        context: &Context,
        device: &c::ibv_device_attr_ex,
        port: u8,
        largest_frame: usize,
    ) -> std::result::Result<Self, Reason> {
        let mut depths = Depths::largest(&device.orig_attr);
        let pair = loop {
            match Self::create(context, depths, device.hca_core_clock, largest_frame) {
                Err(Reason::MemlockLimit) => {
                    depths = depths.halved().ok_or(Reason::MemlockLimit)?
                }
                outcome => break outcome?,
            }
        };
        [c::IBV_QPS_INIT, c::IBV_QPS_RTR, c::IBV_QPS_RTS]
            .into_iter()
            .try_for_each(|state| pair.enter(context, state, port))
            .map_err(|error| explain("start the queue pair", error))?;
        Ok(pair)
    }

    fn create(
        context: &Context,
        depths: Depths,
        clock_khz: u64,
        largest_frame: usize,
    ) -> std::result::Result<Self, Reason> {
        let library = context.library;
        // SAFETY: the context is open.
        let domain = unsafe {
            Owned::new(
                || (library.ibv_alloc_pd)(context.as_ptr()),
                library.ibv_dealloc_pd,
            )
        }
        .map_err(|error| explain("make a protection domain", error))?;
        let channel =
            Channel::new(context).map_err(|error| explain("make a completion channel", error))?;
        let no_queue = |error| explain_locking("make a completion queue", error);
        let sent = CompletionQueue::plain(context, depths.send, None).map_err(no_queue)?;
        let received = CompletionQueue::richest(context, depths.receive, &channel, clock_khz)
            .map_err(no_queue)?;

        let mut wanted = c::ibv_qp_init_attr {
            send_cq: sent.as_ptr(),
            recv_cq: received.as_ptr(),
            qp_type: c::IBV_QPT_RAW_PACKET,
            ..FromZeros::new_zeroed()
        };
        // It comes before the buffers, so that a device without raw packets locks no memory.
        // SAFETY: the domain and the completion queues are this context's.
        let raw = unsafe { create_raw(context, domain.as_ptr(), &mut wanted, depths) }.map_err(
            |error| {
                let reason = explain("make a raw packet queue pair", error);
                match error {
                    Errno::NOMEM => Reason::MemlockLimit,
                    _ if is_unsupported(error) => Reason::NoRawPackets,
                    _ => reason,
                }
            },
        )?;
        let buffers = depths.receive + depths.send;
        Ok(Self {
            // SAFETY: the domain is dropped after the pool.
            pool: unsafe { Pool::new(library, domain.as_ptr(), buffers, largest_frame) }?,
            raw,
            received,
            sent,
            channel,
            _domain: domain,
            depths,
            largest_inline: wanted.cap.max_inline_data as usize,
        })
    }

    pub fn as_ptr(&self) -> *mut c::ibv_qp {
        self.raw.as_ptr()
    }

    /// Only the step to INIT names the port.
    pub fn enter(&self, context: &Context, state: u32, port: u8) -> Result<()> {
        let mut change = c::ibv_qp_attr {
            qp_state: state,
            ..FromZeros::new_zeroed()
        };
        let mut fields = c::IBV_QP_STATE;
        if state == c::IBV_QPS_INIT {
            change.port_num = port;
            fields |= c::IBV_QP_PORT;
        }
        context.follow_descriptors();
        let modify = context.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        undisturbed(|| check(unsafe { modify(self.as_ptr(), &mut change, fields as _) }))
    }
}

/// No query tells the largest inline size, so ever smaller ones are tried. `wanted` is left with
/// what the device granted.
///
/// # Safety
/// `domain` and the queues in `wanted` must be the context's.
unsafe fn create_raw(
    context: &Context,
    domain: *mut c::ibv_pd,
    wanted: &mut c::ibv_qp_init_attr,
    depths: Depths,
) -> Result<Owned<c::ibv_qp>> {
    let library = context.library;
    let mut inline = config::current().queues.largest_inline;
    loop {
        wanted.cap = c::ibv_qp_cap {
            max_send_wr: depths.send,
            max_recv_wr: depths.receive,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: inline,
        };
        // SAFETY: the caller vouches for the arguments.
        match unsafe {
            Owned::new(
                || (library.ibv_create_qp)(domain, wanted),
                library.ibv_destroy_qp,
            )
        } {
            Err(error) if inline > 0 && is_unsupported(error) => {
                inline = [96, 64]
                    .into_iter()
                    .find(|&less| less < inline)
                    .unwrap_or(0);
            }
            outcome => return outcome,
        }
    }
}
