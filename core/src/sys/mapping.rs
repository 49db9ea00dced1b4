//! Shared memory mappings.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, MlockFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::fault::{self, Step};
use super::per_process::{Incarnation, PerProcess};
use super::private_fd::PrivateFd;
use super::{Errno, Result, privilege, proc, seccomp};

pub const PAGE: usize = 4096;
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static IS_LOCKING: AtomicBool = AtomicBool::new(false);
static LOCKS_ON_FAULT: AtomicBool = AtomicBool::new(false);
/// Linux's default, until [`read_most_mappings`].
static MOST_MAPPINGS: AtomicU64 = AtomicU64::new(65_530);
/// How many mappings there are, and their bytes.
static MAPPED: PerProcess<[AtomicU64; 2]> = PerProcess::new();

/// A mapping, which no core dump has. A forked child does not inherit it, unless it has been bequeathed.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    is_shared: bool,
    owner: Incarnation,
    is_bequeathed: AtomicBool,
}

// SAFETY: a `Mapping` only hands out a raw pointer, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Call it inside [`PrivateFd::with`], which keeps a fork out until the mapping is marked.
    pub fn new(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        Self::map_unlocked(len, true, |access| unsafe {
            rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset)
        })
    }

    /// The same for a BPF map. mlockall leaves that alone, and its `access` cannot be raised later.
    pub fn of_map(map: BorrowedFd<'_>, offset: u64, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        Self::map(len, true, || unsafe {
            rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, map, offset)
        })
    }

    /// Zeroed memory of this process alone, which takes up room only where it is touched.
    pub fn private(len: usize) -> Result<Self> {
        Self::anonymous(len, MapFlags::NORESERVE)
    }

    pub fn anonymous(len: usize, flags: MapFlags) -> Result<Self> {
        let flags = MapFlags::PRIVATE | flags;
        // SAFETY: the kernel picks an unused address.
        Self::map_unlocked(len, false, |access| unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), len, access, flags)
        })
    }

    fn map_unlocked(
        len: usize,
        is_shared: bool,
        mmap: impl FnOnce(ProtFlags) -> Result<*mut c_void>,
    ) -> Result<Self> {
        Self::map(len, is_shared, || match IS_LOCKING.load(Relaxed) {
            // SAFETY: nothing else knows of the range.
            true => unsafe { open_unlocked(mmap(ProtFlags::empty())?, len, 0) },
            false => mmap(ACCESS),
        })
    }

    fn map(
        len: usize,
        is_shared: bool,
        mmap: impl FnOnce() -> Result<*mut c_void>,
    ) -> Result<Self> {
        fault::check(Step::Mapping)?;
        check_address_space(len)?;
        let start = mmap()?;
        count_mapping(len, 1);
        let mapping = Self {
            start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            len,
            is_shared,
            owner: Incarnation::current(),
            is_bequeathed: AtomicBool::new(false),
        };
        // SAFETY: the range is the mapping just made, and the advice leaves its contents alone.
        unsafe {
            rustix::mm::madvise(start, len, Advice::LinuxDontFork)?;
            rustix::mm::madvise(start, len, Advice::LinuxDontDump)?;
        }
        Ok(mapping)
    }

    /// Maps memory that another process can also write, having checked that it cannot be shrunk
    /// or refused a page, either of which would turn our accesses into SIGBUS.
    pub fn sealed(file: &PrivateFd, len: usize) -> Result<Self> {
        Self::sealed_part(file, |size| {
            (size == len).then_some(len).ok_or(Errno::PROTO)
        })
    }

    /// The same for as much of the file as `choose` says, given its size.
    pub fn sealed_part(
        file: &PrivateFd,
        choose: impl FnOnce(usize) -> Result<usize>,
    ) -> Result<Self> {
        file.with(|fd| {
            let sealed = rustix::fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK);
            let ordinary_pages = rustix::fs::fstatfs(fd)?.f_type == libc::TMPFS_MAGIC;
            if !sealed || !ordinary_pages {
                return Err(Errno::PROTO);
            }
            Self::new(fd, 0, choose(rustix::fs::fstat(fd)?.st_size as usize)?)
        })
    }

    /// Frees these pages, for every process that has them. They read as zeros.
    pub fn punch(&self, range: Range<usize>) {
        assert!(range.end <= self.len);
        let start = self.start.as_ptr().wrapping_add(range.start).cast();
        let advice = match self.is_shared {
            true => Advice::LinuxRemove,
            false => Advice::LinuxDontNeed,
        };
        // SAFETY: the range is ours, and a queue's bytes are never seen through a reference.
        let _ = unsafe { rustix::mm::madvise(start, range.len(), advice) };
    }

    /// The caller holds a lock that keeps a fork out.
    pub fn keep_on_fork(&self) {
        if self.is_bequeathed.load(Relaxed) {
            return;
        }
        // SAFETY: the range is ours, and the advice leaves its contents alone.
        let advised = unsafe {
            rustix::mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDoFork)
        };
        self.is_bequeathed.store(advised.is_ok(), Relaxed);
    }

    /// In a forked child: its copy of a mapping that the parent had bequeathed. Only one call gets it.
    pub fn inherit(&self) -> Option<Self> {
        let is_ours = !self.owner.is_current() && self.is_bequeathed.swap(false, Relaxed);
        is_ours.then(|| count_mapping(self.len, 1)).map(|()| Self {
            owner: Incarnation::current(),
            is_bequeathed: AtomicBool::new(true),
            ..*self
        })
    }

    /// Replaces the first page with private memory.
    pub fn make_first_page_private(&self) -> Result<()> {
        fault::check(Step::Mapping)?;
        let start = self.start.as_ptr().cast();
        // SAFETY: the page is ours, and stays mapped.
        unsafe {
            rustix::mm::mmap_anonymous(start, PAGE, ACCESS, MapFlags::PRIVATE | MapFlags::FIXED)?;
            rustix::mm::madvise(start, PAGE, Advice::LinuxDontFork)
        }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as we, and any bits make atomics.
        unsafe { slice::from_raw_parts(self.start.cast().as_ptr(), self.len / size_of::<u64>()) }
    }

    /// It is never unmapped.
    pub fn leak_words(self) -> &'static [AtomicU64] {
        Box::leak(Box::new(self)).words()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the address may belong to something else by now.
        if self.owner.is_current() {
            count_mapping(self.len, -1);
            // SAFETY: the range is ours, and pointers into it do not outlive `self`.
            let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// Called before the program's mlockall. If it `minds_faults` and nothing limits locked memory, a
/// page stays locked once it has been touched.
pub fn note_locking(minds_faults: bool) {
    let is_unlimited = || {
        getrlimit(Resource::Memlock).current.is_none() || privilege::has(CapabilitySet::IPC_LOCK)
    };
    LOCKS_ON_FAULT.store(
        minds_faults && !seccomp::is_restricted() && is_unlimited(),
        Relaxed,
    );
    IS_LOCKING.store(true, Relaxed);
}

/// Allows access to a new mapping after its first `guard` bytes, or else unmaps it. mlockall has not
/// filled it, since it allowed none, and it counts against no RLIMIT_MEMLOCK that could be reached.
///
/// # Safety
/// The range must be ours, and unused.
unsafe fn open_unlocked(start: *mut c_void, len: usize, guard: usize) -> Result<*mut c_void> {
    let access = MprotectFlags::READ | MprotectFlags::WRITE;
    // SAFETY: all of it concerns only that range.
    unsafe {
        if IS_LOCKING.load(Relaxed) {
            let _ = rustix::mm::munlock(start, len);
        }
        let opened = rustix::mm::mprotect(start.byte_add(guard), len - guard, access);
        opened.inspect_err(|_| _ = rustix::mm::munmap(start, len))?;
        if LOCKS_ON_FAULT.load(Relaxed) && !seccomp::is_restricted() {
            let _ = rustix::mm::mlock_with(start, len, MlockFlags::ONFAULT);
        }
    }
    Ok(start)
}

/// Memory that a forked child keeps and mlockall does not fill. Its first `guard` bytes allow no access.
pub(super) fn map_unlocked(len: usize, guard: usize) -> Result<*mut c_void> {
    // MAP_STACK keeps huge pages out.
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
    // SAFETY: the kernel picks an unused address.
    unsafe {
        let start = rustix::mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags)?;
        open_unlocked(start, len, guard)
    }
}

/// Called when the service thread starts, as it does for any ring.
pub fn read_most_mappings() {
    proc::sysctl("vm/max_map_count").inspect(|&count| MOST_MAPPINGS.store(count, Relaxed));
}

pub fn is_address_space_unlimited() -> bool {
    getrlimit(Resource::As).current.is_none()
}

/// We take at most a sixteenth of RLIMIT_AS, and half of vm.max_map_count.
fn check_address_space(len: usize) -> Result<()> {
    let limit = getrlimit(Resource::As).current;
    let [count, bytes] = MAPPED.get().each_ref().map(|it| it.load(Relaxed));
    let fits = count < MOST_MAPPINGS.load(Relaxed) / 2
        && limit.is_none_or(|limit| bytes + len as u64 <= limit / 16);
    fits.then_some(()).ok_or(Errno::NOMEM)
}

/// `sign` is 1 or -1.
fn count_mapping(len: usize, sign: i64) {
    for (total, amount) in MAPPED.get().iter().zip([1, len as i64]) {
        total.fetch_add((sign * amount) as u64, Relaxed);
    }
}

/// Whether a file may grow to `len`. Past RLIMIT_FSIZE the kernel kills with SIGXFSZ.
pub fn file_size_allowed(len: u64) -> bool {
    let limit = getrlimit(Resource::Fsize).current;
    limit.is_none_or(|limit| len <= limit)
}

/// Makes zeroed memory of a fixed size, for [`Mapping::sealed`].
pub fn create_sealed(name: &str, len: usize) -> Result<PrivateFd> {
    if !file_size_allowed(len as u64) {
        return Err(Errno::FBIG);
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = PrivateFd::open(|| rustix::fs::memfd_create(name, flags))?;
    file.with(|fd| {
        rustix::fs::ftruncate(fd, len as u64)?;
        rustix::fs::fcntl_add_seals(fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
    })?;
    Ok(file)
}
