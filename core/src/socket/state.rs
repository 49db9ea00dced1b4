//! What we know of one socket.

use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::os::fd::RawFd;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::borrow::{Borrow, Stage};
use super::datagram::Datagrams;
use super::datagram::control::Multicast;
use super::evidence::Evidence;
use super::holders::Holding;
use super::kernel_calls::KernelCalls;
use super::link::{AnyLink, Link};
use super::nic_stream::Traffic;
use super::pool::Handle;
use super::rdma::Setback;
use super::registration::Registration;
use super::rhythm::Rhythm;
use super::schedule::Schedule;
use crate::config;
use crate::proto::Protocol;
use crate::ring::{Channel, nic, rdma};
use crate::stats::{Path, Reason, SocketCounter, SocketStats};
use crate::sys::Errno;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Receive,
    Send,
}

#[derive(Clone, Copy, Default)]
pub(super) struct EachWay<T>(pub [T; 2]);

impl<T> Index<Direction> for EachWay<T> {
    type Output = T;

    #[inline]
    fn index(&self, direction: Direction) -> &T {
        &self.0[direction as usize]
    }
}

impl<T> IndexMut<Direction> for EachWay<T> {
    #[inline]
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        &mut self.0[direction as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// Neither connect nor listen has been called in this process.
    Fresh,
    Listener,
    Connected,
    Accepted,
}

pub struct Socket {
    pub(super) handle: Handle<Socket>,
    pub(super) protocol: Protocol,
    pub(super) origin: Origin,
    /// Empty only while a thread is still blocked on a socket that has been closed.
    pub(super) descriptors: SmallVec<[RawFd; 4]>,
    /// Keeps such a socket open, as the blocked call would on Linux.
    pub(super) kept_open: Option<PrivateFd>,
    pub(super) local: Option<SocketAddr>,
    pub(super) peer: Option<SocketAddr>,
    pub(super) stage: Stage,
    pub(super) schedule: Schedule,
    pub(super) evidence: Evidence,
    pub rhythm: Rhythm,
    /// Present once a TCP peer is known to be reached through an interface.
    pub(super) traffic: Option<Box<Traffic>>,
    /// Present once pairing for the rdma ring has failed.
    pub(super) rdma_setback: Option<Setback>,
    /// Why the flow will never be borrowed again.
    pub(super) pinned: Option<Reason>,
    pub(super) holding: Holding,
    /// Other holders have been told that this process changes the socket's registrations.
    pub(super) has_marked_edit: bool,
    /// Bytes that we saw go through the kernel socket.
    pub(super) kernel_bytes: EachWay<u64>,
    /// Threads that wait on, or move bytes through, the kernel socket alone.
    pub(super) in_kernel: KernelCalls,
    /// Threads that wait in a send or receive of ours.
    pub(super) blocked: u32,
    /// An error for the next receive, which the kernel socket does not have or no longer has.
    pub kept_error: Option<Errno>,
    /// The peer died with bytes unread, which were then written to the kernel socket.
    pub(super) has_outlived_reader: bool,
    /// A call of ours has used up the error of a reset, which the program has yet to see.
    pub(super) owes_reset: bool,
    pub(super) registrations: SmallVec<[Registration; 1]>,
    pub(super) datagrams: Option<Box<Datagrams>>,
    pub(super) multicast: Multicast,
    /// The ring that carries it, or why none does.
    shown: Result<Path, Reason>,
    /// A forked child lists an inherited socket only once it uses it.
    pub(super) stats: Option<SocketStats>,
}

impl Socket {
    pub(super) fn new(handle: Handle<Self>, fd: RawFd, protocol: Protocol, origin: Origin) -> Self {
        let settings = config::current();
        let pinned = match protocol {
            _ if config::is_invalid() => Some(Reason::BadSettings),
            _ if !settings.enable => Some(Reason::Disabled),
            Protocol::Tcp if !settings.local && !nic::is_possible() && !rdma::is_on() => {
                Some(Reason::LocalRingOff)
            }
            _ => None,
        };
        let at_first = if protocol == Protocol::Tcp {
            Reason::NotConnected
        } else {
            Reason::NotBusy
        };
        let reason = pinned.unwrap_or(at_first);
        Self {
            handle,
            protocol,
            origin,
            descriptors: smallvec![fd],
            kept_open: None,
            local: None,
            peer: None,
            stage: Stage::OnKernel,
            schedule: Schedule::default(),
            evidence: Evidence::default(),
            rhythm: Rhythm::default(),
            traffic: None,
            rdma_setback: None,
            pinned,
            holding: Holding::Alone,
            has_marked_edit: false,
            kernel_bytes: EachWay::default(),
            in_kernel: KernelCalls::default(),
            blocked: 0,
            kept_error: None,
            has_outlived_reader: false,
            owes_reset: false,
            registrations: SmallVec::new(),
            datagrams: None,
            multicast: Multicast::default(),
            shown: Err(reason),
            stats: Some(SocketStats::open(fd, protocol, reason).numbered(handle.number())),
        }
    }

    #[inline]
    pub fn kernel(&self) -> KernelSocket {
        let kept_open = || self.kept_open.as_ref().map_or(-1, PrivateFd::number);
        KernelSocket(self.descriptors.first().copied().unwrap_or_else(kept_open))
    }

    pub fn is_stream(&self) -> bool {
        self.protocol == Protocol::Tcp
    }

    pub fn has_descriptor(&self, fd: RawFd) -> bool {
        self.descriptors.contains(&fd)
    }

    #[inline]
    pub(super) fn borrow(&self) -> Option<&Borrow> {
        match &self.stage {
            Stage::Borrowed(borrow) => Some(borrow),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn borrow_mut(&mut self) -> Option<&mut Borrow> {
        match &mut self.stage {
            Stage::Borrowed(borrow) => Some(borrow),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn link(&self) -> Option<&Arc<Link<Channel>>> {
        self.borrow().map(|borrow| &borrow.link)
    }

    /// What waits have to watch beside the kernel socket.
    #[inline]
    pub fn any_link(&self) -> Option<Arc<AnyLink>> {
        match &self.stage {
            Stage::Borrowed(borrow) => Some(borrow.link.clone()),
            Stage::OnNic(borrow) => Some(borrow.link.clone()),
            _ => Some(self.datagrams.as_ref()?.link.clone()?),
        }
    }

    /// Whether a ring has, or may get, something for it to read.
    #[inline]
    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self.stage, Stage::Borrowed(_) | Stage::OnNic(_))
            || self
                .datagrams
                .as_ref()
                .is_some_and(|state| state.link.is_some())
    }

    pub(super) fn is_on_ring(&self) -> bool {
        self.shown.is_ok()
    }

    /// Records why the socket is on the kernel.
    pub(super) fn explain(&mut self, reason: Reason) {
        self.show(Err(reason));
    }

    pub(super) fn show(&mut self, path: Result<Path, Reason>) {
        let path = path.map_err(|reason| self.pinned.unwrap_or(reason));
        if path != self.shown {
            self.count(
                SocketCounter::Borrows,
                (path.is_ok() && !self.is_on_ring()).into(),
            );
            self.count(
                SocketCounter::GiveBacks,
                (path.is_err() && self.is_on_ring()).into(),
            );
            self.shown = path;
            super::table::note_path(self);
            match path {
                Ok(path) => log::debug!(
                    "descriptor {}: borrowed onto the {} ring",
                    self.kernel().0,
                    path.name()
                ),
                Err(reason) => log::debug!("descriptor {}: {}", self.kernel().0, reason.text()),
            }
            self.publish_route();
        }
    }

    fn publish_route(&self) {
        match (&self.stats, self.shown) {
            (Some(stats), Ok(path)) => stats.set_on_ring(path),
            (Some(stats), Err(reason)) => stats.set_on_kernel(reason),
            (None, _) => {}
        }
    }

    pub(super) fn set_addresses(&mut self, local: Option<SocketAddr>, peer: Option<SocketAddr>) {
        (self.local, self.peer) = (local, peer);
        if let Some(stats) = &self.stats {
            stats.set_addresses(local, peer);
        }
    }

    /// Lists an inherited socket in this process's stats.
    pub(super) fn list(&mut self) {
        if self.stats.is_none() {
            self.stats = Some(
                SocketStats::open(self.kernel().0, self.protocol, Reason::NotBusy)
                    .numbered(self.handle.number()),
            );
            self.multicast.memberships.list(self.handle.number());
            self.publish_route();
            self.set_addresses(self.local, self.peer);
        }
    }

    #[inline]
    pub(super) fn count(&self, counter: SocketCounter, n: u64) {
        if let Some(stats) = &self.stats {
            stats.add(counter, n);
        }
    }
}
