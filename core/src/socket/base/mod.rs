//! What every kind of socket has.

mod attendance;
mod error;
mod sharing;
mod waits;

use std::mem;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use attendance::Activity;

use self::attendance::Attendance;
use self::sharing::Sharing;
use self::waits::Waits;
use super::affinity::{Affinity, LANES};
use super::ban;
use super::error_queue::ErrorQueue;
use super::modes::Modes;
use super::options;
use super::spin_hints::SpinHints;
use super::status::Status;
use super::wishes::Wishes;
use crate::epoll::Registrations;
use crate::fd::table::{self, Mark};
use crate::fd::{AnyHandle, Descriptors, Direction, KernelCalls};
use crate::handover::{PendingError, Refusal, Release, Retry};
use crate::proto::Protocol;
use crate::stats::{Path, Reason};
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{side_stack, thread};
use crate::{config, service};

pub struct Base {
    pub handle: AnyHandle,
    pub descriptors: Descriptors,
    pub registrations: Registrations,
    /// Threads that wait on, or move bytes through, the kernel socket alone.
    pub in_kernel: KernelCalls,
    /// Threads that wait for a give-back to end. A new borrow could keep them waiting for ever.
    pub(in crate::socket) settlers: u32,
    /// The give-back that a vfork child has left to the service thread.
    pub requested: Option<Release>,
    pub hints: SpinHints,
    pub status: Status,
    pub wishes: Wishes,
    /// If an interface may have several rings.
    affinity: Option<Box<Affinity>>,
    pub(in crate::socket) protocol: Protocol,
    addresses: [Option<SocketAddr>; 2],
    /// Our hooks report `addresses`, since a refill or a lost port has changed the kernel socket's.
    is_readdressed: bool,
    /// Why the flow will never be borrowed again.
    kernel_only: Option<Reason>,
    pub(in crate::socket) sharing: Sharing,
    attendance: Attendance,
    pub modes: Modes,
    error: PendingError,
    /// Once it has asked for timestamps of sends.
    pub(in crate::socket) error_queue: Option<Box<ErrorQueue>>,
    waits: Waits,
    is_on_ring: bool,
    /// The earliest time at which the service thread will come by.
    alarm: Option<Moment>,
}

impl Base {
    pub(in crate::socket) fn new(
        handle: AnyHandle,
        fd: RawFd,
        protocol: Protocol,
        reason: Reason,
    ) -> Self {
        let wishes = Wishes::new();
        let kernel_only = match config::current().enable {
            _ if config::is_invalid() => Some(Reason::BadSettings),
            true if wishes.is_offloaded == Some(false) => Some(Reason::ExcludedByRule),
            true => ban::IS_WRAPPED.load(Relaxed).then_some(Reason::Wrapped),
            false => Some(Reason::Disabled),
        };
        Self {
            handle,
            descriptors: Descriptors::new(fd),
            registrations: Registrations::default(),
            in_kernel: KernelCalls::default(),
            settlers: 0,
            requested: None,
            hints: SpinHints::default(),
            status: Status::unlisted(kernel_only.unwrap_or(reason)),
            wishes,
            affinity: Affinity::of_caller(),
            protocol,
            addresses: [None; 2],
            is_readdressed: false,
            kernel_only,
            sharing: Sharing::default(),
            attendance: Attendance::default(),
            modes: Modes::default(),
            error: PendingError::None,
            error_queue: None,
            waits: Waits::default(),
            is_on_ring: false,
            alarm: None,
        }
    }

    #[inline]
    pub fn kernel(&self) -> KernelSocket {
        KernelSocket(self.descriptors.any())
    }

    pub fn local(&self) -> Option<SocketAddr> {
        self.addresses[0]
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.addresses[1]
    }

    pub fn set_addresses(&mut self, local: Option<SocketAddr>, peer: Option<SocketAddr>) {
        self.addresses = [local, peer];
        self.status.set_addresses(local, peer);
    }

    pub(in crate::socket) fn note_readdressing(&mut self) {
        self.is_readdressed = true;
    }

    /// Its own address and its peer's, if the kernel's differ.
    pub fn original_addresses(&self) -> Option<[SocketAddr; 2]> {
        Some([self.local()?, self.peer()?]).filter(|_| self.is_readdressed)
    }

    #[inline]
    pub fn is_kernel_only(&self) -> bool {
        self.kernel_only.is_some()
    }

    pub(in crate::socket) fn kernel_only(&self) -> Option<Reason> {
        self.kernel_only
    }

    /// It gives nothing back, and tells no other holder.
    pub fn keep_on_kernel(&mut self, reason: Reason) {
        self.kernel_only.get_or_insert(reason);
    }

    pub(in crate::socket) fn note_retry(&mut self, Refusal { reason, retry }: Refusal) {
        if retry == Retry::Never && self.kernel_only.is_none() {
            self.kernel_only = Some(reason);
            if let Some(holders) = self.holders() {
                self.sharing.title.mark_kernel_only(holders);
            }
        }
    }

    /// Fails if there is an `option` that keeps the flow on the kernel.
    pub(in crate::socket) fn refuse_for(
        &mut self,
        option: Option<&'static str>,
    ) -> Result<(), Reason> {
        option.map_or(Ok(()), |name| {
            self.status.blame(Reason::SocketOption, name);
            Err(Reason::SocketOption)
        })
    }

    /// Whether a ring carries any of its flows.
    #[inline]
    pub fn is_on_ring(&self) -> bool {
        self.is_on_ring
    }

    /// Records the ring that carries it, or why none does.
    pub fn set_path(&mut self, path: Result<Path, Reason>) {
        if mem::replace(&mut self.is_on_ring, path.is_ok()) != path.is_ok() {
            self.descriptors.iter().for_each(|&fd| self.mark(fd));
            if self.protocol == Protocol::Udp {
                self.unlock_unless_driven();
            }
        }
        let path = path.map_err(|reason| self.kernel_only.unwrap_or(reason));
        self.status.show(self.descriptors.any(), path);
    }

    pub(in crate::socket) fn mark(&self, fd: RawFd) {
        let mark = match (self.protocol, self.is_on_ring) {
            (Protocol::Tcp, false) => Mark::TcpOnKernel,
            (Protocol::Tcp, true) => Mark::TcpOnRing,
            (Protocol::Udp, false) => Mark::UdpOnKernel,
            (Protocol::Udp, true) => Mark::UdpOnRing,
        };
        table::mark(fd, mark);
    }

    /// Whether each receive has to say how much is left to read.
    #[inline]
    pub(in crate::socket) fn reports_unread(&self) -> bool {
        match self.is_borrowed() {
            true => self.modes.reports_unread(),
            false => options::reports_unread(self.kernel()),
        }
    }

    /// Has the service thread call [`crate::fd::Tenant::on_event`] by `deadline`.
    pub(in crate::socket) fn wake_by(&mut self, deadline: Option<Moment>, now: Moment) {
        self.alarm.take_if(|alarm| now >= *alarm);
        if let Some(deadline) = deadline.filter(|&at| self.alarm.is_none_or(|alarm| at < alarm)) {
            let handle = self.handle;
            self.alarm = Some(deadline);
            let notify = move || {
                handle.notify();
                None
            };
            service::schedule(notify, deadline - now);
        }
    }

    /// Lists it in this process's stats, and says whether it was not yet.
    pub(in crate::socket) fn list(&mut self) -> bool {
        let is_new = self.status.stats.is_none();
        if is_new {
            (self.status).list(self.descriptors.any(), self.protocol, self.handle.number());
            self.status.set_addresses(self.local(), self.peer());
        }
        is_new
    }

    /// In a forked child. The parent's link is not mapped here, and dropping it would speak for the
    /// parent.
    pub(in crate::socket) fn inherit(&mut self, was_active: bool) {
        self.status.stats = None;
        self.sharing.inherit();
        self.wishes.inherit();
        self.error_queue.iter_mut().for_each(|it| it.inherit());
        self.affinity = Affinity::of_caller();
        mem::forget(mem::take(&mut self.waits));
        if was_active || self.is_on_ring {
            self.set_path(Err(Reason::SharedWithProcess));
        }
        let descriptors = self.descriptors.inherited();
        mem::forget(mem::replace(&mut self.descriptors, descriptors));
        (self.in_kernel, self.settlers, self.alarm) = (KernelCalls::default(), 0, None);
    }
}

/// The threads that call it.
impl Base {
    #[inline]
    pub fn note_call(&mut self, guard: &HookGuard, direction: Direction) {
        self.hints.note_call(guard, direction);
        if (self.affinity.as_mut()).is_some_and(|it| it.count_call(thread::handle())) {
            self.follow_caller();
        }
    }

    #[cold]
    #[inline(never)]
    fn follow_caller(&mut self) {
        side_stack::run_inside(|| {
            let limit = config::current().rings_per_interface;
            let follow = |it: &mut Box<Affinity>| it.follow(LANES.get(), limit);
            if self.affinity.as_mut().is_some_and(follow) && self.is_on_ring {
                self.wake_by(Some(Moment::now()), Moment::now());
            }
        });
    }

    /// Says once that its flows are to leave the rings that they have.
    pub(in crate::socket) fn take_lane_change(&mut self) -> bool {
        (self.affinity.as_mut()).is_some_and(|it| mem::take(&mut it.has_moved))
    }

    pub fn lane(&self) -> u8 {
        self.affinity.as_ref().map_or(0, |it| it.lane())
    }
}
