//! What a process and its guardian say to each other.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::Tuple;
use super::repair::NO_PRIVILEGE;
use crate::handover::{Refusal, Retry};
use crate::stats::Reason;
use crate::sys::private_fd::PrivateFd;
pub use crate::sys::private_fd::send_message as send;
use crate::sys::{Errno, Result};

/// The whole of the message that brings a channel through the door. The guardian closes a channel
/// of another version, and replies on one of its own.
pub const HELLO: &[u8] = b"sockaccel guardian 2";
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
    pub fn only_undoes(self) -> bool {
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
    pub tuple: Tuple,
    /// The index of the ring's interface.
    pub interface: u64,
}

impl Request {
    pub fn new(order: Order, tuple: Tuple) -> Self {
        Self {
            deadline: 0,
            order,
            tuple,
            interface: 0,
        }
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Error(Errno),
    Refused(Refusal),
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self::Error(error)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Reason> for Failure {
    fn from(reason: Reason) -> Self {
        Self::Refused(reason.into())
    }
}

impl From<Failure> for Errno {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Error(error) => error,
            Failure::Refused(_) => Self::PERM,
        }
    }
}

/// A guardian that fails leaves the process with what it may do itself.
impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal,
            Failure::Error(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                Reason::OutOfResources.into()
            }
            Failure::Error(_) => NO_PRIVILEGE,
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    /// 0, a negative errno, or a reason's code.
    code: i32,
    /// With a reason, when to retry.
    value: u32,
}

impl Reply {
    pub fn new(outcome: Result<u32, Failure>) -> Self {
        let (code, value) = match outcome {
            Ok(value) => (0, value),
            Err(Failure::Error(error)) => (-error.raw_os_error(), 0),
            Err(Failure::Refused(refusal)) => (refusal.reason as i32, refusal.retry as u32),
        };
        Self { code, value }
    }

    pub fn outcome(self) -> Result<u32, Failure> {
        match self.code {
            0 => Ok(self.value),
            code @ -4095..0 => Err(Errno::from_raw_os_error(-code).into()),
            code => {
                use Retry::*;
                let retry = [Soon, Later, MuchLater, NextRing, Never]
                    .into_iter()
                    .find(|&retry| retry as u32 == self.value);
                let reason = u16::try_from(code).ok().and_then(Reason::from_code);
                let (reason, retry) = reason.zip(retry).ok_or(Errno::PROTO)?;
                Err(Refusal::new(reason, retry).into())
            }
        }
    }
}

/// A number, and the descriptors that go with it.
#[derive(Default)]
pub struct Answer {
    pub value: u32,
    pub files: Vec<PrivateFd>,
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
