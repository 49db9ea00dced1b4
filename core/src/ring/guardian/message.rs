//! What a process and its guardian say to each other.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::Tuple;
use crate::stats::Reason;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

/// The whole of the message that brings a channel through the door. The guardian closes a channel
/// of another version, and replies on one of its own.
pub const HELLO: &[u8] = b"sockaccel guardian 1";
pub const LARGEST_PACKET: usize = 40 + u16::MAX as usize;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

/// The padding of the control buffer can make room for more than are ever sent.
pub type Attached = ArrayVec<OwnedFd, { CONTROL_BYTES / size_of::<i32>() }>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Order {
    /// The socket is attached.
    Enrol = 1,
    Release,
    RepairOn,
    RepairOff,
    RepairOffWithoutProbe,
    Rebind,
    /// The packet follows the request.
    Inject,
    /// Any socket of the sender's network namespace is attached. The reply counts the queues.
    OpenRing,
    /// The reply has the next queue's socket and memory attached, and gives a buffer's length.
    TakeQueue,
    CloseRing,
    InstallRule,
    RemoveRule,
    DropInput,
}

impl Order {
    /// Such an order is carried out however late it comes.
    pub(in crate::ring) fn only_undoes(self) -> bool {
        matches!(
            self,
            Self::Release
                | Self::RepairOff
                | Self::RepairOffWithoutProbe
                | Self::CloseRing
                | Self::RemoveRule
        )
    }
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    /// When the sender stops waiting, in nanoseconds since the epoch. 0 asks for no reply.
    pub deadline: u64,
    pub order: Order,
    pub ward: Tuple,
    /// The index of the ring's interface.
    pub interface: u64,
}

impl Request {
    pub fn new(order: Order, ward: Tuple) -> Self {
        Self {
            deadline: 0,
            order,
            ward,
            interface: 0,
        }
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Error(Errno),
    Reason(Reason),
}

impl From<Errno> for Refusal {
    fn from(error: Errno) -> Self {
        Self::Error(error)
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::Reason(reason)
    }
}

impl From<Refusal> for Errno {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Error(error) => error,
            Refusal::Reason(_) => Self::PERM,
        }
    }
}

/// A guardian that fails leaves the process with what it may do itself.
impl From<Refusal> for Reason {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Reason(reason) => reason,
            Refusal::Error(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Self::OutOfResources,
            Refusal::Error(_) => Self::NoPrivilege,
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    /// 0, a negative errno, or a reason's code.
    code: i32,
    value: u32,
}

impl Reply {
    pub(in crate::ring) fn new(outcome: std::result::Result<u32, Refusal>) -> Self {
        let (code, value) = match outcome {
            Ok(value) => (0, value),
            Err(Refusal::Error(error)) => (-error.raw_os_error(), 0),
            Err(Refusal::Reason(reason)) => (reason as i32, 0),
        };
        Self { code, value }
    }

    pub fn outcome(self) -> std::result::Result<u32, Refusal> {
        match self.code {
            0 => Ok(self.value),
            code @ -4095..0 => Err(Errno::from_raw_os_error(-code).into()),
            code => Err((u16::try_from(code).ok().and_then(Reason::from_code))
                .map_or(Errno::PROTO.into(), Refusal::Reason)),
        }
    }
}

/// A number, and the descriptors that go with it.
#[derive(Default)]
pub(in crate::ring) struct Answer {
    pub value: u32,
    pub files: Vec<PrivateFd>,
}

/// Sends `parts` as one message, without blocking.
pub fn send(socket: BorrowedFd<'_>, parts: [&[u8]; 2], attached: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !attached.is_empty() && !control.push(SendAncillaryMessage::ScmRights(attached)) {
        return Err(Errno::INVAL);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(socket, &parts.map(IoSlice::new), &mut control, flags).map(drop)
}

/// Takes a message without blocking. The length is its own, even if `buffer` is shorter.
pub fn receive(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<(usize, Attached)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::TRUNC;
    let message =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
    let mut attached = Attached::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = part {
            attached.extend(fds);
        }
    }
    Ok((message.bytes, attached))
}
