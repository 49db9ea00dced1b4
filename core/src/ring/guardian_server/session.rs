//! Serving one process, from its hello to its death.

use std::os::fd::BorrowedFd;

use zerocopy::{IntoBytes, TryFromBytes};

use super::farewell::Herald;
use super::next_message;
use super::quota::Quota;
use super::rings::Rings;
use super::wards::Wards;
use crate::ring::guardian::Repair;
use crate::ring::guardian::message::{
    self, Answer, Attached, LARGEST_PACKET, Order, Refusal, Reply, Request,
};
use crate::sys::private_fd::Registry;
use crate::sys::{Errno, clock};

pub struct Session<'a> {
    /// First, so that the peers' answers to a farewell reach the kernel.
    rings: Rings<'a>,
    wards: Wards<'a>,
}

impl<'a> Session<'a> {
    pub fn new(interfaces: &'a [String], quota: &'a Quota, herald: Herald) -> Self {
        Self {
            rings: Rings::new(interfaces),
            wards: Wards::new(quota, herald),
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
    ) -> Result<Answer, Refusal> {
        let &Request {
            order,
            ward,
            interface,
            ..
        } = request;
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
        let Self { rings, wards } = self;
        match order {
            Order::Enrol => wards.enrol(ward, socket()?)?,
            Order::Release => {
                rings.remove_everywhere(ward);
                wards.release(ward)?;
            }
            Order::RepairOn => wards.set_repair(ward, Repair::On)?,
            Order::RepairOff => wards.set_repair(ward, Repair::Off)?,
            Order::RepairOffWithoutProbe => wards.set_repair(ward, Repair::OffWithoutProbe)?,
            Order::DropInput => wards.drop_input(ward)?,
            Order::Rebind => wards.rebind(ward)?,
            Order::Inject => wards.inject(packet)?,
            Order::OpenRing => return Ok(rings.open(interface, socket()?)?),
            Order::TakeQueue => return Ok(rings.take_queue(interface)?),
            Order::CloseRing => rings.close(interface)?,
            Order::InstallRule if wards.has(ward) => rings.install(interface, ward)?,
            Order::InstallRule => return Err(Errno::PERM.into()),
            Order::RemoveRule => rings.remove(interface, ward)?,
        }
        Ok(Answer::default())
    }
}

/// A process that leaves its replies unread loses them.
fn reply(channel: BorrowedFd<'_>, outcome: Result<Answer, Refusal>) {
    let (reply, files) = match outcome {
        Ok(Answer { value, files }) => (Reply::new(Ok(value)), files),
        Err(refusal) => (Reply::new(Err(refusal)), Vec::new()),
    };
    let registry = (!files.is_empty()).then(Registry::lock);
    let attached: Vec<_> = (files.iter())
        .filter_map(|file| registry.as_ref()?.borrow(file).ok())
        .collect();
    let _ = message::send(channel, [reply.as_bytes(), &[]], &attached);
}
