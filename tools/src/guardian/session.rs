//! Serving one process, from its hello to its death.

use std::os::fd::BorrowedFd;

use zerocopy::{IntoBytes, TryFromBytes};

use super::next_message;
use super::quota::Quota;
use super::reset_peer::ResetQueue;
use super::rings::Rings;
use super::sockets::GuardedSockets;
use sockaccel_core::guardian::Repair;
use sockaccel_core::guardian::message::{
    self, Answer, Attached, Failure, LARGEST_PACKET, Order, Reply, Request,
};
use sockaccel_core::sys::private_fd::Registry;
use sockaccel_core::sys::{Errno, clock};

pub struct Session<'a> {
    /// First, so that the peers' answers to a reset reach the kernel.
    rings: Rings<'a>,
    sockets: GuardedSockets<'a>,
}

impl<'a> Session<'a> {
    pub fn new(interfaces: &'a [String], quota: &'a Quota, resets: ResetQueue) -> Self {
        Self {
            rings: Rings::new(interfaces),
            sockets: GuardedSockets::new(quota, resets),
        }
    }

    pub fn serve(mut self, channel: BorrowedFd<'_>) {
        reply(channel, Ok(Answer::default()));
        let mut buffer = vec![0; size_of::<Request>() + LARGEST_PACKET];
        while let Some((len, attached)) = next_message(channel, &mut buffer) {
            let Some(Ok((request, packet))) = buffer.get(..len).map(Request::try_read_from_prefix)
            else {
                reply(channel, Err(Errno::PROTO.into()));
                continue;
            };
            let outcome = self.carry_out(&request, packet, attached);
            if request.deadline != 0 {
                reply(channel, outcome);
            }
        }
    }

    fn carry_out(
        &mut self,
        request: &Request,
        packet: &[u8],
        mut attached: Attached,
    ) -> Result<Answer, Failure> {
        let (order, tuple, interface) = (request.order, request.tuple, request.interface);
        // The process has gone on as if it had been refused.
        if !order.only_undoes() && clock::since_epoch() > request.deadline {
            return Err(Errno::TIMEDOUT.into());
        }
        if attached.len() > usize::from(matches!(order, Order::Enrol | Order::OpenRing))
            || !packet.is_empty() && order != Order::Inject
        {
            return Err(Errno::PROTO.into());
        }
        let mut socket = || attached.pop().ok_or(Errno::BADF);
        let Self { rings, sockets } = self;
        match order {
            Order::Enrol => sockets.enrol(tuple, socket()?)?,
            Order::Release => {
                rings.remove_everywhere(tuple);
                sockets.release(tuple)?;
            }
            Order::RepairOn => sockets.set_repair(tuple, Repair::On)?,
            Order::RepairOff => sockets.set_repair(tuple, Repair::Off)?,
            Order::RepairOffWithoutProbe => sockets.set_repair(tuple, Repair::OffWithoutProbe)?,
            Order::DropInput => sockets.drop_input(tuple)?,
            Order::Rebind => sockets.rebind(tuple)?,
            Order::Inject => sockets.inject(packet)?,
            Order::OpenRing => return Ok(rings.open(interface, socket()?)?),
            Order::TakeQueue => return Ok(rings.take_queue(interface)?),
            Order::CloseRing => rings.close(interface)?,
            Order::InstallRule if sockets.has(tuple) => rings.install(interface, tuple)?,
            Order::InstallRule => return Err(Errno::PERM.into()),
            Order::RemoveRule => rings.remove(interface, tuple)?,
        }
        Ok(Answer::default())
    }
}

/// A process that leaves its replies unread loses them.
fn reply(channel: BorrowedFd<'_>, outcome: Result<Answer, Failure>) {
    let (reply, files) = match outcome {
        Ok(Answer { value, files }) => (Reply::new(Ok(value)), files),
        Err(failure) => (Reply::new(Err(failure)), Vec::new()),
    };
    let registry = (!files.is_empty()).then(Registry::lock);
    let attached: Vec<_> = (files.iter())
        .filter_map(|file| registry.as_ref()?.borrow(file).ok())
        .collect();
    let _ = message::send(channel, [reply.as_bytes(), &[]], &attached);
}
