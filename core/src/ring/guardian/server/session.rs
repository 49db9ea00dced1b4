//! Serving one process, from its hello to its death.

use std::os::fd::BorrowedFd;

use zerocopy::{IntoBytes, TryFromBytes};

use super::farewell::Herald;
use super::next_message;
use super::quota::Quota;
use super::wards::Wards;
use crate::ring::guardian::Repair;
use crate::ring::guardian::message::{
    self, Attached, LARGEST_PACKET, Order, Refusal, Reply, Request,
};
use crate::sys::{Errno, clock};

pub struct Session<'a> {
    wards: Wards<'a>,
}

impl<'a> Session<'a> {
    pub fn new(quota: &'a Quota, herald: Herald) -> Self {
        Self {
            wards: Wards::new(quota, herald),
        }
    }

    pub fn serve(mut self, channel: BorrowedFd<'_>) {
        // A process that leaves its replies unread loses them.
        let answer = |reply: Reply| _ = message::send(channel, [reply.as_bytes(), &[]], &[]);
        answer(Reply::WELCOME);
        let mut buffer = vec![0; size_of::<Request>() + LARGEST_PACKET];
        while let Some((len, attached)) = next_message(channel, &mut buffer) {
            let Some(Ok((request, packet))) = buffer.get(..len).map(Request::try_read_from_prefix)
            else {
                answer(Reply::new(Err(Errno::PROTO.into())));
                continue;
            };
            let outcome = self.carry_out(&request, packet, attached);
            if request.deadline != 0 {
                answer(Reply::new(outcome));
            }
        }
    }

    fn carry_out(
        &mut self,
        request: &Request,
        packet: &[u8],
        mut attached: Attached,
    ) -> Result<(), Refusal> {
        let &Request { order, ward, .. } = request;
        // The process has gone on as if it had been refused.
        if !order.only_undoes() && clock::since_epoch() > request.deadline {
            return Err(Errno::TIMEDOUT.into());
        }
        if attached.len() > usize::from(order == Order::Enrol)
            || !packet.is_empty() && order != Order::Inject
        {
            return Err(Errno::PROTO.into());
        }
        let wards = &mut self.wards;
        match order {
            Order::Enrol => wards.enrol(ward, attached.pop().ok_or(Errno::BADF)?)?,
            Order::Release => wards.release(ward)?,
            Order::RepairOn => wards.set_repair(ward, Repair::On)?,
            Order::RepairOff => wards.set_repair(ward, Repair::Off)?,
            Order::RepairOffWithoutProbe => wards.set_repair(ward, Repair::OffWithoutProbe)?,
            Order::Rebind => wards.rebind(ward)?,
            Order::Inject => wards.inject(packet)?,
        }
        Ok(())
    }
}
