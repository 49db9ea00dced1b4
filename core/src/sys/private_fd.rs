//! Our own descriptors: high, close-on-exec, and out of the program's way.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::sync::{
    Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError,
};

use arrayvec::ArrayVec;
use rustix::event::epoll;
use rustix::io::FdFlags;
use rustix::net::{
    AddressFamily, Protocol, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType,
};
use rustix::process::{Resource, getrlimit};

use super::fault::{self, Step};
use super::kernel_socket::KernelSocket;
use super::{Errno, Result};

/// The kernel sizes a process's descriptor table, and fork copies it, by the highest number.
const CEILING: RawFd = 32_768;
const CLOSED: RawFd = -1;
/// To one message.
pub const MOST_ATTACHED: usize = 8;
/// We let go when the program is this near to its limit, for the opens that no hook sees.
const HEADROOM: RawFd = 8;

/// As many as an interface can have rings.
const MOST_SHARDS: usize = 16;

#[repr(align(128))]
struct Shard(RwLock<()>);

type Numbers = BTreeMap<RawFd, Arc<Number>>;

#[derive(Debug)]
struct Number {
    now: AtomicI32,
    /// The program would miss it.
    is_pinned: AtomicBool,
    passes_to_children: AtomicBool,
}

impl Number {
    fn closed() -> Arc<Self> {
        Arc::new(Self {
            now: AtomicI32::new(CLOSED),
            is_pinned: AtomicBool::new(false),
            passes_to_children: AtomicBool::new(false),
        })
    }
}

/// Held for reading while a number is in use, and for writing while numbers change.
static NUMBERS: RwLock<Numbers> = RwLock::new(BTreeMap::new());
/// A [`HotFd`] has one in its place, so that rings share no cache line. Writers hold all that have
/// been dealt.
static SHARDS: [Shard; MOST_SHARDS] = [const { Shard(RwLock::new(())) }; MOST_SHARDS];
static SHARDS_DEALT: AtomicUsize = AtomicUsize::new(0);
static LOWEST_EVER: AtomicI32 = AtomicI32::new(RawFd::MAX);
static INHERITED: OnceLock<PrivateFd> = OnceLock::new();

fn read_numbers() -> RwLockReadGuard<'static, Numbers> {
    NUMBERS.read().unwrap_or_else(PoisonError::into_inner)
}

/// A descriptor of ours. Its number changes if the program asks for that number.
#[derive(Debug)]
pub struct PrivateFd(Arc<Number>);

/// One that is used on the data path.
pub struct HotFd {
    fd: PrivateFd,
    shard: &'static Shard,
}

impl From<PrivateFd> for HotFd {
    fn from(fd: PrivateFd) -> Self {
        let _no_writer = read_numbers();
        let shard = &SHARDS[SHARDS_DEALT.fetch_add(1, Relaxed) % MOST_SHARDS];
        Self { fd, shard }
    }
}

impl HotFd {
    /// As [`PrivateFd::with`].
    #[inline]
    pub fn with<T>(&self, call: impl FnOnce(BorrowedFd<'_>) -> Result<T>) -> Result<T> {
        let _shard = self.shard.0.read();
        call(self.fd.borrow()?)
    }
}

/// A descriptor to pass to another process. One of ours is looked up only as it is sent, since the
/// program may have taken its number by then.
#[derive(Clone, Debug)]
pub struct Passed(Origin);

#[derive(Clone, Debug)]
enum Origin {
    Program(KernelSocket),
    Private(Arc<Number>),
}

impl From<KernelSocket> for Passed {
    fn from(socket: KernelSocket) -> Self {
        Self(Origin::Program(socket))
    }
}

impl From<&PrivateFd> for Passed {
    fn from(fd: &PrivateFd) -> Self {
        Self(Origin::Private(Arc::clone(&fd.0)))
    }
}

impl Passed {
    /// Good only while `NUMBERS` is held.
    fn now(&self) -> KernelSocket {
        match &self.0 {
            Origin::Program(socket) => *socket,
            Origin::Private(number) => KernelSocket(number.now.load(Relaxed)),
        }
    }
}

impl PrivateFd {
    /// Runs `open` and moves its descriptor up. `open` must not use another `PrivateFd`.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        Registry::lock().adopt(open()?)
    }

    pub fn socket(
        family: AddressFamily,
        kind: SocketType,
        protocol: Option<Protocol>,
    ) -> Result<Self> {
        Self::open(|| rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol))
    }

    pub fn try_clone(&self) -> Result<Self> {
        Registry::lock().duplicate(self.borrow()?)
    }

    /// An epoll set that is readable while any of `sources` is.
    pub fn watching<'a>(sources: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let set = Self::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let (registry, data) = (Registry::lock(), epoll::EventData::new_u64(0));
        for source in sources {
            let (set, source) = (registry.borrow(&set)?, registry.borrow(source)?);
            epoll::add(set, source, data, epoll::EventFlags::IN)?;
        }
        Ok(set)
    }

    /// Lends the descriptor to a call that does not block and does not use another `PrivateFd`.
    pub fn with<T>(&self, call: impl FnOnce(BorrowedFd<'_>) -> Result<T>) -> Result<T> {
        let _numbers = read_numbers();
        call(self.borrow()?)
    }

    /// The same for a socket.
    pub fn with_socket<T>(&self, call: impl FnOnce(KernelSocket) -> Result<T>) -> Result<T> {
        self.with(|fd| call(KernelSocket(fd.as_raw_fd())))
    }

    /// Sends `parts` and up to two descriptors as one message, without blocking.
    pub fn send_message(&self, parts: [&[u8]; 2], attached: &[Passed]) -> Result<()> {
        self.with(|socket| {
            let send = |attached: &[BorrowedFd<'_>]| send_message(socket, parts, attached);
            match attached {
                [] => send(&[]),
                [only] => only.now().with(|only| send(&[only])),
                [first, second] => {
                    (first.now()).with(|first| second.now().with(|second| send(&[first, second])))
                }
                _ => Err(Errno::INVAL),
            }
        })
    }

    /// The number for the moment, to sleep on. A sleep that uses it must have a time limit.
    pub fn number(&self) -> RawFd {
        self.0.now.load(Relaxed)
    }

    /// It is closed if the program has needed the room.
    pub fn is_open(&self) -> bool {
        self.number() != CLOSED
    }

    /// Keeps it open when we let go of the rest.
    pub fn pinned(self) -> Self {
        self.0.is_pinned.store(true, Relaxed);
        self
    }

    /// Keeps it open in a forked child.
    pub fn passed_to_children(self) -> Self {
        self.0.passes_to_children.store(true, Relaxed);
        self
    }

    /// Takes the place of one that has been closed.
    pub fn replace(&self, fresh: &Self) -> Result<()> {
        let mut registry = Registry::lock();
        match self.is_open() {
            true => Ok(()),
            false => registry.place(fresh.borrow()?, &self.0),
        }
    }

    /// Closes it with no lock held, for a close that may block.
    pub fn close_unlocked(&self) {
        let mut registry = Registry::lock();
        let number = self.0.now.swap(CLOSED, Relaxed);
        let is_ours = registry.numbers.remove(&number).is_some();
        drop(registry);
        if is_ours {
            close(number);
        }
    }

    fn borrow(&self) -> Result<BorrowedFd<'_>> {
        match self.number() {
            CLOSED => Err(Errno::BADF),
            // SAFETY: callers hold `NUMBERS` or a shard, so the number stays ours.
            number => Ok(unsafe { BorrowedFd::borrow_raw(number) }),
        }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        // A panic can drop it while this very thread holds the registry. It then stays open.
        if std::thread::panicking() && matches!(NUMBERS.try_write(), Err(TryLockError::WouldBlock))
        {
            return;
        }
        let mut registry = Registry::lock();
        let number = self.0.now.swap(CLOSED, Relaxed);
        if registry.numbers.remove(&number).is_some() {
            close(number);
        }
    }
}

fn close(number: RawFd) {
    // SAFETY: each caller owned the number, and has just given it up.
    unsafe { rustix::io::close(number) }
}

/// std would close it through libc, where close is a cancellation point.
pub fn close_quietly(fd: OwnedFd) {
    close(fd.into_raw_fd());
}

/// Makes private, where it is, the one descriptor that passes down through fork and exec. Once it
/// has had to move, it passes through fork only.
pub fn inherit(socket: KernelSocket) {
    INHERITED.get_or_init(|| {
        // SAFETY: it was left open for us alone, and is taken only once.
        let fd = unsafe { OwnedFd::from_raw_fd(socket.0) };
        let number = Number::closed();
        Registry::lock().enter(fd, &number);
        PrivateFd(number)
    });
}

/// Sends `parts` and up to [`MOST_ATTACHED`] descriptors as one message, without blocking.
pub fn send_message(
    socket: BorrowedFd<'_>,
    parts: [&[u8]; 2],
    attached: &[BorrowedFd<'_>],
) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_ATTACHED))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !attached.is_empty() && !control.push(SendAncillaryMessage::ScmRights(attached)) {
        return Err(Errno::INVAL);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(socket, &parts.map(IoSlice::new), &mut control, flags).map(drop)
}

pub fn inherited() -> Option<&'static PrivateFd> {
    INHERITED.get()
}

/// Makes a call that may mark every descriptor close-on-exec, and exempts the inherited one.
pub fn sparing_inherited<T>(call: impl FnOnce() -> T) -> T {
    let lasting = inherited().filter(|fd| KernelSocket(fd.number()).survives_exec());
    let result = call();
    if let Some(fd) = lasting {
        let _ = KernelSocket(fd.number()).with(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()));
    }
    result
}

/// Whether any private descriptor has ever had a number of at most `fd`. Takes no lock.
#[inline]
pub fn may_be_private(fd: RawFd) -> bool {
    fd >= LOWEST_EVER.load(Relaxed)
}

pub fn any_ever() -> bool {
    LOWEST_EVER.load(Relaxed) != RawFd::MAX
}

pub fn count() -> usize {
    read_numbers().len()
}

pub fn any_open() -> bool {
    read_numbers()
        .values()
        .any(|number| !number.is_pinned.load(Relaxed))
}

/// Whether `fd` could be near enough to one of ours for [`is_in_the_way`]. Takes no lock.
#[inline]
pub fn may_be_in_the_way(fd: RawFd) -> bool {
    may_be_private(fd.saturating_add(HEADROOM))
}

/// Whether a program whose lowest free number was `fd` is about to need ours.
pub fn is_in_the_way(fd: RawFd) -> bool {
    let is_near = |limit: RawFd| {
        let held = read_numbers().range(fd..limit.max(fd)).count() as RawFd;
        held > 0 && fd + held + HEADROOM >= limit
    };
    may_be_in_the_way(fd) && is_near(limit())
}

fn limit() -> RawFd {
    let limit = getrlimit(Resource::Nofile).current;
    limit
        .and_then(|limit| limit.try_into().ok())
        .unwrap_or(RawFd::MAX)
}

pub fn is_private(fd: RawFd) -> bool {
    may_be_private(fd) && read_numbers().contains_key(&fd)
}

/// Exclusive access to the set of private descriptors. No `PrivateFd` may be used or dropped by
/// the thread that holds it, other than through it.
pub struct Registry {
    numbers: RwLockWriteGuard<'static, Numbers>,
    _shards: ArrayVec<RwLockWriteGuard<'static, ()>, MOST_SHARDS>,
}

impl Registry {
    pub fn lock() -> Self {
        let numbers = NUMBERS.write().unwrap_or_else(PoisonError::into_inner);
        let dealt = SHARDS.iter().take(SHARDS_DEALT.load(Relaxed));
        let lock = |shard: &'static Shard| shard.0.write().unwrap_or_else(PoisonError::into_inner);
        let _shards = dealt.map(lock).collect();
        Self { numbers, _shards }
    }

    pub fn borrow<'a>(&'a self, fd: &'a PrivateFd) -> Result<BorrowedFd<'a>> {
        fd.borrow()
    }

    /// Takes over a descriptor that was opened while `self` was held.
    pub fn adopt(&mut self, low: OwnedFd) -> Result<PrivateFd> {
        let taken = low.as_raw_fd() + self.numbers.len() as RawFd;
        let moved = match taken + 2 * HEADROOM < limit() {
            true => self.duplicate(low.as_fd()),
            false => Err(Errno::MFILE),
        };
        close_quietly(low);
        moved
    }

    pub fn duplicate(&mut self, fd: BorrowedFd<'_>) -> Result<PrivateFd> {
        let number = Number::closed();
        self.place(fd, &number)?;
        Ok(PrivateFd(number))
    }

    /// Fills the top quarter of the allowed numbers, roughly from the top down.
    fn place(&mut self, fd: BorrowedFd<'_>, number: &Arc<Number>) -> Result<()> {
        fault::check(Step::Descriptor)?;
        let top = limit().min(CEILING);
        let mut depth = self.numbers.len() as RawFd + 1;
        while depth <= top / 4 {
            if let Ok(high) = rustix::io::fcntl_dupfd_cloexec(fd, top - depth) {
                self.enter(high, number);
                return Ok(());
            }
            depth *= 2;
        }
        Err(Errno::MFILE)
    }

    fn enter(&mut self, fd: OwnedFd, number: &Arc<Number>) {
        let fd = fd.into_raw_fd();
        LOWEST_EVER.fetch_min(fd, Relaxed);
        number.now.store(fd, Relaxed);
        self.numbers.insert(fd, Arc::clone(number));
    }

    /// Frees `wanted` for the program. With no room to move to, the descriptor is lost, and its
    /// owner sees EBADF.
    pub fn vacate(&mut self, wanted: RawFd) {
        if let Some(number) = self.numbers.remove(&wanted) {
            number.now.store(CLOSED, Relaxed);
            // SAFETY: the registry owned the number until the line above.
            let old = unsafe { OwnedFd::from_raw_fd(wanted) };
            let _ = self.place(old.as_fd(), &number);
            close(old.into_raw_fd());
        }
    }

    /// The private numbers within `range`, in order.
    pub fn within(&self, range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
        self.numbers.range(range).map(|(&number, _)| number)
    }

    /// Closes the copies that a forked child got, so that partners notice the parent's death.
    pub fn close_in_child(&mut self, kept: Option<&PrivateFd>) {
        let kept = [kept, inherited()].map(|fd| fd.map(PrivateFd::number));
        self.close_unless(|fd, number| {
            kept.contains(&Some(fd)) || number.passes_to_children.load(Relaxed)
        });
    }

    /// Their owners see EBADF.
    pub fn close_all_but_pinned(&mut self) {
        self.close_unless(|_, number| number.is_pinned.load(Relaxed));
    }

    fn close_unless(&mut self, is_kept: impl Fn(RawFd, &Number) -> bool) {
        self.numbers.retain(|&fd, number| {
            let is_kept = is_kept(fd, number);
            if !is_kept {
                number.now.store(CLOSED, Relaxed);
                close(fd);
            }
            is_kept
        });
    }
}
