//! Stands between the kernel and the program's signal handlers, to keep them out of a
//! [`super::hook_guard::HookGuard`].

use std::ffi::{c_int, c_void};
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general::{__kernel_sighandler_t, kernel_sigaction};

use super::hook_guard::{Thread, errno, is_vfork_child, set_errno};
use super::raw::{input, output, syscall};
use super::{Errno, Result};

/// Signal `n` is bit `n - 1`.
pub type SignalSet = u64;

pub(super) type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// These report on the instruction that is running, so their handlers cannot wait.
const FAULTS: [c_int; 6] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
];

static HANDLERS: [AtomicUsize; 65] = [const { AtomicUsize::new(0) }; _];

#[repr(transparent)]
struct Action(kernel_sigaction);

impl Action {
    fn of(signal: c_int) -> Self {
        // SAFETY: zeros are the default action.
        let mut action: Self = unsafe { std::mem::zeroed() };
        let arguments = [signal as usize, 0, output(&mut action), 8];
        // SAFETY: `action` has the kernel's layout.
        let _ = unsafe { syscall(libc::SYS_rt_sigaction, arguments) };
        action
    }

    fn handler(&self) -> usize {
        self.0
            .sa_handler_kernel
            .map_or(libc::SIG_DFL, |handler| handler as usize)
    }

    fn has(&self, flag: c_int) -> bool {
        self.0.sa_flags & u64::from(flag as u32) != 0
    }

    fn install_relay(mut self, signal: c_int) {
        let relay = relay_for(self.has(libc::SA_SIGINFO));
        // SAFETY: it is a function, of the kind that the flags announce.
        self.0.sa_handler_kernel =
            unsafe { std::mem::transmute::<usize, __kernel_sighandler_t>(relay) };
        let arguments = [signal as usize, input(&self), 0, 8];
        // SAFETY: it has the kernel's layout, and the restorer is the one that libc chose.
        let _ = unsafe { syscall(libc::SYS_rt_sigaction, arguments) };
    }
}

fn relay_for(wants_info: bool) -> usize {
    let chosen: Handler = if wants_info { relay } else { plain_relay };
    chosen as usize
}

fn is_relay(handler: usize) -> bool {
    handler == relay_for(true) || handler == relay_for(false)
}

pub(super) const fn bit(signal: c_int) -> SignalSet {
    1 << (signal - 1)
}

/// The handler that the program last gave for a signal.
#[derive(Clone, Copy)]
pub struct ProgramHandler(usize);

impl ProgramHandler {
    pub fn of(signal: c_int) -> Self {
        let stored = HANDLERS.get(signal as usize);
        Self(stored.map_or(0, |stored| stored.load(Acquire)))
    }

    /// What to tell the program, where the kernel reported the handler `reported`.
    pub fn disguise(self, reported: usize) -> usize {
        match is_relay(reported) {
            true => self.0,
            false => reported,
        }
    }
}

/// Records the program's `handler`, and gives what to install in its place, if it needs the relay.
pub fn stand_in(signal: c_int, handler: usize, wants_info: bool) -> Option<usize> {
    const SIG_HOLD: usize = 2;
    let stored = HANDLERS.get(signal as usize)?;
    let is_special = [libc::SIG_DFL, libc::SIG_IGN, SIG_HOLD, libc::SIG_ERR].contains(&handler);
    if is_special || is_relay(handler) || FAULTS.contains(&signal) || is_vfork_child() {
        return None;
    }
    stored.store(handler, Release);
    Some(relay_for(wants_info))
}

/// Puts the relay in front of the handler that the program has just installed, if it is not there.
pub fn intercept(signal: c_int) {
    let action = Action::of(signal);
    if stand_in(signal, action.handler(), action.has(libc::SA_SIGINFO)).is_some() {
        action.install_relay(signal);
    }
}

/// The relay of an action without SA_SIGINFO, for which the kernel passes a context but no siginfo.
///
/// # Safety
/// `context` must be the kernel's, for this signal.
unsafe extern "C-unwind" fn plain_relay(
    signal: c_int,
    _: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: zeros are a valid siginfo: that of a kill.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    info.si_signo = signal;
    // SAFETY: the context is the kernel's.
    unsafe { relay(signal, &mut info, context) }
}

/// # Safety
/// `info` must be filled in, and `context` be the kernel's, for a signal that [`stand_in`] has taken.
unsafe extern "C-unwind" fn relay(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let thread = Thread::current();
    // SAFETY: the ucontext is the kernel's, and the siginfo is filled in.
    if thread.inside.load(Relaxed) && unsafe { hold_back(thread, signal, info, context.cast()) } {
        return;
    }
    // Signals that the interrupted hook was about to release are not this handler's business.
    let held_back = thread.held_back.swap(0, Relaxed);
    let outer = thread.handling.swap(signal, Relaxed);
    let open = thread.open_handlers.fetch_add(1, Relaxed);
    let highest = thread.highest_handler.fetch_max(stack_position(), Relaxed);
    // The handler has a mask of its own.
    let takes_faults = thread.takes_faults.swap(false, Relaxed);
    let address = ProgramHandler::of(signal).0;
    // SAFETY: the program gave this function for this signal, and the kernel too passes all three
    // arguments to either kind of handler.
    unsafe { mem::transmute::<usize, Handler>(address)(signal, info, context) };
    thread.takes_faults.store(takes_faults, Relaxed);
    thread.highest_handler.store(highest, Relaxed);
    thread.open_handlers.store(open, Relaxed);
    thread.handling.store(outer, Relaxed);
    thread.held_back.store(held_back, Relaxed);
}

/// Blocks the signal past the relay's return and queues it again. Fails if the queue is full.
///
/// # Safety
/// As for [`relay`].
unsafe fn hold_back(
    thread: &Thread,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut libc::ucontext_t,
) -> bool {
    let saved_errno = errno();
    change_mask(libc::SIG_BLOCK, bit(signal));
    set_errno(saved_errno);
    let process = rustix::process::getpid().as_raw_pid() as usize;
    let task = rustix::thread::gettid().as_raw_pid() as usize;
    let arguments = [process, task, signal as usize, info as usize];
    // SAFETY: `info` is filled in.
    if unsafe { syscall(libc::SYS_rt_tgsigqueueinfo, arguments) }.is_err() {
        return false;
    }
    // SAFETY: the context is the kernel's, and its mask starts with the kernel's 64 bits.
    unsafe { *(&raw mut (*context).uc_sigmask).cast::<SignalSet>() |= bit(signal) };
    let action = Action::of(signal);
    match action.has(libc::SA_RESTART) {
        true => thread.without_restart.fetch_and(!bit(signal), Relaxed),
        false => thread.without_restart.fetch_or(bit(signal), Relaxed),
    };
    if action.has(libc::SA_RESETHAND) && action.handler() == libc::SIG_DFL {
        action.install_relay(signal);
    }
    thread.held_back.fetch_or(bit(signal), Relaxed);
    for part in &thread.sleep_limit {
        part.store(0, Relaxed);
    }
    true
}

/// Whether the caller is a signal handler, as far as can be told. A jump out of one leaves
/// `handling` set, but unblocks the signal.
pub fn is_in_handler() -> bool {
    let signal = Thread::current().handling.load(Relaxed);
    signal != 0 && change_mask(libc::SIG_BLOCK, 0) & bit(signal) != 0
}

#[inline(always)]
pub(super) fn stack_position() -> usize {
    let on_the_stack = 0u8;
    std::ptr::from_ref(std::hint::black_box(&on_the_stack)).addr()
}

/// Who made a call: a thread, between two of its signal handlers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    thread: usize,
    open_handlers: usize,
}

impl Caller {
    #[inline]
    pub fn current() -> Self {
        let thread = Thread::current();
        Self {
            thread: std::ptr::from_ref(thread).addr(),
            open_handlers: thread.open_handlers.load(Relaxed),
        }
    }

    /// Whether it is this thread, and a handler that interrupted the call has certainly jumped
    /// away. Code that runs inside a handler is below that handler's frame, on whichever stack.
    pub fn was_left_by_jump(self) -> bool {
        let (now, thread) = (Self::current(), Thread::current());
        self.thread == now.thread
            && self.open_handlers < now.open_handlers
            && thread.on_program_stack(stack_position()) > thread.highest_handler.load(Relaxed)
    }
}

/// Changes the thread's signal mask and returns the old one.
pub fn change_mask(how: c_int, signals: SignalSet) -> SignalSet {
    type LibcSet = [SignalSet; 16];
    // A handler that this releases may unwind, by pthread_exit or a C++ exception.
    unsafe extern "C-unwind" {
        fn pthread_sigmask(how: c_int, new: *const LibcSet, old: *mut LibcSet) -> c_int;
    }
    let (mut new, mut old) = ([0; _], [0; _]);
    new[0] = signals;
    // SAFETY: both have the size of libc's sigset_t.
    unsafe { pthread_sigmask(how, &new, &mut old) };
    old[0]
}

/// The blocked signals that are waiting for this thread.
pub(super) fn pending() -> SignalSet {
    let mut signals: SignalSet = 0;
    // SAFETY: the kernel writes one set of its own size.
    let _ = unsafe { syscall(libc::SYS_rt_sigpending, [output(&mut signals), 8]) };
    signals
}

/// As the kernel does for a send that fails with EPIPE.
pub fn raise_broken_pipe() {
    raise(libc::SIGPIPE);
}

pub(super) fn raise(signal: c_int) {
    let process = rustix::process::getpid().as_raw_pid() as usize;
    let task = rustix::thread::gettid().as_raw_pid() as usize;
    // SAFETY: it takes only numbers.
    let _ = unsafe { syscall(libc::SYS_tgkill, [process, task, signal as usize]) };
}

/// A write of our own, which must not kill the program if its reader has gone or its file is too long.
pub fn write_without_signal(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize> {
    const BOTH: SignalSet = bit(libc::SIGPIPE) | bit(libc::SIGXFSZ);
    let blocked = change_mask(libc::SIG_BLOCK, BOTH);
    let programs_own = if blocked & BOTH != 0 { pending() } else { 0 };
    let written = rustix::io::write(file, bytes);
    let raised = match written {
        Err(Errno::PIPE) => bit(libc::SIGPIPE),
        Err(Errno::FBIG) => bit(libc::SIGXFSZ),
        _ => 0,
    } & !programs_own;
    if raised != 0 {
        let no_time = [0u64; 2];
        // SAFETY: the kernel reads one set of its own size, and a timespec.
        let _ = unsafe {
            syscall(
                libc::SYS_rt_sigtimedwait,
                [input(&raised), 0, input(&no_time), 8],
            )
        };
    }
    change_mask(libc::SIG_UNBLOCK, BOTH & !blocked);
    written
}
