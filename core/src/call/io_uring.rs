//! io_uring reads, writes, polls and closes where we cannot see, so using it ends all borrowing.
//!
//! The exception is an event loop that only batches epoll_ctl through it, as libuv's does. We
//! **follow** an io_uring that is set up and entered through `syscall()`: we make those changes
//! ourselves, just before the kernel would, and leave it a request that has the same result.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use rustix::event::epoll::{CreateFlags, create};
use rustix::event::{EventfdFlags, eventfd};

use linux_raw_sys::io_uring::IORING_ENTER_REGISTERED_RING;

use crate::fd::table;
use crate::handover::{Release, Unread};
use crate::socket::ban::USES_IO_URING;
use crate::socket::{self, SOCKETS};
use crate::stats::Reason;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::poll::{EpollEvent, epoll_control};
use crate::sys::private_fd::PrivateFd;
use crate::sys::submission_queue::{Parameters, Request, SubmissionQueue};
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
    USES_IO_URING.load(SeqCst)
}

fn read_followed() -> RwLockReadGuard<'static, Vec<Arc<Followed>>> {
    (FOLLOWED.get().read()).unwrap_or_else(PoisonError::into_inner)
}

fn lock_followed() -> RwLockWriteGuard<'static, Vec<Arc<Followed>>> {
    (FOLLOWED.get().write()).unwrap_or_else(PoisonError::into_inner)
}

/// Says whether it was unknown so far. Our mappings have to go: they would keep a closed io_uring
/// alive, and with it every file that a pending request names.
fn note_use() -> bool {
    let is_news = !USES_IO_URING.swap(true, SeqCst);
    lock_followed().clear();
    is_news
}

fn give_all_back() {
    note_use();
    let release = Release::for_now(Reason::IoUring, Unread::HandOver);
    socket::give_back_each(|socket| socket.base().is_borrowed(), |_| release);
    ARE_FLOWS_BACK.store(true, SeqCst);
}

/// Called after io_uring_setup has returned `fd`.
pub fn created(_: &HookGuard, fd: RawFd, parameters: Parameters) {
    if !ARE_FLOWS_BACK.load(SeqCst)
        && (!config::current().enable || follow(fd, parameters).is_err())
    {
        give_all_back();
    }
}

fn follow(fd: RawFd, parameters: Parameters) -> Result<()> {
    let mut all = lock_followed();
    if is_in_use() {
        return Err(Errno::OPNOTSUPP);
    }
    all.retain(|followed| followed.is_open());
    all.push(Arc::new(Followed {
        fd,
        inode: KernelSocket(fd).inode()?,
        queue: SubmissionQueue::map(fd, parameters)?,
        seen: AtomicU32::new(0),
    }));
    Ok(())
}

/// Called before an io_uring_enter that submits requests.
pub fn submitting(guard: &HookGuard, fd: RawFd, flags: u32) {
    if ARE_FLOWS_BACK.load(SeqCst) {
        return;
    }
    let all = read_followed();
    let followed = all.iter().find(|followed| followed.fd == fd).cloned();
    drop(all);
    let followed = followed.filter(|followed| {
        !is_in_use() && flags & IORING_ENTER_REGISTERED_RING == 0 && followed.is_open()
    });
    if followed.is_none_or(|followed| followed.serve_requests(guard).is_err()) {
        give_all_back();
    }
}

/// liburing makes raw system calls, so only the mappings of its queues give it away. Returns how
/// long to wait before the next look, which is longer if the list of mappings is.
pub(super) fn look_for_unseen_use() -> Duration {
    const BYTES_PER_SECOND: usize = 128 << 10;
    let all = read_followed();
    let mappings = proc::provided_mappings();
    let is_unseen = |line: &str| {
        let word = line.split_whitespace().nth(4);
        let inode = word.and_then(|word| word.parse().ok());
        !(all.iter()).any(|followed| Some(followed.inode) == inode && followed.is_all_seen())
    };
    let has_unseen = (mappings.split(|&byte| byte == b'\n'))
        .filter(|line| line.ends_with(b" anon_inode:[io_uring]"))
        .any(|line| str::from_utf8(line).is_ok_and(is_unseen));
    drop(all);
    if has_unseen && note_use() {
        // This is the service thread, which must not wait for a partner's.
        for mut socket in SOCKETS.each() {
            if socket.base().is_borrowed() {
                socket.give_back(Release::for_now(Reason::IoUring, Unread::Keep));
            }
        }
    }
    Duration::from_secs(1 + (mappings.len() / BYTES_PER_SECOND) as u64)
}

impl Followed {
    fn is_open(&self) -> bool {
        KernelSocket(self.fd).inode() == Ok(self.inode)
    }

    /// Whether the kernel has taken only requests that we have seen.
    fn is_all_seen(&self) -> bool {
        let head = self.queue.head();
        self.seen.load(SeqCst).wrapping_sub(head) as i32 >= 0
    }

    /// Fails at the first request that we cannot follow.
    fn serve_requests(&self, guard: &HookGuard) -> Result<()> {
        let mut decoy = lock(DECOY.get());
        let seen = self.seen.load(SeqCst);
        let count = self.queue.tail().wrapping_sub(seen);
        if !self.is_all_seen() || count > self.queue.capacity() {
            return Err(Errno::OPNOTSUPP);
        }
        for position in (0..count).map(|step| seen.wrapping_add(step)) {
            (self.queue).edit(position, |request| serve(guard, request, &mut decoy))?;
            self.seen.store(position.wrapping_add(1), SeqCst);
        }
        Ok(())
    }
}

fn serve(guard: &HookGuard, request: &mut Request, decoy: &mut Option<Decoy>) -> Result<()> {
    let is_plain = (request.flags, request.priority, request.opcode_flags) == (0, 0, 0)
        && request.rest == [0; 3];
    if request.opcode != Request::EPOLL_CTL || !is_plain {
        return Err(Errno::OPNOTSUPP);
    }
    let (set, target) = (request.set, request.target as RawFd);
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
            request.set = decoy.set.number();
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
