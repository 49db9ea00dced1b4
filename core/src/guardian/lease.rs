//! An AF_XDP ring whose program and rules the guardian holds, seen from the process that drives it.

use rustix::net::{AddressFamily, SocketType};

use super::message::{Answer, Failure, Order, Request};
use super::{NO_PRIVILEGE, Tuple, block_on, channel};
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno};

/// A bound AF_XDP socket, and its buffers.
pub struct QueueFiles {
    pub socket: PrivateFd,
    pub memory: PrivateFd,
    pub buffer_len: u32,
}

/// Dropping it detaches the program.
pub struct Lease {
    interface: u32,
}

impl Lease {
    /// Also returns the interface's receive queues, in order.
    pub fn take(interface: u32) -> Result<(Self, Vec<QueueFiles>), Refusal> {
        let witness = PrivateFd::socket(AddressFamily::UNIX, SocketType::DGRAM, None)
            .map_err(Failure::from)?;
        let request = request(interface, Order::OpenRing, Tuple::default());
        let lease = || Self { interface };
        let asked = channel::ask(request, &[], Some(KernelSocket(witness.number())));
        let (lease, queues) = match block_on(asked) {
            Ok(answer) => (lease(), answer.value),
            Err(Failure::Error(Errno::TIMEDOUT)) => {
                // The ring may yet open.
                drop(lease());
                return Err(NO_PRIVILEGE);
            }
            Err(failure) => return Err(failure.into()),
        };
        let queues = (0..queues)
            .map(|_| lease.take_queue())
            .collect::<Result<_, _>>()?;
        Ok((lease, queues))
    }

    fn take_queue(&self) -> Result<QueueFiles, Refusal> {
        let answer = self.ask(Order::TakeQueue)?;
        // The kernel leaves out descriptors for which there is no room.
        let files = answer.files.try_into();
        let [socket, memory] = files.map_err(|_| Reason::OutOfResources)?;
        Ok(QueueFiles {
            socket,
            memory,
            buffer_len: answer.value,
        })
    }

    /// The guardian steers only this process's guarded sockets, which then await its answer.
    pub fn install(&self, key: &FlowKey) -> Result<(), Refusal> {
        let tuple = Tuple::of(key).ok_or(NO_PRIVILEGE)?;
        let request = request(self.interface, Order::InstallRule, tuple);
        Ok(channel::submit(request, &[], None).map_err(Failure::from)?)
    }

    pub fn remove(&self, key: &FlowKey) -> sys::Result<()> {
        let tuple = Tuple::of(key).ok_or(Errno::INVAL)?;
        match channel::post(request(self.interface, Order::RemoveRule, tuple), &[]) {
            // A dead guardian has taken its rules along.
            Err(Errno::PIPE) => Ok(()),
            posted => posted,
        }
    }

    /// Whether the guardian has died, and the program gone with it.
    pub fn has_lapsed(&self) -> bool {
        channel::is_cut()
    }

    /// Only the service thread opens and closes a ring, so it may wait.
    fn ask(&self, order: Order) -> Result<Answer, Failure> {
        let request = request(self.interface, order, Tuple::default());
        block_on(channel::ask(request, &[], None))
    }
}

fn request(interface: u32, order: Order, tuple: Tuple) -> Request {
    Request {
        interface: interface.into(),
        ..Request::new(order, tuple)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.ask(Order::CloseRing);
    }
}
