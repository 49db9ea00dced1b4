//! The stretch of a hook during which the thread may hold our locks.
//!
//! The program's signal handlers never run inside it: they could call a hook or jump away.
//! [`super::signal`] holds such a signal back, waits notice that and end, and the handler runs as
//! the thread leaves.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, compiler_fence};
use std::time::Duration;

use super::fork_guard;
use super::signal::{self, SignalSet};
use super::thread_variable::thread_variable;

/// With its guard page. The deepest calls are a verbs provider's, and an unwinder's.
pub(super) const SIDE_STACK_BYTES: usize = if cfg!(debug_assertions) {
    512 << 10
} else {
    128 << 10
};

/// Atomic only because the thread's own signal handlers change it.
pub(super) struct Thread {
    pub inside: AtomicBool,
    /// Signals that are blocked and queued again until the thread leaves.
    pub held_back: AtomicU64,
    /// The signals whose handlers lacked SA_RESTART when they were last held back.
    pub without_restart: AtomicU64,
    /// The signal whose handler is running, or was left by a jump.
    pub handling: AtomicI32,
    /// How many handlers are running or were left by a jump, and the highest of their frames.
    pub open_handlers: AtomicUsize,
    pub highest_handler: AtomicUsize,
    /// The timespec of a sleep. Holding a signal back zeroes it, so that a signal just before the
    /// system call still ends the sleep.
    pub sleep_limit: [AtomicU64; 2],
    /// An allocation has to fail rather than come from the reserve.
    pub spares_reserve: AtomicBool,
    /// The top of its [`super::side_stack`], or 0.
    pub side_stack: AtomicUsize,
    /// Where it has left the program's stack for that, the last time.
    pub left_stack_at: AtomicUsize,
    /// It is known not to block SIGSEGV and SIGBUS.
    pub takes_faults: AtomicBool,
    pub is_service: AtomicBool,
    /// The pid that called vfork on this thread, until that process is seen running again.
    vfork_parent: AtomicI32,
    /// Those that were open then. A further handler may be running just before the vfork.
    handlers_at_vfork: AtomicUsize,
    cancelled_asynchronously: AtomicBool,
}

thread_variable!(sockaccel_thread: Thread);

/// Whether this is the service thread.
pub fn is_service() -> bool {
    Thread::current().is_service.load(Relaxed)
}

impl Thread {
    /// The place on the program's stack that `here` stands for.
    pub fn on_program_stack(&self, here: usize) -> usize {
        match self.side_stack.load(Relaxed).wrapping_sub(here) {
            ..SIDE_STACK_BYTES => self.left_stack_at.load(Relaxed),
            _ => here,
        }
    }

    #[inline]
    pub fn current() -> &'static Self {
        // SAFETY: zeros are a valid `Thread`, and the reference never leaves this thread.
        unsafe { &*sockaccel_thread() }
    }

    #[inline]
    fn is_vfork_child(&self) -> bool {
        let parent = self.vfork_parent.load(Relaxed);
        if parent == 0 {
            return false;
        }
        let is_child = parent != rustix::process::getpid().as_raw_pid();
        if !is_child && self.open_handlers.load(Relaxed) <= self.handlers_at_vfork.load(Relaxed) {
            self.vfork_parent.store(0, Relaxed);
        }
        is_child
    }
}

/// Whether the caller shares our memory with its parent, but not its descriptors.
pub fn is_vfork_child() -> bool {
    Thread::current().is_vfork_child()
}

/// Remembers the cancellation type that the program chooses for this thread.
#[inline(always)]
pub fn note_cancel_type(is_asynchronous: bool) {
    let thread = Thread::current();
    if !thread.inside.load(Relaxed) {
        thread
            .cancelled_asynchronously
            .store(is_asynchronous, Relaxed);
    }
}

#[inline(always)]
pub fn is_cancelled_asynchronously() -> bool {
    Thread::current().cancelled_asynchronously.load(Relaxed)
}

/// Whether this thread holds a [`HookGuard`], and so perhaps a lock.
pub fn is_inside() -> bool {
    Thread::current().inside.load(Relaxed)
}

/// Proof that the thread is inside. Leaving restores errno.
pub struct HookGuard {
    thread: &'static Thread,
    /// Where it is, and what it was.
    errno: (*mut c_int, c_int),
    /// The program's signal mask, while a wait runs under another.
    usual_mask: Cell<Option<SignalSet>>,
}

impl HookGuard {
    /// Gives `None` if the call has to pass through: it is one of our own, or a vfork child's.
    #[inline(always)]
    pub fn enter() -> Option<Self> {
        let thread = Thread::current();
        if thread.is_vfork_child() {
            return None;
        }
        Self::enter_on(thread)
    }

    /// Like [`Self::enter`], but also in the child of a vfork.
    #[inline]
    pub fn enter_anywhere() -> Option<Self> {
        Self::enter_on(Thread::current())
    }

    #[inline(always)]
    fn enter_on(thread: &'static Thread) -> Option<Self> {
        if thread.inside.load(Relaxed) || fork_guard::must_pass_through() {
            return None;
        }
        thread.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        // SAFETY: the location is this thread's and always valid.
        let errno = unsafe {
            let location = libc::__errno_location();
            (location, *location)
        };
        Some(Self {
            thread,
            errno,
            usual_mask: Cell::new(None),
        })
    }

    /// Different for threads that are alive at once.
    #[inline]
    pub fn thread(&self) -> usize {
        std::ptr::from_ref(self.thread).addr()
    }

    /// Whether a signal handler is waiting to run.
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.thread.held_back.load(Relaxed) != 0
    }

    /// Whether every waiting handler has SA_RESTART.
    pub fn may_restart(&self) -> bool {
        self.thread.held_back.load(Relaxed) & self.thread.without_restart.load(Relaxed) == 0
    }

    pub fn become_service(&self) {
        self.thread.is_service.store(true, Relaxed);
    }

    pub fn expect_vfork(&self) {
        let pid = rustix::process::getpid().as_raw_pid();
        let open = self.thread.open_handlers.load(Relaxed);
        self.thread.handlers_at_vfork.store(open, Relaxed);
        self.thread.vfork_parent.store(pid, Relaxed);
    }

    /// In the child of a fork, whose new pid would pass for that of a vfork's.
    pub fn forget_vfork(&self) {
        self.thread.vfork_parent.store(0, Relaxed);
    }

    /// Switches to the mask of a ppoll or its like. Unless [`Self::restore_mask`] is called,
    /// waiting handlers run under it.
    pub fn wait_under(&self, mask: SignalSet) {
        if self.usual_mask.get().is_none() {
            let blocked = signal::change_mask(libc::SIG_BLOCK, SignalSet::MAX);
            let held_back = self.thread.held_back.swap(0, Relaxed);
            self.usual_mask.set(Some(blocked & !held_back));
            signal::change_mask(libc::SIG_SETMASK, mask);
        }
    }

    #[inline]
    pub fn restore_mask(&self) {
        if let Some(usual) = self.usual_mask.take() {
            signal::change_mask(libc::SIG_SETMASK, usual);
            self.thread.held_back.fetch_and(!usual, Relaxed);
        }
    }

    /// The timespec to give the kernel for a sleep of at most `limit`.
    pub(super) fn sleep_limit(&self, limit: Duration) -> &[AtomicU64; 2] {
        let [seconds, nanoseconds] = &self.thread.sleep_limit;
        seconds.store(limit.as_secs(), Relaxed);
        nanoseconds.store(limit.subsec_nanos().into(), Relaxed);
        compiler_fence(SeqCst);
        if self.is_interrupted() {
            seconds.store(0, Relaxed);
            nanoseconds.store(0, Relaxed);
        }
        &self.thread.sleep_limit
    }

    #[cold]
    fn run_handlers(&self) {
        signal::change_mask(libc::SIG_UNBLOCK, self.thread.held_back.swap(0, Relaxed));
        if let Some(usual) = self.usual_mask.get() {
            signal::change_mask(libc::SIG_SETMASK, usual);
        }
    }
}

impl Drop for HookGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointer keeps `self` on the thread whose errno it is.
        unsafe { *self.errno.0 = self.errno.1 };
        compiler_fence(SeqCst);
        self.thread.inside.store(false, Relaxed);
        compiler_fence(SeqCst);
        if self.is_interrupted() || self.usual_mask.get().is_some() {
            self.run_handlers();
        }
    }
}

#[inline]
pub fn errno() -> c_int {
    // SAFETY: the location is this thread's and always valid.
    unsafe { *libc::__errno_location() }
}

#[inline]
pub fn set_errno(value: c_int) {
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = value }
}
