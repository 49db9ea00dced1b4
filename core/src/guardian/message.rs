//! What a process and its guardian say to each other.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::Tuple;
use super::repair::NO_PRIVILEGE;
use crate::handover::{Refusal, Retry, Sight};
use crate::stats::Reason;
use crate::sys::private_fd::PrivateFd;
pub use crate::sys::private_fd::send_message as send;
use crate::sys::{Errno, Result};

/// The whole of the message that brings a channel through a door. The guardian closes a channel of
/// another version. Its sockets are named after the version too.
pub const HELLO: &[u8] = b"sockaccel guardian 6";
pub const VERSION: u8 = HELLO[HELLO.len() - 1] - b'0';
pub const LARGEST_PACKET: usize = 40 + u16::MAX as usize;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(crate::sys::private_fd::MOST_ATTACHED));

/// The padding of the control buffer can make room for more than are ever sent.
pub type Attached = ArrayVec<OwnedFd, { CONTROL_BYTES / size_of::<i32>() }>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u16)]
pub enum Order {
    /// The socket and its ledger are attached.
    Enrol = 1,
    Release,
    RepairOn,
    RepairOff,
    RepairOffWithoutProbe,
    Rebind,
    /// The packet follows the request.
    Inject,
    /// A proof of privilege and a token may be attached, and a byte that asks for AF_XDP queues
    /// follows the request. The reply is an [`Access`](crate::ring::xdp::Access).
    OpenRing,
    /// The reply has the next queue's socket and memory attached.
    TakeQueue,
    CloseRing,
    InstallRule,
    RemoveRule,
    DropInput,
    /// A descriptor is attached that keeps the socket's steering rule in force.
    Anchor,
    /// Connects the socket in repair mode, past an IPsec policy that blocks it.
    Reconnect,
    /// A socket is attached that was parked under an earlier guardian, and is to be given back.
    Resume,
    /// The first asks whether the flow has left the interface. Each replies with its tracking entry.
    ProveSending,
    Prove,
    Keep,
    /// The last [`Notice::Rules`] has been read, and another may follow.
    Watch,
    /// A door and a proof of privilege are attached, and what the door grants follows the request.
    AddDoor,
    /// An open verbs device is attached, and the name of a queue pair follows the request.
    ImportRing,
    /// An rdma ring's control connection and its ledger are attached. An [`RdmaName`] follows each of these four.
    EnrolControl,
    /// The queues of one of its flows are attached.
    EnrolQueues,
    ReleaseQueues,
    /// With all its flows.
    ReleaseControl,
    /// Asks whether the XDP program on a device is the guardian's.
    FindProgram,
    /// The reply has sockets attached that tell of changed rules, even once the guardian is gone.
    LendNotices,
}

/// An rdma ring, by a number of the process's choosing, and one of its flows.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RdmaName {
    pub ring: u32,
    pub tag: u32,
}

impl Order {
    /// Such an order is carried out however late it comes.
    pub fn only_undoes(self) -> bool {
        matches!(
            self,
            Self::Release
                | Self::CloseRing
                | Self::RemoveRule
                | Self::Watch
                | Self::ReleaseQueues
                | Self::ReleaseControl
        ) || self.is_vital()
    }

    /// A parked connection is lost without it, so its answer is awaited for as long as the guardian lives.
    pub fn is_vital(self) -> bool {
        matches!(
            self,
            Self::Resume
                | Self::Rebind
                | Self::Reconnect
                | Self::RepairOff
                | Self::RepairOffWithoutProbe
        )
    }

    /// Whether it leaves the socket in repair mode, if it switches that.
    pub fn repair_mode(self) -> Option<bool> {
        match self {
            Self::RepairOn => Some(true),
            Self::RepairOff | Self::RepairOffWithoutProbe => Some(false),
            _ => None,
        }
    }

    /// Its answer is collected apart from those for a guarded socket.
    pub fn is_question(self) -> bool {
        matches!(
            self,
            Self::ProveSending | Self::Prove | Self::Keep | Self::EnrolQueues | Self::LendNotices
        )
    }
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    /// When the sender stops waiting, in nanoseconds since the epoch.
    pub deadline: u64,
    pub order: Order,
    /// Tells the process's rings on one interface apart.
    pub ring: u16,
    pub tuple: Tuple,
    /// The index of the ring's interface.
    pub interface: u32,
}

impl Request {
    pub fn new(order: Order, tuple: Tuple) -> Self {
        Self {
            deadline: 0,
            order,
            ring: 0,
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

/// What a guardian does for a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// It takes privileged steps on the process's behalf.
    pub lends: bool,
    pub sight: Sight,
}

/// What it says unasked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Welcome(Welcome),
    /// The host's rules have changed.
    Rules(Sight),
    /// It ends once the process has taken its sockets and rings back.
    Leaving,
}

impl From<Notice> for Reply {
    fn from(notice: Notice) -> Self {
        let (kind, value) = match notice {
            Notice::Welcome(Welcome { lends, sight }) => (lends.into(), sight as u32),
            Notice::Rules(sight) => (2, sight as u32),
            Notice::Leaving => (3, 0),
        };
        let code = i32::MIN + kind;
        Self { code, value }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    /// 0, a negative errno, a reason's code, or far below those a notice.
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

    pub fn notice(self) -> Option<Notice> {
        let sights = [Sight::Open, Sight::Filtered, Sight::Unseen];
        let all = sights.into_iter().flat_map(|sight| {
            let welcomes = [false, true].map(|lends| Notice::Welcome(Welcome { lends, sight }));
            welcomes.into_iter().chain([Notice::Rules(sight)])
        });
        all.chain([Notice::Leaving])
            .find(|&notice| Self::from(notice) == self)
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
