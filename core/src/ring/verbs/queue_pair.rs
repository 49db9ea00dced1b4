//! A raw packet or UD queue pair, with its completion queues and buffers.

use std::sync::Arc;

use zerocopy::FromZeros;

use super::bindings as c;
use super::channel::Channel;
use super::completions::CompletionQueue;
use super::context::Context;
use super::library::{Owned, check, explain, explain_locking, is_unsupported, undisturbed};
use super::pool::Pool;
use crate::config;
use crate::ring::nic::Obstacle;
use crate::sys::{Errno, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairKind {
    RawPacket,
    /// UD, with the number, port, keys and groups of the IPoIB driver's queue pair, as on mlx5.
    InPlaceOf {
        qpn: u32,
    },
    /// UD, with a number of its own.
    Datagram {
        partition_index: u16,
        queue_key: u32,
    },
}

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
    domain: Owned<c::ibv_pd>,
    pub context: Arc<Context>,
    pub port: u8,
    pub transport: PairKind,
    pub depths: Depths,
    pub largest_inline: usize,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for QueuePair {}
// SAFETY: one thread at a time posts and polls. Others only change rules, which the library allows.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Makes the deepest queues that fit in RLIMIT_MEMLOCK, ready to send and receive.
    pub fn open(
        context: &Arc<Context>,
        device: &c::ibv_device_attr_ex,
        port: u8,
        largest_frame: usize,
        transport: PairKind,
    ) -> Result<Self, Obstacle> {
        let mut depths = Depths::largest(&device.orig_attr);
        let pair = loop {
            match Self::create(context, device, port, depths, largest_frame, transport) {
                Err(Obstacle::MemlockLimit) => {
                    depths = depths.halved().ok_or(Obstacle::MemlockLimit)?
                }
                outcome => break outcome?,
            }
        };
        [c::IBV_QPS_INIT, c::IBV_QPS_RTR, c::IBV_QPS_RTS]
            .into_iter()
            .try_for_each(|state| pair.enter(state))
            .map_err(explain("start the queue pair"))?;
        Ok(pair)
    }

    fn create(
        context: &Arc<Context>,
        device: &c::ibv_device_attr_ex,
        port: u8,
        depths: Depths,
        largest_frame: usize,
        transport: PairKind,
    ) -> Result<Self, Obstacle> {
        let domain = context.create_domain()?;
        let channel = Channel::new(context).map_err(explain("make a completion channel"))?;
        let no_queue = explain_locking("make a completion queue");
        let sent = CompletionQueue::plain(context, depths.send, None).map_err(no_queue)?;
        let received =
            CompletionQueue::richest(context, depths.receive, &channel, device.hca_core_clock)
                .map_err(no_queue)?;

        let mut wanted = c::ibv_qp_init_attr_ex {
            pd: domain.as_ptr(),
            send_cq: sent.as_ptr(),
            recv_cq: received.as_ptr(),
            qp_type: match transport {
                PairKind::RawPacket => c::IBV_QPT_RAW_PACKET,
                _ => c::IBV_QPT_UD,
            },
            ..FromZeros::new_zeroed()
        };
        if let PairKind::InPlaceOf { qpn } = transport {
            wanted.comp_mask = c::IBV_QP_INIT_ATTR_PD | c::IBV_QP_INIT_ATTR_CREATE_FLAGS;
            (wanted.create_flags, wanted.source_qpn) = (c::IBV_QP_CREATE_SOURCE_QPN, qpn);
        }
        // It comes before the buffers, so that a device without raw packets locks no memory.
        // SAFETY: the domain and the completion queues are this context's.
        let raw = unsafe { create_raw(context, &mut wanted, depths) }.map_err(|error| {
            let obstacle = explain(&format!("make a queue pair for {transport:?}"))(error);
            match error {
                Errno::NOMEM => Obstacle::MemlockLimit,
                _ if is_unsupported(error) => Obstacle::NoRawPackets,
                _ => obstacle,
            }
        })?;
        let buffers = depths.receive + depths.send;
        Ok(Self {
            // SAFETY: the domain is dropped after the pool.
            pool: unsafe { Pool::new(context, domain.as_ptr(), buffers, largest_frame) }?,
            raw,
            received,
            sent,
            channel,
            domain,
            context: Arc::clone(context),
            port,
            transport,
            depths,
            largest_inline: wanted.cap.max_inline_data as usize,
        })
    }

    pub fn as_ptr(&self) -> *mut c::ibv_qp {
        self.raw.as_ptr()
    }

    pub fn domain(&self) -> *mut c::ibv_pd {
        self.domain.as_ptr()
    }

    /// Whether it receives a group's packets only while it is attached to the group.
    pub fn needs_attaching(&self) -> bool {
        matches!(self.transport, PairKind::Datagram { .. })
    }

    /// A device refuses a step that names more than it needs.
    pub fn enter(&self, state: u32) -> Result<()> {
        let mut change = c::ibv_qp_attr {
            qp_state: state,
            ..FromZeros::new_zeroed()
        };
        let mut fields = c::IBV_QP_STATE;
        match self.transport {
            PairKind::RawPacket if state == c::IBV_QPS_INIT => {
                change.port_num = self.port;
                fields |= c::IBV_QP_PORT;
            }
            PairKind::Datagram {
                partition_index,
                queue_key,
            } if state == c::IBV_QPS_INIT => {
                change.port_num = self.port;
                (change.pkey_index, change.qkey) = (partition_index, queue_key);
                fields |= c::IBV_QP_PORT | c::IBV_QP_PKEY_INDEX | c::IBV_QP_QKEY;
            }
            PairKind::Datagram { .. } if state == c::IBV_QPS_RTS => fields |= c::IBV_QP_SQ_PSN,
            _ => {}
        }
        self.context.follow_descriptors();
        let modify = self.context.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        undisturbed(|| check(unsafe { modify(self.as_ptr(), &mut change, fields as _) }))
    }
}

/// No query tells the largest inline size, so ever smaller ones are tried. `wanted` is left with
/// what the device granted.
///
/// # Safety
/// The domain and the queues in `wanted` must be the context's.
unsafe fn create_raw(
    context: &Context,
    wanted: &mut c::ibv_qp_init_attr_ex,
    depths: Depths,
) -> Result<Owned<c::ibv_qp>> {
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
        match unsafe { context.create_qp(wanted) } {
            Err(error) if inline > 0 && is_unsupported(error) => {
                let smaller = [96, 64].into_iter().find(|&less| less < inline);
                inline = smaller.unwrap_or(0);
            }
            outcome => return outcome,
        }
    }
}
