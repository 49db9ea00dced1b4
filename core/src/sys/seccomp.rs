//! Whether a seccomp filter lets us work. A filter cannot be read back, so a child tries our calls.

pub mod survey;

use std::ffi::c_long;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};

use libc::*;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::DumpableBehavior;

use super::Errno;
use super::mapping::PAGE;
use super::raw::syscall;
use super::signal::{self, SignalSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Allowance {
    Nothing,
    /// The calls of the local ring.
    Local,
    Everything,
}

/// No call does anything with it, as a descriptor, an address, a length or flags.
const BAD: usize = usize::MAX - 0xfff;

/// Their numbers, and their names in one string, which costs the loader no relocations.
type Calls = (&'static [c_long], &'static str);

macro_rules! calls {
    ($($name:ident,)*) => { (&[$($name),*], concat!($(stringify!($name), " "),*)) };
}

/// A flow that is on a ring could not be given back without these.
#[rustfmt::skip]
const NEEDED: Calls = calls![
    SYS_close, SYS_fcntl, SYS_fstat, SYS_ioctl, SYS_poll, SYS_ppoll, SYS_epoll_ctl, SYS_epoll_wait,
    SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername, SYS_connect,
    SYS_shutdown, SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg, SYS_mmap, SYS_munmap,
    SYS_mprotect, SYS_madvise, SYS_clock_nanosleep, SYS_nanosleep, SYS_rt_sigaction,
    SYS_rt_sigprocmask, SYS_getpid, SYS_gettid, SYS_sched_yield, SYS_lseek, SYS_pread64,
];
/// A filter may make these fail, which only keeps flows on the kernel.
#[rustfmt::skip]
const TRIED: Calls = calls![
    SYS_open, SYS_openat, SYS_read, SYS_write, SYS_preadv2, SYS_stat, SYS_newfstatat, SYS_fstatfs,
    SYS_getdents64, SYS_mkdir, SYS_mkdirat, SYS_chmod, SYS_fchmod, SYS_unlink, SYS_unlinkat, SYS_flock,
    SYS_fallocate, SYS_ftruncate, SYS_memfd_create, SYS_mremap, SYS_munlock, SYS_socketpair,
    SYS_bind, SYS_listen, SYS_accept4, SYS_epoll_create1, SYS_eventfd2, SYS_getrandom,
    SYS_prlimit64, SYS_getrusage, SYS_geteuid, SYS_clone3, SYS_set_robust_list, SYS_rseq,
    SYS_rt_sigpending, SYS_tgkill, SYS_rt_tgsigqueueinfo, SYS_waitid, SYS_clock_gettime,
];
/// Without these there is no device, and our thread is not placed.
const TRIED_BY_DEVICES: Calls = calls![
    SYS_bpf,
    SYS_sendmmsg,
    SYS_capget,
    SYS_readlink,
    SYS_readlinkat,
    SYS_statx,
    SYS_sched_setaffinity,
    SYS_sched_getaffinity,
    SYS_sched_getscheduler,
    SYS_sched_setscheduler,
    SYS_mlock2,
];

static IS_RESTRICTED: AtomicBool = AtomicBool::new(false);
/// A filter may kill for a new process.
static IS_CLONE_FATAL: AtomicBool = AtomicBool::new(false);

/// Called when a filter has left only [`Allowance::Local`].
pub fn restrict() {
    IS_RESTRICTED.store(true, SeqCst);
}

pub fn is_restricted() -> bool {
    IS_RESTRICTED.load(SeqCst)
}

/// Whether the calling thread has a filter. It makes only calls that the loader has made, if it can.
pub fn is_filtered() -> bool {
    // SAFETY: it only asks.
    let ask = || unsafe { syscall(SYS_prctl, [PR_GET_SECCOMP as usize]) } != Ok(0);
    shows_filter().unwrap_or_else(ask)
}

/// The same, with no other calls than the loader's. It needs /proc.
pub fn shows_filter() -> Option<bool> {
    let mut status = [0; 2 * PAGE];
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let read = rustix::fs::openat(CWD, c"/proc/thread-self/status", flags, Mode::empty()).and_then(
        |file| {
            let len = rustix::io::read(&file, &mut status);
            super::private_fd::close_quietly(file);
            len
        },
    );
    let mut lines = status[..read.unwrap_or(0)].split(|&byte| byte == b'\n');
    let mode = lines.find_map(|line| line.strip_prefix(b"Seccomp:\t"))?;
    Some(mode != b"0")
}

/// What is left once `install` has run, which it does in a child. It has to make one system call
/// at most, and say whether that succeeded. Gives `None` if it did not.
pub fn try_out(wanted: Allowance, install: impl FnOnce() -> bool) -> Option<Allowance> {
    const NOT_INSTALLED: u8 = u8::MAX;
    if !may_start_process() {
        return Some(Allowance::Nothing);
    }
    let (access, null) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
    // SAFETY: the kernel picks an unused address.
    let Ok(page) = (unsafe { rustix::mm::mmap_anonymous(null, PAGE, access, MapFlags::SHARED) })
    else {
        return Some(Allowance::Nothing);
    };
    // SAFETY: the page is zeroed, and stays until the end.
    let [reached, may_reap, may_clone] = unsafe { &*page.cast::<[AtomicU8; 3]>() };
    // A trap then kills the child, and runs no handler of the program's.
    let usual_mask = signal::change_mask(SIG_BLOCK, SignalSet::MAX);
    // With no exit signal, the program's own waits do not see it.
    // SAFETY: the child has a copy of our memory, and makes nothing but system calls.
    let child = unsafe { syscall(SYS_clone, [CLONE_VFORK as usize]) };
    if child == Ok(0) {
        may_reap.store(survives(SYS_wait4, &[]).into(), SeqCst);
        let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        match install() {
            false => reached.store(NOT_INSTALLED, SeqCst),
            true if allows(Allowance::Local) => {
                reached.store(Allowance::Local as u8, SeqCst);
                // Without CLONE_VM the kernel refuses it.
                may_clone.store(
                    survives(SYS_clone, &[CLONE_VFORK | CLONE_SIGHAND]).into(),
                    SeqCst,
                );
                if wanted == Allowance::Everything && allows(Allowance::Everything) {
                    reached.store(Allowance::Everything as u8, SeqCst);
                }
            }
            true => {}
        }
        // SAFETY: it ends only the child, by a crash if the filter refuses the call.
        unsafe {
            let _ = syscall(SYS_exit_group, [0]);
            std::arch::asm!("ud2", options(noreturn));
        }
    }
    if let (Ok(child), 1) = (child, may_reap.load(SeqCst)) {
        // SAFETY: it asks for no status.
        let _ = unsafe { syscall(SYS_wait4, [child, 0, __WCLONE as usize]) };
    }
    signal::change_mask(SIG_SETMASK, usual_mask);
    let all = [Allowance::Nothing, Allowance::Local, Allowance::Everything];
    let allowance = all.get(usize::from(reached.load(SeqCst))).copied();
    IS_CLONE_FATAL.fetch_or(allowance.is_some() && may_clone.load(SeqCst) == 0, SeqCst);
    // SAFETY: nothing refers to it any more.
    let _ = unsafe { rustix::mm::munmap(page, PAGE) };
    allowance
}

/// Whether a short-lived child would do no harm.
pub fn may_start_process() -> bool {
    !IS_CLONE_FATAL.load(SeqCst) && !may_child_be_init()
}

/// After unshare(CLONE_NEWPID), the end of the first child is the end of the namespace.
fn may_child_be_init() -> bool {
    let inode = |path| rustix::fs::statat(CWD, path, AtFlags::empty()).map(|it| it.st_ino);
    inode(c"/proc/thread-self/ns/pid_for_children") != inode(c"/proc/thread-self/ns/pid")
}

fn attempt(number: c_long, first: &[c_int]) -> Result<usize, Errno> {
    let arguments: [usize; 6] =
        std::array::from_fn(|index| first.get(index).map_or(BAD, |&it| it as usize));
    // SAFETY: each call that is tried only asks, or else refuses these arguments.
    unsafe { syscall(number, arguments) }
}

fn survives(number: c_long, first: &[c_int]) -> bool {
    let _ = attempt(number, first);
    true
}

/// A call that we make.
#[derive(Clone, Copy)]
pub struct Call {
    /// A system call's, or a socket family's.
    pub name: &'static str,
    /// The least allowance that has it.
    pub allowance: Allowance,
    may_fail: bool,
    number: c_long,
    first: &'static [c_int],
}

fn calls() -> impl Iterator<Item = Call> {
    use Allowance::{Everything, Local};
    // Without CLONE_SIGHAND the kernel refuses it.
    const THREAD: c_int = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_THREAD;
    #[rustfmt::skip]
    let with_arguments: [(_, _, _, _, &[c_int]); _] = [
        (Local, false, "futex", SYS_futex, &[0, FUTEX_WAKE | FUTEX_PRIVATE_FLAG, 0]),
        (Local, true, "AF_UNIX", SYS_socket, &[AF_UNIX]),
        (Local, true, "AF_NETLINK", SYS_socket, &[AF_NETLINK]),
        (Local, true, "AF_INET", SYS_socket, &[AF_INET]),
        (Local, true, "AF_INET6", SYS_socket, &[AF_INET6]),
        (Local, true, "clone", SYS_clone, &[THREAD]),
        (Local, true, "prctl", SYS_prctl, &[PR_SET_NAME]),
        (Local, true, "kill", SYS_kill, &[c_int::MAX, 0]),
        (Local, true, "wait4", SYS_wait4, &[]),
        (Everything, true, "prctl", SYS_prctl, &[PR_GET_CHILD_SUBREAPER, 0]),
        (Everything, true, "prctl", SYS_prctl, &[PR_SET_CHILD_SUBREAPER, 0]),
        (Everything, true, "AF_XDP", SYS_socket, &[AF_XDP]),
        (Everything, true, "AF_PACKET", SYS_socket, &[AF_PACKET]),
    ];
    let lists = [
        (Local, false, NEEDED),
        (Local, true, TRIED),
        (Everything, true, TRIED_BY_DEVICES),
    ];
    let plain = lists
        .into_iter()
        .flat_map(|(allowance, may_fail, (numbers, names))| {
            let names = names.split(' ').map(|name| name.trim_start_matches("SYS_"));
            names
                .zip(numbers)
                .map(move |(name, &number)| (allowance, may_fail, name, number, &[][..]))
        });
    plain
        .chain(with_arguments)
        .map(|(allowance, may_fail, name, number, first)| Call {
            name,
            allowance,
            may_fail,
            number,
            first,
        })
}

impl Call {
    /// The kernel itself finds fault with the arguments before it gives any of these errors.
    fn is_refused(self) -> bool {
        matches!(
            attempt(self.number, self.first),
            Err(Errno::PERM | Errno::NOSYS | Errno::ACCESS | Errno::AFNOSUPPORT)
        )
    }
}

/// Tries the calls that `allowance` adds. A filter that kills for one ends the process.
fn allows(allowance: Allowance) -> bool {
    let mut added = calls().filter(|call| call.allowance == allowance);
    added.all(|call| !call.is_refused() || call.may_fail)
}
