//! What every kind of socket has.

use std::ffi::c_int;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::affinity::{Affinity, LANES};
use super::ban;
use super::error_queue::ErrorQueue;
use super::holders::{Holders, Title};
use super::link::{AnyLink, FlowSink, Link};
use super::options::{self, Blocking};
use super::prospect::Prospect;
use super::spin_hints::SpinHints;
use super::status::Status;
use super::watchdog;
use super::wishes::Wishes;
use crate::epoll::{Outlook, Registrations};
use crate::fd::table::{self, Mark};
use crate::fd::{AnyHandle, Descriptors, Direction, EachWay, KernelCalls};
use crate::handover::{Attention, Backlog, Neglect};
use crate::handover::{Evidence, Holding, JoinStep, PendingError, Refusal, Release, Retry, Seen};
use crate::proto::Protocol;
use crate::ring::FlowOwner;
use crate::shm::ProcessToken;
use crate::stats::{Path, Reason};
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{Events, READABLE, WRITABLE};
use crate::sys::{Errno, side_stack, thread};
use crate::{config, service};

/// Who has to know when the socket's registrations change.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Edits {
    /// No fork has copied our record of them. A holder that came another way has sets of its own.
    Private,
    Unmarked,
    /// Other holders have been told that this process changes them.
    Marked,
}

/// What a borrowed flow is doing when the watchdog comes by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    Receiving,
    /// That needs the watchdog too.
    Sending,
    GivenBack,
}

pub struct Base {
    pub handle: AnyHandle,
    pub descriptors: Descriptors,
    pub registrations: Registrations,
    /// Threads that wait on, or move bytes through, the kernel socket alone.
    pub in_kernel: KernelCalls,
    /// Threads that wait for a give-back to end. A new borrow could keep them waiting for ever.
    pub(super) settlers: u32,
    /// The give-back that a vfork child has left to the service thread.
    pub requested: Option<Release>,
    pub hints: SpinHints,
    pub status: Status,
    pub wishes: Wishes,
    /// If an interface may have several rings.
    affinity: Option<Box<Affinity>>,
    pub(super) protocol: Protocol,
    addresses: [Option<SocketAddr>; 2],
    /// Our hooks report `addresses`, since the kernel socket has a stand-in's.
    is_refilled: bool,
    /// Why the flow will never be borrowed again.
    kernel_only: Option<Reason>,
    holding: Holding,
    pub(super) title: Title,
    edits: Edits,
    pub(super) evidence: Evidence,
    neglect: Neglect,
    /// The program has set a negative time limit, under which calls do not wait. It reads back as none.
    pub has_expired_limit: EachWay<bool>,
    error: PendingError,
    /// Once it has asked for timestamps of sends.
    pub(super) error_queue: Option<Box<ErrorQueue>>,
    /// What waits have to watch beside the kernel socket: a ring, or else a held error.
    link: Option<Arc<AnyLink>>,
    prospect: Option<Arc<Prospect>>,
    is_borrowed: bool,
    is_on_ring: bool,
    sink: Option<Arc<FlowSink>>,
    blocking: Option<Blocking>,
    /// TCP_INQ, while it is borrowed.
    reports_unread: bool,
    /// The earliest time at which the service thread will come by.
    alarm: Option<Moment>,
}

impl Base {
    pub(super) fn new(handle: AnyHandle, fd: RawFd, protocol: Protocol, reason: Reason) -> Self {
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
            is_refilled: false,
            kernel_only,
            holding: Holding::Alone,
            title: Title::Own,
            edits: Edits::Private,
            evidence: Evidence::default(),
            neglect: Neglect::default(),
            has_expired_limit: EachWay::default(),
            error: PendingError::None,
            error_queue: None,
            link: None,
            prospect: None,
            is_borrowed: false,
            is_on_ring: false,
            sink: None,
            blocking: None,
            reports_unread: false,
            alarm: None,
        }
    }

    /// For a socket that another process or program has made.
    pub(super) fn shared(self) -> Self {
        let holding = Holding::Idle;
        Self { holding, ..self }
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

    pub(super) fn note_refill(&mut self) {
        self.is_refilled = true;
    }

    /// Its own address and its peer's, if the kernel's differ.
    pub fn original_addresses(&self) -> Option<[SocketAddr; 2]> {
        Some([self.local()?, self.peer()?]).filter(|_| self.is_refilled)
    }

    #[inline]
    pub fn is_kernel_only(&self) -> bool {
        self.kernel_only.is_some()
    }

    pub(super) fn kernel_only(&self) -> Option<Reason> {
        self.kernel_only
    }

    /// It gives nothing back, and tells no other holder.
    pub fn keep_on_kernel(&mut self, reason: Reason) {
        self.kernel_only.get_or_insert(reason);
    }

    pub(super) fn note_retry(&mut self, Refusal { reason, retry }: Refusal) {
        if retry == Retry::Never && self.kernel_only.is_none() {
            self.kernel_only = Some(reason);
            if let Some(holders) = self.holders() {
                self.title.mark_kernel_only(holders);
            }
        }
    }

    /// Fails if there is an `option` that keeps the flow on the kernel.
    pub(super) fn refuse_for(&mut self, option: Option<&'static str>) -> Result<(), Reason> {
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
        }
        let path = path.map_err(|reason| self.kernel_only.unwrap_or(reason));
        self.status.show(self.descriptors.any(), path);
    }

    pub(super) fn mark(&self, fd: RawFd) {
        let mark = match (self.protocol, self.is_on_ring) {
            (Protocol::Tcp, false) => Mark::TcpOnKernel,
            (Protocol::Tcp, true) => Mark::TcpOnRing,
            (Protocol::Udp, false) => Mark::UdpOnKernel,
            (Protocol::Udp, true) => Mark::UdpOnRing,
        };
        table::mark(fd, mark);
    }

    /// Has the service thread call [`crate::fd::Tenant::on_event`] by `deadline`.
    pub(super) fn wake_by(&mut self, deadline: Option<Moment>, now: Moment) {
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
    pub(super) fn take_lane_change(&mut self) -> bool {
        (self.affinity.as_mut()).is_some_and(|it| mem::take(&mut it.has_moved))
    }

    pub fn lane(&self) -> u8 {
        self.affinity.as_ref().map_or(0, |it| it.lane())
    }
}

/// Waits.
impl Base {
    #[inline]
    pub fn link(&self) -> Option<&Arc<AnyLink>> {
        self.link.as_ref()
    }

    /// Whether a ring has, or may get, something for it to read.
    #[inline]
    pub fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    /// Whether the service thread is to borrow it, whatever the program does.
    #[inline]
    pub fn is_hurried(&self) -> bool {
        self.wishes.is_eager && !self.is_kernel_only() && self.holding.has_joined()
    }

    /// What a wait has to watch, lest it keep that from happening or miss a send's timestamp.
    #[inline]
    pub fn prospect(&mut self) -> Option<Arc<Prospect>> {
        ((self.is_hurried() || self.error_queue.is_some()) && !self.is_borrowed)
            .then(|| Arc::clone(self.prospect.get_or_insert_default()))
    }

    /// Whether the program's own receive would sleep where no [`Prospect`] can reach it.
    #[inline]
    pub fn would_miss_borrow(&self, flags: c_int) -> bool {
        self.is_hurried()
            && flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0
            && self.wait_limit(Direction::Receive, flags).is_some()
            && self.kernel().events(READABLE) == 0
    }

    /// An eager socket is trusted until it has had to be healed.
    pub(super) fn needs_no_evidence(&self) -> bool {
        self.wishes.is_eager && !self.neglect.has_happened()
    }

    pub(super) fn sink(&mut self) -> Arc<FlowSink> {
        Arc::clone(self.sink.get_or_insert_with(|| FlowSink::new(self.handle)))
    }

    /// Makes every wait watch `link` from now on. [`Self::begin_driving`] has to follow a first.
    pub(super) fn set_link(&mut self, link: Option<Arc<AnyLink>>) {
        let is_ending = self.is_borrowed && link.is_none();
        let has_error = self.shows_error();
        let is_borrowed = link.is_some();
        let link = link.or_else(|| has_error.then(|| Link::new((), self.sink()) as _));
        match &link {
            Some(link) => {
                let may_get_stamps = self.protocol == Protocol::Udp && self.error_queue.is_some();
                link.may_get_stamps.store(may_get_stamps, Relaxed);
                link.set_has_error(has_error);
                self.registrations.relink(link);
            }
            None if self.link.is_some() => self.restore_registrations(),
            None => {}
        }
        self.is_borrowed = is_borrowed;
        if is_borrowed {
            self.sink().on_stir();
        }
        if link.is_some() {
            self.prospect.take().inspect(|prospect| prospect.announce());
        }
        if let Some(old) = mem::replace(&mut self.link, link) {
            old.revise();
        }
        if is_ending {
            self.holders().map(Holders::take_borrow_mark);
            self.unlock_as_driver();
        }
    }

    /// Looks whether the program reads what the ring has for it. After [`Attention::Quiet`], the
    /// next arrival brings the watchdog back.
    pub(super) fn attend(&mut self, is_busy: bool, flow: Activity, now: Moment) -> Attention {
        if self.wishes.is_eager && self.link().is_some_and(|it| it.channel.unread() > 0) {
            self.note_epoll_waits();
        }
        let sink = self.sink();
        let Some(link) = self.link.as_ref().filter(|_| self.is_borrowed) else {
            return self.unwatch();
        };
        if !self.is_eagerly_read() {
            watchdog::come_back_soon();
        }
        let (arrivals, unread) = (link.channel.arrivals(), link.channel.unread());
        let watched = match unread {
            0 => Backlog::default(),
            _ => self.registrations.watch_input(is_busy),
        };
        let mut outlook = Outlook::Settled;
        sink.review_outlook(|| {
            outlook = self.registrations.outlook();
            outlook != Outlook::Settled
        });
        let is_quiet = flow == Activity::Receiving && outlook == Outlook::Settled;
        let backlog = Backlog {
            consumed: arrivals.wrapping_sub(unread as u64),
            has_unread: unread > 0 || outlook == Outlook::Overlooked,
            is_awaited: watched.is_awaited || link.sleeping_readers.load(Relaxed) > 0,
            is_eagerly_read: self.is_eagerly_read(),
            is_left_over: flow == Activity::GivenBack,
            ..watched
        };
        match (self.neglect).look(backlog, config::current().unread_limit, now) {
            Attention::Quiet if !is_quiet || !link.channel.await_stir() => Attention::Waiting,
            Attention::Quiet => {
                sink.unwatch();
                // Its stir may have come before that, or its bytes before it was armed.
                if link.channel.arrivals() != arrivals || sink.has_open_outlook() {
                    sink.on_stir();
                }
                Attention::Quiet
            }
            attention @ Attention::Neglected(_) => {
                self.evidence.forget();
                attention
            }
            attention => attention,
        }
    }

    fn is_eagerly_read(&self) -> bool {
        self.wishes.is_eager && self.evidence.seen() == Seen::Input
    }

    /// Lets the watchdog go, while a flow that is being given back still has unread bytes.
    pub(super) fn unwatch(&mut self) -> Attention {
        self.sink().unwatch();
        Attention::Quiet
    }

    pub fn restore_registrations(&mut self) {
        self.registrations.restore(self.link.as_ref());
    }

    pub(super) fn lift_registrations(&mut self, with_one_shots: bool) -> Result<(), Refusal> {
        let lift = |link| self.registrations.lift(link, with_one_shots);
        (self.link.as_ref().map_or(Ok(()), lift))
            .map_err(|_| Refusal::new(Reason::EpollUse, Retry::Never))
    }

    /// Called by a wait of ours for `events`.
    #[inline]
    pub fn note_wait(&mut self, events: Events) {
        self.evidence.note_wait(seen_in(events));
    }

    /// Asking locks each of its sets, so that stops once there is nothing left to learn.
    pub fn note_epoll_waits(&mut self) {
        if self.evidence.seen() < Seen::Input {
            self.note_wait(self.registrations.awaited());
        }
    }

    /// Whether the program would notice what a ring has for it.
    pub(super) fn check_waits(&mut self) -> Result<(), Reason> {
        self.note_epoll_waits();
        let is_seen = self.evidence.seen() == Seen::Input
            || self.needs_no_evidence()
            || !options::never_blocks(self.kernel());
        is_seen.then_some(()).ok_or(Reason::UnseenWait)
    }

    /// Whether a borrowed socket's program may wait for input where no hook sees it.
    pub(super) fn may_wait_unseen(&self) -> bool {
        self.evidence.seen() < Seen::Input
            && !self.needs_no_evidence()
            && self.blocking.as_ref().is_some_and(|it| it.never)
    }

    /// Gives `None` if a call with `flags` does not wait, and otherwise its time limit.
    #[inline]
    pub fn wait_limit(&self, direction: Direction, flags: c_int) -> Option<Option<Duration>> {
        let of = |blocking: &Blocking| (!blocking.never).then_some(blocking.timeouts[direction]);
        match &self.blocking {
            _ if flags & libc::MSG_DONTWAIT != 0 || self.has_expired_limit[direction] => None,
            // Another user could change it unseen.
            Some(known)
                if self.is_borrowed || !self.holding.is_shared() && !self.is_kernel_only() =>
            {
                of(known)
            }
            _ => of(&Blocking::of(self.kernel())),
        }
    }

    pub(super) fn read_blocking(&mut self) {
        self.blocking = Some(Blocking::of(self.kernel()));
    }

    /// Called after the program has changed whether or how long calls wait.
    pub fn follow_blocking(&mut self) {
        if self.blocking.is_some() {
            self.read_blocking();
        }
    }

    /// Whether each receive has to say how much is left to read.
    #[inline]
    pub(super) fn reports_unread(&self) -> bool {
        match self.is_borrowed {
            true => self.reports_unread,
            false => options::reports_unread(self.kernel()),
        }
    }

    pub fn follow_reporting(&mut self) {
        self.reports_unread = self.is_borrowed && options::reports_unread(self.kernel());
    }

    #[inline]
    pub(super) fn count_on_kernel(&mut self, direction: Direction, bytes: usize) {
        self.evidence.note_progress(direction == Direction::Send);
        self.status.count_on_kernel(direction, bytes);
        if let (Some(queue), Direction::Send) = (&mut self.error_queue, direction) {
            queue.count_kernel_send(bytes);
        }
    }

    #[inline]
    pub fn count_failure(&mut self, direction: Direction, error: Errno) {
        if error == Errno::AGAIN {
            (self.evidence).note_miss(seen_in(direction.events()), Moment::now);
        }
        self.status.count_failure(direction, error);
    }
}

#[inline]
fn seen_in(events: Events) -> Seen {
    match (events & READABLE, events & WRITABLE) {
        (0, 0) => Seen::Nothing,
        (0, _) => Seen::Output,
        _ => Seen::Input,
    }
}

/// The pending error.
impl Base {
    #[inline]
    pub fn may_have_error(&self) -> bool {
        !self.error.is_none()
    }

    #[inline]
    pub(super) fn holds_error(&self) -> bool {
        self.error.held().is_some()
    }

    #[inline]
    pub(super) fn has_send_stamps(&self) -> bool {
        self.error_queue.as_ref().is_some_and(|it| !it.is_empty())
    }

    /// Whether the error that waits see is one that no send or receive reports.
    #[inline]
    pub fn shows_only_stamps(&self) -> bool {
        self.has_send_stamps() && !self.holds_error()
    }

    /// Whether a stream's kernel socket has an error, and not only stamps.
    pub(super) fn has_kernel_error(&self) -> bool {
        let events = self.kernel().events(0) as c_int;
        events & libc::EPOLLERR != 0 && (self.error_queue.is_none() || events & libc::EPOLLHUP != 0)
    }

    fn shows_error(&self) -> bool {
        self.holds_error() || self.has_send_stamps()
    }

    pub fn set_error(&mut self, error: PendingError) {
        if let (PendingError::Shared(_), Some(holders)) = (self.error, self.holders()) {
            holders.clear_error();
        }
        self.error = error;
        self.show_error();
        // A blocked call has been passing over the same event.
        if let Some(link) = self.link.as_ref().filter(|_| self.has_send_stamps()) {
            link.revise();
        }
    }

    /// Lets waits see a held error, or stop seeing it.
    #[cold]
    pub fn show_error(&mut self) {
        if let (PendingError::Shared(_), Some(holders)) = (self.error, self.holders())
            && holders.have_reported_error()
        {
            self.error = PendingError::None;
        }
        // A new revision makes every waiter start over, the caller's own poll included.
        if self.link.as_ref().is_some_and(|link| link.has_error()) == self.shows_error() {
            return;
        }
        let needs_lift = self.link.is_none();
        self.set_link(self.link.clone().filter(|_| self.is_borrowed));
        if needs_lift && self.check_holders().is_ok() && self.lift_registrations(true).is_ok() {
            self.link().inspect(|link| self.registrations.relink(link));
        }
    }

    /// For the one call that reports it.
    #[cold]
    pub fn take_error(&mut self) -> Option<Errno> {
        if let PendingError::Shared(_) = self.error {
            self.show_error();
        }
        let error = match self.error {
            PendingError::LateReset => match self.kernel().take_error()? {
                Errno::PIPE => Errno::CONNRESET,
                error => error,
            },
            error => error.held()?,
        };
        self.set_error(PendingError::None);
        Some(error)
    }

    /// Follows a reset of ours. A connection that had ended already gets no error from the kernel.
    pub(super) fn report_reset(&mut self) {
        if !self.kernel().has_error() {
            self.set_error(PendingError::Held(Errno::CONNRESET));
        }
    }
}

/// Other processes.
impl Base {
    #[inline]
    pub fn holding(&self) -> Holding {
        self.holding
    }

    fn holders(&self) -> Option<Holders> {
        self.holding.is_shared().then(|| Holders(self.kernel()))
    }

    pub(super) fn check_sole_user(&self) -> Result<(), Reason> {
        let checked = self.holders().map_or(Ok(()), Holders::check_sole_user);
        checked.inspect_err(|_| self.error_queue.iter().for_each(|it| it.forget_numbers()))
    }

    pub(super) fn has_other_user(&self) -> bool {
        self.holders().is_some_and(Holders::have_other_user)
    }

    /// Whether only this process's hooks use the socket and wait on it.
    pub(super) fn check_holders(&mut self) -> Result<(), Reason> {
        if let Some(found) = ban::io_uring_use() {
            self.status.blame(Reason::IoUring, found.name());
        }
        ban::check()?;
        if service::is_forbidden() {
            self.status.blame(Reason::OutOfResources, "RLIMIT_NPROC");
            return Err(Reason::OutOfResources);
        }
        if !self.is_kernel_only() {
            self.title.change_to(Title::Own, Holders(self.kernel()));
        }
        self.check_sole_user()?;
        let relatives = self.holders().filter(|_| self.edits != Edits::Private);
        if !self.registrations.check_private() || relatives.is_some_and(Holders::have_edited) {
            return Err(Reason::EpollUse);
        }
        Ok(())
    }

    /// Ends a borrow's set-up. After a failure the flow has to be given back.
    pub(super) fn begin_driving(&mut self) -> Result<(), Refusal> {
        // A second user looks for the driver's lock after taking its own, so ours comes first too.
        if !self.lock_as_driver() {
            return Err(Reason::OutOfResources.into());
        }
        self.check_holders()?;
        // Somebody has carried the connection on, so that reset is not coming.
        if self.error == PendingError::LateReset {
            self.error = PendingError::None;
        }
        self.read_blocking();
        self.follow_reporting();
        self.lift_registrations(false)
    }

    fn lock_as_driver(&self) -> bool {
        let holders = self.holders().filter(|_| self.is_borrowed);
        holders.is_none_or(|holders| holders.lock_as_driver(self.handle.number()))
    }

    pub(super) fn unlock_as_driver(&self) {
        self.holders()
            .into_iter()
            .for_each(Holders::unlock_as_driver);
    }

    /// Takes our locks anew, and says whether that worked: closing any descriptor drops them.
    pub(super) fn renew_locks(&self) -> bool {
        let needs_none = !self.holding.is_user() || self.is_kernel_only() && !self.is_borrowed;
        needs_none || Holders(self.kernel()).lock_as_user() && self.lock_as_driver()
    }

    /// Lists it in this process's stats, and says whether it was not yet.
    pub(super) fn list(&mut self) -> bool {
        let is_new = self.status.stats.is_none();
        if is_new {
            (self.status).list(self.descriptors.any(), self.protocol, self.handle.number());
            self.status.set_addresses(self.local(), self.peer());
        }
        is_new
    }

    /// Takes the user's lock and asks for a give-back. Names any other process that drives the flow.
    pub(super) fn begin_join(&mut self) -> Option<ProcessToken> {
        let holders = Holders(self.kernel());
        if self.holding == Holding::Idle && !holders.lock_as_user() {
            self.note_retry(Refusal::new(Reason::OutOfResources, Retry::Never));
            self.set_path(Err(Reason::OutOfResources));
        }
        holders.evict_driver()
    }

    pub(super) fn join(&mut self, is_blocked: bool, now: Moment) -> JoinStep {
        self.holding.join(is_blocked, now)
    }

    /// Whether the program depends on it now, and not only at its next call.
    pub(super) fn is_in_use(&self) -> bool {
        self.link.is_some()
            || !self.registrations.is_empty()
            || !self.in_kernel.is_empty()
            || self.descriptors.waiters > 0
    }

    /// Called before another process gets a copy. [`Self::renew_locks`] has to follow a `true`.
    pub(super) fn prepare_to_share(&mut self) -> bool {
        if let PendingError::Held(error) = self.error
            && Holders(self.kernel()).share_error()
        {
            self.error = PendingError::Shared(error);
        }
        let was_alone = !self.holding.is_shared();
        self.holding.on_fork(self.is_in_use());
        was_alone
    }

    pub(super) fn note_fork(&mut self) {
        if self.edits == Edits::Private {
            self.edits = Edits::Unmarked;
        }
    }

    #[inline]
    pub fn must_mark_registration_edit(&self) -> bool {
        self.edits == Edits::Unmarked && !self.is_kernel_only()
    }

    /// Called before an epoll_ctl on a set that a fork has shared. Says whether others will know.
    pub fn mark_registration_edit(&mut self) -> bool {
        let is_due = self.must_mark_registration_edit();
        if is_due {
            self.edits = Edits::Marked;
        }
        !is_due || Holders(self.kernel()).mark_edit()
    }

    /// In a forked child. The parent's link is not mapped here, and dropping it would speak for the
    /// parent.
    pub(super) fn inherit(&mut self, was_active: bool) {
        self.status.stats = None;
        self.title.inherit();
        self.wishes.inherit();
        self.error_queue.iter_mut().for_each(|it| it.inherit());
        self.affinity = Affinity::of_caller();
        mem::forget((self.link.take(), self.sink.take(), self.prospect.take()));
        self.is_borrowed = false;
        if was_active || self.is_on_ring {
            self.set_path(Err(Reason::SharedWithProcess));
        }
        let descriptors = self.descriptors.inherited();
        mem::forget(mem::replace(&mut self.descriptors, descriptors));
        (self.in_kernel, self.settlers) = (KernelCalls::default(), 0);
        (self.holding, self.edits, self.alarm) = (Holding::Idle, Edits::Unmarked, None);
    }
}
