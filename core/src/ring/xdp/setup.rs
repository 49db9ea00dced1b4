//! Opening the ring on an interface.

use super::attachment::{Preparation, failed, largest_frame};
use super::bpf::Hook;
use super::netdev::Netdev;
use super::nic::{Program, XdpNic};
use super::receiver::Receiver;
use super::sender::Sender;
use super::socket::Socket;
use crate::guardian::Lease;
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::Nic;
use crate::stats::RingStats;
use crate::sys::clock::Moment;
use crate::sys::network::Interface;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno};

/// Attaches our program to `interface` and binds its receive queues, or has the guardian do so. It
/// takes tens of milliseconds.
pub fn open(
    interface: &Interface,
    copy_only: bool,
    stats: RingStats,
) -> Result<Box<dyn Nic>, Obstacle> {
    let netdev = Netdev::open(interface.index).map_err(failed(interface, "open netlink"))?;
    let (program, receivers, sender) = match attach_own(interface, copy_only, &stats) {
        Err(Obstacle::NoPrivilege) => lease(interface, &stats),
        attached => attached,
    }?;
    let watch = || PrivateFd::watching(receivers.iter().map(|receiver| &receiver.socket.fd));
    let socket_set = (receivers.len() > 1).then(watch).transpose();
    let socket_set = socket_set.map_err(failed(interface, "watch the sockets"))?;

    let first = &receivers[0].socket;
    let mode = match first.is_zero_copy {
        true => "zero-copy",
        false => "copy",
    };
    let hook = match &program {
        Program::Own(attachment) if attachment.hook == Hook::Native => "native hook",
        Program::Own(_) => "generic hook",
        Program::Leased(..) => "through the guardian",
    };
    let (name, queues, buffers) = (&interface.name, receivers.len(), first.umem.shape.buffers);
    log::info!("{name}: AF_XDP in {mode} mode, {hook}, {queues} queue(s) of {buffers} buffers");
    Ok(Box::new(XdpNic {
        program,
        sender,
        largest_frame: largest_frame(interface).min(first.umem.shape.largest_frame()),
        receivers,
        next_receiver: 0,
        socket_set,
        netdev,
        attached_at: Moment::now(),
        counted_drops: 0,
        stats,
    }))
}

type Parts = (Program, Vec<Receiver>, Sender);

fn attach_own(
    interface: &Interface,
    copy_only: bool,
    stats: &RingStats,
) -> Result<Parts, Obstacle> {
    let (preparation, opened) = Preparation::new(interface, copy_only)?;
    // A zero-copy driver needs buffers as soon as it is bound.
    let (mut receivers, sender) = drive(opened.into_iter().map(|(socket, _)| Ok(socket)), stats)
        .map_err(failed(interface, "map the queues"))?;
    let attachment =
        preparation.attach(receivers.iter_mut().map(|receiver| &mut receiver.socket))?;
    receivers.iter().for_each(Receiver::wake_driver);
    Ok((Program::Own(attachment), receivers, sender))
}

fn lease(interface: &Interface, stats: &RingStats) -> Result<Parts, Obstacle> {
    let (lease, link, queues) = Lease::take(interface.index).map_err(Obstacle::Other)?;
    let sockets = (0..)
        .zip(queues)
        .map(|(queue, files)| Socket::adopt(files, queue));
    let (receivers, sender) = drive(sockets, stats).map_err(failed(interface, "map the queues"))?;
    Ok((Program::Leased(lease, link), receivers, sender))
}

/// Maps the sockets' queues, and shares out their buffers.
fn drive(
    sockets: impl Iterator<Item = sys::Result<Socket>>,
    stats: &RingStats,
) -> sys::Result<(Vec<Receiver>, Sender)> {
    let (mut receivers, mut sender) = (Vec::new(), None);
    for socket in sockets {
        let socket = socket?;
        let (shape, for_sending) = (socket.umem.shape, socket.buffers_for_sending());
        let queues = socket.map_queues()?;
        sender.get_or_insert_with(|| {
            let free = shape.addresses(0..for_sending).collect();
            Sender::new(queues.outgoing, queues.sent, free, stats.clone())
        });
        let mut receiver = Receiver {
            socket,
            fill: queues.fill,
            received: queues.received,
        };
        receiver.refill(shape.addresses(for_sending..shape.buffers));
        receivers.push(receiver);
    }
    Ok((receivers, sender.ok_or(Errno::INVAL)?))
}
