//! Opening the ring as far as the interface does not notice.

use super::attachment::{Preparation, largest_frame};
use super::umem::Shape;
use crate::config;
use crate::proto::ETHERNET_HEADER;
use crate::stats::Reason;
use crate::sys::network::Interface;
pub use crate::sys::network::xdp_program_on;

/// The ring that an interface would get.
pub struct XdpRing {
    pub queues: usize,
    /// Of the queue that has the fewest.
    pub buffers: usize,
    /// The RLIMIT_MEMLOCK that a ring of full size takes, if this one is smaller.
    pub wanted_memlock: Option<usize>,
    pub largest_mtu: u32,
    /// Only binding tells whether the driver can.
    pub may_be_zero_copy: bool,
}

/// Loads the program without attaching it, and gives buffers to sockets that stay unbound.
pub fn xdp(interface: &Interface) -> Result<XdpRing, Reason> {
    let (_, opened) = Preparation::new(interface, config::current().xdp_copy_only)?;
    let sockets = opened.iter().map(|(socket, _)| socket);
    let smallest = sockets.min_by_key(|socket| socket.umem.shape.buffers);
    let smallest = smallest.ok_or(Reason::InterfaceUnsuitable)?;
    let (queues, shape) = (opened.len(), smallest.umem.shape);
    let full = Shape::within(usize::MAX, largest_frame(interface), queues);
    Ok(XdpRing {
        queues,
        buffers: shape.buffers,
        wanted_memlock: (shape.buffers < full.buffers).then(|| full.memlock_for(queues)),
        largest_mtu: (shape.largest_frame() - ETHERNET_HEADER) as u32,
        may_be_zero_copy: smallest.may_be_zero_copy,
    })
}
