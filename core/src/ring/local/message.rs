//! The messages of pairing, and the descriptors that travel with them.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::foreign::Foreign;
use crate::sys::private_fd::{PrivateFd, Registry, send_message};
use crate::sys::{Errno, Result};

/// The flow's memory, and a ring's invitation.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// A hello from the end that connected, or the offer that answers it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub version: u64,
    /// The sender's process token.
    pub token: u64,
    /// The inode of the sender's end of the flow, since a tuple can be used again.
    pub inode: u64,
    /// The queue that the sender wants; in an offer, the size of each queue.
    pub capacity: u64,
    /// In an offer: the ring, and the receiver's side of it.
    pub ring_id: u64,
    pub ring_side: u64,
}

impl Message {
    pub fn send(&self, socket: &PrivateFd, attached: &[&PrivateFd]) -> Result<()> {
        let registry = Registry::lock();
        let attached = attached.iter().map(|fd| registry.borrow(fd));
        let attached = attached.collect::<Result<Vec<_>>>()?;
        send_message(registry.borrow(socket)?, [self.as_bytes(), &[]], &attached)
    }

    /// Fails with EAGAIN if none has come yet, and with EPIPE if none will.
    pub fn receive(socket: &PrivateFd) -> Result<(Self, Vec<Foreign>)> {
        let mut message = Self::new_zeroed();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut attached = Vec::new();
        let mut registry = Registry::lock();
        let received = rustix::net::recvmsg(
            registry.borrow(socket)?,
            &mut [IoSliceMut::new(message.as_mut_bytes())],
            &mut control,
            RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::TRUNC | RecvFlags::PEEK,
        )?;
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = part {
                attached.extend(fds.map(|fd| registry.adopt(fd)));
            }
        }
        drop(registry);
        // Until we hold all that the message carries, its copy in the queue keeps a close from
        // being the last.
        let attached = attached.into_iter().collect::<Result<Vec<_>>>()?;
        if received.bytes == 0 {
            return Err(Errno::PIPE);
        }
        if received.bytes != size_of::<Self>() || received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::PROTO);
        }
        let attached = attached.into_iter().map(Foreign::received).collect();
        socket.with(|fd| rustix::net::recv(fd, &mut [0], RecvFlags::DONTWAIT))?;
        Ok((message, attached))
    }
}
