//! Making and binding the sockets.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags, XdpUmemReg, XdpUmemRegFlags};
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::cursor::{Cursor, Producer};
use super::lending::{QueueFiles, Revocable};
use crate::ring::bpf::FileArray;
use crate::ring::xdp::netdev::Netdev;
use crate::sys::mapping::{Mapping, PAGE, create_sealed};
use crate::sys::network::{Interface, InterfaceKind};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, await_condition};

pub const MOST_QUEUES: usize = 128;
/// Intel's devices round what is left after the kernel's headroom down to whole KiB, so half a page
/// would hold no full frame.
pub(super) const BUFFER_LEN: usize = PAGE;
const LARGEST_MTU: u32 = 3000;
/// Frames that a process may leave unread on each queue. Further ones give their buffers back.
pub(super) const UNREAD: u32 = 2048;
/// The first buffers of the first queue are for sending.
pub(super) const SENDING: u32 = 512;
/// For the driver's batches.
const SPARE: u32 = 256;
/// For all queues together.
const MOST_BYTES: usize = 1 << 30;
/// The kernel frees a closed socket's queue only after a while.
const RELEASE_DELAY: Duration = Duration::from_millis(500);

pub fn allows_mtu(mtu: u32) -> bool {
    mtu <= LARGEST_MTU
}

/// The queues that a device would get.
pub struct Plan {
    pub queues: u32,
    /// Of each. All of its traffic lives on them, so the device must never go short.
    receiving: u32,
}

impl Plan {
    /// Fails with why there would be none.
    pub fn of(device: &Interface) -> std::result::Result<Self, &'static str> {
        const LACKING: &str = "the driver has no zero-copy";
        let netdev = Netdev::open(device.index).map_err(|_| LACKING)?;
        let has_zero_copy = netdev.features().is_some_and(|it| it.has_zero_copy);
        if device.kind != InterfaceKind::Ethernet || !has_zero_copy {
            return Err(LACKING);
        }
        let plan = Self {
            queues: netdev.receive_queues().map_err(|_| LACKING)?,
            receiving: netdev.receive_depth().map_err(|_| LACKING)? + UNREAD + SPARE,
        };
        match plan.queues as usize <= MOST_QUEUES && plan.bytes() <= MOST_BYTES {
            _ if !allows_mtu(device.mtu) => Err("zero-copy takes an MTU of at most 3000"),
            false => Err("zero-copy would take over 1 GiB for that many queues"),
            true => Ok(plan),
        }
    }

    /// They are locked in memory.
    pub fn bytes(&self) -> usize {
        (self.queues as usize * self.receiving as usize + SENDING as usize) * BUFFER_LEN
    }
}

/// Call it once the program is attached. It stops at the first queue that fails.
pub fn bind_queues(device: &Interface, plan: &Plan, sockets: &FileArray) -> Vec<QueueFiles> {
    let name = &device.name;
    let bind = |queue| {
        let files = bind(device.index, queue, plan.receiving)?;
        sockets.set(queue, Some(&files[0]))?;
        let [socket, memory] = files.map(Revocable::new);
        Ok(QueueFiles { socket, memory })
    };
    let log = |error: &Errno| log::info!("{name}: a queue refuses zero-copy: {error}");
    Vec::from_iter((0..plan.queues).map_while(|queue| bind(queue).inspect_err(log).ok()))
}

pub(super) fn sending_on(queue: u32) -> u32 {
    SENDING * u32::from(queue == 0)
}

/// The queue of free buffers, of which the socket has `receiving` in all.
pub(super) fn map_fill_queue(socket: BorrowedFd<'_>, receiving: u32) -> Result<Producer<u64>> {
    let (layout, len) = (
        sockopt::xdp_mmap_offsets(socket)?.fr,
        receiving.next_power_of_two(),
    );
    // SAFETY: `bind` has made it with that length, and the kernel has given its layout.
    unsafe { Cursor::map(socket, xdp::XDP_UMEM_PGOFF_FILL_RING, layout, len) }.map(Producer::new)
}

/// Gives the socket and its memory.
fn bind(interface: u32, queue: u32, receiving: u32) -> Result<[PrivateFd; 2]> {
    let buffers = sending_on(queue)..sending_on(queue) + receiving;
    let bytes = buffers.end as usize * BUFFER_LEN;
    let socket = PrivateFd::socket(AddressFamily::XDP, SocketType::RAW, None)?;
    let memory = create_sealed("sockaccel-xdp", bytes)?;
    // The kernel pins the pages, and needs the mapping no longer.
    let mapping = Mapping::sealed(&memory, bytes)?;
    socket.with(|fd| {
        let region = XdpUmemReg {
            addr: mapping.start().as_ptr().expose_provenance() as u64,
            len: bytes as u64,
            chunk_size: BUFFER_LEN as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(fd, region)?;
        sockopt::set_xdp_umem_fill_ring_size(fd, receiving.next_power_of_two())?;
        sockopt::set_xdp_rx_ring_size(fd, UNREAD)?;
        sockopt::set_xdp_tx_ring_size(fd, SENDING)?;
        sockopt::set_xdp_umem_completion_ring_size(fd, SENDING)?;
        // The driver needs buffers as soon as it is bound.
        let mut fill = map_fill_queue(fd, receiving)?;
        buffers.for_each(|buffer| fill.push(u64::from(buffer) * BUFFER_LEN as u64));
        fill.publish();
        Ok(())
    })?;
    let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_ZEROCOPY, interface, queue);
    let mut bound = Ok(());
    await_condition(RELEASE_DELAY, || {
        bound = socket.with(|fd| rustix::net::bind(fd, &address));
        bound != Err(Errno::BUSY)
    });
    bound.map(|()| [socket, memory])
}
