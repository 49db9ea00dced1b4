//! io_uring reads, writes, polls and closes where we cannot see.
//!
//! So we **follow** one that is set up and entered through `syscall()` or the shared liburing: we
//! read each request just before the kernel does. Those for files are none of our business. An
//! epoll_ctl, as libuv batches them, we make ourselves, and leave a request with the same result.
//! Any other request, or an io_uring that we cannot follow, ends all borrowing.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use rustix::event::epoll::{CreateFlags, create};
use rustix::event::{EventfdFlags, eventfd};

use super::{descriptors, guest};
use crate::fd::table::{self, Mark};
use crate::handover::{Holding, Release, Unread};
use crate::socket::ban::{self, IoUringUse};
use crate::socket::{self, SOCKETS, Socket};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::poll::{EpollEvent, epoll_control};
use crate::sys::private_fd::PrivateFd;
use crate::sys::submission_queue::{Interface, Parameters, Request, SubmissionQueue};
use crate::sys::{Errno, Result, lock, proc};
use crate::{config, epoll};

const NO_EVENT: EpollEvent = EpollEvent { events: 0, u64: 0 };

static ARE_FLOWS_BACK: AtomicBool = AtomicBool::new(false);
static FOLLOWED: PerProcess<RwLock<Vec<Arc<Followed>>>> = PerProcess::new();
/// Locked while requests are looked at. It outlasts the following of those that are aimed at it.
static DECOY: PerProcess<Mutex<Option<Decoy>>> = PerProcess::new();

struct Followed {
    fd: RawFd,
    inode: u64,
    queue: SubmissionQueue,
    /// The position up to which we have seen the requests.
    seen: AtomicU32,
}

/// An epoll set of one member. Requests that are aimed at it fail as we wish, on any kernel.
struct Decoy {
    set: PrivateFd,
    member: PrivateFd,
}

fn is_in_use() -> bool {
    ban::io_uring_use().is_some()
}

fn read_followed() -> RwLockReadGuard<'static, Vec<Arc<Followed>>> {
    (FOLLOWED.get().read()).unwrap_or_else(PoisonError::into_inner)
}

fn lock_followed() -> RwLockWriteGuard<'static, Vec<Arc<Followed>>> {
    (FOLLOWED.get().write()).unwrap_or_else(PoisonError::into_inner)
}

/// Says whether it was unknown so far. Our mappings have to go: they would keep a closed io_uring
/// alive, and with it every file that a pending request names.
fn note_use(found: IoUringUse) -> bool {
    let is_news = found.note();
    lock_followed().clear();
    is_news
}

/// Requests are no longer looked at, so we count as a user of each connection that another may borrow.
fn is_within_reach(socket: &mut Socket) -> bool {
    let is_stream = matches!(socket, Socket::Stream(_));
    socket.base().is_borrowed() || is_stream && socket.base().holding() == Holding::Idle
}

/// Called before an io_uring can reach a socket, or requests could escape us.
pub fn give_all_back(_: &HookGuard, found: IoUringUse) {
    if !ARE_FLOWS_BACK.load(SeqCst) {
        note_use(found);
        socket::give_back_each(is_within_reach, |socket| {
            socket.base().status.blame(Reason::IoUring, found.name());
            Release::for_now(Reason::IoUring, Unread::HandOver)
        });
        ARE_FLOWS_BACK.store(true, SeqCst);
    }
}

/// `set_up` makes an io_uring, unless it fails. No scan meanwhile takes its mappings for a stranger's.
pub fn setting_up(
    guard: &HookGuard,
    interface: Interface,
    set_up: impl FnOnce() -> Option<(RawFd, Parameters)>,
) {
    let may_follow = config::current().enable && guest::arrive(guard);
    let mut all = lock_followed();
    let Some((fd, parameters)) = set_up() else {
        return;
    };
    all.retain(|followed| followed.is_open());
    let followed = (may_follow && !is_in_use() && table::can_hold(fd))
        .then(|| Followed::new(fd, parameters, interface).ok());
    let is_followed = followed
        .flatten()
        .map(|it| all.push(Arc::new(it)))
        .is_some();
    drop(all);
    if is_followed {
        // A stale socket may have had the number.
        if !table::is_io_uring(fd) {
            descriptors::given_out(guard, fd);
        }
        table::mark(fd, Mark::IoUring);
    } else {
        give_all_back(guard, IoUringUse::Unfollowed);
    }
}

/// `close` ends the io_uring `fd`, if it is one. Our mappings would keep it alive.
pub fn closing<T>(_: &HookGuard, fd: RawFd, close: impl FnOnce() -> T) -> T {
    let mut all = table::is_io_uring(fd).then(lock_followed);
    if let Some(all) = &mut all {
        table::mark(fd, Mark::Unknown);
        all.retain(|followed| followed.fd != fd);
    }
    close()
}

/// Called before requests are submitted: up to `tail`, if the queue does not show them yet. An
/// io_uring that is not named by a descriptor has no `fd`.
pub fn submitting(guard: &HookGuard, fd: Option<RawFd>, tail: Option<u32>) {
    if ARE_FLOWS_BACK.load(SeqCst) {
        return;
    }
    let all = read_followed();
    let followed = all.iter().find(|followed| Some(followed.fd) == fd).cloned();
    drop(all);
    let followed = followed.filter(|followed| !is_in_use() && followed.is_open());
    match followed.map(|followed| followed.serve_requests(guard, tail)) {
        Some(Ok(())) => {}
        Some(Err(Errno::OPNOTSUPP)) => give_all_back(guard, IoUringUse::Request),
        _ => give_all_back(guard, IoUringUse::Unfollowed),
    }
}

/// Called before `files` are registered, after which requests name them by an index.
pub fn registering(guard: &HookGuard, files: &[RawFd]) {
    let found = IoUringUse::Registration;
    if files
        .iter()
        .filter(|&&fd| keep_from(guard, fd, found))
        .count()
        > 0
    {
        give_all_back(guard, found);
    }
}

/// Says whether `fd` is a socket or a set of ours. Another process may have borrowed that.
fn keep_from(guard: &HookGuard, fd: RawFd, found: IoUringUse) -> bool {
    let is_ours = table::is_known(fd) && !table::is_io_uring(fd);
    is_ours
        .then(|| descriptors::hand_over(guard, fd, Reason::IoUring, found.name()))
        .is_some()
}

/// Only the mappings of its queues give away one that is used by inline system calls. Returns how
/// long to wait before the next look, which is longer if the list of mappings is.
pub(super) fn look_for_unseen_use() -> Duration {
    const BYTES_PER_SECOND: usize = 128 << 10;
    let all = read_followed();
    let mappings = proc::mappings();
    let is_unseen = |line: &str| {
        let word = line.split_whitespace().nth(4);
        let inode = word.and_then(|word| word.parse().ok());
        !(all.iter()).any(|followed| Some(followed.inode) == inode && followed.is_all_seen())
    };
    let has_unseen = (mappings.split(|&byte| byte == b'\n'))
        .filter(|line| line.ends_with(b" anon_inode:[io_uring]"))
        .any(|line| str::from_utf8(line).is_ok_and(is_unseen));
    drop(all);
    if has_unseen && note_use(IoUringUse::Unfollowed) {
        // This may be the service thread, which must not wait for a partner's.
        for mut socket in SOCKETS.each() {
            if socket.base().is_borrowed() {
                (socket.base().status).blame(Reason::IoUring, IoUringUse::Unfollowed.name());
                socket.give_back(Release::for_now(Reason::IoUring, Unread::Keep));
            }
        }
    }
    Duration::from_secs(1 + (mappings.len() / BYTES_PER_SECOND) as u64)
}

impl Followed {
    fn new(fd: RawFd, parameters: Parameters, interface: Interface) -> Result<Self> {
        Ok(Self {
            fd,
            inode: KernelSocket(fd).inode()?,
            queue: SubmissionQueue::map(fd, parameters, interface)?,
            seen: AtomicU32::new(0),
        })
    }

    fn is_open(&self) -> bool {
        KernelSocket(self.fd).inode() == Ok(self.inode)
    }

    /// Whether the kernel has taken only requests that we have seen.
    fn is_all_seen(&self) -> bool {
        let head = self.queue.head();
        self.seen.load(SeqCst).wrapping_sub(head) as i32 >= 0
    }

    /// Fails with EOPNOTSUPP at the first request that could reach a socket.
    fn serve_requests(&self, guard: &HookGuard, tail: Option<u32>) -> Result<()> {
        let mut decoy = lock(DECOY.get());
        let seen = self.seen.load(SeqCst);
        let count = tail.unwrap_or_else(|| self.queue.tail()).wrapping_sub(seen);
        if !self.is_all_seen() || count > self.queue.capacity() {
            return Err(Errno::STALE);
        }
        for position in (0..count).map(|step| seen.wrapping_add(step)) {
            (self.queue).edit(position, |request| serve(guard, request, &mut decoy))?;
            self.seen.store(position.wrapping_add(1), SeqCst);
        }
        Ok(())
    }
}

fn serve(guard: &HookGuard, request: &mut Request, decoy: &mut Option<Decoy>) -> Result<()> {
    if request.opcode != Request::EPOLL_CTL {
        let is_ours =
            !request.names_registered_file() && keep_from(guard, request.fd, IoUringUse::Request);
        return (request.is_for_one_file() && !is_ours)
            .then_some(())
            .ok_or(Errno::OPNOTSUPP);
    }
    let is_plain = (request.flags, request.priority, request.opcode_flags) == (0, 0, 0)
        && request.rest == [0; 3];
    if !is_plain {
        return Err(Errno::OPNOTSUPP);
    }
    let (set, target) = (request.fd, request.target as RawFd);
    if !table::is_known(target) {
        return Ok(());
    }
    let operation = request.operation as c_int;
    let event = match operation {
        libc::EPOLL_CTL_DEL => Some(NO_EVENT),
        _ => request.epoll_event(),
    };
    let Some(event) = event else { return Ok(()) };
    let call = || epoll_control(set, operation, target, event);
    match epoll::control::run(guard, [set, target], operation, Some(event), call) {
        Ok(()) => request.clear(),
        // These two depend on what is registered, which the kernel's set no longer shows.
        Err(error @ (Errno::EXIST | Errno::NOENT)) => {
            let decoy = match decoy {
                Some(decoy) => decoy,
                None => decoy.insert(Decoy::new()?),
            };
            request.fd = decoy.set.number();
            if error == Errno::EXIST {
                request.target = decoy.member.number() as u64;
            }
        }
        // The kernel will find the same fault.
        Err(_) => {}
    }
    Ok(())
}

impl Decoy {
    fn new() -> Result<Self> {
        let set = PrivateFd::open(|| create(CreateFlags::CLOEXEC))?.pinned();
        let member = PrivateFd::open(|| eventfd(0, EventfdFlags::CLOEXEC))?.pinned();
        epoll_control(set.number(), libc::EPOLL_CTL_ADD, member.number(), NO_EVENT)?;
        Ok(Self { set, member })
    }
}
