//! A stack of our own for each thread, since the program's may be a small thread's or a coroutine's.
//!
//! Only code inside a [`HookGuard`] runs on it, so no handler of the program's does, and nothing
//! leaves it but by returning or unwinding.

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use arrayvec::ArrayVec;

use super::hook_guard::{HookGuard, SIDE_STACK_BYTES as BYTES, Thread};
use super::lock;
use super::mapping::{self, PAGE};
use super::per_process::PerProcess;
use super::signal::stack_position;

/// Its destructor frees a thread's stack. Until it is made, no stack is.
static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();
/// The tops of those of threads that have ended, for a server that starts one for each connection.
static SPARE: PerProcess<Mutex<ArrayVec<usize, 8>>> = PerProcess::new();

/// Called once the process has a socket, so that no other pays for a stack.
pub fn enable() {
    let mut key = 0;
    // SAFETY: the destructor takes the values that `provide` sets.
    if !is_enabled() && unsafe { libc::pthread_key_create(&mut key, Some(release)) } == 0 {
        let _ = KEY.set(key);
    }
}

pub fn is_enabled() -> bool {
    KEY.get().is_some()
}

/// Runs `work` on the side stack, or in place if it is there already or there is none.
#[inline(always)]
pub fn run<F: FnOnce() -> R, R>(_: &HookGuard, work: F) -> R {
    run_inside(work)
}

/// The same for a caller that is known to be inside.
#[inline(always)]
pub fn run_inside<F: FnOnce() -> R, R>(work: F) -> R {
    let (top, here) = (Thread::current().side_stack.load(Relaxed), stack_position());
    let top = match top {
        0 => provide(),
        top if top.wrapping_sub(here) < BYTES => 0,
        top => top,
    };
    if top != 0 {
        Thread::current().left_stack_at.store(here, Relaxed);
    }
    let mut call = Call {
        work: ManuallyDrop::new(work),
        result: MaybeUninit::uninit(),
    };
    // SAFETY: the stack is this thread's and idle, and the work leaves its result unless it unwinds.
    unsafe {
        switch((&raw mut call).cast(), top, enter::<F, R>);
        call.result.assume_init()
    }
}

struct Call<F, R> {
    work: ManuallyDrop<F>,
    result: MaybeUninit<R>,
}

/// # Safety
/// It may be called once for each `call`, which is of these types.
unsafe extern "C-unwind" fn enter<F: FnOnce() -> R, R>(call: *mut c_void) {
    // SAFETY: nobody else takes or drops the work.
    let call = unsafe { &mut *call.cast::<Call<F, R>>() };
    // SAFETY: as above.
    call.result
        .write(unsafe { ManuallyDrop::take(&mut call.work) }());
}

/// Calls `function` with `top` as its stack, unless that is 0. An unwinder finds the way back by rbp.
///
/// # Safety
/// `function` must be safe to call with `argument`.
#[unsafe(naked)]
#[unsafe(link_section = ".text.hooks")]
unsafe extern "C-unwind" fn switch(
    argument: *mut c_void,
    top: usize,
    function: unsafe extern "C-unwind" fn(*mut c_void),
) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        // A jump to a variadic function, such as syscall, may read arguments that were never passed.
        "test rsi, rsi",
        "lea rax, [rsi - 64]",
        "cmovnz rsp, rax",
        "call rdx",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// Returns the top of the thread's new stack, or 0.
#[cold]
fn provide() -> usize {
    let thread = Thread::current();
    let Some(&key) = KEY
        .get()
        .filter(|_| thread.inside.load(Relaxed) && !thread.is_service.load(Relaxed))
    else {
        return 0;
    };
    // This is the thread's first call on a socket.
    super::fault_guard::make_ready();
    let spare = lock(SPARE.get()).pop();
    let map = || Some(mapping::map_unlocked(BYTES, PAGE).ok()?.expose_provenance() + BYTES);
    let top = spare.or_else(map).unwrap_or(0);
    // SAFETY: the key is ours.
    unsafe { libc::pthread_setspecific(key, ptr::with_exposed_provenance(top)) };
    thread.side_stack.store(top, Relaxed);
    top
}

/// # Safety
/// `top` must be that of the calling thread's stack.
unsafe extern "C" fn release(top: *mut c_void) {
    let Some(_guard) = HookGuard::enter() else {
        return;
    };
    Thread::current().side_stack.store(0, Relaxed);
    super::allocator::close_block_cache();
    // A thread's destructor is no place for a panic, so this takes the lock by itself.
    let spare = SPARE
        .get()
        .lock()
        .map(|mut spare| spare.try_push(top.expose_provenance()));
    if !matches!(spare, Ok(Ok(()))) {
        // SAFETY: nothing runs on it any more.
        let _ = unsafe { rustix::mm::munmap(top.byte_sub(BYTES), BYTES) };
    }
}
