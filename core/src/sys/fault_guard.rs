//! Memory that may fault: the program's buffers, and a stats file that somebody has truncated.
//!
//! Once armed, a relay stands before the program's action for SIGSEGV and SIGBUS. It makes our own
//! guarded accesses fail, and passes every other fault on.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{SIG_DFL, SIG_IGN, sigaction, siginfo_t};
use rustix::mm::{MapFlags, ProtFlags};

use super::atomic_ref::AtomicRef;
use super::fork_guard;
use super::hook_guard::{Thread, is_vfork_child};
use super::mapping::{Mapping, PAGE};
use super::per_process::{Incarnation, PerProcess};
use super::signal::{self, Handler, SignalSet};

pub const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
pub(super) const MASK: SignalSet = signal::bit(libc::SIGSEGV) | signal::bit(libc::SIGBUS);

static IS_ARMED: AtomicBool = AtomicBool::new(false);
/// The program's handler and flags for each of [`SIGNALS`].
static ACTIONS: [(AtomicUsize, AtomicI32); 2] =
    [const { (AtomicUsize::new(0), AtomicI32::new(0)) }; 2];
/// Calls under way that start a program while one of [`SIGNALS`] is ignored.
static SPAWNS: PerProcess<AtomicUsize> = PerProcess::new();
static EXPENDABLE: AtomicRef<Expendable> = AtomicRef::none();

/// The place of a mapping whose pages may be replaced by zeros.
pub struct Expendable {
    start: AtomicUsize,
    /// It is 0 while the entry is free.
    end: AtomicUsize,
    owner: Incarnation,
    next: Option<&'static Self>,
}

// glibc's memcpy calls nothing and leaves the stack alone, so its return address is on top.
std::arch::global_asm!(
    ".pushsection .text.sockaccel_guarded, \"ax\", @progbits",
    ".irp name, copy, copied, copy_failed, read, write, touch_failed",
    ".globl sockaccel_\\name",
    ".hidden sockaccel_\\name",
    ".endr",
    "sockaccel_copy:",
    ".cfi_startproc",
    "push 1",
    ".cfi_adjust_cfa_offset 8",
    "call [rip + memcpy@GOTPCREL]",
    "sockaccel_copied:",
    "pop rax",
    ".cfi_adjust_cfa_offset -8",
    "ret",
    "sockaccel_copy_failed:",
    "xor eax, eax",
    "ret",
    "sockaccel_write:",
    "or byte ptr [rdi], 0",
    "or byte ptr [rsi], 0",
    "mov al, 1",
    "ret",
    "sockaccel_read:",
    "mov al, [rdi]",
    "mov al, [rsi]",
    "mov al, 1",
    "ret",
    "sockaccel_touch_failed:",
    "xor eax, eax",
    "ret",
    ".cfi_endproc",
    ".popsection",
);

unsafe extern "C" {
    /// memcpy, which says whether it got to the end.
    pub(super) fn sockaccel_copy(target: *mut u8, source: *const u8, len: usize) -> bool;
    fn sockaccel_copied();
    fn sockaccel_copy_failed();
    fn sockaccel_write(first: *const u8, second: *const u8) -> bool;
    fn sockaccel_read(first: *const u8, second: *const u8) -> bool;
    fn sockaccel_touch_failed();
    /// libc's name for sigaction that nobody wraps.
    fn __sigaction(signal: c_int, new: *const sigaction, old: *mut sigaction) -> c_int;
}

type Touch = unsafe extern "C" fn(*const u8, *const u8) -> bool;

/// # Safety
/// `touch` must be safe for every address in the range.
#[inline(always)]
unsafe fn touch_pages(start: *const u8, len: usize, touch: Touch) -> bool {
    #[inline(never)]
    unsafe fn between(start: *const u8, len: usize, touch: Touch) -> bool {
        // SAFETY: as for the caller.
        (PAGE..len)
            .step_by(PAGE)
            .all(|at| unsafe { touch(start.wrapping_add(at), start) })
    }
    make_ready();
    let last = start.wrapping_add(len.wrapping_sub(1));
    // SAFETY: the caller vouches for the range.
    len == 0
        || !start.is_null()
            && unsafe { touch(start, last) && (len <= PAGE || between(start, len, touch)) }
}

/// Whether `count` values of the program's can be read. Call it only once armed.
#[inline(always)]
pub fn can_read<T>(start: *const T, count: usize) -> bool {
    // SAFETY: a fault is caught, and the bytes are not used.
    unsafe {
        touch_pages(
            start.cast(),
            count.saturating_mul(size_of::<T>()),
            sockaccel_read,
        )
    }
}

/// The same for writing.
///
/// # Safety
/// No other thread may be changing them.
#[inline(always)]
pub unsafe fn can_write<T>(start: *mut T, count: usize) -> bool {
    // SAFETY: a fault is caught, and the bytes keep their values.
    unsafe {
        touch_pages(
            start.cast(),
            count.saturating_mul(size_of::<T>()),
            sockaccel_write,
        )
    }
}

impl Expendable {
    /// Lets a mapping go on as private memory if its file is cut short.
    pub fn enter(mapping: &Mapping) -> &'static Self {
        static ENTERING: PerProcess<Mutex<()>> = PerProcess::new();
        let _alone = super::lock(ENTERING.get());
        let free = Self::all().find(|it| it.end.load(Acquire) == 0);
        let entry = free.unwrap_or_else(|| {
            let new = Box::leak(Box::new(Self {
                start: AtomicUsize::new(0),
                end: AtomicUsize::new(0),
                owner: Incarnation::current(),
                next: Self::all().next(),
            }));
            EXPENDABLE.set(Some(new));
            new
        });
        let start = mapping.start().addr().get();
        entry.start.store(start, Release);
        entry.end.store(start + mapping.size(), Release);
        entry
    }

    /// Called before the mapping goes.
    pub fn leave(&self) {
        self.end.store(0, Release);
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        let first = EXPENDABLE.get().filter(|it| it.owner.is_current());
        std::iter::successors(first, |it| it.next)
    }

    fn contains(&self, address: usize) -> bool {
        address < self.end.load(Acquire) && address >= self.start.load(Acquire)
    }
}

pub fn arm() {
    IS_ARMED.store(true, Release);
    SIGNALS.into_iter().for_each(intercept);
}

/// Whether this thread would survive a fault in a guarded access.
#[inline(always)]
pub fn is_ready() -> bool {
    Thread::current().takes_faults.load(Relaxed)
}

/// A fault kills a thread that blocks its signal, and many threads begin by blocking all.
#[inline(always)]
pub fn make_ready() {
    #[cold]
    fn unblock() {
        if !fork_guard::must_pass_through() && !is_vfork_child() {
            resume();
            // One that has been sent is waiting for the program.
            signal::change_mask(libc::SIG_UNBLOCK, MASK & !signal::pending());
            Thread::current().takes_faults.store(true, Relaxed);
        }
    }
    if !is_ready() && IS_ARMED.load(Relaxed) {
        unblock();
    }
}

/// Whether this change of the signal mask, whose `signals` may be unreadable, calls for [`doubt`].
#[inline]
pub fn is_blocked_by(how: c_int, signals: impl FnOnce() -> Option<SignalSet>) -> bool {
    is_ready()
        && !Thread::current().inside.load(Relaxed)
        && how != libc::SIG_UNBLOCK
        && signals().is_some_and(|signals| signals & MASK != 0)
}

/// Leaves it to the thread's next call to [`make_ready`] again.
pub fn doubt() {
    Thread::current().takes_faults.store(false, Relaxed);
}

/// Makes a call that starts a program, which inherits SIG_IGN but no handler.
pub fn aside<T>(call: impl FnOnce() -> T) -> T {
    /// It also ends when the thread is cancelled.
    struct Spawn;
    impl Drop for Spawn {
        fn drop(&mut self) {
            SPAWNS.get().fetch_sub(1, AcqRel);
            resume();
        }
    }
    // A vfork child has actions of its own, and may never count down.
    let _spawn = (ignored().next().is_some() && !is_vfork_child()).then(|| {
        SPAWNS.get().fetch_add(1, AcqRel);
        Spawn
    });
    step_aside();
    call()
}

/// Puts the relay back, unless a program is being started.
pub fn resume() {
    (ignored().filter(|_| SPAWNS.get().load(Acquire) == 0)).for_each(intercept);
}

/// The same before a call whose return we will not see. The thread's next guarded access resumes.
pub fn step_aside() {
    for signal in ignored() {
        // SAFETY: zeros are a valid action.
        unsafe {
            let action = sigaction {
                sa_sigaction: SIG_IGN,
                ..mem::zeroed()
            };
            __sigaction(signal, &action, ptr::null_mut());
        }
        doubt();
    }
}

/// Those of [`SIGNALS`] that the program ignores.
fn ignored() -> impl Iterator<Item = c_int> {
    let is_ignored = |(handler, _): &(AtomicUsize, _)| handler.load(Acquire) == SIG_IGN;
    SIGNALS
        .into_iter()
        .filter(move |&signal| stored(signal).is_some_and(is_ignored))
}

fn stored(signal: c_int) -> Option<&'static (AtomicUsize, AtomicI32)> {
    Some(&ACTIONS[SIGNALS.iter().position(|&it| it == signal)?])
}

/// Puts the relay in front of the action that the program has just installed.
pub fn intercept(signal: c_int) {
    let Some((handler, flags)) =
        stored(signal).filter(|_| IS_ARMED.load(Acquire) && !is_vfork_child())
    else {
        return;
    };
    // SAFETY: zeros are a valid action, and the relay is of the kind that the flags announce.
    unsafe {
        let mut action: sigaction = mem::zeroed();
        if __sigaction(signal, ptr::null(), &mut action) != 0
            || action.sa_sigaction == relay_address()
        {
            return;
        }
        handler.store(action.sa_sigaction, Release);
        flags.store(action.sa_flags, Release);
        if [SIG_DFL, SIG_IGN].contains(&action.sa_sigaction) {
            action.sa_flags = libc::SA_ONSTACK | libc::SA_RESTART;
        }
        action.sa_flags = action.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
        action.sa_sigaction = relay_address();
        __sigaction(signal, &action, ptr::null_mut());
    }
}

/// The program's handler and flags, if the kernel has `reported` the relay in their place.
pub fn disguise(signal: c_int, reported: usize) -> Option<(usize, c_int)> {
    let (handler, flags) = stored(signal).filter(|_| reported == relay_address())?;
    Some((handler.load(Acquire), flags.load(Acquire)))
}

fn relay_address() -> usize {
    relay as Handler as usize
}

/// # Safety
/// The arguments must be the kernel's, for one of [`SIGNALS`].
unsafe extern "C-unwind" fn relay(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: they are the kernel's, and the program gave its handler for this signal.
    unsafe {
        let is_sent = (*info).si_code <= 0;
        let address = (*info).si_addr().addr();
        if !is_sent && (fail_access(&mut *context.cast(), address) || replace_page(address)) {
            return;
        }
        let Some((handler, flags)) = stored(signal) else {
            return;
        };
        match handler.load(Acquire) {
            SIG_IGN if is_sent => {}
            // A fault comes again when we return.
            SIG_DFL | SIG_IGN => {
                __sigaction(signal, &mem::zeroed(), ptr::null_mut());
                if is_sent {
                    signal::raise(signal);
                }
            }
            address => {
                if flags.load(Relaxed) & libc::SA_RESETHAND != 0 {
                    handler.store(SIG_DFL, Release);
                }
                mem::transmute::<usize, Handler>(address)(signal, info, context);
            }
        }
    }
}

/// Makes a guarded access return false, and says whether the fault was in one.
fn fail_access(context: &mut libc::ucontext_t, bad: usize) -> bool {
    let address = |label: unsafe extern "C" fn()| label as usize as i64;
    let registers = &mut context.uc_mcontext.gregs;
    let [at, stack] = [libc::REG_RIP, libc::REG_RSP].map(|register| register as usize);
    let touches = sockaccel_write as *const () as usize as i64..address(sockaccel_touch_failed);
    let may_be_overflow = bad.abs_diff(registers[stack] as usize) < PAGE;
    // SAFETY: the stack is whole, since a hook's frames are probed page by page.
    let caller = || unsafe { *ptr::with_exposed_provenance::<i64>(registers[stack] as usize) };
    if touches.contains(&registers[at]) {
        registers[at] = touches.end;
    } else if Thread::current().inside.load(Relaxed)
        && !may_be_overflow
        && caller() == address(sockaccel_copied)
    {
        (registers[at], registers[stack]) = (address(sockaccel_copy_failed), registers[stack] + 16);
    } else {
        return false;
    }
    true
}

fn replace_page(address: usize) -> bool {
    let page = ptr::with_exposed_provenance_mut(address / PAGE * PAGE);
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::FIXED,
    );
    Expendable::all().any(|it| it.contains(address))
        // SAFETY: the page is ours, and holds only counters or captured bytes.
        && unsafe { rustix::mm::mmap_anonymous(page, PAGE, access, flags) }.is_ok()
}
