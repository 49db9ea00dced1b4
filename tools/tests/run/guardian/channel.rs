//! Speaking the protocol over a socket of the test's own. Dropping it looks like a death.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use sockaccel_core::guardian::contact;
use sockaccel_core::guardian::message::{self, Failure, HELLO, Notice, Order, Reply, Request};
use sockaccel_core::sys::Errno;
use sockaccel_core::sys::private_fd::{self, PrivateFd};
use zerocopy::{FromZeros, IntoBytes};

use super::flow::{Flow, empty_ledger};
use super::hosts::{NEAR, TEST_TIMEOUT, directory, eventually};

pub type Outcome = Result<(), Failure>;

pub struct Channel(pub OwnedFd);

pub fn copy(fd: &PrivateFd) -> OwnedFd {
    fd.with(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 0))
        .unwrap()
}

/// The one that `accel run` has given the test.
pub fn own_door() -> OwnedFd {
    copy(private_fd::inherited().unwrap())
}

pub fn knock(door: &OwnedFd, hello: &[u8], attached: &[BorrowedFd<'_>]) {
    eventually(|| message::send(door.as_fd(), [hello, &[]], attached).is_ok());
}

pub fn request(order: Order, flow: &Flow) -> Request {
    Request {
        deadline: u64::MAX,
        interface: NEAR,
        ..Request::new(order, flow.tuple())
    }
}

impl Channel {
    pub fn new(socket: OwnedFd) -> Self {
        rustix::io::ioctl_fionbio(&socket, false).unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(TEST_TIMEOUT)).unwrap();
        Self(socket)
    }

    pub fn offer(door: &OwnedFd, kind: SocketType, hello: &[u8]) -> Self {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).unwrap();
        knock(door, hello, &[theirs.as_fd()]);
        Self::new(ours)
    }

    /// The welcome is still to be read.
    pub fn through(door: &OwnedFd) -> Self {
        Self::offer(door, SocketType::SEQPACKET, HELLO)
    }

    /// To whichever guardian listens for the test's directory. The welcome is still to be read.
    pub fn connect() -> Result<Self, Errno> {
        contact::connect(&directory()).map(|socket| Self::new(copy(&socket)))
    }

    /// Through the test's own door, and welcomed.
    pub fn open() -> Self {
        let channel = Self::through(&own_door());
        assert!(channel.welcome().is_some());
        channel
    }

    /// `None` if the guardian has closed the channel.
    pub fn next(&self) -> Option<Reply> {
        let mut reply = Reply::new_zeroed();
        match rustix::net::recv(&self.0, reply.as_mut_bytes(), RecvFlags::empty()) {
            Err(Errno::CONNRESET) => None,
            received => (received.unwrap().0 > 0).then_some(reply),
        }
    }

    pub fn notice(&self) -> Option<Notice> {
        self.next().map(|reply| reply.notice().unwrap())
    }

    /// Whether the guardian lends, unless it has closed the channel.
    pub fn welcome(&self) -> Option<bool> {
        self.notice().map(|notice| match notice {
            Notice::Welcome(offer) => offer.lends,
            _ => panic!("{notice:?} is no welcome"),
        })
    }

    pub fn send(&self, parts: [&[u8]; 2], attached: &[BorrowedFd<'_>]) {
        message::send(self.0.as_fd(), parts, attached).unwrap();
    }

    /// Passes over a notice of the rules, of which there is one at most.
    pub fn exchange(&self, parts: [&[u8]; 2], attached: &[BorrowedFd<'_>]) -> Result<u32, Failure> {
        self.send(parts, attached);
        match self.next().unwrap() {
            first if matches!(first.notice(), Some(Notice::Rules(_))) => self.next().unwrap(),
            first => first,
        }
        .outcome()
    }

    pub fn say(&self, parts: [&[u8]; 2], attached: &[BorrowedFd<'_>]) -> Outcome {
        self.exchange(parts, attached).map(drop)
    }

    pub fn ask(&self, order: Order, flow: &Flow, attached: &[BorrowedFd<'_>]) -> Outcome {
        self.say([request(order, flow).as_bytes(), &[]], attached)
    }

    pub fn enrol(&self, flow: &Flow) -> Outcome {
        self.enrol_with(flow, &empty_ledger())
    }

    pub fn enrol_with(&self, flow: &Flow, ledger: &PrivateFd) -> Outcome {
        self.ask(
            Order::Enrol,
            flow,
            &[flow.ours.as_fd(), copy(ledger).as_fd()],
        )
    }
}
