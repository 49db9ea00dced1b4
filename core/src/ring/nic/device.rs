//! What each kind of NIC ring provides: raw Ethernet frames, and steering rules.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arrayvec::ArrayVec;

use super::Obstacle;
use super::arrival::Stamp;
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::ring::bpf::ring_buffer::RingBuffer;
use crate::ring::{BATCH, FlowTag};
use crate::stats::Reason;
use crate::sys;
use crate::sys::network::Staleness;
use crate::sys::private_fd::{Passed, PrivateFd};

/// A received frame, from its Ethernet header on. Nothing in it has been checked.
#[derive(Clone, Copy)]
pub struct Frame {
    pub bytes: *const [u8],
    pub buffer: u64,
    pub tag: Option<FlowTag>,
    /// The cookie of the one socket that it is for, if that socket's filter has sent it. Otherwise 0.
    pub socket: u64,
    /// The size of the datagrams that the kernel has coalesced in it for that socket, or 0.
    pub segment_size: u16,
    /// The IPv4 header's checksum has been found right, and the UDP or TCP one. Without this
    /// nothing is known of them.
    pub has_verified_checksums: bool,
    pub stamp: Stamp,
}

pub type Frames = ArrayVec<Frame, BATCH>;

/// Gives what stands for a MAC address on a link that has none.
pub trait NextHops: Send + Sync {
    /// Of a neighbour or a group. It never waits.
    fn address_of(&self, next_hop: IpAddr, staleness: Staleness) -> Result<[u8; 6], Refusal>;
}

/// The part of a device's health check that can block. Frames move meanwhile, on other threads.
pub trait SlowCheck: Send + Sync {
    fn run(&self) -> Result<(), Obstacle>;
}

/// What only some devices have.
#[derive(Default)]
pub struct Traits {
    /// Frames may come with only the pseudo-header's sum in their UDP or TCP checksum.
    pub accepts_unfinished_checksum: bool,
    /// Closing it and opening it again would take the link down for a moment.
    pub disturbs_link: bool,
    /// Counts the times that it has had no room. Steered datagrams may then go to the kernel, until
    /// their rules are installed anew.
    pub overflows: Arc<AtomicU64>,
}

/// The steering rules of a device whose firmware takes up to milliseconds over each. Frames move
/// meanwhile, on other threads. A change calls the program's allocator, as libibverbs does.
pub trait RuleTable: Send + Sync {
    /// As [`Nic::install`].
    fn install(&self, key: &FlowKey, tag: FlowTag) -> Result<(), Reason>;

    /// As [`Nic::remove`]. After a failure only closing the device gets rid of the rule.
    fn remove(&self, key: &FlowKey) -> sys::Result<()>;
}

/// One interface's queues, used by one thread at a time. It is opened on the service thread, and a
/// forked child never touches or drops it. Dropping it removes its rules and frees everything.
///
/// # Safety
/// The bytes of each frame that `receive` adds must stay readable and unchanged until `refill` gets
/// its buffer back, or the device is dropped.
#[allow(unsafe_code)]
pub unsafe trait Nic: Send {
    /// `key` has no rule yet, and its local address is a real one or a group, never the wildcard. A
    /// rule matches its own protocol only, and a TCP key that is no 5-tuple is refused. A
    /// group's rule gives copies, and leaves the frames to the kernel.
    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<(), Reason>;

    /// Afterwards the flow's frames reach the kernel. Those steered before can still be received.
    fn remove(&mut self, key: FlowKey);

    /// Removes other processes' rules for what these keys cover, if the device lets it.
    fn evict(&mut self, _: &[FlowKey]) {}

    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// If there is one, the ring uses it in place of `install` and `remove`, and drops it before the
    /// device. Only such a device is asked for copies of a group.
    fn slow_rules(&self) -> Option<Arc<dyn RuleTable>> {
        None
    }

    /// The BPF ring buffer whose frames it receives, to which socket filters can write too.
    fn ring_buffer(&self) -> Option<&PrivateFd> {
        None
    }

    /// Gives it one, if it has none. Then [`Self::arrivals`] changes.
    fn adopt_ring_buffer(&mut self, _: RingBuffer) -> sys::Result<()> {
        Err(sys::Errno::OPNOTSUPP)
    }

    /// Hands the kernel an IP packet with no raw socket and no guardian, and says whether it could.
    fn loop_back(&self, _packet: &[u8]) -> bool {
        false
    }

    /// A descriptor whose copy keeps the rules in force after this process has died.
    fn anchor(&self) -> Passed;

    /// Appends what has arrived, as far as `frames` has room. Spinning calls it, so it is cheap
    /// when there is nothing.
    fn receive(&mut self, frames: &mut Frames);

    /// Until this is called, frames may come without the time of their arrival.
    fn stamp_frames(&mut self) {}

    /// Rises whenever it may have dropped frames before those that it has just given, or gives next.
    fn gaps(&self) -> u64 {
        0
    }

    /// Takes back the buffers of received frames.
    fn refill(&mut self, buffers: &[u64]);

    /// The longest frame that can be sent. It can be less than the MTU allows, and a longer frame
    /// that arrives may then go to the kernel although a rule matches it.
    fn largest_frame(&self) -> usize;

    /// Whether the device fills in the IPv4, UDP and TCP checksums of what it sends, for IPv6 too.
    /// The fields are then left zero, with no sum of the pseudo-header.
    fn offloads_checksums(&self) -> bool;

    /// A device on another link than Ethernet has them, and translates its frames' headers.
    fn next_hops(&self) -> Option<Arc<dyn NextHops>> {
        None
    }

    /// Queues a frame of `len` bytes, which `write` puts in place. Returns false, without calling
    /// it, if there is no room even after reclaiming finished sends.
    fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool;

    /// Sends what is queued, with one doorbell.
    fn flush(&mut self);

    /// Both at once, which spares a lone frame a call.
    fn send(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        self.queue(len, write) && {
            self.flush();
            true
        }
    }

    /// Looks for failed sends, which a flush may not. The service thread calls it on each round.
    fn review_sends(&mut self) {}

    /// Goes as far into a send as it can without sending anything.
    fn rehearse(&mut self) {}

    /// Asks for [`Self::arrivals`] to turn readable at the next frame. The caller then receives
    /// once more before it sleeps.
    fn arm(&mut self);

    /// One descriptor for a sleeper to poll.
    fn arrivals(&self) -> RawFd;

    /// Called after [`Self::arrivals`] was readable, by any number of threads. Never blocks.
    fn acknowledge(&mut self);

    /// A descriptor that turns readable when [`Self::check_health`] has something to look at.
    fn alarms(&self) -> Option<RawFd>;

    /// It is run before each [`Self::check_health`].
    fn slow_check(&self) -> Option<Arc<dyn SlowCheck>> {
        None
    }

    /// Fails once the device is no longer fit for use. Never blocks.
    fn check_health(&mut self) -> Result<(), Obstacle>;
}
