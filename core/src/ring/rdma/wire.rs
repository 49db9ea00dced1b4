//! The data path of a queue pair: posting work requests and taking completions.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use zerocopy::FromZeros;

use super::endpoint::{Endpoint, SEND_DEPTH};
use super::message::{Carrier, LONGEST_SEND};
use super::session::{Body, RECEIVE_BUFFERS, Session, Work, count_copy};
use crate::ring::BATCH;
use crate::ring::verbs::bindings as c;
use crate::ring::verbs::library::check;
use crate::stats::{RingCounter, RingStats};
use crate::sys::{Errno, Result};

/// One work request in this many asks for a completion.
const SIGNAL_GAP: u64 = 32;
/// In a request's id. The rest is a receive buffer's index, or a send's number.
const IS_RECEIVE: u64 = 1 << 63;

/// The counter for a failed completion's status.
fn decode(status: u32) -> RingCounter {
    use RingCounter as R;
    match status {
        c::IBV_WC_WR_FLUSH_ERR => R::ErrorFlushed,
        c::IBV_WC_RETRY_EXC_ERR => R::ErrorNoAnswer,
        c::IBV_WC_RNR_RETRY_EXC_ERR => R::ErrorNotReady,
        c::IBV_WC_REM_ACCESS_ERR => R::ErrorRemoteAccess,
        c::IBV_WC_REM_INV_REQ_ERR | c::IBV_WC_REM_OP_ERR => R::ErrorRemoteOperation,
        c::IBV_WC_LOC_LEN_ERR | c::IBV_WC_LOC_PROT_ERR | c::IBV_WC_LOC_ACCESS_ERR => {
            R::ErrorLocalBuffer
        }
        _ => R::ErrorOther,
    }
}

pub struct Wire {
    pub endpoint: Arc<Endpoint>,
    stats: RingStats,
    /// Work requests that have been posted, that are known to be done, and up to the last one
    /// that was signalled.
    posted: u64,
    finished: u64,
    signalled: u64,
    /// Messages that have been posted. A send's id holds both counts.
    messages: u64,
}

impl Wire {
    pub fn new(endpoint: Arc<Endpoint>, stats: RingStats) -> Self {
        Self {
            endpoint,
            stats,
            posted: 0,
            finished: 0,
            signalled: 0,
            messages: 0,
        }
    }

    /// Takes what has completed, and says whether there was anything. An error stops the session's
    /// use of the queue pair.
    #[inline]
    pub fn poll(&mut self, session: &mut Session) -> bool {
        let mut used = arrayvec::ArrayVec::<usize, BATCH>::new();
        let (endpoint, mut count) = (&*self.endpoint, 0);
        let polled = endpoint.completions.poll(endpoint.context, BATCH, |done| {
            count += 1;
            if done.status != c::IBV_WC_SUCCESS {
                // The first error flushes every other request.
                if session.fail() {
                    let counter = decode(done.status);
                    let words = counter.error().unwrap_or_default();
                    self.stats.add_alone(counter, 1);
                    log::info!("rdma: {words} (status {})", done.status);
                }
            } else if done.id & IS_RECEIVE != 0 {
                let start = endpoint.receive_buffer(done.id as usize);
                // SAFETY: the device has finished with the buffer, which has this much room.
                let bytes = unsafe {
                    std::slice::from_raw_parts(start, LONGEST_SEND.min(done.len as usize))
                };
                session.receive(Carrier::QueuePair, bytes);
                used.push(done.id as usize);
            } else {
                let behind =
                    |total: u64, low_bits: u64| total - (total.wrapping_sub(low_bits) & 0xffff);
                self.finished = behind(self.posted, done.id);
                session.confirm(behind(self.messages, done.id >> 16));
            }
        });
        if count > 0 {
            self.stats.add_alone(RingCounter::Completions, count);
            self.stats.add_alone(RingCounter::Batches, 1);
        }
        if let Err(error) = polled.and_then(|()| post_receives(endpoint, &used))
            && session.fail()
        {
            log::info!("rdma: cannot receive: {error}");
        }
        count > 0
    }

    /// Posts whatever the session has to send and there is room for.
    #[inline]
    pub fn transmit(&mut self, session: &mut Session) {
        while self.posted - self.finished + 2 <= SEND_DEPTH as u64
            && let Some(work) = session.next_work()
        {
            if let Err(error) = self.post(&work) {
                self.stats.add_alone(RingCounter::SendFailures, 1);
                log::info!("rdma: cannot send: {error}");
                session.fail();
            }
        }
    }

    #[inline]
    fn post(&mut self, work: &Work) -> Result<()> {
        let (endpoint, context) = (&*self.endpoint, self.endpoint.context);
        let header = endpoint.header_buffer(self.messages);
        // SAFETY: the send that last used this place has finished, and a header fits in it.
        unsafe { ptr::copy_nonoverlapping(work.header.as_ptr(), header, work.header.len()) };
        let segment = |start: *const u8, len: usize, lkey| c::ibv_sge {
            addr: start.expose_provenance() as u64,
            length: len as u32,
            lkey,
        };
        let mut segments = [segment(header, work.header.len(), endpoint.buffer_key()); 2];
        let mut send = c::ibv_send_wr {
            num_sge: 1,
            opcode: c::IBV_WR_SEND,
            ..FromZeros::new_zeroed()
        };
        let (mut write, mut len, mut window) = (send, work.header.len(), None);
        let mut whole = arrayvec::ArrayVec::<u8, LONGEST_SEND>::new();
        if let Some(Body { bytes, key, target }) = work.body {
            segments[1] = segment(bytes.cast(), bytes.len(), key);
            window = target;
            if target.is_none() {
                len += bytes.len();
                if len <= endpoint.largest_inline {
                    // Before rdma-core 44, irdma sends only the first segment of inline data.
                    // SAFETY: a body stays as it is until the partner has it.
                    for part in [&work.header[..], unsafe { &*bytes }] {
                        whole
                            .try_extend_from_slice(part)
                            .map_err(|_| Errno::MSGSIZE)?;
                    }
                    segments[0] = segment(whole.as_ptr(), len, 0);
                    // One is ours, and one the provider's.
                    (0..2).for_each(|_| count_copy(&self.stats, bytes.len()));
                } else {
                    send.num_sge = 2;
                }
            }
        }
        let requests = 1 + u64::from(window.is_some());
        (self.posted, self.messages) = (self.posted + requests, self.messages + 1);
        send.sg_list = segments.as_mut_ptr();
        send.wr_id = (self.messages & 0xffff) << 16 | self.posted & 0xffff;
        if len <= endpoint.largest_inline {
            send.send_flags |= c::IBV_SEND_INLINE;
        }
        if work.wants_completion || self.posted - self.signalled >= SIGNAL_GAP {
            send.send_flags |= c::IBV_SEND_SIGNALED;
            self.signalled = self.posted;
        }
        let mut first = &raw mut send;
        if let Some(window) = window {
            (write.opcode, write.next) = (c::IBV_WR_RDMA_WRITE, first);
            write.sg_list = send.sg_list.wrapping_add(1);
            (write.wr.rdma.remote_addr, write.wr.rdma.rkey) = (window.address, window.key as u32);
            first = &raw mut write;
        }
        self.stats.add_alone(RingCounter::WorkRequests, requests);
        self.stats.add_alone(RingCounter::DoorbellsRung, 1);
        let post = context.operations().post_send.ok_or(Errno::OPNOTSUPP)?;
        // A software device rings its doorbell by writing to the descriptor.
        // SAFETY: every segment is registered, and stays as it is until the partner has it.
        (context.commands)
            .lend(|| check(unsafe { post(endpoint.pair(), first, &mut ptr::null_mut()) }))
    }

    /// Asks for an event at the next completion, and gives the descriptor that it comes on.
    pub fn arm(&self) -> Result<RawFd> {
        let (endpoint, context) = (&self.endpoint, self.endpoint.context);
        context
            .commands
            .lend(|| endpoint.completions.arm(context))?;
        Ok(endpoint.channel.events().number())
    }

    pub fn clear_events(&self) -> Result<()> {
        self.endpoint.channel.clear(self.endpoint.context)
    }
}

/// Gives the device every receive buffer of a new endpoint.
pub fn prime(endpoint: &Endpoint) -> Result<()> {
    let all: [usize; RECEIVE_BUFFERS] = std::array::from_fn(|index| index);
    all.chunks(BATCH)
        .try_for_each(|some| post_receives(endpoint, some))
}

/// Posts at most [`BATCH`] buffers with one doorbell.
#[inline]
fn post_receives(endpoint: &Endpoint, buffers: &[usize]) -> Result<()> {
    if buffers.is_empty() {
        return Ok(());
    }
    let context = endpoint.context;
    let post = context.operations().post_recv.ok_or(Errno::OPNOTSUPP)?;
    let mut entries = arrayvec::ArrayVec::<(c::ibv_recv_wr, c::ibv_sge), BATCH>::new();
    entries.extend(buffers.iter().map(|&index| {
        let request = c::ibv_recv_wr {
            wr_id: index as u64 | IS_RECEIVE,
            num_sge: 1,
            ..FromZeros::new_zeroed()
        };
        let segment = c::ibv_sge {
            addr: endpoint.receive_buffer(index).expose_provenance() as u64,
            length: LONGEST_SEND as u32,
            lkey: endpoint.buffer_key(),
        };
        (request, segment)
    }));
    let mut first = ptr::null_mut();
    for (request, segment) in entries.iter_mut().rev() {
        (request.sg_list, request.next) = (segment, first);
        first = request;
    }
    // SAFETY: the buffers are registered, and nothing else uses them.
    (context.commands).lend(|| check(unsafe { post(endpoint.pair(), first, &mut ptr::null_mut()) }))
}
